//! Servers that fail in the middle of a handover.

use std::time::Duration;

use memshard::{Client, ServerState};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, HOUR, connect, eventually, in_time, keys, on_both, until_state};

use crate::common::*;
use crate::support::*;

on_both!(
    a_killed_old_server_gives_plain_misses,
    a_frozen_old_server_stops_slowing_calls,
    a_restarted_new_server_is_filled_again,
);

async fn a_killed_old_server_gives_plain_misses(backend: Backend) {
    for dies_first in [true, false] {
        let fleet = backend.fleet(2).await;
        let [old, new] = alone(&fleet);
        let client = connect(&old).await;
        put_all(&client, &Verb::keys(), 50).await;
        if dies_first {
            fleet[0].kill();
        }
        client.set_servers(&new).await.unwrap();
        fleet[0].kill();
        in_time("every verb", check_every_verb(&client, None)).await;
    }
}

async fn a_frozen_old_server_stops_slowing_calls(backend: Backend) {
    let (fleet, keys) = (backend.fleet(2).await, keys(200));
    let [old, new] = alone(&fleet);
    let hasty = with_handover().timeout(Duration::from_secs(2));
    let client = hasty.connect(&old).await.unwrap();
    put_all(&client, &keys, 1).await;
    client.set_servers(&new).await.unwrap();
    fleet[0].freeze();
    // Waiting a quarter of the deadline in each of these would take far longer than is allowed.
    in_time("400 calls", async {
        for key in &keys[1..] {
            assert_eq!(read(&client, key).await, None);
            client.delete(key).await.unwrap();
        }
    })
    .await;
    fleet[0].resume();
    assert_eq!(copies(&old, &keys, 1).await, keys.len());
    assert_eq!(hits(&client, &keys, 0).await, 0, "it has been left out");
}

async fn a_restarted_new_server_is_filled_again(backend: Backend) {
    let (fleet, keys) = (backend.fleet(2).await, keys(100));
    let [old, new] = alone(&fleet);
    plant(&new, &keys, 0).await;
    plant(&old, &keys, 1).await;
    let client = switched(&old, &new).await;
    assert_eq!(hits(&client, &keys, 1).await, 100);
    put_all(&client, &keys[..50], 2).await;
    fleet[1].restart().await;
    eventually("an answer", async || client.get::<u64>(KEY).await.is_ok()).await;
    assert_eq!(hits(&client, &keys[..50], 2).await, 0);
    assert_eq!(hits(&client, &keys[50..], 1).await, 50);
}

#[tokio::test(start_paused = true)]
async fn a_write_waits_for_an_old_server_that_is_soon_back() {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into()], 50).await;
    let client = switched([old.address()], [new.address()]).await;
    old.cut();
    assert_eq!(read(&client, KEY).await, None);
    let heal = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        old.heal();
    };
    assert_eq!(tokio::join!(Verb::Incr.run(&client, KEY), heal).0, Some(53));
}

/// A process deletes each verb's key while the old server is cut off, and exits. Returns another.
async fn miss_deletes(old: &Stub, new: &Stub) -> Client {
    plant([old.address()], &Verb::keys(), 50).await;
    let start = || switched([old.address()], [new.address()]);
    let (writer, other) = (start().await, start().await);
    old.cut();
    let began = tokio::time::Instant::now();
    for deleted in writer.delete_many(Verb::keys()).await {
        deleted.unwrap();
    }
    assert!(
        began.elapsed() < Duration::from_secs(6),
        "{:?}",
        began.elapsed()
    );
    writer.close().await;
    old.heal();
    assert_eq!(old.item_count(), Verb::ALL.len());
    other
}

#[tokio::test(start_paused = true)]
async fn another_client_does_not_copy_what_the_old_server_failed_to_delete() {
    let [old, new] = stubs().await;
    let _other = miss_deletes(&old, &new).await;
    check_every_verb(&switched([old.address()], [new.address()]).await, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_missed_delete_stays_deleted_after_a_further_change() {
    let [old, new, third] = stubs().await;
    let other = miss_deletes(&old, &new).await;
    other.set_servers([third.address()]).await.unwrap();
    check_every_verb(&other, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_missed_delete_stays_deleted_after_a_change_back() {
    let [old, new] = stubs().await;
    let other = miss_deletes(&old, &new).await;
    other.set_servers([old.address()]).await.unwrap();
    check_every_verb(&other, None).await;
}

#[tokio::test]
async fn a_client_remembers_its_own_missed_delete_after_a_change_back() {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into()], 1).await;
    let client = switched([old.address()], [new.address()]).await;
    old.cut();
    put(&client, KEY, 2).await;
    client.set_servers([old.address()]).await.unwrap();
    old.heal();
    until_state(&client, 0, ServerState::Up).await;
    assert_eq!(read(&client, KEY).await, Some(2));
}

#[tokio::test]
async fn a_write_that_fails_at_the_new_server_hides_both_copies() {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into(), "n".into()], 1).await;
    let client = switched([old.address()], [new.address()]).await;
    assert_eq!(read(&client, KEY).await, Some(1));
    new.cut();
    assert!(client.set(KEY, 2, HOUR).await.is_err());
    assert!(client.incr("n", 1).await.is_err());
    until_state(&client, 0, ServerState::Down).await;
    new.heal();
    until_state(&client, 0, ServerState::Up).await;
    assert_eq!(read(&client, KEY).await, None);
    assert_eq!(read(&client, "n").await, Some(1), "a failed increment");
}

#[tokio::test]
async fn a_connection_lost_during_a_copy_costs_no_value() {
    for command in ["mg", "cas"] {
        for fault in [Fault::Close, Fault::CloseAfterRunning] {
            let [old, new] = stubs().await;
            plant([old.address()], &[KEY.into()], 1).await;
            let client = switched([old.address()], [new.address()]).await;
            let lost = new.inject(When::command(command).key(KEY).times(1), fault);
            assert!(!matches!(client.add(KEY, 2, HOUR).await, Ok(true)));
            assert_eq!(lost.count(), 1);
            assert_eq!(read(&client, KEY).await, Some(1), "{command}");
        }
    }
}
