//! Random calls, cancellations, faults and changes of servers, with every answer checked.
//!
//! `MEMSHARD_CHAOS_CALLS` sets the least number of calls in each test, and `MEMSHARD_CHAOS_SEED`
//! the seed. The seed fixes what each caller and saboteur does, but not how they interleave.
//!
//! ```sh
//! MEMSHARD_CHAOS_CALLS=10000000 cargo test --release -p memshard-tests --test chaos -- \
//!     --include-ignored --nocapture
//! ```

mod caller;
mod membership;
mod oracle;
mod resources;
mod saboteur;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use memshard::{Client, ServerSnapshot, ServerState};
use memshard_tests::{Backend, Fleet, eventually, in_time};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use caller::{Caller, Verb};
use membership::Membership;
use oracle::{KEYS, Oracle};
use resources::Resources;

const SERVERS: usize = 5;
const CALLERS: usize = 96;
/// Short, so that many faults outlast it.
const TIMEOUT: Duration = Duration::from_millis(100);
const FAULTS_PER_ROUND: u64 = 6;
const CALLS_PER_ROUND: u64 = 500_000;
/// Room for the allocator's whims, and for the earlier rings that a client remembers.
const MEMORY_SLACK: u64 = 32 << 20;

macro_rules! modes {
    ($($name:ident: $membership:ident),+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn stub() {
                run_alone(Backend::Stub, Membership::$membership);
            }

            #[test]
            #[ignore = "needs memcached"]
            fn memcached() {
                run_alone(Backend::Memcached, Membership::$membership);
            }
        }
    )+};
}

modes!(fixed_list: Fixed, plain_changes: Changing, changes_with_handover: HandedOver);

/// Memory and descriptors belong to the whole process, so the tests take turns. Even a runtime
/// has descriptors, so it is made only when the turn has come.
fn run_alone(backend: Backend, membership: Membership) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(run(backend, membership));
}

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|why| panic!("{name}: {why}"));
    std::env::var(name).map_or(default, parse)
}

async fn run(backend: Backend, membership: Membership) {
    let calls = setting("MEMSHARD_CHAOS_CALLS", 10_000);
    let seed = setting("MEMSHARD_CHAOS_SEED", 1);
    println!("{backend:?}, {membership:?}, seed {seed}");

    let fleet = backend.fleet(SERVERS).await;
    let without_client = Resources::now();
    let builder = membership.configure(Client::builder().timeout(TIMEOUT));
    let mut chaos = Chaos {
        client: builder.connect(fleet.addresses()).await.unwrap(),
        fleet,
        membership,
        oracle: Arc::default(),
        rng: Rng::with_seed(seed),
    };
    chaos.recover().await;
    let at_rest = Resources::now();

    let rounds = calls.div_ceil(CALLS_PER_ROUND).max(2);
    let mut warm_memory = None;
    for round in 1..=rounds {
        chaos.storm(calls * round / rounds).await;
        chaos.recover().await;
        let now = at_rest.regained().await;
        println!("round {round}: {now}");
        let limit = *warm_memory.get_or_insert(now.memory) + MEMORY_SLACK;
        assert!(now.memory <= limit, "memory grew past {limit}: {now}");
    }

    println!("{}", chaos.oracle.seen);
    chaos.oracle.seen.assert_eventful(membership);
    drop(chaos.client);
    without_client.regained().await;
}

struct Chaos {
    client: Client,
    fleet: Fleet,
    membership: Membership,
    oracle: Arc<Oracle>,
    rng: Rng,
}

impl Chaos {
    /// Runs callers, faults and changes until the count of calls reaches `calls`.
    async fn storm(&mut self, calls: u64) {
        let (stop, seen) = (CancellationToken::new(), &self.oracle.seen);
        let faults = seen.faults.load(Relaxed) + FAULTS_PER_ROUND;
        let callers = (0..CALLERS).map(|_| {
            let caller = Caller::new(&self.client, &self.oracle, self.rng.fork());
            tokio::spawn(caller.run(stop.clone()))
        });
        let callers = futures_util::future::try_join_all(callers.collect::<Vec<_>>());
        // Each has servers of its own, so that faults overlap but never undo each other.
        let saboteurs = self.fleet.chunks(SERVERS.div_ceil(2));
        let saboteurs = saboteurs.map(|own| saboteur::run(own, self.rng.fork(), seen, &stop));
        let saboteurs = join_all(saboteurs.collect::<Vec<_>>());
        let (addresses, rng) = (self.fleet.addresses(), self.rng.fork());
        let changes = (self.membership).run(&self.client, &addresses, rng, seen, &stop);
        let referee = async {
            while seen.calls.load(Relaxed) < calls || seen.faults.load(Relaxed) < faults {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            stop.cancel();
        };
        let callers = async { callers.await.expect("a caller found a fault") };
        tokio::join!(callers, saboteurs, changes, referee);
    }

    /// Checks what the storm left behind, and then that every key can be stored and read again.
    async fn recover(&self) {
        let (client, oracle) = (&self.client, &self.oracle);
        let listed = client.set_servers(self.fleet.addresses());
        in_time("the first list", listed).await.unwrap();
        let is_calm = |server: &ServerSnapshot| {
            server.state == ServerState::Up && server.in_flight + server.pending_deletes == 0
        };
        eventually("calm", async || client.snapshot().iter().all(is_calm)).await;

        let all: Vec<usize> = (0..KEYS).collect();
        let caller = Caller::new(client, oracle, Rng::with_seed(0));
        for keys in all.chunks(100) {
            eventually("reads to work", async || {
                caller.get_many(keys).await.is_some()
            })
            .await;
            eventually("every key to hit again", async || {
                caller.write(Verb::SetMany, keys).await;
                caller.get_many(keys).await == Some(keys.len())
            })
            .await;
        }
    }
}
