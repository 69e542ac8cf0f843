//! A moment before which a server's items are not to be trusted.
//!
//! CAS tokens come from one counter per server, so noting the counter dates every item without
//! touching any. A floor is raised at once and measured as soon as the server answers.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::key::Key;

/// Keys remembered as already deleted, on a server that has no counter.
const SWEPT_CAPACITY: usize = 900_000;

pub(crate) struct Floor {
    /// Of two floors on one server, the later one covers the earlier.
    pub sequence: u64,
    mark: OnceLock<Mark>,
    swept: Mutex<HashSet<u64>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mark {
    /// The counter of the server process `boot`.
    Counter { cas: u64, boot: u64 },
    /// A proxy, or CAS disabled: each key is deleted before its first use instead.
    NoCounter,
}

impl Default for Floor {
    fn default() -> Floor {
        static RAISED: AtomicU64 = AtomicU64::new(0);
        Floor {
            sequence: RAISED.fetch_add(1, Ordering::Relaxed),
            mark: OnceLock::new(),
            swept: Mutex::default(),
        }
    }
}

impl Floor {
    #[inline]
    pub fn mark(&self) -> Option<Mark> {
        self.mark.get().copied()
    }

    /// The first measurement stands.
    pub fn settle(&self, mark: Mark) {
        self.mark.get_or_init(|| mark);
    }

    pub fn has_swept(&self, key: &Key) -> bool {
        self.swept.lock().contains(&xxh3_64(key.bytes()))
    }

    /// Calls `schedule_delete` unless it has succeeded for `key` before; false if it fails.
    pub fn sweep(&self, key: &Key, schedule_delete: impl FnOnce() -> bool) -> bool {
        let hash = xxh3_64(key.bytes());
        let mut swept = self.swept.lock();
        if swept.contains(&hash) {
            return true;
        }
        if swept.len() >= SWEPT_CAPACITY {
            // Forgetting costs each key one more miss, never a wrong value.
            swept.clear();
        }
        schedule_delete() && swept.insert(hash)
    }
}
