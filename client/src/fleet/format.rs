//! The roster as it is stored. This is a stored format, specified in docs/roster.md, and what is
//! read here is input from outside.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Write;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memshard_ring::{MAX_SERVERS, MAX_WEIGHT};
use xxhash_rust::xxh3::xxh3_64;

use super::roster::{Handover, History, MAX_LAYOUTS, NumberedLayout, Replacement, Roster, Stage};
use super::server_list::{Id, Member, ServerList};

const MAGIC: &str = "memshard roster ";
const VERSION: &str = "1";
pub(super) const MAX_BYTES: usize = 1_000_000;
/// Far beyond any real count, and far from overflow.
const MAX_COUNT: u64 = 1 << 60;
/// Stands for no hash tag, no handover, or no servers.
const NONE: &str = "-";

/// A roster with its text.
#[derive(Debug)]
pub(crate) struct Stored {
    pub roster: Roster,
    pub text: Bytes,
    pub digest: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    /// A later release wrote it, so it is left alone.
    OtherVersion,
    Garbled,
}

impl Stored {
    pub fn new(roster: Roster) -> Stored {
        let text = Bytes::from(write(&roster));
        Stored::with_text(roster, text)
    }

    pub fn parse(text: Bytes) -> Result<Stored, Unreadable> {
        let body = std::str::from_utf8(&text).ok();
        let body = body.filter(|body| body.len() <= MAX_BYTES);
        let header = body.and_then(|body| body.strip_prefix(MAGIC)?.split_once('\n'));
        match header.ok_or(Unreadable::Garbled)? {
            (VERSION, body) => match read(body) {
                Some(roster) => Ok(Stored::with_text(roster, text)),
                None => Err(Unreadable::Garbled),
            },
            (version, _) if version.parse::<u16>().is_ok() => Err(Unreadable::OtherVersion),
            _ => Err(Unreadable::Garbled),
        }
    }

    fn with_text(roster: Roster, text: Bytes) -> Stored {
        Stored {
            roster,
            digest: xxh3_64(&text),
            text,
        }
    }

    /// The item's flags. They let a poll see that nothing has changed without reading the text.
    pub fn flags(&self) -> u32 {
        self.digest as u32
    }

    /// Of two rosters with one origin, the one with the higher version stands.
    pub fn version(&self) -> (u64, u64, u64) {
        (self.roster.step, self.roster.revision, self.digest)
    }
}

/// Servers and lists are written once each, and then referred to by their position.
#[derive(Default)]
struct Writer<'r> {
    text: String,
    servers: HashMap<&'r str, usize>,
    lists: HashMap<u64, usize>,
}

fn write(roster: &Roster) -> String {
    let mut writer = Writer::default();
    writer.line(format_args!("{MAGIC}{VERSION}"));
    writer.line(format_args!(
        "fleet {} {} {} {}",
        roster.origin, roster.stamp_offset, roster.step, roster.revision
    ));
    writer.history("steady", &roster.history);
    match &roster.stage {
        Stage::Steady => {}
        Stage::Proposed(list) => writer.line(format_args!("proposed {list}")),
        Stage::Objected(list, why) => writer.line(format_args!("objected {list} {why}")),
        Stage::Announced(next) => writer.history("announced", next),
        Stage::Frozen(next) => writer.history("frozen", next),
    }
    writer.line(format_args!("end"));
    writer.text
}

impl<'r> Writer<'r> {
    fn line(&mut self, line: std::fmt::Arguments<'_>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "{line}");
    }

    fn history(&mut self, stage: &str, history: &'r History) {
        for layout in &history.layouts {
            let list = self.list(&layout.list);
            let replaced = (layout.replaced.iter())
                .map(|(id, it)| format!("{}:{}:{}", self.server(id), it.from, it.to));
            let replaced = joined(replaced);
            let (window, closed) = match &layout.handover {
                Some(it) => (it.window.as_millis().to_string(), self.ids(&it.closed)),
                None => (NONE.into(), NONE.into()),
            };
            let number = layout.number;
            self.line(format_args!(
                "layout {number} {list} {replaced} {window} {closed}"
            ));
        }
        self.line(format_args!("{stage} {}", history.oldest_known));
    }

    fn list(&mut self, list: &'r ServerList) -> usize {
        if let Some(position) = self.lists.get(&list.digest) {
            return *position;
        }
        let members = list.members.iter().map(|member| {
            let (mark, server) = (
                if member.is_named { "n" } else { "" },
                self.server(&member.id),
            );
            match member.weight {
                1 => format!("{mark}{server}"),
                weight => format!("{mark}{server}:{weight}"),
            }
        });
        let members = members.collect::<Vec<_>>().join(",");
        let tag = list.hash_tag.map_or(NONE.into(), |tag| tag.to_string());
        self.line(format_args!("list {members} {tag} {}", list.scheme));
        self.lists.insert(list.digest, self.lists.len());
        self.lists.len() - 1
    }

    fn ids(&mut self, ids: &'r BTreeSet<Id>) -> String {
        joined(ids.iter().map(|id| self.server(id).to_string()))
    }

    fn server(&mut self, id: &'r str) -> usize {
        let next = self.servers.len();
        let position = *self.servers.entry(id).or_insert(next);
        if position == next {
            self.line(format_args!("server {id}"));
        }
        position
    }
}

fn joined(entries: impl Iterator<Item = String>) -> String {
    let entries = Vec::from_iter(entries);
    match entries.is_empty() {
        true => NONE.into(),
        false => entries.join(","),
    }
}

