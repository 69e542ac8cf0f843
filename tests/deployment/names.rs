//! Host names and DNS discovery, through an injected resolver that knows only loopback.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use memshard::discovery::Dns;
use memshard::{Builder, Client, ErrorKind};
use memshard_stub::Stub;
use memshard_tests::{
    Backend, HOUR, TestServer, count_hits, eventually, in_time, keys, on_both, patient, store_all,
};
use parking_lot::Mutex;
use tokio::net::TcpSocket;

use crate::common::{read_error, server_ids, text, until_readable, until_servers};

on_both!(
    a_name_is_resolved_again_at_each_reconnect,
    each_address_of_a_name_is_tried,
    the_last_answer_serves_while_the_resolver_is_broken,
    a_name_that_does_not_resolve_yet_joins_later,
);

const HOST: &str = "cache.test";

#[derive(Clone, Copy)]
enum Answer {
    /// The last octets of addresses in 127.0.0.0/24.
    Hosts(&'static [u8]),
    Failure,
    Silence,
}

const BROKEN: [Answer; 3] = [Answer::Failure, Answer::Hosts(&[]), Answer::Silence];

/// The present answer, and how often it has been given.
#[derive(Clone)]
struct Resolver(Arc<Mutex<(Answer, usize)>>);

impl Resolver {
    fn new(answer: Answer) -> Resolver {
        Resolver(Arc::new(Mutex::new((answer, 0))))
    }

    fn set(&self, answer: Answer) {
        *self.0.lock() = (answer, 0);
    }

    async fn until_asked(&self, times: usize) {
        eventually("the resolver to be asked", async || {
            self.0.lock().1 >= times
        })
        .await;
    }

    fn install(&self, builder: Builder) -> Builder {
        let state = self.0.clone();
        builder.resolver(move |host| {
            assert_eq!(host, HOST);
            let mut state = state.lock();
            state.1 += 1;
            let answer = state.0;
            async move {
                match answer {
                    Answer::Hosts(hosts) => Ok(hosts.iter().copied().map(loopback).collect()),
                    Answer::Failure => Err(io::Error::other("SERVFAIL")),
                    Answer::Silence => std::future::pending().await,
                }
            }
        })
    }

