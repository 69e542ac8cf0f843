//! Measures the heap that the client holds for each server: idle, and after a burst.

use std::alloc::System;
use std::time::Duration;

use cap::Cap;
use futures_util::future::join_all;
use memshard::{Bytes, Client};
use memshard_benches::{Cores, Servers, current_thread};
use memshard_tests::{HOUR, keys};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const SERVERS: usize = 32;

fn main() {
    current_thread().block_on(async {
        let servers = Servers::start(SERVERS, Cores::Any, &[]).await;
        for (count, size) in [(0, 0), (100_000, 100), (200, 900_000)] {
            let builder = Client::builder().timeout(Duration::from_secs(10));
            let cache = builder.connect(servers.addresses()).await.unwrap();
            burst(&cache, count, size).await;
            // The runtime's own queues grow too, so the client's part is what dropping it frees.
            let ring = cache.placement();
            let per_server = freed_by_dropping(cache).await / SERVERS;
            println!(
                "Idle after {count} concurrent sets and gets of {size} B: {} KB a server, and {} KB for the ring",
                per_server / 1000,
                freed_by_dropping(ring).await / 1000
            );
        }
    });
}

async fn burst(cache: &Client, count: usize, size: usize) {
    let (keys, value) = (keys(count), Bytes::from(vec![b'x'; size]));
    let sets = keys.iter().map(|key| cache.set(key, &value, HOUR));
    join_all(sets).await.into_iter().for_each(Result::unwrap);
    for found in join_all(keys.iter().map(|key| cache.get::<Bytes>(key))).await {
        assert!(found.unwrap().unwrap() == value);
    }
}

async fn freed_by_dropping<T>(thing: T) -> usize {
    let settle = || tokio::time::sleep(Duration::from_millis(300));
    settle().await;
    let before = HEAP.allocated();
    drop(thing);
    settle().await;
    before - HEAP.allocated()
}
