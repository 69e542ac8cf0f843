//! What several topics need.

use std::convert::Infallible;
use std::time::Duration;

use memshard::{Client, Error};
use memshard_tests::{HOUR, count_hits, eventually, keys, store_all};

pub async fn text(cache: &Client, key: &str) -> Option<String> {
    cache.get(key).await.unwrap()
}

pub async fn fetch_or(cache: &Client, key: &str, value: &str) -> String {
    let loader = || async { Ok::<_, Infallible>(value.to_owned()) };
    cache.fetch(key, HOUR, loader).await.unwrap()
}

pub async fn read_error(cache: &Client) -> Error {
    cache.get::<String>("k").await.unwrap_err()
}

pub async fn until_readable(cache: &Client) {
    eventually("a read to succeed", async || {
        cache.get::<String>("k").await.is_ok()
    })
    .await;
}

pub fn server_ids(cache: &Client) -> Vec<String> {
    cache
        .snapshot()
        .into_iter()
        .map(|server| server.server)
        .collect()
}

pub async fn until_servers(cache: &Client, list: &[String]) {
    eventually(&format!("the servers to be {list:?}"), async || {
        server_ids(cache) == list
    })
    .await;
}

/// Checks the verbs that every kind of server and proxy supports.
pub async fn assert_verbs_work(cache: &Client) {
    for (key, value) in [("k", "1"), ("k", ""), ("noreply", "1")] {
        assert_eq!(text(cache, key).await, None);
        assert!(!cache.replace(key, value, HOUR).await.unwrap());
        assert!(!cache.touch(key, HOUR).await.unwrap());
        assert!(cache.add(key, value, HOUR).await.unwrap());
        assert!(!cache.add(key, "other", HOUR).await.unwrap());
        assert_eq!(text(cache, key).await.unwrap(), value);
        assert_eq!(fetch_or(cache, key, "miss").await, value);
        assert!(cache.touch(key, HOUR).await.unwrap());
        assert_eq!(
            cache
                .get_and_touch::<String>(key, HOUR)
                .await
                .unwrap()
                .unwrap(),
            value
        );
        assert!(cache.append(key, "0").await.unwrap());
        assert!(cache.prepend(key, "2").await.unwrap());
        assert_eq!(text(cache, key).await.unwrap(), format!("2{value}0"));
        assert!(cache.replace(key, 8, HOUR).await.unwrap());
        assert_eq!(cache.incr(key, 2).await.unwrap(), Some(10));
        assert_eq!(cache.decr(key, 1).await.unwrap(), Some(9));

        let item = cache.get_item::<u8>(key).await.unwrap().unwrap();
        assert!(
            cache
                .cas(key, item.value + 1, HOUR, item.cas)
                .await
                .unwrap()
        );
        assert!(!cache.cas(key, 0, HOUR, item.cas).await.unwrap());
        assert_eq!(
            cache
                .update(key, HOUR, |old| old.unwrap_or(0) + 1)
                .await
                .unwrap(),
            11
        );
        assert!(cache.delete(key).await.unwrap());
        assert!(!cache.delete(key).await.unwrap());
        assert_eq!(cache.incr_or_create(key, 5, HOUR).await.unwrap(), 5);
        cache
            .invalidate(key, Duration::from_secs(60))
            .await
            .unwrap();
        assert_eq!(fetch_or(cache, key, "loaded").await, "loaded");
        assert_eq!(text(cache, key).await.unwrap(), "loaded");
        cache.set(key, value, Duration::ZERO).await.unwrap();
    }
    let keys = keys(300);
    store_all(cache, &keys[..200], str::to_owned).await;
    assert!(
        cache
            .delete_many(&keys[..50])
            .await
            .into_iter()
            .all(Result::unwrap)
    );
    assert_eq!(count_hits(cache, &keys, str::to_owned).await, 150);
}
