//! Schemes, hash tags and prefixes, checked by where the items really are.

use std::sync::Arc;

use memshard::ring::{self, CustomScheme, KeyError, Locator, Server};
use memshard::{Client, ErrorKind, Scheme};
use memshard_tests::{Backend, Fleet, HOUR, count_hits, keys, on_both, owner, patient, store_all};

use crate::common::{kind, named, text};

on_both!(
    the_md5_ring_demo_moves_only_the_removed_hosts_keys,
    tags_and_prefixes_follow_each_scheme,
    a_route_table_places_keys_by_their_number,
    a_custom_scheme_is_rebuilt_for_each_list,
);

const HOSTS: [&str; 3] = ["10.117.124.10", "10.117.124.20", "10.117.124.30"];

async fn with_scheme(scheme: Scheme, list: &[String]) -> Client {
    patient().scheme(scheme).connect(list).await.unwrap()
}

/// The index of the one server that holds each key.
async fn holders(fleet: &Fleet, keys: &[impl AsRef<str>]) -> Vec<usize> {
    let mut holders = vec![None; keys.len()];
    for (index, server) in fleet.iter().enumerate() {
        let mut raw = server.raw().await;
        for (key, holder) in keys.iter().zip(&mut holders) {
            if raw.get(key.as_ref()).await.is_some() {
                assert_eq!(
                    holder.replace(index),
                    None,
                    "{} is on two servers",
                    key.as_ref()
                );
            }
        }
    }
    Vec::from_iter(
        holders
            .into_iter()
            .map(|holder| holder.expect("a stored key")),
    )
}

async fn the_md5_ring_demo_moves_only_the_removed_hosts_keys(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let cache = with_scheme(Scheme::Md5Ring, &named(&HOSTS, &fleet.addresses())).await;
    let keys =
        [12, 13, 23, 34, 25, 123, 54, 45, 67, 78, 89, 90].map(|host| format!("192.168.1.{host}"));
    store_all(&cache, &keys, str::to_owned).await;
    let before = holders(&fleet, &keys).await;
    assert_eq!(before, [1, 0, 2, 1, 2, 2, 1, 0, 0, 1, 1, 0]);

    cache.remove_server(HOSTS[0]).await.unwrap();
    for (key, holder) in keys.iter().zip(before) {
        assert_eq!(text(&cache, key).await.is_some(), holder != 0, "{key}");
    }
    fleet[0].restart().await;
    store_all(&cache, &keys, str::to_owned).await;
    assert_eq!(
        holders(&fleet, &keys).await,
        [1, 1, 2, 1, 2, 2, 1, 2, 1, 1, 1, 1]
    );
}

async fn tags_and_prefixes_follow_each_scheme(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let list = named(&HOSTS, &fleet.addresses());
    let skip_the_prefix = [
        "ketama",
        "libmemcached-consistent",
        "libmemcached-modulo",
        "pymemcache",
    ];
    for scheme in Scheme::BUILT_IN {
        let builder = patient()
            .scheme(scheme.clone())
            .hash_tag("{}".parse().unwrap());
        let cache = builder.connect(&list).await.unwrap();
        let prefixed = cache.with_prefix(format!("{scheme}:")).unwrap();
        let plain = keys(16);
        let tagged = Vec::from_iter(plain.iter().map(|key| format!("cart{{{key}}}")));
        let whole =
            |keys: &[String]| Vec::from_iter(keys.iter().map(|key| format!("{scheme}:{key}")));
        let owners = |keys: &[String]| Vec::from_iter(keys.iter().map(|key| owner(&cache, key)));
        store_all(&prefixed, &[&plain[..], &tagged].concat(), str::to_owned).await;

        let hashed = if skip_the_prefix.contains(&scheme.name()) {
            plain.clone()
        } else {
            whole(&plain)
        };
        assert_eq!(
            holders(&fleet, &whole(&plain)).await,
            owners(&hashed),
            "{scheme}"
        );
        assert_eq!(
            holders(&fleet, &whole(&tagged)).await,
            owners(&plain),
            "{scheme}, tagged"
        );
    }
}

async fn a_route_table_places_keys_by_their_number(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let list = named(&["low", "high"], &fleet.addresses());
    let table: Scheme = "ranges:number:0-999=low,1000-=high".parse().unwrap();
    let cache = with_scheme(table.clone(), &list)
        .await
        .with_prefix("v2:")
        .unwrap();
    let stored = cache
        .set_many([("user:999", 1), ("nobody", 2), ("user:1000", 3)], HOUR)
        .await;
    let error = stored[1].as_ref().unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidKey && error.to_string().contains("nobody"),
        "{error}"
    );
    assert_eq!(kind(cache.get::<u8>("nobody").await), ErrorKind::InvalidKey);
    assert_eq!(
        holders(&fleet, &["v2:user:999", "v2:user:1000"]).await,
        [0, 1]
    );

    let error = cache.remove_server("high").await.unwrap_err();
    assert!(error.to_string().contains("high"), "{error}");
    assert_eq!(text(&cache, "user:1000").await.unwrap(), "3");

    // CRC-32 of `foo` is 8c736521, and of `é` 0e048d3e.
    let halves = "ranges:hash:0-2147483647=low,2147483648-=high"
        .parse()
        .unwrap();
    let keys = ["foo", "é"].map(str::to_owned);
    store_all(&with_scheme(halves, &list).await, &keys, str::to_owned).await;
    assert_eq!(holders(&fleet, &keys).await, [1, 0]);
}

#[derive(Debug)]
struct ByLength;

impl CustomScheme for ByLength {
    fn name(&self) -> &str {
        "by-length"
    }

    fn build(&self, servers: &[Server]) -> Result<Locator, ring::Error> {
        let count = servers.len();
        Ok(Box::new(move |key| -> Result<usize, KeyError> {
            Ok(if key == b"lost" {
                count
            } else {
                key.len() % count
            })
        }))
    }
}

async fn a_custom_scheme_is_rebuilt_for_each_list(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let cache = with_scheme(Scheme::Custom(Arc::new(ByLength)), &fleet.addresses()).await;
    let keys = ["a", "bb", "ccc"].map(str::to_owned);
    store_all(&cache, &keys, str::to_owned).await;
    assert_eq!(holders(&fleet, &keys).await, [1, 2, 0]);
    assert_eq!(
        kind(cache.get::<u8>("lost").await),
        ErrorKind::InvalidKey,
        "an index past the list"
    );
    cache.remove_server(fleet[2].address()).await.unwrap();
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, 1);
}
