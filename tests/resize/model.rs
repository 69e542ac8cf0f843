//! Seeded sequences of changes and calls, compared with a map.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use memshard::{Builder, Drain};
use memshard_tests::{Backend, Fleet, connect, keys, on_both, patient};

use crate::common::*;
use crate::support::*;

on_both!(
    without_handover_exactly_the_moved_keys_are_lost,
    a_shared_fleet_loses_exactly_the_moved_keys,
    by_default_nothing_is_lost,
);
on_both_clocks!(two_clients_lose_nothing_at_any_stage);

const SEEDS: u64 = 4;
const CHANGES: usize = 14;
const CALLS: usize = 40;

fn random_list(fleet: &Fleet, rng: &mut Rng) -> Vec<String> {
    let members = rng.usize(1..1 << fleet.len());
    named(fleet, (0..fleet.len()).filter(|at| members >> at & 1 == 1))
}

async fn without_handover_exactly_the_moved_keys_are_lost(backend: Backend) {
    one_client(backend, Mode::Owned.builder(), false).await;
}

async fn a_shared_fleet_loses_exactly_the_moved_keys(backend: Backend) {
    one_client(backend, Mode::Shared.builder(), false).await;
}

async fn by_default_nothing_is_lost(backend: Backend) {
    one_client(backend, patient(), true).await;
}

async fn one_client(backend: Backend, builder: Builder, hands_over: bool) {
    let run = async |seed| {
        let (fleet, keys, mut rng) = (backend.fleet(4).await, keys(40), Rng::with_seed(seed));
        let client = builder.clone().connect(named(&fleet, [0])).await.unwrap();
        let mut model = HashMap::new();
        for round in 0..CHANGES {
            let (moved, _) = change(&client, &random_list(&fleet, &mut rng), &keys).await;
            model.retain(|key, _| hands_over || !moved.contains(key));
            if rng.u8(..6) == 0 {
                client.drain(&Drain::all_keys(), |_| ()).await.unwrap();
            }
            for _ in 0..CALLS {
                let (verb, key) = (rng.choice(Verb::ALL).unwrap(), rng.choice(&keys).unwrap());
                let (answer, value) = verb.expect(model.remove(key));
                let seen = verb.run(&client, key).await;
                assert_eq!(seen, answer, "seed {seed}, round {round}: {verb:?} {key}");
                model.extend(value.map(|value| (key.clone(), value)));
            }
        }
    };
    join_all((0..SEEDS).map(run)).await;
}

async fn two_clients_lose_nothing_at_any_stage(backend: Backend) {
    // On the real clock each change takes six seconds.
    let changes = if backend == Backend::Stub { 5 } else { 2 };
    join_all((0..SEEDS).map(|seed| two_clients(backend, seed, changes))).await;
}

async fn two_clients(backend: Backend, seed: u64, changes: usize) {
    let (fleet, keys, mut rng) = (backend.fleet(4).await, keys(12), Rng::with_seed(seed));
    let first = named(&fleet, [0]);
    let clients = [connect(&first).await, connect(&first).await];
    let mut model = HashMap::new();
    for round in 0..changes {
        let (list, is_over) = (random_list(&fleet, &mut rng), Cell::new(false));
        let change = async {
            change_together(&clients, &list).await;
            is_over.set(true);
        };
        let calls = async {
            let mut left = CALLS;
            while left > 0 {
                let (verb, key) = (rng.choice(Verb::ALL).unwrap(), rng.choice(&keys).unwrap());
                let (answer, value) = verb.expect(model.remove(key));
                let seen = verb.run(&clients[rng.usize(..2)], key).await;
                assert_eq!(seen, answer, "seed {seed}, round {round}: {verb:?} {key}");
                model.extend(value.map(|value| (key.clone(), value)));
                match is_over.get() {
                    true => left -= 1,
                    false => tokio::time::sleep(Duration::from_millis(30)).await,
                }
            }
        };
        tokio::join!(change, calls);
    }
}
