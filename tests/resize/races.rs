//! The orderings that a handover depends on, each forced by holding a command at a stub.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use memshard::{Client, Effect};
use memshard_stub::{Fault, Stub, Trigger, When};
use memshard_tests::{HOUR, RawConnection, connect, eventually, keys, patient};

use crate::common::*;
use crate::support::*;

/// Two stubs, the old one holding 50, and two clients that have switched to the new one.
async fn moving() -> ([Stub; 2], [Client; 2]) {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into()], 50).await;
    let start = || switched([old.address()], [new.address()]);
    let clients = [start().await, start().await];
    ([old, new], clients)
}

fn once(stub: &Stub, command: &str, fault: Fault) -> Trigger {
    stub.inject(When::command(command).key(KEY).times(1), fault)
}

async fn evict(stub: &Stub) {
    let mut raw = RawConnection::open(stub.address()).await;
    raw.request(format!("delete {KEY}")).await;
}

#[tokio::test]
async fn a_copy_never_undoes_a_write() {
    for verb in Verb::writes() {
        // The reader first asks whether the old server has the key, and then for the value.
        for (passed, evicts) in [(0, false), (0, true), (1, false), (1, true)] {
            let ([old, new], [reader, writer]) = moving().await;
            let first = When::command("mg").key(KEY).times(passed);
            let _passing = old.inject(first, Fault::Delay(Duration::ZERO));
            let hold = once(&old, "mg", Fault::HoldReply);
            let write = async {
                verb.run(&writer, KEY).await;
                if evicts {
                    evict(&new).await;
                }
            };
            interleave(read(&reader, KEY), hold, write).await;
            let expected = verb.expect(Some(50)).1.filter(|_| !evicts);
            assert_eq!(read(&writer, KEY).await, expected, "{verb:?}");
        }
    }
}

#[tokio::test]
async fn a_write_waits_for_the_delete_at_the_old_server() {
    for verb in [Verb::Set, Verb::Delete, Verb::SetMany, Verb::DeleteMany] {
        let ([old, new], [reader, writer]) = moving().await;
        let hold = once(&old, "md", Fault::Hold);
        let copy_again = async {
            evict(&new).await;
            assert_eq!(read(&reader, KEY).await, Some(50));
        };
        interleave(verb.run(&writer, KEY), hold, copy_again).await;
        assert_eq!(
            read(&reader, KEY).await,
            verb.expect(Some(50)).1,
            "{verb:?}"
        );
    }
}

#[tokio::test]
async fn two_increments_both_count_wherever_the_first_is_held() {
    let steps = [(1, "mg"), (0, "mg"), (1, "cas"), (0, "md"), (1, "incr")];
    for (server, command) in steps {
        for fault in [Fault::Hold, Fault::HoldReply] {
            let (stubs, [first, second]) = moving().await;
            let hold = once(&stubs[server], command, fault.clone());
            let other = async { assert!(Verb::Incr.run(&second, KEY).await.is_some()) };
            interleave(Verb::Incr.run(&first, KEY), hold, other).await;
            assert_eq!(read(&first, KEY).await, Some(56), "{command} {fault:?}");
        }
    }
}

#[tokio::test]
async fn a_value_that_passes_a_reader_is_still_a_hit() {
    for verb in [
        Verb::Get,
        Verb::GetItem,
        Verb::Fetch,
        Verb::Add,
        Verb::Touch,
    ] {
        let ([old, _new], [reader, mover]) = moving().await;
        let hold = once(&old, "mg", Fault::Hold);
        let answer = interleave(verb.run(&reader, KEY), hold, Verb::Touch.run(&mover, KEY)).await;
        assert_eq!(answer, verb.expect(Some(50)).0, "{verb:?}");
    }
}

#[tokio::test]
async fn a_cancelled_reader_does_not_cost_an_increment() {
    let ([old, _new], [reader, counter]) = moving().await;
    // Its second read comes after it has left a placeholder.
    let _passing = once(&old, "mg", Fault::Delay(Duration::ZERO));
    let reading = once(&old, "mg", Fault::HoldReply);
    let reader = tokio::spawn(async move { read(&reader, KEY).await });
    reading.fired().await;
    let hold = once(&old, "mg", Fault::HoldReply);
    let cancel = async {
        reader.abort();
        assert!(reader.await.is_err());
    };
    let sum = interleave(Verb::Incr.run(&counter, KEY), hold, cancel).await;
    assert_eq!(sum, Some(53));
}

