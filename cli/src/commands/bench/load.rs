//! Callers that each make one call after another, and time them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use memshard::{Bytes, Client, Ttl};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::output::{Progress, micros};

const BATCH_KEYS: usize = 1024;
const SIGNIFICANT_FIGURES: u8 = 2;
const REDRAW_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Operation {
    Set,
    Get,
}

pub struct Workload {
    client: Client,
    entries: Vec<(String, Bytes)>,
    ttl: Ttl,
}

/// What one caller, or all of them, saw.
pub struct Timings {
    nanos: Histogram<u64>,
    misses: u64,
}

#[derive(Serialize)]
pub struct Figures {
    pub operation: &'static str,
    pub calls: u64,
    pub misses: u64,
    pub seconds: f64,
    pub per_second: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

impl Workload {
    pub fn new(client: Client, keys: u32, value_size: usize, ttl: Ttl) -> Self {
        let entry = |index: u32| {
            let mut value = vec![0; value_size];
            fastrand::Rng::with_seed(index.into()).fill(&mut value);
            (index.to_string(), Bytes::from(value))
        };
        let entries = (0..keys).map(entry).collect();
        Self {
            client,
            entries,
            ttl,
        }
    }

    pub async fn store_all(&self) -> Result<()> {
        for batch in self.entries.chunks(BATCH_KEYS) {
            for stored in self.client.set_many(batch.iter().cloned(), self.ttl).await {
                stored?;
            }
        }
        Ok(())
    }

    /// Goes on after a failure, so that one dead server leaves nothing on the others.
    pub async fn delete_all(&self) -> Result<()> {
        let mut failure = None;
        for batch in self.entries.chunks(BATCH_KEYS) {
            let deleted = self
                .client
                .delete_many(batch.iter().map(|(key, _)| key))
                .await;
            failure = failure.or(deleted.into_iter().find_map(Result::err));
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    pub async fn run(
        self: &Arc<Self>,
        operation: Operation,
        callers: u32,
        duration: Duration,
        tasks: &mut JoinSet<Result<Timings>>,
        progress: &Progress,
    ) -> Result<Figures> {
        let name = match operation {
            Operation::Set => "set",
            Operation::Get => "get",
        };
        let started = Instant::now();
        for _ in 0..callers {
            tasks.spawn(self.clone().call_until(operation, started + duration));
        }
        let mut all = Timings::new()?;
        while !tasks.is_empty() {
            if let Ok(Some(joined)) = timeout(REDRAW_EVERY, tasks.join_next()).await {
                let timings = joined??;
                all.nanos.add(timings.nanos)?;
                all.misses += timings.misses;
            } else {
                let millis = |time: Duration| time.as_millis() as u64;
                progress.show(millis(started.elapsed()), millis(duration), name);
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        let at = |quantile| micros(Duration::from_nanos(all.nanos.value_at_quantile(quantile)));
        Ok(Figures {
            operation: name,
            calls: all.nanos.len(),
            misses: all.misses,
            seconds,
            per_second: all.nanos.len() as f64 / seconds,
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
        })
    }

    async fn call_until(self: Arc<Self>, operation: Operation, end: Instant) -> Result<Timings> {
        let mut timings = Timings::new()?;
        loop {
            let (key, value) = &self.entries[fastrand::usize(..self.entries.len())];
            let started = Instant::now();
            match operation {
                Operation::Set => self.client.set(key, value, self.ttl).await?,
                Operation::Get => match self.client.get::<Bytes>(key).await? {
                    Some(found) => ensure!(found == value, "key {key} has a wrong value"),
                    None => timings.misses += 1,
                },
            }
            let now = Instant::now();
            timings.nanos.record((now - started).as_nanos() as u64)?;
            if now >= end {
                return Ok(timings);
            }
        }
    }
}

impl Timings {
    fn new() -> Result<Self> {
        let nanos = Histogram::new(SIGNIFICANT_FIGURES)?;
        Ok(Self { nanos, misses: 0 })
    }
}
