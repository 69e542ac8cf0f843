//! Draining, and previewing a drain.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use memshard::{Client, Drain, DrainReport, ErrorKind, Raw, Scheme};
use memshard_stub::{Fault, When};
use memshard_tests::{Backend, HOUR, connect, keys, on_both};

use crate::common::*;
use crate::support::*;

on_both!(
    a_drain_leaves_one_current_copy_of_each_key,
    leftovers_go_before_anything_moves,
    keys_outside_the_scope_are_untouched,
    a_handles_prefix_is_placed_as_its_scheme_says,
    a_dropped_drain_can_be_repeated,
    without_a_handover_a_drain_deletes_leftovers,
    with_writers_stopped_a_shared_drain_moves_keys,
    with_writers_stopped_a_key_on_both_servers_is_dropped,
    with_writers_stopped_a_dead_old_server_fails_the_drain,
);

async fn drain_all(client: &Client) -> DrainReport {
    client.drain(&Drain::all_keys(), |_| ()).await.unwrap()
}

fn paced(keys_per_second: u32) -> Drain {
    Drain::all_keys().keys_per_second(NonZeroU32::new(keys_per_second).unwrap())
}

async fn a_drain_leaves_one_current_copy_of_each_key(backend: Backend) {
    let (fleet, keys) = (backend.fleet(10).await, keys(5000));
    let (old, new) = (named(&fleet, 0..8), named(&fleet, 0..10));
    let client = connect(&old).await;
    put_all(&client, &keys, 1).await;
    let operator = outsider(&new).await;
    let preview = operator
        .preview_drain(&Drain::all_keys(), &old, |_| ())
        .await;
    operator.close().await;
    let (moved, stayed) = change(&client, &new, &keys).await;
    assert_eq!(preview.unwrap().to_move, moved.len() as u64);

    assert_eq!(hits(&client, &moved[..100], 1).await, 100);
    let report = drain_all(&client).await;
    let count = moved.len() as u64;
    let counts = (report.to_move, report.done, report.moved, report.leftovers);
    assert_eq!(counts, (count, count, count - 100, 0));
    assert_eq!(copies(&new, &keys, 1).await, keys.len());
    assert_eq!(drain_all(&client).await.done, 0);

    put_all(&client, &keys, 2).await;
    assert_eq!(copies(&old, &keys, 2).await, stayed.len());
}

async fn leftovers_go_before_anything_moves(backend: Backend) {
    let (fleet, keys) = (backend.fleet(3).await, keys(300));
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..3));
    for server in 0..3 {
        plant(named(&fleet, [server]), &keys, 9).await;
    }
    let client = connect(&old).await;
    put_all(&client, &keys, 1).await;
    client
        .delete_many(&keys[200..])
        .await
        .into_result()
        .unwrap();
    let (moved, _) = change(&client, &new, &keys[..200]).await;
    let watch = |so_far: &DrainReport| assert!(so_far.moved == 0 || so_far.done > so_far.leftovers);
    let report = client.drain(&paced(2000), watch).await.unwrap();
    // A leftover that a move replaces is counted as that move.
    let moved = moved.len() as u64;
    assert_eq!((report.moved, report.leftovers), (moved, 600 - moved));
    let mut count = 0;
    for server in 0..3 {
        count += copies(named(&fleet, [server]), &keys, 1).await;
    }
    assert_eq!(count, 200);
    assert_eq!(copies(&new, &keys, 1).await, 200);
}

async fn keys_outside_the_scope_are_untouched(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let ours = ["app:a:1", "app:a:%41é\t"].map(String::from);
    let others = ["app:b:1", "app:a", "a:1", "x:app:a:1"].map(String::from);
    plant(&old, &ours, 1).await;
    plant(&old, &others, 1).await;
    plant(&new, &others, 2).await;
    let handle = switched(&old, &new).await.with_prefix("app:").unwrap();
    let scope = Drain::prefix("a:");
    assert_eq!(
        handle
            .preview_drain(&scope, &old, |_| ())
            .await
            .unwrap()
            .to_move,
        2
    );
    assert_eq!(copies(&new, &ours, 1).await, 0, "a preview moves nothing");
    assert_eq!(handle.drain(&scope, |_| ()).await.unwrap().moved, 2);
    assert_eq!(copies(&new, &ours, 1).await, 2);
    assert_eq!(copies(&old, &ours, 1).await, 0);
    assert_eq!(copies(&old, &others, 1).await, 4);
    assert_eq!(copies(&new, &others, 2).await, 4);
    let unscoped = handle.drain(&Drain::prefix(""), |_| ()).await;
    assert_eq!(unscoped.unwrap_err().kind(), ErrorKind::Config);
}

