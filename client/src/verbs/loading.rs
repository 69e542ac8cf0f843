//! The lease protocol behind `fetch` and `fetch_many`: who loads a key, and who waits.
//!
//! A caller loads and stores every key that it holds before it waits for any other, so
//! overlapping batches cannot deadlock.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Freshness;
use super::running_loads::{Arrival, Loader};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::routing::Counting;
use crate::server::{Found, Outcome, Reply};
use crate::value::Raw;
use crate::wire::{Command, Mode, Op, Token};

/// How often to look at a key that another process is loading.
const QUICKEST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(100);

pub(super) struct Loading<'a> {
    client: &'a Client,
    freshness: Freshness,
    /// Whether another caller's finding that a key does not exist is an answer for this one.
    accepts_absence: bool,
    counting: Counting,
    slots: Vec<Slot<'a>>,
}

struct Slot<'a> {
    key: Option<Key>,
    state: State<'a>,
    /// The lease that this caller has been waiting on, and since when.
    waiting: Option<(Option<Token>, Instant)>,
}

enum State<'a> {
    Ask(Command),
    Load(Box<Load<'a>>),
    Join(Arrival),
    Poll,
    Done(Result<Option<Raw>>),
}

/// The fields drop in this order, so a lease is given back before its waiters wake.
struct Load<'a> {
    permit: Permit,
    loader: Loader<'a>,
}

enum Permit {
    Lease(Found),
    /// The server has no leases. The value is stored if the key is still absent.
    IfAbsent,
    /// The server is failing. A value that was loaded meanwhile may be old by the time it is back.
    None,
}

