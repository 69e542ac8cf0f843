//! pymemcache's rule: every server scores the key, and the highest score wins.

use std::borrow::Cow;
use std::hash::Hasher;

use mur3::Hasher32;

use super::{Owner, labels, ranked_by};
use crate::{Error, Server};

pub(crate) struct Rendezvous {
    /// Each server's `label-`, by ascending label: the last of equal scores wins.
    prefixes: Vec<(Owner, Vec<u8>)>,
}

impl Rendezvous {
    pub(super) fn new(servers: &[Server]) -> Result<Self, Error> {
        let labels = labels::of(servers, labels::with_port)?;
        let prefix = |owner: Owner| {
            let text = format!("{}-", labels[usize::from(owner)]);
            (owner, byte_per_character(text.as_bytes()).into_owned())
        };
        let by_label = ranked_by(servers.len(), |index| &labels[index]);
        Ok(Self {
            prefixes: by_label.into_iter().map(prefix).collect(),
        })
    }

    pub(super) fn owner(&self, key: &[u8]) -> usize {
        let key = byte_per_character(key);
        let best = self.prefixes.iter().max_by_key(|(_, prefix)| {
            let mut hasher = Hasher32::with_seed(0);
            hasher.write(prefix);
            hasher.write(&key);
            hasher.finish32()
        });
        best.map_or(0, |&(owner, _)| owner.into())
    }
}

/// pymemcache hashes the low byte of each code point. What is not UTF-8 stays as it is.
fn byte_per_character(bytes: &[u8]) -> Cow<'_, [u8]> {
    match str::from_utf8(bytes) {
        Ok(text) if !text.is_ascii() => text.chars().map(|c| c as u8).collect(),
        _ => bytes.into(),
    }
}
