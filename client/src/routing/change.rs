//! Building the first topology, and replacing it when the servers change.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use memshard_ring::{Address, HashTag, Placement, Scheme};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Router;
use super::history::{Ending, Floors, History, Window};
use super::marker::{self, Agreement, Intent};
use super::topology::{Shards, Topology, distinct};
use crate::connection::Pass;
use crate::error::{Error, Result};
use crate::floor::Mark;
use crate::layout::Layout;
use crate::server::{Context, Server};

const LONGEST_FAREWELL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Prepare,
    /// With handover, if the client has the option.
    Switch,
    /// The switch of a client that was built with its previous list, and has written nothing yet.
    Resume,
    /// Never with handover.
    Follow,
}

/// Builds on a blocking thread, since a large ring takes milliseconds.
pub(crate) async fn build_placement(
    layout: Layout,
    scheme: &Scheme,
    tag: Option<HashTag>,
) -> Result<Arc<Placement>> {
    let (servers, scheme) = (
        layout.servers?,
        layout.scheme.unwrap_or_else(|| scheme.clone()),
    );
    let built = tokio::task::spawn_blocking(move || Placement::new(scheme, servers)).await;
    Ok(Arc::new(
        built
            .map_err(Error::config)?
            .map_err(Error::config)?
            .with_hash_tag(tag),
    ))
}

impl Router {
    pub fn start(
        placement: Arc<Placement>,
        context: Context,
        handover: Option<Duration>,
    ) -> Result<Arc<Router>> {
        let mut known = Vec::new();
        let current = start_servers(placement, &mut known, &context)?;
        let topology = Topology {
            epoch: 0,
            current,
            history: History::default(),
            next: None,
        };
        Ok(Arc::new(Router {
            topology: ArcSwap::from_pointee(topology),
            context,
            handover,
            servers: tokio::sync::Mutex::new(known),
            background: Default::default(),
            closing: false.into(),
            busy: watch::Sender::new(()),
        }))
    }

    /// Tells other clients that a change away from this client's list is not under way.
    pub fn declare_settled(&self) {
        let current = &self.topology().current;
        marker::cancel(&current.servers, current.placement.fingerprint());
    }

    /// Moves to the layout that `edit` makes of the present one. If this fails or is dropped,
    /// nothing has changed.
    pub async fn change(
        self: &Arc<Self>,
        step: Step,
        edit: impl FnOnce(&Placement) -> Layout,
    ) -> Result<()> {
        let mut known = self.servers.lock().await;
        if self.is_closing() {
            return Err(Error::closed());
        }
        let old = self.topology();
        let was = &old.current.placement;
        let placement = build_placement(edit(was), was.scheme(), was.hash_tag()).await?;
        let (from, to) = (was.fingerprint(), placement.fingerprint());
        let mut topology = Topology {
            next: None,
            ..Topology::clone(&old)
        };
        if from == to {
            self.publish(topology);
            return Ok(());
        }
        let shards = start_servers(placement, &mut known, &self.context)?;
        let involved = distinct(old.current.servers.iter().chain(&shards.servers));
        let reached = distinct(involved.iter().chain(old.history.window_servers()));
        topology.epoch += 1;
        if step != Step::Prepare {
            marker::cancel(&shards.servers, to);
        }
        match (step, self.handover) {
            (Step::Prepare, None) => {
                return Err(Error::config("preparing a change needs Builder::handover"));
            }
            (Step::Prepare, Some(_)) => {
                let agreement =
                    marker::agree(&reached, involved.len(), from, to, Intent::Prepare).await;
                topology.next = Some((shards, agreement.aliases));
                tracing::info!(%from, %to, "prepared for a change of servers");
            }
            (Step::Follow, _) | (_, None) => {
                let floors = raise_floors(&shards.servers, old.epoch, None).await;
                topology.switch(
                    shards,
                    Ending {
                        floors,
                        aliases: Default::default(),
                        window: None,
                    },
                );
                tracing::info!(%from, %to, "changed servers");
            }
            (_, Some(window)) => {
                let prepared = old
                    .next
                    .as_ref()
                    .is_some_and(|(next, _)| next.placement.fingerprint() == to);
                let intent = Intent::Switch {
                    window,
                    may_join: prepared || step == Step::Resume,
                };
                let agreement = marker::agree(&reached, involved.len(), from, to, intent).await;
                let read_until = Instant::now() + agreement.time_left.min(window);
                let floors = raise_floors(&involved, old.epoch, Some(&agreement)).await;
                report_incapable(&involved, &floors);
                let overlaps = old.history.window_servers().next().is_some();
                let deletes_were_missed =
                    overlaps && marker::deletes_were_missed(&old.all_servers()).await;
                let write_until = Instant::now() + window * 2;
                let window = Some(Window {
                    servers: old.current.servers.clone(),
                    read_until,
                    write_until,
                    deletes_were_missed,
                });
                topology.switch(
                    shards,
                    Ending {
                        floors,
                        aliases: agreement.aliases,
                        window,
                    },
                );
                self.spawn(close_windows_at(write_until, Arc::downgrade(self)));
                tracing::info!(%from, %to, window = ?agreement.time_left, "changed servers, with handover");
            }
        }
        self.publish(topology);
        Ok(())
    }

