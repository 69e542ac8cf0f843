//! What a server can answer.

use super::Token;
use crate::error::Result;
use crate::ttl::Ttl;
use crate::value::Raw;

pub(crate) type Outcome = Result<Reply>;

pub(crate) enum Reply {
    Miss,
    Found(Found),
    Done,
    /// The condition of a store was not met.
    Refused,
    Number(u64),
    NotNumeric,
    /// Not sent, because the server list changed after the op was routed.
    Rerouted,
}

/// An item, or the placeholder of a lease.
pub(crate) struct Found {
    pub raw: Raw,
    pub token: Token,
    /// The stored length, known even when the value was not asked for.
    pub len: u32,
    /// Seconds left, -1 for no expiry; `None` after a classic read.
    pub seconds_left: Option<i32>,
    pub stale: bool,
    /// Someone, perhaps this caller, holds the right to load it.
    pub leased: bool,
    /// This caller holds that right.
    pub claim: Option<Box<Claim>>,
    /// An empty hit of a classic read, which may be a placeholder.
    pub ambiguous: bool,
}

impl Found {
    #[inline]
    pub fn is_placeholder(&self) -> bool {
        self.len == 0 && (self.leased || self.stale)
    }

    /// Neither a placeholder nor invalidated.
    #[inline]
    pub fn is_current(&self) -> bool {
        !self.stale && !self.is_placeholder()
    }

    pub fn ttl(&self) -> Option<Ttl> {
        self.seconds_left
            .map(|left| u64::try_from(left).map_or(Ttl::NEVER, Ttl::secs))
    }

    /// The lease was used up, so there is nothing to give back.
    pub fn spend_claim(&mut self) {
        if let Some(mut claim) = self.claim.take() {
            claim.give_back = None;
        }
    }
}

/// The right to load an item. Dropping it gives the right back, so a caller that fails, panics
/// or is cancelled at any point leaves nobody waiting.
#[derive(Default)]
pub(crate) struct Claim {
    pub give_back: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(give_back) = self.give_back.take() {
            give_back();
        }
    }
}
