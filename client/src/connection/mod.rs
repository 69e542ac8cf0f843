//! One multiplexed connection: the queue that callers share, batching, and deadlines.

mod backlog;
mod call;
mod outcome;
mod pacer;
mod pipeline;
mod queue;
mod socket;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub(crate) use backlog::Backlog;
pub(crate) use call::Pass;
pub(crate) use pipeline::{End, Event, Pipeline, Unsettled};
pub(crate) use queue::Queue;

use crate::error::{Error, ErrorKind};
use crate::journal::Journal;
use crate::tally::Tally;
use crate::wire::Op;

/// What all the connections of one server share.
pub(crate) struct Ledger {
    pub name: Arc<str>,
    /// Tells this server from every other one in the process.
    pub id: u64,
    /// Changes when the server restarts.
    pub boot: AtomicU64,
    /// With several endpoints, a clean-up on one can be overtaken by a late write on another.
    pub several_endpoints: bool,
    pub timeout: Duration,
    pub journal: Arc<Journal>,
    pub tally: Tally,
    /// Cloned for each abandoned connection whose writes may still run.
    pub fences: Arc<()>,
}

impl Ledger {
    #[inline]
    pub fn boot(&self) -> u64 {
        self.boot.load(Ordering::Acquire)
    }

    /// What a CAS token must carry to be sent here.
    pub fn origin(&self) -> u64 {
        self.id ^ self.boot()
    }

    /// Fails `op`. Every failure passes through here before its caller hears of it.
    pub fn fail(&self, op: &mut Op, error: Error) {
        // A command that this server cannot run is the caller's mistake, and destroys nothing.
        if op.command.supersedes() && error.kind() != ErrorKind::Unsupported {
            self.journal.record(&op.key);
        }
        op.outcome = Some(Err(error.on(&self.name)));
    }

    /// How often deadlines are checked while there are calls.
    pub fn tick(&self) -> Duration {
        (self.timeout / 32).clamp(Duration::from_millis(1), Duration::from_millis(25))
    }

    /// Whether a server that has been silent this long counts as failed. It does a little early
    /// if a call has just expired, so that this caller's next call already fails fast.
    pub fn is_stall(&self, silence: Duration, call_expired: bool) -> bool {
        silence >= self.timeout || (call_expired && silence >= self.timeout / 4 * 3)
    }
}
