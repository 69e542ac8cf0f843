//! Following a fleet whose servers change by themselves, with [`Builder::discover`].
//!
//! A new list is used once it has had the same servers, in any order, for [`Builder::damping`], or
//! at once if the fleet has already put it in force. If a source fails, or its list is empty or
//! invalid, the last good list stays.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let stubs = memshard_stub::Cluster::start(2).await?;
//! # let (first_list, longer_list) = (vec![stubs[0].address()], stubs.addresses());
//! let (servers, source) = tokio::sync::watch::channel(first_list);
//! let cache = memshard::Client::builder().discover(source).await?;
//! servers.send(longer_list)?;
//! # Ok(()) }
//! ```
//!
//! [`Builder::discover`]: crate::Builder::discover
//! [`Builder::damping`]: crate::Builder::damping

mod cluster_config;
mod dns;
mod source;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use memshard_ring::{Placement, Server};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use cluster_config::ClusterConfig;
pub use dns::Dns;
pub use source::Source;

use crate::error::BoxError;
use crate::fleet::Fleet;
use crate::layout::Layout;
pub use crate::net::Network;
use crate::routing::{Environment, Router};

/// Polling faster than this would only spin.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// A source of server lists.
pub trait Discovery: Send + 'static {
    /// The servers as they are now, written as for [`Client::connect`](crate::Client::connect).
    fn servers(
        &mut self,
        network: &Network,
    ) -> impl Future<Output = Result<Vec<String>, BoxError>> + Send;

    /// Completes when the list may have changed; a source that polls sleeps here. The future may
    /// be dropped early.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
}

/// A list that the application feeds. If the sender is dropped, the last list stays.
impl Discovery for watch::Receiver<Vec<String>> {
    async fn servers(&mut self, _: &Network) -> Result<Vec<String>, BoxError> {
        Ok(self.borrow_and_update().clone())
    }

    async fn changed(&mut self) {
        if watch::Receiver::changed(self).await.is_err() {
            std::future::pending().await
        }
    }
}

pub(crate) fn follow(
    source: impl Discovery,
    list: Vec<String>,
    damping: Duration,
    router: &Arc<Router>,
) -> AbortOnDropHandle<()> {
    let Fleet {
        context, published, ..
    } = &router.fleet;
    let following = keep_following(
        source,
        list,
        damping,
        context.network.clone(),
        published.doubts.clone(),
        Arc::downgrade(router),
    );
    AbortOnDropHandle::new(context.runtime.spawn(following))
}

async fn keep_following(
    mut source: impl Discovery,
    mut applied: Vec<String>,
    damping: Duration,
    network: Arc<Network>,
    doubts: Arc<Notify>,
    router: Weak<Router>,
) {
    // A list that differs from the one in use, and when it will have stood long enough.
    let mut candidate: Option<(Vec<String>, Instant)> = None;
    loop {
        let due = candidate.as_ref().map(|(_, due)| *due);
        tokio::select! {
            () = source.changed() => {}
            () = doubts.notified() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
        let list = match source.servers(&network).await {
            Ok(list) if !list.is_empty() => list,
            failed => {
                let error = failed
                    .err()
                    .map_or_else(|| "the list is empty".to_owned(), |error| error.to_string());
                tracing::warn!(error, "discovery failed; keeping the last good list");
                applied.clone()
            }
        };
        // Some schemes depend on the order, so a change of nothing else must itself hold still.
        let is_reordering = has_same_servers(&list, &applied);
        candidate.take_if(|(waiting, _)| match is_reordering {
            true => *waiting != list,
            false => !has_same_servers(waiting, &list),
        });
        if list == applied {
            continue;
        }
        let Some(router) = router.upgrade() else {
            return;
        };
        let is_in_force = !is_reordering && is_list_of(&list, &applied, &router.view().placement);
        candidate.get_or_insert_with(|| (list.clone(), Instant::now() + damping));
        let has_stood = candidate.take_if(|(_, due)| is_in_force || *due <= Instant::now());
        if has_stood.is_none() {
            continue;
        }
        match router.fleet.set_list(|_| Layout::from(&list)).await {
            Ok(()) => applied = list,
            Err(error) => {
                tracing::warn!(%error, "a discovered list is invalid; keeping the last good one")
            }
        }
    }
}

fn has_same_servers(a: &[String], b: &[String]) -> bool {
    let servers = |list| Layout::from(list).servers.ok().map(HashSet::<_>::from_iter);
    a == b || servers(a).is_some_and(|of_a| Some(of_a) == servers(b))
}

/// Whether `list` is the one in force, and gives no name in `applied` another address.
fn is_list_of(list: &[String], applied: &[String], in_force: &Placement) -> bool {
    let (Ok(servers), Ok(applied)) = (Layout::from(list).servers, Layout::from(applied).servers)
    else {
        return false;
    };
    let (servers, applied, in_force) =
        (by_id(&servers), by_id(&applied), by_id(in_force.servers()));
    servers.len() == in_force.len()
        && servers.iter().all(|(id, server)| {
            in_force
                .get(id)
                .is_some_and(|it| it.weight() == server.weight())
                && applied
                    .get(id)
                    .is_none_or(|it| it.endpoints() == server.endpoints())
        })
}

fn by_id(servers: &[Server]) -> HashMap<&str, &Server> {
    servers.iter().map(|server| (server.id(), server)).collect()
}
