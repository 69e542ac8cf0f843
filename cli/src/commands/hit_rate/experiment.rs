//! Running the rows side by side, and stopping them all on a failure or a signal.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use memshard::Builder;
use memshard_ring::Scheme;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::report::Row;
use super::trial::{PASSES, Trial};
use crate::output::Progress;
use crate::runtime::Interrupt;
use crate::testbed::Testbed;

const REDRAW_EVERY: Duration = Duration::from_millis(100);

/// What one row measures.
#[derive(Clone)]
pub struct Case {
    pub scheme: Scheme,
    /// The clients keep a roster and hand keys over. Otherwise each goes by its own list.
    pub handover: bool,
    /// Several clients are replaced in turn. Otherwise a single one is given the longer list.
    pub deploy: bool,
}

pub struct Experiment {
    pub testbed: Testbed,
    pub builder: Builder,
    /// How many of the testbed's servers are there from the start.
    pub servers: usize,
    pub keys: u32,
    keys_done: AtomicU64,
    /// Rows are asked to stop and never dropped, so that each can close its clients and tidy up.
    stop: watch::Sender<bool>,
}

impl Experiment {
    pub fn new(testbed: Testbed, builder: Builder, servers: usize, keys: u32) -> Arc<Self> {
        Arc::new(Self {
            testbed,
            builder,
            servers,
            keys,
            keys_done: AtomicU64::new(0),
            stop: watch::Sender::new(false),
        })
    }

    /// Cases of different kinds run at the same time, since much of theirs is waiting. Those of
    /// one kind take turns, which bounds the keys that are stored at once.
    pub async fn run(self: &Arc<Self>, cases: &[Case]) -> Result<Vec<Row>> {
        let (mut interrupt, progress) = (Interrupt::listen()?, Progress::new());
        let mut tasks = JoinSet::new();
        let kinds = cases.chunk_by(|a, b| (a.handover, a.deploy) == (b.handover, b.deploy));
        for (position, cases) in kinds.enumerate() {
            let running = self.clone().run_in_turn(cases.to_vec());
            tasks.spawn(async move { anyhow::Ok((position, running.await?)) });
        }
        let total = cases.len() as u64 * PASSES * u64::from(self.keys);
        let (mut finished, mut failure) = (Vec::new(), None);
        while !tasks.is_empty() {
            let step = if failure.is_some() {
                "tidying up"
            } else {
                "measuring"
            };
            progress.show(self.keys_done.load(Ordering::Relaxed), total, step);
            let outcome = tokio::select! {
                () = interrupt.wait() => Err(anyhow!("interrupted")),
                Some(joined) = tasks.join_next() => joined.unwrap_or_else(|panic| Err(panic.into())),
                () = sleep(REDRAW_EVERY) => continue,
            };
            match outcome {
                Ok(rows) => finished.push(rows),
                Err(error) => {
                    failure.get_or_insert(error);
                    self.stop.send_replace(true);
                }
            }
        }
        finished.sort_by_key(|(position, _)| *position);
        let rows = finished.into_iter().flat_map(|(_, rows)| rows);
        failure.map_or(Ok(rows.collect()), Err)
    }

    async fn run_in_turn(self: Arc<Self>, cases: Vec<Case>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for case in cases {
            self.check_running()?;
            rows.push(Trial::new(&self, case).await?.run().await?);
        }
        Ok(rows)
    }

    pub fn count_done(&self, keys: usize) {
        self.keys_done.fetch_add(keys as u64, Ordering::Relaxed);
    }

    pub fn check_running(&self) -> Result<()> {
        ensure!(!*self.stop.borrow(), "stopped");
        Ok(())
    }

    /// For waits that are safe to drop.
    pub async fn unless_stopped<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let mut stop = self.stop.subscribe();
        tokio::select! {
            biased;
            _ = stop.wait_for(|&stop| stop) => Err(anyhow!("stopped")),
            result = wait => Ok(result),
        }
    }
}
