//! One multiplexed connection: the queue that callers share, batching, and deadlines.

mod backlog;
mod call;
mod outcome;
mod pacer;
mod pipeline;
mod queue;
mod socket;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use backlog::Backlog;
pub(crate) use call::Pass;
pub(crate) use pipeline::{End, Event, Pipeline, Unsettled};
pub(crate) use queue::Queue;

use crate::error::{Error, ErrorKind};
use crate::key::Key;
use crate::server::pending_deletes::PendingDeletes;
use crate::server::statistics::Statistics;
use crate::wire::{Command, Op, Sent};

const MAX_LOST_LEASES: usize = 4096;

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
    pub journal: Arc<PendingDeletes>,
    pub statistics: Statistics,
    /// Cloned for each abandoned connection whose writes may still run.
    pub fences: Arc<()>,
    /// The latest reading of this run's CAS counter.
    pub highest_floor: AtomicU64,
    /// Keys on which this client may hold a lease that no caller knows of.
    pub lost_leases: Mutex<HashSet<Key>>,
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
        self.note_lost_lease(op);
        op.outcome = Some(Err(error.on(&self.name)));
    }

    /// Passes a failure that the encoder or decoder gave `op` through [`fail`](Self::fail), once.
    #[inline]
    fn claim_failure(&self, op: &mut Op) {
        if let Some(Err(error)) = &op.outcome
            && error.server().is_none()
        {
            self.fail(op, error.clone());
        }
    }

    /// For an op whose reply will never come.
    fn note_lost_lease(&self, op: &Op) {
        if let (Command::DeleteIf(_), _) | (Command::Lease { .. }, Sent::Meta { .. }) =
            (&op.command, op.sent)
        {
            let mut lost = self.lost_leases.lock();
            if lost.len() >= MAX_LOST_LEASES {
                // Such a lease still runs out by itself.
                lost.clear();
            }
            lost.insert(op.key.clone());
        }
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
