//! Takes each op to the server that owns its key. Single calls and batches share this path.

mod change;
mod handover;
mod history;
mod marker;
mod pull;
mod round;
mod topology;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) use change::{Step, build_placement};
pub(crate) use topology::Topology;
#[cfg(feature = "drain")]
pub(crate) use {handover::Handover, history::Aliases, marker::identify, topology::owner_index};

use crate::connection::Pass;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::server::{Context, Server};
use crate::wire::{Command, Op, Outcome, Reply};

/// Turns that a failed call gives to other tasks. A turn costs far less than a failed call.
const TURNS_AFTER_FAILURE: usize = 4;

pub(crate) struct Router {
    topology: ArcSwap<Topology>,
    pub context: Context,
    pub handover: Option<Duration>,
    /// Held during a change. It lists every server that anything still uses, so that one that
    /// comes back keeps its connection and its journal.
    servers: tokio::sync::Mutex<Vec<Weak<Server>>>,
    /// Aborted when the client goes.
    background: Mutex<JoinSet<()>>,
    closing: AtomicBool,
    /// Calls of several steps hold a receiver, so that closing can wait for them.
    busy: watch::Sender<()>,
}

impl Router {
    pub fn topology(&self) -> Arc<Topology> {
        self.topology.load_full()
    }

    #[inline]
    pub fn pass(&self) -> Pass {
        Pass::new(self.context.network.timeout, None)
    }

    /// Runs `ops`, giving `answer` each with its outcome, in any order.
    #[inline]
    pub async fn run(
        &self,
        mut ops: Vec<Op>,
        mut pass: Pass,
        mut answer: impl FnMut(&Op, Outcome),
    ) {
        let is_batch = ops.len() > 1;
        let mut failed = false;
        while !ops.is_empty() {
            let topology = self.topology();
            pass.epoch = Some(topology.epoch);
            let direct = match &mut ops[..] {
                [op] => topology.direct_server(op),
                _ => None,
            };
            let mut again = Vec::new();
            let mut finish = |mut group: Vec<Op>| {
                for op in &mut group {
                    let Some(outcome) = topology.conclude(op) else {
                        again.push(op.again());
                        continue;
                    };
                    if outcome.is_err() {
                        failed = true;
                        self.follow_failed_write(op, topology.epoch);
                    }
                    answer(op, outcome);
                }
            };
            match direct {
                Some(server) => finish(server.call(ops, pass).await),
                None => {
                    let _busy = self.hold_open();
                    Box::pin(topology.fan_out(ops, pass, finish)).await;
                }
            }
            ops = again;
            if is_batch && !ops.is_empty() {
                pass = self.pass();
            }
        }
        if failed {
            // Calls to a down server never wait, so a loop of them would starve the runtime.
            for _ in 0..TURNS_AFTER_FAILURE {
                tokio::task::yield_now().await;
            }
        }
    }

    #[inline]
    pub async fn run_one(&self, key: Key, command: Command, pass: Pass) -> Outcome {
        self.run_then(key, command, pass, |_, outcome| outcome)
            .await
    }

    /// Runs one command, and lends its key back to `interpret`.
    #[inline]
    pub async fn run_then<T>(
        &self,
        key: Key,
        command: Command,
        pass: Pass,
        mut interpret: impl FnMut(&Key, Outcome) -> Result<T>,
    ) -> Result<T> {
        let mut result = None;
        self.run(vec![Op::new(key, command)], pass, |op, outcome| {
            result = Some(interpret(&op.key, outcome))
        })
        .await;
        result.unwrap_or_else(|| Err(Error::closed()))
    }

    /// If the servers changed while a write was failing, a reader may have copied the value that
    /// it was to replace. So the key's later owners have to delete it too.
    #[cold]
    fn follow_failed_write(&self, op: &Op, epoch: u64) {
        let now = self.topology();
        if now.epoch == epoch || !op.command.supersedes() {
            return;
        }
        let Ok(owner) = now.current.owner(&op.key) else {
            return;
        };
        let sources = now.history.sources(&op.key, owner);
        for server in sources
            .iter()
            .rev()
            .map(|source| source.server)
            .chain([owner])
        {
            server.ledger.journal.record(&op.key);
        }
    }

    /// Counts an error that a verb found in a reply, and names the key's server in it.
    #[cold]
    pub fn attribute(&self, key: &Key, error: Error) -> Error {
        match self.topology().current.owner(key) {
            Ok(server) => {
                server.ledger.statistics.count_error(error.kind());
                error.on(&server.ledger.name)
            }
            Err(_) => error,
        }
    }

    /// Whether a failed connection may have left this client's own lease on `key`. It says so once.
    pub fn take_lost_lease(&self, key: &Key) -> bool {
        self.topology()
            .current
            .owner(key)
            .is_ok_and(|server| server.ledger.lost_leases.lock().remove(key))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut background = self.background.lock();
        while background.try_join_next().is_some() {}
        background.spawn(task);
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Relaxed)
    }

    /// Keeps [`close`](Self::close) waiting until the result is dropped.
    pub fn hold_open(&self) -> impl Send + Sync + use<> {
        self.busy.subscribe()
    }

    pub async fn close(&self) {
        self.closing.store(true, Ordering::Relaxed);
        self.background.lock().abort_all();
        self.busy.closed().await;
        let known = self.servers.lock().await;
        let servers: Vec<_> = known.iter().filter_map(Weak::upgrade).collect();
        join_all(servers.iter().map(|server| server.close())).await;
        self.context.tasks.closed().await;
    }
}

impl Op {
    fn again(&self) -> Op {
        Op {
            needs_aid: self.needs_aid,
            is_repeat: self.is_repeat,
            ..Op::at(self.position, self.key.clone(), self.command.clone())
        }
    }
}

impl Topology {
    /// The outcome to give the caller, or `None` if `op` has to be routed again.
    #[inline]
    fn conclude(&self, op: &mut Op) -> Option<Outcome> {
        let mut outcome = op.take_outcome();
        match &outcome {
            Ok(Reply::Rerouted) => return None,
            Ok(Reply::Miss) if op.tentative => {
                op.needs_aid = true;
                return None;
            }
            Ok(Reply::Found(found)) if self.is_leftover(op, found.token) => {
                if op.tentative || matches!(op.command, Command::Lease { .. }) {
                    op.needs_aid = true;
                    return None;
                }
                outcome = Ok(Reply::Miss);
            }
            Ok(Reply::Found(found)) if found.ambiguous => {
                op.command = Command::GetItem;
                return None;
            }
            _ => {}
        }
        if let Some(server) = self.current.servers.get(op.owner as usize) {
            let statistics = &server.ledger.statistics;
            match (&outcome, &op.command) {
                (Err(error), _) => statistics.count_error(error.kind()),
                (Ok(Reply::Done), _) => {}
                _ if op.is_repeat => {}
                (
                    Ok(reply),
                    Command::Get
                    | Command::GetItem
                    | Command::Lease { .. }
                    | Command::Touch {
                        with_value: true, ..
                    },
                ) => {
                    statistics.count_read(
                        matches!(reply, Reply::Found(found) if !found.is_placeholder()),
                    );
                }
                _ => {}
            }
        }
        Some(outcome)
    }
}
