//! How long an invalidated value is kept.

use std::time::Duration;

use futures_util::future::join_all;
use memshard::Ttl;
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, HOUR, connect, eventually, in_time, on_both};

use crate::common::{fetch_or, long_lease, one_server, text};

on_both!(
    a_life_is_shortened_and_never_lengthened,
    many_calls_at_once_keep_the_grace,
);

const GRACE: Duration = Duration::from_secs(600);

async fn a_life_is_shortened_and_never_lengthened(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let mut raw = server.raw().await;
    for (ttl, longest) in [(Ttl::secs(100), 100), (HOUR, 600), (Ttl::NEVER, 600)] {
        cache.set("k", "old", ttl).await.unwrap();
        cache.invalidate("k", GRACE).await.unwrap();
        cache.invalidate("k", GRACE * 2).await.unwrap();
        let state = raw.request("mg k t").await;
        let left = state
            .strip_prefix("HD t")
            .and_then(|it| it.strip_suffix(" X W"));
        let left: u32 = left.expect(&state).parse().unwrap();
        assert!((longest - 40..=longest).contains(&left), "{state}");
    }
}

async fn many_calls_at_once_keep_the_grace(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    cache.set("k", "old", HOUR).await.unwrap();
    for result in join_all((0..100).map(|_| cache.invalidate("k", GRACE))).await {
        result.unwrap();
    }
    assert_eq!(text(&cache, "k").await.unwrap(), "old");
    eventually("a reload", async || {
        fetch_or(&cache, "k", long_lease(), "new").await == "new"
    })
    .await;
}

#[tokio::test]
async fn a_value_stored_meanwhile_is_not_lengthened_either() {
    let stub = Stub::start().await.unwrap();
    let (cache, other) = (
        connect([stub.address()]).await,
        connect([stub.address()]).await,
    );
    cache.set("k", "long", HOUR).await.unwrap();
    let mark = stub.inject(When::command("md").key("k").times(1), Fault::Hold);
    let (invalidated, ()) = tokio::join!(cache.invalidate("k", GRACE), async {
        in_time("the mark", mark.fired()).await;
        other.set("k", "brief", Ttl::secs(100)).await.unwrap();
        mark.release();
    });
    invalidated.unwrap();
    let item = stub.peek("k").unwrap();
    assert!(item.stale && item.ttl.unwrap().as_secs() <= 100, "{item:?}");
}

#[tokio::test]
async fn a_call_that_is_cancelled_before_its_write_deletes_the_value() {
    let stub = Stub::start().await.unwrap();
    let cache = connect([stub.address()]).await;
    cache.set("k", "old", HOUR).await.unwrap();
    let look = stub.inject(When::command("mg").key("k").times(1), Fault::Hold);
    tokio::select! {
        _ = cache.invalidate("k", GRACE) => panic!("it cannot finish"),
        () = in_time("the look", look.fired()) => look.release(),
    }
    eventually("the value to go", async || stub.peek("k").is_none()).await;
}
