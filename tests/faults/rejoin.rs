//! What a server still holds when it comes back.

use std::convert::Infallible;
use std::time::Duration;

use memshard::Client;
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, HOUR, connect, count_hits, keys, on_both, store_all};

use crate::rig::*;

on_both!(
    a_failed_overwrite_hides_the_old_value_from_every_verb,
    a_flapping_link_never_brings_a_value_back,
    a_failed_add_incr_or_touch_deletes_nothing,
    only_the_written_keys_are_lost,
    a_cas_token_does_not_outlive_its_server,
    a_cas_token_outlives_a_reconnect,
);

const OVERWRITES: [&str; 6] = [
    "set",
    "delete",
    "set_many",
    "delete_many",
    "replace",
    "invalidate",
];
const LOOKS: [&str; 10] = [
    "get",
    "get_many",
    "get_item",
    "get_and_touch",
    "touch",
    "incr",
    "append",
    "add",
    "update",
    "fetch",
];

/// Whether `verb` finds a value under `key`.
pub async fn finds(client: &Client, verb: &str, key: &str) -> bool {
    let found = match verb {
        "get" => client.get::<u64>(key).await.map(|old| old.is_some()),
        "get_many" => (client.get_many::<u64>([key]).await.remove(0)).map(|old| old.is_some()),
        "get_item" => client.get_item::<u64>(key).await.map(|old| old.is_some()),
        "get_and_touch" => (client.get_and_touch::<u64>(key, HOUR).await).map(|old| old.is_some()),
        "touch" => client.touch(key, HOUR).await,
        "incr" => client.incr(key, 1).await.map(|sum| sum.is_some()),
        "append" => client.append(key, "0").await,
        "add" => client.add(key, 0, HOUR).await.map(|added| !added),
        "update" => (client.update(key, HOUR, |old| old.unwrap_or(0)).await).map(|n: u64| n != 0),
        _ => {
            let load = async || Ok::<u64, Infallible>(0);
            Ok(client.fetch(key, HOUR, load).await.unwrap() != 0)
        }
    };
    found.unwrap()
}

