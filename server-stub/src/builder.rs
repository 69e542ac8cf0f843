use std::io;

use tokio::net::TcpListener;

use crate::Stub;
use crate::cache::Limits;
use crate::server::{Server, Settings};

const MIB: usize = 1024 * 1024;

/// The options of a [`Stub`], from [`Stub::builder`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let stub = memshard_stub::Stub::builder()
///     .memory_limit(1 << 20)
///     .item_size_limit(4096)
///     .start()
///     .await?;
/// assert_eq!(stub.item_count(), 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing runs until `start` is called"]
pub struct Builder {
    address: String,
    memory_limit: Option<usize>,
    item_size_limit: usize,
    cas: bool,
    settings: Settings,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            address: "127.0.0.1:0".to_owned(),
            memory_limit: None,
            item_size_limit: MIB,
            cas: true,
            settings: Settings::default(),
        }
    }

    /// Listens on this `host:port`. The default is a free port of 127.0.0.1.
    pub fn listen(mut self, address: impl ToString) -> Self {
        self.address = address.to_string();
        self
    }

    /// Evicts the least recently used items to stay within this many bytes, like `-m`.
    ///
    /// The default is 64 MiB, or twice the item size limit if that is more.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Refuses larger items, like `-I`. The default is 1 MiB.
    ///
    /// An item's size is its key, its value and about 60 bytes of bookkeeping.
    pub fn item_size_limit(mut self, bytes: usize) -> Self {
        self.item_size_limit = bytes;
        self
    }

    /// Makes every CAS token 0, so that no CAS store succeeds, like `-C`.
    pub fn without_cas(mut self) -> Self {
        self.cas = false;
        self
    }

    /// Behaves like twemproxy: a meta command, `gat`, `gats`, `stats`, `flush_all`,
    /// `lru_crawler` or anything malformed closes the connection, and unsent replies are lost.
    pub fn without_meta(mut self) -> Self {
        self.settings.proxy = true;
        self
    }

    /// Requires text authentication on each connection, like `-Y`.
    pub fn credentials(mut self, user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        self.settings.login = Some(format!("{} {}", user.as_ref(), password.as_ref()));
        self
    }

    /// Starts the stub on the current tokio runtime.
    ///
    /// # Errors
    ///
    /// Fails if the address cannot be bound.
    pub async fn start(self) -> io::Result<Stub> {
        let listener = TcpListener::bind(&self.address).await.map_err(|error| {
            let message = format!("cannot listen on {}: {error}", self.address);
            io::Error::new(error.kind(), message)
        })?;
        let address = listener.local_addr()?;
        let default_memory = self.item_size_limit.saturating_mul(2).max(64 * MIB);
        let limits = Limits {
            memory: self.memory_limit.unwrap_or(default_memory),
            item_size: self.item_size_limit,
            cas: self.cas,
        };
        let server = Server::spawn(listener, limits, self.settings);
        Ok(Stub { address, server })
    }
}
