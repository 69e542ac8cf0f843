//! Keys that real programs placed are found where this client looks.

use std::process::Command;

use memshard::Scheme;
use memshard_tests::{Backend, RawConnection, Twemproxy, count_hits, patient};

fn varied_keys() -> Vec<String> {
    let key = |n: usize| match n % 4 {
        0 => format!("user:{n}"),
        1 => format!("cart{{{}}}{n}", n % 7),
        2 => format!("{{}}{n}${n}$"),
        _ => format!("{}{n}", "long-".repeat(n % 40)),
    };
    (0..200).map(key).collect()
}

#[tokio::test]
#[ignore = "needs memcached and nutcracker"]
async fn keys_written_through_twemproxy_are_read_directly() {
    let cases = [
        ("fnv1a_64", Scheme::Twemproxy, false, [1, 1, 1, 1], None),
        ("fnv1a_64", Scheme::Twemproxy, true, [1, 5, 2, 3], None),
        (
            "fnv1a_64",
            Scheme::Twemproxy,
            false,
            [2, 1, 1, 7],
            Some("{}"),
        ),
        ("md5", Scheme::TwemproxyMd5, false, [3, 1, 2, 1], None),
        ("md5", Scheme::TwemproxyMd5, true, [1, 1, 1, 1], Some("$$")),
    ];
    let fleet = Backend::Memcached.fleet(4).await;
    for (case, (hash, scheme, is_named, weights, tag)) in cases.into_iter().enumerate() {
        let (mut pool, mut builder) = (Twemproxy::builder().hash(hash), patient().scheme(scheme));
        if let Some(tag) = tag {
            (pool, builder) = (pool.hash_tag(tag), builder.hash_tag(tag.parse().unwrap()));
        }
        let mut list = Vec::new();
        for (index, (address, weight)) in fleet.addresses().iter().zip(weights).enumerate() {
            if is_named {
                pool = pool.named_server(&format!("node{index}"), address, weight);
                list.push(format!("node{index}={address}:{weight}"));
            } else {
                pool = pool.server(address, weight);
                list.push(format!("{address}:{weight}"));
            }
        }
        let proxy = pool.start().await;
        let (mut raw, keys) = (RawConnection::open(proxy.address()).await, varied_keys());
        for key in &keys {
            raw.set(&format!("{case}:{key}"), key).await;
        }
        let cache = builder
            .connect(list)
            .await
            .unwrap()
            .with_prefix(format!("{case}:"))
            .unwrap();
        assert_eq!(
            count_hits(&cache, &keys, str::to_owned).await,
            keys.len(),
            "case {case}"
        );
        assert!(
            cache
                .snapshot()
                .iter()
                .filter(|server| server.hits > 0)
                .count()
                > 1
        );
    }
}

#[tokio::test]
#[ignore = "needs memcached and memccp"]
async fn keys_written_by_libmemcached_are_read_directly() {
    let fleet = Backend::Memcached.fleet(4).await;
    let (folder, keys) = (tempfile::tempdir().unwrap(), varied_keys());
    for key in &keys {
        std::fs::write(folder.path().join(key), key).unwrap();
    }
    let copy = Command::new("memccp")
        .current_dir(&folder)
        .arg(format!("--servers={}", fleet.addresses().join(",")))
        .args(&keys)
        .output()
        .expect("run memccp, from libmemcached-tools");
    assert!(copy.status.success(), "{copy:?}");

    let hits_with = async |scheme| {
        let cache = patient()
            .scheme(scheme)
            .connect(fleet.addresses())
            .await
            .unwrap();
        count_hits(&cache, &keys, str::to_owned).await
    };
    assert_eq!(hits_with(Scheme::LibmemcachedModulo).await, keys.len());
    assert!(hits_with(Scheme::Modulo).await < keys.len() / 2);
}
