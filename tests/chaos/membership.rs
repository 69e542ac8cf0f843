//! Changes the client's servers under load.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use memshard::{Builder, Client};
use memshard_tests::in_time;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::oracle::Seen;

const WINDOW: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Fixed,
    Changing,
    HandedOver,
}

impl Membership {
    pub fn configure(self, builder: Builder) -> Builder {
        match self {
            Membership::HandedOver => builder.handover(WINDOW),
            _ => builder,
        }
    }

    pub async fn run(
        self,
        client: &Client,
        addresses: &[String],
        mut rng: Rng,
        seen: &Seen,
        stop: &CancellationToken,
    ) {
        while self != Membership::Fixed && !stop.is_cancelled() {
            // The second change falls inside the window of the first.
            for longest_pause in [WINDOW * 3, WINDOW / 2] {
                let pause = sleep(longest_pause.mul_f64(rng.f64()));
                stop.run_until_cancelled(pause).await;
                let list = random_list(addresses, &mut rng);
                if self == Membership::HandedOver && rng.u8(..4) == 0 {
                    in_time("prepare", client.prepare(&list)).await.unwrap();
                    sleep(WINDOW / 4).await;
                }
                in_time("a change", client.set_servers(&list))
                    .await
                    .unwrap();
                seen.changes.fetch_add(1, Relaxed);
            }
        }
    }
}

/// Two or more of `addresses`, with weights.
fn random_list(addresses: &[String], rng: &mut Rng) -> Vec<String> {
    let count = rng.usize(2..=addresses.len());
    let chosen = rng.choose_multiple(addresses.iter(), count).into_iter();
    chosen
        .map(|address| format!("{address}:{}", 1 + rng.u8(..4) / 3))
        .collect()
}
