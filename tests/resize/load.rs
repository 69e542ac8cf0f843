//! Changes under concurrent calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use fastrand::Rng;
use futures_util::future::join_all;
use memshard::{Client, Drain, Layout, Raw, Scheme};
use memshard_tests::{Backend, HOUR, connect, eventually, keys, on_both};

use crate::common::*;
use crate::support::*;

on_both!(
    growing_keeps_its_hits,
    shrinking_keeps_its_hits,
    changing_weights_keeps_its_hits,
    changing_scheme_keeps_its_hits,
    a_drain_is_safe_under_traffic,
    counters_and_locks_survive_a_run_of_changes,
);

const CALLERS: usize = 16;
const KEYS: usize = 4000;

/// Callers that read any key and overwrite their own with rising versions.
struct Traffic {
    keys: Vec<String>,
    acknowledged: Vec<AtomicU64>,
    reads: AtomicU64,
    misses: AtomicU64,
    stopped: AtomicBool,
}

impl Traffic {
    /// Runs `event` amid calls, then reads every key, and checks that no read missed.
    async fn around(what: &str, clients: &[Client], event: impl Future) -> Arc<Traffic> {
        let traffic = Arc::new(Traffic {
            keys: keys(KEYS),
            acknowledged: (0..KEYS).map(|_| 0.into()).collect(),
            reads: 0.into(),
            misses: 0.into(),
            stopped: false.into(),
        });
        let call = |(caller, client): (usize, &Client)| {
            tokio::spawn(traffic.clone().call(caller, client.clone()))
        };
        let callers = clients.iter().cycle().take(CALLERS).enumerate();
        let callers: Vec<_> = callers.map(call).collect();
        traffic.wait_for_reads(100).await;
        event.await;
        traffic.wait_for_reads(KEYS as u64).await;
        traffic.stopped.store(true, SeqCst);
        for caller in callers {
            caller.await.unwrap();
        }
        traffic.check_hits(what, &clients[0]).await;
        traffic
    }

    async fn wait_for_reads(&self, count: u64) {
        let target = self.reads.load(SeqCst) + count;
        eventually("more reads", async || self.reads.load(SeqCst) >= target).await;
    }

    async fn call(self: Arc<Self>, caller: usize, client: Client) {
        let mut rng = Rng::with_seed(caller as u64);
        while !self.stopped.load(SeqCst) {
            if rng.u8(..10) == 0 {
                let own = rng.usize(..KEYS / CALLERS) * CALLERS + caller;
                let version = self.acknowledged[own].load(SeqCst) + 1;
                put(&client, &self.keys[own], version).await;
                self.acknowledged[own].store(version, SeqCst);
            } else {
                self.read(&client, rng.usize(..KEYS)).await;
            }
        }
    }

    async fn read(&self, client: &Client, index: usize) {
        let least = self.acknowledged[index].load(SeqCst);
        match read(client, &self.keys[index]).await {
            Some(version) => assert!(version >= least, "key {index}: {version} after {least}"),
            None => drop(self.misses.fetch_add(1, SeqCst)),
        }
        self.reads.fetch_add(1, SeqCst);
    }

    async fn check_hits(&self, what: &str, client: &Client) {
        join_all((0..KEYS).map(|index| self.read(client, index))).await;
        let (reads, misses) = (self.reads.swap(0, SeqCst), self.misses.swap(0, SeqCst));
        assert_eq!(misses, 0, "{what}: misses in {reads} reads");
    }
}

async fn keeps_hits(what: &str, backend: Backend, old: impl Into<Layout>, new: impl Into<Layout>) {
    let (client, keys) = (with_handover().connect(old).await.unwrap(), keys(KEYS));
    put_all(&client, &keys, 0).await;
    let owners = || keys.iter().map(|key| owner_name(&client, key));
    let before: Vec<_> = owners().collect();
    let switch = async { client.set_servers(new).await.unwrap() };
    let what = format!("{what} on {backend:?}");
    Traffic::around(&what, std::slice::from_ref(&client), switch).await;
    let moved = owners().zip(before).filter(|(now, before)| now != before);
    assert!(moved.count() > KEYS / 10);
}

