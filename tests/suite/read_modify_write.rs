//! `update`, counters and locks under contention, and on servers without CAS.

use memshard::{BoxError, Client, ErrorKind, Ttl};
use memshard_tests::{Backend, HOUR, ServerOptions, connect, on_both};
use tokio::task::JoinSet;

use crate::common::{Load, assert_lives, clients, fetch_or, kind, long_lease, one_server, text};

on_both!(
    no_update_or_increment_is_lost,
    no_append_is_lost,
    one_caller_gets_a_lock,
    an_update_that_fails_or_declines_writes_nothing,
    delete_if_deletes_only_the_version_that_was_read,
    update_gives_up_on_a_key_that_always_changes,
    without_cas_only_the_cas_verbs_are_refused,
    without_cas_fetch_still_caches_and_yields_to_writes,
);

/// Runs `work` in 64 tasks on 4 clients.
async fn contend<T, F>(servers: &[String], work: impl Fn(Client) -> F) -> Vec<T>
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let clients = clients(servers, 4).await;
    JoinSet::from_iter(clients.into_iter().cycle().take(64).map(work))
        .join_all()
        .await
}

async fn no_update_or_increment_is_lost(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let servers = fleet.addresses();
    let seen = contend(&servers, |cache| async move {
        let mut seen = Vec::new();
        for _ in 0..8 {
            let updated = cache
                .update("updated", HOUR, |old| old.unwrap_or(0u64) + 1)
                .await;
            let counted = cache.incr_or_create("counted", 1, HOUR).await;
            seen.push([updated.unwrap(), counted.unwrap()]);
        }
        seen
    });
    let seen = seen.await.concat();
    for verb in 0..2 {
        let mut sums = Vec::from_iter(seen.iter().map(|sums| sums[verb]));
        sums.sort();
        assert_eq!(sums, Vec::from_iter(1..=512));
    }
    let cache = connect(fleet.addresses()).await;
    assert_eq!(text(&cache, "updated").await.unwrap(), "512");
    assert_eq!(
        cache
            .incr_or_create("counted", 1, Ttl::NEVER)
            .await
            .unwrap(),
        513
    );
    assert_lives(&cache, "counted", 3600).await;
}

async fn no_append_is_lost(backend: Backend) {
    let fleet = backend.fleet(1).await;
    let cache = connect(fleet.addresses()).await;
    cache.set("k", "|", HOUR).await.unwrap();
    let both_ends = |cache: Client| async move {
        assert!(cache.append("k", ">").await.unwrap() && cache.prepend("k", "<").await.unwrap());
    };
    contend(&fleet.addresses(), both_ends).await;
    let whole = format!("{}|{}", "<".repeat(64), ">".repeat(64));
    assert_eq!(text(&cache, "k").await.unwrap(), whole);
    assert_lives(&cache, "k", 3600).await;
}

async fn an_update_that_fails_or_declines_writes_nothing(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    fn take_one(stock: Option<u32>) -> Result<Option<u32>, BoxError> {
        Ok(stock.ok_or("no such product")?.checked_sub(1))
    }
    let failed = cache.try_update("k", HOUR, take_one).await.unwrap_err();
    assert_eq!(failed.to_string(), "no such product");
    assert_eq!(server.raw().await.get("k").await, None);

    cache.set("k", 40, HOUR).await.unwrap();
    let buy = |cache: Client| async move { cache.try_update("k", HOUR, take_one).await.unwrap() };
    let sold = contend(&[server.address()], buy).await;
    assert_eq!(sold.iter().flatten().count(), 40);

    let before = cache.get_item::<u32>("k").await.unwrap().unwrap();
    assert_eq!(
        cache.try_update("k", Ttl::NEVER, take_one).await.unwrap(),
        None
    );
    let after = cache.get_item::<u32>("k").await.unwrap().unwrap();
    assert_eq!((after.value, after.cas), (0, before.cas));
    let refused = cache.try_update("a b", HOUR, take_one).await.unwrap_err();
    assert!(refused.is::<memshard::Error>());
}

