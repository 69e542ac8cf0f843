use std::collections::HashSet;

use memshard_ring::Fingerprint;

use crate::placement;

fn fingerprint(scheme: &str, servers: &str) -> Fingerprint {
    placement(scheme, servers).fingerprint()
}

#[test]
fn spelling_does_not_count() {
    assert_eq!(
        fingerprint("ring", "a,b"),
        fingerprint("ring", "tcp://a:11211:1 b # two")
    );
}

#[test]
fn every_setting_counts() {
    let tagged = |tag: &str| placement("ring", "a b").with_hash_tag(tag.parse().ok());
    let all = [
        fingerprint("ring", "a b"),
        fingerprint("ketama", "a b"),
        fingerprint("ring", "a"),
        fingerprint("ring", "a b:1"),
        fingerprint("ring", "a b:11211:2"),
        fingerprint("ring", "a n=b"),
        fingerprint("ring", "a n=c"),
        fingerprint("ring", "a n=random(b|c)"),
        fingerprint("ring", "a n=round-robin(b|c)"),
        fingerprint("ranges:0-5=a:11211,6-=n", "a n=b"),
        fingerprint("ranges:0-6=a:11211,7-=n", "a n=b"),
        tagged("{}").fingerprint(),
        tagged("[]").fingerprint(),
    ];
    assert_eq!(HashSet::from(all).len(), all.len());
}

#[test]
fn order_counts_only_where_it_moves_keys() {
    let colliding = ("127.0.1.33:11213", "127.0.1.6:11215");
    for (scheme, (a, b), counts) in [
        ("ring", ("a", "b"), false),
        ("pymemcache", ("a", "b"), false),
        ("ketama", ("a", "b"), false),
        ("twemproxy", colliding, false),
        ("ketama", colliding, true),
        ("modulo", ("a", "b"), true),
        ("libmemcached-modulo", ("a", "b"), true),
    ] {
        let forward = fingerprint(scheme, &format!("{a} {b}"));
        let backward = fingerprint(scheme, &format!("{b} {a}"));
        assert_eq!(forward != backward, counts, "{scheme}: {a} {b}");
    }
}

/// Clients of different releases compare fingerprints.
#[test]
fn the_value_is_stable() {
    assert_eq!(
        fingerprint("ring", "cache1 cache2").to_string(),
        "fe053618c9baa51f"
    );
}
