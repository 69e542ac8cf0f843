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
        let keys = keys(100_000);
        let before = HEAP.allocated();
        let ring = {
            let list = memshard::ring::parse_servers(servers.addresses()).unwrap();
            let _placement = memshard::ring::Placement::new(memshard::Scheme::Ring, list).unwrap();
            HEAP.allocated() - before
        };
        println!("The ring of {SERVERS} servers: {} KB", ring / 1000);
        let report = async |when: &str| {
            tokio::time::sleep(Duration::from_millis(500)).await;
            println!(
                "Each server, {when}: {} KB",
                (HEAP.allocated() - before - ring) / SERVERS / 1000
            );
        };
        let cache = Client::builder()
            .timeout(Duration::from_secs(10))
            .connect(servers.addresses())
            .await
            .unwrap();
        report("connected and idle").await;
        for (count, size) in [(100_000, 100), (200, 900_000)] {
            let value = Bytes::from(vec![b'x'; size]);
            let sets = keys[..count].iter().map(|key| cache.set(key, &value, HOUR));
            join_all(sets).await.into_iter().for_each(Result::unwrap);
            let gets = keys[..count].iter().map(|key| cache.get::<Bytes>(key));
            assert!(
                join_all(gets)
                    .await
                    .into_iter()
                    .all(|found| found.unwrap().unwrap() == value)
            );
            drop(value);
            report(&format!(
                "idle after {count} concurrent sets and gets of {size} B"
            ))
            .await;
        }
    });
}
