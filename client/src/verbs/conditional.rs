//! Writes that depend on what is stored. memcached takes a lease's placeholder for an item, so
//! each of these has to see through one.

use std::time::Duration;

use bytes::Bytes;

use super::Cas;
use crate::client::Client;
use crate::connection::Deadline;
use crate::error::{Effect, Error, ErrorKind, Result};
use crate::key::Key;
use crate::server::{Found, Reply};
use crate::ttl::Ttl;
use crate::value::{self, Decode, Encode};
use crate::wire::{Command, Mode, Token};

/// Tries for a step that loses only to a rare race.
const FEW_ATTEMPTS: usize = 16;
const UPDATE_ATTEMPTS: u64 = 200;

impl Client {
    /// Stores a value only if there is none, and says whether it did.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// assert!(cache.add("lock", "mine", Ttl::secs(30)).await?);
    /// assert!(!cache.add("lock", "yours", Ttl::secs(30)).await?);
    /// # Ok(()) }
    /// ```
    pub async fn add(&self, key: impl AsRef<[u8]>, value: impl Encode, ttl: Ttl) -> Result<bool> {
        let (key, add) = (self.key(key)?, self.store_command(Mode::Add, value, ttl)?);
        let _open = self.shared.router.hold_open();
        self.add_over_placeholder(&key, add, self.deadline()).await
    }

