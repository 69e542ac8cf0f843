//! A change that is rolled across several clients, or rolled back.

use memshard_tests::{Backend, keys, on_both};

use crate::common::*;
use crate::support::*;

on_both_clocks!(
    a_prepared_client_follows_and_every_write_is_seen,
    a_late_switch_keeps_what_early_ones_wrote,
    a_rollback_keeps_hits_and_locks,
);
on_both!(
    a_second_attempt_ignores_the_first_ones_copies,
    a_prepared_client_does_not_need_the_next_server,
);

async fn a_prepared_client_follows_and_every_write_is_seen(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let (behind, ahead) = (prepared(&old, &new).await, switched(&old, &new).await);
    until_in_force([&behind, &ahead], &new).await;
    for verb in Verb::writes() {
        let (key, written) = (verb.key(), verb.expect(Some(50)).1);
        put(&behind, &key, 50).await;
        assert_eq!(read(&ahead, &key).await, Some(50));
        verb.run(&behind, &key).await;
        assert_eq!(read(&ahead, &key).await, written, "{verb:?}");

        put(&behind, &key, 50).await;
        verb.run(&ahead, &key).await;
        assert_eq!(read(&ahead, &key).await, written, "{verb:?}");
        assert_eq!(read(&behind, &key).await, written, "{verb:?}");
    }
}

async fn a_late_switch_keeps_what_early_ones_wrote(backend: Backend) {
    let case = async |redeploys| {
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
    };
    tokio::join!(case(false), case(true));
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
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    for (from, to, value) in [(&old, &new, 1), (&new, &old, 2)] {
        let client = switched(from, to).await;
        put(&client, KEY, value).await;
        client.close().await;
    }
    assert_eq!(read(&switched(&old, &new).await, KEY).await, Some(2));
}

async fn a_prepared_client_does_not_need_the_next_server(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let client = prepared(&old, &new).await;
    fleet[1].kill();
    check_every_verb(&client, None).await;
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
    early.close().await;
    let late = switched([old.address()], [new.address()]).await;
    late.set_servers([old.address()]).await.unwrap();
    assert_eq!(read(&late, KEY).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn another_applications_change_does_not_reopen_the_window() {
    let [old, new, unrelated] = stubs().await;
    let early = finish_handover(&old, &new).await;
    put(&early, KEY, 2).await;
    let other = memshard_tests::patient().fleet("other");
    let other = other
        .connect([new.address(), unrelated.address()])
        .await
        .unwrap();
    other.set_servers([unrelated.address()]).await.unwrap();
    other.close().await;
    let late = switched([old.address()], [new.address()]).await;
    assert_eq!(read(&late, KEY).await, Some(2));
}
