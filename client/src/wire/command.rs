//! What the client can ask of a server.

use super::{Outcome, Reply};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::value::Raw;

/// A CAS token, good only on the server process that issued it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    pub cas: u64,
    pub origin: u64,
}

/// The CAS up to which the items of one run of a server are leftovers. The default has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Level {
    pub cas: u64,
    pub origin: u64,
}

impl Level {
    #[inline]
    pub fn is_set(self) -> bool {
        self.cas > 0
    }

    #[inline]
    pub fn hides(self, token: Token) -> bool {
        self.is_set() && token.origin == self.origin && token.cas <= self.cas
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    /// Overwrites a value that the caller read.
    Cas(Token),
    /// As `Cas`, but nothing becomes out of date if it fails.
    Fill(Token),
}

/// Without leases, the reads become `gets`, `Touch` a classic `touch`, and `Invalidate` a delete.
#[derive(Clone)]
pub(crate) enum Command {
    /// The value and flags, on a line shared with other gets.
    Get,
    /// The value and all that the server knows of it.
    GetItem,
    /// `GetItem` without the value.
    GetMetadata,
    /// `GetItem`, leaving a placeholder on a miss.
    Lease {
        exptime: u32,
    },
    /// `GetItem`, claiming the reload if fewer seconds than this remain.
    Refresh {
        within: u32,
    },
    /// Sets a new lifetime and reports the old one.
    Touch {
        exptime: u32,
        with_value: bool,
    },
    Store {
        mode: Mode,
        raw: Raw,
        exptime: u32,
    },
    Count {
        delta: u64,
        down: bool,
    },
    /// Deletes, and reports what was there.
    GetAndDelete,
    /// Deletes.
    Delete,
    /// Deletes one version of an item.
    DeleteIf(Token),
    /// Marks the item stale.
    Invalidate {
        exptime: u32,
    },
    /// Offers a stale item's reload to the next reader again.
    InvalidateIf(Token),
    /// Reads the server's CAS counter by storing an item that has already expired.
    ReadCounter,
}

impl Command {
    /// Changes no value.
    #[inline]
    pub fn is_read(&self) -> bool {
        use Command::*;
        matches!(
            self,
            Get | GetItem | GetMetadata | Lease { .. } | Refresh { .. }
        )
    }

    /// Has the same result whatever the server held.
    #[inline]
    pub fn is_blind(&self) -> bool {
        use Command::*;
        matches!(
            self,
            GetAndDelete
                | Delete
                | Store {
                    mode: Mode::Set,
                    ..
                }
        )
    }

    /// Makes the stored value out of date even if it fails. A failed `add`, `incr`, `append` or
    /// `touch` does not: deleting after one would free another process's lock or counter.
    pub fn supersedes(&self) -> bool {
        self.is_blind()
            || matches!(
                self,
                Command::Invalidate { .. }
                    | Command::Store {
                        mode: Mode::Replace | Mode::Cas(_),
                        ..
                    }
            )
    }

    pub fn token(&self) -> Option<Token> {
        match self {
            Command::Store {
                mode: Mode::Cas(token) | Mode::Fill(token),
                ..
            }
            | Command::DeleteIf(token)
            | Command::InvalidateIf(token) => Some(*token),
            _ => None,
        }
    }

    #[inline]
    pub fn value_len(&self) -> usize {
        match self {
            Command::Store { raw, .. } => raw.bytes.len(),
            _ => 0,
        }
    }
}

/// How an op was written, which tells the decoder what to expect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sent {
    No,
    /// One key of a `get` line, with more after it.
    InLine,
    EndsLine,
    Classic,
    Meta {
        opaque: u16,
    },
}

/// One command for one key. It travels to a server and comes back with its outcome.
pub(crate) struct Op {
    pub key: Key,
    pub command: Command,
    pub outcome: Option<Outcome>,
    pub sent: Sent,
    /// Its place in the caller's batch.
    pub position: usize,
    /// The index of the server that routing chose.
    pub owner: u32,
    /// If there is one, a `Get` asks for the CAS.
    pub floor: Level,
    /// Its key is moving, so a miss is not the last word.
    pub tentative: bool,
    /// One command was tried and did not settle it.
    pub needs_aid: bool,
    /// Its caller has asked before, so it is no further hit or miss.
    pub is_repeat: bool,
}

impl Op {
    #[inline]
    pub fn new(key: Key, command: Command) -> Op {
        Op::at(0, key, command)
    }

    #[inline]
    pub fn at(position: usize, key: Key, command: Command) -> Op {
        Op {
            key,
            command,
            outcome: None,
            sent: Sent::No,
            position,
            owner: 0,
            floor: Level::default(),
            tentative: false,
            needs_aid: false,
            is_repeat: false,
        }
    }

    /// Makes the op ready to be sent again.
    pub fn reset(&mut self) {
        self.outcome = None;
        self.sent = Sent::No;
    }

    /// Only a runtime that is shutting down leaves an op without an outcome.
    #[inline]
    pub fn take_outcome(&mut self) -> Result<Reply> {
        self.outcome.take().unwrap_or_else(|| Err(Error::closed()))
    }
}
