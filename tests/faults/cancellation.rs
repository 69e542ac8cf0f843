//! Futures that are dropped half-way.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::poll_immediate;
use memshard_tests::{
    Backend, HOUR, connect, count_hits, eventually, in_time, keys, on_both, store_all,
};

use crate::rig::*;

on_both!(
    a_batch_dropped_at_each_await_point,
    more_cancelled_calls_than_the_queue_holds,
    a_dropped_large_write_is_whole_or_absent,
);

/// Drops `call` when it waits for the `count`th time. True if it finished before that.
async fn drop_at(count: usize, call: impl Future) -> bool {
    let (mut call, mut waits) = (pin!(call), 0);
    poll_fn(|cx| {
        let finished = call.as_mut().poll(cx).is_ready();
        waits += 1;
        match finished || waits == count {
            true => Poll::Ready(finished),
            false => Poll::Pending,
        }
    })
    .await
}

async fn a_batch_dropped_at_each_await_point(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let client = connect(fleet.addresses()).await;
    // Enough for each server to get its share in several pieces.
    let all = keys(4100);
    let (theirs, ours) = all.split_at(100);
    store_all(&client, &all, own_value).await;
    for verb in ["get_many", "set_many", "delete_many"] {
        for count in 1.. {
            let batch = async {
                let entries = ours.iter().map(|key| (key, own_value(key)));
                match verb {
                    "get_many" => client.get_many::<String>(ours).await.len(),
                    "set_many" => client.set_many(entries, HOUR).await.len(),
                    _ => client.delete_many(ours).await.len(),
                }
            };
            let bystander = count_hits(&client, theirs, own_value);
            let (finished, hits) = tokio::join!(drop_at(count, batch), bystander);
            assert_eq!(hits, theirs.len(), "beside {verb} dropped at {count}");
            assert_eq!(count_hits(&client, theirs, own_value).await, theirs.len());
            if finished {
                assert!(count > 1);
                break;
            }
        }
    }
    until_calm(&client).await;
    assert!(client.snapshot().iter().all(|row| row.reconnects == 0));
}

async fn more_cancelled_calls_than_the_queue_holds(backend: Backend) {
    let server = backend.server().await;
    let client = connect([server.address()]).await;
    let keys = keys(1000);
    store_all(&client, &keys, own_value).await;

    server.freeze();
    // The queue is full once a further batch no longer adds to it.
    let mut refused = 0;
    for round in 0..500 {
        let before = client.snapshot()[0].in_flight;
        if round % 8 == 0 {
            let entries = keys.iter().map(|key| (key, own_value(key)));
            poll_immediate(client.set_many(entries, HOUR)).await;
        } else {
            poll_immediate(client.get_many::<String>(&keys)).await;
        }
        refused += usize::from(client.snapshot()[0].in_flight == before);
        if refused == 20 {
            break;
        }
    }
    assert_eq!(refused, 20, "the queue has no bound");
    server.resume();

    until_calm(&client).await;
    store_all(&client, &keys, own_value).await;
    let hits = in_time("reads", count_hits(&client, &keys, own_value)).await;
    assert_eq!(hits, keys.len());
}

async fn a_dropped_large_write_is_whole_or_absent(backend: Backend) {
    let Relayed {
        server: _server,
        relay,
        client,
    } = Relayed::start(backend).await;
    // If the stream lost its place, these lines would run as commands.
    let value = "delete bystander\r\n".repeat(50_000);
    write(&client, "bystander", "here").await;
    relay.stall();
    for _ in 0..12 {
        drop(begin(client.set("large", &value, HOUR)).await);
    }
    relay.resume();
    eventually("the write", async || {
        let found = read(&client, "large").await;
        found.inspect(|found| assert!(*found == value)).is_some()
    })
    .await;
    assert_eq!(read(&client, "bystander").await.as_deref(), Some("here"));
}
