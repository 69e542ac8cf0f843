//! The keys of one server whose stored value may be out of date, because a write failed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_128;

use crate::floor::Floor;
use crate::key::Key;

/// Keys remembered exactly. Further ones go into the filter.
const CAPACITY: usize = 20_000;
const FILTER_BITS: usize = 1 << 23;

#[derive(Default)]
pub(crate) struct PendingDeletes {
    state: Mutex<State>,
    len: AtomicUsize,
    overflowed: AtomicBool,
    /// Signalled when there may be something to clean.
    pub work: Notify,
}

#[derive(Default)]
struct State {
    keys: HashMap<Key, Entry>,
    clock: u64,
    overflow: Option<Overflow>,
}

#[derive(Default)]
struct Entry {
    /// A delete that began before this moment does not clean the key.
    recorded: u64,
    pins: usize,
}

/// A Bloom filter of the keys that did not fit, and the floor that hides their old values.
struct Overflow {
    filter: Vec<u64>,
    floor: Arc<Floor>,
}

pub(crate) enum Standing {
    Clean,
    /// Needs deleting. The number is to be passed to [`PendingDeletes::cleaned`].
    Dirty(u64),
    /// A write may still arrive, so deleting would settle nothing.
    Pinned,
}

impl PendingDeletes {
    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Ordering::Acquire)
    }

    #[inline]
    pub fn has_overflowed(&self) -> bool {
        self.overflowed.load(Ordering::Acquire)
    }

    pub fn record(&self, key: &Key) {
        let mut state = self.state.lock();
        if self.insert(&mut state, key, CAPACITY).is_some() {
            return;
        }
        let overflow = state.overflow.get_or_insert_with(|| {
            tracing::warn!("too many failed writes to remember exactly; some other keys may miss");
            Overflow {
                filter: vec![0; FILTER_BITS / 64],
                floor: Arc::default(),
            }
        });
        for (word, bit) in filter_bits(key) {
            overflow.filter[word] |= bit;
        }
        overflow.floor = Arc::default();
        self.overflowed.store(true, Ordering::Release);
    }

    /// Has `key` deleted before its next use. False if there is no room even for that.
    pub fn require_delete(&self, key: &Key) -> bool {
        self.insert(&mut self.state.lock(), key, CAPACITY * 2)
            .is_some()
    }

    /// Keeps `key` dirty until the pin is dropped. Pins are as few as the writes in flight.
    pub fn pin(self: &Arc<Self>, key: &Key) -> Pin {
        if let Some(entry) = self.insert(&mut self.state.lock(), key, usize::MAX) {
            entry.pins += 1;
        }
        Pin {
            journal: self.clone(),
            key: key.clone(),
        }
    }

    fn insert<'a>(
        &self,
        state: &'a mut State,
        key: &Key,
        capacity: usize,
    ) -> Option<&'a mut Entry> {
        let len = state.keys.len() + usize::from(!state.keys.contains_key(key));
        if len > capacity.max(state.keys.len()) {
            return None;
        }
        state.clock += 1;
        let entry = state.keys.entry(key.clone()).or_default();
        entry.recorded = state.clock;
        self.len.store(len, Ordering::Release);
        self.work.notify_one();
        Some(entry)
    }

    pub fn standing(&self, key: &Key) -> Standing {
        match self.state.lock().keys.get(key) {
            None => Standing::Clean,
            Some(entry) if entry.pins > 0 => Standing::Pinned,
            Some(entry) => Standing::Dirty(entry.recorded),
        }
    }

    /// Up to `count` dirty keys, from a random place so that keys that keep failing cannot
    /// hold up the others.
    pub fn sample(&self, count: usize) -> Vec<Key> {
        let state = self.state.lock();
        let unpinned = state.keys.iter().filter(|(_, entry)| entry.pins == 0);
        let skipped = fastrand::usize(..=state.keys.len());
        let rotated = unpinned.clone().skip(skipped).chain(unpinned.take(skipped));
        rotated.take(count).map(|(key, _)| key.clone()).collect()
    }

    pub fn cleaned(&self, key: &Key, recorded: u64) {
        let mut state = self.state.lock();
        if state
            .keys
            .get(key)
            .is_some_and(|entry| entry.recorded == recorded)
        {
            state.keys.remove(key);
            if state.keys.is_empty() {
                state.keys.shrink_to_fit();
            }
            self.len.store(state.keys.len(), Ordering::Release);
        }
    }

    /// The floor for `key`, if it may be among those that did not fit.
    pub fn overflow_floor(&self, key: &Key) -> Option<Arc<Floor>> {
        let state = self.state.lock();
        let overflow = state.overflow.as_ref()?;
        let listed = filter_bits(key).all(|(word, bit)| overflow.filter[word] & bit != 0);
        listed.then(|| overflow.floor.clone())
    }
}

fn filter_bits(key: &Key) -> impl Iterator<Item = (usize, u64)> {
    let hash = xxh3_128(key.bytes());
    (0..4).map(move |part| {
        let position = (hash >> (32 * part)) as usize % FILTER_BITS;
        (position / 64, 1 << (position % 64))
    })
}

/// Stands for a write that was given up on and may yet reach the server.
pub(crate) struct Pin {
    journal: Arc<PendingDeletes>,
    key: Key,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = self.journal.state.lock();
        if let Some(entry) = self.journal.insert(&mut state, &self.key, usize::MAX) {
            entry.pins = entry.pins.saturating_sub(1);
        }
    }
}
