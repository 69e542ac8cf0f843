//! What the `resize` and `fleet` targets share.

use memshard::{Client, Layout, Raw};
use memshard_tests::{Fleet, HOUR, eventually, patient, store_all};

pub const KEY: &str = "k";

/// Like `on_both`, but the stubs run on the paused clock, where a change costs no real time
/// and a busy machine delays nothing.
macro_rules! on_both_clocks {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test(start_paused = true)]
            async fn stub() {
                super::$name(memshard_tests::Backend::Stub).await;
            }

            #[tokio::test]
            #[ignore = "needs memcached"]
            async fn memcached() {
                super::$name(memshard_tests::Backend::Memcached).await;
            }
        }
    )+};
}
pub(crate) use on_both_clocks;

/// The servers at `indexes`, named so that placement does not depend on their ports.
pub fn named(fleet: &Fleet, indexes: impl IntoIterator<Item = usize>) -> Vec<String> {
    let entry = |index: usize| format!("s{index}={}", fleet[index].address());
    indexes.into_iter().map(entry).collect()
}

/// A process that is deployed with `new`, and can still reach `old`.
pub async fn switched(old: impl Into<Layout>, new: impl Into<Layout>) -> Client {
    patient().previous(old).connect(new).await.unwrap()
}

pub fn owner_name(client: &Client, key: &str) -> String {
    let index = memshard_tests::owner(client, key);
    client.placement().servers()[index].id().to_string()
}

/// Whether `client` goes by exactly the servers of `list`, whose entries may have names.
pub fn is_in_force(client: &Client, list: &[String]) -> bool {
    let placement = client.placement();
    let is_listed = |id: &str| list.iter().any(|it| it.split('=').next() == Some(id));
    placement.servers().len() == list.len()
        && placement.servers().iter().all(|it| is_listed(it.id()))
}

pub async fn until_in_force(clients: impl IntoIterator<Item = &Client>, list: &[String]) {
    for client in clients {
        eventually("the list to be in force", async || {
            is_in_force(client, list)
        })
        .await;
    }
}

/// Gives every client `list`, and waits until all go by it.
pub async fn change_together(clients: &[Client], list: &[String]) {
    let setting = clients.iter().map(|client| client.set_servers(list));
    futures_util::future::try_join_all(setting).await.unwrap();
    until_in_force(clients, list).await;
}

pub async fn put(client: &Client, key: &str, value: u64) {
    client.set(key, value, HOUR).await.unwrap();
}

pub async fn read(client: &Client, key: &str) -> Option<u64> {
    client.get(key).await.unwrap()
}

pub async fn put_all(client: &Client, keys: &[String], value: u64) {
    store_all(client, keys, |_| value.to_string()).await;
}

/// How many of `keys` hit. Every hit must be `value`.
pub async fn hits(client: &Client, keys: &[String], value: u64) -> usize {
    memshard_tests::count_hits(client, keys, |_| value.to_string()).await
}

pub async fn take_lock(client: &Client, key: &str) -> bool {
    client.add(key, 1, HOUR).await.unwrap()
}

/// A client that neither starts a roster nor follows one. Close it before a change, which would
/// otherwise wait for it.
pub async fn outsider(servers: impl Into<Layout>) -> Client {
    patient().shared(true).connect(servers).await.unwrap()
}

/// Stores unstamped values where `servers` puts them.
pub async fn plant(servers: impl Into<Layout>, keys: &[String], value: u64) {
    let client = outsider(servers).await;
    put_all(&client, keys, value).await;
    client.close().await;
}

/// How many of `keys` lie where `servers` puts them, with any stamp. Each must be `value`.
pub async fn copies(servers: impl Into<Layout>, keys: &[String], value: u64) -> usize {
    let client = outsider(servers).await;
    let mut count = 0;
    for (key, found) in keys.iter().zip(client.get_many::<Raw>(keys).await) {
        if let Some(found) = found.unwrap() {
            assert_eq!(found.bytes, value.to_string(), "the value of {key}");
            count += 1;
        }
    }
    client.close().await;
    count
}
