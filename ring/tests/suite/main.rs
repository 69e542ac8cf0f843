//! The crate's tests, through its public API. Addresses here are only ever hashed.

mod balancers;
mod default_ring;
mod fingerprints;
mod lists;
mod plans;
mod route_tables;
mod schemes;
mod vectors;

use memshard_ring::{Error, Placement, parse_servers};
use proptest::test_runner::{Config, RngSeed};

fn try_placement(scheme: &str, servers: &str) -> Result<Placement, Error> {
    Placement::new(scheme.parse()?, parse_servers([servers])?)
}

fn placement(scheme: &str, servers: &str) -> Placement {
    try_placement(scheme, servers).unwrap()
}

fn owner_id<'p>(placement: &'p Placement, key: &str) -> &'p str {
    placement.servers()[placement.owner(key.as_bytes()).unwrap()].id()
}

/// `count` servers that every built-in scheme accepts.
fn fleet(count: usize) -> String {
    let server = |i| format!("10.0.{}.{} ", i / 200, i % 200 + 1);
    (0..count).map(server).collect()
}

fn keys(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("key:{number}"))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(
        message.contains(expected),
        "{expected:?} not in {message:?}"
    );
}

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(11211),
        failure_persistence: None,
        ..Config::default()
    }
}
