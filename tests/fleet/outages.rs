//! Failures move no keys, and the roster makes none of them worse.

use std::time::Duration;

use memshard::{Client, ErrorKind, ServerState};
use memshard_tests::{HOUR, Relay, connect, keys, until_state};
use tokio::time::Instant;

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

#[tokio::test(start_paused = true)]
async fn a_failure_never_changes_the_layout() {
    let (fleet, keys) = (stubs(4).await, keys(40));
    let list = named(&fleet, 0..4);
    let clients = clients::<3>(&list).await;
    put_all(&clients[0], &keys, 1).await;
    let (away, others) = split(&clients[0], "s1", &keys);
    let writes = watch_roster(&fleet, &roster_writes());
    fleet[1].kill();
    stay(90, &clients, &list, &others[..3], 1).await;
    let newcomer = connect(&list).await;
    for client in clients.iter().chain([&newcomer]) {
        let error = client.add(&away[0], 2, HOUR).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
    }
    stub(&fleet[1]).heal();
    until_state(&clients[1], 1, ServerState::Up).await;
    assert_eq!(hits(&clients[1], &keys, 1).await, keys.len());
    assert_eq!(total(&writes), 0);
}

#[tokio::test(start_paused = true)]
async fn one_lost_link_gives_no_lock_a_second_holder() {
    let (fleet, keys) = (stubs(3).await, keys(20));
    let (list, link) = (named(&fleet, 0..3), Relay::start(fleet[2].address()).await);
    let relayed = [&list[..2], &[format!("s2={}", link.address())]].concat();
    let clients = [connect(&list).await, connect(&relayed).await];
    let (locks, _) = split(&clients[0], "s2", &keys);
    assert!(take_lock(&clients[0], &locks[0]).await);
    link.cut();
    for _ in 0..90 {
        stay(1, &clients, &list, &[], 0).await;
        assert!(clients[1].add(&locks[0], 1, HOUR).await.is_err());
    }
    assert!(!take_lock(&clients[0], &locks[0]).await);
}

/// Calls on `keys` must work, promptly and with the default deadline, for old and new processes.
async fn check_unaffected(running: &Client, list: &[String], keys: &[String]) {
    let newcomer = Client::connect(list).await.unwrap();
    for round in 0..100 {
        let began = Instant::now();
        put_all(running, keys, round).await;
        assert_eq!(hits(&newcomer, keys, round).await, keys.len());
        assert!(
            began.elapsed() < Duration::from_secs(1),
            "{:?}",
            began.elapsed()
        );
        tokio::time::sleep(Duration::from_millis(150)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_fails_no_call_on_another() {
    let case = async |count, delay| {
        let fleet = stubs(count).await;
        let list = named(&fleet, 0..count);
        let running = Client::connect(&list).await.unwrap();
        let (_, others) = split(&running, "s0", &keys(20));
        stub(&fleet[0]).delay(Duration::from_millis(delay));
        check_unaffected(&running, &list, &others).await;
    };
    tokio::join!(case(2, 800), case(2, 60_000), case(4, 800), case(4, 60_000));
}

#[tokio::test(start_paused = true)]
async fn servers_that_are_all_slow_fail_no_call() {
    let fleet = stubs(3).await;
    let list = named(&fleet, 0..3);
    let running = Client::connect(&list).await.unwrap();
    for server in fleet.iter() {
        stub(server).delay(Duration::from_millis(400));
    }
    let newcomer = Client::connect(&list).await.unwrap();
    for round in 0..15 {
        put(&running, KEY, round).await;
        assert_eq!(read(&newcomer, KEY).await, Some(round));
    }
}

#[tokio::test(start_paused = true)]
async fn most_servers_being_down_fails_no_call_on_the_last() {
    let case = async |count, freezes| {
        let fleet = stubs(count).await;
        let list = named(&fleet, 0..count);
        let running = Client::connect(&list).await.unwrap();
        let (there, _) = split(&running, "s0", &keys(60));
        for server in &fleet[1..] {
            match freezes {
                true => server.freeze(),
                false => server.kill(),
            }
        }
        check_unaffected(&running, &list, &there).await;
        assert!(is_in_force(&running, &list));
    };
    tokio::join!(
        case(5, false),
        case(5, true),
        case(12, false),
        case(12, true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_change_goes_through_with_one_server_down() {
    let fleet = stubs(5).await;
    let clients = clients::<2>(&named(&fleet, 0..4)).await;
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    fleet[0].kill();
    let began = Instant::now();
    change_together(&clients, &named(&fleet, 0..5)).await;
    check_seconds("the change", began, ..10.0);
    pass(6).await;
    stub(&fleet[0]).heal();
    for client in &clients {
        until_state(client, 0, ServerState::Up).await;
    }
    let harm = traffic.finish(processes).await;
    assert_eq!(harm.stale_reads, 0);
    assert!(
        harm.failures
            .iter()
            .all(|why| why.contains(&fleet[0].address())),
        "{harm:?}"
    );
}
