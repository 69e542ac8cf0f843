//! The clients being compared, behind one interface. Each checks what it reads.
//!
//! The peers place keys with memshard's ring, so that all read the same items and none pays
//! for a slower hash.

use std::sync::Arc;

use async_memcached::AsciiProtocol;
use futures_util::future::join_all;
use memcache::exp;
use memshard::ring::Placement;
use memshard::{Bytes, Ttl};
use tokio::io::BufWriter;
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use crate::work::Data;

const LIFETIME: u32 = 3600;

/// One caller's way to the servers. `number` picks a key of `data`.
pub trait Contender: Send + 'static {
    fn get(&mut self, data: &Data, number: usize) -> impl Future<Output = ()> + Send;
    fn get_many(&mut self, data: &Data, numbers: &[usize]) -> impl Future<Output = ()> + Send;
    fn set(&mut self, data: &Data, number: usize) -> impl Future<Output = ()> + Send;
    fn fetch(&mut self, data: &Data, number: usize) -> impl Future<Output = ()> + Send {
        self.get(data, number)
    }
}

async fn never_loads<T>() -> Result<T, std::io::Error> {
    Err(std::io::Error::other("every fetch should hit"))
}

impl Contender for memshard::Client {
    async fn get(&mut self, data: &Data, number: usize) {
        let value = memshard::Client::get::<Bytes>(self, data.key(number)).await;
        data.check(data.key(number), &value.unwrap().unwrap());
    }

    async fn get_many(&mut self, data: &Data, numbers: &[usize]) {
        let keys = numbers.iter().map(|number| data.key(*number));
        let values = memshard::Client::get_many::<Bytes>(self, keys).await;
        assert_eq!(values.len(), numbers.len());
        for (number, value) in numbers.iter().zip(values) {
            data.check(data.key(*number), &value.unwrap().unwrap());
        }
    }

    async fn set(&mut self, data: &Data, number: usize) {
        let ttl = Ttl::secs(LIFETIME.into());
        memshard::Client::set(self, data.key(number), data.value(number), ttl)
            .await
            .unwrap();
    }

    async fn fetch(&mut self, data: &Data, number: usize) {
        let value = memshard::Client::fetch(
            self,
            data.key(number),
            Ttl::secs(LIFETIME.into()),
            never_loads::<Bytes>,
        )
        .await;
        data.check(data.key(number), &value.unwrap());
    }
}

/// `memcache`'s pooled client, with a pool large enough that no caller waits or redials.
pub async fn exp_client(placement: &Arc<Placement>, callers: usize) -> exp::AsyncMemcache {
    struct Ring(Arc<Placement>);

    impl exp::Router for Ring {
        fn route(&self, key: &[u8], _: &[String]) -> usize {
            self.0.owner(key).unwrap()
        }
    }

    let builder = exp::AsyncMemcache::builder()
        .max_idle(callers)
        .timeout(None)
        .connect_timeout(None);
    let addresses = placement
        .servers()
        .iter()
        .map(|server| server.id().to_owned());
    builder
        .router(Ring(placement.clone()))
        .connect_async(addresses)
        .await
        .unwrap()
}

impl Contender for exp::AsyncMemcache {
    async fn get(&mut self, data: &Data, number: usize) {
        let value = exp::AsyncMemcache::get::<Vec<u8>>(self, data.key(number)).await;
        data.check(data.key(number), &value.unwrap().unwrap());
    }

    async fn get_many(&mut self, data: &Data, numbers: &[usize]) {
        let keys: Vec<&str> = numbers.iter().map(|number| data.key(*number)).collect();
        let values = exp::AsyncMemcache::get_many::<Vec<u8>, _>(self, keys)
            .await
            .unwrap();
        assert_eq!(values.len(), numbers.len());
        values
            .iter()
            .for_each(|(key, value)| data.check(key, value));
    }

    async fn set(&mut self, data: &Data, number: usize) {
        exp::AsyncMemcache::set(
            self,
            data.key(number),
            data.value(number),
            exp::Ttl::secs(LIFETIME),
        )
        .await
        .unwrap();
    }

    async fn fetch(&mut self, data: &Data, number: usize) {
        let value = exp::AsyncMemcache::fetch(
            self,
            data.key(number),
            exp::Ttl::secs(LIFETIME),
            never_loads::<Vec<u8>>(),
        )
        .await;
        data.check(data.key(number), &value.unwrap());
    }
}