    fn publish(&self, topology: Topology) {
        let staying: HashSet<u64> = topology
            .all_servers()
            .iter()
            .map(|server| server.id())
            .collect();
        let mut leaving = self.topology.swap(Arc::new(topology)).all_servers();
        leaving.retain(|server| !staying.contains(&server.id()));
        if !leaving.is_empty() {
            self.spawn(see_off(leaving));
        }
    }
}

/// Keeps leaving servers for a while if a write may still reach them. One that comes back
/// then waits for that write, which would otherwise land above its new floor.
async fn see_off(mut leaving: Vec<Arc<Server>>) {
    let end = Instant::now() + LONGEST_FAREWELL;
    while !leaving.is_empty() && Instant::now() < end {
        // Calls that were routed just before the change reach their queues meanwhile.
        sleep(Duration::from_millis(20)).await;
        leaving.retain(|server| server.is_unsettled());
    }
}

impl Topology {
    fn switch(&mut self, to: Shards, ending: Ending) {
        let ended = std::mem::replace(&mut self.current, to);
        self.history
            .push(&ended, ending, self.current.servers.len());
    }
}

/// Finds or starts a server for each entry of `placement`.
fn start_servers(
    placement: Arc<Placement>,
    known: &mut Vec<Weak<Server>>,
    context: &Context,
) -> Result<Shards> {
    known.retain(|server| server.strong_count() > 0);
    let mut running: HashMap<Address, Vec<Arc<Server>>> = HashMap::new();
    for server in known.iter().filter_map(Weak::upgrade) {
        for endpoint in &server.endpoints {
            running
                .entry(endpoint.address.clone())
                .or_default()
                .push(server.clone());
        }
    }
    let mut servers = Vec::new();
    for spec in placement.servers() {
        let mut candidates = running
            .get(&spec.endpoints()[0].address)
            .into_iter()
            .flatten();
        servers.push(match candidates.find(|server| server.is(spec)) {
            Some(server) => server.clone(),
            None => {
                let server = Arc::new(Server::start(spec, context)?);
                known.push(Arc::downgrade(&server));
                server
            }
        });
    }
    Ok(Shards { placement, servers })
}

/// A floor on each server. One that does not answer now is measured before its first use.
async fn raise_floors(
    servers: &[Arc<Server>],
    epoch: u64,
    agreement: Option<&Agreement>,
) -> Floors {
    let mut floors = Floors::new();
    let mut measuring = JoinSet::new();
    for (index, server) in servers.iter().cloned().enumerate() {
        let floor = floors.entry(server.id()).or_default().clone();
        let agreed = agreement.and_then(|agreed| agreed.cas.get(&server.id()).copied());
        measuring.spawn(async move {
            let pass = Pass::new(server.ledger.timeout / 2, Some(epoch));
            match (server.read_mark(pass).await, agreed) {
                (Ok(Mark::Counter { cas, boot }), Some(agreed)) => floor.settle(Mark::Counter {
                    cas: cas.min(agreed),
                    boot,
                }),
                (Ok(mark), _) => floor.settle(mark),
                (Err(_), _) => {}
            }
        });
        // A large fleet must not hold up the application's own tasks.
        if index % 16 == 15 {
            tokio::task::yield_now().await;
        }
    }
    while measuring.join_next().await.is_some() {}
    floors
}

fn report_incapable(servers: &[Arc<Server>], floors: &Floors) {
    let has_no_counter = |server: &&Arc<Server>| {
        floors.get(&server.id()).and_then(|floor| floor.mark()) == Some(Mark::NoCounter)
    };
    let names: Vec<&str> = servers
        .iter()
        .filter(has_no_counter)
        .map(|server| &*server.ledger.name)
        .collect();
    if !names.is_empty() {
        let servers = names.join(", ");
        tracing::warn!(
            servers,
            "no handover on a proxy or a server without meta commands or CAS: its moved keys will miss"
        );
    }
}

async fn close_windows_at(moment: Instant, router: Weak<Router>) {
    sleep_until(moment).await;
    let Some(router) = router.upgrade() else {
        return;
    };
    let _changing = router.servers.lock().await;
    let mut topology = Topology::clone(&router.topology());
    topology.history.close_windows(moment);
    router.publish(topology);
    tracing::info!("the handover has ended");
}
