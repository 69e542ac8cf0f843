//! One logical server: its endpoints, their health, and what is known to be stale on it.

mod cleaner;
mod endpoint;
mod fence;
pub mod pending_deletes;
pub mod statistics;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memshard_ring::{Balancer, Endpoint, Picker};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::connection::{Ledger, Pass, Queue};
use crate::error::{Effect, Error, ErrorKind, Result};
use crate::floor::{Floor, Mark};
use crate::key::Key;
use crate::net::{Dialer, Network};
use crate::server::statistics::Statistics;
use crate::wire::{Command, Level, Op, Reply};

/// A batch goes out in pieces of at most this, so that other callers get turns in between.
const CHUNK_OPS: usize = 1024;
const CHUNK_BYTES: usize = 1 << 20;
/// Counter readings that must rise in order. Over several back ends they would not.
const COUNTER_READINGS: usize = 16;

/// What every server of one client is built with.
pub(crate) struct Context {
    pub network: Arc<Network>,
    pub source_ip: Option<IpAddr>,
    /// Each connection task holds a receiver, so that closing can wait for them all.
    pub tasks: watch::Sender<()>,
}

/// Dropping it ends its tasks and connections, once the queued calls are answered.
pub(crate) struct Server {
    pub ledger: Arc<Ledger>,
    pub endpoints: Vec<Endpoint>,
    balancer: Option<Balancer>,
    lanes: Arc<Endpoints>,
    cleaner: AbortHandle,
}

/// The ways in to a server, one per endpoint.
struct Endpoints {
    ledger: Arc<Ledger>,
    queues: Vec<Arc<Queue>>,
    picker: Option<Arc<Picker>>,
    source_ip: Option<IpAddr>,
    /// Held while deleting dirty keys, so that a second delete cannot follow a new write.
    cleaning: tokio::sync::Mutex<()>,
}

