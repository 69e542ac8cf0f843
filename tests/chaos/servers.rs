//! The servers of a scene, some of them with two endpoints.

use futures_util::future::join_all;
use memshard_tests::{Backend, Memcached, Relay, TestServer};

use crate::slabs;
use crate::world::Mode;

pub const SERVERS: usize = 5;

pub struct Server {
    pub name: String,
    pub inner: TestServer,
    /// If there are any, clients go through these.
    pub relays: Vec<Relay>,
}

impl Server {
    pub async fn start_all(backend: Backend, mode: Mode) -> Vec<Server> {
        // A lone client with two connections to a server would wait as if it were one of several.
        let has_relays = matches!(mode, Mode::Fixed | Mode::Several);
        let start = |index| Server::start(backend, index, has_relays && index % 3 == 0);
        join_all((0..SERVERS).map(start)).await
    }

    async fn start(backend: Backend, index: usize, has_relays: bool) -> Server {
        let inner = match backend {
            Backend::Stub => backend.server().await,
            Backend::Memcached => {
                TestServer::Memcached(Memcached::builder().args(slabs::OPTIONS).start().await)
            }
        };
        let count = if has_relays { 2 } else { 0 };
        Server {
            name: format!("server{index}"),
            relays: join_all((0..count).map(|_| Relay::start(inner.address()))).await,
            inner,
        }
    }

    /// As a list has it, without a weight.
    pub fn entry(&self) -> String {
        let name = &self.name;
        match &self.relays[..] {
            [a, b] => format!("{name}=round-robin({}|{})", a.address(), b.address()),
            _ => format!("{name}={}", self.inner.address()),
        }
    }
}
