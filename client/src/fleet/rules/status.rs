//! What the rules have come to, for the task that runs them.

use std::sync::Arc;

use tokio::time::Instant;

use super::Rules;
use crate::fleet::plan::wait_at_stage;
use crate::fleet::roster::{History, Roster};
use crate::fleet::server_list::{Id, ServerList};

/// How far this process's own list has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// No roster has been read or started yet.
    Starting,
    /// No server answers.
    Unreachable,
    /// Some calls must wait for the change, because they need a server that this process lacks.
    Blocked,
    UnderWay,
    /// It is in force, or only other processes can let it be.
    Done,
}

impl Rules {
    pub fn edition(&self) -> u64 {
        self.edition
    }

    pub fn roster(&self) -> Option<&Roster> {
        self.stored.as_ref().map(|stored| &stored.roster)
    }

    /// The fleet's, if this process goes by that.
    pub(super) fn history(&self) -> Option<&History> {
        let roster = self.roster().filter(|_| !self.role.is_stranger)?;
        Some(&roster.history)
    }

    pub fn is_passive(&self) -> bool {
        self.settings.is_passive
    }

    /// When the present round of polls began.
    pub fn round_at(&self) -> Option<Instant> {
        self.polls.round_at
    }

    /// When the latest poll began that confirms the roster.
    pub fn confirmed_at(&self) -> Option<Instant> {
        self.polls.confirmed_at
    }

    /// This process's list, if it goes by that and not by the roster.
    pub fn own_list(&self) -> Option<&Arc<ServerList>> {
        self.role.is_stranger.then_some(&self.config.list)
    }

    /// Whether calls that need a server which this process lacks would wait in vain.
    pub fn is_held_up(&self) -> bool {
        self.settings.is_passive
            || !self.config.outdated.is_empty()
            || (self.held_up_since.is_some() && !self.role.lacking.is_empty())
    }

    pub fn knows(&self, id: &Id) -> bool {
        self.config.known.contains(id)
    }

    #[cfg(test)]
    pub fn known(&self) -> impl Iterator<Item = &Id> {
        self.config.known.iter()
    }

    pub fn can_use(&self, id: &Id) -> bool {
        self.config.can_use(id) && !self.dead.contains(id)
    }

    /// Whether the roster may stay as it is for any length of time.
    pub fn is_at_rest(&self) -> bool {
        match &self.stored {
            Some(stored) => {
                wait_at_stage(&stored.roster.stage).is_none()
                    && self.down_since.is_empty()
                    && (self.role.dropped.is_empty() || self.role.is_stranger)
            }
            None => self.searching_since.is_none(),
        }
    }

    /// Whether the discovery source should be asked again. It says so once.
    pub fn take_doubts(&mut self) -> bool {
        std::mem::take(&mut self.has_doubts)
    }

    pub fn progress(&self) -> Progress {
        if self.polls.reaches_none() {
            return Progress::Unreachable;
        }
        let Some(roster) = self.roster().filter(|_| self.polls.confirmed_at.is_some()) else {
            return Progress::Starting;
        };
        if roster.step == 0 && self.polls.everywhere_since.is_none() {
            // A process that ends at once must still leave word of where its keys are.
            return Progress::Starting;
        }
        let is_in_force = self.config.accepts(roster.history.in_force().list.digest)
            && roster
                .next()
                .is_none_or(|next| self.config.accepts(next.in_force().list.digest))
            && self.config.replaced.is_empty()
            && self.polls.everywhere_since.is_some();
        let is_stuck =
            self.role.is_stranger || self.settings.is_passive || self.held_up_since.is_some();
        match is_in_force || is_stuck {
            true => Progress::Done,
            false if self.role.lacking.is_empty() => Progress::UnderWay,
            false => Progress::Blocked,
        }
    }
}