impl Server {
    pub fn start(spec: &memshard_ring::Server, context: &Context) -> Result<Server> {
        if spec.balancer() == Some(Balancer::SourceHash) && context.source_ip.is_none() {
            return Err(Error::config(format_args!(
                "{spec}: source-hash needs Builder::source_ip"
            )));
        }
        let endpoints = spec.endpoints().to_vec();
        let weights: Vec<u32> = endpoints.iter().map(|endpoint| endpoint.weight).collect();
        let picker = spec
            .balancer()
            .map(|balancer| Picker::new(balancer, &weights));
        let picker = picker.transpose().map_err(Error::config)?.map(Arc::new);
        let ledger = Arc::new(Ledger {
            name: match &endpoints[..] {
                [only] => only.address.to_string().into(),
                _ => spec.id().into(),
            },
            id: unique_id(),
            boot: AtomicU64::new(0),
            several_endpoints: endpoints.len() > 1,
            timeout: context.network.timeout,
            journal: Arc::default(),
            statistics: Statistics::default(),
            fences: Arc::default(),
            highest_floor: AtomicU64::new(0),
            lost_leases: Default::default(),
        });
        let mut queues = Vec::new();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let queue = Arc::new(Queue::new(ledger.clone()));
            let dialer = Dialer::new(context.network.clone(), endpoint.address.clone());
            let balancer = picker.clone().map(|picker| (picker, index));
            let link = endpoint::EndpointTask::new(
                queue.clone(),
                dialer,
                endpoint.address.to_string(),
                balancer,
            );
            let running = context.tasks.subscribe();
            tokio::spawn(async move {
                link.run().await;
                drop(running);
            });
            queues.push(queue);
        }
        let lanes = Arc::new(Endpoints {
            ledger: ledger.clone(),
            queues,
            picker,
            source_ip: context.source_ip,
            cleaning: tokio::sync::Mutex::new(()),
        });
        let cleaner = tokio::spawn(lanes.clone().keep_clean()).abort_handle();
        Ok(Server {
            ledger,
            endpoints,
            balancer: spec.balancer(),
            lanes,
            cleaner,
        })
    }

    /// Whether `spec` is this server, whatever its name and weight are now.
    pub fn is(&self, spec: &memshard_ring::Server) -> bool {
        match (&self.endpoints[..], spec.endpoints()) {
            ([ours], [theirs]) => ours.address == theirs.address,
            (ours, theirs) => {
                self.balancer == spec.balancer()
                    && ours.len() == theirs.len()
                    && ours.iter().all(|endpoint| theirs.contains(endpoint))
            }
        }
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.ledger.id
    }

    pub fn queues(&self) -> &[Arc<Queue>] {
        &self.lanes.queues
    }

    /// Whether a write that was sent may be yet to run.
    pub fn is_unsettled(&self) -> bool {
        self.queues().iter().any(|queue| queue.in_flight() > 0)
            || Arc::strong_count(&self.ledger.fences) > 1
    }

    /// Runs `ops` and returns them in order, each with its outcome.
    #[inline]
    pub async fn call(&self, ops: Vec<Op>, pass: Pass) -> Vec<Op> {
        match &self.lanes.queues[..] {
            [queue] if self.ledger.journal.len() == 0 && chunk_len(&ops) == ops.len() => {
                queue.call(ops, pass).await
            }
            _ => Box::pin(self.call_in_chunks(ops, pass)).await,
        }
    }

    async fn call_in_chunks(&self, ops: Vec<Op>, mut pass: Pass) -> Vec<Op> {
        let mut done = Vec::with_capacity(ops.len());
        let mut rest = ops.into_iter();
        while rest.len() > 0 {
            let len = chunk_len(rest.as_slice());
            let chunk = self
                .lanes
                .call(rest.by_ref().take(len).collect(), pass)
                .await;
            if chunk.iter().any(|op| matches!(op.outcome, Some(Ok(_)))) {
                pass = Pass::new(self.ledger.timeout, pass.epoch);
            }
            done.extend(chunk);
        }
        done
    }

    /// Reads the server's CAS counter.
    pub async fn read_mark(&self, pass: Pass) -> Result<Mark> {
        if self.ledger.several_endpoints {
            return Ok(Mark::NoCounter);
        }
        let keys = (0..COUNTER_READINGS).map(|index| Key::own(format_args!("counter:{index}")));
        // Each peek makes the server reclaim the expired item just stored.
        let ops = keys.flat_map(|key| {
            [
                Op::new(key.clone(), Command::ReadCounter),
                Op::new(key, Command::GetMetadata),
            ]
        });
        let mut latest = None;
        for op in self.call(ops.collect(), pass).await.iter_mut().step_by(2) {
            match op.take_outcome() {
                Ok(Reply::Number(cas)) if cas > latest.unwrap_or(0) => latest = Some(cas),
                Err(error)
                    if error.kind() != ErrorKind::Unsupported
                        && error.effect() != Effect::Refused =>
                {
                    return Err(error);
                }
                _ => return Ok(Mark::NoCounter),
            }
        }
        let cas = latest.ok_or_else(Error::closed)?;
        self.ledger.highest_floor.fetch_max(cas, Ordering::AcqRel);
        Ok(Mark::Counter {
            cas,
            boot: self.ledger.boot(),
        })
    }

    /// Makes `key` safe to use under a measured `floor`, and says which of its items are leftovers.
    #[inline]
    pub fn level(&self, floor: &Floor, mark: Mark, key: &Key) -> Result<Level> {
        match mark {
            Mark::Counter { cas, boot } => Ok(self.level_of(cas, boot)),
            Mark::NoCounter if floor.sweep(key, || self.ledger.journal.require_delete(key)) => {
                Ok(Level::default())
            }
            Mark::NoCounter => Err(Error::new(
                ErrorKind::Overloaded,
                "overloaded: too many keys wait to be deleted",
            )),
        }
    }

    /// A restart empties the server and starts its counter again, so a reading from before one
    /// hides nothing.
    #[inline]
    pub fn level_of(&self, cas: u64, boot: u64) -> Level {
        match boot == self.ledger.boot() {
            true => Level {
                cas,
                origin: self.id() ^ boot,
            },
            false => Level::default(),
        }
    }

    /// Deletes what it still can of the dirty keys, then lets the connections finish.
    pub async fn close(&self) {
        while self.lanes.clean_some().await == Some(true) {}
        self.shut();
    }

    fn shut(&self) {
        self.cleaner.abort();
        self.lanes.queues.iter().for_each(|queue| queue.close());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shut();
    }
}

impl Endpoints {
    /// Runs `ops` after deleting their dirty keys, moving on to another endpoint where it is safe.
    async fn call(&self, mut ops: Vec<Op>, pass: Pass) -> Vec<Op> {
        for endpoints_left in (0..self.queues.len()).rev() {
            if self.ledger.journal.len() > 0 {
                self.clean_for(&mut ops, pass).await;
            }
            ops = self.send(ops, pass).await;
            if endpoints_left == 0 || !ops.iter().any(may_fail_over) {
                break;
            }
            for op in &mut ops {
                if may_fail_over(op) {
                    op.reset();
                }
                op.sent = crate::wire::Sent::No;
            }
        }
        ops
    }

    async fn send(&self, ops: Vec<Op>, pass: Pass) -> Vec<Op> {
        // With every endpoint down, any of them says why.
        let pick = self
            .picker
            .as_ref()
            .and_then(|picker| picker.pick(self.source_ip));
        self.queues[pick.as_ref().map_or(0, |pick| pick.index())]
            .call(ops, pass)
            .await
    }
}

fn may_fail_over(op: &Op) -> bool {
    matches!(&op.outcome, Some(Err(error))
        if error.kind() == ErrorKind::Unavailable && (error.effect() == Effect::NotSent || op.command.is_read()))
}

#[inline]
fn chunk_len(ops: &[Op]) -> usize {
    let mut bytes = 0;
    let fits = |op: &&Op| {
        let had_room = bytes < CHUNK_BYTES;
        bytes += op.command.value_len();
        had_room
    };
    ops.iter().take(CHUNK_OPS).take_while(fits).count()
}

/// Not from `fastrand`, whose seed the application may fix.
pub(crate) fn unique_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}