#[tokio::test]
async fn a_lock_is_held_until_its_unlock_ends() {
    for (server, fault) in [(0, Fault::Hold), (0, Fault::HoldReply), (1, Fault::Hold)] {
        let (stubs, [holder, rival]) = moving().await;
        let hold = once(&stubs[server], "md", fault);
        let try_lock = async { assert!(!take_lock(&rival, KEY).await, "the unlock would free it") };
        interleave(Verb::Delete.run(&holder, KEY), hold, try_lock).await;
        assert!(take_lock(&rival, KEY).await);
        assert!(!take_lock(&holder, KEY).await, "the lock was taken twice");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_pauses_past_the_window_copies_nothing() {
    let [old, new] = stubs().await;
    plant([old.address()], &[KEY.into()], 50).await;
    let builder = patient().timeout(WINDOW).handover(Duration::from_secs(2));
    let start = || {
        builder
            .clone()
            .previous([old.address()])
            .connect([new.address()])
    };
    let (reader, writer) = (start().await.unwrap(), start().await.unwrap());
    let mut reading = pin!(read(&reader, KEY));
    pause_at(reading.as_mut(), once(&old, "mg", Fault::HoldReply)).await;
    // The paused read keeps its own connection.
    eventually("the window's end", async || old.open_connections() <= 1).await;
    writer.delete(KEY).await.unwrap();
    assert!(old.peek(KEY).is_some(), "the delete came too early");
    assert_eq!(reading.await, None);
    assert_eq!(read(&writer, KEY).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_lands_after_its_key_has_moved_leaves_no_old_value() {
    let [old, new] = stubs().await;
    let builder = patient().timeout(WINDOW).next([new.address()]);
    let writer = builder.connect([old.address()]).await.unwrap();
    let other = connect([old.address()]).await;
    put(&other, KEY, 50).await;
    let move_it = async {
        other.set_servers([new.address()]).await.unwrap();
        assert_eq!(read(&other, KEY).await, Some(50));
        assert!(new.peek(KEY).is_some());
    };
    interleave(
        put(&writer, KEY, 70),
        once(&old, "set", Fault::Hold),
        move_it,
    )
    .await;
    assert_eq!(read(&other, KEY).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_load_loses_to_a_write_that_was_made_while_its_key_was_away() {
    let [home, away] = stubs().await;
    let lists = [[home.address()], [away.address()]];
    let clients = [connect(&lists[0]).await, connect(&lists[0]).await];
    let load = || async {
        change_together(&clients, &lists[1]).await;
        put(&clients[1], KEY, 2).await;
        change_together(&clients, &lists[0]).await;
        Ok::<u64, memshard::Error>(1)
    };
    assert_eq!(clients[0].fetch(KEY, HOUR, load).await.unwrap(), 1);
    assert_eq!(read(&clients[1], KEY).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_pauses_across_a_change_is_not_acknowledged_in_vain() {
    join_all([Verb::Set, Verb::Delete, Verb::Incr].map(pause_across_a_change)).await;
}

async fn pause_across_a_change(verb: Verb) {
    let [first, second, third] = stubs().await;
    plant([first.address()], &[KEY.into()], 50).await;
    let client = switched([first.address()], [second.address()]).await;
    let mut write = pin!(async {
        match verb {
            Verb::Set => client.set(KEY, 70, HOUR).await,
            Verb::Delete => client.delete(KEY).await.map(drop),
            _ => client.incr(KEY, 3).await.map(drop),
        }
    });
    pause_at(write.as_mut(), once(&first, "md", Fault::Hold)).await;
    client.set_servers([third.address()]).await.unwrap();
    assert_eq!(read(&client, KEY).await, Some(50));
    match (write.await, read(&client, KEY).await) {
        (Ok(()), None) if verb == Verb::Set => {}
        (Ok(()), value) => assert_eq!(value, verb.expect(Some(50)).1, "{verb:?}"),
        (Err(error), _) => assert_eq!((verb, error.effect()), (Verb::Incr, Effect::Unknown)),
    }
}

#[tokio::test]
async fn a_delete_clears_every_earlier_owner_whatever_is_copied_meanwhile() {
    for held in 0..3 {
        let stubs: [Stub; 3] = stubs().await;
        let list = stubs.each_ref().map(Stub::address);
        let writer = connect(&list[..1]).await;
        put(&writer, KEY, 50).await;
        for next in &list[1..] {
            writer.set_servers([next]).await.unwrap();
            assert_eq!(read(&writer, KEY).await, Some(50));
        }
        let reader = switched(&list[..2], &list[2..]).await;
        let hold = once(&stubs[held], "md", Fault::Hold);
        let copy = async {
            evict(&stubs[2]).await;
            assert_eq!(read(&reader, KEY).await, (held < 2).then_some(50));
        };
        interleave(Verb::Delete.run(&writer, KEY), hold, copy).await;
        assert_eq!(read(&reader, KEY).await, None);
        assert!(stubs.iter().all(|stub| stub.peek(KEY).is_none()));
    }
}

/// Each client hears of the window's end at its own time.
#[tokio::test(start_paused = true)]
async fn deletes_at_the_old_server_outlast_the_reads() {
    let ([old, new], keys) = (stubs().await, keys(400));
    plant([old.address()], &keys, 1).await;
    let builder = patient().handover(Duration::from_secs(2));
    let start = || {
        builder
            .clone()
            .previous([old.address()])
            .connect([new.address()])
    };
    let clients = [start().await.unwrap(), start().await.unwrap()];
    for (turn, key) in keys.iter().enumerate() {
        clients[turn % 2].delete(key).await.unwrap();
        assert_eq!(read(&clients[1 - turn % 2], key).await, None, "{key}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    let spared = old.item_count();
    assert!(
        (1..keys.len()).contains(&spared),
        "the window did not end meanwhile: {spared}"
    );
}
