use memshard_ring::{MAX_SERVERS, MAX_WEIGHT, Placement};
use proptest::prelude::*;

use crate::{fleet, keys, owner_id, placement, seeded};

fn ring(weights: impl IntoIterator<Item = (usize, u32)>) -> Placement {
    let entry = |(number, weight)| format!("cache{number}:11211:{weight} ");
    placement("ring", &weights.into_iter().map(entry).collect::<String>())
}

fn median_busiest_over_mean(servers: usize) -> f64 {
    let busiest = |fleet| {
        let list: String = (0..servers)
            .map(|i| format!("mc{i}.fleet{fleet} "))
            .collect();
        let shares = placement("ring", &list).shares().unwrap();
        shares.into_iter().fold(0.0, f64::max) * servers as f64
    };
    let mut ratios: Vec<_> = (0..20).map(busiest).collect();
    ratios.sort_by(f64::total_cmp);
    println!("{servers} servers: busiest over mean {:.4}", ratios[10]);
    ratios[10]
}

#[test]
fn ten_servers_are_even() {
    assert!(median_busiest_over_mean(10) <= 1.02);
}

#[test]
fn a_hundred_servers_are_even() {
    assert!(median_busiest_over_mean(100) <= 1.05);
}

#[test]
fn shares_follow_weights_of_any_scale() {
    for weights in [[1, 2, 5], [1024, 4096, 65_536], [MAX_WEIGHT; 3]] {
        let total: u32 = weights.iter().sum();
        let shares = ring(weights.into_iter().enumerate()).shares().unwrap();
        for (share, weight) in shares.iter().zip(weights) {
            let deviation = share * f64::from(total) / f64::from(weight) - 1.0;
            assert!(deviation.abs() < 0.04, "{weights:?}: {shares:?}");
        }
    }
}

/// Offsets are coarsest at the largest weight, so this list also has tied nodes.
#[test]
fn the_largest_list_builds_and_ignores_its_order() {
    let heaviest = (0..MAX_SERVERS).map(|number| (number, MAX_WEIGHT));
    let forward = ring(heaviest.clone()).shares().unwrap();
    let mut backward = ring(heaviest.rev()).shares().unwrap();
    backward.reverse();
    assert!(forward == backward);
    assert!(forward.iter().all(|&share| share > 0.0));
}

#[test]
fn a_named_server_keeps_its_keys_at_another_address() {
    let before = placement("ring", &format!("a=old-host {}", fleet(2)));
    let after = placement("ring", &format!("a=round-robin(x|y) {}", fleet(2)));
    assert!(keys(1000).all(|key| owner_id(&before, &key) == owner_id(&after, &key)));
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn only_the_changed_servers_keys_move(
        others in prop::collection::vec(1..5_u32, 1..6),
        weight in 1..5_u32,
        raise in prop_oneof![1..4_u32, 200..2000_u32],
    ) {
        let others = || (1..).zip(others.clone());
        let absent = ring(others());
        let light = ring(others().chain([(0, weight)]));
        // Listed first this time, because the order must not matter either.
        let heavy = ring([(0, weight + raise)].into_iter().chain(others()));
        for (before, after) in [(&absent, &light), (&light, &heavy)] {
            let moved: Vec<_> = keys(5000)
                .filter(|key| owner_id(before, key) != owner_id(after, key))
                .collect();
            prop_assert!(!moved.is_empty());
            prop_assert!(moved.iter().all(|key| owner_id(after, key) == "cache0:11211"));
        }
    }
}
