//! What a process with a current roster does to it next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::polls::Polls;
use super::role::{Config, Role};
use super::roster::{History, NumberedLayout, Roster, Stage};
use super::server_list::{Id, ServerList, name_some};
use super::timing::{FREEZE, LONG_WAIT, WAIT};

/// How long a server may be down before it is given up, if this process no longer lists it.
const DROPPED_PATIENCE: Duration = Duration::from_millis(200);
/// The same for a server's part in a handover.
const SOURCE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a list that the fleet has left behind is held up before it removes servers anyway.
pub(super) const INSIST: Duration = Duration::from_secs(60);
/// How long a list can be held to under half of its servers.
const OVERRULE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub window: Duration,
    /// It follows the roster, and never starts or hinders a change.
    pub is_passive: bool,
    /// It takes the fleet for a shared one if a server cannot hold a roster, and none has one.
    pub may_be_shared: bool,
    /// Names the process in its objections.
    pub process: u32,
    pub seed: u64,
}

pub(super) enum Plan {
    Wait,
    /// Takes an announced change to its next stage.
    Advance,
    /// Proposes, or objects.
    Revise(Stage),
    Announce(History),
}

pub(super) struct Circumstances<'a> {
    pub settings: &'a Settings,
    pub config: &'a Config,
    pub role: &'a Role,
    /// For how long the roster has been on every witness, unchanged.
    pub seen_for: Option<Duration>,
    /// No other process is connected, and no call of this one is under an earlier stage.
    pub is_alone: bool,
    pub is_left_behind: bool,
    pub held_up_for: Option<Duration>,
    pub may_propose: bool,
    /// Of the servers that are dropped or in a handover.
    pub down_for: Vec<(&'a Id, Duration)>,
    /// Of the handover from the layout with a number.
    pub open_for: &'a dyn Fn(u64) -> Option<Duration>,
    pub is_down: &'a dyn Fn(&Id) -> bool,
}

/// How long a roster usually stays at `stage`, unless it can rest there.
pub(super) fn wait_at_stage(stage: &Stage) -> Option<Duration> {
    match stage {
        Stage::Steady | Stage::Objected(..) => None,
        Stage::Proposed(_) | Stage::Announced(_) => Some(WAIT),
        Stage::Frozen(_) => Some(FREEZE),
    }
}

pub(super) fn plan(roster: &Roster, at: &Circumstances<'_>) -> Plan {
    let (config, history) = (at.config, &roster.history);
    let is_own = |list: &ServerList| list.digest == config.list.digest;
    let has_stood = (at.is_alone && at.reaches_half()) || at.has_stood(&roster.stage);
    match &roster.stage {
        // Calls wait while it lasts, so any process ends it.
        Stage::Frozen(_) if has_stood => return Plan::Advance,
        _ if at.settings.is_passive => return Plan::Wait,
        Stage::Announced(next)
            if has_stood && (!at.role.is_stranger || is_own(&next.in_force().list)) =>
        {
            return Plan::Advance;
        }
        Stage::Announced(_) | Stage::Frozen(_) => return Plan::Wait,
        _ => {}
    }
    if !at.role.is_stranger
        && let Some(next) = at.without_consent(history)
    {
        return Plan::Announce(next);
    }
    let proposed = match roster.stage {
        Stage::Proposed(digest) => Some(digest),
        _ => None,
    };
    let wants_change = !config.accepts(history.in_force().list.digest);
    match proposed {
        Some(digest) if !config.accepts(digest) && !at.role.is_stranger => {
            Plan::Revise(Stage::Objected(digest, at.objection()))
        }
        None if !wants_change
            && !at.role.is_stranger
            && history.layouts.iter().any(|it| at.has_ended(it)) =>
        {
            Plan::Announce(at.tidied(history.clone()))
        }
        _ if !wants_change => Plan::Wait,
        Some(digest) if digest == config.list.digest => at.conclude_proposal(history, has_stood),
        // Nobody is left to announce it.
        Some(_) if at.seen_for < Some(LONG_WAIT + WAIT) => Plan::Wait,
        _ if at.may_propose => Plan::Revise(Stage::Proposed(config.list.digest)),
        _ => Plan::Wait,
    }
}

