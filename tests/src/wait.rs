//! Waits that fail a test rather than hang it.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// Only a failing test waits this long, so it can be generous to a busy machine.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Awaits `future`, and panics naming `what` if that takes 30 seconds.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future)
        .await
        .unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for: {what}"))
}

/// Polls `condition` until it holds, and panics naming `what` if that takes 30 seconds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !condition().await {
            sleep(POLL_INTERVAL).await;
        }
    })
    .await;
}
