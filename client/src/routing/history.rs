//! Earlier placements: they say which items are leftovers, and where a moving key may still be.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use memshard_ring::Placement;
use tokio::time::Instant;

use super::topology::{Shards, owner_index};
use crate::floor::{Floor, Mark};
use crate::key::Key;
use crate::server::Server;
use crate::wire::Level;

/// Placements remembered. Items from before the oldest count as leftovers, moved or not.
const DEPTH: usize = 32;

/// By server id.
pub(super) type Floors = BTreeMap<u64, Arc<Floor>>;

#[derive(Clone, Default)]
pub(crate) struct History {
    /// The latest first.
    past: Vec<Past>,
    /// The floors of forgotten placements, which now hold for every key.
    bedrock: Floors,
    /// For each present server, its highest floor, once all of them are known.
    highest: Vec<OnceLock<Option<Level>>>,
}

#[derive(Clone)]
struct Past {
    placement: Arc<Placement>,
    owners: Vec<u64>,
    ending: Ending,
    /// How many placements before this one had their owners deleted at for as long as it
    /// lasted. A key that returns to one of those finds nothing stale there.
    covers: usize,
    #[cfg(feature = "drain")]
    had_window: bool,
}

/// How a placement gave way to the next.
#[derive(Clone)]
pub(super) struct Ending {
    /// One for each server of the next placement.
    pub floors: Floors,
    pub aliases: Aliases,
    pub window: Option<Window>,
}

#[derive(Clone)]
pub(super) struct Window {
    pub servers: Vec<Arc<Server>>,
    pub read_until: Instant,
    /// Later than `read_until`, because other clients' windows end after ours.
    pub write_until: Instant,
    /// While the placement lasted, some client may have failed to delete at an earlier owner.
    pub deletes_were_missed: bool,
}

/// Maps the ids of servers to one id per process, where a server is spelt in two ways.
#[derive(Clone, Default)]
pub(crate) struct Aliases(pub BTreeMap<u64, u64>);

impl Aliases {
    #[inline]
    pub fn same(&self, a: u64, b: u64) -> bool {
        a == b || self.0.get(&a).unwrap_or(&a) == self.0.get(&b).unwrap_or(&b)
    }
}

/// An earlier owner of a key.
pub(crate) struct Source<'t> {
    pub server: &'t Server,
    pub floor: Option<Arc<Floor>>,
    pub readable: bool,
}

impl Past {
    /// While this holds, every client of the handover still deletes at its owners.
    fn is_readable(&self) -> bool {
        self.ending
            .window
            .as_ref()
            .is_some_and(|window| Instant::now() < window.read_until)
    }

    #[inline]
    fn owner(&self, key: &Key) -> Option<u64> {
        owner_index(&self.placement, key)
            .ok()
            .map(|index| self.owners[index])
    }
}

