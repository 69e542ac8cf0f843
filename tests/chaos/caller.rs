//! One of the application's tasks: makes random calls, and drops some of them half-way.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use memshard::{Client, Error, ErrorKind, Freshness};
use memshard_tests::HOUR;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::TIMEOUT;
use crate::oracle::{KEYS, Oracle, Read, Write};

/// For a machine that is busy with other work.
const SLACK: Duration = Duration::from_secs(2);
const LEASE: Duration = Duration::from_secs(1);
/// A fetch may wait out a lease whose holder never heard that it won, and that more than once.
const FETCH_LIMIT: Duration = Duration::from_secs(15);
const HOT_KEYS: usize = 16;

pub struct Caller {
    client: Client,
    oracle: Arc<Oracle>,
    rng: Rng,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Get,
    GetItem,
    GetMany,
    Fetch,
    FetchMany,
    Set,
    SetMany,
    Delete,
    DeleteMany,
}

impl Caller {
    pub fn new(client: &Client, oracle: &Arc<Oracle>, rng: Rng) -> Caller {
        Caller {
            client: client.clone(),
            oracle: oracle.clone(),
            rng,
        }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let (verb, keys) = self.choose();
            let patience = (self.rng.u8(..16) == 0).then(|| self.rng.u64(..8));
            let seen = &self.oracle.seen;
            let (limit, slowest) = match verb {
                Verb::Fetch | Verb::FetchMany => (FETCH_LIMIT, &seen.slowest_fetch_ms),
                _ => (TIMEOUT + SLACK, &seen.slowest_call_ms),
            };
            let started = Instant::now();
            tokio::select! {
                biased;
                ended = timeout(limit, self.call(verb, &keys)) => {
                    ended.unwrap_or_else(|_| panic!("{verb:?} of {keys:?} took over {limit:?}"));
                }
                () = lose(patience) => { seen.cancelled.fetch_add(1, Relaxed); }
            }
            slowest.fetch_max(started.elapsed().as_millis() as u64, Relaxed);
            seen.calls.fetch_add(1, Relaxed);
            // A write that finds all its keys taken never waits.
            tokio::task::consume_budget().await;
        }
    }

    fn choose(&mut self) -> (Verb, Vec<usize>) {
        let (verb, most_keys) = match self.rng.u8(..100) {
            0..45 => (Verb::Get, 1),
            45..52 => (Verb::GetItem, 1),
            52..60 => (Verb::GetMany, 12),
            60..66 => (Verb::Fetch, 1),
            66..68 => (Verb::FetchMany, 6),
            68..88 => (Verb::Set, 1),
            88..93 => (Verb::SetMany, 8),
            93..99 => (Verb::Delete, 1),
            _ => (Verb::DeleteMany, 8),
        };
        // Hot keys find races. Cold ones keep a stale value long enough for it to be read.
        let among = if self.rng.u8(..4) == 0 {
            HOT_KEYS
        } else {
            KEYS
        };
        let count = self.rng.usize(1..=most_keys);
        (verb, (0..count).map(|_| self.rng.usize(..among)).collect())
    }

    async fn call(&self, verb: Verb, keys: &[usize]) {
        let client = &self.client;
        let freshness = Freshness::from(HOUR).lease(LEASE);
        let reads = self.oracle.begin_reads(keys);
        let read = reads[0];
        let answers = match verb {
            Verb::Get => vec![client.get(read).await],
            Verb::GetItem => {
                let item = client.get_item(read).await;
                vec![item.map(|item| Some(item?.value))]
            }
            Verb::GetMany => client.get_many(&reads).await,
            Verb::Fetch => {
                let load = async || Ok::<_, Infallible>(self.load(read).await);
                let fetched = client.fetch(read, freshness, load).await;
                return read.check(&fetched.expect("a fetch outlives any fault"));
            }
            Verb::FetchMany => return self.fetch_many(&reads, freshness).await,
            _ => return self.write(verb, keys).await,
        };
        self.check(&reads, answers);
    }

    async fn fetch_many<'a>(&self, reads: &[Read<'a>], freshness: Freshness) {
        let load = |missing: Vec<Read<'a>>| async move {
            let mut rows = Vec::new();
            for read in missing {
                rows.push((read, self.load(read).await));
            }
            Ok::<_, Infallible>(rows)
        };
        let Ok(fetched) = self
            .client
            .fetch_many(reads.to_vec(), freshness, load)
            .await;
        assert_eq!(fetched.len(), reads.len());
        for (read, value) in reads.iter().zip(fetched) {
            let value = value.expect("a fetch outlives any fault");
            read.check(&value.expect("the loader has every key"));
        }
    }

    /// Pauses after reading the database, so that writes can overtake the load.
    async fn load(&self, read: Read<'_>) -> String {
        self.oracle.seen.loads.fetch_add(1, Relaxed);
        let value = read.load();
        yield_now().await;
        value
    }

    pub async fn write(&self, verb: Verb, keys: &[usize]) {
        let client = &self.client;
        let writes = self.oracle.begin_writes(keys);
        let Some(first) = writes.first() else {
            return;
        };
        let results = match verb {
            Verb::Set => vec![client.set(first.name(), first.value(), HOUR).await],
            Verb::Delete => vec![client.delete(first.name()).await.map(drop)],
            Verb::SetMany => {
                let entries: Vec<_> = writes.iter().map(|w| (w.name(), w.value())).collect();
                client.set_many(entries, HOUR).await
            }
            _ => {
                let names: Vec<_> = writes.iter().map(Write::name).collect();
                let deleted = client.delete_many(names).await;
                deleted.into_iter().map(|result| result.map(drop)).collect()
            }
        };
        assert_eq!(results.len(), writes.len());
        for (write, result) in writes.into_iter().zip(results) {
            write.answered(&result);
            if let Err(error) = result {
                assert_outage(&error);
                self.oracle.seen.failed_writes.fetch_add(1, Relaxed);
            }
        }
    }

    /// The number of hits, or `None` if a key failed.
    pub async fn get_many(&self, keys: &[usize]) -> Option<usize> {
        let reads = self.oracle.begin_reads(keys);
        self.check(&reads, self.client.get_many(&reads).await)
    }

    fn check(&self, reads: &[Read], answers: Vec<Result<Option<String>, Error>>) -> Option<usize> {
        assert_eq!(answers.len(), reads.len());
        let (mut hits, mut failures) = (0, 0);
        for (read, answer) in reads.iter().zip(answers) {
            match answer {
                Ok(Some(found)) => {
                    read.check(&found);
                    hits += 1;
                }
                Ok(None) => {}
                Err(error) => {
                    assert_outage(&error);
                    failures += 1;
                }
            }
        }
        self.oracle.seen.hits.fetch_add(hits, Relaxed);
        self.oracle.seen.failed_reads.fetch_add(failures, Relaxed);
        (failures == 0).then_some(hits as usize)
    }
}

/// Completes after a few polls or a few milliseconds, or with `None` never.
async fn lose(patience: Option<u64>) {
    match patience {
        None => std::future::pending().await,
        Some(polls @ 0..5) => {
            for _ in 0..polls {
                yield_now().await;
            }
        }
        Some(more) => sleep(Duration::from_millis((more - 4).pow(3))).await,
    }
}

fn assert_outage(error: &Error) {
    use ErrorKind::{Overloaded, Protocol, Timeout, Unavailable};
    let is_outage = matches!(error.kind(), Overloaded | Protocol | Timeout | Unavailable);
    assert!(is_outage && error.server().is_some(), "{error:?}");
}
