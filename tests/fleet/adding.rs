//! Servers are added, or weights or the scheme change: all switch together, and nothing is lost.

use std::time::Duration;

use memshard::{Client, Drain, Layout, Scheme};
use memshard_tests::{Backend, connect, eventually, keys, patient};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

on_both_clocks!(
    a_rolling_deploy_from_8_to_10_does_no_harm,
    discovery_at_different_moments_does_no_harm,
    set_servers_at_different_moments_does_no_harm,
    new_weights_do_no_harm,
    a_new_scheme_does_no_harm,
    a_process_that_is_alone_does_not_wait,
);

async fn a_rolling_deploy_from_8_to_10_does_no_harm(backend: Backend) {
    let fleet = backend.fleet(10).await;
    let (old, new) = (named(&fleet, 0..8), named(&fleet, 0..10));
    // With default options, so that the waits must not count against the deadline.
    let start = async |list| match backend {
        Backend::Stub => Client::connect(list).await.unwrap(),
        Backend::Memcached => connect(list).await,
    };
    let first = [start(&old).await, start(&old).await, start(&old).await];
    let (traffic, mut processes) = Traffic::start(first).await;
    let mut last_listed = Instant::now();
    for index in 0..processes.len() {
        pass(2).await;
        assert!(
            clients_of(&processes)
                .iter()
                .all(|it| is_in_force(it, &old))
        );
        last_listed = Instant::now();
        traffic
            .redeploy(&mut processes[index], start(&new).await)
            .await;
    }
    until_in_force(&clients_of(&processes), &new).await;
    check_seconds("the change", last_listed, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
    for server in &fleet[8..] {
        assert!(
            server.raw().await.stats().await["curr_items"]
                .parse::<u32>()
                .unwrap()
                > 10
        );
    }
}

async fn discovery_at_different_moments_does_no_harm(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let (old, new) = (named(&fleet, 0..3), named(&fleet, 0..4));
    let sources = [(); 4].map(|()| watch::Sender::new(old.clone()));
    let mut clients = Vec::new();
    for source in &sources {
        let builder = patient().damping(Duration::ZERO);
        clients.push(builder.discover(source.subscribe()).await.unwrap());
    }
    let (traffic, processes) = Traffic::start::<4>(clients.clone().try_into().unwrap()).await;
    for source in &sources {
        pass(2).await;
        assert!(clients.iter().all(|client| is_in_force(client, &old)));
        source.send_replace(new.clone());
    }
    let last_listed = Instant::now();
    until_in_force(&clients, &new).await;
    check_seconds("the change", last_listed, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
}

async fn set_servers_at_different_moments_does_no_harm(backend: Backend) {
    let fleet = backend.fleet(5).await;
    let (old, new) = (named(&fleet, 0..3), named(&fleet, 0..5));
    let (traffic, processes) = Traffic::start(clients::<3>(&old).await).await;
    let [first, second, last] = clients_of(&processes);
    for early in [&first, &second] {
        early.set_servers(&new).await.unwrap();
        assert!(is_in_force(early, &old), "it returns once it is held up");
    }
    let last_listed = Instant::now();
    last.set_servers(&new).await.unwrap();
    until_in_force([&first, &second, &last], &new).await;
    check_seconds("the change", last_listed, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
}

/// Changes how keys are placed on the same servers.
async fn rearrange(backend: Backend, clients: [Client; 2], new: Layout) {
    let owners =
        |client: &Client| Vec::from_iter(keys(100).iter().map(|key| owner_name(client, key)));
    let expected = outsider(new.clone()).await;
    let expected = (owners(&expected), expected.close().await).0;
    assert_ne!(owners(&clients[0]), expected);
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    clients[0].set_servers(new.clone()).await.unwrap();
    let last_listed = Instant::now();
    clients[1].set_servers(new).await.unwrap();
    eventually("the change", async || {
        clients.iter().all(|it| owners(it) == expected)
    })
    .await;
    check_seconds("the change", last_listed, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
}

async fn new_weights_do_no_harm(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let even = named(&fleet, 0..3);
    let weighted = even
        .iter()
        .zip([1, 2, 5])
        .map(|(server, weight)| format!("{server}:{weight}"));
    rearrange(
        backend,
        clients(&even).await,
        Vec::from_iter(weighted).into(),
    )
    .await;
}

async fn a_new_scheme_does_no_harm(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let list = named(&fleet, 0..3);
    rearrange(
        backend,
        clients(&list).await,
        Layout::from(&list).scheme(Scheme::Ketama),
    )
    .await;
}

async fn a_process_that_is_alone_does_not_wait(backend: Backend) {
    let (fleet, keys) = (backend.fleet(10).await, keys(100));
    let (client, new) = (connect(named(&fleet, 0..8)).await, named(&fleet, 0..10));
    put_all(&client, &keys, 1).await;
    let began = Instant::now();
    client.set_servers(&new).await.unwrap();
    check_seconds("the change", began, ..promised(backend, 0.9));
    assert!(is_in_force(&client, &new));
    assert_eq!(hits(&client, &keys, 1).await, keys.len());
}

#[tokio::test(start_paused = true)]
async fn keys_that_are_used_in_the_window_or_drained_outlast_it() {
    let fleet = stubs(3).await;
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..3));
    let (clients, keys) = (clients::<2>(&old).await, keys(300));
    let drained = Vec::from_iter(keys.iter().map(|key| format!("drained:{key}")));
    put_all(&clients[0], &[&keys[..], &drained].concat(), 1).await;
    change_together(&clients, &new).await;
    clients[0]
        .drain(&Drain::prefix("drained:"), |_| ())
        .await
        .unwrap();
    stay(590, &clients, &new, &keys[..1], 1).await;
    assert_eq!(hits(&clients[1], &keys[..150], 1).await, 150);
    stay(30, &clients, &new, &keys[..1], 1).await;
    assert_eq!(hits(&clients[0], &keys[..150], 1).await, 150);
    assert_eq!(hits(&clients[1], &drained, 1).await, drained.len());
    let (_, unmoved) = split(&clients[0], "s2", &keys[150..]);
    assert_eq!(hits(&clients[0], &keys[150..], 1).await, unmoved.len());
}
