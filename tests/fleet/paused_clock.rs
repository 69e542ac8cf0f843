//! An application's own tests under tokio's paused clock.

use std::time::{Duration, Instant};

use memshard::Client;
use memshard_stub::{Cluster, When};
use memshard_tests::{Backend, keys};

use crate::common::*;
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn calls_work_between_sleeps() {
    let (stubs, began) = (Cluster::start(3).await.unwrap(), Instant::now());
    let writer = Client::connect(stubs.addresses()).await.unwrap();
    let reader = Client::connect(stubs.addresses()).await.unwrap();
    for (round, seconds) in (0..).zip([0, 1, 3, 60, 3600]) {
        put(&writer, KEY, round).await;
        pass(seconds).await;
        assert_eq!(read(&reader, KEY).await, Some(round));
    }
    assert!(began.elapsed() < Duration::from_secs(20));
}

#[tokio::test(start_paused = true)]
async fn a_change_keeps_its_hits() {
    let (stubs, keys) = (Cluster::start(3).await.unwrap(), keys(50));
    let list = stubs.addresses();
    let client = Client::connect(&list[..2]).await.unwrap();
    put_all(&client, &keys, 1).await;
    client.set_servers(&list).await.unwrap();
    assert!(is_in_force(&client, &list));
    assert_eq!(hits(&client, &keys, 1).await, keys.len());
}

#[tokio::test(start_paused = true)]
async fn sleeping_for_30_days_is_quick() {
    let fleet = Backend::Stub.fleet(3).await;
    let client = Client::connect(fleet.addresses()).await.unwrap();
    put(&client, KEY, 1).await;
    let (polls, began) = (watch_roster(&fleet, &When::any()), Instant::now());
    pass(30 * 86_400).await;
    assert_eq!(read(&client, KEY).await, Some(1));
    // A poll each second would make 7.8 million.
    assert!(total(&polls) < 20_000, "{}", total(&polls));
    assert!(began.elapsed() < Duration::from_secs(60));
}
