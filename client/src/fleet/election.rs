//! Choosing among unrelated rosters, as when a server arrives from another fleet.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::Stored;
use super::role::Config;

pub(super) struct Winner<'a> {
    pub roster: &'a Arc<Stored>,
    /// How many servers hold it, or an older version of it.
    pub votes: usize,
}

/// The latest version of the roster that most of the servers hold. `ours` has no vote, but stands
/// if no server has any. `previous` is the digest of the list that this process says it comes from.
pub(super) fn elect<'a>(
    held: impl Iterator<Item = &'a Arc<Stored>>,
    ours: Option<&'a Arc<Stored>>,
    config: &Config,
    previous: Option<u64>,
) -> Option<Winner<'a>> {
    let mut by_origin: BTreeMap<u64, Winner<'a>> = BTreeMap::new();
    for (roster, votes) in held.map(|it| (it, 1)).chain(ours.map(|it| (it, 0))) {
        let candidate = by_origin
            .entry(roster.roster.origin)
            .or_insert(Winner { roster, votes: 0 });
        candidate.votes += votes;
        if roster.version() > candidate.roster.version() {
            candidate.roster = roster;
        }
    }
    if by_origin.len() < 2 {
        return by_origin.into_values().next();
    }
    by_origin.into_values().max_by_key(|candidate| {
        let roster = &candidate.roster.roster;
        let list = &roster.history.in_force().list;
        let is_of_our_servers =
            config.knows_half(list) && list.members.len() * 2 >= config.list.members.len();
        (
            config.knows_any(&roster.coming().list),
            // A process that found no roster has started a new one, which must not erase a history.
            roster.step > 0 && is_of_our_servers && previous.is_none(),
            candidate.votes,
            previous == Some(list.digest),
            list.members.len(),
            candidate.roster.version(),
        )
    })
}
