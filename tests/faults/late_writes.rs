//! A write that timed out may still run. It must not overtake the ones after it.

use std::pin::pin;

use futures_util::future::{FutureExt, join_all};
use memshard::{Client, Effect};
use memshard_stub::{Fault, Stub};
use memshard_tests::{HOUR, Memcached, eventually, keys};
use tokio::time::timeout;

use crate::rig::*;

/// Holds `set k late` on the client's first connection while `next` runs, or tries to.
async fn overtake(next: impl AsyncFnOnce(&Stub, &Client)) -> Option<String> {
    let stub = Stub::start().await.unwrap();
    let client = client_within(SHORT, [stub.address()]).await;
    let held = stub.inject(stores_of("k").times(1), Fault::Hold);
    eventually("a write to time out", async || {
        failure(client.set("k", "late", HOUR)).await.effect() == Effect::Unknown
    })
    .await;
    held.fired().await;

    let mut next = pin!(next(&stub, &client).fuse());
    // A client that is safe waits here for its first connection to end.
    let overtook = timeout(SHORT * 2, &mut next).await.is_ok();
    held.release();
    if !overtook {
        next.await;
    }
    eventually("one connection", async || stub.open_connections() == 1).await;
    read(&client, "k").await
}

#[tokio::test]
async fn a_held_write_does_not_overtake_a_later_one() {
    let found = overtake(async |_, client| write(client, "k", "new").await);
    assert_eq!(found.await.as_deref(), Some("new"));
}

#[tokio::test]
async fn a_held_write_does_not_overtake_a_later_delete() {
    let delete = async |_: &Stub, client: &Client| {
        eventually("a delete", async || client.delete("k").await.is_ok()).await;
    };
    assert_eq!(overtake(delete).await, None);
}

#[tokio::test]
async fn a_held_write_does_not_overtake_across_changes_of_servers() {
    let spare = Stub::start().await.unwrap();
    let leave_and_return = async |stub: &Stub, client: &Client| {
        client.set_servers([spare.address()]).await.unwrap();
        write(client, "k", "new").await;
        client.set_servers([stub.address()]).await.unwrap();
        read(client, "k").await;
    };
    assert_ne!(overtake(leave_and_return).await.as_deref(), Some("late"));
}

/// Each worker thread of a thawed memcached starts on its own connections, so a new connection
/// can get ahead of a long pipeline on an old one.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs memcached"]
async fn a_write_to_frozen_memcached_does_not_overtake_a_later_one() {
    let server = Memcached::builder().args(["-t", "4"]).start().await;
    let names: Vec<_> = (0..10).map(|index| format!("last:{index}")).collect();
    let clients = names
        .iter()
        .map(|_| client_within(SHORT, [server.address()]));
    let clients = join_all(clients).await;
    let filler = keys(1).remove(0);
    for length in [0, 10, 30, 200, 1000] {
        let each = || clients.iter().zip(&names);
        join_all(each().map(|(client, key)| write(client, key, "first"))).await;
        server.freeze();
        join_all(each().map(async |(client, key)| {
            let pipeline = std::iter::repeat_n(&filler, length).chain([key]);
            let stored = client
                .set_many(pipeline.map(|key| (key, "late")), HOUR)
                .await;
            assert!(stored.iter().all(Result::is_err));
        }))
        .await;
        // The race is closest when the next connections are already waiting.
        tokio::time::sleep(SHORT / 4).await;
        server.resume();
        join_all(each().map(|(client, key)| write(client, key, "new"))).await;

        let mut raw = memshard_tests::RawConnection::open(server.address()).await;
        eventually("the old connections to end", async || {
            raw.stats().await["curr_connections"]
                .parse::<usize>()
                .unwrap()
                <= clients.len() + 1
        })
        .await;
        for (client, key) in each() {
            assert_eq!(
                read(client, key).await.as_deref(),
                Some("new"),
                "behind {length} others"
            );
        }
    }
}
