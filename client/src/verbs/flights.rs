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
pub(crate) struct Flights {
    running: Mutex<HashMap<Key, Flight>>,
    /// Lets writes skip the lock.
    len: AtomicUsize,
}

struct Flight {
    /// The lease that it will fill. A write by any process leads to another one.
    token: Option<Token>,
    arrival: Arrival,
}

/// Held by the caller that runs a load.
pub(super) struct Lead<'a> {
    flights: &'a Flights,
    key: Key,
    sender: watch::Sender<Option<Raw>>,
}

impl Flights {
    /// Starts a flight, in the place of any other for this key.
    pub(super) fn lead(&self, key: &Key, token: Option<Token>) -> Lead<'_> {
        self.start(&mut self.running.lock(), key, token)
    }

    pub(super) fn join(&self, key: &Key, token: Token) -> Option<Arrival> {
        let running = self.running.lock();
        running
            .get(key)
            .filter(|flight| flight.token == Some(token))
            .map(|flight| flight.arrival.clone())
    }

    /// For a caller that could get no lease.
    pub(super) fn lead_or_join(&self, key: &Key) -> Result<Lead<'_>, Arrival> {
        let mut running = self.running.lock();
        match running.get(key) {
            Some(flight) => Err(flight.arrival.clone()),
            None => Ok(self.start(&mut running, key, None)),
        }
    }

    fn start(
        &self,
        running: &mut HashMap<Key, Flight>,
        key: &Key,
        token: Option<Token>,
    ) -> Lead<'_> {
        let (sender, arrival) = watch::channel(None);
        running.insert(key.clone(), Flight { token, arrival });
        self.len.store(running.len(), Ordering::SeqCst);
        Lead {
            flights: self,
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

    fn edit(&self, edit: impl FnOnce(&mut HashMap<Key, Flight>)) {
        let mut running = self.running.lock();
        edit(&mut running);
        if running.is_empty() {
            running.shrink_to(256);
        }
        self.len.store(running.len(), Ordering::SeqCst);
    }
}

impl Lead<'_> {
    /// False once this client has written to the key.
    pub fn is_attached(&self) -> bool {
        self.is_in(&self.flights.running.lock())
    }

    fn is_in(&self, running: &HashMap<Key, Flight>) -> bool {
        running
            .get(&self.key)
            .is_some_and(|flight| flight.arrival.same_channel(&self.sender.subscribe()))
    }

    pub fn land(self, value: Option<Raw>) {
        self.sender.send_replace(value);
    }
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        self.flights.edit(|running| {
            if self.is_in(running) {
                running.remove(&self.key);
            }
        });
    }
}
