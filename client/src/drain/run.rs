//! The three passes of a drain: list, delete leftovers, move.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::dump::{self, Entry};
use super::spool::Spool;
use super::{Drain, DrainReport, Scope};
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::floor::Mark;
use crate::key::Key;
use crate::routing::{Aliases, Handover, Topology, identify, owner_index};
use crate::server::Server;
use crate::wire::{Command, Op, Outcome, Reply, Token};

const DUMPS_AT_ONCE: usize = 8;
const BATCH_KEYS: usize = 2048;
const BATCH_BYTES: usize = 8 << 20;
/// Several groups of this size are in flight at once, so that the servers and we both have work.
const GROUP_KEYS: usize = 256;

enum Fate {
    Stays,
    Leftover,
    Moves,
}

struct Run<'a> {
    client: &'a Client,
    scope: Scope<'a>,
    topology: Arc<Topology>,
    servers: Vec<Arc<Server>>,
    aliases: Aliases,
    /// Each server's token origin when it was listed.
    origins: Vec<u64>,
}

pub(super) async fn run(
    client: &Client,
    drain: &Drain,
    mut progress: impl FnMut(&DrainReport),
) -> Result<DrainReport> {
    let run = Run::start(client, drain).await?;
    let mut report = DrainReport {
        window_passed: run.topology.history.window_has_passed(),
        ..DrainReport::default()
    };
    let (leftovers, moving) = run.list(&mut report, &mut progress).await?;
    let batch_keys = drain.rate.map_or(BATCH_KEYS, |rate| {
        (rate.get() as usize / 10).clamp(1, BATCH_KEYS)
    });
    let started = Instant::now();
    for (spool, moves) in [(leftovers, false), (moving, true)] {
        let mut playback = spool.play().await.map_err(spool_error)?;
        loop {
            progress(&report);
            let batch = playback
                .batch(batch_keys, BATCH_BYTES)
                .await
                .map_err(spool_error)?;
            if batch.is_empty() {
                break;
            }
            report.done += batch.len() as u64;
            if let Some(rate) = drain.rate {
                sleep_until(
                    started + Duration::from_secs_f64(report.done as f64 / f64::from(rate.get())),
                )
                .await;
            }
            if client.shared.router.topology().epoch != run.topology.epoch {
                return Err(changed_meanwhile());
            }
            for outcome in if moves {
                run.move_keys(batch).await
            } else {
                run.delete(batch).await
            } {
                match outcome? {
                    Reply::Rerouted => return Err(changed_meanwhile()),
                    Reply::Done if moves => report.moved += 1,
                    _ => {}
                }
            }
        }
    }
    report.window_passed = run.topology.history.window_has_passed();
    Ok(report)
}

