//! The item through which processes agree on a layout, and the edits that can be made to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::server_list::{Id, ServerList};

/// Layouts remembered. Items from before the oldest count as absent, moved or not.
pub(super) const MAX_LAYOUTS: usize = 33;
/// Each open handover can cost a call one more read.
const MAX_HANDOVERS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Roster {
    /// At first the digest of the first layout. Rosters that differ in it are unrelated.
    pub origin: u64,
    /// Added to a layout's number to give its stamp. It is drawn at the first change, so that the
    /// stamps of a roster that was lost are unlikely to mean anything to the next.
    pub stamp_offset: u16,
    /// Counts the stages of changes.
    pub step: u64,
    /// Counts the proposals and objections within a step. None of them can undo a step.
    pub revision: u64,
    pub history: History,
    pub stage: Stage,
}

/// A change goes through these in order, unless it is objected to or needs no proposal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Steady,
    /// Some process wants the list with this digest.
    Proposed(u64),
    /// Another does not, and says why. Nothing is under way.
    Objected(u64, String),
    /// Calls on the keys that will move need a poll from the last moment.
    Announced(History),
    /// Calls on those keys wait.
    Frozen(History),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct History {
    /// Oldest first, and never empty. The last is in force.
    pub layouts: Vec<NumberedLayout>,
    /// Nothing is known of the layouts with lower numbers.
    pub oldest_known: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NumberedLayout {
    pub number: u64,
    pub list: Arc<ServerList>,
    /// Ids that stand for another machine from this layout on, so their earlier items are void.
    pub replaced: BTreeMap<Id, Replacement>,
    /// While there is one, keys that left their owner under this layout are looked for there.
    pub handover: Option<Handover>,
}

/// The hashes of a name's addresses before and after it was given another machine. Two equal
/// numbers say that a server has missed too many writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Replacement {
    pub from: u32,
    pub to: u32,
}

impl Replacement {
    pub fn void(number: u32) -> Replacement {
        Replacement {
            from: number,
            to: number,
        }
    }

