//! Server lists, and changing them while calls run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use memshard::{Client, ErrorKind};
use memshard_stub::{Cluster, Fault, When};
use memshard_tests::{
    Backend, HOUR, connect, count_hits, eventually, in_time, keys, keys_on, on_both, patient,
    store_all,
};

use crate::common::{kind, named, one_server, text};

on_both!(
    changes_under_load_fail_no_call_and_keep_connections,
    the_order_of_the_list_does_not_matter,
    a_name_keeps_its_keys_when_its_address_changes,
    a_bad_list_is_refused_by_entry_and_changes_nothing,
);

async fn changes_under_load_fail_no_call_and_keep_connections(backend: Backend) {
    let fleet = backend.fleet(4).await;
    let all = fleet.addresses();
    let cache = connect(&all[..2]).await;
    store_all(&cache, &keys(100), str::to_owned).await;
    let reconnects = || -> u64 { cache.snapshot().iter().map(|it| it.reconnects).sum() };
    // Opened only for a moment, since a client that is not alone takes seconds for each change.
    let connections = async || {
        let stats = [
            fleet[0].raw().await.stats().await,
            fleet[1].raw().await.stats().await,
        ];
        stats.map(|stats| stats["total_connections"].parse::<u64>().unwrap())
    };
    let connections_before = connections().await;

    let (stop, rounds) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicUsize::new(0)),
    );
    let mut callers = tokio::task::JoinSet::new();
    for key in keys(32) {
        let (cache, stop, rounds) = (cache.clone(), stop.clone(), rounds.clone());
        callers.spawn(async move {
            while !stop.load(Relaxed) {
                let value = format!("{key}={}", rounds.fetch_add(1, Relaxed));
                cache.set(&key, &value, HOUR).await.unwrap();
                let found = text(&cache, &key).await;
                assert_eq!(found, Some(value));
            }
        });
    }
    for step in 0..12 {
        let goal = rounds.load(Relaxed) + 64;
        eventually("calls between changes", async || {
            rounds.load(Relaxed) >= goal
        })
        .await;
        let (changed, count) = match step % 4 {
            0 => (cache.add_server(&all[2]).await, 3),
            1 => (cache.set_servers(&all).await, 4),
            2 => (cache.remove_server(&all[2]).await, 3),
            _ => (cache.set_servers(&all[..2]).await, 2),
        };
        changed.unwrap();
        assert_eq!(cache.snapshot().len(), count);
    }
    stop.store(true, Relaxed);
    callers.join_all().await;
    assert_eq!(
        connections().await,
        connections_before.map(|count| count + 1)
    );
    assert_eq!(reconnects(), 0);
}

#[tokio::test]
async fn a_call_in_flight_on_a_removed_server_finishes() {
    let stubs = Cluster::start(2).await.unwrap();
    let cache = patient()
        .shared(true)
        .connect(stubs.addresses())
        .await
        .unwrap();
    let key = keys_on(&cache, 1, 1).remove(0);
    cache.set(&key, "value", HOUR).await.unwrap();
    let hold = stubs[1].inject(When::any().key(&key), Fault::Hold);
    let remove = async {
        in_time("the read to arrive", hold.fired()).await;
        cache.remove_server(stubs[1].address()).await.unwrap();
        hold.release();
    };
    assert_eq!(tokio::join!(text(&cache, &key), remove).0.unwrap(), "value");
    eventually("its connection to close", async || {
        stubs[1].open_connections() == 0
    })
    .await;
}

async fn the_order_of_the_list_does_not_matter(backend: Backend) {
    let fleet = backend.fleet(5).await;
    let (list, keys) = (fleet.addresses(), keys(1000));
    let cache = connect(&list).await;
    store_all(&cache, &keys, str::to_owned).await;

    let shuffled = [3, 0, 2, 4, 1].map(|index| &list[index]);
    let other = connect(shuffled).await;
    assert_eq!(
        other.placement().fingerprint(),
        cache.placement().fingerprint()
    );
    cache.set_servers(shuffled).await.unwrap();
    for client in [&cache, &other] {
        assert_eq!(count_hits(client, &keys, str::to_owned).await, 1000);
    }
    for client in [&cache, &other] {
        client.remove_server(&list[2]).await.unwrap();
    }
    assert_eq!(other.placement().servers().len(), 4);
    for client in [&cache, &other] {
        assert_eq!(count_hits(client, &keys, str::to_owned).await, 1000);
    }
}

async fn a_name_keeps_its_keys_when_its_address_changes(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let all = fleet.addresses();
    let cache = connect(named(&["a", "b"], &all)).await;
    let (on_a, on_b) = (keys_on(&cache, 0, 20), keys_on(&cache, 1, 20));
    store_all(&cache, &on_b, str::to_owned).await;

    cache
        .set_servers([format!("a={}, b={}", all[2], all[1])])
        .await
        .unwrap();
    assert_eq!(count_hits(&cache, &on_b, str::to_owned).await, 20);
    store_all(&cache, &on_a, str::to_owned).await;
    for key in &on_a {
        assert_eq!(fleet[2].raw().await.get(key).await.unwrap(), key.as_bytes());
    }
    cache.remove_server("a").await.unwrap();
    assert_eq!(cache.snapshot()[0].server, "b");
}

async fn a_bad_list_is_refused_by_entry_and_changes_nothing(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    cache.set("k", "kept", HOUR).await.unwrap();
    let good = server.address();
    let bad_entries = [
        good.clone(),
        format!("{good}:0"),
        format!("{good}:4000000000"),
        "127.0.0.1:70000".to_owned(),
        "127.0.0.1:port".to_owned(),
        "::1:70000".to_owned(),
    ];
    for entry in &bad_entries {
        let list = [&good, entry];
        let errors = [
            Client::connect(list).await.unwrap_err(),
            cache.set_servers(list).await.unwrap_err(),
            cache.add_server(entry).await.unwrap_err(),
        ];
        for error in errors {
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(entry),
                "{error}"
            );
        }
    }
    for empty in [&[][..], &[" , "]] {
        assert_eq!(kind(Client::connect(empty).await), ErrorKind::Config);
        assert_eq!(kind(cache.set_servers(empty).await), ErrorKind::Config);
    }
    assert_eq!(
        kind(cache.remove_server(&good).await),
        ErrorKind::Config,
        "the last server"
    );
    let error = cache.remove_server("stranger").await.unwrap_err();
    assert!(error.to_string().contains("stranger"), "{error}");
    assert_eq!(text(&cache, "k").await.unwrap(), "kept");
}
