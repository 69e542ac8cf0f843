//! The loads that are running in this process, for other callers to wait on.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::key::Key;
use crate::value::Raw;
use crate::wire::Token;

/// Changes once, to the stored form of the value, or to `None` if the loader has no such key.
/// It closes unchanged if the load fails.
pub(super) type Arrival = watch::Receiver<Option<Raw>>;

#[derive(Default)]
pub(crate) struct RunningLoads {
    running: Mutex<HashMap<Key, RunningLoad>>,
    /// Lets writes skip the lock.
    len: AtomicUsize,
}

struct RunningLoad {
    /// The lease that it will fill. A write by any process leads to another one.
    token: Option<Token>,
    arrival: Arrival,
}

/// Held by the caller that runs a load.
pub(super) struct Loader<'a> {
    loads: &'a RunningLoads,
    key: Key,
    sender: watch::Sender<Option<Raw>>,
}

impl RunningLoads {
    /// Starts a flight, in the place of any other for this key.
    pub(super) fn restart(&self, key: &Key, token: Option<Token>) -> Loader<'_> {
        self.start(&mut self.running.lock(), key, token)
    }

    pub(super) fn join(&self, key: &Key, token: Token) -> Option<Arrival> {
        let running = self.running.lock();
        running
            .get(key)
            .filter(|load| load.token == Some(token))
            .map(|load| load.arrival.clone())
    }

    /// For a caller that could get no lease.
    pub(super) fn start_or_join(&self, key: &Key) -> Result<Loader<'_>, Arrival> {
        let mut running = self.running.lock();
        match running.get(key) {
            Some(load) => Err(load.arrival.clone()),
            None => Ok(self.start(&mut running, key, None)),
        }
    }

    fn start(
        &self,
        running: &mut HashMap<Key, RunningLoad>,
        key: &Key,
        token: Option<Token>,
    ) -> Loader<'_> {
        let (sender, arrival) = watch::channel(None);
        running.insert(key.clone(), RunningLoad { token, arrival });
        self.len.store(running.len(), Ordering::SeqCst);
        Loader {
            loads: self,
            key: key.clone(),
            sender,
        }
    }

    /// Keeps later callers from joining the key's running load.
    #[inline]
    pub fn detach(&self, key: &Key) {
        if self.len.load(Ordering::SeqCst) > 0 {
            self.edit(|running| drop(running.remove(key)));
        }
    }

    pub fn detach_all(&self) {
        self.edit(HashMap::clear);
    }

    fn edit(&self, edit: impl FnOnce(&mut HashMap<Key, RunningLoad>)) {
        let mut running = self.running.lock();
        edit(&mut running);
        if running.is_empty() {
            running.shrink_to(256);
        }
        self.len.store(running.len(), Ordering::SeqCst);
    }
}

impl Loader<'_> {
    /// False once this client has written to the key.
    pub fn is_attached(&self) -> bool {
        self.is_in(&self.loads.running.lock())
    }

    fn is_in(&self, running: &HashMap<Key, RunningLoad>) -> bool {
        running
            .get(&self.key)
            .is_some_and(|load| load.arrival.same_channel(&self.sender.subscribe()))
    }

    pub fn finish(self, value: Option<Raw>) {
        self.sender.send_replace(value);
    }
}

impl Drop for Loader<'_> {
    fn drop(&mut self) {
        self.loads.edit(|running| {
            if self.is_in(running) {
                running.remove(&self.key);
            }
        });
    }
}
