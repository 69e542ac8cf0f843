use std::sync::Arc;

use memshard_ring::{
    CustomScheme, Error, HashTag, KeyError, Locator, Placement, Scheme, Server, parse_servers,
};

use crate::{assert_refused, fleet, keys, placement, try_placement};

#[test]
fn names_round_trip() {
    for scheme in Scheme::BUILT_IN {
        let parsed: Scheme = scheme.to_string().parse().unwrap();
        assert_eq!(
            std::mem::discriminant(&parsed),
            std::mem::discriminant(scheme)
        );
    }
    assert_refused("katana".parse::<Scheme>(), "choose from ring, ketama");
}

#[test]
fn only_some_schemes_skip_the_prefix() {
    let skipping = Scheme::BUILT_IN.iter().filter(|s| !s.hashes_prefix());
    assert_eq!(
        skipping.map(Scheme::name).collect::<Vec<_>>(),
        [
            "ketama",
            "libmemcached-consistent",
            "libmemcached-modulo",
            "pymemcache"
        ]
    );
}

#[test]
fn a_hash_tag_selects_the_first_enclosed_part() {
    for (tag, key, hashed) in [
        ("{}", "a{b}{c}", "b"),
        ("{}", "{{b}}", "{b"),
        ("{}", "{}{b}", "{}{b}"),
        ("{}", "}a{b", "}a{b"),
        ("$$", "a$b$c$", "b"),
    ] {
        let tag: HashTag = tag.parse().unwrap();
        assert_eq!(tag.select(key.as_bytes()), hashed.as_bytes());
    }
    for bad in ["", "{", "{ }", "é", "\n\n"] {
        assert_refused(bad.parse::<HashTag>(), "two visible");
    }
}

#[test]
fn hash_tags_work_with_every_scheme() {
    for scheme in Scheme::BUILT_IN {
        let tagged = placement(scheme.name(), &fleet(5)).with_hash_tag("{}".parse().ok());
        for key in keys(50) {
            let long = format!("cart:{{{key}}}:items");
            assert_eq!(tagged.owner(long.as_bytes()), tagged.owner(key.as_bytes()));
        }
    }
}

#[test]
fn computed_shares_agree_with_counted_keys() {
    let mut random = fastrand::Rng::with_seed(1);
    for scheme in Scheme::BUILT_IN {
        let placement = placement(scheme.name(), "10.0.0.1:1:3 10.0.0.2:1:2 10.0.0.3");
        let mut shares = placement.shares().unwrap();
        assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-9, "{scheme}");
        for _ in 0..10_000 {
            shares[placement.owner(&random.u64(..).to_le_bytes()).unwrap()] -= 1e-4;
        }
        assert!(
            shares.iter().all(|rest| rest.abs() < 0.02),
            "{scheme}: {shares:?}"
        );
    }
}

#[test]
fn lists_that_a_scheme_cannot_serve_are_refused() {
    for (scheme, servers, fault) in [
        ("md5-ring", "h:1 h:2", "would get no keys"),
        ("ip-ring", "10.0.0.1:1 10.0.0.1:2", "would get no keys"),
        ("ketama", "h h=other", "would get no keys"),
        ("ip-ring", "cache1", "needs an IPv4 address"),
        ("spymemcached", "cache1", "cache1/IP:11211=cache1:11211"),
        ("nginx", "a:1:50000, b", "add up to 50001"),
    ] {
        assert_refused(try_placement(scheme, servers), fault);
    }
    assert!(try_placement("ip-ring", "10.0.0.1=h:1 10.0.0.2=h:2").is_ok());
}

#[test]
fn large_weights_cost_nothing_where_only_their_ratio_counts() {
    for scheme in ["ketama", "dalli", "modulo"] {
        let shares = placement(scheme, "a:1:1000000 b:1:500000")
            .shares()
            .unwrap();
        assert!((shares[0] - 2.0 / 3.0).abs() < 0.08, "{scheme}: {shares:?}");
    }
}

#[derive(Debug)]
struct ByLength;

impl CustomScheme for ByLength {
    fn name(&self) -> &str {
        "by-length"
    }

    fn build(&self, servers: &[Server]) -> Result<Locator, Error> {
        if servers.len() < 2 {
            return Err(Error::new("by-length needs two servers"));
        }
        Ok(Box::new(|key| Ok(key.len())))
    }
}

#[test]
fn a_custom_scheme_decides_but_cannot_leave_the_list() {
    let build = |list| Placement::new(Scheme::Custom(Arc::new(ByLength)), parse_servers([list])?);
    let custom = build("a b").unwrap().with_hash_tag("{}".parse().ok());
    assert_eq!(custom.owner(b"long{x}"), Ok(1));
    assert_eq!(custom.owner(b"xx"), Err(KeyError::Refused));
    assert_refused(build("a"), "needs two servers");
    assert_ne!(
        build("a b").unwrap().fingerprint(),
        build("b a").unwrap().fingerprint()
    );
}
