//! A process's configuration, and where that leaves it under a roster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::roster::{NumberedLayout, Replacement, Roster};
use super::server_list::{Id, ServerList};

pub(super) struct Config {
    /// The list that this process wants in force.
    pub list: Arc<ServerList>,
    /// Another that it is content with.
    pub next: Option<Arc<ServerList>>,
    /// The servers that it has an address for: those of both lists, and those of its earlier ones
    /// while the fleet uses them.
    pub known: BTreeSet<Id>,
    /// The hash of its address for each name.
    pub addresses: BTreeMap<Id, u32>,
    /// Servers whose items it knows to be void, until the roster says so.
    pub replaced: BTreeMap<Id, Replacement>,
    /// Names that the fleet has given another machine, while it still has the old one.
    pub outdated: BTreeMap<Id, Replacement>,
    /// The digests of the roster's lists that it cannot place.
    pub unplaceable: BTreeSet<u64>,
}

#[derive(Default)]
pub(super) struct Role {
    /// It goes by its own list, and the fleet takes no notice.
    pub is_stranger: bool,
    /// Its list was in force once, so it may simply not have been redeployed.
    pub has_old_list: bool,
    /// Servers in force that it has no address for.
    pub lacking: BTreeSet<Id>,
    /// Servers in force that it no longer lists, but can still use.
    pub dropped: BTreeSet<Id>,
    /// The servers of every open handover.
    pub sources: BTreeSet<Id>,
    /// Those of them that it cannot use, but for the ones that are still in force: what becomes of
    /// those is settled with the layout.
    pub lacking_sources: Vec<Id>,
    /// Servers that it need not keep an address for.
    pub unused: Vec<Id>,
}

impl Config {
    pub fn accepts(&self, digest: u64) -> bool {
        digest == self.list.digest || self.next.as_ref().is_some_and(|it| it.digest == digest)
    }

    pub fn listed(&self) -> BTreeSet<&Id> {
        let next = self.next.iter().flat_map(|next| next.ids());
        self.list.ids().chain(next).collect()
    }

    /// Whether it knows at least half of the servers of `list`.
    pub fn knows_half(&self, list: &ServerList) -> bool {
        list.ids().filter(|id| self.known.contains(*id)).count() * 2 >= list.members.len()
    }

    pub fn knows_any(&self, list: &ServerList) -> bool {
        list.ids().any(|id| self.known.contains(id))
    }

    pub fn can_use(&self, id: &Id) -> bool {
        self.known.contains(id)
            && !self.replaced.contains_key(id)
            && !self.outdated.contains_key(id)
    }

    pub fn can_place(&self, layout: &NumberedLayout) -> bool {
        !self.unplaceable.contains(&layout.list.digest)
    }

    /// Forgets the replacements that `roster` has recorded or has no need of, and finds those that
    /// this process has yet to make.
    pub fn settle_replacements(&mut self, roster: &Roster) {
        let (history, in_use) = (
            &roster.history,
            BTreeSet::from_iter(roster.servers_in_use()),
        );
        self.replaced
            .retain(|id, ours| in_use.contains(id) && !history.records(id, *ours));
        let outdated = |(id, address): (&Id, &u32)| {
            let latest = history.replacement(id).filter(|it| it.from == *address)?;
            (in_use.contains(id) && !self.replaced.contains_key(id)).then(|| (id.clone(), latest))
        };
        self.outdated = self.addresses.iter().filter_map(outdated).collect();
    }

    /// A passive process follows the roster however few of the servers it lists.
    pub fn role(&self, roster: &Roster, is_passive: bool) -> Role {
        let (history, listed) = (&roster.history, self.listed());
        let in_force = history.in_force();
        let is_longer = self.list.members.len() > in_force.list.members.len();
        let (known, lacking): (BTreeSet<Id>, BTreeSet<Id>) =
            (in_force.list.ids().cloned()).partition(|id| self.known.contains(id));
        let in_use = BTreeSet::from_iter(roster.servers_in_use());
        let is_unused = |id: &&Id| !listed.contains(id) && !in_use.contains(id);
        let layouts = history.layouts.iter();
        let sources: BTreeSet<Id> = layouts.flat_map(NumberedLayout::sources).cloned().collect();
        let is_lacking = |id: &&Id| !self.can_use(id) && !lacking.contains(*id);
        Role {
            lacking_sources: sources.iter().filter(is_lacking).cloned().collect(),
            is_stranger: !self.can_place(in_force)
                || !(is_passive || is_longer || self.knows_half(&in_force.list)),
            has_old_list: (history.layouts.iter()).any(|it| it.list.digest == self.list.digest),
            lacking,
            dropped: known
                .into_iter()
                .filter(|id| !listed.contains(id))
                .collect(),
            sources,
            unused: self.known.iter().filter(is_unused).cloned().collect(),
        }
    }
}
