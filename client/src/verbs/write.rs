//! Writes that do not depend on what is stored.

use std::time::Duration;

use super::Batch;
use crate::client::Client;
use crate::error::Result;
use crate::key::Key;
use crate::server::{Outcome, Reply};
use crate::ttl::Ttl;
use crate::value::Encode;
use crate::wire::{Command, Mode};

impl Client {
    /// Stores a value. If the server fails or refuses it, this client will not serve the key's
    /// old value.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// cache.set("name", "Ada", Ttl::secs(60)).await?;
    /// cache.set("photo", vec![0xFF, 0xD8], Ttl::NEVER).await?;
    /// # Ok(()) }
    /// ```
    pub fn set(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Encode,
        ttl: Ttl,
    ) -> impl Future<Output = Result<()>> + Send {
        let entry = self.set_entry(key, value, ttl);
        async move {
            let (key, command) = entry?;
            self.write(key, command, self.deadline()).await.map(drop)
        }
    }

    /// Stores many values, on all their servers at once. There is one answer for each, in order.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// for result in cache.set_many([("a", 1), ("b", 2)], Ttl::secs(60)).await {
    ///     result?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn set_many<K: AsRef<[u8]>, V: Encode>(
        &self,
        entries: impl IntoIterator<Item = (K, V)>,
        ttl: Ttl,
    ) -> impl Future<Output = Vec<Result<()>>> + Send {
        let batch: Batch = entries
            .into_iter()
            .map(|(key, value)| self.set_entry(key, value, ttl))
            .collect();
        self.run_batch(batch, stored)
    }

    #[inline]
    fn set_entry(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Encode,
        ttl: Ttl,
    ) -> Result<(Key, Command)> {
        Ok((self.key(key)?, self.store_command(Mode::Set, value, ttl)?))
    }

    /// Deletes a value, and says whether there was one. If that fails, this client will not
    /// serve the value.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let stub = memshard_stub::Stub::start().await?;
    /// # let cache = memshard::Client::connect([stub.address()]).await?;
    /// # use memshard::Ttl;
    /// cache.set("name", "Ada", Ttl::secs(60)).await?;
    /// assert!(cache.delete("name").await?);
    /// assert!(!cache.delete("name").await?);
    /// # Ok(()) }
    /// ```
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        self.write(self.key(key)?, Command::GetAndDelete, self.deadline())
            .await
            .map(existed)
    }

    /// Deletes many values, on all their servers at once. There is one answer for each, in order.
    pub fn delete_many(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> impl Future<Output = Vec<Result<bool>>> + Send {
        let batch: Batch = keys
            .into_iter()
            .map(|key| Ok((self.key(key)?, Command::GetAndDelete)))
            .collect();
        self.run_batch(batch, deleted)
    }

    /// Marks a value as out of date, and keeps it for `grace`.
    ///
    /// The next [`fetch`](Self::fetch) reloads it, while other fetches and plain gets still
    /// receive the old value. Counters keep counting; to the other verbs it is gone. Where the
    /// server has no meta commands, this deletes the value.
    pub async fn invalidate(&self, key: impl AsRef<[u8]>, grace: Duration) -> Result<()> {
        let command = Command::Invalidate {
            exptime: Ttl::from(grace).exptime(),
        };
        self.write(self.key(key)?, command, self.deadline())
            .await
            .map(drop)
    }
}

fn stored(_: &Key, outcome: Outcome) -> Result<()> {
    outcome.map(drop)
}

fn deleted(_: &Key, outcome: Outcome) -> Result<bool> {
    outcome.map(existed)
}

fn existed(reply: Reply) -> bool {
    match reply {
        Reply::Found(found) => found.is_current(),
        reply => matches!(reply, Reply::Done),
    }
}
