//! Other releases of memcached, played by the stub, and options that change its replies.

use memshard::{Effect, ErrorKind};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{HOUR, Memcached, RawConnection, connect, eventually};

use crate::common::{assert_verbs_work, fetch_or, text};

const META: [&str; 4] = ["mg", "ms", "md", "ma"];

fn reply(text: &str) -> Fault {
    Fault::ReplaceReply(text.into())
}

#[tokio::test]
async fn releases_without_usable_meta_commands_get_classic_ones() {
    let releases = [
        ("mn", "ERROR\r\n"),
        ("mn", "EN\r\n"),
        ("stats", "STAT version 1.6.9\r\nEND\r\n"),
    ];
    for (command, answer) in releases {
        let stub = Stub::start().await.unwrap();
        let _release = stub.inject(When::command(command), reply(answer));
        let meta = stub.inject(When::commands(META), reply("ERROR\r\n"));
        assert_verbs_work(&connect([stub.address()]).await).await;
        assert_eq!(meta.count(), 0, "{answer}");
    }
}

#[tokio::test]
async fn a_miss_need_not_echo_its_opaque() {
    let stub = Stub::start().await.unwrap();
    let cache = connect([stub.address()]).await;
    let _before_1_6_18 = stub.inject(When::command("mg"), reply("EN\r\n"));
    assert!(cache.get_item::<u8>("k").await.unwrap().is_none());
    assert!(!cache.touch("k", HOUR).await.unwrap());
    assert!(!cache.delete("k").await.unwrap());
    assert_eq!(cache.snapshot()[0].reconnects, 0);
}

#[tokio::test]
async fn a_service_that_refuses_statistics_keeps_its_leases() {
    for refusal in [
        reply("ERROR\r\n"),
        reply("CLIENT_ERROR unsupported\r\n"),
        Fault::Close,
    ] {
        let stub = Stub::start().await.unwrap();
        let _refusal = stub.inject(When::command("stats"), refusal);
        let cache = connect([stub.address()]).await;
        let is_leased = || async {
            stub.peek("k")
                .map(|item| item.leased.to_string())
                .ok_or("no placeholder")
        };
        assert_eq!(cache.fetch("k", HOUR, is_leased).await.unwrap(), "true");
    }
}

#[tokio::test]
async fn one_lost_connection_does_not_make_a_server_a_proxy() {
    let stub = Stub::start().await.unwrap();
    let _once = stub.inject(When::command("mn").times(1), Fault::Close);
    let cache = connect([stub.address()]).await;
    cache.set("k", 1, HOUR).await.unwrap();
    assert!(
        cache
            .get_item::<u8>("k")
            .await
            .unwrap()
            .unwrap()
            .ttl
            .is_some()
    );
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn a_server_may_forbid_flushing() {
    let server = Memcached::builder().args(["-F"]).start().await;
    let cache = connect([server.address()]).await;
    cache.set("k", "kept", HOUR).await.unwrap();
    let error = cache.flush().await.remove(0).result.unwrap_err();
    assert!(
        error.effect() == Effect::Refused && error.to_string().contains("not allowed"),
        "{error}"
    );
    assert_eq!(text(&cache, "k").await.unwrap(), "kept");
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn a_full_server_that_may_not_evict_fails_only_the_stores() {
    // Values over half a megabyte are stored in chunks, and refused in other words.
    for len in [100_000, 700_000] {
        let server = Memcached::builder().args(["-M", "-m", "4"]).start().await;
        let cache = connect([server.address()]).await;
        cache.set("k", "kept", HOUR).await.unwrap();
        let entries = (0..8_000_000 / len).map(|number| (format!("big:{number}"), vec![0; len]));
        let (stored, found) = tokio::join!(cache.set_many(entries, HOUR), text(&cache, "k"));
        let errors = Vec::from_iter(stored.into_iter().filter_map(Result::err));
        assert!(!errors.is_empty());
        for error in errors {
            assert_eq!(
                (error.kind(), error.effect()),
                (ErrorKind::Server, Effect::Refused)
            );
            assert!(error.to_string().contains("memory"), "{error}");
        }
        assert_eq!(found.unwrap(), "kept");
        assert_eq!(fetch_or(&cache, "new", &"x".repeat(len)).await.len(), len);
        assert_eq!(cache.snapshot()[0].reconnects, 0);
    }
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn an_idle_timeout_fails_no_call() {
    let server = Memcached::builder()
        .args(["-o", "idle_timeout=1"])
        .start()
        .await;
    // In an owned fleet the polls would keep the connection from idling.
    let cache = memshard_tests::patient()
        .shared(true)
        .connect([server.address()]);
    let cache = cache.await.unwrap();
    cache.set("k", "kept", HOUR).await.unwrap();
    eventually("the server to close the connection", async || {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        RawConnection::open(server.address()).await.stats().await["idle_kicks"] != "0"
    })
    .await;
    assert_eq!(text(&cache, "k").await.unwrap(), "kept");
    let snapshot = cache.snapshot().remove(0);
    assert_eq!((snapshot.reconnects, snapshot.errors.len()), (1, 0));
}

#[tokio::test]
async fn the_connection_limit_is_named_and_waited_out() {
    let stub = Stub::start().await.unwrap();
    let full = stub.inject(When::any(), reply("ERROR Too many open connections\r\n"));
    let cache = connect([stub.address()]).await;
    let error = crate::common::read_error(&cache).await;
    assert!(
        error.to_string().contains("Too many open connections"),
        "{error}"
    );
    drop(full);
    crate::common::until_readable(&cache).await;
}
