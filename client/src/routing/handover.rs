//! Runs the ops that take more than one command, because their key has moved or is moving.
//!
//! Every verb takes the same steps, leaving out those it does not need:
//!
//! 1. Measure the key's floor.
//! 2. Pull: bring the value from earlier owners to the present one.
//! 3. For a write, delete it at the earlier owners, oldest first, waiting for each.
//! 4. Run the op at the owner.
//! 5. For a write by a prepared client, delete it at the next owner.

use std::time::Duration;

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128;

use super::marker;
use super::pull::Stage;
use super::round::Round;
use super::topology::{Route, Topology};
use crate::connection::Pass;
use crate::error::{Effect, Error};
use crate::key::Key;
use crate::server::Server;
use crate::ttl::Ttl;
use crate::value::Raw;
use crate::wire::{Command, Found, Mode, Op, Outcome, Reply};

/// Keys taken through the steps together, under one deadline.
const CHUNK: usize = 512;

/// The ops of one call that have one owner.
pub(crate) struct Handover<'t> {
    topology: &'t Topology,
    pub(super) owner: &'t Server,
    pub(super) jobs: Vec<Job<'t>>,
    pub(super) pass: Pass,
    /// The keys are being moved for their own sake, with no op to run.
    pub(super) draining: bool,
}

pub(super) struct Job<'t> {
    pub op: Op,
    pub route: Route<'t>,
    pub stage: Stage,
    pub attempts: u8,
    pub placeholder: Option<Found>,
    /// An earlier owner had a value for the key.
    pub found_at_source: bool,
}

impl Job<'_> {
    /// A failed overwrite still clears the other owners: their value is out of date too.
    fn clears_other_owners(&self) -> bool {
        match &self.op.outcome {
            None => !self.op.command.is_read(),
            Some(Err(_)) => self.op.command.supersedes(),
            Some(Ok(_)) => false,
        }
    }

    pub fn fail(&mut self, owner: &Server, error: Error) {
        owner
            .ledger
            .fail(&mut self.op, error.with_effect(Effect::NotSent));
    }
}

/// Stored on a key's owner to say that its earlier owners missed a delete. Other processes
/// know nothing of our journal, and would copy the old value back.
pub(super) fn tombstone(key: &Key) -> Key {
    Key::own(format_args!("gone:{:x}", xxh3_128(key.bytes())))
}

impl<'t> Handover<'t> {
    pub(super) async fn run(
        topology: &'t Topology,
        owner: &'t Server,
        ops: Vec<Op>,
        mut pass: Pass,
    ) -> Vec<Op> {
        let mut done = Vec::with_capacity(ops.len());
        let mut rest = ops.into_iter();
        while rest.len() > 0 {
            let mut handover = Handover::new(topology, owner, rest.by_ref().take(CHUNK), pass);
            handover.measure_floors().await;
            handover.pull().await;
            handover.clear_sources().await;
            handover.run_at_owner().await;
            done.extend(handover.jobs.into_iter().map(|job| job.op));
            pass = Pass::new(owner.ledger.timeout, pass.epoch);
        }
        done
    }

