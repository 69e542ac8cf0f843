//! The answers of a call that writes to many keys or servers.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::ServerReply;
use crate::error::{Error, Result};

/// An answer for each key or server, in order. It derefs to a `Vec`, and unlike one it cannot be
/// ignored without a warning.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let stub = memshard_stub::Stub::start().await?;
/// # let cache = memshard::Client::connect([stub.address()]).await?;
/// # use memshard::Ttl;
/// let stored = cache.set_many([("a", 1), ("no spaces", 2)], Ttl::secs(60)).await;
/// assert!(stored[0].is_ok());
/// assert_eq!(stored.first_error().unwrap().kind(), memshard::ErrorKind::InvalidKey);
///
/// let existed: Vec<bool> = cache.delete_many(["a", "b"]).await.into_result()?;
/// assert_eq!(existed, [true, false]);
/// # Ok(()) }
/// ```
///
/// ```compile_fail
/// #[deny(unused_must_use)]
/// async fn careless(cache: &memshard::Client) {
///     cache.delete_many(["a", "b"]).await;
/// }
/// ```
#[derive(Clone)]
#[must_use = "any of these may be an error: `into_result()` gives the first"]
pub struct Results<T>(pub(super) Vec<T>);

impl<T> Results<T> {
    /// The answers, failed or not.
    pub fn into_vec(self) -> Vec<T> {
        self.0
    }
}

impl<T> Results<Result<T>> {
    /// The error of the first key that failed.
    pub fn first_error(&self) -> Option<&Error> {
        self.iter().find_map(|result| result.as_ref().err())
    }

    /// Every key's answer, or the first error. The other keys were written all the same.
    pub fn into_result(self) -> Result<Vec<T>> {
        self.into_iter().collect()
    }
}

impl<T> Results<ServerReply<T>> {
    /// The error of the first server that failed.
    pub fn first_error(&self) -> Option<&Error> {
        self.iter().find_map(|reply| reply.result.as_ref().err())
    }

    /// Every server's answer, or the first error.
    pub fn into_result(self) -> Result<Vec<T>> {
        self.into_iter().map(|reply| reply.result).collect()
    }
}

impl<T> Deref for Results<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Results<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> AsRef<[T]> for Results<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

impl<T> From<Results<T>> for Vec<T> {
    fn from(results: Results<T>) -> Vec<T> {
        results.0
    }
}

impl<T> FromIterator<T> for Results<T> {
    fn from_iter<I: IntoIterator<Item = T>>(answers: I) -> Results<T> {
        Results(Vec::from_iter(answers))
    }
}

impl<T> IntoIterator for Results<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a Results<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<'a, T> IntoIterator for &'a mut Results<T> {
    type Item = &'a mut T;
    type IntoIter = std::slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter_mut()
    }
}

impl<T: fmt::Debug> fmt::Debug for Results<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
