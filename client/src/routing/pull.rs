//! Brings a key's value to its owner, and removes a leftover that is in the way.
//!
//! The copy is stored with the token of a placeholder made *before* the earlier owner was read.
//! A write in between replaces the placeholder, so the copy is refused instead of undoing it.

use super::handover::{Handover, Job, tombstone};
use super::round::Round;
use crate::error::{Error, ErrorKind};
use crate::ttl::Ttl;
use crate::wire::{Command, Found, Level, Mode, Outcome, Reply, Token};

/// Seconds for a placeholder that only has to outlast a copy.
const COPY_LEASE: u32 = 5;
const MAX_ATTEMPTS: u8 = 6;

pub(super) enum Stage {
    /// Look at the owner, leaving a placeholder if there is anywhere to copy from.
    Inspect,
    Sweep(Token),
    /// Read the earlier owner at this depth.
    Search(usize),
    Copy(Box<Found>),
    /// Nobody had it, but it may have passed us on its way to the owner.
    Recheck,
    Ready,
}

impl<'t> Handover<'t> {
    pub(super) async fn pull(&mut self) {
        for job in &mut self.jobs {
            if job.needs_pull() {
                job.stage = Stage::Inspect;
            }
        }
        loop {
            let mut round = Round::default();
            for (index, job) in self.jobs.iter().enumerate() {
                self.ask(job, index, &mut round);
            }
            if round.is_empty() {
                return;
            }
            let mut answers = self.play(round).await;
            // Odd positions are tombstones, each due just after the read that it can veto.
            answers.sort_unstable_by_key(|(position, _)| *position);
            let mut answers = answers.into_iter().peekable();
            while let Some((position, mut outcome)) = answers.next() {
                match answers.next_if(|(next, _)| *next == position + 1) {
                    None | Some((_, Ok(Reply::Miss))) => {}
                    Some((_, Ok(Reply::Found(_)))) => outcome = Ok(Reply::Refused),
                    Some((_, trouble)) => outcome = trouble,
                }
                self.advance(position / 2, outcome);
            }
        }
    }

    fn ask(&self, job: &Job<'t>, index: usize, round: &mut Round<'t>) {
        let key = &job.op.key;
        let (server, command) = match &job.stage {
            Stage::Ready => return,
            Stage::Inspect => match job.op.command {
                Command::Lease { exptime } => (self.owner, Command::Lease { exptime }),
                _ if job.can_read(0) => (
                    self.owner,
                    Command::Lease {
                        exptime: COPY_LEASE,
                    },
                ),
                _ => (self.owner, Command::GetMetadata),
            },
            Stage::Sweep(token) => (self.owner, Command::DeleteIf(*token)),
            Stage::Search(depth) => {
                let successor = depth
                    .checked_sub(1)
                    .map_or(self.owner, |later| job.route.sources[later].server);
                round.add(successor, index * 2 + 1, tombstone(key), Command::Get);
                (job.route.sources[*depth].server, Command::GetItem)
            }
            Stage::Copy(found) => {
                let token = job
                    .placeholder
                    .as_ref()
                    .map_or(found.token, |placeholder| placeholder.token);
                let exptime = found.ttl().unwrap_or(Ttl::secs(0)).exptime();
                (
                    self.owner,
                    Command::Store {
                        mode: Mode::Fill(token),
                        raw: found.raw.clone(),
                        exptime,
                    },
                )
            }
            Stage::Recheck => (self.owner, Command::GetItem),
        };
        round.add(server, index * 2, key.clone(), command);
    }