async fn a_handles_prefix_is_placed_as_its_scheme_says(backend: Backend) {
    assert_ne!(Scheme::Ketama.hashes_prefix(), Scheme::Ring.hashes_prefix());
    for scheme in [Scheme::Ketama, Scheme::Ring] {
        let (fleet, keys) = (backend.fleet(3).await, keys(300));
        let start = async |servers| {
            let builder = with_handover().scheme(scheme.clone());
            let client = builder.connect(named(&fleet, servers)).await.unwrap();
            client.with_prefix("app:").unwrap()
        };
        let handle = start(0..2).await;
        put_all(&handle, &keys, 1).await;
        handle.set_servers(named(&fleet, 0..3)).await.unwrap();
        let report = drain_all(&handle).await;
        assert!(report.moved > 50 && report.leftovers == 0, "{report:?}");
        assert_eq!(drain_all(&handle).await.done, 0);
        assert_eq!(hits(&start(0..3).await, &keys, 1).await, 300);
    }
}

async fn a_dropped_drain_can_be_repeated(backend: Backend) {
    for by_a_new_process in [false, true] {
        let (fleet, keys) = (backend.fleet(2).await, keys(1000));
        let [old, new] = alone(&fleet);
        plant(&old, &keys, 1).await;
        let mut client = switched(&old, &new).await;
        let (begun, pace) = (tokio::sync::Notify::new(), paced(500));
        let watch = |so_far: &DrainReport| {
            if so_far.moved > 0 {
                begun.notify_one();
            }
        };
        tokio::select! {
            biased;
            () = begun.notified() => {}
            report = client.drain(&pace, watch) => panic!("not interrupted: {report:?}"),
        }
        if by_a_new_process {
            client.close().await;
            client = switched(&old, &new).await;
        }
        assert!((1..1000).contains(&drain_all(&client).await.moved));
        assert_eq!(copies(&new, &keys, 1).await, 1000);
        assert_eq!(copies(&old, &keys, 1).await, 0);
    }
}

async fn without_a_handover_a_drain_deletes_leftovers(backend: Backend) {
    for mode in [Mode::Owned, Mode::Shared] {
        let (fleet, keys) = (backend.fleet(3).await, keys(300));
        let old = named(&fleet, 0..2);
        let client = mode.connect(&old).await;
        put_all(&client, &keys, 1).await;
        let (moved, stayed) = change(&client, &named(&fleet, 0..3), &keys).await;
        let report = drain_all(&client).await;
        assert_eq!(
            (report.leftovers, report.moved),
            (moved.len() as u64, 0),
            "{mode:?}"
        );
        assert_eq!(copies(&old, &keys, 1).await, stayed.len());
    }
}

async fn drain_stopped(client: &Client) -> memshard::Result<DrainReport> {
    client
        .drain(&Drain::all_keys().writers_are_stopped(), |_| ())
        .await
}

async fn with_writers_stopped_a_shared_drain_moves_keys(backend: Backend) {
    let (fleet, keys) = (backend.fleet(4).await, keys(300));
    let (old, new) = (named(&fleet, 0..3), named(&fleet, 1..4));
    let mut value = Raw::from(bytes::Bytes::from_static(b"1"));
    value.flags = 0xABCD_0007;
    let writer = outsider(&old).await;
    for key in &keys {
        writer.set(key, value.clone(), HOUR).await.unwrap();
    }
    let operator = Mode::Shared
        .builder()
        .previous(&old)
        .connect(&new)
        .await
        .unwrap();
    let has_moved = |key: &&String| owner_name(&writer, key) != owner_name(&operator, key);
    let moved = keys.iter().filter(has_moved).count();
    assert!(moved > 50);

    let report = drain_stopped(&operator).await.unwrap();
    assert_eq!((report.moved, report.leftovers), (moved as u64, 0));
    for key in &keys {
        let item = operator.get_item::<Raw>(key).await.unwrap().expect(key);
        assert_eq!(
            (item.value.flags, item.value.bytes),
            (value.flags, value.bytes.clone())
        );
        let left = item.ttl.unwrap().remaining_secs().unwrap();
        assert!((3500..=3600).contains(&left), "{left}");
    }
    assert_eq!(copies(&old, &keys, 1).await, keys.len() - moved);
    assert_eq!(drain_stopped(&operator).await.unwrap().done, 0);
}

/// Nothing tells which of the two is the newer.
async fn with_writers_stopped_a_key_on_both_servers_is_dropped(backend: Backend) {
    let (fleet, keys) = (backend.fleet(3).await, keys(30));
    let [old, new, unlisted] = alone(&fleet);
    plant(&old, &keys, 1).await;
    plant(&new, &keys[..10], 2).await;
    plant(&unlisted, &keys, 3).await;
    let operator = Mode::Shared
        .builder()
        .previous(&old)
        .connect(&new)
        .await
        .unwrap();
    assert_eq!(drain_stopped(&operator).await.unwrap().moved, 20);
    assert_eq!(copies(&new, &keys, 1).await, 20);
    assert_eq!(copies(&old, &keys, 1).await, 0);
    assert_eq!(copies(&unlisted, &keys, 3).await, 30);
}

