//! Text authentication, against `memcached -Y`.

use std::time::Instant;

use memshard::{Builder, Effect, ErrorKind};
use memshard_stub::Stub;
use memshard_tests::{
    HOUR, Memcached, RawConnection, Relay, ReservedPort, Trace, connect, patient,
};
use tempfile::NamedTempFile;

use crate::common::{assert_verbs_work, fetch_or, read_error, text, until_readable};

const USER: &str = "shop-7f3a";
const PASSWORD: &str = "hunter2:91c4";

fn logging_in() -> Builder {
    patient().credentials(USER, PASSWORD)
}

/// A server, and the file that it reads its users from at each start.
async fn guarded(password: &str) -> (Memcached, NamedTempFile) {
    let users = NamedTempFile::new().unwrap();
    std::fs::write(&users, format!("{USER}:{password}\n")).unwrap();
    let builder = Memcached::builder().args(["-Y"]).args([users.path()]);
    (builder.start().await, users)
}

#[track_caller]
fn assert_hidden(shown: &str) {
    assert!(
        !shown.contains(USER) && !shown.contains(PASSWORD),
        "{shown}"
    );
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn every_connection_logs_in_also_after_a_restart() {
    let trace = Trace::start();
    let (server, _users) = guarded(PASSWORD).await;
    let cache = logging_in().connect([server.address()]).await.unwrap();
    assert_verbs_work(&cache).await;
    cache.set("k", 1, HOUR).await.unwrap();
    let item = cache.get_item::<u8>("k").await.unwrap().unwrap();
    assert!(item.ttl.is_some(), "the server was taken for a proxy");
    cache.flush().await.remove(0).result.unwrap();

    server.restart().await;
    until_readable(&cache).await;
    let stats = cache.stats("").await.unwrap().remove(0).result.unwrap();
    assert_eq!(stats["auth_errors"], "0");
    assert!(trace.text().contains("connected"));
    assert_hidden(&format!("{:?} {cache:?} {}", logging_in(), trace.text()));
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn a_wrong_password_is_reported_without_a_storm_and_tried_again() {
    let trace = Trace::start();
    let (server, users) = guarded("another").await;
    let relay = Relay::start(server.address()).await;
    let started = Instant::now();
    let cache = logging_in().connect([relay.address()]).await.unwrap();
    for _ in 0..300 {
        let error = read_error(&cache).await;
        assert_eq!(
            (error.kind(), error.effect()),
            (ErrorKind::Authentication, Effect::NotSent)
        );
        assert!(error.to_string().contains("password"), "{error}");
        assert_hidden(&format!("{error:?}"));
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    let dials = relay.total_connections() as u64;
    assert!(
        dials <= 1 + started.elapsed().as_secs(),
        "{dials} connections"
    );
    assert_eq!(fetch_or(&cache, "k", "loaded").await, "loaded");

    std::fs::write(&users, format!("{USER}:{PASSWORD}\n")).unwrap();
    server.restart().await;
    until_readable(&cache).await;
    assert!(trace.text().contains("authentication failed"));
    assert_hidden(&trace.text());
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn missing_credentials_are_reported() {
    let (server, _users) = guarded(PASSWORD).await;
    let cache = connect([server.address()]).await;
    for error in [
        read_error(&cache).await,
        cache.version().await.remove(0).result.unwrap_err(),
    ] {
        assert!(
            error.kind() == ErrorKind::Authentication
                && error.to_string().contains("no credentials"),
            "{error}"
        );
    }
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn a_server_without_authentication_never_gets_the_credentials() {
    let server = Memcached::start().await;
    // Shared, so that there is no roster and nothing at all is stored.
    let cache = logging_in()
        .shared(true)
        .connect([server.address()])
        .await
        .unwrap();
    assert_eq!(text(&cache, "auth").await, None);
    cache.version().await.remove(0).result.unwrap();
    let stats = RawConnection::open(server.address()).await.stats().await;
    assert_eq!((&*stats["cmd_set"], &*stats["total_items"]), ("0", "0"));
}

#[tokio::test]
async fn one_list_may_mix_guarded_and_open_servers() {
    let guarded = Stub::builder()
        .credentials(USER, PASSWORD)
        .start()
        .await
        .unwrap();
    let open = Stub::start().await.unwrap();
    assert_verbs_work(
        &logging_in()
            .connect([guarded.address(), open.address()])
            .await
            .unwrap(),
    )
    .await;
    assert!(guarded.item_count() > 0 && open.item_count() > 0);
}

#[tokio::test]
async fn credentials_that_are_not_one_word_are_refused_unquoted() {
    let port = ReservedPort::ipv4();
    let bad = [" x", "\r", "\n", "\0", "\r\nflush_all"].map(|tail| format!("{PASSWORD}{tail}"));
    for bad in bad.iter().map(String::as_str).chain([""]) {
        for (user, password, what) in [(bad, PASSWORD, "user name"), (USER, bad, "password")] {
            let error = patient()
                .credentials(user, password)
                .connect([port.address()])
                .await
                .unwrap_err();
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(what),
                "{error}"
            );
            assert_hidden(&format!("{error:?}"));
        }
    }
}