impl<'a> Loading<'a> {
    pub fn new(
        client: &'a Client,
        freshness: Freshness,
        keys: Vec<Result<Key>>,
        accepts_absence: bool,
    ) -> Loading<'a> {
        let slot = |key: Result<Key>| match key {
            Ok(key) => Slot {
                key: Some(key),
                state: State::Ask(freshness.lease_command()),
                waiting: None,
            },
            Err(error) => Slot {
                key: None,
                state: State::Done(Err(error)),
                waiting: None,
            },
        };
        Loading {
            client,
            freshness,
            accepts_absence,
            counting: Counting::First,
            slots: keys.into_iter().map(slot).collect(),
        }
    }

    /// The positions that this caller must load and [`fill`](Self::fill) now. It is empty when
    /// every key has its answer.
    pub async fn next_loads(&mut self) -> Vec<usize> {
        loop {
            let mut ops = Vec::new();
            let mut loads = Vec::new();
            for (position, slot) in self.slots.iter().enumerate() {
                match (&slot.state, &slot.key) {
                    (State::Ask(command), Some(key)) => {
                        ops.push(Op::at(position, key.clone(), command.clone()))
                    }
                    (State::Load(_), _) => loads.push(position),
                    _ => {}
                }
            }
            if !ops.is_empty() {
                let (client, counting) = (self.client, self.counting);
                ops.iter().for_each(|op| {
                    self.slots[op.position].state = State::Done(Err(Error::closed()))
                });
                let handle = |op: &Op, outcome| {
                    self.handle_outcome(op.position, &op.key, &op.command, outcome)
                };
                client
                    .shared
                    .router
                    .run(ops, client.deadline(), counting, handle)
                    .await;
            } else if !loads.is_empty() || !self.wait().await {
                return loads;
            }
        }
    }

    /// Acts on the server's answer to `asked`.
    pub fn handle_outcome(
        &mut self,
        position: usize,
        key: &Key,
        asked: &Command,
        outcome: Outcome,
    ) {
        self.counting = Counting::Repeat;
        let loads = &self.client.shared.loads;
        let is_lease = matches!(asked, Command::Lease { .. });
        let load = |permit, loader| State::Load(Box::new(Load { permit, loader }));
        self.slots[position].state = match outcome {
            Ok(Reply::Found(found)) if found.lease.is_some() => {
                let loader = loads.restart(key, Some(found.token));
                load(Permit::Lease(found), loader)
            }
            Ok(Reply::Found(found)) if found.is_placeholder() => {
                let is_overdue = self.is_overdue(position, Some(found.token));
                match loads.join(key, found.token) {
                    Some(arrival) if !is_overdue => State::Join(arrival),
                    None if !is_overdue && !self.client.shared.router.take_lost_lease(key) => {
                        State::Poll
                    }
                    // Its holder has hung or never heard of it, or something made it permanent.
                    _ => State::Ask(Command::DeleteIf(found.token)),
                }
            }
            Ok(Reply::Found(found)) => {
                match self.freshness.refresh_command(&found).filter(|_| is_lease) {
                    Some(refresh) => State::Ask(refresh),
                    None => State::Done(Ok(Some(found.raw))),
                }
            }
            Ok(_) if !is_lease => State::Ask(self.freshness.lease_command()),
            Err(error) if !error.kind().is_outage() => State::Done(Err(error)),
            no_lease => {
                let permit = if no_lease.is_ok() {
                    Permit::IfAbsent
                } else {
                    Permit::None
                };
                match loads.start_or_join(key) {
                    Ok(loader) => load(permit, loader),
                    Err(_) if self.is_overdue(position, None) => {
                        load(permit, loads.restart(key, None))
                    }
                    Err(arrival) => State::Join(arrival),
                }
            }
        };
    }

    /// Notes that the caller waits on `token`, and says whether it has for a whole lease.
    fn is_overdue(&mut self, position: usize, token: Option<Token>) -> bool {
        let waiting = &mut self.slots[position].waiting;
        waiting.take_if(|(awaited, _)| *awaited != token);
        let (_, since) = waiting.get_or_insert_with(|| (token, Instant::now()));
        let overdue = since.elapsed() >= self.freshness.lease;
        waiting.take_if(|_| overdue).is_some()
    }

    /// Waits for other callers' loads. False if there are none.
    async fn wait(&mut self) -> bool {
        let mut poll_after = None;
        let mut joined = false;
        for slot in &mut self.slots {
            let since = slot.waiting.map_or_else(Instant::now, |(_, since)| since);
            let ask_again = State::Ask(self.freshness.lease_command());
            match &mut slot.state {
                State::Join(arrival) => {
                    joined = true;
                    let landed = matches!(
                        timeout_at(since + self.freshness.lease, arrival.changed()).await,
                        Ok(Ok(()))
                    );
                    let value = arrival.borrow().clone();
                    let is_answer = landed && (value.is_some() || self.accepts_absence);
                    slot.state = if is_answer {
                        State::Done(Ok(value))
                    } else {
                        ask_again
                    };
                }
                State::Poll => {
                    poll_after = Some((since.elapsed() / 4).clamp(QUICKEST_POLL, SLOWEST_POLL));
                    slot.state = ask_again;
                }
                _ => {}
            }
        }
        if let Some(pause) = poll_after.filter(|_| !joined) {
            sleep(pause).await;
        }
        joined || poll_after.is_some()
    }

    /// Stores loaded values, in their stored form, and hands them to the callers that wait.
    /// `None` is a key that does not exist. Failing to store is no failure of the fetch.
    pub async fn fill(&mut self, values: Vec<(usize, Result<Option<Raw>>)>) {
        let mut landing = Vec::new();
        let mut ops = Vec::new();
        for (position, value) in values {
            let slot = &mut self.slots[position];
            let state = std::mem::replace(&mut slot.state, State::Done(value.clone()));
            let (State::Load(load), Some(key), Ok(value)) = (state, &slot.key, value) else {
                continue;
            };
            let store = |mode, raw: &Raw| Command::Store {
                mode,
                raw: raw.clone(),
                exptime: self.freshness.ttl.exptime(),
            };
            let command = match (&load.permit, &value) {
                (Permit::Lease(lease), Some(raw)) => Some(store(Mode::Fill(lease.token), raw)),
                (Permit::Lease(lease), None) => Some(Command::DeleteIf(lease.token)),
                (Permit::IfAbsent, Some(raw)) if load.loader.is_attached() => {
                    Some(store(Mode::Add, raw))
                }
                _ => None,
            };
            ops.extend(command.map(|command| Op::at(landing.len(), key.clone(), command)));
            landing.push((load, value));
        }
        let router = &self.client.shared.router;
        let mut overtaken = Vec::new();
        let note = |op: &Op, outcome: Outcome| {
            let Load { permit, loader } = &mut *landing[op.position].0;
            match (permit, outcome) {
                (_, Err(error)) => tracing::debug!(%error, "a loaded value was not stored"),
                (Permit::Lease(lease), Ok(Reply::Done)) => lease.spend_lease(),
                // A delete may have slipped in between the check above and the store.
                (_, Ok(Reply::Done)) if !loader.is_attached() => {
                    overtaken.push(Op::new(op.key.clone(), Command::Delete))
                }
                _ => {}
            }
        };
        router
            .run(ops, router.deadline(), Counting::Repeat, note)
            .await;
        router
            .run(overtaken, router.deadline(), Counting::Repeat, |_, _| ())
            .await;
        for (load, value) in landing {
            let Load { permit, loader } = *load;
            drop(permit);
            loader.finish(value);
        }
    }

    /// After a failed load: falls back on the values that were only being refreshed. False if
    /// some key has none.
    pub fn keep_cached(&mut self, positions: &[usize]) -> bool {
        for &position in positions {
            let state = &mut self.slots[position].state;
            match state {
                State::Load(load) => match &load.permit {
                    Permit::Lease(found) if found.is_current() => {
                        *state = State::Done(Ok(Some(found.raw.clone())))
                    }
                    _ => return false,
                },
                _ => return false,
            }
        }
        tracing::debug!("a refresh failed; the cached value is still good");
        true
    }

    /// Takes the answer at `position`, once there is nothing left to load.
    pub fn take<T: crate::Decode>(&mut self, position: usize) -> Result<Option<T>> {
        let slot = &mut self.slots[position];
        match (std::mem::replace(&mut slot.state, State::Poll), &slot.key) {
            (State::Done(Ok(Some(raw))), Some(key)) => self.client.decode(key, raw).map(Some),
            (State::Done(Err(error)), _) => Err(error),
            _ => Ok(None),
        }
    }
}
