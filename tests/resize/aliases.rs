//! One server under two spellings: deleting "at the old server" would remove the only copy.

use memshard::Drain;
use memshard_tests::{Backend, keys};

use crate::common::*;
use crate::support::*;

// A client with two connections to a server cannot tell that it is alone, so its changes wait.
on_both_clocks!(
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
    let other = resolving().previous([server.address()]);
    let twin = [respelt(&server.address())];
    let other = other.connect(&twin).await.unwrap();
    until_in_force([&client, &other], &twin).await;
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
    // The keys that stay on the machine get another owner's id too, and so a new stamp.
    assert_eq!((report.moved, report.leftovers), (300, 0));
    assert_eq!(hits(&client, &keys, 1).await, keys.len());
    let first = copies([fleet[0].address()], &keys, 1).await;
    let second = copies([fleet[1].address()], &keys, 1).await;
    assert_eq!((first + second, second), (keys.len(), moved.count()));
}
