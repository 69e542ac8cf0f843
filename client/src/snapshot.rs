//! What the client has been doing, server by server.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::client::Client;
use crate::error::{Error, ErrorKind};
use crate::routing::Environment;
use crate::server::Server;

/// This client's view of one server. Counts run from when the server joined the list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerSnapshot {
    /// The server's name, or else its address.
    pub server: String,
    /// What errors and traces call it: its address, or its name if it has several endpoints.
    pub address: String,
    /// Whether calls reach it.
    pub state: ServerState,
    /// Why it, or one of its endpoints, is down. `None` while none is.
    pub last_error: Option<Error>,
    /// Keys that were read and found.
    pub hits: u64,
    /// Keys that were read and not found.
    pub misses: u64,
    /// Keys whose call failed, including reads that were reported as misses.
    pub errors: BTreeMap<ErrorKind, u64>,
    /// Commands that are queued or await their reply.
    pub in_flight: usize,
    /// Connections made after the first.
    pub reconnects: u64,
    /// Keys whose write failed, and that are yet to be deleted.
    pub pending_deletes: usize,
    /// Loaded values that were not stored, because their key changed during the load.
    pub refused_fills: u64,
    /// Loads that were started because another caller's was slow, or ended without a value.
    pub takeovers: u64,
    /// Stored values that a fetch could not decode, and reloaded.
    pub undecodable_values: u64,
    /// Loaded values that were too large to store.
    pub oversized_values: u64,
    /// From the start of a call to its reply, over the last one to two minutes; `None` if there
    /// was no reply in that time.
    pub latency: Option<Latency>,
}

/// Whether calls reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServerState {
    /// It has answered, and nothing has gone wrong since.
    Up,
    /// Some of its endpoints are down.
    Degraded,
    /// Calls fail at once, until a probe succeeds.
    Down,
    /// It has neither answered nor failed yet. Calls wait for it.
    Connecting,
}

/// Percentiles, to two significant figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 90th percentile.
    pub p90: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The slowest.
    pub max: Duration,
}

impl Client {
    /// Counters and state for each server of the [layout in force](Self::placement), in its order.
    /// One that this client does not list is down. It uses no network.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// cache.get::<String>("absent").await?;
    /// assert_eq!(cache.snapshot()[0].misses, 1);
    /// # Ok(()) }
    /// ```
    pub fn snapshot(&self) -> Vec<ServerSnapshot> {
        let view = self.shared.router.view();
        let listed = view.placement.servers().iter().zip(view.slots_in_force());
        let snapshot = |(spec, slot): (&memshard_ring::Server, &usize)| match &view.servers[*slot] {
            Some(server) => ServerSnapshot::of(spec.id(), server),
            None => ServerSnapshot::of_unlisted(spec.id()),
        };
        listed.map(snapshot).collect()
    }

    /// Hands a [`snapshot`](Self::snapshot) to the recorder of the `metrics` crate. Call it
    /// before each scrape, or on a timer. Needs the `metrics` feature.
    ///
    /// Every metric has a `server` label. The counters are `memshard_hits_total`,
    /// `memshard_misses_total`, `memshard_errors_total` (by `kind`) and
    /// `memshard_reconnects_total`. The gauges are `memshard_up`, `memshard_in_flight`,
    /// `memshard_pending_deletes` and `memshard_latency_seconds` (by `quantile`).
    ///
    /// Fetches add the counters `memshard_refused_fills_total`, `memshard_takeovers_total`,
    /// `memshard_undecodable_values_total` and `memshard_oversized_values_total`.
    ///
    /// A server that has left is no longer updated; an idle timeout in the exporter drops it.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(&self) {
        use metrics::{counter, gauge};

        for snapshot in self.snapshot() {
            let server = || snapshot.server.clone();
            counter!("memshard_hits_total", "server" => server()).absolute(snapshot.hits);
            counter!("memshard_misses_total", "server" => server()).absolute(snapshot.misses);
            counter!("memshard_reconnects_total", "server" => server())
                .absolute(snapshot.reconnects);
            for (name, count) in [
                ("memshard_refused_fills_total", snapshot.refused_fills),
                ("memshard_takeovers_total", snapshot.takeovers),
                (
                    "memshard_undecodable_values_total",
                    snapshot.undecodable_values,
                ),
                ("memshard_oversized_values_total", snapshot.oversized_values),
            ] {
                counter!(name, "server" => server()).absolute(count);
            }
            for (kind, count) in &snapshot.errors {
                counter!("memshard_errors_total", "server" => server(), "kind" => kind.name())
                    .absolute(*count);
            }
            gauge!("memshard_up", "server" => server()).set(u8::from(matches!(
                snapshot.state,
                ServerState::Up | ServerState::Degraded
            )));
            gauge!("memshard_in_flight", "server" => server()).set(snapshot.in_flight as f64);
            gauge!("memshard_pending_deletes", "server" => server())
                .set(snapshot.pending_deletes as f64);
            if let Some(Latency { p50, p90, p99, max }) = snapshot.latency {
                for (quantile, time) in [("0.5", p50), ("0.9", p90), ("0.99", p99), ("1", max)] {
                    gauge!("memshard_latency_seconds", "server" => server(), "quantile" => quantile).set(time);
                }
            }
        }
    }
}

impl ServerSnapshot {
    fn of_unlisted(name: &str) -> ServerSnapshot {
        ServerSnapshot {
            server: name.to_owned(),
            address: name.to_owned(),
            state: ServerState::Down,
            last_error: Some(Error::unlisted(&name.into())),
            hits: 0,
            misses: 0,
            errors: BTreeMap::new(),
            in_flight: 0,
            reconnects: 0,
            pending_deletes: 0,
            refused_fills: 0,
            takeovers: 0,
            undecodable_values: 0,
            oversized_values: 0,
            latency: None,
        }
    }

    fn of(name: &str, server: &Server) -> ServerSnapshot {
        let (statistics, queues) = (&server.state.statistics, server.queues());
        let latency = statistics.latency.lock().quantiles([0.5, 0.9, 0.99, 1.0]);
        let refusals = Vec::from_iter(queues.iter().filter_map(|queue| queue.refusal()));
        ServerSnapshot {
            server: name.to_owned(),
            address: server.name.to_string(),
            state: match refusals.len() {
                down if down == queues.len() => ServerState::Down,
                _ if !server.state.has_answered() => ServerState::Connecting,
                0 => ServerState::Up,
                _ => ServerState::Degraded,
            },
            last_error: refusals.into_iter().next(),
            hits: statistics.hits.load(Ordering::Relaxed),
            misses: statistics.misses.load(Ordering::Relaxed),
            errors: statistics.errors.lock().clone(),
            in_flight: queues.iter().map(|queue| queue.in_flight()).sum(),
            reconnects: statistics.reconnects.load(Ordering::Relaxed),
            pending_deletes: server.state.pending_deletes.len(),
            refused_fills: statistics.refused_fills.load(Ordering::Relaxed),
            takeovers: statistics.takeovers.load(Ordering::Relaxed),
            undecodable_values: statistics.undecodable_values.load(Ordering::Relaxed),
            oversized_values: statistics.oversized_values.load(Ordering::Relaxed),
            latency: latency.map(|[p50, p90, p99, max]| Latency { p50, p90, p99, max }),
        }
    }
}
