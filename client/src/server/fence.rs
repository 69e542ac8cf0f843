//! Keeps a late write on an abandoned connection from overtaking newer ones.
//!
//! A server that was frozen runs what it had received when it resumes, in any order across
//! connections. Half-closing the old connection and reading to its end proves that it has.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy, sink, split};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::connection::Unsettled;

/// How long a server that answers on a new connection gets to finish the old one.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Fence(JoinHandle<()>);

impl Fence {
    pub fn raise(Unsettled { stream, holds }: Unsettled, standing: Arc<()>) -> Fence {
        // If we give up, the kernel must drop what it has not sent instead of retrying.
        if let Some(tcp) = stream.tcp() {
            let _ = socket2::SockRef::from(tcp).set_linger(Some(Duration::ZERO));
        }
        Fence(tokio::spawn(async move {
            let (mut reader, mut writer) = split(stream);
            let mut nowhere = sink();
            // Errors end the connection just as well.
            let _ = tokio::join!(writer.shutdown(), copy(&mut reader, &mut nowhere));
            drop((holds, standing));
        }))
    }

    /// Call this once the server has shown that it is alive.
    pub async fn wait(mut self) {
        if timeout(PATIENCE, &mut self.0).await.is_err() {
            self.0.abort();
            let _ = (&mut self.0).await;
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.0.abort();
    }
}
