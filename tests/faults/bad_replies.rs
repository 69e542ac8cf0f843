//! Replies that are late, cut short, malformed or for someone else.

use memshard::{Client, ErrorKind};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{Backend, HOUR, Relay, count_hits, eventually, keys, on_both, store_all};

use crate::rig::*;

on_both!(a_late_reply_goes_to_nobody);

async fn a_late_reply_goes_to_nobody(backend: Backend) {
    let server = backend.server().await;
    let relay = Relay::start(server.address()).await;
    let client = client_within(SHORT, [relay.address()]).await;
    write(&client, "a", "of a").await;
    write(&client, "b", "of b").await;

    relay.stall();
    failure(client.get::<String>("a")).await;
    let (next, ()) = tokio::join!(client.get::<String>("b"), async { relay.resume() });
    if let Ok(value) = next {
        assert_eq!(value.as_deref(), Some("of b"));
    }
    assert_eq!(read(&client, "b").await.as_deref(), Some("of b"));
}

/// The client has given up on the connection, and works on a new one.
async fn assert_reconnects(stub: &Stub, client: &Client, connections: usize, case: &str) {
    write(client, "other", case).await;
    assert_eq!(read(client, "other").await.as_deref(), Some(case));
    assert!(stub.total_connections() > connections, "{case}");
    eventually(case, async || stub.open_connections() == 1).await;
}

fn replaced(reply: &str) -> Fault {
    Fault::ReplaceReply(reply.into())
}

#[tokio::test]
async fn a_bad_reply_to_a_read_is_an_error_and_costs_the_connection() {
    let faults = [
        Fault::TruncateReply(65),
        Fault::TruncateReply(3),
        Fault::CorruptReply,
        replaced("VALUE wrong 0 5\r\nwrong\r\nEND\r\n"),
        replaced("VALUE kk 0 5\r\nwrong\r\nEND\r\n"),
        replaced("VALUE k 0 4294967295\r\nwrong"),
        replaced("VALUE k 0 4294967301\r\nwrong\r\nEND\r\n"),
        replaced("VALUE k 0 99999999999999999999999\r\n"),
        replaced("VALUE k 0 -5\r\nwrong\r\nEND\r\n"),
        replaced("VALUE k 0 3\r\nwrong\r\nEND\r\n"),
        replaced("VALUE k\r\nEND\r\n"),
        replaced("VA 5 f0 c1 t-1 O99999\r\nwrong\r\n"),
        replaced("VA 5 f0 c1 t-1\r\nwrong\r\n"),
        replaced("VA 4294967295 f0\r\n"),
        replaced("HD\r\n"),
        replaced("STORED\r\n"),
        replaced("\r\n"),
        replaced("END\n"),
        replaced("ERROR\r\n"),
        replaced("SERVER_ERROR out of memory writing get response\r\n"),
        replaced("HTTP/1.1 400 Bad Request\r\n\r\n"),
        replaced(&"no line end ".repeat(100_000)),
    ];
    let (stub, client) = stub_and_client().await;
    write(&client, "k", &"v".repeat(100)).await;
    for fault in faults {
        for verb in ["get", "get_item", "get_many"] {
            let case = format!("{verb}: {:.200}", format!("{fault:?}"));
            let connections = stub.total_connections();
            let trigger = stub.inject(reads_of("k"), fault.clone());
            let answer = match verb {
                "get" => client.get::<String>("k").await,
                "get_item" => (client.get_item("k").await).map(|item| Some(item?.value)),
                _ => client.get_many(["k", "absent"]).await.remove(0),
            };
            assert_ne!(
                answer.expect_err(&case).kind(),
                ErrorKind::Timeout,
                "{case}"
            );
            trigger.release();
            assert_reconnects(&stub, &client, connections, &case).await;
        }
    }
}

#[tokio::test]
async fn a_bad_reply_to_a_write_is_no_acknowledgement() {
    let (stub, client) = stub_and_client().await;
    let replies = ["END", "DELETED", "NOT_STORED", "NOT_FOUND", "7", "STOREDX"];
    for reply in replies {
        let connections = stub.total_connections();
        let trigger = stub.inject(stores_of("k"), replaced(&format!("{reply}\r\n")));
        let error = failure(client.set("k", "v", HOUR)).await;
        assert_eq!(
            verdict(&error),
            (ErrorKind::Protocol, memshard::Effect::Unknown),
            "{reply}"
        );
        trigger.release();
        assert_reconnects(&stub, &client, connections, reply).await;
    }
}

#[tokio::test]
async fn a_reply_that_was_not_asked_for_costs_the_connection() {
    let (stub, client) = stub_and_client().await;
    write(&client, "b", "right").await;
    let connections = stub.total_connections();
    let extra = replaced("END\r\nVALUE b 0 5\r\nwrong\r\nEND\r\n");
    let _trigger = stub.inject(reads_of("a"), extra);
    assert!(!matches!(client.get::<String>("a").await, Ok(Some(_))));
    assert_eq!(read(&client, "b").await.as_deref(), Some("right"));
    assert_reconnects(&stub, &client, connections, "an extra reply").await;
}

#[tokio::test]
async fn a_reply_that_stops_half_way_times_out() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(SHORT, [stub.address()]).await;
    for reply in ["VALUE k 0 100\r\nhalf", "VALUE k 0 1000000000\r\n", "VAL"] {
        let connections = stub.total_connections();
        let trigger = stub.inject(reads_of("k"), replaced(reply));
        failure(client.get::<String>("k")).await;
        trigger.release();
        assert_reconnects(&stub, &client, connections, reply).await;
    }
}

#[tokio::test]
async fn a_batch_cut_at_any_byte_has_no_wrong_answer() {
    let (stub, client) = stub_and_client().await;
    let keys = keys(3);
    store_all(&client, &keys, own_value).await;
    for length in 0..105 {
        let trigger = stub.inject(reads_of(&keys[0]).times(1), Fault::TruncateReply(length));
        assert_eq!(count_hits(&client, &keys, own_value).await, 3, "{length}");
        assert_eq!(trigger.count(), 1);
    }
}

#[tokio::test]
async fn a_garbled_handshake_does_not_cost_the_meta_commands() {
    let stub = Stub::start().await.unwrap();
    let trigger = stub.inject(When::command("mn").times(1), Fault::CorruptReply);
    let client = memshard_tests::connect([stub.address()]).await;
    write(&client, "k", "v").await;
    assert_eq!(trigger.count(), 1);
    let item = client.get_item::<String>("k").await.unwrap().unwrap();
    assert!(item.ttl.is_some());
}
