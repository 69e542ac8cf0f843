//! A roster that is lost, spoilt or cannot be stored fails no call.

use futures_util::future::join_all;
use memshard_stub::Fault;
use memshard_tests::{Backend, Fleet, RawConnection, ServerOptions, connect, eventually, keys};

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

on_both_clocks!(
    an_evicted_roster_is_put_back,
    a_garbled_roster_is_put_back,
    an_oversized_roster_is_put_back,
    a_flushed_roster_is_put_back,
);

async fn roster_on(raw: &mut RawConnection) -> Option<String> {
    let text = raw.get(ROSTER).await?;
    Some(String::from_utf8_lossy(&text).into_owned())
}

async fn until_everywhere(fleet: &Fleet, roster: &str) {
    for server in fleet.iter() {
        let mut raw = server.raw().await;
        eventually("the roster", async || {
            roster_on(&mut raw).await.as_deref() == Some(roster)
        })
        .await;
    }
}

/// Replaces the roster on every server in the middle of a handover, and starts another process.
async fn spoil(backend: Backend, damage: impl Fn(&str) -> Option<String>) {
    let options = ServerOptions {
        item_size_limit: Some(2 << 20),
        ..ServerOptions::default()
    };
    let fleet = backend.fleet_with(3, options).await;
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..3));
    let (first, quiet) = (
        connect(&old).await,
        Vec::from_iter((0..50).map(|it| format!("quiet:{it}"))),
    );
    put_all(&first, &quiet, 1).await;
    first.set_servers(&new).await.unwrap();
    let (traffic, [first, second]) = Traffic::start([first, connect(&new).await]).await;
    let roster = roster_on(&mut fleet[0].raw().await).await.unwrap();
    for server in fleet.iter() {
        let mut raw = server.raw().await;
        match damage(&roster) {
            Some(text) => raw.set(ROSTER, text).await,
            None => assert_eq!(raw.request(format!("delete {ROSTER}")).await, "DELETED"),
        }
    }
    let third = traffic.run(connect(&new).await);
    until_everywhere(&fleet, &roster).await;
    assert_eq!(hits(&third.client, &quiet, 1).await, quiet.len());
    traffic.finish([third, first, second]).await.check_none();
}

async fn an_evicted_roster_is_put_back(backend: Backend) {
    spoil(backend, |_| None).await;
}

async fn a_garbled_roster_is_put_back(backend: Backend) {
    tokio::join!(
        spoil(backend, |_| Some("\0\u{ff}".into())),
        spoil(backend, |text| Some(text[..text.len() / 2].into())),
        spoil(backend, |text| Some(
            text.replace("layout 1 1", "layout 1 7")
        )),
    );
}

async fn an_oversized_roster_is_put_back(backend: Backend) {
    spoil(backend, |text| {
        Some(text.to_owned() + &"\n".repeat(1_100_000))
    })
    .await;
}

async fn a_flushed_roster_is_put_back(backend: Backend) {
    let (fleet, keys) = (backend.fleet(3).await, keys(50));
    let members = grown(&named(&fleet, 0..2), &named(&fleet, 0..3)).await;
    let roster = roster_on(&mut fleet[0].raw().await).await.unwrap();
    for server in fleet.iter() {
        assert_eq!(server.raw().await.request("flush_all").await, "OK");
    }
    put_all(&members[0], &keys, 1).await;
    assert_eq!(hits(&members[1], &keys, 1).await, keys.len());
    until_everywhere(&fleet, &roster).await;
    assert_eq!(
        hits(&connect(named(&fleet, 0..3)).await, &keys, 1).await,
        keys.len()
    );
}

#[tokio::test(start_paused = true)]
async fn a_roster_that_keeps_being_evicted_during_a_change_does_no_harm() {
    let fleet = stubs(4).await;
    let clients = clients::<2>(&named(&fleet, 0..3)).await;
    let (traffic, processes) = Traffic::start(clients.clone()).await;
    let evict = async {
        for server in fleet.iter().cycle().take(10) {
            server.raw().await.request(format!("delete {ROSTER}")).await;
            pass(1).await;
        }
    };
    let new = named(&fleet, 0..4);
    tokio::join!(change_together(&clients, &new), evict);
    traffic.finish(processes).await.check_none();
}

#[tokio::test(start_paused = true)]
async fn a_roster_of_another_version_is_left_alone() {
    let case = async |is_there_first| {
        let (fleet, text) = (stubs(3).await, "memshard roster 2\nsomething new\n");
        let list = named(&fleet, 0..3);
        let store = async || {
            for server in fleet.iter() {
                server.raw().await.set(ROSTER, text).await;
            }
        };
        if is_there_first {
            store().await;
        }
        let (traffic, processes) = Traffic::start(clients::<2>(&list).await).await;
        store().await;
        pass(6).await;
        traffic.finish(processes).await.check_none();
        assert!(
            fleet
                .iter()
                .all(|it| stub(it).peek(ROSTER).unwrap().value == text)
        );
    };
    join_all([false, true].map(case)).await;
}

#[tokio::test(start_paused = true)]
async fn a_roster_that_cannot_be_stored_fails_no_call() {
    let full = b"SERVER_ERROR out of memory storing object\r\n";
    let case = async |refusing: usize| {
        // No roster fits under this name, while the values do.
        let (name, mut servers) = ("n".repeat(200), Vec::new());
        for index in 0..3 {
            let limit = if index < refusing { 256 } else { 1 << 20 };
            let builder = memshard_stub::Stub::builder().item_size_limit(limit);
            servers.push(builder.start().await.unwrap());
        }
        let list = Vec::from_iter(servers.iter().map(|it| it.address()));
        let start = async || {
            memshard::Client::builder()
                .fleet(&name)
                .connect(&list)
                .await
                .unwrap()
        };
        let (traffic, processes) = Traffic::start([start().await, start().await]).await;
        pass(6).await;
        traffic.finish(processes).await.check_none();
        let stored = servers
            .iter()
            .filter_map(|it| it.peek(format!("memshard:own:roster:{name}")));
        assert_eq!(stored.count(), 3 - refusing);
    };
    let told_full = async {
        let fleet = stubs(2).await;
        let refuse = |it| {
            stub(it).inject(
                roster_writes().key(ROSTER),
                Fault::ReplaceReply(full.into()),
            )
        };
        let refusals = Vec::from_iter(fleet.iter().map(refuse));
        let (traffic, processes) = Traffic::start(clients::<2>(&named(&fleet, 0..2)).await).await;
        pass(3).await;
        traffic.finish(processes).await.check_none();
        assert!(total(&refusals) > 0);
    };
    tokio::join!(told_full, case(1), case(3));
}
