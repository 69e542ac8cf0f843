//! Commands to bytes and bytes to replies. No I/O.

mod command;
mod decode;
mod encode;
mod inbox;
mod outbox;
mod reply;
#[cfg(test)]
mod tests;

pub(crate) use command::{Command, Mode, Op, Sent, Token};
pub(crate) use decode::{Decoder, Step};
pub(crate) use encode::Encoder;
pub(crate) use inbox::Inbox;
pub(crate) use outbox::Outbox;
pub(crate) use reply::{Found, Reply, Usage};

type Outcome = crate::error::Result<Reply<()>>;

/// The largest item that any memcached can be configured to hold.
pub(crate) const MAX_VALUE_LEN: usize = 1 << 30;

/// What the other end of a connection can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dialect {
    /// It answered `mn`. Otherwise it is taken for a proxy, where one key can fail by itself
    /// and must not share a line with others.
    pub meta: bool,
    /// It has current meta commands and CAS, which leases and the roster need.
    pub leases: bool,
    /// Its statistics count every client that can reach its items, as a proxy's do not.
    pub usage: bool,
    pub item_limit: usize,
}

impl Dialect {
    pub const CLASSIC: Dialect = Dialect {
        meta: false,
        leases: false,
        usage: false,
        item_limit: MAX_VALUE_LEN,
    };

    pub const MODERN: Dialect = Dialect {
        meta: true,
        leases: true,
        usage: false,
        item_limit: MAX_VALUE_LEN,
    };
}
