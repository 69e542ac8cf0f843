//! Placements recorded from other programs; each file's `recorded_from` says which.

use memshard_ring::{Balancer, Picker, Placement, Scheme, parse_servers};
use serde::Deserialize;

#[derive(Deserialize)]
struct File {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    servers: Vec<Entry>,
    hash_tag: Option<String>,
    keys: Vec<String>,
    owners: Vec<usize>,
}

#[derive(Deserialize)]
struct Entry {
    address: String,
    weight: u32,
    name: Option<String>,
}

impl Case {
    fn check(&self, file: &str, owner: impl Fn(&str) -> usize) {
        let owners: Vec<_> = self.keys.iter().map(|key| owner(key)).collect();
        assert!(!owners.is_empty());
        assert_eq!(owners, self.owners, "{file}: {}", self.name);
    }

    fn picker(&self, balancer: Balancer) -> Picker {
        let weights: Vec<_> = self.servers.iter().map(|entry| entry.weight).collect();
        Picker::new(balancer, &weights).unwrap()
    }
}

fn cases(file: &str) -> Vec<Case> {
    let path = format!("{}/tests/vectors/{file}.json", env!("CARGO_MANIFEST_DIR"));
    let file: File = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(!file.cases.is_empty());
    file.cases
}

#[test]
fn every_scheme_places_keys_as_recorded() {
    for scheme in Scheme::BUILT_IN {
        for case in cases(scheme.name()) {
            let entries = case.servers.iter().map(|entry| {
                let name = entry.name.as_ref().map(|name| format!("{name}="));
                format!(
                    "{}{}:{}",
                    name.unwrap_or_default(),
                    entry.address,
                    entry.weight
                )
            });
            let placement = Placement::new(scheme.clone(), parse_servers(entries).unwrap())
                .unwrap()
                .with_hash_tag(case.hash_tag.as_ref().map(|tag| tag.parse().unwrap()));
            case.check(scheme.name(), |key| {
                placement.owner(key.as_bytes()).unwrap()
            });
        }
    }
}

#[test]
fn weighted_round_robin_follows_nginx() {
    for case in cases("round-robin") {
        let picker = case.picker(Balancer::WeightedRoundRobin);
        case.check("round-robin", |_| picker.pick(None).unwrap().index());
    }
}

#[test]
fn source_hash_follows_nginx() {
    for case in cases("source-hash") {
        let picker = case.picker(Balancer::SourceHash);
        let owner = |source: &str| picker.pick(Some(source.parse().unwrap())).unwrap().index();
        case.check("source-hash", owner);
    }
}
