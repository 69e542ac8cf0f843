//! Which keys, prefixes and arguments are accepted.

use std::time::Duration;

use memshard::{Bytes, Client, Effect, Error, ErrorKind, FetchError};
use memshard_stub::Stub;
use memshard_tests::{Backend, HOUR, ServerOptions, connect, on_both};

use crate::common::{Outage, kind, one_server, text};

on_both!(
    odd_keys_work_with_every_verb,
    prefixes_nest_and_count_towards_the_limit
);

const INJECTIONS: [&str; 5] = ["a b", "a\rb", "a\nb", "a\0b", "k\r\nflush_all"];

/// The error of each verb that takes a key.
async fn errors_of_every_verb(cache: &Client, key: &str, cas: memshard::Cas) -> Vec<Error> {
    let loader = || async { Err::<u8, _>(Outage) };
    let Err(FetchError::Cache(fetch_error)) = cache.fetch(key, HOUR, loader).await else {
        panic!("fetch accepted {key:?}");
    };
    let loader = |_| async { Err::<Vec<(&str, u8)>, _>(Outage) };
    vec![
        fetch_error,
        cache
            .fetch_many([key], HOUR, loader)
            .await
            .unwrap()
            .remove(0)
            .unwrap_err(),
        cache.get::<Bytes>(key).await.unwrap_err(),
        cache.get_item::<Bytes>(key).await.unwrap_err(),
        cache.get_and_touch::<Bytes>(key, HOUR).await.unwrap_err(),
        cache.get_many::<Bytes>([key]).await.remove(0).unwrap_err(),
        cache.set(key, 1, HOUR).await.unwrap_err(),
        cache
            .set_many([(key, 1)], HOUR)
            .await
            .remove(0)
            .unwrap_err(),
        cache.add(key, 1, HOUR).await.unwrap_err(),
        cache.replace(key, 1, HOUR).await.unwrap_err(),
        cache.cas(key, 1, HOUR, cas).await.unwrap_err(),
        cache.update(key, HOUR, |_| 1).await.unwrap_err(),
        cache.append(key, "1").await.unwrap_err(),
        cache.prepend(key, "1").await.unwrap_err(),
        cache.incr(key, 1).await.unwrap_err(),
        cache.decr(key, 1).await.unwrap_err(),
        cache.incr_or_create(key, 1, HOUR).await.unwrap_err(),
        cache.touch(key, HOUR).await.unwrap_err(),
        cache
            .invalidate(key, Duration::from_secs(1))
            .await
            .unwrap_err(),
        cache.delete(key).await.unwrap_err(),
        cache.delete_many([key]).await.remove(0).unwrap_err(),
    ]
}

#[tokio::test]
async fn bad_keys_prefixes_and_arguments_never_reach_the_wire() {
    let stub = Stub::start().await.unwrap();
    let cache = connect([stub.address()]).await;
    cache.set("good", 1, HOUR).await.unwrap();
    let cas = cache.get_item::<u8>("good").await.unwrap().unwrap().cas;
    stub.record();

    let long = "k".repeat(251);
    let cases = INJECTIONS.map(|key| (key, "space, CR, LF or NUL"));
    for (key, cause) in cases
        .into_iter()
        .chain([("", "empty"), (&long, "too long")])
    {
        for error in errors_of_every_verb(&cache, key, cas).await {
            assert_eq!(
                (error.kind(), error.effect()),
                (ErrorKind::InvalidKey, Effect::NotSent)
            );
            let message = error.to_string();
            assert!(
                message.contains(cause) && !message.contains(char::is_control),
                "{message:?}"
            );
        }
    }
    for word in INJECTIONS.into_iter().chain([long.as_str()]) {
        assert_eq!(kind(cache.with_prefix(word)), ErrorKind::InvalidKey);
        assert_eq!(kind(cache.stats(word).await), ErrorKind::Config);
    }
    assert_eq!(text(&cache, "good").await.unwrap(), "1");
    assert_eq!(stub.take_commands(), ["get good"]);
}

async fn odd_keys_work_with_every_verb(backend: Backend) {
    // Without CAS the client uses classic commands alone.
    for without_cas in [false, true] {
        let server = backend
            .server_with(ServerOptions {
                without_cas,
                ..Default::default()
            })
            .await;
        let cache = connect([server.address()]).await;
        let odd: [&[u8]; 9] = [
            b"noreply",
            b"0",
            b"q",
            b"END",
            b"VALUE",
            b"a\tb\x01\x7f",
            b"\xff\xfe",
            "é€".as_bytes(),
            &[b'k'; 250],
        ];
        for key in odd {
            assert!(cache.add(key, 1, HOUR).await.unwrap());
            cache.set(key, 2, HOUR).await.unwrap();
            assert!(cache.replace(key, 3, HOUR).await.unwrap());
            assert!(cache.append(key, "0").await.unwrap());
            assert!(cache.prepend(key, "1").await.unwrap());
            assert!(cache.touch(key, HOUR).await.unwrap());
            assert_eq!(cache.incr(key, 2).await.unwrap(), Some(132));
            assert_eq!(cache.decr(key, 1).await.unwrap(), Some(131));
            assert_eq!(cache.get_and_touch(key, HOUR).await.unwrap(), Some(131));
            assert!(cache.delete(key).await.unwrap());
            assert!(!cache.delete(key).await.unwrap());
            let fetched = cache
                .fetch(key, HOUR, || async { Ok::<_, Outage>(7) })
                .await;
            assert_eq!(fetched.unwrap(), 7);
            assert_eq!(cache.get(key).await.unwrap(), Some(7));
            cache.invalidate(key, Duration::ZERO).await.unwrap();
            assert_eq!(cache.get::<u8>(key).await.unwrap(), None);
        }
        assert_eq!(cache.snapshot()[0].reconnects, 0);
    }
}

async fn prefixes_nest_and_count_towards_the_limit(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let app = cache.with_prefix("app:").unwrap();
    let users = app.with_prefix("user:").unwrap();
    users.set("7", "Ada", HOUR).await.unwrap();
    assert_eq!(server.raw().await.get("app:user:7").await.unwrap(), b"Ada");
    assert_eq!(text(&app, "user:7").await.unwrap(), "Ada");
    assert_eq!(text(&app, "7").await, None);

    app.set("k".repeat(246), 1, HOUR).await.unwrap();
    assert_eq!(
        kind(app.set("k".repeat(247), 1, HOUR).await),
        ErrorKind::InvalidKey
    );
    assert_eq!(kind(app.set("", 1, HOUR).await), ErrorKind::InvalidKey);
    assert_eq!(
        kind(app.with_prefix("p".repeat(246))),
        ErrorKind::InvalidKey
    );
}

#[tokio::test]
async fn prefixed_handles_share_one_connection() {
    let stub = Stub::start().await.unwrap();
    let cache = connect([stub.address()]).await;
    for prefix in ["a:", "b:", ""] {
        cache
            .with_prefix(prefix)
            .unwrap()
            .set("k", 1, HOUR)
            .await
            .unwrap();
    }
    assert_eq!((stub.item_count(), stub.total_connections()), (3, 1));
}
