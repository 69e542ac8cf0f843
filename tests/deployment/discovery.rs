//! Following a fleet through a watch channel or a configuration endpoint.

use std::time::Duration;

use memshard::discovery::ClusterConfig;
use memshard::{Builder, Client, ErrorKind, Scheme};
use memshard_stub::{Cluster, Fault, Stub, When};
use memshard_tests::{
    Backend, ReservedPort, Trace, count_hits, eventually, keys, on_both, owner, patient, store_all,
};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::common::{server_ids, text, until_servers};

on_both!(a_discovered_change_keeps_every_hit);

fn eager() -> Builder {
    patient().damping(Duration::ZERO)
}

fn polling(endpoint: &Stub) -> ClusterConfig {
    ClusterConfig::new(endpoint.address()).every(Duration::from_millis(10))
}

/// Waits until an answer given after this moment has been acted on.
async fn until_polled(endpoint: &Stub) {
    let goal = endpoint.total_connections() + 3;
    eventually("the endpoint to be asked", async || {
        endpoint.total_connections() >= goal
    })
    .await;
}

async fn a_discovered_change_keeps_every_hit(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let (all, keys) = (fleet.addresses(), keys(600));
    let (list, source) = watch::channel(all[..2].to_vec());
    let cache = eager().discover(source).await.unwrap();
    store_all(&cache, &keys, |_| "old".into()).await;

    list.send_replace(all.clone());
    until_servers(&cache, &all).await;
    let staying = keys.iter().filter(|key| owner(&cache, key) != 2).count();
    assert!((300..500).contains(&staying));
    assert_eq!(count_hits(&cache, &keys, |_| "old".into()).await, 600);
    store_all(&cache, &keys, |_| "new".into()).await;

    list.send_replace(all[..2].to_vec());
    until_servers(&cache, &all[..2]).await;
    assert_eq!(count_hits(&cache, &keys, |_| "new".into()).await, 600);
}