    fn advance(&mut self, index: usize, outcome: Outcome) {
        let job = &mut self.jobs[index];
        let stage = std::mem::replace(&mut job.stage, Stage::Ready);
        match (stage, outcome) {
            (_, Ok(Reply::Rerouted)) => job.op.outcome = Some(Ok(Reply::Rerouted)),
            (Stage::Search(_) | Stage::Copy(_), Err(error)) if self.draining => {
                job.fail(self.owner, error)
            }
            (Stage::Search(depth), Ok(Reply::Found(found))) if job.counts_at(depth, &found) => {
                job.stage = Stage::Copy(Box::new(found));
            }
            (Stage::Search(depth), Ok(Reply::Miss | Reply::Found(_)))
                if job.can_read(depth + 1) =>
            {
                job.stage = Stage::Search(depth + 1);
            }
            (Stage::Search(_), _) => job.find_nothing(),
            (Stage::Copy(_), Err(error)) if error.kind() == ErrorKind::TooLarge => {
                job.find_nothing()
            }
            (_, Err(error)) => job.fail(self.owner, error),
            (Stage::Inspect, Ok(Reply::Found(found))) if job.op.floor.hides(found.token) => {
                job.stage = Stage::Sweep(found.token);
            }
            (Stage::Inspect, Ok(Reply::Found(found)))
                if found.is_placeholder() && job.can_read(0) =>
            {
                // Meeting our own placeholder again must not give its lease back.
                if job
                    .placeholder
                    .as_ref()
                    .is_none_or(|ours| ours.token != found.token)
                {
                    job.placeholder = Some(found);
                }
                job.stage = Stage::Search(0);
            }
            (Stage::Inspect, Ok(reply)) => job.arrive(reply),
            (Stage::Copy(found), Ok(Reply::Done)) => {
                job.found_at_source = true;
                job.placeholder.iter_mut().for_each(Found::spend_claim);
                match job.op.command {
                    // These want the item's CAS on its new server.
                    Command::GetItem | Command::GetMetadata | Command::Refresh { .. } => {
                        job.stage = Stage::Inspect
                    }
                    _ => job.arrive(Reply::Found(*found)),
                }
            }
            (Stage::Recheck, Ok(Reply::Found(found))) if !found.is_placeholder() => {
                job.arrive(Reply::Found(found))
            }
            (Stage::Recheck, Ok(_)) => {
                let placeholder = job.placeholder.take();
                job.arrive(placeholder.map_or(Reply::Miss, Reply::Found));
            }
            (_, Ok(_)) if job.attempts < MAX_ATTEMPTS => {
                job.attempts += 1;
                job.stage = Stage::Inspect;
            }
            (_, Ok(_)) if job.op.command.is_read() => job.arrive(Reply::Miss),
            (_, Ok(_)) => job.fail(
                self.owner,
                Error::new(
                    ErrorKind::Contended,
                    "the key kept changing while it was being moved",
                ),
            ),
        }
        if let Stage::Ready = job.stage {
            // Gives the lease back now, ahead of the op itself.
            job.placeholder = None;
        }
    }
}

impl Job<'_> {
    fn needs_pull(&self) -> bool {
        let command = &self.op.command;
        if self.op.outcome.is_some() || command.is_blind() {
            return false;
        }
        let builds_on_item = !command.is_read() || matches!(command, Command::Lease { .. });
        let refreshes = matches!(command, Command::Refresh { .. });
        (self.can_read(0) && !refreshes) || (self.op.floor.is_set() && builds_on_item)
    }

    fn can_read(&self, depth: usize) -> bool {
        self.route
            .sources
            .get(depth)
            .is_some_and(|source| source.readable)
    }

    /// Whether what the earlier owner at `depth` holds is the key's real value.
    pub(super) fn counts_at(&self, depth: usize, found: &Found) -> bool {
        let source = &self.route.sources[depth];
        let level = match &source.floor {
            None => Some(Level::default()),
            Some(floor) => floor
                .mark()
                .and_then(|mark| source.server.level(floor, mark, &self.op.key).ok()),
        };
        // Without meta commands neither its lifetime nor its being a placeholder is known.
        let is_described =
            found.seconds_left.is_some() || matches!(self.op.command, Command::GetAndDelete);
        source.readable
            && is_described
            && found.is_current()
            && level.is_some_and(|level| !level.hides(found.token))
    }

    fn find_nothing(&mut self) {
        if self.op.command.is_read() {
            self.stage = Stage::Recheck;
        }
    }

    /// A read has its answer; a write goes on to the next step.
    fn arrive(&mut self, reply: Reply) {
        if self.op.command.is_read() {
            self.op.outcome = Some(Ok(reply));
        }
    }
}