/// A key and its value.
type Hit = (Vec<u8>, Vec<u8>);

/// A client for a single server.
pub trait Connection: Sized + Send + 'static {
    fn open(address: &str) -> impl Future<Output = Self> + Send;
    fn get(&mut self, key: &str) -> impl Future<Output = Vec<u8>> + Send;
    fn get_many(
        &mut self,
        keys: Vec<&str>,
    ) -> impl Future<Output = impl Iterator<Item = Hit> + Send> + Send;
    fn set(&mut self, key: &str, value: &[u8]) -> impl Future<Output = ()> + Send;
}

/// A caller's own connection to each server.
pub struct PerCaller<C> {
    placement: Arc<Placement>,
    connections: Vec<C>,
}

impl<C: Connection> PerCaller<C> {
    pub async fn open(placement: &Arc<Placement>) -> PerCaller<C> {
        let connections = join_all(
            placement
                .servers()
                .iter()
                .map(|server| C::open(server.id())),
        )
        .await;
        PerCaller {
            placement: placement.clone(),
            connections,
        }
    }

    fn owner(&self, key: &str) -> usize {
        self.placement.owner(key.as_bytes()).unwrap()
    }
}

impl<C: Connection> Contender for PerCaller<C> {
    async fn get(&mut self, data: &Data, number: usize) {
        let owner = self.owner(data.key(number));
        data.check(
            data.key(number),
            &self.connections[owner].get(data.key(number)).await,
        );
    }

    async fn get_many(&mut self, data: &Data, numbers: &[usize]) {
        let mut groups = vec![Vec::new(); self.connections.len()];
        for key in numbers.iter().map(|number| data.key(*number)) {
            groups[self.owner(key)].push(key);
        }
        let mut calls = Vec::new();
        for (connection, keys) in self.connections.iter_mut().zip(groups) {
            if !keys.is_empty() {
                calls.push(connection.get_many(keys));
            }
        }
        let hits = join_all(calls).await.into_iter().flatten();
        assert_eq!(
            hits.inspect(|(key, value)| data.check(key, value)).count(),
            numbers.len()
        );
    }

    async fn set(&mut self, data: &Data, number: usize) {
        let owner = self.owner(data.key(number));
        self.connections[owner]
            .set(data.key(number), data.value(number))
            .await;
    }
}

/// Buffered, because it writes a command in pieces.
pub type MemcacheAsync = memcache_async::ascii::Protocol<Compat<BufWriter<TcpStream>>>;

impl Connection for MemcacheAsync {
    async fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        MemcacheAsync::new(BufWriter::with_capacity(4096, stream).compat())
    }

    async fn get(&mut self, key: &str) -> Vec<u8> {
        MemcacheAsync::get(self, key).await.unwrap()
    }

    async fn get_many(&mut self, keys: Vec<&str>) -> impl Iterator<Item = Hit> {
        let values = self.get_multi(&keys).await.unwrap();
        values
            .into_iter()
            .map(|(key, value)| (key.into_bytes(), value))
    }

    /// Its `set` is `noreply`. The others wait for the server, so this asks for a reply too.
    async fn set(&mut self, key: &str, value: &[u8]) {
        MemcacheAsync::set(self, key, value, LIFETIME)
            .await
            .unwrap();
        self.version().await.unwrap();
    }
}

impl Connection for async_memcached::Client {
    async fn open(address: &str) -> Self {
        async_memcached::Client::new(format!("tcp://{address}"))
            .await
            .unwrap()
    }

    async fn get(&mut self, key: &str) -> Vec<u8> {
        AsciiProtocol::get(self, key)
            .await
            .unwrap()
            .unwrap()
            .data
            .unwrap()
    }

    async fn get_many(&mut self, keys: Vec<&str>) -> impl Iterator<Item = Hit> {
        let values = self.get_multi(keys).await.unwrap();
        values
            .into_iter()
            .map(|value| (value.key, value.data.unwrap()))
    }

    async fn set(&mut self, key: &str, value: &[u8]) {
        AsciiProtocol::set(self, key, value, Some(LIFETIME.into()), None)
            .await
            .unwrap();
    }
}
