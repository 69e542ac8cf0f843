//! The orderings that a handover depends on, each forced by holding a command at a stub.

use std::time::{Duration, Instant};

use memshard::Client;
use memshard_stub::{Fault, Stub, Trigger, When};
use memshard_tests::{RawConnection, connect, patient};

use crate::support::*;

/// Two stubs, the old one holding 50, and two clients that have switched to the new one.
async fn moving() -> ([Stub; 2], [Client; 2]) {
    let [old, new] = stubs().await;
    put(&connect([old.address()]).await, KEY, 50).await;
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
        for evicts in [false, true] {
            let ([old, new], [reader, writer]) = moving().await;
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
async fn a_prepared_client_deletes_at_the_next_server_after_its_write() {
    for (verb, command) in [(Verb::Set, "set"), (Verb::Delete, "md")] {
        let [old, new] = stubs().await;
        let writer = prepared([old.address()], [new.address()]).await;
        put(&writer, KEY, 50).await;
        let reader = switched([old.address()], [new.address()]).await;
        let hold = once(&old, command, Fault::Hold);
        let copy = async { assert_eq!(read(&reader, KEY).await, Some(50)) };
        interleave(verb.run(&writer, KEY), hold, copy).await;
        assert_eq!(
            read(&reader, KEY).await,
            verb.expect(Some(50)).1,
            "{verb:?}"
        );
    }
}

#[tokio::test]
async fn a_write_in_flight_at_a_change_follows_its_key() {
    for verb in Verb::writes() {
        let ([first, _second], [client, _]) = moving().await;
        let [third] = stubs().await;
        assert_eq!(read(&client, KEY).await, Some(50));
        // The write is left unpolled between its delete at the first server and its next step.
        let hold = once(&first, "md", Fault::Hold);
        let mut write = std::pin::pin!(verb.run(&client, KEY));
        tokio::select! {
            _ = &mut write => panic!("{verb:?} was not held"),
            () = hold.fired() => hold.release(),
        }
        client.set_servers([third.address()]).await.unwrap();
        assert_eq!(read(&client, KEY).await, Some(50));
        write.await;
        assert_eq!(
            read(&client, KEY).await,
            verb.expect(Some(50)).1,
            "{verb:?}"
        );
    }
}

#[tokio::test]
async fn earlier_owners_are_cleared_oldest_first() {
    let ([first, _second], [behind, ahead]) = moving().await;
    let [third] = stubs().await;
    for client in [&behind, &ahead] {
        client.prepare([third.address()]).await.unwrap();
    }
    ahead.set_servers([third.address()]).await.unwrap();
    let hold = once(&first, "md", Fault::Hold);
    let copy = async { assert_eq!(read(&behind, KEY).await, Some(50)) };
    interleave(Verb::Delete.run(&ahead, KEY), hold, copy).await;
    assert_eq!(read(&behind, KEY).await, None);
    assert_eq!(read(&ahead, KEY).await, None);
}

/// Another client's window may end later than this one's.
#[tokio::test]
async fn deletes_at_the_old_server_outlast_the_reads() {
    // A busy machine can miss the time between the two ends; a longer window is tried then.
    for window in [250, 1000, 4000, 16_000].map(Duration::from_millis) {
        let [old, new] = stubs().await;
        let builder = patient().handover(window);
        let client = builder.connect([old.address()]).await.unwrap();
        put(&client, KEY, 1).await;
        let began = Instant::now();
        client.set_servers([new.address()]).await.unwrap();
        tokio::time::sleep(window * 3 / 2).await;
        assert_eq!(read(&client, KEY).await, None, "the reads have ended");
        put(&client, KEY, 2).await;
        if began.elapsed() < window * 2 {
            return assert_eq!(old.peek(KEY), None);
        }
    }
    panic!("no write fell between the two ends");
}
