//! Which servers a process dials, and when two addresses are one server.

use memshard::{ErrorKind, Ttl};
use memshard_tests::{Backend, Fleet, Relay, connect, keys, patient};

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

on_both_clocks!(
    one_name_may_have_two_addresses,
    two_ids_for_one_server_lose_nothing
);

#[tokio::test(start_paused = true)]
async fn no_client_dials_a_server_that_it_read_in_a_roster() {
    let (fleet, keys) = (stubs(4).await, keys(40));
    // Without names, the roster holds addresses that could be dialled.
    let all = fleet.addresses();
    let members = grown(&all[..3], &all).await;
    put_all(&members[0], &keys, 1).await;
    let dialled = stub(&fleet[3]).total_connections();
    let (old, tool) = (connect(&all[..3]).await, passive(&all[..2]).await);
    let others = [old, tool, connect(&all[..1]).await];
    for client in &others {
        client.get_many::<u64>(&keys).await;
        client.version().await;
    }
    assert!(is_in_force(&others[0], &all) && is_in_force(&others[1], &all));
    pass(20).await;
    assert_eq!(stub(&fleet[3]).total_connections(), dialled);
}

async fn one_name_may_have_two_addresses(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let (direct, link) = (named(&fleet, 0..3), Relay::start(fleet[0].address()).await);
    let relayed = [&[format!("s0={}", link.address())], &direct[1..]].concat();
    let clients = [connect(&direct[..2]).await, connect(&relayed[..2]).await];
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    clients[0].set_servers(&direct).await.unwrap();
    clients[1].set_servers(&relayed).await.unwrap();
    until_in_force(&clients, &direct).await;
    traffic.finish(processes).await.check_none();
    assert!(link.total_connections() > 0);
}

async fn two_ids_for_one_server_lose_nothing(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let clients = clients::<2>(&named(&fleet, 0..2)).await;
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    change_together(&clients, &fleet.addresses()).await;
    traffic.go_on().await;
    traffic.finish(processes).await.check_none();
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_given_another_machine_misses_once() {
    let (fleet, keys) = (stubs(3).await, keys(60));
    let old = named(&fleet, 0..2);
    let new = [old[0].clone(), format!("s1={}", fleet[2].address())];
    plant([fleet[2].address()], &keys, 9).await;
    let clients = clients::<2>(&old).await;
    put_all(&clients[0], &keys, 1).await;
    let (lost, kept) = split(&clients[0], "s1", &keys);
    change_together(&clients, &new).await;
    for client in &clients {
        assert_eq!(hits(client, &keys, 1).await, kept.len());
    }
    put_all(&clients[0], &lost, 2).await;
    stay(10, &clients, &new, &lost, 2).await;
}

/// Two servers, and the same with another machine for `s1`.
async fn replacement() -> (Fleet, Vec<String>, Vec<String>) {
    let fleet = stubs(3).await;
    let old = named(&fleet, 0..2);
    let new = vec![old[0].clone(), format!("s1={}", fleet[2].address())];
    (fleet, old, new)
}

#[tokio::test(start_paused = true)]
async fn a_process_stops_using_a_machine_that_another_has_replaced() {
    for by_deploy in [false, true] {
        let ((_fleet, old, new), keys) = (replacement().await, keys(60));
        let [late, mut early] = clients(&old).await;
        put_all(&late, &keys, 1).await;
        let (moved, kept) = split(&late, "s1", &keys);
        match by_deploy {
            true => early = patient().previous(&old).connect(&new).await.unwrap(),
            false => early.set_servers(&new).await.unwrap(),
        }
        pass(2).await;
        let refused = late.set(&moved[0], 3u64, Ttl::NEVER).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Unavailable);
        put_all(&early, &keys, 2).await;
        assert_eq!(hits(&late, &kept, 2).await, kept.len());
        for key in &moved {
            assert_eq!(late.get::<u64>(key).await.ok().flatten(), None);
        }
        // Those that follow do not void the new machine's items again.
        late.set_servers(&new).await.unwrap();
        let restarted = patient().previous(&old).connect(&new).await.unwrap();
        stay(10, &[late, early, restarted], &new, &keys, 2).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_machine_comes_back_if_its_address_is_insisted_on() {
    let ((_fleet, old, new), keys) = (replacement().await, keys(60));
    let first = connect(&old).await;
    put_all(&first, &keys, 1).await;
    let (moved, kept) = split(&first, "s1", &keys);
    first.set_servers(&new).await.unwrap();
    put_all(&first, &keys, 2).await;
    first.close().await;
    let rolled_back = connect(&old).await;
    pass(70).await;
    assert_eq!(hits(&rolled_back, &keys, 2).await, kept.len());
    put_all(&rolled_back, &moved, 2).await;
    stay(5, &[rolled_back], &old, &keys, 2).await;
}

#[tokio::test(start_paused = true)]
async fn preparing_for_another_machine_loses_nothing() {
    let ((_fleet, old, new), keys) = (replacement().await, keys(60));
    let client = connect(&old).await;
    put_all(&client, &keys, 1).await;
    client.prepare(&new).await.unwrap();
    stay(10, &[client], &old, &keys, 1).await;
}
