//! How many hits survive a change of servers by placement alone.
//!
//! `MEMSHARD_TEST_SERVERS` points the real-server variants at two or more running servers. The
//! keys then have a prefix of their own and live for two minutes, and nothing is flushed.

use memshard::ring::parse_servers;
use memshard::{Builder, Client, Scheme, Ttl};
use memshard_tests::{Backend, Fleet, Relay, count_hits, keys, on_both, patient};

use crate::common::{all_ok, named, text};

on_both!(
    growing_keeps_the_share_of_the_old_servers,
    shrinking_loses_only_the_removed_servers_keys,
    a_heavier_server_takes_keys_and_gives_none,
    modulo_loses_most_keys,
    six_of_the_seven_demo_keys_survive_on_ip_ring,
);

const KEYS: usize = 10_000;
const SHORT: Ttl = Ttl::secs(120);

struct Servers {
    addresses: Vec<String>,
    /// `None` if the servers are the user's.
    started: Option<Fleet>,
}

impl Servers {
    async fn find(backend: Backend) -> Servers {
        let listed = std::env::var("MEMSHARD_TEST_SERVERS").ok();
        let listed = listed.filter(|list| backend == Backend::Memcached && !list.trim().is_empty());
        let Some(list) = listed else {
            let fleet = backend.fleet(10).await;
            return Servers {
                addresses: fleet.addresses(),
                started: Some(fleet),
            };
        };
        let servers = parse_servers([list]).expect("MEMSHARD_TEST_SERVERS");
        assert!(
            servers.len() >= 2,
            "MEMSHARD_TEST_SERVERS must list at least two servers"
        );
        let addresses = servers
            .iter()
            .map(|server| server.endpoints()[0].address.to_string());
        Servers {
            addresses: addresses.collect(),
            started: None,
        }
    }

    /// All but a fifth of them, or all but one.
    fn fewer(&self) -> &[String] {
        let count = self.addresses.len();
        &self.addresses[..count - (count / 5).max(1)]
    }

    fn share_of_fewer(&self) -> f64 {
        self.fewer().len() as f64 / self.addresses.len() as f64
    }
}

/// A client under a prefix that no other run uses.
async fn isolated(builder: Builder, servers: &[String]) -> (Client, String) {
    let prefix = format!("memshard-test:{:x}:", fastrand::u64(..));
    // As a plain consistent-hash client, which also leaves the roster of the user's fleet alone.
    let cache = builder.shared(true).connect(servers).await.unwrap();
    (cache.with_prefix(&prefix).unwrap(), prefix)
}

/// The hit rate after a change, and the old and new owner of each key that moved.
async fn measure(scheme: Scheme, from: &[String], to: &[String]) -> (f64, Vec<(String, String)>) {
    let (cache, prefix) = isolated(patient().scheme(scheme), from).await;
    let keys = keys(KEYS);
    let owners = || {
        let placement = cache.placement();
        let owner = |key| {
            placement
                .owner(format!("{prefix}{key}").as_bytes())
                .unwrap()
        };
        Vec::from_iter(
            keys.iter()
                .map(|key| placement.servers()[owner(key)].id().to_owned()),
        )
    };
    all_ok(
        cache
            .set_many(keys.iter().map(|key| (key, key)), SHORT)
            .await,
    );
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, KEYS);

    let before = owners();
    cache.set_servers(to).await.unwrap();
    let moves = Vec::from_iter(
        before
            .into_iter()
            .zip(owners())
            .filter(|(old, new)| old != new),
    );
    let hits = count_hits(&cache, &keys, str::to_owned).await;
    assert_eq!(
        hits,
        KEYS - moves.len(),
        "exactly the keys that stayed are hits"
    );
    (hits as f64 / KEYS as f64, moves)
}

#[track_caller]
fn assert_near(rate: f64, ideal: f64) {
    assert!(
        (rate - ideal).abs() < 0.04,
        "the hit rate is {rate}, not about {ideal}"
    );
}

async fn growing_keeps_the_share_of_the_old_servers(backend: Backend) {
    let servers = Servers::find(backend).await;
    let (rate, moves) = measure(Scheme::Ring, servers.fewer(), &servers.addresses).await;
    assert_near(rate, servers.share_of_fewer());
    assert!(moves.iter().all(|(_, new)| !servers.fewer().contains(new)));
}

async fn shrinking_loses_only_the_removed_servers_keys(backend: Backend) {
    let servers = Servers::find(backend).await;
    let (rate, moves) = measure(Scheme::Ring, &servers.addresses, servers.fewer()).await;
    assert_near(rate, servers.share_of_fewer());
    assert!(moves.iter().all(|(old, _)| !servers.fewer().contains(old)));
}

async fn a_heavier_server_takes_keys_and_gives_none(backend: Backend) {
    let servers = Servers::find(backend).await;
    let mut weighted = servers.addresses.clone();
    weighted[0] += ":3";
    let (rate, moves) = measure(Scheme::Ring, &servers.addresses, &weighted).await;
    let count = weighted.len() as f64;
    assert_near(rate, 1.0 - (3.0 / (count + 2.0) - 1.0 / count));
    assert!(moves.iter().all(|(_, new)| *new == servers.addresses[0]));
}

async fn modulo_loses_most_keys(backend: Backend) {
    let servers = Servers::find(backend).await;
    let (rate, _) = measure(Scheme::Modulo, servers.fewer(), &servers.addresses).await;
    let (from, to) = (servers.fewer().len(), servers.addresses.len());
    let staying = (0..from * to).filter(|hash| hash % from == hash % to);
    assert_near(rate, staying.count() as f64 / (from * to) as f64);
}

async fn six_of_the_seven_demo_keys_survive_on_ip_ring(backend: Backend) {
    let servers = Servers::find(backend).await;
    // The demo needs ten addresses, however many servers there are.
    let mut relays = Vec::new();
    for address in servers.addresses.iter().cycle().take(10) {
        relays.push(Relay::start(address).await);
    }
    let names = Vec::from_iter((2..=11).map(|host| format!("192.168.1.{host}")));
    let list = named(&names, &Vec::from_iter(relays.iter().map(Relay::address)));
    // The tag keeps the prefix out of the hash.
    let builder = patient()
        .scheme(Scheme::IpRing)
        .hash_tag("{}".parse().unwrap());
    let (cache, prefix) = isolated(builder, &list[..8]).await;

    let demo = [
        ("uid", 3),
        ("username", 2),
        ("title", 5),
        ("content", 3),
        ("home", 9),
        ("email", 5),
        ("sina", 5),
    ];
    for (name, host) in demo {
        cache.set(format!("{{{name}}}"), name, SHORT).await.unwrap();
        if let Some(fleet) = &servers.started {
            let stored = fleet[host - 2]
                .raw()
                .await
                .get(&format!("{prefix}{{{name}}}"))
                .await;
            assert_eq!(
                stored.as_deref(),
                Some(name.as_bytes()),
                "{name} on .{host}"
            );
        }
    }
    cache.set_servers(&list).await.unwrap();
    for (name, _) in demo {
        let found = text(&cache, &format!("{{{name}}}")).await;
        assert_eq!(found.as_deref(), (name != "content").then_some(name));
    }
}
