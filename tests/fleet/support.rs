//! Servers, clients and checks that the tests share.

use std::ops::RangeBounds;
use std::time::Duration;

use memshard::{Client, Layout};
use memshard_stub::{Fault, Stub, Trigger, When};
use memshard_tests::{Backend, Fleet, TestServer, connect, patient};
use tokio::time::{Instant, sleep};

use crate::common::*;

pub const ROSTER: &str = "memshard:own:roster:default";

pub async fn stubs(count: usize) -> Fleet {
    Backend::Stub.fleet(count).await
}

pub fn stub(server: &TestServer) -> &Stub {
    match server {
        TestServer::Stub(stub) => stub,
        TestServer::Memcached(_) => panic!("this test needs a stub"),
    }
}

pub async fn clients<const N: usize>(list: &[String]) -> [Client; N] {
    let mut clients = Vec::new();
    for _ in 0..N {
        clients.push(connect(list).await);
    }
    clients.try_into().unwrap()
}

/// Gives an idle fleet `old` as a list that it has left behind, and returns two members on `new`.
pub async fn grown(old: &[String], new: &[String]) -> [Client; 2] {
    [switched(old, new).await, connect(new).await]
}

pub async fn passive(list: impl Into<Layout>) -> Client {
    patient().passive(true).connect(list).await.unwrap()
}

pub async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Reads `keys` each second, as a working process does. All must hit, under `list`.
pub async fn stay(seconds: u64, clients: &[Client], list: &[String], keys: &[String], value: u64) {
    for second in 0..seconds {
        pass(1).await;
        for client in clients {
            assert!(is_in_force(client, list), "changed after {second} s");
            assert_eq!(hits(client, keys, value).await, keys.len());
        }
    }
}

/// Splits `keys` into those that `client` puts on the server `name`, and the others.
pub fn split(client: &Client, name: &str, keys: &[String]) -> (Vec<String>, Vec<String>) {
    let is_there = |key: &String| owner_name(client, key) == name;
    let (there, elsewhere): (Vec<_>, Vec<_>) = keys.iter().cloned().partition(is_there);
    assert!(!there.is_empty() && !elsewhere.is_empty());
    (there, elsewhere)
}

/// Counts the commands on the roster that `when` matches, on each server.
pub fn watch_roster(fleet: &Fleet, when: &When) -> Vec<Trigger> {
    let count =
        |server| stub(server).inject(when.clone().key(ROSTER), Fault::Delay(Duration::ZERO));
    fleet.iter().map(count).collect()
}

pub fn roster_writes() -> When {
    When::commands(["set", "add", "cas", "ms", "md", "delete"])
}

pub fn total(triggers: &[Trigger]) -> usize {
    triggers.iter().map(Trigger::count).sum()
}

#[track_caller]
pub fn check_seconds(what: &str, since: Instant, bounds: impl RangeBounds<f64>) {
    let taken = since.elapsed().as_secs_f64();
    println!("{what} took {taken:.2} s");
    assert!(bounds.contains(&taken), "{what} took {taken:.2} s");
}

/// A promised time holds exactly on the paused clock. The real one needs room for a busy machine.
pub fn promised(backend: Backend, seconds: f64) -> f64 {
    match backend {
        Backend::Stub => seconds,
        Backend::Memcached => seconds * 2.5,
    }
}