async fn delete_if_deletes_only_the_version_that_was_read(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    let mut tokens = Vec::new();
    for value in [1, 2] {
        cache.set("k", value, HOUR).await.unwrap();
        tokens.push(cache.get_item::<u8>("k").await.unwrap().unwrap().cas);
    }
    assert!(!cache.delete_if("k", tokens[0]).await.unwrap());
    assert_eq!(text(&cache, "k").await.unwrap(), "2");
    assert!(cache.delete_if("k", tokens[1]).await.unwrap());
    assert_eq!(text(&cache, "k").await, None);
    assert!(!cache.delete_if("k", tokens[1]).await.unwrap());
}

async fn one_caller_gets_a_lock(backend: Backend) {
    let fleet = backend.fleet(1).await;
    let load = Load::begin(&connect(fleet.addresses()).await, "leased", long_lease()).await;
    for key in ["absent", "leased"] {
        let add = |cache: Client| async move { cache.add(key, "mine", HOUR).await.unwrap() };
        let won = contend(&fleet.addresses(), add).await;
        assert_eq!(won.iter().filter(|won| **won).count(), 1, "{key}");
    }
    load.cancel().await;
}

async fn update_gives_up_on_a_key_that_always_changes(backend: Backend) {
    let server = backend.server().await;
    let (cache, mut rival) = (connect([server.address()]).await, server.raw().await);
    let runtime = tokio::runtime::Handle::current();
    let overtaken = |_| {
        tokio::task::block_in_place(|| runtime.block_on(rival.set("k", "1")));
        2u8
    };
    assert_eq!(
        kind(cache.update("k", HOUR, overtaken).await),
        ErrorKind::Contended
    );
    assert_eq!(text(&cache, "k").await.unwrap(), "1");
}

const WITHOUT_CAS: ServerOptions = ServerOptions {
    item_size_limit: None,
    without_cas: true,
};

async fn without_cas_only_the_cas_verbs_are_refused(backend: Backend) {
    let fleet = backend.fleet_with(1, WITHOUT_CAS).await;
    let count = |cache: Client| async move { cache.incr_or_create("n", 1, HOUR).await.unwrap() };
    assert_eq!(
        contend(&fleet.addresses(), count).await.into_iter().max(),
        Some(64)
    );

    let cache = connect(fleet.addresses()).await;
    let item = cache.get_item::<u8>("n").await.unwrap().unwrap();
    let errors = [
        cache.update("n", HOUR, |_| 0u8).await.unwrap_err(),
        cache.cas("n", 0, HOUR, item.cas).await.unwrap_err(),
        cache.delete_if("n", item.cas).await.unwrap_err(),
        cache.lock("lock", HOUR).await.unwrap_err(),
    ];
    for error in errors {
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("CAS"),
            "{error}"
        );
    }
    assert_eq!(
        cache.get("n").await.unwrap(),
        Some(64),
        "a refused call loses nothing"
    );
    assert_eq!(text(&cache, "lock").await, None);
}

async fn without_cas_fetch_still_caches_and_yields_to_writes(backend: Backend) {
    let server = backend.server_with(WITHOUT_CAS).await;
    let cache = connect([server.address()]).await;
    for value in ["loaded", ""] {
        assert_eq!(fetch_or(&cache, "k", long_lease(), value).await, value);
        assert_eq!(fetch_or(&cache, "k", long_lease(), "again").await, value);
        cache.delete("k").await.unwrap();
    }
    let load = Load::begin(&cache, "k", long_lease()).await;
    cache.delete("k").await.unwrap();
    load.finish("loaded").await;
    assert_eq!(text(&cache, "k").await, None);

    let load = Load::begin(&cache, "k", long_lease()).await;
    server.raw().await.set("k", "written").await;
    load.finish("loaded").await;
    assert_eq!(text(&cache, "k").await.unwrap(), "written");
}
