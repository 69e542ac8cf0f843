//! One logical server behind several endpoints.

use memshard::ring::{Balancer, Picker};
use memshard::{Client, ErrorKind, ServerState};
use memshard_stub::{Cluster, Fault, When};
use memshard_tests::{
    Backend, HOUR, Relay, connect, eventually, in_time, on_both, patient, until_state,
};

use crate::common::{kind, text};

on_both!(
    a_down_endpoint_is_skipped_until_it_returns,
    a_failed_write_holds_for_every_endpoint
);

fn tier(balancer: &str, endpoints: impl IntoIterator<Item = String>) -> [String; 1] {
    [format!(
        "tier={balancer}({})",
        Vec::from_iter(endpoints).join("|")
    )]
}

/// A client without a roster, whose polls would take turns of the balancer.
async fn unpolled(servers: impl Into<memshard::Layout>) -> Client {
    patient().shared(true).connect(servers).await.unwrap()
}

/// Three endpoints that each hold their own index under `who`, which shows who answered.
async fn telltales() -> Cluster {
    let stubs = Cluster::start(3).await.unwrap();
    for (index, address) in stubs.addresses().iter().enumerate() {
        let cache = unpolled([address]).await;
        cache.set("who", index, HOUR).await.unwrap();
    }
    stubs
}

fn weighted(stubs: &Cluster) -> Vec<String> {
    Vec::from_iter((0..3).map(|index| format!("{}:{}", stubs[index].address(), 3 - index)))
}

async fn shares(cache: &Client, calls: usize) -> [usize; 3] {
    let mut shares = [0; 3];
    for _ in 0..calls {
        shares[cache.get::<usize>("who").await.unwrap().unwrap()] += 1;
    }
    shares
}

#[tokio::test]
async fn shares_follow_the_weights() {
    fastrand::seed(1);
    let stubs = telltales().await;
    let cases = [
        ("round-robin", stubs.addresses(), [200, 200, 200], 0),
        ("least-connections", stubs.addresses(), [200, 200, 200], 0),
        ("random", stubs.addresses(), [200, 200, 200], 65),
        ("weighted-round-robin", weighted(&stubs), [300, 200, 100], 0),
        (
            "weighted-least-connections",
            weighted(&stubs),
            [300, 200, 100],
            0,
        ),
        ("weighted-random", weighted(&stubs), [300, 200, 100], 65),
    ];
    for (balancer, endpoints, expected, tolerance) in cases {
        let shares = shares(&unpolled(tier(balancer, endpoints)).await, 600).await;
        let is_close = shares
            .iter()
            .zip(expected)
            .all(|(share, ideal)| share.abs_diff(ideal) <= tolerance);
        assert!(is_close, "{balancer}: {shares:?}");
    }
}

#[tokio::test]
async fn least_connections_steers_away_from_a_slow_endpoint() {
    let stubs = telltales().await;
    for (balancer, endpoints) in [
        ("least-connections", stubs.addresses()),
        ("weighted-least-connections", weighted(&stubs)),
    ] {
        let cache = unpolled(tier(balancer, endpoints)).await;
        let hold = stubs[0].inject(When::any().key("who"), Fault::Hold);
        let meanwhile = async {
            in_time("the first call to be held", hold.fired()).await;
            let others = shares(&cache, 60).await;
            hold.release();
            others
        };
        let (held, others) = tokio::join!(shares(&cache, 1), meanwhile);
        assert_eq!(held, [1, 0, 0]);
        assert!(
            others[0] == 0 && others[1] > 0 && others[2] > 0,
            "{balancer}: {others:?}"
        );
    }
}

#[tokio::test]
async fn source_hash_keeps_a_client_on_one_endpoint() {
    let stubs = telltales().await;
    let list = tier("source-hash", weighted(&stubs));
    assert_eq!(kind(Client::connect(&list).await), ErrorKind::Config);
    let picker = Picker::new(Balancer::SourceHash, &[3, 2, 1]).unwrap();
    let mut used = [false; 3];
    for subnet in 0..6 {
        let source = [127, 0, subnet, 1].into();
        let cache = patient()
            .shared(true)
            .source_ip(source)
            .connect(&list)
            .await
            .unwrap();
        let expected = picker.pick(Some(source)).unwrap().index();
        assert_eq!(shares(&cache, 10).await[expected], 10);
        used[expected] = true;
    }
    assert_eq!(used, [true; 3]);
}

async fn a_down_endpoint_is_skipped_until_it_returns(backend: Backend) {
    let server = backend.server().await;
    let relays = [
        Relay::start(server.address()).await,
        Relay::start(server.address()).await,
    ];
    let cache = connect(tier("round-robin", relays.iter().map(Relay::address))).await;
    cache.set("n", 0, HOUR).await.unwrap();
    relays[0].cut();
    eventually(
        "reads to find the endpoint down, and not fail",
        async || {
            assert_eq!(text(&cache, "n").await.unwrap(), "0");
            cache.snapshot()[0].state == ServerState::Degraded
        },
    )
    .await;
    for sum in 1..=20 {
        assert_eq!(cache.incr("n", 1).await.unwrap(), Some(sum));
    }
    relays[0].heal();
    until_state(&cache, 0, ServerState::Up).await;
    relays[1].cut();
    assert_eq!(text(&cache, "n").await.unwrap(), "20");
}

async fn a_failed_write_holds_for_every_endpoint(backend: Backend) {
    let server = backend.server().await;
    let relays = [
        Relay::start(server.address()).await,
        Relay::start(server.address()).await,
    ];
    let cache = connect(tier("round-robin", relays.iter().map(Relay::address))).await;
    for survivor in &relays {
        cache.set("k", "old", HOUR).await.unwrap();
        cache.set("untouched", "kept", HOUR).await.unwrap();
        relays.iter().for_each(Relay::cut);
        assert_eq!(
            kind(cache.set("k", "new", HOUR).await),
            ErrorKind::Unavailable
        );
        survivor.heal();
        eventually("a read to succeed", async || {
            let found = cache.get::<String>("k").await;
            found.inspect(|found| assert_eq!(*found, None)).is_ok()
        })
        .await;
        assert_eq!(text(&cache, "untouched").await.unwrap(), "kept");
        relays.iter().for_each(Relay::heal);
        until_state(&cache, 0, ServerState::Up).await;
    }
}

#[tokio::test]
async fn a_write_stuck_in_one_endpoint_hides_the_old_value_on_the_others() {
    let server = Backend::Stub.server().await;
    server.raw().await.set("k", "old").await;
    let relays = [
        Relay::start(server.address()).await,
        Relay::start(server.address()).await,
    ];
    let cache = Client::builder()
        .shared(true)
        .connect(tier("round-robin", relays.iter().map(Relay::address)))
        .await
        .unwrap();
    relays[0].stall();
    assert!(
        cache.set("k", "new", HOUR).await.is_err(),
        "the first turn is the stalled endpoint's"
    );
    eventually("a read through the other endpoint", async || {
        let found = cache.get::<String>("k").await;
        found.inspect(|found| assert_eq!(*found, None)).is_ok()
    })
    .await;
}
