//! Leases and invalidated values that meet a failure, a race or a change of servers.

use std::time::Duration;

use memshard::{Client, ErrorKind, Freshness, ServerState, Ttl};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, HOUR, connect, eventually, in_time, on_both, patient, until_state};

on_both!(
    an_invalidated_leftover_stays_hidden,
    racing_touches_do_not_prolong_an_invalidated_value,
    a_value_refused_behind_a_frozen_call_still_replaces_the_old,
    a_lease_taken_during_a_freeze_holds_nobody_up,
);

const GRACE: Duration = Duration::from_secs(600);

async fn load(value: &str) -> Result<String, String> {
    Ok(value.to_owned())
}

async fn an_invalidated_leftover_stays_hidden(backend: Backend) {
    for builder in [patient().handover(Duration::ZERO), patient().shared(true)] {
        let fleet = backend.fleet(2).await;
        let cache = builder.connect([fleet[0].address()]).await.unwrap();
        cache.set("k", "old", HOUR).await.unwrap();
        cache.invalidate("k", GRACE).await.unwrap();
        cache.set_servers([fleet[1].address()]).await.unwrap();
        cache.set("k", "new", HOUR).await.unwrap();
        cache.set_servers([fleet[0].address()]).await.unwrap();
        assert!(cache.get_item::<String>("k").await.unwrap().is_none());
        assert_eq!(cache.get::<String>("k").await.unwrap(), None);
    }
}

async fn racing_touches_do_not_prolong_an_invalidated_value(backend: Backend) {
    let server = backend.server().await;
    let cache = connect([server.address()]).await;
    cache.set("k", "old", HOUR).await.unwrap();
    cache.invalidate("k", GRACE).await.unwrap();
    let touched = tokio::try_join!(cache.touch("k", Ttl::NEVER), cache.touch("k", Ttl::NEVER));
    assert_eq!(touched.unwrap(), (false, false));
    assert_eq!(cache.get::<String>("k").await.unwrap(), None);
}

/// A client with default options that has stored `k`.
async fn warmed(address: String) -> Client {
    let cache = Client::connect([address]).await.unwrap();
    eventually("a first write", async || {
        cache.set("k", "old", HOUR).await.is_ok()
    })
    .await;
    cache
}

async fn a_value_refused_behind_a_frozen_call_still_replaces_the_old(backend: Backend) {
    let server = backend.server().await;
    let cache = warmed(server.address()).await;
    server.freeze();
    let (_, stored) =
        tokio::join!(biased; cache.incr("n", 1), cache.set("k", vec![b'x'; 2 << 20], HOUR));
    assert!(matches!(
        stored.unwrap_err().kind(),
        ErrorKind::TooLarge | ErrorKind::Timeout
    ));
    server.resume();
    eventually("a read", async || {
        cache.get::<String>("other").await.is_ok()
    })
    .await;
    assert_eq!(cache.get::<String>("k").await.unwrap(), None);
}

async fn a_lease_taken_during_a_freeze_holds_nobody_up(backend: Backend) {
    let server = backend.server().await;
    let cache = warmed(server.address()).await;
    let long_lease = Freshness::from(HOUR).lease(GRACE);
    server.freeze();
    assert_eq!(
        cache
            .fetch("page", long_lease, || load("first"))
            .await
            .unwrap(),
        "first"
    );
    until_state(&cache, 0, ServerState::Down).await;
    server.resume();
    until_state(&cache, 0, ServerState::Up).await;
    let page = in_time(
        "the next fetch",
        cache.fetch("page", long_lease, || load("second")),
    )
    .await;
    assert_eq!(page.unwrap(), "second");
}

#[tokio::test]
async fn a_load_that_outlasts_a_change_gives_its_lease_back() {
    let (old, new) = (Stub::start().await.unwrap(), Stub::start().await.unwrap());
    let cache = connect([old.address()]).await;
    let released = old.inject(When::command("md").key("k"), Fault::Delay(Duration::ZERO));
    let change_then_load = || async {
        cache.set_servers([new.address()]).await.unwrap();
        load("v").await
    };
    cache
        .fetch("k", Freshness::from(HOUR).lease(GRACE), change_then_load)
        .await
        .unwrap();
    in_time("the lease to be given back", released.fired()).await;
    eventually("the placeholder to go", async || old.peek("k").is_none()).await;
}
