//! Clients and keys for tests.

use std::time::Duration;

use memshard::{Builder, Client, Layout, ServerState, Ttl};

use crate::eventually;

/// A lifetime that outlasts any test.
pub const HOUR: Ttl = Ttl::secs(3600);

/// Default options, but with a deadline that a busy machine does not reach.
pub fn patient() -> Builder {
    Client::builder().timeout(Duration::from_secs(20))
}

/// A [`patient`] client of `servers`.
pub async fn connect(servers: impl Into<Layout>) -> Client {
    patient().connect(servers).await.expect("a valid list")
}

/// `key:0` and up.
pub fn keys(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("key:{number}")).collect()
}

/// The index in the client's list of the server that owns `key`.
pub fn owner(client: &Client, key: &str) -> usize {
    client
        .placement()
        .owner(key.as_bytes())
        .expect("a key with an owner")
}

/// The first `count` of `key:0` and up that the client's server at `index` owns.
pub fn keys_on(client: &Client, index: usize, count: usize) -> Vec<String> {
    let all = (0..10_000_000).map(|number| format!("key:{number}"));
    all.filter(|key| owner(client, key) == index)
        .take(count)
        .collect()
}

/// Stores `value(key)` under each of `keys`.
pub async fn store_all(client: &Client, keys: &[String], value: impl Fn(&str) -> String) {
    for stored in client
        .set_many(keys.iter().map(|key| (key, value(key))), HOUR)
        .await
    {
        stored.expect("a working server");
    }
}

/// Reads `keys` and returns the number of hits. Every hit must be `value(key)`.
pub async fn count_hits(client: &Client, keys: &[String], value: impl Fn(&str) -> String) -> usize {
    let mut hits = 0;
    for (key, found) in keys.iter().zip(client.get_many::<String>(keys).await) {
        if let Some(found) = found.expect("a working server") {
            assert_eq!(found, value(key), "the value of {key}");
            hits += 1;
        }
    }
    hits
}

/// Waits until the client sees its server at `index` in `state`.
pub async fn until_state(client: &Client, index: usize, state: ServerState) {
    let what = format!("server {index} is {state:?}");
    eventually(&what, async || client.snapshot()[index].state == state).await;
}
