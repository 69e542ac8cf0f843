//! One item on each server, through which the clients of a handover agree on it.
//!
//! Its CAS is the floor that they share: a client that switches late must not take what the
//! early ones wrote for leftovers. Its value says when the window ends, so that a process started
//! afterwards does not copy values that nobody keeps up to date. And it is different on each
//! server, which shows when two addresses are one process.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memshard_ring::Fingerprint;

use super::history::Aliases;
use super::round::Round;
use crate::connection::Pass;
use crate::key::Key;
use crate::server::{Server, unique_id};
use crate::ttl::unix_now;
use crate::wire::{Command, Found, Mode, Op, Reply};

/// Clients that switch at the same moment may each write a marker.
const SIMULTANEOUS: Duration = Duration::from_secs(1);

/// What was found on each server that answered, by its place in the list.
type Sightings = BTreeMap<usize, Option<Found>>;

pub(super) struct Agreement {
    /// The marker's CAS, by server id.
    pub cas: BTreeMap<u64, u64>,
    pub aliases: Aliases,
    /// What is left of the time for reading earlier owners.
    pub time_left: Duration,
}

pub(super) enum Intent {
    Prepare,
    /// `may_join` holds if this client has never written by the old list alone since the change
    /// could have begun. Otherwise copies made by others may be out of date.
    Switch {
        window: Duration,
        may_join: bool,
    },
}

/// Named after the layout that is left, so that other applications' changes leave it alone.
fn marker_key(from: Fingerprint) -> Key {
    Key::own(format_args!("change:{from}"))
}

/// Stored beside every tombstone, so that a later change can ask whether there are any.
pub(super) fn missed_delete_key() -> Key {
    Key::own(format_args!("missed"))
}

/// Whether any of `servers` has tombstones, or does not say.
pub(super) async fn deletes_were_missed(servers: &[Arc<Server>]) -> bool {
    let sightings = read(servers, &missed_delete_key(), 0..servers.len()).await;
    sightings.values().filter(|found| found.is_none()).count() < servers.len()
}

fn store(mode: Mode, text: String, exptime: u32) -> Command {
    Command::Store {
        mode,
        raw: Bytes::from(text).into(),
        exptime,
    }
}

/// The first `listed` of `servers` are in one of the two lists. The rest are left from earlier
/// changes, which other clients may be done with.
pub(super) async fn agree(
    servers: &[Arc<Server>],
    listed: usize,
    from: Fingerprint,
    to: Fingerprint,
    intent: Intent,
) -> Agreement {
    let (key, change) = (marker_key(from), to.to_string());
    let mut sightings = read(servers, &key, 0..servers.len()).await;
    let end_of = |found: &Found| window_end(&found.raw.bytes, &change);
    let (text, end) = match intent {
        Intent::Prepare => (format!("{change} prepared"), Duration::ZERO),
        Intent::Switch { window, may_join } => {
            let ends: Option<Vec<Duration>> = sightings
                .range(..listed)
                .filter_map(|(_, found)| found.as_ref())
                .map(end_of)
                .collect();
            let joined = ends
                .filter(|_| may_join)
                .and_then(|ends| ends.into_iter().max());
            if joined.is_none() {
                sightings.values_mut().for_each(|found| *found = None);
            }
            let end = joined.unwrap_or(unix_now() + window);
            (format!("{change} {}", end.as_millis()), end)
        }
    };
    let stands = |found: &Found| {
        !end.is_zero() && end_of(found).is_some_and(|its| its.saturating_add(SIMULTANEOUS) >= end)
    };
    let lacking = sightings
        .iter()
        .filter(|(_, found)| !found.as_ref().is_some_and(stands));
    let lacking: Vec<usize> = lacking.map(|(index, _)| *index).collect();
    if !lacking.is_empty() {
        write_distinct(servers, &key, &lacking, &text, 0).await;
        sightings = read(servers, &key, sightings.into_keys().collect::<Vec<_>>()).await;
    }
    let standing = sightings.iter().filter_map(|(index, found)| {
        let found = found.as_ref().filter(|found| stands(found))?;
        Some((servers[*index].id(), found.token.cas))
    });
    Agreement {
        cas: standing.collect(),
        aliases: aliases(servers, &sightings),
        time_left: end.saturating_sub(unix_now()),
    }
}

