//! One row's keys and values.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use memshard::Ttl;

/// How many keys the live traffic has. They are few, so that each is overwritten often.
pub const LIVE_KEYS: u32 = 200;
pub const BATCH_KEYS: u32 = 4096;

/// Keys go by number. The traffic has its own, so that it refills none of those that are counted.
pub struct Keys {
    prefix: String,
    counted: u32,
    /// Part of each value, so that one from another row cannot pass for a hit.
    mark: u32,
}

impl Keys {
    pub fn new(prefix: String, counted: u32) -> Self {
        Self {
            prefix,
            counted,
            mark: fastrand::u32(..),
        }
    }

    pub fn counted(&self) -> Range<u32> {
        0..self.counted
    }

    pub fn live(&self) -> Range<u32> {
        self.counted..self.counted + LIVE_KEYS
    }

    pub fn all(&self) -> Range<u32> {
        0..self.live().end
    }

    /// The multiplier scatters the numbers, since some schemes hash counting keys badly.
    pub fn key(&self, index: u32) -> String {
        format!("{}{:08x}", self.prefix, index.wrapping_mul(0x9E37_79B1))
    }

    pub fn value(&self, index: u32, version: u32) -> Vec<u8> {
        [self.mark, index, version].map(u32::to_be_bytes).concat()
    }

    /// The version in a value that was read. It fails unless this row can have written it.
    pub fn version(&self, index: u32, value: &[u8], newest: u32) -> Result<u32> {
        let version = value.last_chunk().copied().map(u32::from_be_bytes);
        version
            .filter(|&version| version <= newest && value == self.value(index, version))
            .with_context(|| format!("{} has a wrong value", self.key(index)))
    }

    /// Short, yet long enough for slow servers.
    pub fn ttl(&self) -> Ttl {
        Duration::from_secs(u64::from(120 + self.counted / 1000)).into()
    }
}

pub fn batches(all: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let starts = all.clone().step_by(BATCH_KEYS as usize);
    starts.map(move |start| start..all.end.min(start + BATCH_KEYS))
}
