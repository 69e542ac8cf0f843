//! Writes that could not reach their server. The process that made them leaves their keys on other
//! servers, and whichever process reaches that server deletes them.

mod holder;
mod notes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use tokio::time::{Instant, timeout};

pub(super) use self::notes::Names;

use self::holder::Holder;
use self::notes::{Line, server_hash};
use super::polls::WITNESSES;
use super::published::LiveView;
use super::roster::{Replacement, Roster};
use super::server_list::Id;
use super::timing::{PATIENCE, POLL};
use crate::error::Result;
use crate::server::Server;
use crate::wire::Token;

/// How many servers are given each batch. Every witness is looked at, for the sake of a writer
/// that cannot reach the first few either.
const COPIES: usize = 2;
const PASS_INTERVAL: Duration = Duration::from_millis(250);
/// How long calls wait for a look. The look goes on, since starting again would repeat its deletes.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);

/// Decides when to pass missed writes on, and when to look for those of other processes.
pub(super) struct MissedWrites {
    names: Arc<Names>,
    running: Option<BoxFuture<'static, Findings>>,
    /// Counts connections, and how many of them a finished look began after.
    connections: u64,
    covered: u64,
    awaited_since: Option<Instant>,
    look_at: Option<Instant>,
    pass_at: Instant,
    /// The roster's token on each server that has been polled.
    tokens: HashMap<Id, Option<Token>>,
    /// The servers that the last look went to.
    looked_at: Vec<Id>,
}

#[derive(Default)]
pub(super) struct Findings {
    /// The servers whose items the roster is to void.
    pub voids: Vec<(Id, Replacement)>,
    is_unfinished: bool,
    connections: u64,
}

impl MissedWrites {
    pub fn new(names: Arc<Names>) -> MissedWrites {
        MissedWrites {
            names,
            running: None,
            connections: 1,
            covered: 0,
            awaited_since: None,
            look_at: None,
            pass_at: Instant::now(),
            tokens: HashMap::new(),
            looked_at: Vec::new(),
        }
    }

    /// A server that has come back may have missed writes.
    pub fn handle_connection(&mut self) {
        self.connections += 1;
        self.awaited_since = None;
    }

    pub fn handle_token(&mut self, server: &Id, token: Option<Token>) {
        let before = self.tokens.insert(server.clone(), token);
        // A first token may be from after the last look.
        if before.map_or(self.looked_at.contains(server), |it| it != token) {
            self.look_at = Some(Instant::now());
        }
    }

    pub fn retain(&mut self, is_known: impl Fn(&Id) -> bool) {
        self.tokens.retain(|id, _| is_known(id));
    }

    /// Whether calls have to wait for a look.
    pub fn is_awaited(&self) -> bool {
        self.covered < self.connections
            && (self.awaited_since).is_none_or(|since| since.elapsed() < LONGEST_WAIT)
    }

    /// Starts what is due. A look needs a roster that `is_current`, to tell which servers are in use.
    pub fn advance(&mut self, view: &LiveView, roster: Option<&Roster>, is_current: bool) {
        let now = Instant::now();
        if is_current {
            self.awaited_since.get_or_insert(now);
        }
        if self.running.is_some() {
            return;
        }
        let looks = is_current
            && (self.look_at.take_if(|at| *at <= now).is_some() || self.covered < self.connections);
        let is_down = |server: &Server| server.refusal().is_some();
        let mut unpassed = Vec::new();
        if now >= self.pass_at {
            (unpassed, self.pass_at) = (with_unpassed(view, is_down), now + PASS_INTERVAL);
        }
        if !looks && unpassed.is_empty() {
            return;
        }
        // Not the view itself, which would count as a call that a change has to wait for.
        let round = Round::new(view, self.names.clone());
        if looks {
            self.looked_at = round.holders.iter().map(|(id, _)| id.clone()).collect();
        }
        let roster = roster.filter(|_| looks && !view.is_stranger).cloned();
        let connections = if looks { self.connections } else { 0 };
        self.running = Some(Box::pin(async move {
            round.pass_on(&unpassed).await;
            let looking = looks.then(|| round.look(roster.as_ref()));
            let findings = OptionFuture::from(looking).await.unwrap_or_default();
            Findings {
                connections,
                ..findings
            }
        }));
    }

    /// Completes when what [`advance`](Self::advance) started has. Safe to drop.
    pub async fn finished(&mut self) -> Option<Findings> {
        let findings = self.running.as_mut()?.await;
        self.running = None;
        self.covered = self.covered.max(findings.connections);
        if findings.is_unfinished {
            self.look_at.get_or_insert(Instant::now() + POLL / 2);
        }
        Some(findings)
    }

    /// For a process that is about to end: passes on whatever is left.
    pub async fn pass_on_all(&mut self, view: &LiveView) {
        self.running = None;
        let round = Round::new(view, self.names.clone());
        round.pass_on(&with_unpassed(view, |_| true)).await;
    }
}

fn known(view: &LiveView) -> impl Iterator<Item = (&Id, &Arc<Server>)> {
    let servers = view.ids.iter().zip(&view.known_servers);
    servers.filter_map(|(id, server)| Some((id, server.as_ref()?)))
}

