//! Marking a server down, failing fast, and bringing it back.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use memshard::{Client, Effect, ErrorKind, ServerState};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{
    Backend, HOUR, Relay, Trace, connect, count_hits, eventually, keys, keys_on, on_both, owner,
    patient, store_all, until_state,
};
use tokio::time::{Instant, sleep};

use crate::rig::*;

on_both!(
    a_frozen_server_holds_up_only_its_own_keys,
    a_frozen_server_is_marked_down_and_comes_back,
    a_batch_answers_for_each_key_with_one_server_down,
    a_client_that_is_cut_off_does_not_write_elsewhere,
    a_server_that_is_down_at_the_start_joins_later,
    a_burst_shares_one_dial,
);

async fn a_frozen_server_holds_up_only_its_own_keys(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let client = connect(fleet.addresses()).await;
    let [stuck, first, second] = [0, 1, 2].map(|index| keys_on(&client, index, 200));
    store_all(&client, &stuck, own_value).await;

    fleet[0].freeze();
    let waiting = begin(join_all(stuck.iter().map(|key| client.get::<String>(key)))).await;
    for keys in [&first, &second].repeat(10) {
        store_all(&client, keys, own_value).await;
        assert_eq!(count_hits(&client, keys, own_value).await, keys.len());
    }
    fleet[0].resume();
    for (key, found) in stuck.iter().zip(waiting.await) {
        assert_eq!(found.unwrap(), Some(own_value(key)));
    }
}

async fn a_frozen_server_is_marked_down_and_comes_back(backend: Backend) {
    let server = backend.server().await;
    let client = client_within(SHORT, [server.address()]).await;
    write(&client, "k", "v").await;

    server.freeze();
    failure(client.get::<String>("k")).await;
    assert_eq!(client.snapshot()[0].state, ServerState::Down);
    for _ in 0..1000 {
        let error = failure(client.get::<String>("k")).await;
        assert_eq!(verdict(&error), (ErrorKind::Unavailable, Effect::NotSent));
        assert_eq!(error.server(), Some(&*server.address()));
    }

    // No call is needed to bring it back.
    server.resume();
    until_state(&client, 0, ServerState::Up).await;
    assert_eq!(read(&client, "k").await.as_deref(), Some("v"));
}

#[tokio::test]
async fn a_call_to_a_down_server_waits_for_no_timer_or_socket() {
    let (stub, client) = stub_and_client().await;
    stub.cut();
    until_down(&client, "k").await;
    // Polling in a loop gives the runtime no turn.
    let mut call = std::pin::pin!(client.get::<String>("k"));
    for _ in 0..10 {
        if let Some(result) = futures_util::future::poll_immediate(&mut call).await {
            return assert_eq!(result.unwrap_err().kind(), ErrorKind::Unavailable);
        }
    }
    panic!("the call waited");
}

async fn a_batch_answers_for_each_key_with_one_server_down(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let client = connect(fleet.addresses()).await;
    let keys = keys(100);
    store_all(&client, &keys[..50], own_value).await;

    fleet[1].kill();
    let found = client.get_many::<String>(&keys).await;
    let stored = client
        .set_many(keys.iter().map(|key| (key, "v")), HOUR)
        .await;
    let deleted = client.delete_many(&keys).await;
    assert_eq!([found.len(), stored.len(), deleted.len()], [100; 3]);
    for (index, key) in keys.iter().enumerate() {
        let (found, stored, deleted) = (&found[index], &stored[index], &deleted[index]);
        if owner(&client, key) == 1 {
            let errors = [
                found.as_ref().err(),
                stored.as_ref().err(),
                deleted.as_ref().err(),
            ];
            for error in errors {
                assert_eq!(error.unwrap().server(), Some(&*fleet[1].address()));
            }
        } else {
            assert_eq!(found.clone().unwrap(), (index < 50).then(|| own_value(key)));
            assert!(stored.is_ok() && deleted.clone().unwrap());
        }
    }
}

async fn a_client_that_is_cut_off_does_not_write_elsewhere(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let relay = Relay::start(fleet[0].address()).await;
    let list = |first: String| [format!("a={first}"), format!("b={}", fleet[1].address())];
    let cut_off = connect(list(relay.address())).await;
    let other = connect(list(fleet[0].address())).await;
    let key = &keys_on(&other, 0, 1)[0];
    write(&other, key, "old").await;
    fleet[1].raw().await.set(key, "neighbour's").await;

    relay.cut();
    until_down(&cut_off, key).await;
    failure(cut_off.set(key, "new", HOUR)).await;
    failure(cut_off.get::<String>(key)).await;
    assert_eq!(owner(&cut_off, key), 0);
    assert_eq!(fleet[1].raw().await.get(key).await.unwrap(), b"neighbour's");

    // Once it can, it removes the old value for the other client too, unasked.
    relay.heal();
    eventually("the delete", async || read(&other, key).await.is_none()).await;
}

