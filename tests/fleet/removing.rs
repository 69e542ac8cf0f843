//! Servers are removed or replaced, with and without a way to reach them.

use std::time::Duration;

use memshard::{Client, ErrorKind};
use memshard_tests::{Backend, Relay, connect, keys};
use tokio::time::{Instant, timeout};

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

on_both_clocks!(
    a_deploy_with_previous_replaces_servers_without_harm,
    set_servers_removes_a_server_without_harm,
    a_server_that_a_process_starts_without_goes_out_of_use,
    a_dropped_server_that_is_dead_goes_out_of_use,
);

async fn a_deploy_with_previous_replaces_servers_without_harm(backend: Backend) {
    let fleet = backend.fleet(5).await;
    let (old, new) = (named(&fleet, 0..4), named(&fleet, 2..5));
    let (traffic, mut processes) = Traffic::start(clients::<3>(&old).await).await;
    let mut last_listed = Instant::now();
    for process in &mut processes {
        assert!(is_in_force(&process.client, &old));
        last_listed = Instant::now();
        traffic.redeploy(process, switched(&old, &new).await).await;
    }
    until_in_force(&clients_of(&processes), &new).await;
    check_seconds("the change", last_listed, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
}

async fn set_servers_removes_a_server_without_harm(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let clients = clients::<3>(&named(&fleet, 0..4)).await;
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    let began = Instant::now();
    change_together(&clients, &named(&fleet, 0..3)).await;
    check_seconds("the change", began, ..promised(backend, 10.0));
    traffic.finish(processes).await.check_none();
}

async fn a_server_that_a_process_starts_without_goes_out_of_use(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let (old, new) = (named(&fleet, 0..4), named(&fleet, 0..3));
    let (traffic, processes) = Traffic::start(clients::<2>(&old).await).await;
    let [first, second] = clients_of(&processes);
    let quiet = Vec::from_iter((0..100).map(|index| format!("quiet:{index}")));
    put_all(&first, &quiet, 1).await;
    let (lost, kept) = split(&first, "s3", &quiet);

    let began = Instant::now();
    let newcomer = connect(&new).await;
    let third = traffic.run(newcomer.clone());
    put(&newcomer, &lost[0], 2).await;
    assert_eq!(read(&first, &lost[0]).await, Some(2));
    until_in_force([&first, &second, &newcomer], &new).await;
    check_seconds("the removal", began, ..promised(backend, 5.0));
    for client in [&first, &newcomer] {
        assert_eq!(hits(client, &lost[1..], 1).await, 0);
        assert_eq!(hits(client, &kept, 1).await, kept.len());
    }
    put_all(&second, &lost, 3).await;
    assert_eq!(
        hits(&newcomer, &lost, 3).await,
        lost.len(),
        "they miss once"
    );
    traffic.go_on().await;
    third.stop().await;
    traffic.finish(processes).await.check_only_losses();
}

async fn a_dropped_server_that_is_dead_goes_out_of_use(backend: Backend) {
    let (fleet, keys) = (backend.fleet(4).await, keys(200));
    let (old, new) = (named(&fleet, 0..4), named(&fleet, 0..3));
    let [first, other]: [Client; 2] = clients(&old).await;
    put_all(&first, &keys, 1).await;
    let (lost, kept) = split(&first, "s3", &keys);
    fleet[3].kill();
    let began = Instant::now();
    first.set_servers(&new).await.unwrap();
    until_in_force([&first, &other], &new).await;
    check_seconds("the removal", began, ..promised(backend, 5.0));
    assert_eq!(hits(&other, &keys, 1).await, kept.len());
    put_all(&other, &lost, 2).await;
    assert_eq!(hits(&first, &lost, 2).await, lost.len());
}

#[tokio::test(start_paused = true)]
async fn until_a_dead_dropped_server_is_out_reads_miss_and_writes_wait() {
    let (fleet, keys) = (stubs(4).await, keys(50));
    let (old, new) = (named(&fleet, 0..4), named(&fleet, 0..3));
    let [first, other] = clients(&old).await;
    put_all(&first, &keys, 1).await;
    let (lost, _) = split(&first, "s3", &keys);
    fleet[3].kill();
    tokio::time::sleep(Duration::from_millis(1500)).await;
    let calls = async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert!(is_in_force(&first, &old));
        assert_eq!(read(&first, &lost[0]).await, None);
        put(&first, &lost[0], 2).await;
        assert!(is_in_force(&first, &new));
    };
    tokio::join!(first.set_servers(&new), calls).0.unwrap();
    until_in_force([&other], &new).await;
    assert_eq!(read(&other, &lost[0]).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_write_is_remembered_for_a_dropped_server_that_comes_back() {
    let (fleet, keys) = (stubs(2).await, keys(20));
    let link = Relay::start(fleet[1].address()).await;
    let both = [
        named(&fleet, 0..1)[0].clone(),
        format!("s1={}", link.address()),
    ];
    let [first, _other] = clients(&both).await;
    put_all(&first, &keys, 1).await;
    let (there, _) = split(&first, "s1", &keys);
    link.cut();
    while first.get::<u64>(&there[0]).await.unwrap_err().kind() != ErrorKind::Unavailable {}
    // Its own list is to be back before the server can go out of use.
    let moment = Duration::from_millis(50);
    let _ = timeout(moment, first.set_servers(&both[..1])).await;
    assert!(timeout(moment, first.delete(&there[0])).await.is_err());
    first.set_servers(&both).await.unwrap();
    link.heal();
    pass(5).await;
    assert_eq!(read(&first, &there[0]).await, None);
    assert_eq!(read(&first, &there[1]).await, Some(1));
}