    /// Moves `keys` to `owner`. Each outcome is `Done` if its value was copied.
    #[cfg(feature = "drain")]
    pub async fn drain(topology: &'t Topology, owner: &'t Server, keys: Vec<Key>) -> Vec<Outcome> {
        let ops = keys.into_iter().map(|key| {
            Op::new(
                key,
                Command::Touch {
                    exptime: 0,
                    with_value: false,
                },
            )
        });
        let pass = Pass::new(owner.ledger.timeout, Some(topology.epoch));
        let mut handover = Handover {
            draining: true,
            ..Handover::new(topology, owner, ops, pass)
        };
        handover.measure_floors().await;
        handover.pull().await;
        handover.pass = Pass::new(owner.ledger.timeout, pass.epoch);
        handover.clear_sources().await;
        let outcome = |job: Job<'_>| {
            job.op.outcome.unwrap_or(Ok(if job.found_at_source {
                Reply::Done
            } else {
                Reply::Miss
            }))
        };
        handover.jobs.into_iter().map(outcome).collect()
    }

    fn new(
        topology: &'t Topology,
        owner: &'t Server,
        ops: impl Iterator<Item = Op>,
        pass: Pass,
    ) -> Handover<'t> {
        let job = |op: Op| Job {
            route: topology.route(&op.key, owner),
            op,
            stage: Stage::Ready,
            attempts: 0,
            placeholder: None,
            found_at_source: false,
        };
        Handover {
            topology,
            owner,
            jobs: ops.map(job).collect(),
            pass,
            draining: false,
        }
    }

    /// Runs `round`. Other servers get a part of the time, so that one that has just frozen
    /// costs a hit and not the call.
    pub(super) async fn play(&self, round: Round<'t>) -> Vec<(usize, Outcome)> {
        let (owner, pass, draining) = (self.owner.id(), self.pass, self.draining);
        let pass_for = move |server: &Server| match server.id() == owner || draining {
            true => pass,
            false => Pass {
                deadline: pass
                    .deadline
                    .min(Instant::now() + server.ledger.timeout / 4),
                ..pass
            },
        };
        round.run(pass_for).await
    }

    async fn measure_floors(&mut self) {
        let mut reading = None;
        for job in &mut self.jobs {
            if let Some(floor) = &job.route.floor {
                if floor.mark().is_none() && reading.is_none() {
                    reading = Some(
                        self.owner
                            .read_mark(Pass {
                                epoch: None,
                                ..self.pass
                            })
                            .await,
                    );
                }
                if let Some(Ok(mark)) = reading {
                    floor.settle(mark);
                }
                let level = match (floor.mark(), &reading) {
                    (Some(mark), _) => self.owner.level(floor, mark, &job.op.key),
                    (None, Some(Err(error))) => Err(error.clone()),
                    (None, _) => Err(Error::closed()),
                };
                match level {
                    Ok(level) => job.op.floor = level,
                    Err(error) => job.fail(self.owner, error),
                }
            }
        }
    }

    async fn clear_sources(&mut self) {
        let mut missed = Vec::new();
        let deepest = self
            .jobs
            .iter()
            .map(|job| job.route.sources.len())
            .max()
            .unwrap_or(0);
        for depth in (0..deepest).rev() {
            let mut round = Round::default();
            for (index, job) in self
                .jobs
                .iter()
                .enumerate()
                .filter(|(_, job)| job.clears_other_owners())
            {
                if let Some(source) = job.route.sources.get(depth) {
                    let command = match job.op.command {
                        Command::GetAndDelete => Command::GetAndDelete,
                        _ => Command::Delete,
                    };
                    round.add(source.server, index, job.op.key.clone(), command);
                }
            }
            for (index, outcome) in self.play(round).await {
                let job = &mut self.jobs[index];
                match outcome {
                    Ok(Reply::Rerouted) => job.op.outcome = Some(Ok(Reply::Rerouted)),
                    Ok(Reply::Found(found)) => job.found_at_source |= job.counts_at(depth, &found),
                    Ok(_) => {}
                    Err(error) if self.draining => job.op.outcome = Some(Err(error)),
                    Err(_) => missed.push(index),
                }
            }
        }
        if !missed.is_empty() {
            self.leave_tombstones(missed).await;
        }
    }

    async fn leave_tombstones(&mut self, indexes: Vec<usize>) {
        let lifetime = self
            .topology
            .history
            .time_left()
            .saturating_add(Duration::from_secs(2));
        let raw = Raw::from(bytes::Bytes::from_static(b"1"));
        let command = Command::Store {
            mode: Mode::Set,
            raw,
            exptime: Ttl::from(lifetime).exptime(),
        };
        let mut round = Round::default();
        for index in indexes {
            round.add(
                self.owner,
                index,
                marker::missed_delete_key(),
                command.clone(),
            );
            round.add(
                self.owner,
                index,
                tombstone(&self.jobs[index].op.key),
                command.clone(),
            );
        }
        for (index, outcome) in self.play(round).await {
            match outcome {
                Ok(Reply::Rerouted) => self.jobs[index].op.outcome = Some(Ok(Reply::Rerouted)),
                Ok(_) => {}
                Err(error) => self.jobs[index].fail(self.owner, error),
            }
        }
    }

    async fn run_at_owner(&mut self) {
        let mut ops = Vec::new();
        let mut after = Round::default();
        for (index, job) in self.jobs.iter().enumerate() {
            if job.op.outcome.is_none() {
                ops.push(Op {
                    floor: job.op.floor,
                    ..Op::at(index, job.op.key.clone(), job.op.command.clone())
                });
            } else if let Some(next) = job.route.next.filter(|_| job.clears_other_owners()) {
                after.add(next, index, job.op.key.clone(), Command::Delete);
            }
        }
        if !ops.is_empty() {
            ops = self.owner.call(ops, self.pass).await;
        }
        for mut op in ops {
            let job = &mut self.jobs[op.position];
            let outcome = op.take_outcome();
            let wrote = match &outcome {
                _ if op.command.is_read() => false,
                Ok(Reply::Rerouted | Reply::Refused | Reply::NotNumeric) => false,
                Ok(Reply::Miss) | Err(_) => op.command.supersedes(),
                Ok(_) => true,
            };
            job.op.outcome = Some(match (outcome, &op.command) {
                (Ok(Reply::Miss | Reply::Found(_)), Command::GetAndDelete)
                    if job.found_at_source =>
                {
                    Ok(Reply::Done)
                }
                (outcome, _) => outcome,
            });
            if let Some(next) = job.route.next.filter(|_| wrote) {
                after.add(next, op.position, op.key, Command::Delete);
            }
        }
        // The write has happened, so these deletes must not be sent back for rerouting.
        let pass = Pass {
            epoch: None,
            ..self.pass
        };
        for (index, outcome) in after.run(|_| pass).await {
            // Clients that have switched may still read the old value, so this is no success.
            if let (Err(error), Some(written @ Ok(_))) = (outcome, &mut self.jobs[index].op.outcome)
            {
                *written = Err(error.with_effect(Effect::Unknown));
            }
        }
    }
}