impl<'a> Run<'a> {
    async fn start(client: &'a Client, drain: &'a Drain) -> Result<Run<'a>> {
        let scope = Scope::new(client, drain)?;
        let topology = client.shared.router.topology();
        if topology.next.is_some() {
            return Err(Error::config(
                "this client has prepared for a change; drain after it has switched",
            ));
        }
        let servers = topology.all_servers();
        let aliases = identify(&servers).await?;
        let origins = servers
            .iter()
            .map(|server| server.ledger.origin())
            .collect();
        Ok(Run {
            client,
            scope,
            topology,
            servers,
            aliases,
            origins,
        })
    }

    /// Returns the leftovers and the keys to move.
    async fn list(
        &self,
        report: &mut DrainReport,
        progress: &mut impl FnMut(&DrainReport),
    ) -> Result<(Spool, Spool)> {
        let mut leftovers = Spool::new().map_err(spool_error)?;
        let mut moving = Spool::new().map_err(spool_error)?;
        let mut leftovers_if_unhashed = 0;
        let network = &self.client.shared.router.context.network;
        let mut dumps = Vec::new();
        for (index, server) in self.servers.iter().enumerate() {
            if !self.servers[..index]
                .iter()
                .any(|earlier| self.aliases.same(earlier.id(), server.id()))
            {
                dumps.push(dump::pages(
                    network.clone(),
                    server.endpoints[0].address.clone(),
                    index,
                ));
            }
        }
        let mut pages = stream::iter(dumps).flatten_unordered(DUMPS_AT_ONCE).boxed();
        while let Some((index, entries)) = pages.try_next().await? {
            let server = &self.servers[index];
            for entry in entries {
                report.count_scanned(progress);
                match self
                    .scope
                    .key(&entry.key)
                    .map(|key| self.fate(&key?, entry.cas, server))
                {
                    None | Some(Ok(Fate::Stays)) => {}
                    Some(Ok(Fate::Leftover)) => {
                        leftovers.push(index, &entry).await.map_err(spool_error)?
                    }
                    Some(Ok(Fate::Moves)) => {
                        moving.push(index, &entry).await.map_err(spool_error)?
                    }
                    Some(Err(_)) => report.skipped += 1,
                }
                if let Some(key) = self.scope.key_with_unhashed_prefix(&entry.key) {
                    let fate = self.fate(&key, entry.cas, server);
                    leftovers_if_unhashed +=
                        u64::from(!matches!(fate, Ok(Fate::Stays | Fate::Moves)));
                }
                (report.leftovers, report.to_move) = (leftovers.len, moving.len);
            }
        }
        // Drained by the wrong reading of the prefix, most live keys would pass for leftovers.
        if self.scope.is_ambiguous && leftovers.len > leftovers_if_unhashed * 2 + 10 {
            return Err(Error::config(
                "the keys lie as if the prefix were a client's key prefix, which this scheme does not hash; \
                 set it as the key prefix, and drain all keys under that",
            ));
        }
        Ok((leftovers, moving))
    }

    fn fate(&self, key: &Key, cas: u64, holder: &Server) -> Result<Fate> {
        let owner = self.topology.current.owner(key)?;
        let route = self.topology.route(key, owner);
        let is_holder = |server: &Server| self.aliases.same(server.id(), holder.id());
        if !is_holder(owner) {
            let is_source = route.sources.iter().any(|source| is_holder(source.server));
            return Ok(if is_source {
                Fate::Moves
            } else {
                Fate::Leftover
            });
        }

        Ok(match route.floor.and_then(|floor| floor.mark()) {
            Some(Mark::Counter { cas: floor, boot })
                if boot == owner.ledger.boot() && cas <= floor =>
            {
                Fate::Leftover
            }
            _ => Fate::Stays,
        })
    }

    fn keyed(&self, batch: Vec<(usize, Entry)>) -> impl Iterator<Item = (usize, Key, u64)> {
        batch.into_iter().filter_map(|(server, entry)| {
            Some((server, self.scope.key(&entry.key)?.ok()?, entry.cas))
        })
    }

    /// Deletes exactly the versions that were listed: a client may have written since.
    async fn delete(&self, batch: Vec<(usize, Entry)>) -> Vec<Outcome> {
        let mut groups: BTreeMap<usize, Vec<Op>> = BTreeMap::new();
        for (server, key, cas) in self.keyed(batch) {
            let token = Token {
                cas,
                origin: self.origins[server],
            };
            groups.entry(server).or_default().push(Op::new(
                key,
                if cas == 0 {
                    Command::Delete
                } else {
                    Command::DeleteIf(token)
                },
            ));
        }
        let mut calls = Vec::new();
        for (server, ops) in groups {
            calls.push(self.servers[server].call(ops, self.client.shared.router.pass()));
        }
        join_all(calls)
            .await
            .iter_mut()
            .flatten()
            .map(Op::take_outcome)
            .collect()
    }

    async fn move_keys(&self, batch: Vec<(usize, Entry)>) -> Vec<Outcome> {
        let current = &self.topology.current;
        let mut groups: BTreeMap<usize, Vec<Key>> = BTreeMap::new();
        for (_, key, _) in self.keyed(batch) {
            if let Ok(owner) = owner_index(&current.placement, &key) {
                groups.entry(owner).or_default().push(key);
            }
        }
        let mut moves = Vec::new();
        for (owner, keys) in &groups {
            for keys in keys.chunks(GROUP_KEYS) {
                moves.push(Handover::drain(
                    &self.topology,
                    &current.servers[*owner],
                    keys.to_vec(),
                ));
            }
        }
        join_all(moves).await.into_iter().flatten().collect()
    }
}

fn spool_error(error: io::Error) -> Error {
    Error::config(format_args!(
        "cannot keep the keys in a temporary file: {error}"
    ))
}

fn changed_meanwhile() -> Error {
    Error::new(
        ErrorKind::Contended,
        "the servers changed during the drain; run it again",
    )
}