async fn a_server_that_is_down_at_the_start_joins_later(backend: Backend) {
    let fleet = backend.fleet(3).await;
    fleet[1].kill();
    fleet[2].freeze();
    // Far less than the deadline of a patient client.
    let building = tokio::time::timeout(Duration::from_secs(5), connect(fleet.addresses()));
    let client = building.await.expect("built without waiting");
    let keys = [0, 1, 2].map(|index| keys_on(&client, index, 1).remove(0));
    client.set(&keys[0], "v", HOUR).await.unwrap();
    failure(client.get::<String>(&keys[1])).await;

    fleet[1].restart().await;
    fleet[2].resume();
    until_state(&client, 1, ServerState::Up).await;
    store_all(&client, &keys, own_value).await;
    assert_eq!(count_hits(&client, &keys, own_value).await, 3);
}

async fn a_burst_shares_one_dial(backend: Backend) {
    let server = backend.server().await;
    let relay = Relay::start(server.address()).await;
    let client = connect([relay.address()]).await;
    for dials in 1..=2 {
        let burst = keys(5000).into_iter().map(|key| {
            let client = client.clone();
            tokio::spawn(async move { client.get::<String>(key).await })
        });
        for answer in join_all(burst).await {
            assert_eq!(answer.unwrap().unwrap(), None);
        }
        assert_eq!(relay.total_connections(), dials);
        server.restart().await;
        eventually("the close", async || relay.open_connections() == 0).await;
    }
}

#[tokio::test]
async fn probes_back_off_however_many_calls_fail() {
    let (stub, client) = stub_and_client().await;
    stub.cut();
    until_down(&client, "k").await;
    let (started, before) = (Instant::now(), stub.total_connections());
    while stub.total_connections() < before + 8 {
        failure(client.get::<String>("k")).await;
        assert!(started.elapsed() < Duration::from_secs(30), "no probes");
    }
    // A busy machine only makes this longer.
    assert!(started.elapsed() > Duration::from_millis(140));
}

#[tokio::test]
async fn a_proxy_that_answers_all_but_reads_is_not_healthy() {
    let refusal = b"SERVER_ERROR Connection timed out\r\n".to_vec();
    for (fault, probes) in [(Fault::Hold, 3), (Fault::ReplaceReply(refusal), 40)] {
        let stub = Stub::builder().without_meta().start().await.unwrap();
        let broken = stub.inject(When::commands(["get", "gets"]), fault);
        let client = Client::builder().timeout(SHORT).connect([stub.address()]);
        let client = client.await.unwrap();
        until_down(&client, "k").await;
        eventually("further probes", async || {
            assert_eq!(client.snapshot()[0].state, ServerState::Down);
            broken.count() >= probes
        })
        .await;
        broken.release();
        until_state(&client, 0, ServerState::Up).await;
    }
}

#[tokio::test]
async fn a_server_that_only_completes_handshakes_causes_no_storm() {
    let (stub, client) = stub_and_client().await;
    let _deadly = stub.inject(reads_of("k"), Fault::Close);
    let (started, mut calls) = (Instant::now(), 0);
    while calls < 300 {
        failure(client.get::<String>("k")).await;
        calls += 1;
        sleep(Duration::from_millis(1)).await;
    }
    let allowed = 10 + started.elapsed().as_millis() as usize / 10;
    assert!(
        stub.total_connections() <= allowed,
        "{}",
        stub.total_connections()
    );
}

#[tokio::test]
async fn errors_as_misses_are_counted_and_traced() {
    let trace = Trace::start();
    let stub = Stub::start().await.unwrap();
    let client = patient().errors_as_misses(true).connect([stub.address()]);
    let client = client.await.unwrap();
    client.set("k", "secret", HOUR).await.unwrap();
    assert_eq!(
        failure(client.get::<u64>("k")).await.kind(),
        ErrorKind::Decode
    );
    stub.cut();
    until_down(&client, "k").await;

    let failures = || client.snapshot()[0].errors[&ErrorKind::Unavailable];
    let traced = || trace.text().matches("counts as a miss").count();
    let before = (failures(), traced());
    assert_eq!(client.get::<String>("k").await.unwrap(), None);
    assert!(client.get_item::<String>("k").await.unwrap().is_none());
    assert_eq!(
        client.get_and_touch::<String>("k", HOUR).await.unwrap(),
        None
    );
    let many = client.get_many::<String>(["k", "bad key"]).await;
    assert!(matches!(many[..], [Ok(None), Err(_)]));
    assert_eq!((failures(), traced()), (before.0 + 4, before.1 + 4));
    assert_eq!(client.snapshot()[0].misses, 0);

    failure(client.set("k", "secret", HOUR)).await;
    failure(client.delete("k")).await;
    failure(client.incr("k", 1)).await;
    let load = async || Ok::<_, Infallible>("loaded".to_owned());
    assert_eq!(client.fetch("k", HOUR, load).await.unwrap(), "loaded");

    stub.heal();
    until_state(&client, 0, ServerState::Up).await;
    let text = trace.text();
    let count = |level, event| {
        let lines = text.lines();
        lines
            .filter(|line| line.contains(level) && line.contains(event))
            .count()
    };
    assert_eq!(
        (
            count("WARN", "server is down"),
            count("INFO", "server is up")
        ),
        (1, 1)
    );
    assert!(!text.contains("secret"), "{text}");
}