async fn with_writers_stopped_a_dead_old_server_fails_the_drain(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let [old, new] = alone(&fleet);
    let client = Mode::Shared.connect(&old).await;
    put(&client, KEY, 1).await;
    client.set_servers(&new).await.unwrap();
    fleet[0].kill();
    assert!(drain_stopped(&client).await.is_err());
    assert_eq!(
        drain_all(&client).await.done,
        0,
        "its leftovers went with it"
    );
}

#[tokio::test]
async fn a_drain_keeps_to_its_rate() {
    let [old, new] = stubs().await;
    plant([old.address()], &keys(200), 1).await;
    let client = switched([old.address()], [new.address()]).await;
    let began = Instant::now();
    assert_eq!(client.drain(&paced(400), |_| ()).await.unwrap().moved, 200);
    assert!(began.elapsed() >= Duration::from_millis(400));
}

#[tokio::test]
async fn a_write_during_a_drain_wins() {
    // The drain is held as it looks at each server, stores the copy, and deletes the original.
    for (server, command) in [(0, "mg"), (1, "mg"), (1, "cas"), (0, "md")] {
        for verb in [Verb::Set, Verb::Delete, Verb::Incr] {
            let stubs: [_; 2] = stubs().await;
            let [old, new] = stubs.each_ref().map(|stub| [stub.address()]);
            plant(&old, &[KEY.into()], 50).await;
            plant(&new, &[KEY.into()], 9).await;
            let (operator, writer) = (switched(&old, &new).await, switched(&old, &new).await);
            let hold = stubs[server].inject(When::command(command).key(KEY).times(1), Fault::Hold);
            interleave(drain_all(&operator), hold, verb.run(&writer, KEY)).await;
            let value = read(&writer, KEY).await;
            assert_eq!(value, verb.expect(Some(50)).1, "{verb:?} at {command}");
        }
    }
}

#[tokio::test]
async fn a_drain_that_cannot_copy_keeps_the_old_value() {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into()], 1).await;
    let client = switched([old.address()], [new.address()]).await;
    let full = Fault::ReplaceReply(b"SERVER_ERROR out of memory storing object\r\n".into());
    for (stub, command, fault) in [(&old, "mg", Fault::Close), (&new, "cas", full)] {
        let _failing = stub.inject(When::command(command).key(KEY), fault);
        assert!(client.drain(&Drain::all_keys(), |_| ()).await.is_err());
        assert!(old.peek(KEY).is_some(), "{command}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_after_the_window_brings_nothing_back() {
    let (fleet, keys) = (Backend::Stub.fleet(2).await, keys(100));
    let (old, new) = (named(&fleet, [0]), named(&fleet, 0..2));
    let brief = memshard_tests::patient().handover(Duration::from_secs(1));
    let early = brief.connect(&old).await.unwrap();
    put_all(&early, &keys, 1).await;
    let (moved, stayed) = change(&early, &new, &keys).await;
    tokio::time::sleep(Duration::from_secs(10)).await;
    early.delete(&moved[0]).await.unwrap();
    put(&early, &moved[1], 2).await;
    let report = drain_all(&switched(&old, &new).await).await;
    assert!(report.window_passed);
    assert_eq!((report.moved, report.leftovers), (0, moved.len() as u64));
    assert_eq!(copies(&old, &keys, 1).await, stayed.len());
    assert_eq!(read(&early, &moved[1]).await, Some(2));
    assert_eq!(hits(&early, &moved, 2).await, 1);
}

#[tokio::test]
async fn a_prepared_client_drains_by_the_layout_in_force() {
    let [old, new] = stubs().await;
    let client = prepared([old.address()], [new.address()]).await;
    put(&client, KEY, 1).await;
    assert_eq!(drain_all(&client).await.done, 0);
    assert!(old.peek(KEY).is_some() && new.peek(KEY).is_none());
}

#[tokio::test]
async fn a_client_that_lacks_servers_in_force_refuses_to_drain() {
    let (fleet, keys) = (Backend::Stub.fleet(3).await, keys(100));
    let member = connect(named(&fleet, 0..3)).await;
    put_all(&member, &keys, 1).await;
    for count in [1, 2] {
        let tool = memshard_tests::patient().passive(true);
        let tool = tool.connect(named(&fleet, 0..count)).await.unwrap();
        let refusal = tool.drain(&Drain::all_keys(), |_| ()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Config);
    }
    assert_eq!(hits(&member, &keys, 1).await, 100);
}

#[tokio::test]
async fn a_key_prefix_given_as_the_scope_deletes_nothing() {
    let (fleet, keys) = (Backend::Stub.fleet(3).await, keys(300));
    let builder = with_handover().scheme(Scheme::Ketama);
    let client = builder.connect(named(&fleet, 0..3)).await.unwrap();
    let handle = client.with_prefix("app:").unwrap();
    put_all(&handle, &keys, 1).await;
    let refusal = client
        .drain(&Drain::prefix("app:"), |_| ())
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("key prefix"), "{refusal}");
    assert_eq!(hits(&handle, &keys, 1).await, 300);
}
