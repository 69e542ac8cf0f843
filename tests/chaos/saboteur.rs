//! Breaks one server after another, and mends it again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use memshard_stub::{Fault, Stub, When};
use memshard_tests::TestServer;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::TIMEOUT;
use crate::oracle::{self, Seen};

pub async fn run(servers: &[TestServer], mut rng: Rng, seen: &Seen, stop: &CancellationToken) {
    let mut turn = 0;
    while !stop.is_cancelled() {
        sleep(Duration::from_millis(rng.u64(20..200))).await;
        let server = &servers[rng.usize(..servers.len())];
        let mut time = TIMEOUT.mul_f64(rng.f64() * 3.0);
        // Even the shortest run starts with an outage that calls cannot sit out.
        let kind = if turn == 0 { 0 } else { rng.u8(..12) };
        if turn == 0 {
            time = TIMEOUT * 3;
        }
        match (server, kind) {
            (TestServer::Stub(stub), 4..) => upset(stub, &mut rng, time).await,
            (_, 1 | 4 | 5) => {
                server.kill();
                sleep(time).await;
                server.restart().await;
            }
            (_, 2) => {
                server.freeze();
                sleep(time).await;
                server.restart().await;
            }
            _ => {
                server.freeze();
                sleep(time).await;
                server.resume();
            }
        }
        seen.faults.fetch_add(1, Relaxed);
        turn += 1;
    }
}

/// The faults that only a stub has. It keeps its data through all of them.
async fn upset(stub: &Stub, rng: &mut Rng, time: Duration) {
    let stranger = oracle::value("stranger", 1);
    let stranger = format!(
        "VALUE stranger 0 {}\r\n{stranger}\r\nEND\r\n",
        stranger.len()
    );
    let some = When::any().times(rng.usize(1..4));
    let a_write = When::commands(["set", "ms", "md", "delete"]).times(1);
    let faults = [
        (some.clone(), Fault::Close),
        (some.clone(), Fault::CloseAfterRunning),
        (some.clone(), Fault::TruncateReply(rng.usize(..60))),
        (some.clone(), Fault::CorruptReply),
        (some, Fault::HoldReply),
        (a_write, Fault::Hold),
    ];
    let mut triggers = Vec::new();
    match rng.usize(..faults.len() + 5) {
        0 | 1 => stub.cut(),
        2 => stub.delay(TIMEOUT.mul_f64(rng.f64() * 1.5)),
        3 => {
            let fault = Fault::ReplaceReply(stranger.into());
            triggers.push(stub.inject(When::command("get").times(3), fault));
        }
        4 => {
            let handshake = When::commands(["mn", "stats"]).times(rng.usize(1..3));
            triggers.push(stub.inject(handshake, Fault::Close));
            stub.cut();
            stub.heal();
        }
        other => {
            let (when, fault) = faults[other - 5].clone();
            triggers.push(stub.inject(when, fault));
        }
    }
    sleep(time).await;
    stub.heal();
}
