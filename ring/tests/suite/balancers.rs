use std::net::IpAddr;

use memshard_ring::{Balancer, Pick, Picker};

use crate::assert_refused;

const WEIGHTS: [u32; 3] = [3, 2, 1];

fn picker(balancer: Balancer) -> Picker {
    Picker::new(balancer, &WEIGHTS).unwrap()
}

fn source(number: u8) -> Option<IpAddr> {
    Some([10, 1, number, 1].into())
}

fn counts(picks: impl IntoIterator<Item = usize>) -> [usize; 3] {
    let mut counts = [0; 3];
    picks.into_iter().for_each(|index| counts[index] += 1);
    counts
}

#[test]
fn shares_follow_the_weights_or_are_equal() {
    fastrand::seed(1);
    for &balancer in Balancer::ALL {
        assert_eq!(balancer.to_string().parse(), Ok(balancer));
        let expected = match balancer {
            Balancer::RoundRobin | Balancer::Random | Balancer::LeastConnections => [2000; 3],
            _ => [3000, 2000, 1000],
        };
        let picker = picker(balancer);
        // Each pick is dropped at once, so for least connections every choice is a tie.
        let counts = counts((0..6000).map(|_| picker.pick(None).unwrap().index()));
        let close = counts
            .iter()
            .zip(expected)
            .all(|(a, b)| a.abs_diff(b) < 150);
        assert!(close, "{balancer}: {counts:?}");
    }
}

#[test]
fn endpoints_that_are_down_are_skipped() {
    for &balancer in Balancer::ALL {
        let picker = picker(balancer);
        let sweep = || counts((0..=255).map(|n| picker.pick(source(n)).unwrap().index()));
        picker.set_down(0, true);
        assert_eq!(
            sweep().map(|count| count > 0),
            [false, true, true],
            "{balancer}"
        );
        (1..=3).for_each(|index| picker.set_down(index, true));
        assert!(picker.pick(source(1)).is_none(), "{balancer}");
        picker.set_down(0, false);
        assert_eq!(sweep(), [256, 0, 0], "{balancer}");
    }
}

#[test]
fn least_connections_avoids_an_endpoint_until_its_pick_is_dropped() {
    let picker = picker(Balancer::LeastConnections);
    let sweep = || counts((0..30).map(|_| picker.pick(None).unwrap().index()));
    let slow = picker.pick(None).unwrap();
    assert_eq!(sweep(), [0, 15, 15]);
    drop(slow);
    assert!(sweep()[0] >= 9);
}

#[test]
fn held_picks_follow_the_weights_across_threads() {
    let picker = picker(Balancer::WeightedLeastConnections);
    let take = || {
        (0..150)
            .map(|_| picker.pick(None).unwrap())
            .collect::<Vec<Pick>>()
    };
    let held = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(take))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(
        counts(held.iter().flatten().map(Pick::index)),
        [300, 200, 100]
    );
}

#[test]
fn source_hash_moves_only_the_sources_of_an_endpoint_that_is_down() {
    let (healthy, degraded) = (picker(Balancer::SourceHash), picker(Balancer::SourceHash));
    degraded.set_down(2, true);
    for number in 0..=255 {
        let usual = healthy.pick(source(number)).unwrap().index();
        let mapped = format!("::ffff:10.1.{number}.77").parse().ok();
        assert_eq!(degraded.pick(mapped).unwrap().index() == usual, usual != 2);
    }
}

#[test]
fn bad_weights_are_refused() {
    assert_refused(Picker::new(Balancer::Random, &[]), "at least one");
    assert_refused(
        Picker::new(Balancer::Random, &[1, 0]),
        "endpoint 1: weight 0",
    );
}