fn with_unpassed(view: &LiveView, wanted: impl Fn(&Server) -> bool) -> Vec<(u64, Arc<Server>)> {
    let servers =
        known(view).filter(|(_, it)| it.state.pending_deletes.has_unpassed() && wanted(it));
    servers
        .map(|(id, it)| (server_hash(id), it.clone()))
        .collect()
}

/// The servers that are up while this process's journal for them has overflowed, each with the
/// void that makes up for that.
pub(super) fn overflows(view: &LiveView) -> impl Iterator<Item = (&Id, &Server, u32)> {
    known(view).filter_map(|(id, server)| {
        let number = server.state.pending_deletes.overflow()?;
        server
            .refusal()
            .is_none()
            .then_some((id, &**server, number))
    })
}

struct Round {
    names: Arc<Names>,
    /// The servers in force that are up, in an order that all processes share.
    holders: Vec<(Id, Arc<Server>)>,
    by_hash: HashMap<u64, (Id, Arc<Server>)>,
}

impl Round {
    fn new(view: &LiveView, names: Arc<Names>) -> Round {
        let in_force = view.slots_in_force().iter().filter_map(|slot| {
            let server = view.servers[*slot].as_ref()?;
            let can_hold = server.refusal().is_none() && !server.state.lacks_leases();
            let id = &view.ids[*slot];
            can_hold.then(|| (server_hash(id), id, server))
        });
        let mut ranked = Vec::from_iter(in_force);
        ranked.sort_unstable_by_key(|(hash, ..)| *hash);
        let holders = ranked.into_iter().take(WITNESSES);
        Round {
            names,
            holders: holders
                .map(|(_, id, server)| (id.clone(), server.clone()))
                .collect(),
            by_hash: known(view)
                .map(|(id, server)| (server_hash(id), (id.clone(), server.clone())))
                .collect(),
        }
    }

    fn holders(&self) -> impl Iterator<Item = Holder<'_>> {
        let names = &*self.names;
        self.holders
            .iter()
            .map(|(_, server)| Holder { server, names })
    }

    async fn pass_on(&self, servers: &[(u64, Arc<Server>)]) {
        let passing = servers.iter().map(async |(hash, server)| {
            let pending = &server.state.pending_deletes;
            let unpassed = pending.unpassed();
            if unpassed.batch.keys.is_empty() && unpassed.void.is_none() {
                return pending.passed(&unpassed);
            }
            let leaving = self.holders().take(COPIES).map(async |holder| {
                let leaving = holder.leave(*hash, &unpassed.batch, unpassed.void);
                matches!(timeout(PATIENCE * 2, leaving).await, Ok(Ok(())))
            });
            if join_all(leaving).await.contains(&true) {
                pending.passed(&unpassed);
            }
        });
        join_all(passing).await;
    }

    async fn look(&self, roster: Option<&Roster>) -> Findings {
        let indexes = self.holders().map(|holder| async move {
            let index = timeout(PATIENCE, holder.index()).await;
            (holder, index)
        });
        let mut findings = Findings::default();
        // One after another, so that the second copy of a batch finds its receipt.
        for (holder, index) in join_all(indexes).await {
            let is_finished = match index {
                Ok(Ok(None)) => true,
                Ok(Ok(Some((lines, token)))) => {
                    let lines = lines.into_iter().collect();
                    let working = self.work_off(&holder, lines, token, roster, &mut findings);
                    working.await.unwrap_or(false)
                }
                _ => false,
            };
            findings.is_unfinished |= !is_finished;
        }
        findings
    }

    /// Says whether nothing is left.
    async fn work_off(
        &self,
        holder: &Holder<'_>,
        lines: Vec<Line>,
        token: Token,
        roster: Option<&Roster>,
        findings: &mut Findings,
    ) -> Result<bool> {
        let mut left = Vec::new();
        let in_use: Option<HashSet<u64>> =
            roster.map(|it| it.servers_in_use().map(server_hash).collect());
        for line in &lines {
            let known = self.by_hash.get(&line.server);
            // What a server holds when it goes out of use never counts again.
            let is_out_of_use = in_use.as_ref().is_some_and(|it| !it.contains(&line.server));
            let up = known.filter(|(_, server)| server.refusal().is_none());
            let is_done = match (up, line.void.map(Replacement::void)) {
                _ if is_out_of_use => holder.carry_out(line.server, None).await?,
                (None, _) => false,
                (Some((_, owner)), None) => {
                    let carried_out = holder.carry_out(line.server, Some(owner)).await;
                    carried_out.unwrap_or(false)
                }
                (Some((id, _)), Some(void)) => {
                    findings.voids.push((id.clone(), void));
                    roster.is_some_and(|it| it.history.records(id, void))
                }
            };
            left.extend((!is_done).then_some(*line));
        }
        if left.len() == lines.len() && !lines.is_empty() {
            return Ok(false);
        }
        Ok(holder.set_index(&left, token).await? && left.is_empty())
    }
}
