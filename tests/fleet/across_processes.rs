//! Real processes on real memcached, killed and stopped in the middle of changes.
//!
//! The test runs its own binary as the workers. They keep a ledger on a server of its own, so no
//! clocks are compared, and what a killed worker had done is still known.

use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use memshard::{Client, Effect};
use memshard_tests::{Backend, HOUR, RawConnection, connect, eventually, keys, patient};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

use crate::common::*;
use crate::support::*;

const TEST: &str =
    "across_processes::killed_and_stopped_processes_cause_no_stale_read_or_second_holder";
/// The worker's slot, the ledger's address, its previous list and its list, apart by spaces.
const ORDERS: &str = "MEMSHARD_TEST_WORKER";
const SLOTS: usize = 3;
const VALUES: usize = 120;
const LOCKS: usize = 1500;
const LONGEST_RUN: Duration = Duration::from_secs(110);

struct Ledger(RawConnection);

impl Ledger {
    async fn number(&mut self, name: &str) -> u64 {
        let text = self.0.get(name).await;
        text.map_or(0, |text| {
            String::from_utf8(text).unwrap().trim().parse().unwrap()
        })
    }

    /// Whether this is the first claim.
    async fn claim(&mut self, name: &str) -> bool {
        self.0.request(format!("add {name} 0 0 1\r\n0")).await == "STORED"
    }

    async fn count(&mut self, name: &str) -> u64 {
        self.claim(name).await;
        self.0
            .request(format!("incr {name} 1"))
            .await
            .parse()
            .unwrap()
    }

    async fn until_more(&mut self, name: &str, count: u64) {
        let goal = self.number(name).await + count;
        eventually(name, async || self.number(name).await >= goal).await;
    }
}

/// Killed when dropped.
struct Worker(Child);

