//! The public names, and that every future can move between threads.

use std::time::Duration;

use memshard::{Bytes, Client, Ttl};
use memshard_tests::{Backend, HOUR, keys, on_both};

use crate::common::{Outage, all_ok, one_server};

on_both!(the_first_example_runs, every_verb_runs_in_a_spawned_task);

async fn render() -> std::io::Result<String> {
    Ok("<p>page</p>".to_owned())
}

async fn the_first_example_runs(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let servers = fleet.addresses();
    first_example([0, 1, 2].map(|index| servers[index].as_str()))
        .await
        .unwrap();
}

async fn first_example(servers: [&str; 3]) -> Result<(), Box<dyn std::error::Error>> {
    let [first, second, third] = servers;
    let keys = ["greeting", "absent"];

    let cache = Client::connect([first, second]).await?;
    cache.set("greeting", "hello", Ttl::secs(60)).await?;
    let greeting: Option<Bytes> = cache.get("greeting").await?;
    let many: Vec<Result<Option<Bytes>, _>> = cache.get_many(&keys).await;
    cache.delete("greeting").await?;
    cache.set_servers([first, second, third]).await?;
    let page: String = cache
        .fetch("page", Ttl::secs(60), || async { render().await })
        .await?;

    let cache = Client::builder()
        .handover(Duration::from_secs(600))
        .connect(servers)
        .await?;

    assert_eq!(greeting.as_deref(), Some(&b"hello"[..]));
    assert_eq!(all_ok(many), [greeting, None]);
    assert_eq!(cache.get("page").await?, Some(page));
    Ok(())
}

/// Most of this test is that it compiles: borrowed keys and closures over references are where
/// the compiler fails to prove a future `Send`.
async fn every_verb_runs_in_a_spawned_task(backend: Backend) {
    fn shareable<T: Clone + Send + Sync + 'static>() {}
    shareable::<Client>();
    shareable::<memshard::Error>();

    let (server, cache) = one_server(backend).await;
    let (keys, servers) = (keys(3), vec![server.address()]);
    let task = tokio::spawn(async move {
        let key = keys[0].as_str();
        let pairs = [(1, "x".to_owned()), (2, "y".to_owned())];
        all_ok(
            cache
                .set_many(keys.iter().map(|key| (key.as_str(), key.as_bytes())), HOUR)
                .await,
        );
        all_ok(
            cache
                .set_many(pairs.iter().map(|(value, key)| (key, value)), HOUR)
                .await,
        );
        all_ok(cache.get_many::<Bytes>(&keys).await);
        all_ok(
            cache
                .get_many::<String>(keys.iter().map(|key| key.as_bytes()))
                .await,
        );
        all_ok(
            cache
                .get_many::<u8>(
                    pairs
                        .iter()
                        .map(|(_, key)| key)
                        .filter(|key| !key.is_empty()),
                )
                .await,
        );
        all_ok(cache.delete_many(keys.iter().map(|key| &key[..])).await);
        all_ok(cache.delete_many(&keys).await);

        let ones = |missing: Vec<&String>| {
            assert_eq!(missing.len(), 3);
            async { Ok::<_, Outage>(keys.iter().zip([1u8; 3])) }
        };
        all_ok(cache.fetch_many(&keys, HOUR, ones).await.unwrap());
        let borrowed = keys.iter().map(|key| key.as_str());
        let found = cache.fetch_many(borrowed, HOUR, |missing| async move {
            Ok::<_, Outage>(
                missing
                    .into_iter()
                    .map(|key| (key, key.len()))
                    .collect::<Vec<_>>(),
            )
        });
        assert_eq!(all_ok(found.await.unwrap()), [Some(1); 3]);
        cache
            .fetch(key, HOUR, || async { Ok::<_, Outage>(key.len()) })
            .await?;
        cache.fetch("page", HOUR, render).await.unwrap();

        cache.set(key, &pairs[0].0, HOUR).await?;
        cache.add(key, key, HOUR).await?;
        cache.replace(key, "1", HOUR).await?;
        let item = cache.get_item::<u64>(key).await?.unwrap();
        cache.cas(key, 2, HOUR, item.cas).await?;
        cache
            .update(key, HOUR, |old: Option<usize>| old.unwrap() + keys.len())
            .await?;
        cache.append(key, "0").await?;
        cache.prepend(key, b"1").await?;
        cache.incr(key, 3).await?;
        cache.decr(key, 2).await?;
        cache.incr_or_create(key, 1, HOUR).await?;
        cache.touch(key, HOUR).await?;
        assert_eq!(cache.get_and_touch(key, HOUR).await?, Some(152));
        let item = cache.get_item::<u64>(key).await?.unwrap();
        cache.delete_if(key, item.cas).await?;
        let lock = cache.lock(key, HOUR).await?.unwrap();
        assert!(lock.is_held().await? && lock.extend(HOUR).await? && lock.release().await?);
        let count = |_| Ok::<_, memshard::Error>(Some(keys.len()));
        cache.try_update(key, HOUR, count).await?;
        cache.invalidate(key, Duration::from_secs(1)).await?;
        cache.delete(key).await?;
        assert_eq!(cache.get::<Bytes>(key).await?, None);

        cache.stats("").await?;
        cache.version().await;
        cache.flush().await.into_result().unwrap();
        cache
            .set_servers(servers.iter().map(|server| server.as_str()))
            .await?;
        cache.prepare(&servers).await?;
        assert!(cache.add_server(&servers[0]).await.is_err());
        assert!(cache.remove_server(&servers[0]).await.is_err());
        Client::connect(servers.iter().map(|server| server.as_str())).await?;
        Client::builder()
            .discover(tokio::sync::watch::channel(servers.clone()).1)
            .await?;
        cache.close().await;
        Ok::<_, memshard::FetchError<Outage>>(())
    });
    task.await.unwrap().unwrap();
}
