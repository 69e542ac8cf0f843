//! A history with its placements built: who owns a key, who did, and which of its items count.

use std::collections::HashMap;
use std::sync::Arc;

use memshard_ring::Placement;
use smallvec::SmallVec;

use super::roster::{History, NumberedLayout};
use super::server_list::Id;
use crate::error::{Error, ErrorKind, Result};
use crate::key::Key;

/// A server's position in the table of one view.
pub(crate) type Slot = usize;

/// The owner under a layout that this process cannot place. It never has a connection.
const UNKNOWN: Slot = 0;

/// Gives each id a slot.
pub(super) struct Slots {
    pub ids: Vec<Id>,
    by_id: HashMap<Id, Slot>,
}

impl Default for Slots {
    fn default() -> Slots {
        Slots {
            ids: vec!["a server of a scheme that this process lacks".into()],
            by_id: HashMap::new(),
        }
    }
}

impl Slots {
    fn of(&mut self, id: &str) -> Slot {
        if let Some(slot) = self.by_id.get(id) {
            return *slot;
        }
        self.ids.push(id.into());
        self.by_id.insert(id.into(), self.ids.len() - 1);
        self.ids.len() - 1
    }
}

pub(super) struct Owners {
    /// Oldest first.
    pub earlier: Vec<Placed>,
    pub in_force: Placed,
    oldest_known: u64,
    pub has_handover: bool,
}

pub(super) struct Placed {
    pub number: u64,
    pub placement: Option<Arc<Placement>>,
    /// For each server of the placement.
    pub slots: Vec<Slot>,
    replaced: Vec<Slot>,
    /// The servers that are out of its handover, sorted, if it has one.
    closed: Option<Vec<Slot>>,
}

/// An earlier owner of a key, where it is still looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Source {
    pub slot: Slot,
    /// The number of the last layout under which it had the key.
    pub until: u64,
}

#[inline]
pub(crate) fn owner_index(placement: &Placement, key: &Key) -> Result<usize> {
    let hashed = if placement.scheme().hashes_prefix() {
        key.bytes()
    } else {
        key.without_prefix()
    };
    placement
        .owner(hashed)
        .map_err(|why| Error::new(ErrorKind::InvalidKey, format!("the key \"{key}\": {why}")))
}

impl Placed {
    #[inline]
    pub fn owner(&self, key: &Key) -> Result<Slot> {
        match &self.placement {
            Some(placement) => Ok(self.slots[owner_index(placement, key)?]),
            None => Ok(UNKNOWN),
        }
    }
}

impl Owners {
    /// `placement` finds the placement of the list with a digest.
    pub fn new(
        history: &History,
        slots: &mut Slots,
        placement: impl Fn(u64) -> Option<Arc<Placement>>,
    ) -> Owners {
        let mut place = |layout: &NumberedLayout| {
            let placement = placement(layout.list.digest);
            let servers = placement.iter().flat_map(|it| it.servers());
            Placed {
                number: layout.number,
                slots: servers.map(|server| slots.of(server.id())).collect(),
                placement,
                replaced: layout.replaced.keys().map(|id| slots.of(id)).collect(),
                closed: layout.handover.as_ref().map(|handover| {
                    let mut closed: Vec<_> =
                        handover.closed.iter().map(|id| slots.of(id)).collect();
                    closed.sort_unstable();
                    closed
                }),
            }
        };
        let earlier = &history.layouts[..history.layouts.len() - 1];
        Owners {
            in_force: place(history.in_force()),
            earlier: earlier.iter().map(place).collect(),
            oldest_known: history.oldest_known,
            has_handover: earlier.iter().any(|layout| layout.handover.is_some()),
        }
    }

    /// Whether every key has always been where it is now.
    pub fn has_never_changed(&self) -> bool {
        self.earlier.is_empty() && self.oldest_known == 0
    }

    /// The latest first.
    pub fn layouts(&self) -> impl Iterator<Item = &Placed> {
        [&self.in_force]
            .into_iter()
            .chain(self.earlier.iter().rev())
    }

    /// Whether `slot` owned `key` under every layout from `from` to `until`. This is the whole
    /// rule of trust: an item written under `from` counts for just as long.
    #[inline]
    pub fn owned_throughout(&self, key: &Key, slot: Slot, from: u64, until: u64) -> bool {
        let kept = |layout: &Placed| {
            layout.owner(key).is_ok_and(|owner| owner == slot)
                && (layout.number == from || !layout.replaced.contains(&slot))
        };
        let layouts = self.layouts().skip_while(|layout| layout.number > until);
        (self.oldest_known..=until).contains(&from)
            && layouts.take_while(|layout| layout.number >= from).all(kept)
    }

    /// The earlier owners of `key` that are in a handover, the latest first. After A, B, A the
    /// present owner is among them.
    pub fn sources(&self, key: &Key, owner: Slot) -> SmallVec<[Source; 2]> {
        let mut sources = SmallVec::new();
        let oldest_open = self.earlier.iter().position(|it| it.closed.is_some());
        let mut later = Some(owner);
        for layout in self.earlier[oldest_open.unwrap_or(self.earlier.len())..]
            .iter()
            .rev()
        {
            let owner = layout.owner(key).ok();
            if let (Some(slot), Some(closed)) = (owner, &layout.closed)
                && owner != later
                && closed.binary_search(&slot).is_err()
            {
                let until = layout.number;
                sources.push(Source { slot, until });
            }
            later = owner;
        }
        sources
    }
}
