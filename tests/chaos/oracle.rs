//! Knows which values a read may return.
//!
//! Each key has a version, as a row in a database would. A writer raises it and then sets or
//! deletes the key. Once that call has returned, with success or not, lower versions are stale.

use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::membership::Membership;

pub const KEYS: usize = 1000;

pub struct Oracle {
    rows: Vec<Row>,
    pub seen: Seen,
}

#[derive(Default)]
struct Row {
    name: String,
    version: AtomicU64,
    oldest_allowed: AtomicU64,
    /// Only for the message about a stale value.
    last_failed: AtomicU64,
    /// One writer at a time, or the versions would not say which write came last.
    being_written: AtomicBool,
}

impl Default for Oracle {
    fn default() -> Oracle {
        let row = |name| Row {
            name,
            ..Row::default()
        };
        Oracle {
            rows: memshard_tests::keys(KEYS).into_iter().map(row).collect(),
            seen: Seen::default(),
        }
    }
}

impl Oracle {
    /// Call this before the read starts.
    pub fn begin_reads(&self, keys: &[usize]) -> Vec<Read<'_>> {
        let read = |&key: &usize| Read {
            row: &self.rows[key],
            oldest_allowed: self.rows[key].oldest_allowed.load(SeqCst),
        };
        keys.iter().map(read).collect()
    }

    /// Leaves out the keys that are being written.
    pub fn begin_writes(&self, keys: &[usize]) -> Vec<Write<'_>> {
        let rows = keys.iter().map(|&key| &self.rows[key]);
        rows.filter(|row| !row.being_written.swap(true, SeqCst))
            .map(|row| Write {
                row,
                version: row.version.fetch_add(1, SeqCst) + 1,
            })
            .collect()
    }
}

#[derive(Clone, Copy)]
pub struct Read<'a> {
    row: &'a Row,
    oldest_allowed: u64,
}

impl AsRef<[u8]> for Read<'_> {
    fn as_ref(&self) -> &[u8] {
        self.row.name.as_bytes()
    }
}

impl Read<'_> {
    /// What a loader finds in the database now.
    pub fn load(&self) -> String {
        value(&self.row.name, self.row.version.load(SeqCst))
    }

    pub fn check(&self, found: &str) {
        let (name, oldest) = (&self.row.name, self.oldest_allowed);
        let mut words = found.split(' ');
        assert_eq!(words.next(), Some(&**name), "a value of another key");
        let version = words.next().and_then(|word| word.parse().ok());
        let version = version.unwrap_or_else(|| panic!("{name} is torn: {found:.80}"));
        assert!(found == value(name, version), "{name} is torn: {found:.80}");
        assert!(
            version >= oldest,
            "{name} is stale: version {version} after the write of {oldest} (last failed: {})",
            self.row.last_failed.load(SeqCst)
        );
    }
}

/// Dropping it unanswered stands for a cancelled write, which promises nothing.
pub struct Write<'a> {
    row: &'a Row,
    version: u64,
}

impl Write<'_> {
    pub fn name(&self) -> &str {
        &self.row.name
    }

    pub fn value(&self) -> String {
        value(&self.row.name, self.version)
    }

    pub fn answered(self, result: &memshard::Result<()>) {
        if result.is_err() {
            self.row.last_failed.store(self.version, SeqCst);
        }
        self.row.oldest_allowed.store(self.version, SeqCst);
    }
}

impl Drop for Write<'_> {
    fn drop(&mut self) {
        self.row.being_written.store(false, SeqCst);
    }
}

/// Every part of a value names its key and version, and those two fix its length.
pub fn value(name: &str, version: u64) -> String {
    let unit = format!("{name} {version} \r\nEND\r\n");
    let mix = unit.bytes().fold(0u64, |sum, byte| {
        sum.wrapping_mul(131).wrapping_add(byte.into())
    });
    unit.repeat(match mix % 499 {
        0 => 3000,
        1..10 => 200,
        other => 1 + other as usize % 8,
    })
}

/// Counts that show whether a run tested anything.
#[derive(Default)]
pub struct Seen {
    pub calls: AtomicU64,
    pub hits: AtomicU64,
    pub loads: AtomicU64,
    pub failed_reads: AtomicU64,
    pub failed_writes: AtomicU64,
    pub cancelled: AtomicU64,
    pub faults: AtomicU64,
    pub changes: AtomicU64,
    pub slowest_call_ms: AtomicU64,
    pub slowest_fetch_ms: AtomicU64,
}

impl Seen {
    fn counts(&self) -> [(&str, u64); 10] {
        [
            ("calls", &self.calls),
            ("hits", &self.hits),
            ("loads", &self.loads),
            ("failed reads", &self.failed_reads),
            ("failed writes", &self.failed_writes),
            ("cancelled", &self.cancelled),
            ("faults", &self.faults),
            ("changes", &self.changes),
            ("ms for the slowest call", &self.slowest_call_ms),
            ("ms for the slowest fetch", &self.slowest_fetch_ms),
        ]
        .map(|(name, count)| (name, count.load(Relaxed)))
    }

    pub fn assert_eventful(&self, membership: Membership) {
        for (name, count) in self.counts() {
            let is_optional = name == "changes" && membership == Membership::Fixed;
            assert!(count > 0 || is_optional, "no {name}: {self}");
        }
        let (calls, hits) = (self.calls.load(Relaxed), self.hits.load(Relaxed));
        assert!(hits >= calls / 20, "too few hits: {self}");
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.counts().map(|(name, count)| format!("{count} {name}"));
        f.write_str(&counts.join(", "))
    }
}