/// A key for each verb that can see a value, with that verb.
pub fn key_per_look(prefix: &str) -> [(String, &'static str); 10] {
    LOOKS.map(|look| (format!("{prefix}:{look}"), look))
}

async fn a_failed_overwrite_hides_the_old_value_from_every_verb(backend: Backend) {
    let rig = Relayed::start(backend).await;
    let client = &rig.client;
    for (key, look) in key_per_look("untouched") {
        write(client, &key, "7").await;
        assert!(finds(client, look, &key).await, "{key}");
    }
    let mut cases = Vec::new();
    for verb in OVERWRITES {
        for (key, look) in key_per_look(verb) {
            write(client, &key, "7").await;
            cases.push((verb, key, look));
        }
    }
    rig.cut().await;
    for (verb, key, _) in &cases {
        let failed = match *verb {
            "set" => client.set(key, 8, HOUR).await.is_err(),
            "delete" => client.delete(key).await.is_err(),
            "set_many" => client.set_many([(key, 8)], HOUR).await[0].is_err(),
            "delete_many" => client.delete_many([key]).await[0].is_err(),
            "replace" => client.replace(key, 8, HOUR).await.is_err(),
            _ => client
                .invalidate(key, Duration::from_secs(60))
                .await
                .is_err(),
        };
        assert!(failed, "{key}");
    }
    assert_eq!(client.snapshot()[0].pending_deletes, cases.len());
    // Slow replies let the looks race the deletes in the background.
    rig.relay.heal();
    rig.relay.delay(Duration::from_millis(20));
    memshard_tests::until_state(client, 0, memshard::ServerState::Up).await;
    let looks = cases.iter().map(async |(_, key, look)| {
        assert!(!finds(client, look, key).await, "{key}");
    });
    futures_util::future::join_all(looks).await;
}

async fn a_flapping_link_never_brings_a_value_back(backend: Backend) {
    let rig = Relayed::start(backend).await;
    for round in 0..5 {
        rig.cut().await;
        failure(rig.client.set("k", "failed", HOUR)).await;
        rig.heal().await;
        rig.client.set("k", round, HOUR).await.unwrap();
        rig.cut().await;
        failure(rig.client.get::<String>("k")).await;
        rig.heal().await;
        // Neither the failed write nor its clean-up follows the later one.
        until_calm(&rig.client).await;
        assert_eq!(rig.client.get("k").await.unwrap(), Some(round));
    }
}

async fn a_failed_add_incr_or_touch_deletes_nothing(backend: Backend) {
    let server = backend.server().await;
    let client = client_within(SHORT, [server.address()]).await;
    let mut other_process = server.raw().await;
    other_process.set("k", "5").await;

    server.freeze();
    // First with unknown outcomes, and then with the server marked down.
    for _ in 0..2 {
        tokio::join!(
            failure(client.add("k", "mine", HOUR)),
            failure(client.incr("k", 0)),
            failure(client.decr("k", 0)),
            failure(client.incr_or_create("k", 0, HOUR)),
            failure(client.touch("k", HOUR)),
            failure(client.get_and_touch::<String>("k", HOUR)),
        );
    }
    assert_eq!(client.snapshot()[0].pending_deletes, 0);
    server.resume();
    until_calm(&client).await;
    assert_eq!(read(&client, "k").await.as_deref(), Some("5"));
}

async fn only_the_written_keys_are_lost(backend: Backend) {
    let rig = Relayed::start(backend).await;
    let keys = keys(4000);
    let (written, unwritten) = keys.split_at(3000);
    store_all(&rig.client, &keys, own_value).await;
    rig.cut().await;
    let deleted = rig.client.delete_many(written).await;
    assert!(deleted.iter().all(Result::is_err));
    rig.heal().await;
    assert_eq!(count_hits(&rig.client, written, own_value).await, 0);
    assert_eq!(count_hits(&rig.client, unwritten, own_value).await, 1000);
    rig.assert_never_flushed().await;
}

#[tokio::test]
async fn a_key_stays_hidden_while_its_clean_up_fails() {
    let (stub, client) = stub_and_client().await;
    write(&client, "k", "old").await;
    let failing = stub.inject(When::commands(["delete", "md"]).key("k"), Fault::Close);
    failure(client.delete("k")).await;
    for _ in 0..5 {
        assert!(!matches!(client.get::<String>("k").await, Ok(Some(_))));
    }
    assert!(stub.peek("k").is_some());
    failing.release();
    assert_eq!(read(&client, "k").await, None);
}

#[tokio::test]
async fn a_store_that_the_server_refuses_hides_the_old_value() {
    let (stub, client) = stub_and_client().await;
    write(&client, "k", "old").await;
    let refusal = Fault::ReplaceReply(b"SERVER_ERROR Out of memory during read\r\n".to_vec());
    let _refusing = stub.inject(stores_of("k"), refusal);
    let error = failure(client.set("k", "unstored", HOUR)).await;
    assert_eq!(error.effect(), memshard::Effect::Refused);
    assert_eq!(client.get::<String>("k").await.unwrap(), None);
    assert_eq!(client.snapshot()[0].reconnects, 0);
}

/// Stores under `k` until the server issues `number` again, then tries the old token.
async fn assert_token_dies(client: &Client, address: String, restart: impl Future) {
    for _ in 0..5 {
        write(client, "k", "before").await;
    }
    let token = client.get_item::<String>("k").await.unwrap().unwrap().cas;
    restart.await;
    let mut other_process = memshard_tests::RawConnection::open(address).await;
    let reissued = format!("HD c{}", token.number());
    let mut stores = 0;
    while other_process.request("ms k 5 c\r\nafter").await != reissued {
        stores += 1;
        assert!(stores < 1000, "the number never came round again");
    }
    // The first call may be the one that finds the connection closed.
    read(client, "other").await;
    assert!(!client.cas("k", "lost update", HOUR, token).await.unwrap());
    assert_eq!(read(client, "k").await.as_deref(), Some("after"));
}

async fn a_cas_token_does_not_outlive_its_server(backend: Backend) {
    let server = backend.server().await;
    let client = connect([server.address()]).await;
    assert_token_dies(&client, server.address(), server.restart()).await;
}

#[tokio::test]
async fn a_restart_is_noticed_through_a_broken_handshake() {
    let stub = Stub::start().await.unwrap();
    let client = connect([stub.address()]).await;
    read(&client, "warm").await;
    let hiccup = stub.inject(When::command("stats").times(1), Fault::Close);
    assert_token_dies(&client, stub.address(), async { stub.restart() }).await;
    assert_eq!(hiccup.count(), 1);
}

#[tokio::test]
async fn a_reconnect_after_a_broken_handshake_is_no_restart() {
    let (_first, client) = stub_and_client().await;
    let second = Stub::start().await.unwrap();
    let mut other_process = memshard_tests::RawConnection::open(second.address()).await;
    other_process.set("k", "leftover").await;
    let hiccups = second.inject(When::command("stats").times(2), Fault::Close);
    client.set_servers([second.address()]).await.unwrap();
    assert_eq!(read(&client, "k").await, None);
    hiccups.release();

    second.cut();
    until_down(&client, "other").await;
    second.heal();
    assert_eq!(read(&client, "k").await, None);
}

async fn a_cas_token_outlives_a_reconnect(backend: Backend) {
    let rig = Relayed::start(backend).await;
    write(&rig.client, "k", "old").await;
    let item = rig.client.get_item::<String>("k").await.unwrap().unwrap();
    rig.cut().await;
    rig.heal().await;
    assert!(rig.client.cas("k", "new", HOUR, item.cas).await.unwrap());
}

/// The write is routed by the old list, and fails only after a reader has set out to copy the key.
#[tokio::test]
async fn a_write_that_fails_across_a_handover_hides_the_copy_too() {
    let stubs = memshard_stub::Cluster::start(2).await.unwrap();
    let (old, new) = (&stubs[0], &stubs[1]);
    let client = connect([old.address()]).await;
    write(&client, "k", "old").await;

    let held = old.inject(stores_of("k"), Fault::Hold);
    let mut overwrite = Box::pin(client.replace("k", "new", HOUR));
    tokio::select! {
        _ = &mut overwrite => panic!("the write is held"),
        _ = held.fired() => {}
    }
    old.cut();
    old.heal();
    // The write has failed, but its caller has not heard.
    client.set_servers([new.address()]).await.unwrap();
    let _ = tokio::join!(client.get::<String>("k"), failure(overwrite));
    assert_eq!(read(&client, "k").await, None);
}
