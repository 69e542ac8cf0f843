//! Processes that keep reading, writing, counting and locking, and a ledger of what they saw.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use memshard::{Client, Result};
use memshard_tests::{HOUR, eventually, keys};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::common::*;

const VALUES: usize = 300;
const COUNTERS: usize = 24;
const LOCKS: usize = 24;
const PAUSE: Duration = Duration::from_millis(16);

/// Everything that a change could do wrong.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Harm {
    pub failures: Vec<String>,
    pub stale_reads: usize,
    pub misses: usize,
    pub second_holders: usize,
    pub wrong_counters: usize,
}

#[derive(Default)]
struct Ledger {
    /// Of each value, its last acknowledged version and its last that was sent.
    versions: Vec<(u64, u64)>,
    /// One write at a time, so that versions are stored in their order.
    is_being_written: Vec<bool>,
    counts: Vec<u64>,
    is_held: Vec<bool>,
    calls: u64,
    harm: Harm,
}

#[derive(Clone)]
pub struct Traffic(Arc<Mutex<Ledger>>);

pub struct Process {
    pub client: Client,
    stop: CancellationToken,
    calling: JoinHandle<()>,
}

fn counter(index: usize) -> String {
    format!("counter:{index}")
}

impl Traffic {
    /// Stores the first values, and runs a process on each of `clients`.
    pub async fn start<const N: usize>(clients: [Client; N]) -> (Traffic, [Process; N]) {
        put_all(&clients[0], &keys(VALUES), 0).await;
        put_all(&clients[0], &Vec::from_iter((0..COUNTERS).map(counter)), 0).await;
        let traffic = Traffic(Arc::new(Mutex::new(Ledger {
            versions: vec![(0, 0); VALUES],
            is_being_written: vec![false; VALUES],
            counts: vec![0; COUNTERS],
            is_held: vec![false; LOCKS],
            ..Ledger::default()
        })));
        let processes = clients.map(|client| traffic.run(client));
        traffic.go_on().await;
        (traffic, processes)
    }

    pub fn run(&self, client: Client) -> Process {
        let stop = CancellationToken::new();
        let (traffic, caller, stopped) = (self.clone(), client.clone(), stop.clone());
        let mut rng = Rng::new();
        let calling = tokio::spawn(async move {
            while !stopped.is_cancelled() {
                if let Err(error) = traffic.call(&caller, &mut rng).await {
                    traffic.0.lock().harm.failures.push(error.to_string());
                }
                traffic.0.lock().calls += 1;
                tokio::time::sleep(PAUSE).await;
            }
        });
        Process {
            client,
            stop,
            calling,
        }
    }

    /// Starts the successor before it stops `process`, as a rolling deploy does.
    pub async fn redeploy(&self, process: &mut Process, successor: Client) {
        std::mem::replace(process, self.run(successor)).stop().await;
        self.go_on().await;
    }

    /// Waits for a hundred more calls.
    pub async fn go_on(&self) {
        let goal = self.0.lock().calls + 100;
        eventually("more calls", async || self.0.lock().calls >= goal).await;
    }

    /// Stops the processes, checks every value, counter and held lock, and returns all the harm.
    pub async fn finish<const N: usize>(self, processes: [Process; N]) -> Harm {
        self.go_on().await;
        let client = processes[0].client.clone();
        processes.iter().for_each(|process| process.stop.cancel());
        for process in processes {
            process.calling.await.unwrap();
        }
        let reading = (0..VALUES).map(|index| self.read(&client, index));
        futures_util::future::try_join_all(reading).await.unwrap();
        for index in 0..COUNTERS {
            let count = read(&client, &counter(index)).await;
            let ledger = &mut *self.0.lock();
            ledger.harm.wrong_counters += usize::from(count != Some(ledger.counts[index]));
        }
        for index in 0..LOCKS {
            self.lock(&client, index).await.unwrap();
        }
        self.0.lock().harm.clone()
    }

    async fn call(&self, client: &Client, rng: &mut Rng) -> Result<()> {
        match rng.u8(..10) {
            0 | 1 => self.write(client, rng.usize(..VALUES)).await,
            2 | 3 => self.count(client, rng.usize(..COUNTERS)).await,
            4 | 5 => self.lock(client, rng.usize(..LOCKS)).await,
            // The other locks are never released.
            6 => self.unlock(client, rng.usize(..LOCKS / 2)).await,
            _ => self.read(client, rng.usize(..VALUES)).await,
        }
    }

    async fn read(&self, client: &Client, index: usize) -> Result<()> {
        let (acknowledged, _) = self.0.lock().versions[index];
        let found = client.get::<u64>(format!("key:{index}")).await?;
        let harm = &mut self.0.lock().harm;
        harm.misses += usize::from(found.is_none());
        harm.stale_reads += usize::from(found.is_some_and(|version| version < acknowledged));
        Ok(())
    }

    async fn write(&self, client: &Client, index: usize) -> Result<()> {
        let version = {
            let ledger = &mut *self.0.lock();
            if std::mem::replace(&mut ledger.is_being_written[index], true) {
                return Ok(());
            }
            ledger.versions[index].1 += 1;
            ledger.versions[index].1
        };
        let written = client.set(format!("key:{index}"), version, HOUR).await;
        let ledger = &mut *self.0.lock();
        ledger.is_being_written[index] = false;
        written.map(|()| ledger.versions[index].0 = version)
    }

    async fn count(&self, client: &Client, index: usize) -> Result<()> {
        client.incr(counter(index), 1).await?;
        self.0.lock().counts[index] += 1;
        Ok(())
    }

    async fn lock(&self, client: &Client, index: usize) -> Result<()> {
        if client.add(format!("lock:{index}"), 1, HOUR).await? {
            let ledger = &mut *self.0.lock();
            let was_held = std::mem::replace(&mut ledger.is_held[index], true);
            ledger.harm.second_holders += usize::from(was_held);
        }
        Ok(())
    }

    async fn unlock(&self, client: &Client, index: usize) -> Result<()> {
        let was_held = std::mem::take(&mut self.0.lock().is_held[index]);
        if was_held && !client.delete(format!("lock:{index}")).await? {
            self.0.lock().harm.misses += 1;
        }
        Ok(())
    }
}

impl Process {
    pub async fn stop(self) {
        self.stop.cancel();
        self.calling.await.unwrap();
        self.client.close().await;
    }
}

pub fn clients_of<const N: usize>(processes: &[Process; N]) -> [Client; N] {
    processes.each_ref().map(|process| process.client.clone())
}

impl Harm {
    #[track_caller]
    pub fn check_none(&self) {
        assert_eq!(*self, Harm::default());
    }

    /// For when a server's keys are lost, with the locks and counters among them.
    #[track_caller]
    pub fn check_only_losses(&self) {
        assert_eq!((self.stale_reads, &self.failures[..]), (0, &[][..]));
    }
}
