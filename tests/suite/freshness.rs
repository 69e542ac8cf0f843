//! Reloading a value while it is still served: refresh-ahead and `invalidate`.

use std::time::Duration;

use memshard::{FetchError, Freshness, Ttl};
use memshard_tests::{Backend, HOUR, connect, eventually, on_both};

use crate::common::{Load, Outage, assert_lives, fetch_or, long_lease, one_server, text};

on_both!(
    one_caller_refreshes_while_the_rest_are_served,
    a_failed_refresh_serves_the_value_and_is_tried_again,
    fresh_permanent_and_empty_values_are_not_refreshed,
    one_caller_reloads_an_invalidated_value,
    other_verbs_do_not_use_up_the_reload,
    a_write_during_a_reload_wins,
    an_invalidated_empty_value_is_reloaded,
);

const GRACE: Duration = Duration::from_secs(600);
const NEARLY_OVER: Ttl = Ttl::secs(300);

fn ahead() -> Freshness {
    long_lease().refresh_ahead(Duration::from_secs(600))
}

async fn one_caller_refreshes_while_the_rest_are_served(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let other = connect([server.address()]).await;
    cache.set("k", "old", NEARLY_OVER).await.unwrap();
    let refresh = Load::begin(&cache, "k", ahead()).await;
    for reader in [&cache, &other] {
        assert_eq!(fetch_or(reader, "k", ahead(), "second load").await, "old");
        assert_eq!(
            reader.get_item::<String>("k").await.unwrap().unwrap().value,
            "old"
        );
        assert!(!reader.add("k", "added", HOUR).await.unwrap());
    }
    refresh.finish("new").await;
    assert_eq!(fetch_or(&other, "k", ahead(), "second load").await, "new");
    assert_lives(&cache, "k", 3600).await;
}

async fn a_failed_refresh_serves_the_value_and_is_tried_again(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    cache.set("k", "old", NEARLY_OVER).await.unwrap();
    let refresh = Load::begin(&cache, "k", ahead()).await;
    assert_eq!(refresh.end(Err(Outage)).await.unwrap(), "old");
    assert_lives(&cache, "k", 300).await;
    Load::begin(&cache, "k", ahead()).await.cancel().await;
    assert_eq!(fetch_or(&cache, "k", ahead(), "new").await, "new");
}

async fn fresh_permanent_and_empty_values_are_not_refreshed(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    for (value, ttl) in [
        ("fresh", HOUR),
        ("permanent", Ttl::NEVER),
        ("", NEARLY_OVER),
    ] {
        cache.set("k", value, ttl).await.unwrap();
        assert_eq!(fetch_or(&cache, "k", ahead(), "reloaded").await, value);
        assert_eq!(text(&cache, "k").await.unwrap(), value);
    }
}

async fn one_caller_reloads_an_invalidated_value(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let other = connect([server.address()]).await;
    cache.invalidate("k", GRACE).await.unwrap();
    assert_eq!(text(&cache, "k").await, None);
    cache.set("k", "old", HOUR).await.unwrap();
    other.invalidate("k", GRACE).await.unwrap();

    let failing = Load::begin(&cache, "k", long_lease()).await;
    assert!(matches!(
        failing.end(Err(Outage)).await,
        Err(FetchError::Load(Outage))
    ));
    let reload = Load::begin(&cache, "k", long_lease()).await;
    for reader in [&cache, &other] {
        assert_eq!(
            fetch_or(reader, "k", long_lease(), "second load").await,
            "old"
        );
        assert_eq!(text(reader, "k").await.unwrap(), "old");
    }
    reload.finish("new").await;
    assert_eq!(
        fetch_or(&other, "k", long_lease(), "second load").await,
        "new"
    );
    assert_lives(&cache, "k", 3600).await;
}

async fn other_verbs_do_not_use_up_the_reload(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    cache.set("k", "old", HOUR).await.unwrap();
    cache.invalidate("k", GRACE).await.unwrap();
    assert!(cache.get_item::<String>("k").await.unwrap().is_none());
    assert!(!cache.replace("k", "replaced", HOUR).await.unwrap());
    assert!(!cache.append("k", "er").await.unwrap());
    assert_eq!(text(&cache, "k").await.unwrap(), "old");

    let reload = Load::begin(&cache, "k", long_lease()).await;

    reload.finish("new").await;
    assert_eq!(text(&cache, "k").await.unwrap(), "new");
}

async fn a_write_during_a_reload_wins(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let other = connect([server.address()]).await;
    for outcome in [Ok("loaded".to_owned()), Err(Outage)] {
        cache.set("k", "old", NEARLY_OVER).await.unwrap();
        let refresh = Load::begin(&cache, "k", ahead()).await;
        other.delete("k").await.unwrap();
        refresh.end(outcome).await.unwrap();
        assert_eq!(text(&cache, "k").await, None);
    }
    cache.set("k", "old", HOUR).await.unwrap();
    cache.invalidate("k", GRACE).await.unwrap();
    let reload = Load::begin(&cache, "k", long_lease()).await;
    other.invalidate("k", GRACE).await.unwrap();
    reload.finish("already out of date").await;
    assert_eq!(fetch_or(&cache, "k", long_lease(), "new").await, "new");
}

async fn an_invalidated_empty_value_is_reloaded(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    cache.set("k", "", HOUR).await.unwrap();
    cache.invalidate("k", GRACE).await.unwrap();
    assert!(text(&cache, "k").await.is_none_or(|value| value.is_empty()));
    eventually("a reload", async || {
        fetch_or(&cache, "k", long_lease(), "new").await == "new"
    })
    .await;
}
