//! One server under two spellings: deleting "at the old server" would remove the only copy.

use memshard::Drain;
use memshard_tests::{Backend, keys, on_both};

use crate::support::*;

on_both!(
    a_respelt_server_keeps_every_value,
    a_client_prepared_for_a_respelling_keeps_its_writes,
    keys_return_to_a_server_under_another_spelling,
    a_drain_keeps_the_values_of_a_respelt_server,
);

async fn a_respelt_server_keeps_every_value(backend: Backend) {
    let server = backend.server().await;
    let client = resolving().connect([server.address()]).await.unwrap();
    for spelling in [respelt(&server.address()), server.address()] {
        put_all(&client, &Verb::keys(), 50).await;
        client.set_servers([spelling]).await.unwrap();
        check_every_verb(&client, Some(50)).await;
    }
}

async fn a_client_prepared_for_a_respelling_keeps_its_writes(backend: Backend) {
    let server = backend.server().await;
    let builder = resolving().next([respelt(&server.address())]);
    let client = builder.connect([server.address()]).await.unwrap();
    put_all(&client, &Verb::keys(), 50).await;
    check_every_verb(&client, Some(50)).await;
}

async fn keys_return_to_a_server_under_another_spelling(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let client = resolving().connect([fleet[0].address()]).await.unwrap();
    for next in [fleet[1].address(), respelt(&fleet[0].address())] {
        client.set_servers([next]).await.unwrap();
    }
    assert!(take_lock(&client, KEY).await);
    assert!(!take_lock(&client, KEY).await, "the lock was taken twice");
}

async fn a_drain_keeps_the_values_of_a_respelt_server(backend: Backend) {
    let (fleet, keys) = (backend.fleet(2).await, keys(300));
    let client = resolving().connect([fleet[0].address()]).await.unwrap();
    put_all(&client, &keys, 1).await;
    let new = [respelt(&fleet[0].address()), fleet[1].address()];
    client.set_servers(&new).await.unwrap();
    let report = client.drain(&Drain::all_keys(), |_| ()).await.unwrap();
    let moved = keys
        .iter()
        .filter(|key| memshard_tests::owner(&client, key) == 1);
    assert_eq!((report.moved, report.leftovers), (moved.count() as u64, 0));
    let only_new = resolving().connect(&new).await.unwrap();
    assert_eq!(hits(&only_new, &keys, 1).await, keys.len());
}
