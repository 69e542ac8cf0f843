//! A lock for each key that is in use, so that one process does not race itself.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::key::Key;

#[derive(Default)]
pub(crate) struct KeyLocks(Mutex<HashMap<Key, Entry>>);

/// A lock, and the number of callers that hold or await it.
type Entry = (Arc<AsyncMutex<()>>, usize);

pub(super) struct Turn<'a> {
    locks: &'a KeyLocks,
    key: &'a Key,
    guard: Option<OwnedMutexGuard<()>>,
}

impl KeyLocks {
    pub(super) async fn lock<'a>(&'a self, key: &'a Key) -> Turn<'a> {
        let lock = {
            let mut locks = self.0.lock();
            let (lock, users) = locks.entry(key.clone()).or_default();
            *users += 1;
            lock.clone()
        };
        // Made before the wait, so that a cancelled caller is counted out too.
        let mut turn = Turn {
            locks: self,
            key,
            guard: None,
        };
        turn.guard = Some(lock.lock_owned().await);
        turn
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        if let Some((_, users)) = locks.get_mut(self.key) {
            *users -= 1;
            if *users == 0 {
                locks.remove(self.key);
            }
        }
    }
}
