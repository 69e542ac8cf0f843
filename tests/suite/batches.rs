//! Calls on many keys.

use memshard::{Bytes, ErrorKind};
use memshard_stub::{Cluster, Fault, When};
use memshard_tests::{
    Backend, HOUR, connect, count_hits, in_time, keys, on_both, owner, store_all,
};

use crate::common::{all_ok, kind, one_server};

on_both!(
    results_give_their_first_error_and_act_as_a_vec,
    answers_come_in_the_order_of_the_keys,
    repeated_keys_and_empty_batches_are_ordinary,
    a_bad_entry_fails_alone,
    a_batch_may_be_larger_than_the_queue,
    concurrent_callers_get_their_own_values,
);

async fn answers_come_in_the_order_of_the_keys(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let (cache, keys) = (connect(fleet.addresses()).await, keys(300));
    let value =
        |index: usize| [Some(keys[index].clone()), None, Some(String::new())][index % 3].clone();
    let entries = (0..300).filter_map(|index| Some((&keys[index], value(index)?)));
    all_ok(cache.set_many(entries, HOUR).await);

    let expected = Vec::from_iter((0..300).map(value));
    assert_eq!(all_ok(cache.get_many::<String>(&keys).await), expected);
    for (index, server) in fleet.iter().enumerate() {
        let mut raw = server.raw().await;
        for key in keys.iter().step_by(3) {
            assert_eq!(raw.get(key).await.is_some(), owner(&cache, key) == index);
        }
    }
    let existed = Vec::from_iter(expected.iter().map(Option::is_some));
    assert_eq!(all_ok(cache.delete_many(&keys).await), existed);
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, 0);
}

async fn repeated_keys_and_empty_batches_are_ordinary(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    all_ok(cache.set_many([("a", 1), ("ab", 2), ("a", 3)], HOUR).await);
    let found = cache
        .get_many::<u8>(["x", "a", "a", "x", "abc", "ab", "a", "x"])
        .await;
    assert_eq!(
        all_ok(found),
        [None, Some(3), Some(3), None, None, Some(2), Some(3), None]
    );
    assert_eq!(all_ok(cache.delete_many(["a", "a"]).await), [true, false]);

    let none: [&str; 0] = [];
    assert!(cache.get_many::<Bytes>(none).await.is_empty());
    assert!(
        cache
            .set_many(none.map(|key| (key, 1)), HOUR)
            .await
            .is_empty()
    );
    assert!(cache.delete_many(none).await.is_empty());
}

async fn a_bad_entry_fails_alone(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    let huge = "x".repeat(2 << 20);
    let entries = [
        ("a", "1"),
        ("bad key", "2"),
        ("huge", &huge),
        ("word", "four"),
        ("e", "5"),
    ];
    let stored = cache.set_many(entries, HOUR).await;
    let failures = Vec::from_iter(
        stored
            .into_iter()
            .map(|result| result.err().map(|error| error.kind())),
    );
    assert_eq!(
        failures,
        [
            None,
            Some(ErrorKind::InvalidKey),
            Some(ErrorKind::TooLarge),
            None,
            None
        ]
    );

    let found = cache.get_many::<u8>(entries.map(|(key, _)| key)).await;
    let found = Vec::from_iter(
        found
            .into_iter()
            .map(|result| result.map_err(|error| error.kind())),
    );
    assert_eq!(
        found,
        [
            Ok(Some(1)),
            Err(ErrorKind::InvalidKey),
            Ok(None),
            Err(ErrorKind::Decode),
            Ok(Some(5))
        ]
    );

    let mut deleted = cache.delete_many(["", "a"]).await;
    assert!(deleted.pop().unwrap().unwrap());
    assert_eq!(kind(deleted.pop().unwrap()), ErrorKind::InvalidKey);
}

async fn a_batch_may_be_larger_than_the_queue(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    let keys = keys(50_000);
    store_all(&cache, &keys, str::to_owned).await;
    assert_eq!(count_hits(&cache, &keys, str::to_owned).await, keys.len());
}

async fn concurrent_callers_get_their_own_values(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let cache = connect(fleet.addresses()).await;
    let mut callers = tokio::task::JoinSet::new();
    for caller in 0..128 {
        let cache = cache.clone();
        callers.spawn(async move {
            let key = format!("caller:{caller}");
            for round in 0..20 {
                let value = format!("{caller}/{round};").repeat(caller * round % 50);
                cache.set(&key, &value, HOUR).await.unwrap();
                let found = cache.get_many(["absent", &key]).await;
                assert_eq!(all_ok(found), [None, Some(value)]);
            }
        });
    }
    callers.join_all().await;
}

#[tokio::test]
async fn a_batch_reaches_every_server_before_any_answers() {
    let stubs = Cluster::start(3).await.unwrap();
    let (cache, keys) = (connect(stubs.addresses()).await, keys(100));
    store_all(&cache, &keys, str::to_owned).await;
    let holds = [0, 1, 2].map(|index| stubs[index].inject(When::any(), Fault::Hold));
    let release_when_all_have_it = async move {
        for hold in &holds {
            in_time("each server to get its part", hold.fired()).await;
        }
        drop(holds);
    };
    let (hits, ()) = tokio::join!(
        count_hits(&cache, &keys, str::to_owned),
        release_when_all_have_it
    );
    assert_eq!(hits, 100);
}

async fn results_give_their_first_error_and_act_as_a_vec(backend: Backend) {
    let server = backend.server().await;
    let cache = memshard_tests::connect([server.address()]).await;
    let mut stored = cache.set_many([("a", 1), ("b c", 2), ("", 3)], HOUR).await;
    assert!(stored.first_error().unwrap().to_string().contains("b c"));
    assert!(stored[0].is_ok() && matches!(stored[1..], [Err(_), Err(_)]));
    assert_eq!((&stored).into_iter().filter(|it| it.is_err()).count(), 2);
    assert!(stored.remove(1).is_err());
    assert!(
        stored
            .into_result()
            .unwrap_err()
            .to_string()
            .contains("empty")
    );

    let deleted = cache.delete_many(["a", "b"]).await;
    assert!(deleted.first_error().is_none());
    assert_eq!(deleted.into_result().unwrap(), [true, false]);

    assert_eq!(cache.flush().await.into_result().unwrap().len(), 1);
    server.kill();
    let flushed = cache.flush().await;
    assert_eq!(
        flushed.first_error().unwrap().server(),
        Some(&*server.address())
    );
    assert!(flushed.into_result().is_err());
}
