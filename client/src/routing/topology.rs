//! An immutable view of the servers: who owns a key now, who did, and who is about to.

use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use memshard_ring::Placement;

use super::handover::Handover;
use super::history::{Aliases, History, Source};
use crate::connection::Pass;
use crate::error::{Error, ErrorKind, Result};
use crate::floor::{Floor, Mark};
use crate::key::Key;
use crate::server::Server;
use crate::wire::{Command, Op, Token};

#[derive(Clone)]
pub(crate) struct Topology {
    pub epoch: u64,
    pub current: Shards,
    pub history: History,
    /// The layout that this client has prepared for.
    pub next: Option<(Shards, Aliases)>,
}

/// A placement, with a running server for each entry of its list.
#[derive(Clone)]
pub(crate) struct Shards {
    pub placement: Arc<Placement>,
    pub servers: Vec<Arc<Server>>,
}

/// Everything that concerns one key besides its owner.
pub(crate) struct Route<'t> {
    pub floor: Option<Arc<Floor>>,
    /// Earlier owners that may still hold it, the latest first.
    pub sources: Vec<Source<'t>>,
    pub next: Option<&'t Server>,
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

impl Shards {
    pub fn owner(&self, key: &Key) -> Result<&Server> {
        Ok(&self.servers[owner_index(&self.placement, key)?])
    }
}

impl Topology {
    pub fn route<'t>(&'t self, key: &Key, owner: &Server) -> Route<'t> {
        let next = self.next.as_ref().and_then(|(next, aliases)| {
            next.owner(key)
                .ok()
                .filter(|next| !aliases.same(owner.id(), next.id()))
        });
        Route {
            floor: self.history.floor(key, owner, 0),
            sources: self.history.sources(key, owner),
            next,
        }
    }

    /// Finds `op`'s owner, and returns it if one command to it is all that `op` needs. If the
    /// key has no owner, `op` gets an outcome.
    #[inline]
    pub(super) fn direct_server(&self, op: &mut Op) -> Option<&Server> {
        let index = match owner_index(&self.current.placement, &op.key) {
            Ok(index) => index,
            Err(error) => {
                (op.owner, op.outcome) = (u32::MAX, Some(Err(error)));
                return None;
            }
        };
        op.owner = index as u32;
        let owner = &*self.current.servers[index];
        let is_plain = self.history.is_empty()
            && self.next.is_none()
            && !owner.ledger.journal.has_overflowed();
        let is_direct = is_plain || self.passes_unaided(op, owner);
        op.tentative &= is_direct;
        is_direct.then_some(owner)
    }

    fn passes_unaided(&self, op: &mut Op, owner: &Server) -> bool {
        if let Command::DeleteIf(_) = op.command {
            return true;
        }
        let is_read = op.command.is_read();
        // Most items are newer than every floor, and need no walk through the history.
        if (is_read || op.command.is_blind())
            && !op.needs_aid
            && self.next.is_none()
            && let Some(level) = self.history.highest_level(op.owner as usize, owner)
        {
            op.floor = level;
            return true;
        }
        let route = self.route(&op.key, owner);
        // Once a moving key has arrived, a plain get finds it.
        op.tentative =
            !route.sources.is_empty() && matches!(op.command, Command::Get) && !op.needs_aid;
        if (!route.sources.is_empty() && !op.tentative) || (route.next.is_some() && !is_read) {
            return false;
        }
        let Some(floor) = route.floor else {
            return true;
        };
        let level = match floor.mark() {
            Some(Mark::Counter { cas, boot }) => owner.level_of(cas, boot),
            Some(Mark::NoCounter) => return floor.has_swept(&op.key),
            None => return false,
        };
        op.floor = level;
        // A read is checked afterwards. Other commands must not build on a leftover.
        !level.is_set()
            || op.command.is_blind()
            || (is_read && !op.needs_aid)
            || op.command.token().is_some_and(|token| !level.hides(token))
    }

    /// Whether the item `token` is a leftover. `op.floor` may only be an upper bound.
    #[inline]
    pub(super) fn is_leftover(&self, op: &Op, token: Token) -> bool {
        op.floor.hides(token) && {
            let owner = &self.current.servers[op.owner as usize];
            self.history
                .floor(&op.key, owner, 0)
                .is_some_and(|floor| match floor.mark() {
                    Some(Mark::Counter { cas, boot }) => owner.level_of(cas, boot).hides(token),
                    _ => true,
                })
        }
    }

    /// Runs `ops` on all their servers at once, and gives `finish` each server's as they return.
    pub(super) async fn fan_out(
        &self,
        mut ops: Vec<Op>,
        pass: Pass,
        mut finish: impl FnMut(Vec<Op>),
    ) {
        // A server's direct ops, then its others; last, the ops that have no owner.
        let servers = &self.current.servers;
        let mut sizes = vec![0; servers.len() * 2 + 1];
        // In a pass of their own the lookups overlap their cache misses.
        let choose = |op: &mut Op| {
            let is_direct = self.direct_server(op).is_some();
            let group = (op.owner as usize).min(servers.len()) * 2
                + usize::from(!is_direct && op.outcome.is_none());
            sizes[group] += 1;
            group
        };
        let chosen: Vec<usize> = ops.iter_mut().map(choose).collect();
        let mut groups: Vec<Vec<Op>> = sizes.into_iter().map(Vec::with_capacity).collect();
        for (op, group) in ops.into_iter().zip(chosen) {
            groups[group].push(op);
        }
        let mut running = FuturesUnordered::new();
        for (group, ops) in groups
            .into_iter()
            .enumerate()
            .filter(|(_, ops)| !ops.is_empty())
        {
            running.push(async move {
                match servers.get(group / 2) {
                    Some(server) if group % 2 == 0 => server.call(ops, pass).await,
                    Some(server) => Box::pin(Handover::run(self, server, ops, pass)).await,
                    None => ops,
                }
            });
        }
        while let Some(ops) = running.next().await {
            finish(ops);
        }
    }

    /// The present placement and the earlier ones.
    #[cfg(feature = "drain")]
    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.history.placements().chain([&*self.current.placement])
    }

    /// The servers that this client writes to, earlier owners before later ones.
    pub fn all_servers(&self) -> Vec<Arc<Server>> {
        let next = self.next.iter().flat_map(|(next, _)| &next.servers);
        distinct(
            self.history
                .window_servers()
                .chain(&self.current.servers)
                .chain(next),
        )
    }
}

pub(super) fn distinct<'a>(servers: impl Iterator<Item = &'a Arc<Server>>) -> Vec<Arc<Server>> {
    let mut seen = std::collections::HashSet::new();
    servers
        .filter(|server| seen.insert(server.id()))
        .cloned()
        .collect()
}
