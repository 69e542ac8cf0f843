//! A loader's answer, with how long to keep it.

use super::Freshness;
use crate::ttl::Ttl;

/// What the loader of [`Client::fetch_with`](crate::Client::fetch_with) found, and how long to
/// keep it. An `Option` converts into one, which is kept as the [`Freshness`] says.
///
/// ```
/// use memshard::{Loaded, Ttl};
///
/// let usual = Loaded::new("a row");
/// let expires_soon = Loaded::new("a token").ttl(Ttl::secs(5));
/// let incomplete = Loaded::new("half a page").uncached();
/// let no_such_row = Loaded::<String>::absent(Ttl::secs(30));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Loaded<T> {
    pub(super) value: Option<T>,
    keep: Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Keep {
    AsUsual,
    For(Ttl),
    No,
}

impl<T> Loaded<T> {
    /// A value, kept for the fetch's TTL.
    pub fn new(value: T) -> Loaded<T> {
        Some(value).into()
    }

    /// The row does not exist. For `ttl`, or until the key is written or deleted, fetches answer
    /// `None` without loading. To every other verb the key is a miss.
    pub fn absent(ttl: impl Into<Ttl>) -> Loaded<T> {
        Loaded::from(None).ttl(ttl)
    }

    /// Keeps the answer for `ttl` instead.
    pub fn ttl(self, ttl: impl Into<Ttl>) -> Loaded<T> {
        let keep = Keep::For(ttl.into());
        Loaded { keep, ..self }
    }

    /// Does not store the answer, and deletes the value that it was to refresh. Callers in this
    /// process that wait for the load still get it.
    pub fn uncached(self) -> Loaded<T> {
        let keep = Keep::No;
        Loaded { keep, ..self }
    }

    /// `None` if it is not to be stored.
    pub(super) fn lifetime(&self, freshness: &Freshness) -> Option<Ttl> {
        match self.keep {
            Keep::AsUsual if self.value.is_some() => Some(freshness.ttl),
            Keep::AsUsual => freshness.absent_for,
            Keep::For(ttl) => Some(ttl),
            Keep::No => None,
        }
    }
}

impl<T> From<Option<T>> for Loaded<T> {
    fn from(value: Option<T>) -> Loaded<T> {
        let keep = Keep::AsUsual;
        Loaded { value, keep }
    }
}
