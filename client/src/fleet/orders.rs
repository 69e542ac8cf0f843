//! What a client's handles ask of the task that keeps its view, and what they hear back.

use tokio::sync::{mpsc, oneshot, watch};

use super::directory::Listed;
use super::rules::Progress;
use crate::error::Result;

/// The lists of this process.
#[derive(Clone)]
pub(crate) struct Lists {
    pub wanted: Listed,
    /// One that it will not object to.
    pub next: Option<Listed>,
}

pub(super) enum Order {
    /// The answer comes once the progress is that of the new lists.
    Configure(Lists, oneshot::Sender<Result<()>>),
    Close,
}

/// The task's end. It stops when the other is dropped.
pub(super) struct Inbox {
    pub orders: mpsc::UnboundedReceiver<Order>,
    pub progress: watch::Sender<Progress>,
}
