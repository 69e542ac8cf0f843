//! The error of a fetch: the loader's, or the client's.

use std::any::Any;
use std::error::Error as StdError;
use std::{fmt, io};

use crate::error::{BoxError, Error};

/// Why [`Client::fetch`](crate::Client::fetch) has no value. A failing server is never the reason.
///
/// It shows the message and the `source()` of the error inside. So that `?` works with any loader,
/// `E` need not implement `Error`, and a loader's source is therefore found only in a boxed error,
/// an `io::Error` or this crate's own. [`into_error`](Self::into_error) keeps that of any type.
#[derive(Debug)]
pub enum FetchError<E> {
    /// The error of this caller's own loader.
    Load(E),
    /// The key is invalid, the value does not encode, or the client is closed. New causes come as
    /// new [kinds](Error::kind).
    Cache(Error),
}

impl<E> FetchError<E> {
    /// Converts the error inside, whichever it is, and so keeps its type and its sources. `U` may
    /// be [`BoxError`], `anyhow::Error` or an enum of the application's.
    ///
    /// ```
    /// use memshard::{BoxError, FetchError};
    ///
    /// let failed = FetchError::Load(std::fmt::Error);
    /// assert!(failed.into_error::<BoxError>().is::<std::fmt::Error>());
    /// ```
    pub fn into_error<U: From<E> + From<Error>>(self) -> U {
        match self {
            FetchError::Load(error) => error.into(),
            FetchError::Cache(error) => error.into(),
        }
    }
}

impl<E> From<Error> for FetchError<E> {
    fn from(error: Error) -> FetchError<E> {
        FetchError::Cache(error)
    }
}

impl<E: fmt::Display> fmt::Display for FetchError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            FetchError::Load(error) => error.fmt(f),
            FetchError::Cache(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display + 'static> StdError for FetchError<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            FetchError::Load(error) => source_of(error),
            FetchError::Cache(error) => error.source(),
        }
    }
}

/// Rust allows no second impl for `E: Error` beside one that covers boxed errors.
fn source_of(error: &dyn Any) -> Option<&(dyn StdError + 'static)> {
    if let Some(error) = error.downcast_ref::<BoxError>() {
        error.source()
    } else if let Some(error) = error.downcast_ref::<Box<dyn StdError>>() {
        error.source()
    } else if let Some(error) = error.downcast_ref::<io::Error>() {
        error.source()
    } else {
        error.downcast_ref::<Error>()?.source()
    }
}
