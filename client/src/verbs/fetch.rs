//! Get or load, with one load however many callers miss.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use super::loading::Loading;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::server::{Found, Outcome, Reply};
use crate::ttl::{Ttl, whole_seconds};
use crate::value::{self, Decode, Encode, Raw};
use crate::wire::Command;

/// How [`Client::fetch`] keeps a value fresh. A [`Ttl`] converts into one.
///
/// ```
/// use memshard::{Freshness, Ttl};
/// use std::time::Duration;
///
/// let report = Freshness::from(Ttl::secs(3600))
///     .refresh_ahead(Duration::from_secs(60))
///     .lease(Duration::from_secs(120));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Freshness {
    pub(super) ttl: Ttl,
    pub(super) lease: Duration,
    refresh_ahead: u64,
}

impl From<Ttl> for Freshness {
    fn from(ttl: Ttl) -> Freshness {
        Freshness {
            ttl,
            lease: Duration::from_secs(10),
            refresh_ahead: 0,
        }
    }
}

impl From<Duration> for Freshness {
    fn from(lifetime: Duration) -> Freshness {
        Ttl::from(lifetime).into()
    }
}

impl Freshness {
    /// Has one caller reload the value when less than `time` of its life is left, while the
    /// others still get it from the cache. If that load fails, its caller gets the cached value
    /// too. A `time` as long as the TTL counts as half of it. Empty values are not refreshed.
    #[must_use]
    pub fn refresh_ahead(self, time: Duration) -> Freshness {
        let seconds = whole_seconds(time);
        let ttl = self.ttl.remaining_secs().unwrap_or(0);
        Freshness {
            refresh_ahead: if seconds < ttl { seconds } else { ttl / 2 },
            ..self
        }
    }

    /// How long a load may take before another caller takes over, and so how long a crashed
    /// process holds up the rest. The value of a slower load is returned but not stored. The
    /// default is 10 seconds, and the range one second to a day. A waiter goes by its own
    /// setting, so give every fetch of a key the same.
    #[must_use]
    pub fn lease(self, time: Duration) -> Freshness {
        Freshness {
            lease: time.clamp(Duration::from_secs(1), Duration::from_secs(86_400)),
            ..self
        }
    }

    #[inline]
    pub(super) fn lease_command(&self) -> Command {
        // The server's clock may take the first second away.
        Command::Lease {
            exptime: whole_seconds(self.lease) as u32 + 1,
        }
    }

    /// The command that claims the refresh of `found`, if one is due. An empty value that is
    /// claimed would look like a placeholder.
    #[inline]
    pub(super) fn refresh_command(&self, found: &Found) -> Option<Command> {
        let is_due = u64::try_from(found.seconds_left?).is_ok_and(|left| left < self.refresh_ahead);
        let within = self.refresh_ahead.min(30 * 86_400) as u32;
        (is_due && !found.leased && found.len > 0).then_some(Command::Refresh { within })
    }
}

/// Why [`Client::fetch`] has no value. A failing server is never the reason.
#[derive(Debug)]
pub enum FetchError<E> {
    /// The loader's own error.
    Load(E),
    /// The key is invalid, the value does not encode or decode, or the client is closed.
    Cache(Error),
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

impl<E: fmt::Debug + fmt::Display> std::error::Error for FetchError<E> {}

impl Client {
    /// Reads a value, and on a miss loads and stores it. One caller loads, across tasks and
    /// processes, and the others wait for its value.
    ///
    /// - A set or delete during the load wins: the loaded value is returned but not stored.
    /// - If the loader fails, panics or is cancelled, a waiting caller takes over.
    /// - If the server is down or has no meta commands, each process loads once.
    /// - During the load, clients in other languages read the key as an empty value.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// async fn render() -> std::io::Result<String> {
    ///     Ok("<h1>Hello</h1>".to_owned())
    /// }
    ///
    /// let page: String = cache.fetch("page", Ttl::secs(60), render).await?;
    /// assert_eq!(cache.get("page").await?, Some(page));
    /// # Ok(()) }
    /// ```
    pub async fn fetch<T, E, F>(
        &self,
        key: impl AsRef<[u8]>,
        freshness: impl Into<Freshness>,
        loader: impl FnOnce() -> F,
    ) -> Result<T, FetchError<E>>
    where
        T: Encode + Decode,
        F: Future<Output = Result<T, E>>,
    {
        let freshness = freshness.into();
        let interpret = |key: &Key, outcome| match outcome {
            Ok(Reply::Found(found))
                if found.lease.is_none()
                    && !found.is_placeholder()
                    && freshness.refresh_command(&found).is_none() =>
            {
                self.decode(key, found.raw).map(Ok)
            }
            outcome => Ok(Err(Box::new((key.clone(), outcome)))),
        };
        let key = self.key(key)?;
        let _open = self.shared.router.hold_open();
        match self
            .shared
            .router
            .run_then(key, freshness.lease_command(), self.deadline(), interpret)
            .await?
        {
            Ok(hit) => Ok(hit),
            Err(miss) => Box::pin(self.load_one(*miss, freshness, loader)).await,
        }
    }