impl History {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.past.is_empty()
    }

    /// A level that no floor on the present server number `index` exceeds. There is none while
    /// some key needs more than a comparison with it.
    #[inline]
    pub fn highest_level(&self, index: usize, server: &Server) -> Option<Level> {
        let known = self
            .highest
            .get(index)
            .filter(|_| !server.ledger.journal.has_overflowed())?;
        if let Some(level) = known.get() {
            return *level;
        }
        let is_special =
            |past: &Past| past.ending.window.is_some() || !past.ending.aliases.0.is_empty();
        if self.past.iter().any(is_special) {
            return *known.get_or_init(|| None);
        }
        let mut highest = Level::default();
        let all_floors = self
            .past
            .iter()
            .map(|past| &past.ending.floors)
            .chain([&self.bedrock]);
        for floor in all_floors.filter_map(|floors| floors.get(&server.id())) {
            let Mark::Counter { cas, boot } = floor.mark()? else {
                return *known.get_or_init(|| None);
            };
            highest = std::cmp::max_by_key(highest, server.level_of(cas, boot), |level| level.cas);
        }
        *known.get_or_init(|| Some(highest))
    }

    /// The floor from when `key` last moved to `server`, leaving out the latest `skip` placements,
    /// or from the server's overflowed journal if that is later.
    pub fn floor(&self, key: &Key, server: &Server, skip: usize) -> Option<Arc<Floor>> {
        let journal = &server.ledger.journal;
        let overflow = journal
            .has_overflowed()
            .then(|| journal.overflow_floor(key))
            .flatten();
        let moved = self.floor_of_move(key, server.id(), skip).cloned();
        overflow
            .into_iter()
            .chain(moved)
            .max_by_key(|floor| floor.sequence)
    }

    fn floor_of_move(&self, key: &Key, mut id: u64, skip: usize) -> Option<&Arc<Floor>> {
        for (age, past) in self.past.iter().enumerate().skip(skip) {
            let is_us = |owner: &u64| past.ending.aliases.same(*owner, id);
            let mut owners = self.past[age..]
                .iter()
                .take(1 + past.covers)
                .filter_map(|past| past.owner(key));
            match owners.find(is_us) {
                Some(owner) => id = owner,
                None => return past.ending.floors.get(&id),
            }
        }
        self.bedrock.get(&id)
    }

    pub fn sources(&self, key: &Key, owner: &Server) -> Vec<Source<'_>> {
        let mut sources: Vec<Source<'_>> = Vec::new();
        // Once one placement cannot be read, the ones before it may be out of date.
        let mut readable = true;
        for (age, past) in self.past.iter().enumerate() {
            let Some(window) = &past.ending.window else {
                readable = false;
                continue;
            };
            let Ok(index) = owner_index(&past.placement, key) else {
                continue;
            };
            let server = &*window.servers[index];
            let mut known = sources
                .iter()
                .map(|source| source.server.id())
                .chain([owner.id()]);
            if known.any(|id| {
                self.past[..=age]
                    .iter()
                    .any(|past| past.ending.aliases.same(id, server.id()))
            }) {
                continue;
            }
            readable &= past.is_readable();
            sources.push(Source {
                server,
                floor: self.floor(key, server, age + 1),
                readable,
            });
        }
        sources
    }

    /// The oldest first.
    pub fn window_servers(&self) -> impl Iterator<Item = &Arc<Server>> {
        let windows = self
            .past
            .iter()
            .rev()
            .filter_map(|past| past.ending.window.as_ref());
        windows.flat_map(|window| &window.servers)
    }

    /// How long it is until the last window closes.
    pub fn time_left(&self) -> std::time::Duration {
        let ends = self
            .past
            .iter()
            .filter_map(|past| Some(past.ending.window.as_ref()?.write_until));
        ends.max()
            .map(|end| end.saturating_duration_since(Instant::now()))
            .unwrap_or_default()
    }

    #[cfg(feature = "drain")]
    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.past.iter().map(|past| &*past.placement)
    }

    /// Whether the latest change was a handover whose time for reading has passed.
    #[cfg(feature = "drain")]
    pub fn window_has_passed(&self) -> bool {
        self.past
            .first()
            .is_some_and(|past| past.had_window && !past.is_readable())
    }

    /// Adds the placement that has just ended.
    pub(super) fn push(&mut self, ended: &Shards, ending: Ending, servers_now: usize) {
        self.highest = vec![OnceLock::new(); servers_now];
        let owners: Vec<u64> = ended.servers.iter().map(|server| server.id()).collect();
        let covers = match ending.window {
            Some(Window {
                deletes_were_missed: false,
                ..
            }) => self
                .past
                .iter()
                .take_while(|past| past.is_readable())
                .count(),
            _ => 0,
        };
        // A later spell of the same placement tells all that an earlier one does, so a list
        // that flaps does not fill the history.
        if ending.window.is_none() && self.past.iter().all(|past| past.covers == 0) {
            let fingerprint = ended.placement.fingerprint();
            self.past.retain(|past| {
                past.ending.window.is_some()
                    || !past.ending.aliases.0.is_empty()
                    || past.placement.fingerprint() != fingerprint
            });
        }
        self.past.insert(
            0,
            Past {
                placement: ended.placement.clone(),
                owners,
                #[cfg(feature = "drain")]
                had_window: ending.window.is_some(),
                ending,
                covers,
            },
        );
        if self.past.len() > DEPTH
            && let Some(oldest) = self.past.pop()
        {
            // A server that is not among these came later, and has a later floor for every key.
            self.bedrock = oldest.ending.floors;
        }
    }

    pub(super) fn close_windows(&mut self, now: Instant) {
        self.highest.fill(OnceLock::new());
        for past in &mut self.past {
            past.ending
                .window
                .take_if(|window| window.write_until <= now);
        }
    }
}