    async fn add_over_placeholder(
        &self,
        key: &Key,
        add: Command,
        deadline: Deadline,
    ) -> Result<bool> {
        for _ in 0..FEW_ATTEMPTS {
            if self.store(key, add.clone(), deadline).await? {
                return Ok(true);
            }
            let Some(found) = self.find(key, Command::GetMetadata, deadline).await? else {
                continue;
            };
            if found.is_current() {
                break;
            }
            let mut fill = add.clone();
            if let Command::Store { mode, .. } = &mut fill {
                *mode = Mode::Fill(found.token);
            }
            if self.store(key, fill, deadline).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stores a value only if there already is one, and says whether it did.
    pub async fn replace(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Encode,
        ttl: Ttl,
    ) -> Result<bool> {
        let (key, replace) = (
            self.key(key)?,
            self.store_command(Mode::Replace, value, ttl)?,
        );
        let (_open, deadline) = (self.shared.router.hold_open(), self.deadline());
        // If the look fails the store goes ahead, so that its failure too is remembered.
        if let Ok(None) = self.find_current(&key, deadline).await {
            return Ok(false);
        }
        self.store(&key, replace, deadline).await
    }

    /// Stores a value only if it has not changed since [`get_item`](Self::get_item) gave `cas`,
    /// and says whether it did. [`update`](Self::update) runs the whole loop.
    pub async fn cas(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Encode,
        ttl: Ttl,
        cas: Cas,
    ) -> Result<bool> {
        let (key, command) = (
            self.key(key)?,
            self.store_command(Mode::Cas(cas.0), value, ttl)?,
        );
        self.store(&key, command, self.deadline()).await
    }

    /// Stores what `change` makes of the present value, and returns it.
    ///
    /// If another writer gets in between, `change` runs again on the newer value; after 200
    /// tries the error is [`ErrorKind::Contended`]. Callers in one process take turns.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// let add_tea = |cart: Option<String>| cart.unwrap_or_default() + "tea;";
    /// cache.update("cart", Ttl::secs(60), add_tea).await?;
    /// assert_eq!(cache.update("cart", Ttl::secs(60), add_tea).await?, "tea;tea;");
    /// # Ok(()) }
    /// ```
    pub async fn update<T: Encode + Decode>(
        &self,
        key: impl AsRef<[u8]>,
        ttl: Ttl,
        mut change: impl FnMut(Option<T>) -> T,
    ) -> Result<T> {
        let key = self.key(key)?;
        let _open = self.shared.router.hold_open();
        let _turn = self.shared.updating.lock(&key).await;
        for attempt in 0..UPDATE_ATTEMPTS {
            let deadline = self.deadline();
            let found = self.find(&key, Command::GetItem, deadline).await?;
            let current = found.as_ref().filter(|found| found.is_current());
            let value = change(current.map_or(Ok(None), |found| {
                self.decode_or_miss(&key, found.raw.clone())
            })?);
            let mode = found
                .as_ref()
                .map_or(Mode::Add, |found| Mode::Cas(found.token));
            let command = self.store_command(mode, &value, ttl)?;
            if self.store(&key, command, deadline).await? {
                return Ok(value);
            }
            if attempt > 0 {
                tokio::time::sleep(Duration::from_micros(fastrand::u64(
                    ..=attempt.min(20) * 250,
                )))
                .await;
            }
        }
        Err(self.contended(&key))
    }

    /// Adds bytes to the end of a value, and says whether it did. It does not if there is no
    /// value, or if the result would be too large.
    pub async fn append(&self, key: impl AsRef<[u8]>, bytes: impl AsRef<[u8]>) -> Result<bool> {
        let (key, bytes) = (self.key(key)?, Bytes::copy_from_slice(bytes.as_ref()));
        self.concatenate(key, Mode::Append, bytes).await
    }

    /// As [`append`](Self::append), at the start.
    pub async fn prepend(&self, key: impl AsRef<[u8]>, bytes: impl AsRef<[u8]>) -> Result<bool> {
        let (key, bytes) = (self.key(key)?, Bytes::copy_from_slice(bytes.as_ref()));
        self.concatenate(key, Mode::Prepend, bytes).await
    }

    async fn concatenate(&self, key: Key, mode: fn(Token) -> Mode, bytes: Bytes) -> Result<bool> {
        let (_open, deadline) = (self.shared.router.hold_open(), self.deadline());
        let (added, mut refused) = (bytes.len(), None);
        let before = loop {
            let Some(before) = self.find_current(&key, deadline).await? else {
                return Ok(false);
            };
            if value::is_compressed(before.raw.flags) {
                let error = Error::new(
                    ErrorKind::Unsupported,
                    "bytes cannot be added to a compressed value",
                );
                return Err(self.shared.router.attribute(&key, error));
            }
            // Only a move or a restart in between is a reason to try again.
            let place = (before.token.layout, before.token.origin);
            if refused.replace(place) == Some(place) {
                return Ok(false);
            }
            let command = Command::Store {
                mode: mode(before.token),
                raw: bytes.clone().into(),
                exptime: 0,
            };
            if self.store(&key, command, deadline).await? {
                break before;
            }
        };
        // If the value gave way to a placeholder in between, the fragment now poses as all of it.
        if before.len > 0
            && let Ok(Some(after)) = self.find_current(&key, deadline).await
            && after.len as usize == added
        {
            let discarded = self
                .shared
                .router
                .run_one(key, Command::DeleteIf(after.token), deadline)
                .await;
            return Ok(!matches!(discarded, Ok(Reply::Done)));
        }
        Ok(true)
    }

    /// Adds to a counter and returns the sum, or `None` if there is no counter. It wraps at 2⁶⁴.
    pub async fn incr(&self, key: impl AsRef<[u8]>, delta: u64) -> Result<Option<u64>> {
        let (key, _open) = (self.key(key)?, self.shared.router.hold_open());
        self.count(&key, Command::Count { delta, down: false }, self.deadline())
            .await
    }

    /// Subtracts from a counter and returns the rest, or `None` if there is no counter. It stops
    /// at zero.
    pub async fn decr(&self, key: impl AsRef<[u8]>, delta: u64) -> Result<Option<u64>> {
        let (key, _open) = (self.key(key)?, self.shared.router.hold_open());
        self.count(&key, Command::Count { delta, down: true }, self.deadline())
            .await
    }

    /// As [`incr`](Self::incr), but a missing counter starts from zero, with `ttl`. An existing
    /// one keeps its lifetime.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// assert_eq!(cache.incr_or_create("requests", 1, Ttl::secs(60)).await?, 1);
    /// assert_eq!(cache.incr_or_create("requests", 1, Ttl::secs(60)).await?, 2);
    /// # Ok(()) }
    /// ```
    pub async fn incr_or_create(&self, key: impl AsRef<[u8]>, delta: u64, ttl: Ttl) -> Result<u64> {
        let (key, _open, deadline) = (
            self.key(key)?,
            self.shared.router.hold_open(),
            self.deadline(),
        );
        for _ in 0..FEW_ATTEMPTS {
            if let Some(sum) = self
                .count(&key, Command::Count { delta, down: false }, deadline)
                .await?
            {
                return Ok(sum);
            }
            if self
                .add_over_placeholder(&key, self.store_command(Mode::Add, delta, ttl)?, deadline)
                .await?
            {
                return Ok(delta);
            }
        }
        Err(self.contended(&key))
    }

    async fn count(&self, key: &Key, command: Command, deadline: Deadline) -> Result<Option<u64>> {
        for _ in 0..FEW_ATTEMPTS {
            match self.write(key.clone(), command.clone(), deadline).await? {
                Reply::Number(number) => return Ok(Some(number)),
                Reply::NotNumeric => {}
                _ => return Ok(None),
            }
            let found = self.find(key, Command::GetItem, deadline).await?;
            let Some(found) = found.filter(Found::is_current) else {
                return Ok(None);
            };
            // If it is a number after all, it took a placeholder's place just now.
            self.decode::<u64>(key, found.raw)?;
        }
        Err(self.contended(key))
    }

    async fn store(&self, key: &Key, command: Command, deadline: Deadline) -> Result<bool> {
        Ok(matches!(
            self.write(key.clone(), command, deadline).await?,
            Reply::Done
        ))
    }

    async fn find_current(&self, key: &Key, deadline: Deadline) -> Result<Option<Found>> {
        Ok(self
            .find(key, Command::GetMetadata, deadline)
            .await?
            .filter(Found::is_current))
    }

    fn contended(&self, key: &Key) -> Error {
        let error = Error::new(ErrorKind::Contended, "other writers kept changing the key");
        self.shared
            .router
            .attribute(key, error.with_effect(Effect::Refused))
    }
}
