//! The harness itself: other tests prove nothing if its faults do not happen.

use std::time::{Duration, Instant};

use memshard_stub::Stub;
use memshard_tests::{Backend, Memcached, RawConnection, Relay, Twemproxy, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// A busy machine can make this miss a reply, but never fail wrongly.
pub async fn assert_silent(raw: &mut RawConnection) {
    let reply = timeout(Duration::from_millis(30), raw.reply()).await;
    assert!(reply.is_err(), "unexpected reply: {reply:?}");
}

async fn relayed_stub() -> (Stub, Relay, RawConnection) {
    let stub = Stub::start().await.unwrap();
    let relay = Relay::start(stub.address()).await;
    let mut raw = RawConnection::open(relay.address()).await;
    raw.set("k", "1").await;
    (stub, relay, raw)
}

#[tokio::test]
async fn a_relay_delays_and_stalls_without_loss() {
    let (stub, relay, mut raw) = relayed_stub().await;
    let (delay, started) = (Duration::from_millis(20), Instant::now());
    relay.delay(delay);
    assert_eq!(raw.get("k").await.unwrap(), b"1");
    assert!(started.elapsed() >= delay);

    relay.stall();
    raw.send("delete k").await;
    assert_silent(&mut raw).await;
    assert!(stub.peek("k").is_some());
    relay.resume();
    assert_eq!(raw.reply().await, "DELETED");
}

#[tokio::test]
async fn a_relay_cuts_and_heals() {
    let (stub, relay, mut raw) = relayed_stub().await;
    relay.cut();
    assert_eq!(raw.read_to_close().await, "");
    let mut refused = RawConnection::open(relay.address()).await;
    assert_eq!(refused.read_to_close().await, "");
    eventually("the far side to close", async || {
        stub.open_connections() == 0
    })
    .await;

    relay.heal();
    RawConnection::open(relay.address())
        .await
        .set("k", "2")
        .await;
    assert_eq!(relay.total_connections(), 3);
    eventually("no open connection", async || relay.open_connections() == 0).await;
}

#[tokio::test]
async fn a_relay_loses_one_reply() {
    let (_stub, relay, mut raw) = relayed_stub().await;
    relay.cut_before_next_reply();
    raw.send("incr k 1").await;
    assert_eq!(raw.read_to_close().await, "");
    let mut next = RawConnection::open(relay.address()).await;
    assert_eq!(next.get("k").await.unwrap(), b"2");
}

#[tokio::test]
async fn a_relay_forgets_only_old_connections() {
    let (_stub, relay, mut raw) = relayed_stub().await;
    relay.black_hole();
    raw.send("delete k").await;
    assert_silent(&mut raw).await;
    let mut next = RawConnection::open(relay.address()).await;
    assert_eq!(next.get("k").await.unwrap(), b"1");
}

#[tokio::test]
async fn a_relay_passes_on_a_half_close() {
    let (_stub, relay, _) = relayed_stub().await;
    let mut socket = TcpStream::connect(relay.address()).await.unwrap();
    socket.write_all(b"mn\r\n").await.unwrap();
    socket.shutdown().await.unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    assert_eq!(reply, "MN\r\n");
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn memcached_returns_to_its_address_after_a_kill() {
    let builders = [
        Memcached::builder(),
        Memcached::builder().ipv6(),
        Memcached::builder().unix_socket(),
    ];
    for builder in builders {
        let server = builder.start().await;
        let mut raw = RawConnection::open(server.address()).await;
        assert_eq!(raw.stats().await["pid"], server.pid().to_string());
        server.kill();
        assert_eq!(raw.read_to_close().await, "");
        server.restart().await;
        RawConnection::open(server.address())
            .await
            .set("k", "x")
            .await;
    }
}

#[tokio::test]
#[ignore = "needs nutcracker"]
async fn twemproxy_spreads_keys_and_follows_its_options() {
    let fleet = Backend::Stub.fleet(2).await;
    let proxy = Twemproxy::builder()
        .named_server("a", &fleet[0].address(), 1)
        .named_server("b", &fleet[1].address(), 2)
        .hash("md5")
        .distribution("ketama")
        .hash_tag("{}")
        .timeout(Duration::from_secs(20))
        .start()
        .await;
    let mut raw = RawConnection::open(proxy.address()).await;
    for n in 0..20 {
        raw.set(&format!("{{same}}{n}"), "x").await;
    }
    let mut counts = Vec::new();
    for server in fleet.iter() {
        counts.push(server.raw().await.stats().await["curr_items"].clone());
    }
    counts.sort();
    assert_eq!(counts, ["0", "20"]);

    let plain = Twemproxy::start(fleet.addresses()).await;
    let mut raw = RawConnection::open(plain.address()).await;
    raw.set("k", "x").await;
    raw.send("mn").await;
    assert_eq!(raw.read_to_close().await, "");
}