/// Cancels any handover away from `layout`. A client that arrives at it, or starts with it
/// alone, writes where the copies made by that handover are not deleted.
pub(super) fn cancel(servers: &[Arc<Server>], layout: Fingerprint) {
    for queue in servers.iter().filter_map(|server| server.queues().first()) {
        queue.post(Op::new(
            marker_key(layout),
            store(Mode::Replace, "cancelled".into(), 0),
        ));
    }
}

/// Finds which of `servers` are one process.
#[cfg(feature = "drain")]
pub(crate) async fn identify(servers: &[Arc<Server>]) -> crate::Result<Aliases> {
    let key = Key::own(format_args!("who:{:x}", unique_id()));
    let all: Vec<usize> = (0..servers.len()).collect();
    write_distinct(servers, &key, &all, "", 60).await;
    let sightings = read(servers, &key, all.clone()).await;
    on_each(servers, all.clone(), &key, || Command::Delete).await;
    let Some(silent) = all
        .into_iter()
        .find(|index| !matches!(sightings.get(index), Some(Some(_))))
    else {
        return Ok(aliases(servers, &sightings));
    };
    let refusal = servers[silent]
        .queues()
        .iter()
        .find_map(|queue| queue.refusal());
    let unexplained = || {
        crate::Error::new(
            crate::ErrorKind::Unavailable,
            "the server does not keep a small test item",
        )
    };
    Err(refusal
        .unwrap_or_else(unexplained)
        .on(&servers[silent].ledger.name))
}

fn window_end(marker: &[u8], change: &str) -> Option<Duration> {
    let mut words = std::str::from_utf8(marker).ok()?.split(' ');
    (words.next()? == change).then_some(Duration::from_millis(words.next()?.parse().ok()?))
}

fn aliases(servers: &[Arc<Server>], sightings: &Sightings) -> Aliases {
    let mut first_with: HashMap<&[u8], u64> = HashMap::new();
    let mut aliases = Aliases::default();
    for (index, found) in sightings {
        let Some(found) = found else { continue };
        let id = servers[*index].id();
        let first = *first_with.entry(&found.raw.bytes).or_insert(id);
        // Only a value that ends in a server's own number tells servers apart.
        if first != id && found.raw.bytes.contains(&b'#') {
            aliases.0.insert(id, first);
        }
    }
    aliases
}

async fn read(
    servers: &[Arc<Server>],
    key: &Key,
    indexes: impl IntoIterator<Item = usize>,
) -> Sightings {
    let mut sightings = Sightings::new();
    for (index, reply) in on_each(servers, indexes.into_iter().collect(), key, || {
        Command::GetItem
    })
    .await
    {
        sightings.insert(
            index,
            if let Reply::Found(found) = reply {
                Some(found)
            } else {
                None
            },
        );
    }
    sightings
}

async fn write_distinct(
    servers: &[Arc<Server>],
    key: &Key,
    indexes: &[usize],
    text: &str,
    exptime: u32,
) {
    on_each(servers, indexes.to_vec(), key, || {
        store(Mode::Set, format!("{text} #{:x}", unique_id()), exptime)
    })
    .await;
}

/// The replies of the servers that answered.
async fn on_each(
    servers: &[Arc<Server>],
    indexes: Vec<usize>,
    key: &Key,
    command: impl Fn() -> Command,
) -> Vec<(usize, Reply)> {
    let mut round = Round::default();
    for index in indexes {
        round.add(&servers[index], index, key.clone(), command());
    }
    let answers = round
        .run(|server| Pass::new(server.ledger.timeout, None))
        .await;
    answers
        .into_iter()
        .filter_map(|(index, outcome)| Some((index, outcome.ok()?)))
        .collect()
}
