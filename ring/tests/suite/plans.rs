use memshard_ring::{KeyError, Plan, Tally};

use crate::{assert_refused, fleet, keys, placement};

fn estimate(scheme: &str, from: &str, to: &str) -> Plan {
    Plan::estimate(&placement(scheme, from), &placement(scheme, to)).unwrap()
}

#[test]
fn growing_a_ring_moves_keys_only_to_the_new_servers() {
    let plan = estimate("ring", &fleet(8), &fleet(10));
    assert!((plan.hit_rate() - 0.8).abs() < 0.01, "{plan:?}");
    assert!((plan.ideal_moved - 0.2).abs() < 1e-9);
    assert_eq!(plan.flows.len(), 16);
    assert!(plan.flows.iter().all(|flow| flow.to >= 8));
    assert!(plan.flows.is_sorted_by(|a, b| a.fraction >= b.fraction));
    let flowing: f64 = plan.flows.iter().map(|flow| flow.fraction).sum();
    assert!((flowing - plan.moved).abs() < 1e-9);
    assert!(
        plan.after
            .iter()
            .all(|share| share.deviation().abs() < 0.03)
    );
}

#[test]
fn growing_modulo_moves_most_keys() {
    let plan = estimate("modulo", &fleet(8), &fleet(10));
    assert!((plan.hit_rate() - 0.2).abs() < 0.01, "{plan:?}");
}

#[test]
fn data_stays_with_the_address_and_not_with_the_name() {
    let plan = estimate("modulo", "a=h1 b=h2", "renamed=h1 b=h3");
    assert_eq!(plan.successors, [Some(0), None]);
    assert!((plan.moved - 0.5).abs() < 0.01);
}

#[test]
fn the_textbook_ring_keeps_its_recorded_fraction_of_real_keys() {
    let up_to = |last| {
        (2..=last)
            .map(|i| format!("192.168.1.{i} "))
            .collect::<String>()
    };
    let (from, to) = (
        placement("ip-ring", &up_to(9)),
        placement("ip-ring", &up_to(11)),
    );
    let mut tally = Tally::new(&from, &to);
    keys(100_000).for_each(|key| tally.add(key.as_bytes()).unwrap());
    assert_eq!(format!("{:.4}", tally.plan().hit_rate()), "0.8297");
}

#[test]
fn a_table_by_number_needs_real_keys() {
    let from = placement("ranges:0-9=a,10-=b", "a=h1 b=h2");
    let to = placement("ranges:0-4=a,5-=b", "a=h1 b=h2");
    assert_refused(Plan::estimate(&from, &to), "real keys");

    let mut tally = Tally::new(&from, &to);
    keys(20).for_each(|key| tally.add(key.as_bytes()).unwrap());
    assert_eq!(tally.add(b"none"), Err(KeyError::NoNumber));
    let plan = tally.plan();
    assert_eq!(
        (plan.keys, plan.moved, plan.after[1].actual),
        (20, 0.25, 0.75)
    );
}
