//! What the steps of every call share: finding a view that may be used, and making sure afterwards
//! that it still could be.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::environment::Environment;
use crate::connection::Deadline;
use crate::error::{Effect, Error, ErrorKind, Result};
use crate::fleet::timing::{LEASE, SHORT_LEASE, SHORT_LEASE_AT_START};
use crate::fleet::{LONGEST_CHANGE, Route, Slot, View};
use crate::key::Key;
use crate::server::Outcome;
use crate::wire::Command;

/// Tries for a step that loses only to a race.
pub(super) const ATTEMPTS: usize = 16;
/// What a poll may take beyond a call's own time: it waits for slow servers, and a first one for
/// a lost roster to be put back.
const POLL_ALLOWANCE: Duration = Duration::from_secs(3);

/// One command for one key, from its caller's point of view.
pub(crate) struct Call<'a, E: Environment> {
    pub(super) env: &'a E,
    pub(super) key: &'a Key,
    /// When it stops waiting for changes of the roster.
    patience: Instant,
    /// For a drain's report.
    pub has_copied: bool,
    pub has_deleted_leftover: bool,
}

/// A view, and the key's route in it.
pub(crate) struct Routed<S> {
    pub view: Arc<View<S>>,
    pub route: Route,
}

impl<S> Routed<S> {
    pub fn new(view: Arc<View<S>>, key: &Key) -> Result<Routed<S>> {
        let route = view.route(key, view.owner(key)?);
        Ok(Routed { view, route })
    }

    /// Whether it holds at `moment`. For a key that is about to move that takes a recent poll,
    /// and never happens once the key is frozen.
    fn covers(&self, moment: Instant, short_lease: Duration) -> bool {
        match self.route.moves_to {
            None => self.view.covers(moment, LEASE),
            Some(_) => !self.view.is_frozen && self.view.covers(moment, short_lease),
        }
    }

    fn is_frozen(&self) -> bool {
        self.route.moves_to.is_some() && self.view.is_frozen
    }
}

impl<'a, E: Environment> Call<'a, E> {
    pub fn new(env: &'a E, key: &'a Key) -> Call<'a, E> {
        Call {
            env,
            key,
            patience: env.now() + env.timeout() + LONGEST_CHANGE,
            has_copied: false,
            has_deleted_leftover: false,
        }
    }

    /// Each command has its own, so that a slow server can still answer them all.
    fn deadline(&self) -> Deadline {
        let started = self.env.now();
        let at = started + self.env.timeout();
        Deadline { started, at }
    }

    /// A route that holds now.
    pub(super) async fn enter(&mut self) -> Result<Routed<E::Server>> {
        loop {
            let routed = self.confirmed(self.env.now(), SHORT_LEASE_AT_START).await?;
            if routed.is_frozen() {
                self.await_change(routed, |_| false).await?;
                continue;
            }
            let owner = routed.route.owner;
            if let Some(cutoffs) = routed.view.cutoffs(owner).filter(|it| it.is_due()) {
                let server = self.server(&routed.view, owner)?;
                let counter = self.env.read_counter(server, self.deadline()).await;
                cutoffs.set(counter.map_err(|error| error.with_effect(Effect::NotSent))?);
            }
            return Ok(routed);
        }
    }

    /// The latest route, once it holds at `moment` or is frozen.
    async fn confirmed(
        &mut self,
        moment: Instant,
        short_lease: Duration,
    ) -> Result<Routed<E::Server>> {
        let (env, key) = (self.env, self.key);
        let check = |view: &Arc<View<E::Server>>| match Routed::new(view.clone(), key) {
            Ok(routed) if !routed.is_frozen() && !routed.covers(moment, short_lease) => {
                // No poll is needed to know that the call would fail.
                let owner = view.servers[routed.route.owner].as_ref();
                owner.and_then(|owner| env.refusal(owner)).map(Err)
            }
            routed => Some(routed),
        };
        if let Some(routed) = check(&env.view()) {
            return routed;
        }
        let limit = env.now() + env.timeout() + POLL_ALLOWANCE;
        let poll_from = moment
            .checked_sub(SHORT_LEASE_AT_START / 2)
            .unwrap_or(moment);
        let routed = env.watch(Some(poll_from), limit, check).await;
        routed.unwrap_or_else(|| Err(self.timed_out("the roster to be read")))
    }

    /// Whether the key had the same owner as in `routed` until `moment`, and if `copies`, the same
    /// earlier owners to copy from.
    pub(super) async fn held(
        &mut self,
        routed: &Routed<E::Server>,
        moment: Instant,
        copies: bool,
    ) -> Result<bool> {
        if routed.covers(moment, SHORT_LEASE) {
            return Ok(true);
        }
        let latest = self.confirmed(moment, SHORT_LEASE).await?;
        Ok(!latest.is_frozen()
            && latest.view.continues(&routed.view, self.key)
            && (!copies || latest.route.readable.len() == routed.route.readable.len()))
    }

    /// Waits until `routed` has been replaced, or `is_over` accepts its view.
    pub(super) async fn await_change(
        &mut self,
        routed: Routed<E::Server>,
        is_over: impl Fn(&View<E::Server>) -> bool,
    ) -> Result<()> {
        // A process that is alone changes the layout as soon as no call holds an old view.
        let old = Arc::downgrade(&routed.view);
        drop(routed);
        let check =
            |view: &Arc<_>| (old.as_ptr() != Arc::as_ptr(view) || is_over(view)).then_some(());
        let changed = self
            .env
            .watch(Some(self.env.now()), self.patience, check)
            .await;
        let in_time = changed.filter(|()| self.env.now() < self.patience);
        in_time.ok_or_else(|| self.timed_out("a change of servers"))
    }

    pub(super) fn server<'v>(
        &self,
        view: &'v View<E::Server>,
        slot: Slot,
    ) -> Result<&'v E::Server> {
        (view.servers[slot].as_ref()).ok_or_else(|| Error::unlisted(&view.ids[slot]))
    }

    /// Sends `command` to the key's owner.
    pub(super) async fn at_owner(
        &self,
        routed: &Routed<E::Server>,
        mut command: Command,
    ) -> Outcome {
        let server = self.server(&routed.view, routed.route.owner)?;
        routed.view.date(&mut command);
        self.env
            .call(server, self.key, command, self.deadline())
            .await
    }

    /// Sends `command` to an earlier owner. For a read it gets a part of the time, so that one that
    /// has just frozen costs a hit and not the call.
    pub(super) async fn at_source(
        &self,
        view: &View<E::Server>,
        slot: Slot,
        command: Command,
        for_read: bool,
    ) -> Outcome {
        let mut deadline = self.deadline();
        if for_read {
            deadline.at = deadline.started + self.env.timeout() / 4;
        }
        self.env
            .call(self.server(view, slot)?, self.key, command, deadline)
            .await
    }

    fn timed_out(&self, what: &str) -> Error {
        self.at_latest_owner(Error::new(
            ErrorKind::Timeout,
            format!("timed out waiting for {what}"),
        ))
    }

    pub(super) fn at_latest_owner(&self, error: Error) -> Error {
        let view = self.env.view();
        match view.owner(self.key) {
            Ok(owner) => error.on(&view.ids[owner]),
            Err(_) => error,
        }
    }
}
