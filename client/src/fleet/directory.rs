//! The servers that this process has an address for, and the placements that it has built.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use memshard_ring::{Address, Placement, Scheme};
use xxhash_rust::xxh3::xxh3_64;

use super::orders::Lists;
use super::roster::{Replacement, Roster};
use super::server_list::{Id, ServerList};
use crate::connection::Deadline;
use crate::error::Result;
use crate::key::Key;
use crate::server::{Context, Reply, Server, unique_id};
use crate::wire::{Command, Mode};

/// For telling whether two addresses are one machine. No poll is made meanwhile.
const IDENTITY_TIMEOUT: Duration = Duration::from_millis(500);

/// A list from this process's configuration.
#[derive(Clone)]
pub(crate) struct Listed {
    pub placement: Arc<Placement>,
    pub list: Arc<ServerList>,
}

impl From<Arc<Placement>> for Listed {
    fn from(placement: Arc<Placement>) -> Listed {
        Listed {
            list: Arc::new(ServerList::of(&placement)),
            placement,
        }
    }
}

pub(super) struct Directory {
    pub context: Context,
    entries: HashMap<Id, (memshard_ring::Server, Arc<Server>)>,
    /// Every server that anything still uses, so that one that comes back, or gets another name,
    /// keeps its connection and its pending deletes.
    running: HashMap<Address, Vec<Weak<Server>>>,
    /// By the digest of their list. `None` if it cannot be placed here.
    placements: HashMap<u64, Option<Arc<Placement>>>,
    /// A roster can only name a custom scheme, so the code has to come from here.
    schemes: Vec<Scheme>,
}

/// What an id stood for before it was given another address.
pub(super) struct Displaced {
    id: Id,
    address: u32,
    server: Arc<Server>,
}

impl Directory {
    pub fn new(context: Context) -> Directory {
        Directory {
            context,
            entries: HashMap::new(),
            running: HashMap::new(),
            placements: HashMap::new(),
            schemes: Vec::new(),
        }
    }

    pub fn server(&self, id: &Id) -> Option<&Arc<Server>> {
        self.entries.get(id).map(|(_, server)| server)
    }

    pub fn running(&self) -> impl Iterator<Item = Arc<Server>> {
        self.running.values().flatten().filter_map(Weak::upgrade)
    }

    /// A last attempt, before closing.
    pub async fn send_pending_deletes(&self) {
        let sending = self
            .running()
            .map(|it| async move { it.send_pending_deletes().await });
        futures_util::future::join_all(sending).await;
    }

    pub fn placement(&self, digest: u64) -> Option<Arc<Placement>> {
        self.placements.get(&digest)?.clone()
    }

    /// The hash of each name's address.
    pub fn addresses(&self) -> BTreeMap<Id, u32> {
        let named = self.entries.iter().filter(|(_, it)| it.0.name().is_some());
        named
            .map(|(id, (spec, _))| (id.clone(), address_hash(spec)))
            .collect()
    }

    /// Adds both lists. A name that they share stands for the machine in the wanted one.
    pub fn add_lists(&mut self, lists: &Lists) -> Result<Vec<Displaced>> {
        let wanted: BTreeSet<&str> = lists.wanted.list.ids().map(|id| &**id).collect();
        let mut displaced = match &lists.next {
            Some(next) => self.add_some(next, |id| !wanted.contains(id))?,
            None => Vec::new(),
        };
        displaced.extend(self.add(&lists.wanted)?);
        Ok(displaced)
    }

    /// Connects to the servers of `listed`. If this fails, nothing has changed.
    pub fn add(&mut self, listed: &Listed) -> Result<Vec<Displaced>> {
        self.add_some(listed, |_| true)
    }

    fn add_some(
        &mut self,
        listed: &Listed,
        wants: impl Fn(&str) -> bool,
    ) -> Result<Vec<Displaced>> {
        let specs = listed.placement.servers().iter();
        let specs: Vec<_> = specs.filter(|spec| wants(spec.id())).collect();
        let servers: Vec<_> = specs
            .iter()
            .map(|spec| self.start(spec))
            .collect::<Result<_>>()?;
        let mut displaced = Vec::new();
        for (spec, server) in specs.into_iter().zip(servers) {
            let id: Id = spec.id().into();
            let old = self
                .entries
                .insert(id.clone(), (spec.clone(), server.clone()));
            let old = old.filter(|(_, old)| !Arc::ptr_eq(old, &server));
            displaced.extend(old.map(|(spec, server)| Displaced {
                id,
                address: address_hash(&spec),
                server,
            }));
        }
        self.placements
            .insert(listed.list.digest, Some(listed.placement.clone()));
        let scheme = listed.placement.scheme();
        if matches!(scheme, Scheme::Custom(_))
            && !self.schemes.iter().any(|it| it.name() == scheme.name())
        {
            self.schemes.push(scheme.clone());
            self.placements.retain(|_, placement| placement.is_some());
        }
        Ok(displaced)
    }