impl Circumstances<'_> {
    fn has_stood(&self, stage: &Stage) -> bool {
        let Some((seen_for, wait)) = self.seen_for.zip(wait_at_stage(stage)) else {
            return false;
        };
        // Processes that reach other servers than we do get time to hear through one in common.
        seen_for >= wait && (wait < WAIT || seen_for >= LONG_WAIT || self.reaches_half())
    }

    fn reaches_half(&self) -> bool {
        let list = &self.config.list;
        list.ids().filter(|id| (self.is_down)(id)).count() * 2 <= list.members.len()
    }

    fn conclude_proposal(&self, history: &History, has_stood: bool) -> Plan {
        let list = self.config.list.clone();
        let (is_due, window) = match self.role.is_stranger {
            false => (has_stood, self.settings.window),
            // The others may be cut off from its few servers for a while, or only ask them in turn.
            // Its writes have passed theirs by, so there is nothing to hand over.
            true => {
                let turn = Polls::full_turn(history.in_force().list.members.len());
                (self.seen_for >= Some(LONG_WAIT + turn), Duration::ZERO)
            }
        };
        match is_due {
            true => Plan::Announce(self.then(history, list, window)),
            false => Plan::Wait,
        }
    }

    /// The change that cannot wait for the others to agree, if there is one.
    fn without_consent(&self, history: &History) -> Option<History> {
        let (config, window) = (self.config, self.settings.window);
        let in_force = &history.in_force().list;
        let has_insisted = self.held_up_for >= Some(INSIST);
        let mut gone: BTreeSet<Id> = self
            .down_among(&self.role.dropped, DROPPED_PATIENCE)
            .collect();
        if !self.is_left_behind || has_insisted {
            gone.extend(self.role.lacking.iter().cloned());
        }
        if !gone.is_empty() {
            // Only a removal, since the others may lack the servers that this process adds.
            let list = in_force
                .without(&gone)
                .map_or(config.list.clone(), Arc::new);
            let mut next = self.then(history, list, window);
            next.close_servers(&gone);
            return Some(next);
        }
        if in_force.ids().any(|id| config.replaced.contains_key(id)) {
            return Some(self.then(history, in_force.clone(), window));
        }
        if self.held_up_for >= Some(OVERRULE)
            && in_force.members.len() * 2 < config.list.members.len()
        {
            return Some(self.then(history, config.list.clone(), window));
        }
        let is_unplaceable = |it: &NumberedLayout| it.handover.is_some() && !config.can_place(it);
        (self.unusable_sources().next().is_some() || history.layouts.iter().any(is_unplaceable))
            .then(|| self.tidied(history.clone()))
    }

    fn has_ended(&self, layout: &NumberedLayout) -> bool {
        let open_for = (self.open_for)(layout.number);
        (layout.handover.as_ref()).is_some_and(|handover| open_for >= Some(handover.window))
    }

    /// Writes wait for these to be taken out of their handovers.
    fn unusable_sources(&self) -> impl Iterator<Item = Id> {
        let down = self.down_among(&self.role.sources, SOURCE_PATIENCE);
        down.chain(self.role.lacking_sources.iter().cloned())
    }

    /// Ends what has to end of the handovers. Every change takes that along, to save one of its own.
    fn tidied(&self, mut history: History) -> History {
        history.close_servers(&self.unusable_sources().collect());
        for layout in &mut history.layouts {
            if self.has_ended(layout) || !self.config.can_place(layout) {
                layout.handover = None;
            }
        }
        history
    }

    fn then(&self, history: &History, list: Arc<ServerList>, window: Duration) -> History {
        let replaced = self.config.replaced.clone();
        let mut next = self.tidied(history.clone().then(list, window, replaced));
        next.close_servers(&self.role.lacking);
        next
    }

    fn down_among<'s>(
        &'s self,
        ids: &'s BTreeSet<Id>,
        patience: Duration,
    ) -> impl Iterator<Item = Id> {
        let down = self
            .down_for
            .iter()
            .filter(move |(id, time)| *time >= patience && ids.contains(*id));
        down.map(|(id, _)| (*id).clone())
    }

    fn objection(&self) -> String {
        let (process, list) = (self.settings.process, &self.config.list);
        let (count, servers) = (list.members.len(), name_some(list.ids()));
        let scheme = list.scheme.split(':').next().unwrap_or_default();
        format!("process {process} lists {count} on {scheme}: {servers}")
    }
}