impl Worker {
    fn start(slot: usize, ledger: &str, previous: &[String], list: &[String]) -> Worker {
        let orders = format!("{slot} {ledger} {} {}", previous.join(","), list.join(","));
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([TEST, "--exact", "--include-ignored", "--nocapture"]);
        command
            .env(ORDERS, orders)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        Worker(command.spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if it has already ended.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

async fn work(orders: &str) {
    // The pipe closes if the test dies.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    let [slot, ledger, previous, list] = Vec::from_iter(orders.split(' '))[..] else {
        panic!("bad orders: {orders}");
    };
    let parse = |list: &str| Vec::from_iter(list.split(',').map(String::from));
    let client = patient()
        .previous(parse(previous))
        .connect(parse(list))
        .await
        .unwrap();
    let (slot, began) = (slot.parse().unwrap(), Instant::now());
    let mut ledger = Ledger(RawConnection::open(ledger).await);
    while began.elapsed() < LONGEST_RUN {
        if let Err(error) = call(&client, &mut ledger, slot).await {
            let outcome = if error.to_string().contains("not in this client's list") {
                format!("lacked_a_server:{slot}")
            } else {
                eprintln!("worker {slot}: {error}");
                let is_in_doubt = error.effect() == Effect::Unknown;
                if is_in_doubt { "doubts" } else { "failures" }.into()
            };
            ledger.count(&outcome).await;
        }
        ledger.count(&format!("calls:{slot}")).await;
        sleep(Duration::from_millis(5)).await;
    }
}

async fn call(client: &Client, ledger: &mut Ledger, slot: usize) -> memshard::Result<()> {
    match fastrand::u8(..4) {
        0 => {
            // Each value has one writer, so that its versions are stored in their order.
            let key = format!("key:{}", fastrand::usize(..VALUES / SLOTS) * SLOTS + slot);
            let version = ledger.count("versions").await;
            client.set(&key, version, HOUR).await?;
            ledger.0.set(&key, version.to_string()).await;
        }
        1 => {
            let lock = format!("lock:{}", fastrand::usize(..LOCKS));
            if client.add(&lock, 1, HOUR).await? {
                let is_first = ledger.claim(&lock).await;
                ledger
                    .count(if is_first {
                        "holders"
                    } else {
                        "second_holders"
                    })
                    .await;
            }
        }
        _ => {
            check_value(
                client,
                ledger,
                &format!("key:{}", fastrand::usize(..VALUES)),
            )
            .await?
        }
    }
    Ok(())
}

async fn check_value(client: &Client, ledger: &mut Ledger, key: &str) -> memshard::Result<()> {
    let acknowledged = ledger.number(key).await;
    let outcome = match client.get::<u64>(key).await? {
        None => "misses",
        Some(version) if version < acknowledged => "stale_reads",
        Some(_) => "hits",
    };
    ledger.count(outcome).await;
    Ok(())
}

async fn until_stage(raw: &mut RawConnection, stage: &str) {
    eventually(stage, async || {
        let roster = raw.get(ROSTER).await.unwrap();
        String::from_utf8_lossy(&roster)
            .lines()
            .any(|line| line.starts_with(stage))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn killed_and_stopped_processes_cause_no_stale_read_or_second_holder() {
    if let Ok(orders) = env::var(ORDERS) {
        return work(&orders).await;
    }
    let fleet = Backend::Memcached.fleet(6).await;
    let (small, large) = (named(&fleet, 0..3), named(&fleet, 0..5));
    let (address, mut ledger) = (fleet[5].address(), Ledger(fleet[5].raw().await));
    let first = connect(&small).await;
    put_all(&first, &keys(VALUES), 0).await;
    first.close().await;
    let (observer, mut raw) = (passive(&large).await, fleet[0].raw().await);

    let start = |slot, list: &[String]| Worker::start(slot, &address, &large, list);
    let mut workers = [0, 1, 2].map(|slot| start(slot, &small));
    for slot in 0..SLOTS {
        ledger.until_more(&format!("calls:{slot}"), 50).await;
    }
    for (stopped, list) in [(2, &large), (0, &small)] {
        // One is stopped in the midst of its calls with the old list, and sleeps through the change.
        let [killed, other] = [(stopped + 1) % SLOTS, (stopped + 2) % SLOTS];
        for slot in [killed, other] {
            workers[slot].signal(Signal::KILL);
            workers[slot] = start(slot, list);
            ledger.until_more(&format!("calls:{slot}"), 20).await;
        }
        workers[stopped].signal(Signal::STOP);
        until_stage(&mut raw, "announced").await;
        workers[killed].signal(Signal::KILL);
        workers[killed] = start(killed, list);
        until_in_force([&observer], list).await;
        ledger.until_more(&format!("calls:{other}"), 150).await;
        workers[stopped].signal(Signal::CONT);
        for slot in 0..SLOTS {
            ledger.until_more(&format!("calls:{slot}"), 100).await;
        }
        workers[stopped].signal(Signal::KILL);
        workers[stopped] = start(stopped, list);
        ledger.until_more(&format!("calls:{stopped}"), 20).await;
    }
    drop(workers);

    for key in keys(VALUES) {
        check_value(&observer, &mut ledger, &key).await.unwrap();
    }
    for lock in (0..LOCKS).map(|index| format!("lock:{index}")) {
        let was_taken = ledger.0.get(&lock).await.is_some();
        assert!(
            !was_taken || read(&observer, &lock).await.is_some(),
            "{lock} is free"
        );
    }
    // Only the worker that slept through the addition had a list that the fleet had left behind.
    let lacked = ["lacked_a_server:0", "lacked_a_server:1"];
    for harm in ["stale_reads", "second_holders", "failures"]
        .into_iter()
        .chain(lacked)
    {
        assert_eq!(ledger.number(harm).await, 0, "{harm}");
    }
    // Each stop may catch one write, which then fails or leaves its key absent.
    assert!(ledger.number("doubts").await <= 2);
    let (hits, misses) = (ledger.number("hits").await, ledger.number("misses").await);
    assert!(
        hits > 500 && misses * 50 < hits,
        "{hits} hits, {misses} misses"
    );
    assert!(ledger.number("holders").await > 100);
}