    /// Finds out which of the ids that [`add`](Self::add) returned are other machines now.
    pub async fn compare(&self, displaced: Vec<Displaced>) -> BTreeMap<Id, Replacement> {
        let comparing = displaced.into_iter().map(|old| async move {
            let (spec, new) = self.entries.get(&old.id)?;
            let (from, to) = (old.address, address_hash(spec));
            (from != to && !is_one_machine(&old.server, new).await)
                .then_some((old.id, Replacement { from, to }))
        });
        let compared = futures_util::future::join_all(comparing).await;
        compared.into_iter().flatten().collect()
    }

    fn start(&mut self, spec: &memshard_ring::Server) -> Result<Arc<Server>> {
        let address = spec.endpoints().iter().map(|it| &it.address).min();
        let at_address =
            (self.running).entry(address.unwrap_or(&spec.endpoints()[0].address).clone());
        let at_address = at_address.or_default();
        let running = at_address.iter().filter_map(Weak::upgrade);
        if let Some(server) = running.into_iter().find(|server| server.is(spec)) {
            return Ok(server);
        }
        let server = Arc::new(Server::start(spec, &self.context)?);
        at_address.push(Arc::downgrade(&server));
        Ok(server)
    }

    /// Lets go of the servers that `is_needed` refuses, and returns them.
    pub fn retain(&mut self, is_needed: impl Fn(&Id) -> bool) -> Vec<Arc<Server>> {
        self.running.retain(|_, servers| {
            servers.retain(|server| server.strong_count() > 0);
            !servers.is_empty()
        });
        let leaving = self.entries.extract_if(|id, _| !is_needed(id));
        leaving.map(|(_, (_, server))| server).collect()
    }

    /// Builds the placements that `roster` needs, and forgets all others but those of `keep`.
    /// Returns the digests of the lists that cannot be placed.
    pub async fn place(&mut self, roster: &Roster, keep: &[u64]) -> BTreeSet<u64> {
        let histories = [&roster.history].into_iter().chain(roster.next());
        let layouts = histories.flat_map(|history| &history.layouts);
        let lists: HashMap<u64, _> = layouts
            .map(|it| (it.list.digest, it.list.clone()))
            .collect();
        self.placements
            .retain(|digest, _| lists.contains_key(digest) || keep.contains(digest));
        let is_new = |list: &Arc<ServerList>| !self.placements.contains_key(&list.digest);
        let new: Vec<_> = lists.into_values().filter(is_new).collect();
        if !new.is_empty() {
            let specs: HashMap<Id, _> = (self.entries.iter())
                .map(|(id, it)| (id.clone(), it.0.clone()))
                .collect();
            let (schemes, digests) = (
                self.schemes.clone(),
                Vec::from_iter(new.iter().map(|it| it.digest)),
            );
            let place =
                move |list: Arc<ServerList>| list.place(&schemes, |id| specs.get(id).cloned());
            // A large ring takes milliseconds.
            let built = (self.context.runtime)
                .spawn_blocking(move || Vec::from_iter(new.into_iter().map(place)));
            let mut built = built.await.unwrap_or_default().into_iter();
            let placed = digests
                .into_iter()
                .map(|digest| (digest, built.next().flatten().map(Arc::new)));
            self.placements.extend(placed);
        }
        let unplaceable = self
            .placements
            .iter()
            .filter(|(_, placement)| placement.is_none());
        unplaceable.map(|(digest, _)| *digest).collect()
    }
}

fn address_hash(spec: &memshard_ring::Server) -> u32 {
    let addresses = spec.endpoints().iter().map(|it| it.address.to_string());
    let addresses = Vec::from_iter(BTreeSet::from_iter(addresses));
    xxh3_64(addresses.join("\n").as_bytes()) as u32
}

/// Whether an item that is stored on `new` can be read on `old`.
async fn is_one_machine(old: &Server, new: &Server) -> bool {
    let key = Key::own(format_args!("who:{:x}", unique_id()));
    let store = Command::Store {
        mode: Mode::Add,
        raw: Bytes::from_static(b"1").into(),
        exptime: 5,
    };
    let deadline = Deadline::after(IDENTITY_TIMEOUT);
    let ask = async {
        new.call_one(&key, store, deadline).await.ok()?;
        old.call_one(&key, Command::Get, deadline).await.ok()
    };
    let answer = tokio::time::timeout_at(deadline.at, ask).await;
    matches!(answer, Ok(Some(Reply::Found(_))))
}
