//! Changes that are taken back or repeated, and processes that come and go during one.

use std::time::Duration;

use futures_util::future::join_all;
use memshard_tests::{Backend, Fleet, connect, eventually, keys, patient};

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

on_both_clocks!(
    a_deploy_that_is_rolled_back_halfway_changes_nothing,
    a_finished_deploy_is_rolled_back_without_harm,
    new_processes_go_from_3_to_5_to_3_and_read_nothing_stale,
);

async fn a_deploy_that_is_rolled_back_halfway_changes_nothing(backend: Backend) {
    let fleet = backend.fleet(5).await;
    let (old, new) = (named(&fleet, 0..3), named(&fleet, 0..5));
    let (traffic, mut processes) = Traffic::start(clients::<3>(&old).await).await;
    for list in [&new, &old] {
        for process in &mut processes[..2] {
            traffic.redeploy(process, connect(list).await).await;
        }
        stay(6, &clients_of(&processes), &old, &[], 0).await;
    }
    traffic.finish(processes).await.check_none();
}

async fn a_finished_deploy_is_rolled_back_without_harm(backend: Backend) {
    let fleet = backend.fleet(10).await;
    let (old, new) = (named(&fleet, 0..8), named(&fleet, 0..10));
    let (traffic, mut processes) = Traffic::start(clients::<2>(&old).await).await;
    for (from, to) in [(&old, &new), (&new, &old)] {
        for process in &mut processes {
            traffic.redeploy(process, switched(from, to).await).await;
        }
        until_in_force(&clients_of(&processes), to).await;
        traffic.go_on().await;
    }
    traffic.finish(processes).await.check_none();
}

async fn new_processes_go_from_3_to_5_to_3_and_read_nothing_stale(backend: Backend) {
    for hands_over in [true, false] {
        let (fleet, keys) = (backend.fleet(5).await, keys(500));
        let (small, large) = (named(&fleet, 0..3), named(&fleet, 0..5));
        let start = async |list| {
            let builder = match hands_over {
                true => patient(),
                false => patient().handover(Duration::ZERO),
            };
            let client = builder.connect(list).await.unwrap();
            until_in_force([&client], list).await;
            client
        };
        let first = start(&small).await;
        put_all(&first, &keys, 1).await;
        first.close().await;

        let second = start(&large).await;
        let stays = |key: &String| owner_name(&first, key) == owner_name(&second, key);
        let (kept, moved): (Vec<_>, Vec<_>) = keys.iter().cloned().partition(stays);
        let expected = if hands_over { keys.len() } else { kept.len() };
        assert_eq!(hits(&second, &keys, 1).await, expected);
        put_all(&second, &keys, 2).await;
        second.close().await;

        let third = start(&small).await;
        let leftovers = if hands_over { 0 } else { moved.len() };
        assert_eq!(copies(&small, &moved, 1).await, leftovers);
        assert_eq!(hits(&third, &keys, 2).await, kept.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_deploy_is_rolled_back_without_previous_and_nothing_is_stale() {
    let fleet = stubs(10).await;
    let (old, new) = (named(&fleet, 0..8), named(&fleet, 0..10));
    let (traffic, mut processes) = Traffic::start(clients::<2>(&old).await).await;
    for list in [&new, &old] {
        for process in &mut processes {
            traffic.redeploy(process, connect(list).await).await;
        }
        until_in_force(&clients_of(&processes), list).await;
    }
    let harm = traffic.finish(processes).await;
    assert_eq!(harm.stale_reads, 0);
    let is_of_a_lacking_server = |why: &String| why.contains("not in this client's list");
    assert!(harm.failures.iter().all(is_of_a_lacking_server), "{harm:?}");
}

#[tokio::test(start_paused = true)]
async fn lists_that_change_in_quick_succession_do_no_harm() {
    let fleet = stubs(5).await;
    let lists = [0..3, 0..5, 1..4].map(|servers| named(&fleet, servers));
    let clients = clients::<3>(&lists[0]).await;
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    // Each gap ends at another stage of the change before.
    for (turn, gap) in [1000, 2600, 4000, 5300, 5600, 6500, 300, 7000]
        .into_iter()
        .enumerate()
    {
        for client in clients.clone() {
            let list = lists[(turn + 1) % 3].clone();
            tokio::spawn(async move { client.set_servers(list).await.unwrap() });
        }
        tokio::time::sleep(Duration::from_millis(gap)).await;
    }
    change_together(&clients, &lists[1]).await;
    traffic.finish(processes).await.check_none();
}

async fn until_stage(fleet: &Fleet, stage: &str) {
    let has_stage = || {
        let roster = stub(&fleet[0]).peek(ROSTER).unwrap().value;
        String::from_utf8_lossy(&roster)
            .lines()
            .any(|line| line.starts_with(stage))
    };
    eventually(stage, async || has_stage()).await;
}

const STAGES: [&str; 3] = ["proposed", "announced", "frozen"];

#[tokio::test(start_paused = true)]
async fn others_finish_a_change_whose_proposer_is_killed() {
    let case = async |stage| {
        let fleet = stubs(4).await;
        let (old, new) = (named(&fleet, 0..3), named(&fleet, 0..4));
        let clients = clients::<2>(&old).await;
        let (traffic, processes) = Traffic::start(clients.clone()).await;
        for client in &clients {
            client.prepare(&new).await.unwrap();
        }
        let proposer = connect(&new).await;
        until_stage(&fleet, stage).await;
        drop(proposer);
        if stage == "proposed" {
            stay(8, &clients, &old, &[], 0).await;
            change_together(&clients, &new).await;
        }
        until_in_force(&clients, &new).await;
        traffic.finish(processes).await.check_none();
    };
    join_all(STAGES.map(case)).await;
}

#[tokio::test(start_paused = true)]
async fn a_process_that_starts_at_any_stage_takes_part() {
    let case = async |stage| {
        let fleet = stubs(4).await;
        let (old, new) = (named(&fleet, 0..3), named(&fleet, 0..4));
        let clients = clients::<2>(&old).await;
        let (traffic, [first, second]) = Traffic::start(clients.clone()).await;
        let start = async {
            until_stage(&fleet, stage).await;
            traffic.run(connect(&new).await)
        };
        let (third, ()) = tokio::join!(start, change_together(&clients, &new));
        traffic.finish([third, first, second]).await.check_none();
    };
    join_all(STAGES.map(case)).await;
}
