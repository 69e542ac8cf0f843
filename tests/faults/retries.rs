//! Only what is safe to repeat, or was never written, is sent again.

use std::time::Duration;

use futures_util::future::join_all;
use memshard::{Effect, ErrorKind};
use memshard_stub::{Fault, When};
use memshard_tests::{Backend, HOUR, Relay, eventually, on_both};

use crate::rig::*;

on_both!(
    increments_whose_replies_are_lost_count_at_most_once,
    a_read_whose_reply_is_lost_is_retried,
    a_connection_closed_while_idle_fails_no_call,
    a_read_survives_a_forgotten_connection,
    a_write_into_a_forgotten_connection_leaves_no_old_value,
);

#[tokio::test]
async fn a_command_that_may_have_run_is_not_repeated() {
    let (stub, client) = stub_and_client().await;
    let cases = [
        ("incr", "11"),
        ("decr", "9"),
        ("append", "10x"),
        ("prepend", "x10"),
        ("add", "x"),
    ];
    for (verb, once) in cases {
        if verb != "add" {
            write(&client, verb, "10").await;
        }
        let when = When::commands([verb, "ma", "ms"]).key(verb);
        let trigger = stub.inject(when, Fault::CloseAfterRunning);
        let error = match verb {
            "incr" => failure(client.incr(verb, 1)).await,
            "decr" => failure(client.decr(verb, 1)).await,
            "append" => failure(client.append(verb, "x")).await,
            "prepend" => failure(client.prepend(verb, "x")).await,
            _ => failure(client.add(verb, "x", HOUR)).await,
        };
        assert_eq!(verdict(&error), (ErrorKind::Unavailable, Effect::Unknown));
        assert!(error.to_string().contains("unknown"), "{error}");
        assert_eq!(read(&client, verb).await.unwrap().trim(), once);
        assert_eq!(trigger.count(), 1, "{verb}");
    }
}

#[tokio::test]
async fn a_cas_that_may_have_run_is_not_reported_as_lost() {
    let (stub, client) = stub_and_client().await;
    write(&client, "k", "1").await;
    let trigger = stub.inject(stores_of("k").times(1), Fault::CloseAfterRunning);
    let mut runs = 0;
    let add_one = |old: Option<u64>| {
        runs += 1;
        old.unwrap() + 1
    };
    let error = failure(client.update("k", HOUR, add_one)).await;
    assert_eq!(error.effect(), Effect::Unknown);
    assert_eq!((runs, trigger.count()), (1, 1));
}

#[tokio::test]
async fn a_command_that_always_kills_the_connection_is_given_up() {
    let (stub, client) = stub_and_client().await;
    let trigger = stub.inject(reads_of("poison"), Fault::Close);
    failure(client.get::<String>("poison")).await;
    assert!((2..=3).contains(&trigger.count()), "{}", trigger.count());
    assert_eq!(client.get::<String>("other").await.unwrap(), None);
}

async fn increments_whose_replies_are_lost_count_at_most_once(backend: Backend) {
    let rig = Relayed::start(backend).await;
    write(&rig.client, "n", "0").await;
    let (mut sums, mut unknown) = (Vec::new(), 0);
    for _ in 0..20 {
        rig.relay.cut_before_next_reply();
        for result in join_all((0..10).map(|_| rig.client.incr("n", 1))).await {
            match result {
                Ok(sum) => sums.push(sum.unwrap()),
                Err(error) => unknown += usize::from(error.effect() == Effect::Unknown),
            }
        }
        read(&rig.client, "n").await;
    }
    let total: usize = read(&rig.client, "n").await.unwrap().parse().unwrap();
    assert!(unknown >= 20 && total >= 20);
    assert!((sums.len()..=sums.len() + unknown).contains(&total));
}

async fn a_read_whose_reply_is_lost_is_retried(backend: Backend) {
    let rig = Relayed::start(backend).await;
    write(&rig.client, "k", "v").await;
    for _ in 0..10 {
        rig.relay.cut_before_next_reply();
        assert_eq!(rig.client.get("k").await.unwrap(), Some("v".to_owned()));
    }
    assert_eq!(rig.client.snapshot()[0].reconnects, 10);
}

async fn a_connection_closed_while_idle_fails_no_call(backend: Backend) {
    let rig = Relayed::start(backend).await;
    for _ in 0..10 {
        rig.relay.cut();
        eventually("the close", async || rig.relay.open_connections() == 0).await;
        rig.relay.heal();
        rig.client.set("k", "v", HOUR).await.unwrap();
        assert_eq!(rig.client.get("k").await.unwrap(), Some("v".to_owned()));
    }
}

async fn a_read_survives_a_forgotten_connection(backend: Backend) {
    let server = backend.server().await;
    let relay = Relay::start(server.address()).await;
    let client = client_within(Duration::from_secs(2), [relay.address()]).await;
    write(&client, "k", "v").await;
    relay.black_hole();
    assert_eq!(client.get("k").await.unwrap(), Some("v".to_owned()));
    assert!(client.snapshot()[0].reconnects > 0);
}

async fn a_write_into_a_forgotten_connection_leaves_no_old_value(backend: Backend) {
    let server = backend.server().await;
    let relay = Relay::start(server.address()).await;
    let client = client_within(SHORT, [relay.address()]).await;
    write(&client, "k", "old").await;
    relay.black_hole();
    let _ = client.set("k", "new", HOUR).await;
    assert_ne!(read(&client, "k").await.as_deref(), Some("old"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_connection_has_its_keep_alive_timer_running() {
    let (stub, _client) = stub_and_client().await;
    let address: std::net::SocketAddr = stub.address().parse().unwrap();
    let port = format!(":{:04X}", address.port());
    eventually("a keep-alive timer", async || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets.lines().any(|line| {
            let columns: Vec<_> = line.split_whitespace().collect();
            columns[2].ends_with(&port) && columns[5].starts_with("02:")
        })
    })
    .await;
}
