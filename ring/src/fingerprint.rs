use std::fmt;

use xxhash_rust::xxh3::Xxh3;

use crate::{Placement, Scheme};

/// A digest of a [`Placement`]'s configuration, shown as 16 hexadecimal digits.
///
/// It covers the scheme, route table and hash tag, and each server's name, addresses, weights
/// and balancer. The order of the list counts only where it decides some key's server.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn new(placement: &Placement, decided_by_order: &[usize]) -> Self {
        let mut digest = Xxh3::new();
        // Each field carries its length, so that no two configurations read alike.
        let mut field = |text: &str| {
            digest.update(&(text.len() as u64).to_le_bytes());
            digest.update(text.as_bytes());
        };
        match placement.scheme() {
            Scheme::Custom(custom) => field(&format!(
                "custom:{}:{}",
                custom.hashes_prefix(),
                custom.name()
            )),
            scheme => field(&scheme.to_string()),
        }
        field(
            &placement
                .hash_tag()
                .map_or_else(String::new, |tag| tag.to_string()),
        );

        let servers = placement.servers();
        let mut entries: Vec<_> = servers.iter().map(ToString::to_string).collect();
        entries.sort_unstable();
        field(&entries.join(","));
        for &index in decided_by_order {
            field(servers[index].id());
        }
        Self(digest.digest())
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}
