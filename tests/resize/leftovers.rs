//! Without handover, a server's old copies are never served when keys return to it.

use memshard::{Client, ServerState};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{
    Backend, HOUR, ServerOptions, TestServer, Twemproxy, eventually, keys, on_both, until_state,
};
use std::time::Duration;

use crate::common::*;
use crate::support::*;

/// Runs each `async fn name(backend: Backend, mode: Mode)` on both backends in both modes.
macro_rules! in_both_modes {
    ($($name:ident),+ $(,)?) => {
        in_both_modes!(owned, Owned: $($name),+);
        in_both_modes!(shared, Shared: $($name),+);
    };
    ($module:ident, $mode:ident: $($name:ident),+) => {
        mod $module {
            $(async fn $name(backend: super::Backend) {
                super::$name(backend, super::Mode::$mode).await;
            })+
            super::on_both!($($name),+);
        }
    };
}

in_both_modes!(
    no_verb_sees_a_leftover,
    grow_overwrite_shrink,
    remove_overwrite_add_back,
    the_first_change_was_another_processes,
    the_gaining_server_is_away_during_the_change,
    new_values_hit_after_a_restart,
    a_restart_does_not_free_another_clients_lock,
    a_flapping_list_keeps_the_hits_of_unmoved_keys,
    leftovers_stay_hidden_after_many_changes,
);
on_both!(without_cas_no_verb_sees_a_leftover);

/// Leaves 50 under each verb's key on `home`, deletes the keys elsewhere, and comes back.
async fn leave_and_return(mode: Mode, home: &[String], away: &[String]) -> Client {
    let client = mode.connect(home).await;
    put_all(&client, &Verb::keys(), 50).await;
    client.set_servers(away).await.unwrap();
    client
        .delete_many(Verb::keys())
        .await
        .into_result()
        .unwrap();
    client.set_servers(home).await.unwrap();
    client
}

async fn no_verb_sees_a_leftover(backend: Backend, mode: Mode) {
    let fleet = backend.fleet(2).await;
    let [home, away] = alone(&fleet);
    check_every_verb(&leave_and_return(mode, &home, &away).await, None).await;
}

async fn grow_overwrite_shrink(backend: Backend, mode: Mode) {
    let (fleet, keys) = (backend.fleet(4).await, keys(600));
    let client = mode.connect(named(&fleet, 0..3)).await;
    put_all(&client, &keys, 1).await;
    let (moved, stayed) = change(&client, &named(&fleet, 0..4), &keys).await;
    assert_eq!(hits(&client, &keys, 1).await, stayed.len());
    put_all(&client, &moved, 2).await;
    client.remove_server("s3").await.unwrap();
    assert!(moved.len() > 100);
    assert_eq!(hits(&client, &moved, 2).await, 0);
    assert_eq!(hits(&client, &stayed, 1).await, stayed.len());
    put_all(&client, &moved, 3).await;
    assert_eq!(hits(&client, &moved, 3).await, moved.len());
}

async fn remove_overwrite_add_back(backend: Backend, mode: Mode) {
    let (fleet, keys) = (backend.fleet(3).await, keys(600));
    let client = mode.connect(named(&fleet, 0..3)).await;
    put_all(&client, &keys, 1).await;
    let (moved, stayed) = change(&client, &named(&fleet, 0..2), &keys).await;
    put_all(&client, &keys, 2).await;
    client.add_server(&named(&fleet, [2])[0]).await.unwrap();
    assert!(fleet[2].raw().await.get(&moved[0]).await.is_some());
    assert_eq!(hits(&client, &keys, 2).await, stayed.len());
}

async fn the_first_change_was_another_processes(backend: Backend, mode: Mode) {
    let (fleet, keys) = (backend.fleet(3).await, keys(300));
    let (small, large) = (named(&fleet, 0..2), named(&fleet, 0..3));
    let earlier = mode.connect(&small).await;
    put_all(&earlier, &keys, 1).await;
    let (_, stayed) = change(&earlier, &large, &keys).await;
    put_all(&earlier, &keys, 2).await;
    earlier.close().await;

    let running = mode.connect(&large).await;
    running.set_servers(&small).await.unwrap();
    assert_eq!(hits(&running, &keys, 2).await, stayed.len());
    running.close().await;
    let redeployed = mode
        .builder()
        .previous(&large)
        .connect(&small)
        .await
        .unwrap();
    assert_eq!(hits(&redeployed, &keys, 2).await, stayed.len());
}

