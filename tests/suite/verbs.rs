//! Each verb on one key, and the commands for servers.

use memshard::{Bytes, Effect, ErrorKind, Ttl};
use memshard_tests::{Backend, HOUR, connect, count_hits, keys, on_both, store_all};

use crate::common::{assert_lives, kind, one_server, seconds_left, text};

on_both!(
    set_get_and_delete,
    add_needs_a_miss_and_replace_a_hit,
    append_and_prepend_keep_the_lifetime,
    counters_wrap_upwards_and_stop_at_zero,
    a_value_that_is_no_number_is_not_counted,
    cas_succeeds_once_for_each_version,
    touch_sets_a_new_lifetime,
    each_server_answers_stats_version_and_flush,
    a_closed_client_says_so,
);

async fn set_get_and_delete(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    assert_eq!(text(&cache, "k").await, None);
    for value in ["first", "", "a\r\nEND\r\nVALUE k 0 1\r\nflush_all\r\n"] {
        cache.set("k", value, HOUR).await.unwrap();
        assert_eq!(text(&cache, "k").await.unwrap(), value);
        assert_eq!(server.raw().await.get("k").await.unwrap(), value.as_bytes());
        assert!(cache.delete("k").await.unwrap());
        assert!(!cache.delete("k").await.unwrap());
        assert_eq!(text(&cache, "k").await, None);
    }
}

async fn add_needs_a_miss_and_replace_a_hit(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    for (key, first) in [("full", "first"), ("empty", "")] {
        assert!(!cache.replace(key, "early", HOUR).await.unwrap());
        assert!(cache.add(key, first, HOUR).await.unwrap());
        assert!(!cache.add(key, "second", HOUR).await.unwrap());
        assert_eq!(text(&cache, key).await.unwrap(), first);
        assert!(cache.replace(key, "third", Ttl::secs(600)).await.unwrap());
        assert_eq!(text(&cache, key).await.unwrap(), "third");
        assert_lives(&cache, key, 600).await;
    }
}

async fn append_and_prepend_keep_the_lifetime(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    assert!(!cache.append("k", "x").await.unwrap());
    assert!(!cache.prepend("k", "x").await.unwrap());
    assert_eq!(text(&cache, "k").await, None);
    for middle in ["b", ""] {
        cache.set("k", middle, HOUR).await.unwrap();
        assert!(cache.append("k", "").await.unwrap());
        assert!(cache.append("k", "c").await.unwrap());
        assert!(cache.prepend("k", "a").await.unwrap());
        assert_eq!(text(&cache, "k").await.unwrap(), format!("a{middle}c"));
        assert_lives(&cache, "k", 3600).await;
    }
}

async fn counters_wrap_upwards_and_stop_at_zero(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    assert_eq!(cache.incr("n", 1).await.unwrap(), None);
    assert_eq!(cache.decr("n", 1).await.unwrap(), None);
    cache.set("n", 10, HOUR).await.unwrap();
    assert_eq!(cache.decr("n", 1).await.unwrap(), Some(9));
    assert_eq!(
        cache.get("n").await.unwrap(),
        Some(9),
        "despite the server's padding"
    );
    assert_eq!(cache.decr("n", 100).await.unwrap(), Some(0));
    assert_eq!(cache.incr("n", u64::MAX).await.unwrap(), Some(u64::MAX));
    assert_eq!(cache.incr("n", 3).await.unwrap(), Some(2));
    assert_eq!(cache.get("n").await.unwrap(), Some(2));
}

async fn a_value_that_is_no_number_is_not_counted(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    for value in ["text", "", "-1", "99999999999999999999999"] {
        cache.set("k", value, HOUR).await.unwrap();
        let error = cache.incr("k", 1).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.effect()),
            (ErrorKind::Decode, Effect::Refused),
            "{value:?}"
        );
        assert_eq!(error.server().unwrap(), server.address());
        assert_eq!(
            kind(cache.incr_or_create("k", 1, HOUR).await),
            ErrorKind::Decode
        );
        assert_eq!(text(&cache, "k").await.unwrap(), value);
    }
    assert_eq!(cache.snapshot()[0].reconnects, 0);
}

async fn cas_succeeds_once_for_each_version(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let read = async || cache.get_item::<String>("k").await.unwrap();
    assert!(read().await.is_none());
    cache.set("k", "one", HOUR).await.unwrap();
    let first = read().await.unwrap();
    assert_eq!(first.value, "one");
    let on_the_wire = server.raw().await.request("mg k c").await;
    assert_eq!(on_the_wire, format!("HD c{}", first.cas.number()));

    assert!(cache.cas("k", "two", HOUR, first.cas).await.unwrap());
    assert!(!cache.cas("k", "late", HOUR, first.cas).await.unwrap());
    let second = read().await.unwrap();
    assert_eq!(second.value, "two");
    cache.delete("k").await.unwrap();
    assert!(!cache.cas("k", "late", HOUR, second.cas).await.unwrap());
    assert!(read().await.is_none());
}

async fn touch_sets_a_new_lifetime(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    assert!(!cache.touch("k", HOUR).await.unwrap());
    assert_eq!(cache.get_and_touch::<Bytes>("k", HOUR).await.unwrap(), None);
    for value in ["value", ""] {
        cache.set("k", value, HOUR).await.unwrap();
        assert!(cache.touch("k", Ttl::NEVER).await.unwrap());
        assert_eq!(seconds_left(&cache, "k").await, None);
        let found = cache.get_and_touch::<String>("k", Ttl::secs(600)).await;
        assert_eq!(found.unwrap().unwrap(), value);
        assert_lives(&cache, "k", 600).await;
        assert!(cache.touch("k", Ttl::secs(0)).await.unwrap());
        assert_eq!(text(&cache, "k").await, None);
    }
}

async fn each_server_answers_stats_version_and_flush(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let (cache, keys) = (connect(fleet.addresses()).await, keys(300));
    store_all(&cache, &keys, str::to_owned).await;
    let (stats, versions) = (cache.stats("").await.unwrap(), cache.version().await);
    for (index, server) in fleet.iter().enumerate() {
        let truth = server.raw().await.stats().await;
        assert_eq!(stats[index].address, server.address());
        assert_eq!(
            stats[index].result.as_ref().unwrap()["curr_items"],
            truth["curr_items"]
        );
        assert_eq!(versions[index].result.as_ref().unwrap(), &truth["version"]);
    }
    let settings = cache.stats("settings").await.unwrap().remove(0);
    assert_eq!(settings.result.unwrap()["item_size_max"], "1048576");
    let unknown = cache.stats("no-such-group").await.unwrap().remove(0);
    assert_eq!(kind(unknown.result), ErrorKind::Server);

    assert!(cache.flush().await.iter().all(|reply| reply.result.is_ok()));
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, 0);

    fleet[1].kill();
    let answered = Vec::from_iter(
        cache
            .version()
            .await
            .iter()
            .map(|reply| reply.result.is_ok()),
    );
    assert_eq!(answered, [true, false, true]);
}

async fn a_closed_client_says_so(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    cache.with_prefix("other:").unwrap().close().await;
    assert_eq!(kind(cache.get::<Bytes>("k").await), ErrorKind::Closed);
    assert_eq!(kind(cache.set("k", "v", HOUR).await), ErrorKind::Closed);
    assert_eq!(
        kind(cache.version().await.remove(0).result),
        ErrorKind::Closed
    );
    assert_eq!(
        kind(cache.set_servers([server.address()]).await),
        ErrorKind::Closed
    );
}
