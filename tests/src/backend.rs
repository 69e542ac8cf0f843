//! One test body for both the stub and real memcached.

use std::ops::Deref;

use futures_util::future::join_all;
use memshard_stub::Stub;

use crate::{Memcached, RawConnection};

/// Turns each `async fn name(backend: Backend)` into the tests `name::stub` and
/// `name::memcached`. The second runs only with `--include-ignored`.
#[macro_export]
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn stub() {
                super::$name($crate::Backend::Stub).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs memcached"]
            async fn memcached() {
                super::$name($crate::Backend::Memcached).await;
            }
        }
    )+};
}

/// The kind of server that a test runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// The in-process stub.
    Stub,
    /// A memcached process.
    Memcached,
}

/// The options that both kinds of server have.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerOptions {
    /// The largest item, in bytes and a multiple of 1,024 (`-I`). The default is 1 MiB.
    pub item_size_limit: Option<usize>,
    /// Whether CAS is turned off (`-C`).
    pub without_cas: bool,
}

impl Backend {
    /// Starts one server with default options.
    pub async fn server(self) -> TestServer {
        self.server_with(ServerOptions::default()).await
    }

    /// Starts one server.
    pub async fn server_with(self, options: ServerOptions) -> TestServer {
        match self {
            Self::Stub => TestServer::Stub(options.start_stub().await),
            Self::Memcached => TestServer::Memcached(options.start_memcached().await),
        }
    }

    /// Starts `count` servers with default options.
    pub async fn fleet(self, count: usize) -> Fleet {
        self.fleet_with(count, ServerOptions::default()).await
    }

    /// Starts `count` servers.
    pub async fn fleet_with(self, count: usize, options: ServerOptions) -> Fleet {
        Fleet(join_all((0..count).map(|_| self.server_with(options))).await)
    }
}

impl ServerOptions {
    async fn start_stub(self) -> Stub {
        let mut builder = Stub::builder();
        if let Some(bytes) = self.item_size_limit {
            builder = builder.item_size_limit(bytes);
        }
        if self.without_cas {
            builder = builder.without_cas();
        }
        builder.start().await.expect("start a stub")
    }

    async fn start_memcached(self) -> Memcached {
        let mut builder = Memcached::builder();
        if let Some(bytes) = self.item_size_limit {
            builder = builder.item_size_limit(bytes);
        }
        if self.without_cas {
            builder = builder.args(["-C"]);
        }
        builder.start().await
    }
}

/// A running server of either kind.
#[derive(Debug)]
pub enum TestServer {
    /// The in-process stub.
    Stub(Stub),
    /// A memcached process.
    Memcached(Memcached),
}

impl TestServer {
    /// Where the server listens.
    pub fn address(&self) -> String {
        match self {
            Self::Stub(stub) => stub.address(),
            Self::Memcached(memcached) => memcached.address(),
        }
    }

    /// Opens a connection that bypasses the client.
    pub async fn raw(&self) -> RawConnection {
        RawConnection::open(self.address()).await
    }

    /// Stops running commands, while still accepting connections.
    pub fn freeze(&self) {
        match self {
            Self::Stub(stub) => stub.freeze(),
            Self::Memcached(memcached) => memcached.freeze(),
        }
    }

    /// Ends a [`freeze`](Self::freeze).
    pub fn resume(&self) {
        match self {
            Self::Stub(stub) => stub.heal(),
            Self::Memcached(memcached) => memcached.resume(),
        }
    }

    /// Takes the server down until [`restart`](Self::restart). memcached then refuses new
    /// connections, and the stub closes them.
    pub fn kill(&self) {
        match self {
            Self::Stub(stub) => stub.cut(),
            Self::Memcached(memcached) => memcached.kill(),
        }
    }

    /// Brings the server back at the same address, empty and with its connections closed.
    pub async fn restart(&self) {
        match self {
            Self::Stub(stub) => {
                stub.restart();
                stub.heal();
            }
            Self::Memcached(memcached) => memcached.restart().await,
        }
    }
}

/// Several servers, indexed and iterated like a slice.
#[derive(Debug)]
pub struct Fleet(Vec<TestServer>);

impl Fleet {
    /// The address of each server, in order.
    pub fn addresses(&self) -> Vec<String> {
        self.iter().map(TestServer::address).collect()
    }
}

impl Deref for Fleet {
    type Target = [TestServer];

    fn deref(&self) -> &[TestServer] {
        &self.0
    }
}