async fn the_gaining_server_is_away_during_the_change(backend: Backend, mode: Mode) {
    let fleet = backend.fleet(2).await;
    let [home, away] = alone(&fleet);
    plant(&home, &Verb::keys(), 50).await;
    fleet[0].freeze();
    let hasty = mode.builder().timeout(Duration::from_secs(2));
    let client = hasty.connect(&away).await.unwrap();
    client.set_servers(&home).await.unwrap();
    fleet[0].resume();
    eventually("an answer", async || client.get::<u64>(KEY).await.is_ok()).await;
    check_every_verb(&client, None).await;
}

#[tokio::test]
async fn the_gaining_server_is_cut_off_during_the_change() {
    tokio::join!(
        gain_while_cut_off(Mode::Owned),
        gain_while_cut_off(Mode::Shared)
    );
}

async fn gain_while_cut_off(mode: Mode) {
    let [home, away] = stubs().await;
    plant([home.address()], &Verb::keys(), 50).await;
    home.cut();
    let client = mode.connect([away.address()]).await;
    client.set_servers([home.address()]).await.unwrap();
    assert!(client.get::<u64>(KEY).await.is_err());
    home.heal();
    until_state(&client, 0, ServerState::Up).await;
    check_every_verb(&client, None).await;
}

/// A client whose cut-off on the first server is far above that server's restarted counter.
async fn change_then_restart(mode: Mode, servers: &[TestServer]) -> Client {
    let client = mode.connect([servers[0].address()]).await;
    put_all(&client, &keys(500), 1).await;
    for server in [&servers[1], &servers[0]] {
        client.set_servers([server.address()]).await.unwrap();
    }
    servers[0].restart().await;
    client
}

async fn new_values_hit_after_a_restart(backend: Backend, mode: Mode) {
    let fleet = backend.fleet(2).await;
    let client = change_then_restart(mode, &fleet).await;
    eventually("a write", async || client.set(KEY, 1, HOUR).await.is_ok()).await;
    put_all(&client, &Verb::keys(), 50).await;
    check_every_verb(&client, Some(50)).await;
}

async fn a_restart_does_not_free_another_clients_lock(backend: Backend, mode: Mode) {
    let fleet = backend.fleet(2).await;
    let client = change_then_restart(mode, &fleet).await;
    assert!(take_lock(&mode.connect([fleet[0].address()]).await, KEY).await);
    eventually("an answer", async || {
        let taken = client.add(KEY, 2, HOUR).await;
        assert!(!matches!(taken, Ok(true)), "the lock was taken twice");
        taken.is_ok()
    })
    .await;
}

/// Only stamps work here, and behind a proxy: there is no counter to take a cut-off from.
async fn without_cas_no_verb_sees_a_leftover(backend: Backend) {
    let options = ServerOptions {
        without_cas: true,
        ..ServerOptions::default()
    };
    let fleet = backend.fleet_with(2, options).await;
    let [home, away] = alone(&fleet);
    check_every_verb_misses(&leave_and_return(Mode::Owned, &home, &away).await).await;
}

#[tokio::test]
async fn no_verb_sees_a_leftover_on_a_stub_proxy() {
    let proxy = Stub::builder().without_meta().start().await.unwrap();
    let [away] = stubs().await;
    let client = leave_and_return(Mode::Owned, &[proxy.address()], &[away.address()]).await;
    check_every_verb_misses(&client).await;
}

#[tokio::test]
#[ignore = "needs memcached and nutcracker"]
async fn no_verb_sees_a_leftover_behind_twemproxy() {
    let fleet = Backend::Memcached.fleet(3).await;
    let proxy = Twemproxy::start(&fleet.addresses()[..2]).await;
    let client = leave_and_return(Mode::Owned, &[proxy.address()], &[fleet[2].address()]).await;
    check_every_verb_misses(&client).await;
}

async fn a_flapping_list_keeps_the_hits_of_unmoved_keys(backend: Backend, mode: Mode) {
    let (fleet, keys) = (backend.fleet(3).await, keys(100));
    let lists = [named(&fleet, 0..3), named(&fleet, 0..2)];
    let client = mode.connect(&lists[1]).await;
    put_all(&client, &keys, 1000).await;
    for flap in 0..40 {
        let (moved, stayed) = change(&client, &lists[flap % 2], &keys).await;
        assert_eq!(hits(&client, &moved, 0).await, 0, "flap {flap}");
        assert_eq!(hits(&client, &stayed, 1000).await, stayed.len());
        put_all(&client, &moved, 1).await;
    }
}

async fn leftovers_stay_hidden_after_many_changes(backend: Backend, mode: Mode) {
    let fleet = backend.fleet(2).await;
    let [home, away] = alone(&fleet);
    let client = leave_and_return(mode, &home, &away).await;
    // Each weight makes another layout, in which no key moves.
    for weight in 2..42 {
        put(&client, KEY, weight).await;
        client
            .set_servers([format!("{}:{weight}", home[0])])
            .await
            .unwrap();
        assert_eq!(read(&client, KEY).await, Some(weight));
    }
    check_every_verb(&client, None).await;
}