    fn is_void(self) -> bool {
        self.from == self.to
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Handover {
    pub window: Duration,
    /// Servers that are out of it, because some process cannot use them.
    pub closed: BTreeSet<Id>,
}

impl Roster {
    /// Processes that start together with one list make the same roster.
    pub fn new(list: Arc<ServerList>) -> Roster {
        Roster {
            origin: list.digest,
            stamp_offset: 0,
            step: 0,
            revision: 0,
            history: History {
                layouts: vec![NumberedLayout::new(0, list)],
                oldest_known: 0,
            },
            stage: Stage::Steady,
        }
    }

    /// The history that an announced change will put in force.
    pub fn next(&self) -> Option<&History> {
        match &self.stage {
            Stage::Announced(next) | Stage::Frozen(next) => Some(next),
            _ => None,
        }
    }

    /// With a proposal or an objection.
    pub fn revised(&self, stage: Stage) -> Roster {
        Roster {
            revision: self.revision + 1,
            stage,
            ..self.clone()
        }
    }

    pub fn announcing(&self, next: History, random: u16) -> Roster {
        Roster {
            stamp_offset: if self.step == 0 {
                random
            } else {
                self.stamp_offset
            },
            ..self.stepped(self.history.clone(), Stage::Announced(next))
        }
    }

    /// For a change that no server in force hears of. The fleet may go on without it, so its steps
    /// must not be compared with the fleet's.
    pub fn branched(self) -> Roster {
        Roster {
            origin: xxh3_64_with_seed(&self.step.to_le_bytes(), self.origin),
            ..self
        }
    }

    /// The servers that calls may need, now or after an announced change.
    pub fn servers_in_use(&self) -> impl Iterator<Item = &Id> {
        let histories = [&self.history].into_iter().chain(self.next());
        histories.flat_map(History::servers_in_use)
    }

    /// The layout that is in force, or that an announced change will put there.
    pub fn coming(&self) -> &NumberedLayout {
        self.next().unwrap_or(&self.history).in_force()
    }

    /// At the next stage of an announced change. Every process makes the same one.
    pub fn advanced(&self) -> Option<Roster> {
        match self.stage.clone() {
            // The end of a handover moves no key, so there is nothing to freeze.
            Stage::Announced(next) if next.in_force().number == self.history.in_force().number => {
                Some(self.stepped(next, Stage::Steady))
            }
            Stage::Announced(next) => Some(self.stepped(self.history.clone(), Stage::Frozen(next))),
            Stage::Frozen(next) => Some(self.stepped(next, Stage::Steady)),
            _ => None,
        }
    }

    fn stepped(&self, history: History, stage: Stage) -> Roster {
        Roster {
            origin: self.origin,
            stamp_offset: self.stamp_offset,
            step: self.step + 1,
            revision: 0,
            history,
            stage,
        }
    }
}

impl NumberedLayout {
    pub fn new(number: u64, list: Arc<ServerList>) -> NumberedLayout {
        NumberedLayout {
            number,
            list,
            replaced: BTreeMap::new(),
            handover: None,
        }
    }

    /// The servers that keys may still be taken from.
    pub fn sources(&self) -> impl Iterator<Item = &Id> {
        let open = self.handover.iter();
        open.flat_map(|handover| self.list.ids().filter(|id| !handover.closed.contains(*id)))
    }
}

impl History {
    pub fn in_force(&self) -> &NumberedLayout {
        &self.layouts[self.layouts.len() - 1]
    }

    /// The latest time that `id` was given another machine.
    pub fn replacement(&self, id: &Id) -> Option<Replacement> {
        self.replacements(id).find(|it| !it.is_void())
    }

    pub fn records(&self, id: &Id, replacement: Replacement) -> bool {
        match replacement.is_void() {
            true => self.replacements(id).any(|it| it == replacement),
            false => self.replacement(id) == Some(replacement),
        }
    }

    /// The latest first.
    fn replacements(&self, id: &Id) -> impl Iterator<Item = Replacement> {
        let layouts = self.layouts.iter().rev();
        layouts.filter_map(|layout| layout.replaced.get(id).copied())
    }

    /// The servers that calls may need.
    pub fn servers_in_use(&self) -> impl Iterator<Item = &Id> {
        let sources = self.layouts.iter().flat_map(NumberedLayout::sources);
        sources.chain(self.in_force().list.ids())
    }

    /// With `list` in force. A `window` of zero ends every handover.
    pub fn then(
        mut self,
        list: Arc<ServerList>,
        window: Duration,
        replaced: BTreeMap<Id, Replacement>,
    ) -> History {
        let (last, number) = (self.layouts.len() - 1, self.in_force().number + 1);
        self.layouts[last].handover = Some(Handover {
            window,
            closed: BTreeSet::new(),
        });
        let open = if window.is_zero() { 0 } else { MAX_HANDOVERS };
        self.layouts[..(last + 1).saturating_sub(open)]
            .iter_mut()
            .for_each(|layout| layout.handover = None);
        self.close_servers(&replaced.keys().cloned().collect());
        self.layouts.push(NumberedLayout {
            replaced,
            ..NumberedLayout::new(number, list)
        });
        self.trim();
        self
    }

    /// Takes `servers` out of every handover.
    pub fn close_servers(&mut self, servers: &BTreeSet<Id>) {
        for layout in &mut self.layouts {
            let Some(handover) = &mut layout.handover else {
                continue;
            };
            let closing = layout.list.ids().filter(|id| servers.contains(*id));
            handover.closed.extend(closing.cloned());
            if handover.closed.len() == layout.list.members.len() {
                layout.handover = None;
            }
        }
    }

    /// In A, B, A, B the second A says all that the first does: which keys were elsewhere, and
    /// until later. So a list that flaps does not fill the history.
    fn trim(&mut self) {
        if self.layouts.len() <= MAX_LAYOUTS {
            return;
        }
        let open = self.layouts.iter().position(|it| it.handover.is_some());
        let settled = &self.layouts[..=open.unwrap_or(self.layouts.len() - 1)];
        let is_repeated = |index: &usize| {
            let (layout, later) = (&settled[*index], &settled[index + 1..]);
            layout.replaced.is_empty()
                && later.iter().any(|it| it.list.digest == layout.list.digest)
        };
        match (0..settled.len()).find(is_repeated) {
            Some(index) => drop(self.layouts.remove(index)),
            None => self.oldest_known = self.layouts.remove(0).number + 1,
        }
    }
}
