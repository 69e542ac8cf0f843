//! Remembers what could have cost a key its value, so that no other loss is excused.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use memshard::ring::Placement;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::lists::List;

/// The roster remembers 32 layouts, and a change makes two if it first drops a dead server.
const REMEMBERED_CHANGES: usize = 16;

pub struct Risks {
    keeps_moved_keys: bool,
    state: Mutex<State>,
}

struct State {
    latest: Arc<Placement>,
    /// These never overlap, so they end in order. Each has the lists that may come into force.
    changes: VecDeque<(Vec<Arc<Placement>>, End)>,
    /// The last restart of each server.
    restarts: Vec<(String, End)>,
}

/// `None` while it lasts.
type End = Option<Instant>;

fn owner<'a>(placement: &'a Placement, name: &str) -> &'a str {
    placement.servers()[placement.owner(name.as_bytes()).unwrap()].id()
}

impl Risks {
    pub fn new(list: &List, keeps_moved_keys: bool) -> Risks {
        let state = State {
            latest: list.placement().into(),
            changes: VecDeque::new(),
            restarts: Vec::new(),
        };
        Risks {
            keeps_moved_keys,
            state: Mutex::new(state),
        }
    }

    /// Runs a change that leaves the last of `lists` in force.
    pub async fn change(&self, lists: &[&List], change: impl Future<Output = ()>) {
        let mut placements: Vec<_> = lists
            .iter()
            .map(|list| Arc::new(list.placement()))
            .collect();
        let last = placements.last().unwrap().clone();
        {
            let mut state = self.state.lock();
            placements.push(std::mem::replace(&mut state.latest, last));
            state.changes.push_back((placements, None));
            // Rings are large, and any item from before these counts as forgotten.
            if state.changes.len() > REMEMBERED_CHANGES + 1 {
                state.changes.pop_front();
            }
        }
        change.await;
        self.state.lock().changes.back_mut().unwrap().1 = Some(Instant::now());
    }

    pub async fn restart(&self, server: &str, restart: impl Future<Output = ()>) {
        let note = |end| {
            let restarts = &mut self.state.lock().restarts;
            restarts.retain(|(id, _)| id != server);
            restarts.push((server.to_owned(), end));
        };
        note(None);
        restart.await;
        note(Some(Instant::now()));
    }

    pub fn owner(&self, name: &str) -> String {
        owner(&self.state.lock().latest, name).to_owned()
    }

    pub fn may_have_endpoints(&self, name: &str, since: Instant) -> bool {
        let latest = self.state.lock().latest.clone();
        let owner = &latest.servers()[latest.owner(name.as_bytes()).unwrap()];
        owner.endpoints().len() > 1 || self.has_moved(name, since)
    }

    pub fn has_moved(&self, name: &str, since: Instant) -> bool {
        self.has_moved_within(name, since, Duration::ZERO)
    }

    /// Also counts the changes that ended up to `margin` before `since`.
    pub fn has_moved_within(&self, name: &str, since: Instant, margin: Duration) -> bool {
        let state = self.state.lock();
        let changes = state.changes.iter().rev();
        changes
            .take_while(|(_, end)| end.is_none_or(|end| end + margin >= since))
            .any(|(lists, _)| {
                lists
                    .iter()
                    .any(|it| owner(it, name) != owner(&lists[0], name))
            })
    }

    /// Whether an item that was first stored after `since` can be gone.
    pub fn may_be_lost(&self, name: &str, since: Instant) -> bool {
        // In a storm the old server may be dropped or left out, or the window may end unused.
        if !self.keeps_moved_keys && self.has_moved(name, since) {
            return true;
        }
        let state = self.state.lock();
        let is_recent = |end: &End| end.is_none_or(|end| end >= since);
        let mut changes = state.changes.iter().rev();
        let is_forgotten = changes
            .nth(REMEMBERED_CHANGES)
            .is_some_and(|(_, end)| is_recent(end));
        let owner = owner(&state.latest, name);
        is_forgotten || (state.restarts.iter()).any(|(id, end)| id == owner && is_recent(end))
    }
}