#[tokio::test]
async fn a_shared_write_that_outlasts_two_changes_is_a_leftover() {
    let [home, away] = stubs().await;
    let client = Mode::Shared.connect([home.address()]).await;
    let slow = home.inject(When::command("set").key(KEY), Fault::Hold);
    tokio::join!(put(&client, KEY, 1), async {
        slow.fired().await;
        client.set_servers([away.address()]).await.unwrap();
        put(&client, KEY, 2).await;
        let (changed, ()) = tokio::join!(client.set_servers([home.address()]), async {
            slow.release()
        });
        changed.unwrap();
    });
    assert_eq!(read(&client, KEY).await, None);
}

#[tokio::test]
async fn a_large_batch_completes_after_a_change_without_cas() {
    let ([old], keys) = (stubs().await, keys(50_000));
    let new = Stub::builder().without_cas().start().await.unwrap();
    plant([new.address()], &keys[49_000..], 1).await;
    let client = Mode::Owned.connect([old.address()]).await;
    client.set_servers([new.address()]).await.unwrap();
    assert_eq!(hits(&client, &keys, 2).await, 0);
}

#[tokio::test]
async fn a_cancelled_shared_write_that_outlasts_two_changes_is_a_leftover() {
    let [home, away] = stubs().await;
    let client = Mode::Shared.connect([home.address()]).await;
    let slow = home.inject(When::command("set").key(KEY), Fault::Hold);
    tokio::select! {
        () = put(&client, KEY, 1) => panic!("the write was not held"),
        () = slow.fired() => {}
    }
    client.set_servers([away.address()]).await.unwrap();
    put(&client, KEY, 2).await;
    // The change back may wait for the write, so the write cannot wait for it for ever.
    let mut change_back = std::pin::pin!(client.set_servers([home.address()]));
    let early = tokio::time::timeout(Duration::from_millis(200), &mut change_back).await;
    slow.release();
    match early {
        Ok(changed) => changed.unwrap(),
        Err(_) => change_back.await.unwrap(),
    }
    eventually("the late write", async || home.peek(KEY).is_some()).await;
    assert_eq!(read(&client, KEY).await, None);
}

#[tokio::test(start_paused = true)]
async fn an_exited_writers_late_write_is_a_leftover() {
    let [home, away] = stubs().await;
    let client = Mode::Owned.connect([home.address()]).await;
    let writer = Mode::Owned.connect([home.address()]).await;
    let slow = home.inject(When::command("set").key(KEY).times(1), Fault::Hold);
    tokio::select! {
        () = put(&writer, KEY, 1) => panic!("the write was not held"),
        () = slow.fired() => drop(writer),
    }
    client.set_servers([away.address()]).await.unwrap();
    put(&client, KEY, 2).await;
    client.set_servers([home.address()]).await.unwrap();
    slow.release();
    eventually("the late write", async || home.peek(KEY).is_some()).await;
    assert_eq!(read(&client, KEY).await, None);
}

/// Before 1.6.24 the page mover gives the items that it rescues a new CAS.
#[tokio::test]
#[ignore = "needs memcached"]
async fn leftovers_stay_hidden_when_their_slab_page_moves() {
    let (fleet, keys) = (Backend::Memcached.fleet(2).await, keys(4000));
    let [home, away] = alone(&fleet);
    let client = Mode::Owned.connect(&home).await;
    memshard_tests::store_all(&client, &keys, |_| "x".repeat(1000)).await;
    // Items are rescued only if the other pages have room.
    client
        .delete_many(keys.iter().step_by(2))
        .await
        .into_result()
        .unwrap();
    client.set_servers(&away).await.unwrap();
    put_all(&client, &keys, 2).await;
    client.set_servers(&home).await.unwrap();

    let mut raw = fleet[0].raw().await;
    let slabs = raw.request("stats slabs").await;
    let classes = slabs.lines().filter_map(|line| {
        let (class, pages) = line.strip_prefix("STAT ")?.split_once(":total_pages ")?;
        Some((pages.parse::<u32>().ok()?, class))
    });
    let (_, fullest) = classes.max().unwrap();
    assert_eq!(
        raw.request(format!("slabs reassign {fullest} 0")).await,
        "OK"
    );
    eventually("the page to move", async || {
        raw.stats().await["slabs_moved"] != "0"
    })
    .await;
    assert_ne!(raw.stats().await["slab_reassign_rescues"], "0");
    assert_eq!(hits(&client, &keys, 2).await, 0);
}
