//! Seeded sequences of changes and calls, compared with a map.

use std::collections::HashMap;

use fastrand::Rng;
use memshard::Drain;
use memshard_tests::{Backend, Fleet, keys, on_both, patient};

use crate::support::*;

on_both!(
    by_default_exactly_the_moved_keys_are_lost,
    with_handover_nothing_is_lost,
    clients_in_mixed_steps_serve_nothing_stale,
);

const SEEDS: u64 = 4;
const CHANGES: usize = 14;
const CALLS: usize = 40;

fn random_list(fleet: &Fleet, rng: &mut Rng) -> Vec<String> {
    let members = rng.usize(1..1 << fleet.len());
    named(fleet, (0..fleet.len()).filter(|at| members >> at & 1 == 1))
}

async fn by_default_exactly_the_moved_keys_are_lost(backend: Backend) {
    one_client(backend, false).await;
}

async fn with_handover_nothing_is_lost(backend: Backend) {
    one_client(backend, true).await;
}

async fn one_client(backend: Backend, hands_over: bool) {
    for seed in 0..SEEDS {
        let (fleet, keys, mut rng) = (backend.fleet(4).await, keys(40), Rng::with_seed(seed));
        let builder = if hands_over {
            with_handover()
        } else {
            patient()
        };
        let client = builder.connect(named(&fleet, [0])).await.unwrap();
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
    }
}

async fn clients_in_mixed_steps_serve_nothing_stale(backend: Backend) {
    for seed in 0..SEEDS {
        let (fleet, keys, mut rng) = (backend.fleet(4).await, keys(12), Rng::with_seed(seed));
        let first = named(&fleet, [0]);
        let mut clients = [handing_over(&first).await, handing_over(&first).await];
        let (mut model, mut version, mut hits) = (HashMap::new(), 0, 0);
        for round in 0..CHANGES / 2 {
            let list = random_list(&fleet, &mut rng);
            for step in 0..4 {
                match step {
                    0 | 1 => clients[step].prepare(&list).await.unwrap(),
                    _ => clients[step - 2].set_servers(&list).await.unwrap(),
                }
                for _ in 0..CALLS {
                    let (client, key) = (&clients[rng.usize(..2)], rng.choice(&keys).unwrap());
                    version += 1;
                    match rng.u8(..6) {
                        0 => {
                            client.delete(key).await.unwrap();
                            model.remove(key);
                        }
                        1 | 2 => {
                            put(client, key, version).await;
                            model.insert(key, version);
                        }
                        _ => {
                            let Some(seen) = read(client, key).await else {
                                continue;
                            };
                            hits += 1;
                            let at = format!("seed {seed}, round {round}, step {step}: {key}");
                            assert_eq!(Some(&seen), model.get(key), "{at}");
                        }
                    }
                }
            }
            rng.shuffle(&mut clients);
        }
        assert!(hits > 100, "{hits}");
    }
}