#[derive(Default)]
struct Reader {
    servers: Vec<Id>,
    lists: Vec<Arc<ServerList>>,
    layouts: Vec<NumberedLayout>,
}

fn read(body: &str) -> Option<Roster> {
    let mut lines = body.strip_suffix("\nend\n")?.split('\n');
    let [origin, stamp_offset, step, revision] = words(lines.next()?.strip_prefix("fleet ")?)?;
    let (mut reader, mut history, mut stage) = (Reader::default(), None, Stage::Steady);
    for line in lines {
        if stage != Stage::Steady || line.contains(char::is_control) {
            return None;
        }
        match (line.split_once(' ')?, &history) {
            (("server", id), _) => reader.servers.push(id.into()),
            (("list", rest), _) => reader.list(rest)?,
            (("layout", rest), _) => reader.layout(rest)?,
            (("steady", oldest), None) => history = Some(reader.history(oldest)?),
            (("proposed", list), Some(_)) => stage = Stage::Proposed(list.parse().ok()?),
            (("objected", rest), Some(_)) => {
                let [list, why] = words(rest)?;
                stage = Stage::Objected(list.parse().ok()?, why.into());
            }
            (("announced", oldest), Some(_)) => stage = Stage::Announced(reader.history(oldest)?),
            (("frozen", oldest), Some(_)) => stage = Stage::Frozen(reader.history(oldest)?),
            _ => return None,
        }
    }
    let roster = Roster {
        origin: origin.parse().ok()?,
        stamp_offset: stamp_offset.parse().ok()?,
        step: count(step)?,
        revision: count(revision)?,
        history: history?,
        stage,
    };
    let now = roster.history.in_force().number;
    let follows = |next: &History| (now..=now + 1).contains(&next.in_force().number);
    (reader.layouts.is_empty() && roster.next().is_none_or(follows)).then_some(roster)
}

impl Reader {
    fn list(&mut self, line: &str) -> Option<()> {
        let [members, tag, scheme] = words(line)?;
        let member = |text: &str| {
            let (server, weight) = text.split_once(':').unwrap_or((text, "1"));
            Some(Member {
                id: self.server(server.strip_prefix('n').unwrap_or(server))?,
                is_named: server.starts_with('n'),
                weight: weight
                    .parse()
                    .ok()
                    .filter(|it| (1..=MAX_WEIGHT).contains(it))?,
            })
        };
        let members: Vec<Member> = members.split(',').map(member).collect::<Option<_>>()?;
        let mut distinct = HashSet::new();
        if members.len() > MAX_SERVERS
            || self.lists.len() > MAX_LAYOUTS
            || !members
                .iter()
                .all(|member| distinct.insert(member.id.clone()))
        {
            return None;
        }
        let list = ServerList::new(scheme.into(), optional(tag)?, members);
        self.lists.push(Arc::new(list));
        Some(())
    }

    fn layout(&mut self, line: &str) -> Option<()> {
        let [number, list, replaced, window, closed] = words(line)?;
        let closed = self.ids(closed)?;
        let layout = NumberedLayout {
            number: count(number)?,
            list: self.lists.get(list.parse::<usize>().ok()?)?.clone(),
            replaced: self.replacements(replaced)?,
            handover: optional::<u32>(window)?.map(|millis| Handover {
                window: Duration::from_millis(millis.into()),
                closed,
            }),
        };
        let rises = self
            .layouts
            .last()
            .is_none_or(|last| last.number < layout.number);
        self.layouts.push(layout);
        (rises && self.layouts.len() <= MAX_LAYOUTS).then_some(())
    }

    fn history(&mut self, oldest_known: &str) -> Option<History> {
        let (layouts, oldest_known) = (std::mem::take(&mut self.layouts), count(oldest_known)?);
        let is_sound =
            oldest_known <= layouts.first()?.number && layouts.last()?.handover.is_none();
        is_sound.then_some(History {
            layouts,
            oldest_known,
        })
    }

    fn ids(&self, text: &str) -> Option<BTreeSet<Id>> {
        let positions = text.split(',').filter(|_| text != NONE);
        positions.map(|position| self.server(position)).collect()
    }

    fn replacements(&self, text: &str) -> Option<BTreeMap<Id, Replacement>> {
        let replacement = |text: &str| {
            let (position, hashes) = text.split_once(':')?;
            let (from, to) = hashes.split_once(':')?;
            let (from, to) = (from.parse().ok()?, to.parse().ok()?);
            Some((self.server(position)?, Replacement { from, to }))
        };
        let entries = text.split(',').filter(|_| text != NONE);
        entries.map(replacement).collect()
    }

    fn server(&self, position: &str) -> Option<Id> {
        let id = self.servers.get(position.parse::<usize>().ok()?)?;
        // A list is hashed and compared id by id, so a long one would be paid for many times.
        (1..=1024).contains(&id.len()).then(|| id.clone())
    }
}

/// The last word is the rest of the line.
fn words<const N: usize>(line: &str) -> Option<[&str; N]> {
    line.splitn(N, ' ').collect::<Vec<_>>().try_into().ok()
}

fn count(text: &str) -> Option<u64> {
    text.parse().ok().filter(|count| *count <= MAX_COUNT)
}

fn optional<T: FromStr>(text: &str) -> Option<Option<T>> {
    match text {
        NONE => Some(None),
        _ => text.parse().ok().map(Some),
    }
}

#[cfg(test)]
mod tests;