#[tokio::test]
async fn an_empty_or_invalid_list_and_a_dropped_sender_keep_the_last_good_one() {
    let trace = Trace::start();
    let stubs = Cluster::start(2).await.unwrap();
    let all = stubs.addresses();
    let (list, source) = watch::channel(all[..1].to_vec());
    let cache = eager().discover(source).await.unwrap();
    let bad_lists = [
        vec![],
        vec![" ".to_owned()],
        vec![format!("{}:0", all[1])],
        vec![all[1].clone(); 2],
    ];
    for (earlier, bad) in bad_lists.into_iter().enumerate() {
        list.send_replace(bad);
        let warnings = || trace.text().matches("keeping the last good").count();
        eventually("a warning", async || warnings() > earlier).await;
        assert_eq!(server_ids(&cache), all[..1]);
    }
    list.send_replace(all.clone());
    drop(list);
    until_servers(&cache, &all).await;
    assert_eq!(text(&cache, "k").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_flapping_list_is_used_only_once_it_has_settled() {
    let ports = [ReservedPort::ipv4(), ReservedPort::ipv4()];
    let all = Vec::from_iter(ports.iter().map(ReservedPort::address));
    let (list, source) = watch::channel(all.clone());
    let cache = Client::builder()
        .damping(Duration::from_secs(5))
        .discover(source)
        .await
        .unwrap();
    for flap in [&all[..1], &all, &all[..1], &all[1..], &all[..1]] {
        list.send_replace(flap.to_vec());
        sleep(Duration::from_secs(4)).await;
        assert_eq!(server_ids(&cache), all);
    }
    until_servers(&cache, &all[..1]).await;
    list.send_replace(vec![format!("{}:5", all[0])]);
    sleep(Duration::from_secs(4)).await;
    assert_eq!(cache.placement().servers()[0].weight(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_keeps_changing_its_order_is_adopted_once() {
    let ports = [(); 3].map(|()| ReservedPort::ipv4());
    let mut all = Vec::from_iter(ports.iter().map(ReservedPort::address));
    let (list, source) = watch::channel(all[..1].to_vec());
    let builder = Client::builder().scheme(Scheme::Modulo);
    let cache = builder.discover(source).await.unwrap();
    let mut seen = Vec::new();
    for _ in 0..10 {
        all.rotate_left(1);
        list.send_replace(all.clone());
        sleep(Duration::from_secs(2)).await;
        seen.push(server_ids(&cache));
    }
    seen.dedup();
    assert_eq!(Vec::from_iter(seen.iter().map(Vec::len)), [1, 3]);
    // An order that holds still is meant.
    all.reverse();
    list.send_replace(all.clone());
    until_servers(&cache, &all).await;
}

#[tokio::test]
async fn a_version_that_starts_again_is_followed() {
    let (endpoint, nodes) = (
        Stub::start().await.unwrap(),
        Cluster::start(2).await.unwrap(),
    );
    let all = nodes.addresses();
    endpoint.set_cluster_config(9, &all[..1]);
    let cache = eager().discover(polling(&endpoint)).await.unwrap();
    endpoint.set_cluster_config(1, &all);
    until_servers(&cache, &all).await;
}

#[tokio::test]
async fn a_configuration_endpoint_is_followed_only_forwards() {
    let (endpoint, nodes) = (
        Stub::start().await.unwrap(),
        Cluster::start(3).await.unwrap(),
    );
    let all = nodes.addresses();
    endpoint.set_cluster_config(9, &all[..1]);
    endpoint.record();
    let cache = eager().discover(polling(&endpoint)).await.unwrap();
    assert_eq!(server_ids(&cache), all[..1]);
    endpoint.set_cluster_config(10, &all[..2]);
    until_servers(&cache, &all[..2]).await;

    for (version, ignored) in [(9, &all[..1]), (10, &all[2..]), (12, &[])] {
        endpoint.set_cluster_config(version, ignored);
        until_polled(&endpoint).await;
        assert_eq!(server_ids(&cache), all[..2], "version {version}");
    }
    endpoint.set_cluster_config(13, &all);
    let bad_node = b"CONFIG cluster 0 8\r\n99\nnode\n\r\nEND\r\n".to_vec();
    let faults = [
        Fault::Close,
        Fault::CorruptReply,
        Fault::TruncateReply(50),
        Fault::ReplaceReply(bad_node),
    ];
    until_servers(&cache, &all).await;
    for fault in faults {
        let _fault = endpoint.inject(When::any(), fault.clone());
        until_polled(&endpoint).await;
        assert_eq!(server_ids(&cache), all, "{fault:?}");
    }
    endpoint.set_cluster_config(14, &all[1..]);
    until_servers(&cache, &all[1..]).await;
    assert!(
        endpoint
            .take_commands()
            .iter()
            .all(|line| line == "config get cluster")
    );
}

#[tokio::test]
async fn nodes_are_known_by_host_name_and_the_endpoint_may_want_a_password() {
    let endpoint = Stub::builder()
        .credentials("app", "secret")
        .start()
        .await
        .unwrap();
    let nodes = Cluster::start(3).await.unwrap();
    let ports = Vec::from_iter(
        nodes
            .addresses()
            .iter()
            .map(|address| address.replace("127.0.0.1:", "")),
    );
    // The last node ends in a space, as ElastiCache's may.
    let listed = [
        format!("a.test|127.0.0.1|{}", ports[0]),
        format!("|127.0.0.1|{}", ports[1]),
        format!("c.test||{} ", ports[2]),
    ];
    endpoint.set_cluster_config(1, listed);
    let builder = eager()
        .credentials("app", "secret")
        .resolver(|_| async { Ok(vec![[127, 0, 0, 1].into()]) });
    let (cache, keys) = (
        builder.discover(polling(&endpoint)).await.unwrap(),
        keys(100),
    );
    assert_eq!(
        server_ids(&cache),
        [
            format!("a.test:{}", ports[0]),
            nodes[1].address(),
            format!("c.test:{}", ports[2])
        ]
    );
    store_all(&cache, &keys, str::to_owned).await;
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, 100);
}

#[tokio::test]
async fn the_first_list_must_be_good() {
    let plain = Stub::start().await.unwrap();
    let error = eager().discover(polling(&plain)).await.unwrap_err();
    assert!(
        error.to_string().contains("no configuration endpoint"),
        "{error}"
    );
    let error = eager()
        .discover(watch::channel(Vec::new()).1)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

#[tokio::test]
async fn closing_or_dropping_the_client_ends_its_source() {
    let stub = Stub::start().await.unwrap();
    let (list, source) = watch::channel(vec![stub.address()]);
    let closed = eager().discover(source.clone()).await.unwrap();
    drop(eager().discover(source).await.unwrap());
    closed.close().await;
    eventually("both sources to be dropped", async || list.is_closed()).await;
}
