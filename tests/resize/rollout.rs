//! A change that is rolled across several clients, or rolled back.

use memshard::ErrorKind;
use memshard_tests::{Backend, connect, keys, on_both};

use crate::support::*;

on_both!(
    every_write_is_seen_across_the_two_steps,
    a_late_switch_keeps_what_early_ones_wrote,
    a_rollback_keeps_hits_and_locks,
    a_second_attempt_ignores_the_first_ones_copies,
    a_cancelled_preparation_stops_deleting,
);

async fn every_write_is_seen_across_the_two_steps(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let (behind, ahead) = (prepared(&old, &new).await, switched(&old, &new).await);
    for verb in Verb::writes() {
        let (key, written) = (verb.key(), verb.expect(Some(50)).1);
        put(&behind, &key, 50).await;
        assert_eq!(read(&ahead, &key).await, Some(50));
        verb.run(&behind, &key).await;
        assert_eq!(read(&ahead, &key).await, written, "{verb:?}");

        put(&behind, &key, 50).await;
        verb.run(&ahead, &key).await;
        assert_eq!(read(&ahead, &key).await, written, "{verb:?}");
        assert_eq!(read(&behind, &key).await, None, "{verb:?}");
    }
}

async fn a_late_switch_keeps_what_early_ones_wrote(backend: Backend) {
    for redeploys in [false, true] {
        let fleet = backend.fleet(2).await;
        let [old, new] = alone(&fleet);
        let (early, mut late) = (prepared(&old, &new).await, prepared(&old, &new).await);
        early.set_servers(&new).await.unwrap();
        put_all(&early, &Verb::keys(), 50).await;
        match redeploys {
            true => late = switched(&old, &new).await,
            false => late.set_servers(&new).await.unwrap(),
        }
        check_every_verb(&late, Some(50)).await;
    }
}

async fn a_rollback_keeps_hits_and_locks(backend: Backend) {
    let (fleet, keys) = (backend.fleet(2).await, keys(100));
    let [old, new] = alone(&fleet);
    let clients = [prepared(&old, &new).await, prepared(&old, &new).await];
    put_all(&clients[0], &keys, 1).await;
    for client in &clients {
        client.set_servers(&new).await.unwrap();
    }
    put_all(&clients[0], &keys[..50], 2).await;
    assert!(take_lock(&clients[0], KEY).await);
    for client in &clients {
        client.prepare(&old).await.unwrap();
    }
    for client in &clients {
        client.set_servers(&old).await.unwrap();
        assert_eq!(hits(client, &keys[..50], 2).await, 50);
        assert_eq!(hits(client, &keys[50..], 1).await, 50);
    }
    assert!(!take_lock(&clients[1], KEY).await);
}

async fn a_second_attempt_ignores_the_first_ones_copies(backend: Backend) {
    for prepares in [false, true] {
        let fleet = backend.fleet(2).await;
        let [old, new] = alone(&fleet);
        put(&switched(&old, &new).await, KEY, 1).await;
        if prepares {
            put(&connect(&old).await, KEY, 2).await;
            prepared(&old, &new).await;
        } else {
            put(&handing_over(&old).await, KEY, 2).await;
        }
        assert_eq!(read(&switched(&old, &new).await, KEY).await, Some(2));
    }
}

async fn a_cancelled_preparation_stops_deleting(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let client = prepared(&old, &new).await;
    client.set_servers(&old).await.unwrap();
    fleet[1].kill();
    check_every_verb(&client, None).await;
}

#[tokio::test]
async fn preparing_needs_the_handover_option() {
    let [old, new] = stubs().await;
    let client = connect([old.address()]).await;
    let error = client.prepare([new.address()]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

#[tokio::test]
async fn a_process_started_after_the_window_does_not_read_the_old_server() {
    let [old, new] = stubs().await;
    let early = finish_handover(&old, &new).await;
    early.delete(KEY).await.unwrap();
    assert!(old.peek(KEY).is_some());
    let late = switched([old.address()], [new.address()]).await;
    assert_eq!(read(&late, KEY).await, None);
}

#[tokio::test]
async fn a_process_started_after_the_window_respects_held_locks() {
    let [old, new] = stubs().await;
    let early = finish_handover(&old, &new).await;
    assert!(take_lock(&early, "lock").await);
    let late = switched([old.address()], [new.address()]).await;
    assert!(!take_lock(&late, "lock").await, "the lock was taken twice");
}

#[tokio::test]
async fn a_process_started_after_the_window_changes_back_to_no_leftover() {
    let [old, new] = stubs().await;
    let early = finish_handover(&old, &new).await;
    put(&early, KEY, 2).await;
    let late = switched([old.address()], [new.address()]).await;
    late.set_servers([old.address()]).await.unwrap();
    assert_ne!(read(&late, KEY).await, Some(1));
}

#[tokio::test]
async fn another_applications_change_does_not_reopen_the_window() {
    let [old, new, unrelated] = stubs().await;
    let early = finish_handover(&old, &new).await;
    put(&early, KEY, 2).await;
    let other = connect([new.address(), unrelated.address()]).await;
    other.set_servers([unrelated.address()]).await.unwrap();
    other.close().await;
    let late = switched([old.address()], [new.address()]).await;
    assert_eq!(read(&late, KEY).await, Some(2));
}
