//! Missed writes as they are stored on other servers. This is a stored format, specified in
//! docs/roster.md, and what is read here is input from outside.

use std::collections::BTreeSet;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use crate::fleet::server_list::Id;
use crate::key::Key;
use crate::server::Batch;

/// The keys of one fleet's items.
#[derive(Clone)]
pub(crate) struct Names {
    pub roster: Key,
    pub index: Key,
    fleet: u64,
}

impl Names {
    pub fn of_fleet(name: &str) -> Names {
        let fleet = xxh3_64(name.as_bytes());
        Names {
            roster: Key::own(format_args!("roster:{name}")),
            index: Key::own(format_args!("missed:{fleet:x}")),
            fleet,
        }
    }

    pub(super) fn notes(&self, server: u64) -> Key {
        Key::own(format_args!("missed:{:x}:{server:x}", self.fleet))
    }
}

pub(super) fn server_hash(id: &Id) -> u64 {
    xxh3_64(id.as_bytes())
}

/// A line of the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    pub server: u64,
    /// It has missed too many writes to list. The roster is to void its items under this number.
    pub void: Option<u32>,
}

pub(super) fn write_index(lines: impl IntoIterator<Item = Line>) -> Bytes {
    let line = |line: Line| match line.void {
        Some(number) => format!("{:x} {number:x}\n", line.server),
        None => format!("{:x}\n", line.server),
    };
    String::from_iter(lines.into_iter().map(line)).into()
}

pub(super) fn read_index(text: &[u8]) -> BTreeSet<Line> {
    let line = |line: &str| {
        let mut words = line.split(' ');
        let server = u64::from_str_radix(words.next()?, 16).ok()?;
        let void = words.next().map(|word| u32::from_str_radix(word, 16));
        let void = void.transpose().ok()?;
        Some(Line { server, void })
    };
    let text = String::from_utf8_lossy(text);
    text.lines().filter_map(line).collect()
}

pub(super) fn write_batch(batch: &Batch) -> Bytes {
    let mut text = format!("{:x}", batch.id).into_bytes();
    for key in &batch.keys {
        text.push(b' ');
        text.extend_from_slice(key.bytes());
    }
    text.push(b'\n');
    text.into()
}

pub(super) fn read_batches(text: &[u8]) -> Vec<Batch> {
    let batch = |line: &[u8]| {
        let mut words = line.split(|byte| *byte == b' ');
        let id = u64::from_str_radix(str::from_utf8(words.next()?).ok()?, 16).ok()?;
        let keys = words.filter_map(|word| Key::new(b"", word).ok());
        let keys = keys.filter(|key| !key.is_own()).collect();
        Some(Batch { id, keys })
    };
    let lines = text.split(|byte| *byte == b'\n');
    lines.filter_map(batch).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_is_frozen() {
        let lines = read_index(b"1f\n1f 2a\nnonsense\n1f\n");
        assert_eq!(write_index(lines), "1f\n1f 2a\n");
        let batches = read_batches(b"7b a b:\xff\nzz c\n1 c\rflush_all memshard:own:roster:x d\n");
        let written = Vec::from_iter(batches.iter().map(write_batch));
        assert_eq!(written, [&b"7b a b:\xff\n"[..], b"1 d\n"]);
        let notes = Names::of_fleet("default").notes(0x1f).to_string();
        let fleet = xxh3_64(b"default");
        assert_eq!(notes, format!("memshard:own:missed:{fleet:x}:1f"));
    }
}
