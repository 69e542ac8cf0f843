//! The ops of one caller for one server, and their way back.

use std::ops::Range;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Ledger;
use crate::error::{Effect, Error, ErrorKind};
use crate::server::pending_deletes::Pin;
use crate::wire::{Command, Op, Sent};

/// The terms on which a call is sent.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub started: Instant,
    pub deadline: Instant,
    /// The server list that the call was routed by. A queue that has seen a later one sends the
    /// call back, so on each server all calls by one list run before any by the next.
    pub epoch: Option<u64>,
}

impl Pass {
    #[inline]
    pub fn new(timeout: std::time::Duration, epoch: Option<u64>) -> Pass {
        let started = Instant::now();
        Pass {
            started,
            deadline: started + timeout,
            epoch,
        }
    }
}

pub(super) struct Call {
    pub ops: Vec<Op>,
    pub pass: Pass,
    /// `None` once the call has expired, and for a call that nobody waits for.
    caller: Option<oneshot::Sender<Vec<Op>>>,
    /// The ops before this one have their final outcome.
    pub answered: usize,
    pub value_bytes: usize,
    /// Where its commands lie in the outgoing stream.
    pub span: Range<u64>,
    pub retried: bool,
    pub pins: Vec<Pin>,
}

impl Call {
    #[inline]
    pub fn new(ops: Vec<Op>, pass: Pass, caller: Option<oneshot::Sender<Vec<Op>>>) -> Call {
        Call {
            value_bytes: ops.iter().map(|op| op.command.value_len()).sum(),
            ops,
            pass,
            caller,
            answered: 0,
            span: 0..0,
            retried: false,
            pins: Vec::new(),
        }
    }

    pub fn open_ops(&mut self) -> &mut [Op] {
        &mut self.ops[self.answered..]
    }

    pub fn only_reads(&self) -> bool {
        self.ops.iter().all(|op| op.command.is_read())
    }

    #[inline]
    pub fn starts_with_get(&self) -> bool {
        matches!(
            self.ops.first(),
            Some(Op {
                command: Command::Get,
                ..
            })
        )
    }

    pub fn is_awaited(&self) -> bool {
        self.caller.is_some()
    }

    /// A cancelled write still runs: its caller may count on the old value going away.
    #[inline]
    pub fn is_pointless(&self) -> bool {
        self.caller.as_ref().is_none_or(|caller| caller.is_closed()) && self.only_reads()
    }

    #[inline]
    pub fn finish(self) {
        if let Some(caller) = self.caller {
            // A caller that has left drops its outcomes, and with them any lease.
            let _ = caller.send(self.ops);
        }
    }

    /// Fails the ops that have no final outcome, unless `keep` wants them sent again.
    pub fn fail_open(&mut self, ledger: &Ledger, error: &Error, keep: impl Fn(&Op) -> bool) {
        let error = error.clone().on(&ledger.name);
        for op in &mut self.ops[self.answered..] {
            let was_sent = op.sent != Sent::No;
            if !was_sent && op.outcome.is_some() {
                ledger.claim_failure(op);
                continue;
            }
            let kept = keep(op);
            op.reset();
            if kept {
                continue;
            }
            if was_sent && ledger.several_endpoints && op.command.supersedes() {
                self.pins.push(ledger.journal.pin(&op.key));
            }
            let effect = if was_sent {
                Effect::Unknown
            } else {
                Effect::NotSent
            };
            ledger.fail(op, error.clone().with_effect(effect));
        }
    }

    pub fn fail(mut self, ledger: &Ledger, error: &Error) {
        self.fail_open(ledger, error, |_| false);
        self.finish();
    }

    /// Answers the caller with a time-out. A copy of the ops stays, to match their late replies.
    pub fn expire_in_flight(&mut self, ledger: &Ledger) {
        let copy = |op: &Op| Op {
            sent: op.sent,
            ..Op::new(op.key.clone(), op.command.clone())
        };
        let copies = self.ops.iter().map(copy).collect();
        self.fail_open(ledger, &timed_out(ledger), |_| false);
        let ops = std::mem::replace(&mut self.ops, copies);
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(ops);
        }
    }
}

pub(super) fn timed_out(ledger: &Ledger) -> Error {
    Error::new(
        ErrorKind::Timeout,
        format!("timed out (the limit is {:?})", ledger.timeout),
    )
}
