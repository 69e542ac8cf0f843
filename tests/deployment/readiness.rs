//! Whether servers have answered, and why not.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use memshard::discovery::Dns;
use memshard::{Client, Error, ErrorKind, ServerState};
use memshard_stub::Stub;
use memshard_tests::{Backend, HOUR, ReservedPort, connect, eventually, on_both, patient};

on_both!(
    a_server_is_connecting_until_it_answers,
    ready_names_every_server_that_is_down,
    a_codec_error_is_the_source_and_no_outage
);

fn io_cause(error: &Error) -> Option<io::ErrorKind> {
    Some(error.source()?.downcast_ref::<io::Error>()?.kind())
}

async fn a_server_is_connecting_until_it_answers(backend: Backend) {
    let fleet = backend.fleet(1).await;
    fleet[0].freeze();
    let cache = patient()
        .shared(true)
        .connect(fleet.addresses())
        .await
        .unwrap();
    let hasty = Client::builder()
        .shared(true)
        .timeout(Duration::from_millis(50));
    let hasty = hasty.connect(fleet.addresses()).await.unwrap();
    assert!(hasty.ready().await.unwrap_err().is_outage());
    assert_eq!(cache.snapshot()[0].state, ServerState::Connecting);

    let (ready, ()) = tokio::join!(cache.ready(), async { fleet[0].resume() });
    ready.unwrap();
    let seen = &cache.snapshot()[0];
    assert_eq!((seen.state, seen.misses), (ServerState::Up, 0));
    assert!(seen.last_error.is_none());
    cache.close().await;
    assert_eq!(cache.ready().await.unwrap_err().kind(), ErrorKind::Closed);
}

async fn ready_names_every_server_that_is_down(backend: Backend) {
    let fleet = backend.fleet(1).await;
    let ports = [ReservedPort::ipv4(), ReservedPort::ipv4()];
    let (up, [first, second]) = (
        fleet[0].address(),
        ports.each_ref().map(ReservedPort::address),
    );
    let cache = connect([&up, &first, &second]).await;
    let error = cache.ready().await.unwrap_err();
    let message = error.to_string();
    assert_eq!(error.server(), Some(&*first));
    assert!(
        message.contains(&second) && !message.contains(&up),
        "{message}"
    );
    let seen = &cache.snapshot()[2];
    assert_eq!(seen.state, ServerState::Down);
    for error in [&error, seen.last_error.as_ref().unwrap()] {
        assert_eq!(io_cause(error), Some(io::ErrorKind::ConnectionRefused));
    }

    let tier = format!("tier=round-robin({first}|{up})");
    connect([tier]).await.ready().await.unwrap();
}

#[tokio::test]
async fn ready_notices_a_server_that_went_away_while_idle() {
    let stub = Stub::start().await.unwrap();
    let cache = Client::builder()
        .shared(true)
        .connect(stub.address())
        .await
        .unwrap();
    eventually("an answer", async || cache.ready().await.is_ok()).await;
    stub.cut();
    assert!(cache.ready().await.unwrap_err().is_outage());
}

#[tokio::test]
async fn a_wrong_password_is_never_up() {
    let stub = Stub::builder()
        .credentials("app", "right")
        .start()
        .await
        .unwrap();
    let builder = patient().shared(true).credentials("app", "wrong");
    let cache = builder.connect(stub.address()).await.unwrap();
    assert_ne!(cache.snapshot()[0].state, ServerState::Up);
    let error = cache.ready().await.unwrap_err();
    let seen = cache.snapshot().remove(0);
    assert_eq!(seen.state, ServerState::Down);
    let kinds = [error.kind(), seen.last_error.unwrap().kind()];
    assert_eq!(kinds, [ErrorKind::Authentication; 2]);
}

async fn a_codec_error_is_the_source_and_no_outage(backend: Backend) {
    let fleet = backend.fleet(1).await;
    let cache = connect(fleet.addresses()).await;
    cache.set("k", b"sesame\xff", HOUR).await.unwrap();
    let error = cache.get::<String>("k").await.unwrap_err();
    assert!(error.source().unwrap().is::<std::str::Utf8Error>());
    assert!(!error.is_outage());
}

#[tokio::test]
async fn a_failed_discovery_leads_to_the_resolver() {
    let builder = patient().resolver(|_| async { Err(io::ErrorKind::PermissionDenied.into()) });
    let error = builder
        .discover(Dns::new("cache.test", 1))
        .await
        .unwrap_err();
    let cause = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!(io_cause(cause), Some(io::ErrorKind::PermissionDenied));
}