async fn growing_keeps_its_hits(backend: Backend) {
    let fleet = backend.fleet(10).await;
    keeps_hits(
        "8 to 10",
        backend,
        named(&fleet, 0..8),
        named(&fleet, 0..10),
    )
    .await;
}

async fn shrinking_keeps_its_hits(backend: Backend) {
    let fleet = backend.fleet(10).await;
    keeps_hits(
        "10 to 8",
        backend,
        named(&fleet, 0..10),
        named(&fleet, 0..8),
    )
    .await;
}

async fn changing_weights_keeps_its_hits(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let even = named(&fleet, 0..4);
    let weigh = |(server, weight)| format!("{server}:{weight}");
    let weighted: Vec<_> = even.iter().zip([1, 2, 3, 4]).map(weigh).collect();
    keeps_hits("weights", backend, &even, weighted).await;
}

async fn changing_scheme_keeps_its_hits(backend: Backend) {
    let fleet = backend.fleet(8).await;
    let [old, new] =
        [Scheme::Ketama, Scheme::Ring].map(|it| Layout::from(named(&fleet, 0..8)).scheme(it));
    keeps_hits("ketama to ring", backend, old, new).await;
}

async fn a_drain_is_safe_under_traffic(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..4));
    plant(&old, &keys(KEYS), 0).await;
    let clients = [switched(&old, &new).await, switched(&old, &new).await];
    let operator = switched(&old, &new).await;
    let drain = async {
        let report = operator.drain(&Drain::all_keys(), |_| ()).await.unwrap();
        assert!(report.to_move > 0);
    };
    let traffic = Traffic::around(&format!("drain on {backend:?}"), &clients, drain).await;
    let only_new = outsider(&new).await.get_many::<Raw>(&traffic.keys).await;
    assert!(only_new.into_iter().all(|found| found.unwrap().is_some()));
}

async fn counters_and_locks_survive_a_run_of_changes(backend: Backend) {
    let (fleet, counters) = (backend.fleet(3).await, keys(8));
    let client = connect(named(&fleet, [0])).await;
    put_all(&client, &counters, 0).await;
    assert!(take_lock(&client, KEY).await);
    let (sum, stopped) = (
        Arc::new(AtomicU64::new(0)),
        Arc::new(AtomicBool::new(false)),
    );
    let count = |caller: usize| {
        let (client, sum, stopped) = (client.clone(), sum.clone(), stopped.clone());
        let key = counters[caller % counters.len()].clone();
        tokio::spawn(async move {
            while !stopped.load(SeqCst) {
                match caller % 3 {
                    0 => assert!(client.incr(&key, 1).await.unwrap().is_some()),
                    1 => assert!(client.incr_or_create(&key, 1, HOUR).await.is_ok()),
                    _ => {
                        let add_one = |count: Option<u64>| count.expect("a counter") + 1;
                        client.update(&key, HOUR, add_one).await.unwrap();
                    }
                }
                sum.fetch_add(1, SeqCst);
                assert!(!take_lock(&client, KEY).await, "the lock was taken twice");
                assert!(read(&client, &key).await.is_some());
            }
        })
    };
    let callers: Vec<_> = (0..CALLERS).map(count).collect();
    for server in [1, 2, 0, 1, 0, 2, 1, 2, 0, 1] {
        let target = sum.load(SeqCst) + 20;
        eventually("more increments", async || sum.load(SeqCst) >= target).await;
        client.set_servers(named(&fleet, [server])).await.unwrap();
    }
    stopped.store(true, SeqCst);
    for caller in callers {
        caller.await.unwrap();
    }
    let counts = client.get_many::<u64>(&counters).await;
    let total: u64 = counts.into_iter().map(|it| it.unwrap().unwrap()).sum();
    assert_eq!(total, sum.load(SeqCst));
}