    async fn load_one<T, E, F>(
        &self,
        (key, outcome): (Key, Outcome),
        freshness: Freshness,
        loader: impl FnOnce() -> F,
    ) -> Result<T, FetchError<E>>
    where
        T: Encode + Decode,
        F: Future<Output = Result<T, E>>,
    {
        let mut loading = Loading::new(self, freshness, vec![Ok(key.clone())], false);
        loading.handle_outcome(0, &key, &freshness.lease_command(), outcome);
        if !loading.next_loads().await.is_empty() {
            let value = match loader().await {
                Ok(value) => Some(value),
                Err(_) if loading.keep_cached(&[0]) => None,
                Err(error) => return Err(FetchError::Load(error)),
            };
            if let Some(value) = value {
                let stored = self.stored_form(&value)?;
                loading.fill(vec![(0, Ok(Some(stored)))]).await;
                return Ok(value);
            }
        }
        Ok(loading.take(0)?.ok_or_else(Error::closed)?)
    }

    /// As [`fetch`](Self::fetch) for many keys, with one call of `loader` for all the misses
    /// that nobody else is loading. It is called again only to take over from a failed load.
    ///
    /// `loader` returns the keys that exist, with their values, in any order. The others are
    /// answered with `None` and not cached. The answers are in the order of `keys`; the outer
    /// error is the loader's.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// let lengths = |missing: Vec<&'static str>| async move {
    ///     Ok::<_, std::io::Error>(missing.into_iter().map(|key| (key, key.len())))
    /// };
    /// let found = cache.fetch_many(["ant", "bison"], Ttl::secs(60), lengths).await?;
    /// assert!(matches!(found[..], [Ok(Some(3)), Ok(Some(5))]));
    /// # Ok(()) }
    /// ```
    pub fn fetch_many<K, T, E, F, Rows>(
        &self,
        keys: impl IntoIterator<Item = K>,
        freshness: impl Into<Freshness>,
        loader: impl FnMut(Vec<K>) -> F,
    ) -> impl Future<Output = Result<Vec<Result<Option<T>>>, E>>
    where
        K: AsRef<[u8]> + Clone,
        T: Encode + Decode,
        F: Future<Output = Result<Rows, E>>,
        Rows: IntoIterator<Item = (K, T)>,
    {
        self.load_many(keys.into_iter().collect(), freshness.into(), loader)
    }

    async fn load_many<K, T, E, F, Rows>(
        &self,
        keys: Vec<K>,
        freshness: Freshness,
        mut loader: impl FnMut(Vec<K>) -> F,
    ) -> Result<Vec<Result<Option<T>>>, E>
    where
        K: AsRef<[u8]> + Clone,
        T: Encode + Decode,
        F: Future<Output = Result<Rows, E>>,
        Rows: IntoIterator<Item = (K, T)>,
    {
        let _open = self.shared.router.hold_open();
        let mut loading = Loading::new(
            self,
            freshness,
            keys.iter().map(|key| self.key(key)).collect(),
            true,
        );
        let mut loaded: HashMap<usize, T> = HashMap::new();
        loop {
            let positions = loading.next_loads().await;
            if positions.is_empty() {
                break;
            }
            let missing = positions
                .iter()
                .map(|&position| keys[position].clone())
                .collect();
            let values = match loader(missing).await {
                Ok(rows) => self.match_rows(&keys, &positions, rows, &mut loaded),
                Err(_) if loading.keep_cached(&positions) => continue,
                Err(error) => return Err(error),
            };
            loading.fill(values).await;
        }
        let answer = |position| {
            loaded
                .remove(&position)
                .map_or_else(|| loading.take(position), |value| Ok(Some(value)))
        };
        Ok((0..keys.len()).map(answer).collect())
    }

    /// The stored form of the row for each position. The rows that encode go into `loaded`.
    fn match_rows<K: AsRef<[u8]>, T: Encode>(
        &self,
        keys: &[K],
        positions: &[usize],
        rows: impl IntoIterator<Item = (K, T)>,
        loaded: &mut HashMap<usize, T>,
    ) -> Vec<(usize, Result<Option<Raw>>)> {
        let mut stored: HashMap<&[u8], (usize, Result<Option<Raw>>)> = positions
            .iter()
            .map(|&position| (keys[position].as_ref(), (position, Ok(None))))
            .collect();
        for (key, value) in rows {
            if let Some((position, form)) = stored.get_mut(key.as_ref()) {
                *form = self.stored_form(&value).map(Some);
                if form.is_ok() {
                    loaded.insert(*position, value);
                }
            }
        }
        positions
            .iter()
            .map(|&position| (position, stored[keys[position].as_ref()].1.clone()))
            .collect()
    }

    fn stored_form(&self, value: &impl Encode) -> Result<Raw> {
        self.shared
            .packing
            .pack(value.encode().map_err(value::encode_error)?)
    }
}