    async fn connect(&self, builder: Builder, server: &TestServer) -> Client {
        let name = format!("{HOST}:{}", port(&server.address()));
        self.install(builder).connect([name]).await.unwrap()
    }
}

fn loopback(host: u8) -> IpAddr {
    [127, 0, 0, host].into()
}

fn port(address: &str) -> u16 {
    address.parse::<SocketAddr>().unwrap().port()
}

/// A stub on the port of `address`, at another loopback address.
async fn sibling(address: &str, host: u8) -> Stub {
    let address = SocketAddr::new(loopback(host), port(address));
    Stub::builder().listen(address).start().await.unwrap()
}

async fn a_name_is_resolved_again_at_each_reconnect(backend: Backend) {
    let old = backend.server().await;
    let new = sibling(&old.address(), 2).await;
    let resolver = Resolver::new(Answer::Hosts(&[1]));
    let cache = resolver.connect(patient(), &old).await;
    cache.set("k", "on old", HOUR).await.unwrap();
    let layout = cache.placement().fingerprint();

    resolver.set(Answer::Hosts(&[2]));
    assert_eq!(text(&cache, "k").await.unwrap(), "on old");
    old.kill();
    until_readable(&cache).await;
    cache.set("k", "on new", HOUR).await.unwrap();
    assert_eq!(new.peek("k").unwrap().value, "on new");
    assert_eq!(cache.placement().fingerprint(), layout, "keys stay put");
}

async fn each_address_of_a_name_is_tried(backend: Backend) {
    let server = backend.server().await;
    let refusing = TcpSocket::new_v4().unwrap();
    refusing
        .bind(SocketAddr::new(loopback(2), port(&server.address())))
        .unwrap();
    let cache = Resolver::new(Answer::Hosts(&[2, 1]))
        .connect(patient(), &server)
        .await;
    cache.set("k", "v", HOUR).await.unwrap();
    assert_eq!(server.raw().await.get("k").await.unwrap(), b"v");
}

#[tokio::test]
async fn an_address_that_accepts_but_does_not_serve_is_passed_over() {
    let server = Backend::Stub.server().await;
    let broken = sibling(&server.address(), 2).await;
    for fault in [Stub::cut, Stub::freeze] {
        broken.heal();
        fault(&broken);
        until_readable(
            &Resolver::new(Answer::Hosts(&[2, 1]))
                .connect(Client::builder(), &server)
                .await,
        )
        .await;
    }
}

async fn the_last_answer_serves_while_the_resolver_is_broken(backend: Backend) {
    let server = backend.server().await;
    let resolver = Resolver::new(Answer::Hosts(&[1]));
    let cache = resolver.connect(Client::builder(), &server).await;
    until_readable(&cache).await;
    for answer in BROKEN {
        resolver.set(answer);
        server.restart().await;
        until_readable(&cache).await;
        resolver.until_asked(1).await;
    }
}

async fn a_name_that_does_not_resolve_yet_joins_later(backend: Backend) {
    let server = backend.server().await;
    for (answer, cause) in [
        (Answer::Failure, "SERVFAIL"),
        (Answer::Hosts(&[]), "no address"),
    ] {
        let resolver = Resolver::new(answer);
        let cache = resolver.connect(patient(), &server).await;
        let error = read_error(&cache).await;
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error.to_string().contains(HOST) && error.to_string().contains(cause),
            "{error}"
        );
        resolver.set(Answer::Hosts(&[1]));
        until_readable(&cache).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_resolver_does_not_hold_a_call_past_its_deadline() {
    let builder = Resolver::new(Answer::Silence).install(Client::builder());
    let cache = builder.clone().connect([HOST]).await.unwrap();
    let started = tokio::time::Instant::now();
    read_error(&cache).await;
    assert!(
        started.elapsed() < Duration::from_millis(1200),
        "{:?}",
        started.elapsed()
    );
    let discovered = in_time("discovery to fail", builder.discover(Dns::new(HOST, 11211))).await;
    assert!(discovered.unwrap_err().to_string().contains("timed out"));
}

#[tokio::test]
async fn dns_discovery_follows_the_addresses_of_a_name() {
    let first = Stub::start().await.unwrap();
    let others = [
        sibling(&first.address(), 2).await,
        sibling(&first.address(), 3).await,
    ];
    let all = [first.address(), others[0].address(), others[1].address()];
    let resolver = Resolver::new(Answer::Hosts(&[2, 1, 2]));
    let source = Dns::new(HOST, port(&all[0])).every(Duration::from_millis(10));
    let builder = resolver.install(patient()).damping(Duration::ZERO);
    let builder = builder.handover(Duration::from_millis(100));
    let (cache, keys) = (builder.discover(source).await.unwrap(), keys(300));
    store_all(&cache, &keys, str::to_owned).await;

    for answer in [Answer::Hosts(&[1, 2]), Answer::Failure, Answer::Hosts(&[])] {
        resolver.set(answer);
        resolver.until_asked(3).await;
        assert_eq!(server_ids(&cache), all[..2]);
        assert_eq!(count_hits(&cache, &keys, str::to_owned).await, 300);
    }
    resolver.set(Answer::Hosts(&[3, 1, 2]));
    until_servers(&cache, &all).await;
    resolver.set(Answer::Hosts(&[3]));
    until_servers(&cache, &all[2..]).await;
    eventually("a removed server to be left", async || {
        first.open_connections() == 0
    })
    .await;
}

#[tokio::test]
async fn a_slow_resolver_still_delivers_a_new_address() {
    let old = Stub::start().await.unwrap();
    let new = sibling(&old.address(), 2).await;
    let host = Arc::new(Mutex::new(1));
    let answer = host.clone();
    let slowly = move |_| {
        let address = loopback(*answer.lock());
        async move {
            // Longer than a redial waits when it has addresses to fall back on.
            tokio::time::sleep(Duration::from_millis(400)).await;
            Ok(vec![address])
        }
    };
    let name = format!("{HOST}:{}", port(&old.address()));
    let cache = Client::builder()
        .resolver(slowly)
        .connect([name])
        .await
        .unwrap();
    until_readable(&cache).await;
    *host.lock() = 2;
    old.cut();
    until_readable(&cache).await;
    assert!(new.total_connections() > 0);
}
