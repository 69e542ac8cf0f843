//! Commands to bytes and bytes to replies. No I/O.

mod command;
mod decode;
mod encode;
mod inbox;
mod outbox;
mod reply;
#[cfg(test)]
mod tests;

pub(crate) use command::{Command, Level, Mode, Op, Sent, Token};
pub(crate) use decode::{Decoder, Step};
pub(crate) use encode::Encoder;
pub(crate) use inbox::Inbox;
pub(crate) use outbox::Outbox;
pub(crate) use reply::{Found, Outcome, Reply};

/// The largest item that any memcached can be configured to hold.
pub(crate) const MAX_VALUE_LEN: usize = 1 << 30;

/// What the other end of a connection can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dialect {
    /// It answered `mn`. Otherwise it is taken for a proxy, where one key can fail by itself
    /// and must not share a line with others.
    pub meta: bool,
    /// It has current meta commands and CAS, which leases and floors need.
    pub leases: bool,
    pub item_limit: usize,
}

impl Dialect {
    pub const CLASSIC: Dialect = Dialect {
        meta: false,
        leases: false,
        item_limit: MAX_VALUE_LEN,
    };

    pub const MODERN: Dialect = Dialect {
        meta: true,
        leases: true,
        item_limit: MAX_VALUE_LEN,
    };
}
