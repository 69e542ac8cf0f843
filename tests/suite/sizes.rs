//! Values up to the server's item limit, and past it.

use memshard::{Effect, ErrorKind};
use memshard_tests::{Backend, HOUR, ServerOptions, connect, on_both};

use crate::common::{Outage, kind, long_lease, one_server, text};

on_both!(
    whatever_the_server_accepts_can_be_stored,
    an_oversized_conditional_write_keeps_the_value,
    an_oversized_load_is_returned_and_frees_its_lease,
);

const MIB: usize = 1 << 20;

async fn whatever_the_server_accepts_can_be_stored(backend: Backend) {
    for limit in [64 * 1024, MIB, 24 * MIB] {
        let options = ServerOptions {
            item_size_limit: Some(limit),
            ..Default::default()
        };
        let server = backend.server_with(options).await;
        let cache = connect([server.address()]).await;
        let pattern = Vec::from_iter(0..=250u8).repeat(limit / 251 + 1);
        // An item is its key, its value and 59 bytes more.
        let largest = limit - 59 - "k".len();
        for len in [1, 4095, 4096, 16_385, largest] {
            cache.set("k", &pattern[..len], HOUR).await.unwrap();
            let found: Vec<u8> = cache.get("k").await.unwrap().unwrap();
            assert!(
                found == pattern[..len],
                "{len} bytes under a limit of {limit}"
            );
        }
        for len in [largest + 1, limit + 1] {
            cache.set("k", "old", HOUR).await.unwrap();
            let error = cache.set("k", &pattern[..len], HOUR).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
            assert_ne!(error.effect(), Effect::Unknown);
            assert_eq!(
                text(&cache, "k").await,
                None,
                "the old value is out of date"
            );
        }
        assert_eq!(cache.snapshot()[0].reconnects, 0);
    }
}

async fn an_oversized_conditional_write_keeps_the_value(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    cache.set("lock", "held", HOUR).await.unwrap();
    for huge in [vec![0; MIB - 1], vec![0; 2 * MIB]] {
        assert_eq!(
            kind(cache.add("lock", &huge, HOUR).await),
            ErrorKind::TooLarge
        );
        assert_eq!(kind(cache.append("lock", &huge).await), ErrorKind::TooLarge);
        assert_eq!(text(&cache, "lock").await.unwrap(), "held");
    }
    let half = vec![0; MIB / 2];
    cache.set("half", &half, HOUR).await.unwrap();
    assert!(!cache.append("half", &half).await.unwrap());
    assert!(cache.get("half").await.unwrap() == Some(half));
}

async fn an_oversized_load_is_returned_and_frees_its_lease(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    for len in [MIB - 1, 2 * MIB, 1] {
        let fetch = cache.fetch("k", long_lease(), || async {
            Ok::<_, Outage>(vec![0u8; len])
        });
        let fetched = memshard_tests::in_time("the lease to be free", fetch).await;
        assert_eq!(fetched.unwrap().len(), len);
    }
    assert_eq!(cache.snapshot()[0].oversized_values, 2);
}

/// A server refuses a value by its header, long before the client has written all of it.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_call_behind_the_rest_of_a_refused_value_is_answered() {
    // Behind a proxy the client does not know the limit, so it sends the value.
    let stub = memshard_stub::Stub::builder()
        .without_meta()
        .start()
        .await
        .unwrap();
    let cache = connect([stub.address()]).await;
    let huge = memshard::Bytes::from(vec![0; 64 * MIB]);
    for _ in 0..3 {
        assert_eq!(
            kind(cache.add("k", huge.clone(), HOUR).await),
            ErrorKind::TooLarge
        );
        assert_eq!(
            memshard_tests::in_time("the next call", text(&cache, "k")).await,
            None
        );
    }
}
