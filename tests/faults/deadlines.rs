//! One deadline for each command, whatever it waits for.

use std::time::Duration;

use futures_util::future::join_all;
use memshard::{Client, Effect, ErrorKind};
use memshard_stub::{Fault, Stub, When};
use memshard_tests::{HOUR, Relay, keys};
use tokio::time::{Instant, sleep};

use crate::rig::*;

/// Long, so that a busy machine stays well clear of a second one.
const DEADLINE: Duration = Duration::from_secs(2);

async fn assert_times_out_once<T>(case: &str, call: impl Future<Output = memshard::Result<T>>) {
    let started = Instant::now();
    let error = failure(call).await;
    let took = started.elapsed();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{case}: {error}");
    let allowed = DEADLINE / 2..DEADLINE.mul_f64(1.6);
    assert!(allowed.contains(&took), "{case} took {took:?}");
}

#[tokio::test]
async fn one_deadline_covers_queueing_dialling_and_retrying() {
    tokio::join!(
        while_dialling(),
        behind_other_calls(),
        across_a_retry(),
        across_the_steps_of_a_verb(),
        across_the_pieces_of_a_batch(),
    );
}

async fn while_dialling() {
    let stub = Stub::start().await.unwrap();
    // No single step of the handshake reaches the deadline.
    let _slow = stub.inject(When::any(), Fault::Delay(DEADLINE.mul_f64(0.9)));
    // In an owned fleet the first poll would use up the time, and the call would fail at once.
    let client = Client::builder().timeout(DEADLINE).shared(true);
    let client = client.connect([stub.address()]).await.unwrap();
    assert_times_out_once("dialling", client.get::<String>("k")).await;
}

async fn behind_other_calls() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(DEADLINE, [stub.address()]).await;
    let _slow = stub.inject(When::command("set"), Fault::Delay(DEADLINE / 5));
    let ahead = join_all(keys(20).into_iter().map(|key| client.set(key, "v", HOUR)));
    let _ahead = begin(ahead).await;
    assert_times_out_once("queueing", client.set("last", "v", HOUR)).await;
}

async fn across_a_retry() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(DEADLINE, [stub.address()]).await;
    let held = stub.inject(stores_of("k"), Fault::Hold);
    let cut_late = async {
        held.fired().await;
        sleep(DEADLINE.mul_f64(0.7)).await;
        stub.restart();
    };
    let call = assert_times_out_once("a retry", client.set("k", "v", HOUR));
    tokio::join!(call, cut_late);
}

async fn across_the_steps_of_a_verb() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(DEADLINE, [stub.address()]).await;
    write(&client, "k", "v").await;
    let _slow = stub.inject(When::any().key("k"), Fault::Delay(DEADLINE.mul_f64(0.9)));
    assert_times_out_once("several steps", client.append("k", "more")).await;
}

async fn across_the_pieces_of_a_batch() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(DEADLINE, [stub.address()]).await;
    stub.freeze();
    let batch = async {
        let answers = client.get_many::<String>(keys(5000)).await;
        assert!(answers.iter().all(Result::is_err));
        answers.into_iter().next().unwrap()
    };
    assert_times_out_once("a batch", batch).await;
}

#[tokio::test]
async fn a_time_out_says_whether_the_command_was_sent() {
    let stub = Stub::start().await.unwrap();
    let connected = client_within(SHORT * 3, [stub.address()]).await;
    stub.freeze();
    let dialling = Client::builder().timeout(SHORT * 3);
    let dialling = dialling.connect([stub.address()]).await.unwrap();
    let (sent, unsent) = tokio::join!(
        failure(connected.incr("k", 1)),
        failure(dialling.incr("k", 1))
    );
    assert_eq!(verdict(&sent), (ErrorKind::Timeout, Effect::Unknown));
    assert_eq!(unsent.effect(), Effect::NotSent);
    for error in [sent, unsent] {
        assert_eq!(error.server(), Some(&*stub.address()));
    }
}

#[tokio::test(start_paused = true)]
async fn each_command_of_a_verb_has_a_deadline_of_its_own() {
    let stub = Stub::start().await.unwrap();
    let link = Relay::start(stub.address()).await;
    let client = client_within(Duration::from_secs(1), [link.address()]).await;
    write(&client, "cart", "tea;").await;
    link.delay(Duration::from_millis(600));
    let add_milk = |cart: Option<String>| cart.unwrap_or_default() + "milk;";
    assert_eq!(
        client.update("cart", HOUR, add_milk).await.unwrap(),
        "tea;milk;"
    );
    assert!(!client.add("cart", "other", HOUR).await.unwrap());
    assert_eq!(client.incr_or_create("count", 2, HOUR).await.unwrap(), 2);
}

#[tokio::test]
async fn a_pause_of_the_process_is_no_silence_of_the_server() {
    let stub = Stub::start().await.unwrap();
    let client = client_within(Duration::from_secs(1), [stub.address()]).await;
    let held = stub.inject(stores_of("k"), Fault::Hold);
    let sent = begin(client.set("k", "v", HOUR)).await;
    held.fired().await;
    let queued = begin(client.get::<String>("other")).await;
    // This stops the client's runtime.
    std::thread::sleep(Duration::from_millis(1200));
    tokio::time::sleep(Duration::from_millis(30)).await;
    held.release();
    sent.await.unwrap();
    queued.await.unwrap();
    assert_eq!(client.snapshot()[0].reconnects, 0);
}
