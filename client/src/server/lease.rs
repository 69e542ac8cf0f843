//! Replies as the layers above see them: a lease that was won gives itself back.

use crate::error::Result;
use crate::wire;

pub(crate) type Reply = wire::Reply<Lease>;
pub(crate) type Found = wire::Found<Lease>;
pub(crate) type Outcome = Result<Reply>;

type GiveBack = Box<dyn FnOnce() + Send + Sync>;

/// The right to load an item. Dropping it gives the right back, so a caller that fails, panics
/// or is cancelled at any point leaves nobody waiting.
#[derive(Default)]
pub(crate) struct Lease(Box<Option<GiveBack>>);

impl Lease {
    pub fn new(give_back: impl FnOnce() + Send + Sync + 'static) -> Lease {
        Lease(Box::new(Some(Box::new(give_back))))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(give_back) = self.0.take() {
            give_back();
        }
    }
}

impl Found {
    /// The item has been replaced or deleted, so there is nothing to give back.
    pub fn spend_lease(&mut self) {
        if let Some(mut lease) = self.lease.take() {
            *lease.0 = None;
        }
    }
}
