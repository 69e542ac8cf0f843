//! Each fault does what its documentation says.

use std::time::{Duration, Instant};

use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, RawConnection, eventually, in_time, on_both};

use super::start;
use crate::harness::assert_silent;

const SET: &str = "set k 0 0 1\r\nx";
const AN_HOUR: Duration = Duration::from_secs(3600);

on_both!(
    a_frozen_server_runs_what_was_sent_once_resumed,
    a_restart_loses_items_connections_and_tokens,
);

async fn a_frozen_server_runs_what_was_sent_once_resumed(backend: Backend) {
    let server = backend.server().await;
    let mut waiting = server.raw().await;
    waiting.set("a", "x").await;
    server.freeze();
    server.freeze();
    server.raw().await.send(SET).await;
    waiting.send("delete a").await;
    assert_silent(&mut waiting).await;

    server.resume();
    assert_eq!(waiting.reply().await, "DELETED");
    eventually("the closed connection's set to run", async || {
        waiting.get("k").await.is_some()
    })
    .await;
}

async fn a_restart_loses_items_connections_and_tokens(backend: Backend) {
    let server = backend.server().await;
    let mut before = server.raw().await;
    let first_token = before.request("ms k 1 c\r\nx").await;
    let pid = before.stats().await["pid"].clone();
    server.freeze();
    server.restart().await;

    assert_eq!(before.read_to_close().await, "");
    let mut after = server.raw().await;
    assert_eq!(after.get("k").await, None);
    assert_eq!(after.request("ms k 1 c\r\nx").await, first_token);
    assert_ne!(after.stats().await["pid"], pid);
}

#[tokio::test]
async fn a_long_pipeline_outlives_its_connection() {
    let (stub, mut raw) = start(Stub::builder()).await;
    raw.set("big", "v".repeat(100_000)).await;
    stub.freeze();
    raw.send("get big\r\n".repeat(3000) + SET).await;
    drop(raw);
    assert_eq!(stub.peek("k"), None);
    stub.heal();
    eventually("the last command", async || stub.peek("k").is_some()).await;
}

#[tokio::test]
async fn a_cut_closes_connections_and_keeps_data() {
    let (stub, mut raw) = start(Stub::builder()).await;
    raw.set("k", "x").await;
    assert_eq!(stub.open_connections(), 1);
    stub.cut();
    assert_eq!(raw.read_to_close().await, "");
    let mut refused = RawConnection::open(stub.address()).await;
    assert_eq!(refused.read_to_close().await, "");
    assert_eq!((stub.open_connections(), stub.total_connections()), (0, 2));

    stub.heal();
    let mut raw = RawConnection::open(stub.address()).await;
    assert_eq!(raw.get("k").await.unwrap(), b"x");
}

#[tokio::test]
async fn a_delay_holds_replies_back_until_it_ends_or_is_healed() {
    let (stub, mut raw) = start(Stub::builder()).await;
    let (delay, started) = (Duration::from_millis(20), Instant::now());
    stub.delay(delay);
    raw.get("k").await;
    assert!(started.elapsed() >= delay);

    stub.delay(AN_HOUR);
    raw.send(SET).await;
    eventually("the set to run", async || stub.peek("k").is_some()).await;
    stub.heal();
    assert_eq!(raw.reply().await, "STORED");
}

#[tokio::test]
async fn a_held_command_waits_while_others_go_on() {
    for fault in [Fault::Hold, Fault::Delay(AN_HOUR)] {
        let (stub, mut raw) = start(Stub::builder()).await;
        let trigger = stub.inject(When::command("delete").times(1), fault);
        raw.send(format!("{SET}\r\ndelete k\r\nget k")).await;
        in_time("the hold", trigger.fired()).await;
        assert_eq!(raw.reply().await, "STORED");

        let mut other = RawConnection::open(stub.address()).await;
        assert_eq!(other.get("k").await.unwrap(), b"x");
        assert_eq!(other.request("delete other").await, "NOT_FOUND");
        drop(trigger);
        assert_eq!(raw.reply().await, "DELETED");
        assert_eq!(raw.reply().await, "END");
    }
}

#[tokio::test]
async fn a_delayed_command_runs_by_itself() {
    let (stub, mut raw) = start(Stub::builder()).await;
    let (delay, started) = (Duration::from_millis(20), Instant::now());
    let _trigger = stub.inject(When::any(), Fault::Delay(delay));
    assert_eq!(raw.request(SET).await, "STORED");
    assert!(started.elapsed() >= delay);
}

#[tokio::test]
async fn a_held_reply_describes_the_moment_that_the_command_ran() {
    let (stub, mut raw) = start(Stub::builder()).await;
    let trigger = stub.inject(When::command("get"), Fault::HoldReply);
    raw.send("get k").await;
    in_time("the hold", trigger.fired()).await;
    RawConnection::open(stub.address())
        .await
        .set("k", "x")
        .await;
    assert_silent(&mut raw).await;
    trigger.release();
    assert_eq!(raw.reply().await, "END");
    assert_eq!(raw.get("k").await.unwrap(), b"x");
}

#[tokio::test]
async fn replies_are_lost_or_damaged_as_asked() {
    for (fault, received, runs) in [
        (Fault::Close, "MN\r\n", false),
        (Fault::CloseAfterRunning, "MN\r\n", true),
        (Fault::TruncateReply(3), "MN\r\nSTO", true),
        (Fault::CorruptReply, "MN\r\n??ORED\r\nMN\r\n", true),
        (Fault::ReplaceReply("NO".into()), "MN\r\nNOMN\r\n", true),
    ] {
        let (stub, mut raw) = start(Stub::builder()).await;
        let trigger = stub.inject(When::command("set"), fault.clone());
        raw.send(format!("mn\r\n{SET}\r\nmn\r\nquit")).await;
        assert_eq!(raw.read_to_close().await, received, "{fault:?}");
        assert_eq!(stub.peek("k").is_some(), runs, "{fault:?}");
        assert_eq!(trigger.count(), 1);
    }
}

#[tokio::test]
async fn a_rule_matches_by_name_key_and_count() {
    let (stub, mut raw) = start(Stub::builder()).await;
    let when = When::commands(["get", "mg"]).key("foo").times(3);
    let _trigger = stub.inject(when, Fault::ReplaceReply("HIT\r\n".into()));
    for (request, reply) in [
        ("get food", "END"),
        ("gets foo", "END"),
        ("get a foo b", "HIT"),
        ("mg foo v", "HIT"),
        ("mg Zm9v b", "HIT"),
        ("get foo", "END"),
    ] {
        assert_eq!(raw.request(request).await, reply, "{request}");
    }
}
