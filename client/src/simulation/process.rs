//! One application process: the real rules and the real steps of a call, on simulated links. Or,
//! for comparison, a plain consistent-hash client that goes by its own list.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::clock::{Life, TaskId};
use super::world::{Link, World, index_of, listed, placement};
use crate::connection::Deadline;
use crate::error::{Effect, Error, ErrorKind, Result};
use crate::fleet::View;
use crate::fleet::parts::*;
use crate::key::Key;
use crate::routing::{Call, Environment};
use crate::server::{Lease, Outcome};
use crate::value::Raw;
use crate::wire::{Command, Mode, Reply, Token, Usage};

pub const WINDOW: Duration = Duration::from_secs(15);

pub struct Process {
    pub world: Rc<World>,
    pub life: Rc<Life>,
    pub links: Rc<[Link]>,
    list: RefCell<Listed>,
    /// `None` for the plain client.
    rules: Option<RefCell<Rules>>,
    view: RefCell<Arc<View<usize>>>,
    earlier_views: RefCell<Vec<Weak<View<usize>>>>,
    keeper: Cell<TaskId>,
    answers: RefCell<Vec<(Id, Answer)>>,
    watchers: RefCell<Vec<TaskId>>,
    pending_deletes: RefCell<BTreeSet<(usize, Vec<u8>)>>,
    leases_to_give_back: Arc<Mutex<Vec<(usize, Key, Token)>>>,
}

pub fn roster_key() -> Key {
    Key::own(format_args!("roster"))
}

impl Process {
    pub fn start(
        world: &Rc<World>,
        coordinates: bool,
        list: &[usize],
        previous: Option<&[usize]>,
    ) -> Rc<Process> {
        let (list, links) = (
            listed(list),
            world
                .caches
                .iter()
                .map(|_| Link::default())
                .collect::<Rc<_>>(),
        );
        world.links.borrow_mut().push(links.clone());
        let settings = Settings {
            window: WINDOW,
            is_passive: false,
            may_be_shared: false,
            process: 0,
            seed: (world.clock.now() - world.clock.start).as_nanos() as u64
                + world.links.borrow().len() as u64,
        };
        let rules = Rules::new(
            settings,
            list.list.clone(),
            previous.map(|it| listed(it).list),
        );
        let process = Rc::new(Process {
            world: world.clone(),
            life: Rc::default(),
            links,
            view: RefCell::new(Arc::new(view_of(&rules, &list, world))),
            list: RefCell::new(list),
            rules: coordinates.then_some(RefCell::new(rules)),
            earlier_views: RefCell::default(),
            keeper: Cell::new(0),
            answers: RefCell::default(),
            watchers: RefCell::default(),
            pending_deletes: RefCell::default(),
            leases_to_give_back: Arc::default(),
        });
        let keeper = world
            .clock
            .spawn(Some(&process.life), process.clone().keep());
        process.keeper.set(keeper);
        process
    }

    pub fn kill(&self) {
        self.life.is_dead.set(true);
        self.links.iter().for_each(|link| link.is_wanted.set(false));
    }

    pub fn set_servers(&self, list: &[usize]) {
        let list = listed(list);
        self.tell_rules(|rules| rules.configure(list.list.clone(), None));
        self.list.replace(list);
    }

    /// A link of this process has come back.
    pub fn reconnect(&self, server: usize) {
        if self.links[server].is_wanted.get() {
            self.view.borrow().set_polled_at(None);
            self.tell_rules(Rules::handle_connection);
        }
    }

    /// Whether `connect` would have returned.
    pub fn is_connected(&self) -> bool {
        let is_waiting = |rules: &RefCell<Rules>| {
            matches!(
                rules.borrow().progress(),
                Progress::Starting | Progress::Blocked
            )
        };
        !self.rules.as_ref().is_some_and(is_waiting)
    }

    pub fn has_own_list_in_force(&self) -> bool {
        let ids = |servers: &[memshard_ring::Server]| {
            BTreeSet::from_iter(servers.iter().map(|it| it.id().to_owned()))
        };
        self.rules.is_none()
            || ids(self.view().placement.servers()) == ids(self.list.borrow().placement.servers())
    }

    /// The number of the layout in force.
    pub fn layout(&self) -> u64 {
        self.view().number()
    }

    fn tell_rules(&self, tell: impl FnOnce(&mut Rules)) {
        self.rules
            .iter()
            .map(RefCell::borrow_mut)
            .zip([tell])
            .for_each(|(mut rules, tell)| tell(&mut rules));
        self.world.clock.wake(self.keeper.get(), self.now());
    }

    /// What the keeper's task does.
    async fn keep(self: Rc<Self>) {
        let (clock, mut edition, mut alarm) = (&self.world.clock, None, self.now());
        let Some(rules) = &self.rules else { return };
        loop {
            {
                let (rules, now) = (&mut *rules.borrow_mut(), self.now());
                for (server, answer) in self.answers.take() {
                    rules.handle_answer(now, &server, answer);
                }
                loop {
                    if edition.replace(rules.edition()) != Some(rules.edition()) {
                        self.publish(rules);
                    }
                    rules
                        .advance(now, &*self)
                        .into_iter()
                        .for_each(|request| self.exchange(request));
                    if edition == Some(rules.edition()) {
                        break;
                    }
                }
                self.view.borrow().set_polled_at(rules.confirmed_at());
                self.watchers
                    .take()
                    .into_iter()
                    .for_each(|task| clock.wake(task, now));
                let wake = rules.next_wake(now);
                assert!(wake > now, "the keeper would spin");
                if alarm <= now || wake < alarm {
                    alarm = wake;
                    clock.wake(clock.running(), alarm);
                }
            }
            clock.park().await;
        }
    }

    fn publish(&self, rules: &Rules) {
        let view = Arc::new(view_of(rules, &self.list.borrow(), &self.world));
        let mut earlier = self.earlier_views.borrow_mut();
        earlier.retain(|view| view.strong_count() > 0);
        earlier.push(Arc::downgrade(&self.view.replace(view)));
        self.links.iter().for_each(|link| link.is_wanted.set(false));
        rules
            .known()
            .for_each(|id| self.links[index_of(id)].is_wanted.set(true));
    }

    fn exchange(self: &Rc<Self>, request: Request) {
        let (id, server, process) = (
            request.server.clone(),
            index_of(&request.server),
            self.clone(),
        );
        let ask = move |world: &World| {
            if let (Some(token), Some(roster)) = (request.write, &request.roster) {
                world.roster_writes.update(|count| count + 1);
                let store = Command::Store {
                    mode: token.map_or(Mode::Add, Mode::Cas),
                    raw: Raw::from(roster.text.clone()),
                    exptime: 0,
                };
                world.run(server, &roster_key(), &store);
            }
            world.roster_reads.update(|count| count + 1);
            let (content, token) = match (
                world.run(server, &roster_key(), &Command::GetItem),
                request.roster,
            ) {
                (Reply::Found(found), Some(ours)) if found.raw.bytes == ours.text => {
                    (Content::Same(ours), Some(found.token))
                }
                (Reply::Found(found), _) => (Content::Text(found.raw.bytes), Some(found.token)),
                _ => (Content::Nothing, None),
            };
            let usage = request.asks_usage.then(|| Usage {
                connections: world.connections(server),
                items: world.caches[server].borrow().len() as u64,
            });
            Answer::Read {
                content,
                token,
                usage,
            }
        };
        self.world.send(&self.links, server, ask, move |answer| {
            process
                .answers
                .borrow_mut()
                .push((id, answer.unwrap_or(Answer::Failed)));
            process
                .world
                .clock
                .wake(process.keeper.get(), process.now());
        });
    }

    /// One command, as a verb would send it.
    pub async fn run(&self, key: &Key, command: Command) -> Outcome {
        let deadline = Deadline {
            started: self.now(),
            at: self.now() + self.timeout(),
        };
        let outcome = match &self.rules {
            Some(_) if command.is_read() => Call::new(self, key).read(command).await,
            Some(_) => Call::new(self, key).write(command).await,
            None => {
                let placement = self.list.borrow().placement.clone();
                let owner = placement.servers()[placement.owner(key.bytes()).unwrap()].id();
                self.call(&index_of(&owner.into()), key, command, deadline)
                    .await
            }
        };
        self.give_leases_back();
        outcome
    }

    pub fn give_leases_back(&self) {
        for (server, key, token) in std::mem::take(&mut *self.leases_to_give_back.lock()) {
            let delete =
                move |world: &World| drop(world.run(server, &key, &Command::DeleteIf(token)));
            self.world.send(&self.links, server, delete, drop);
        }
    }
}

fn view_of(rules: &Rules, own: &Listed, world: &World) -> View<usize> {
    let unpolled = Roster::new(own.list.clone());
    let roster = rules.roster().unwrap_or(&unpolled);
    let layouts = roster
        .next()
        .into_iter()
        .chain([&roster.history])
        .flat_map(|it| &it.layouts);
    let lists: HashMap<u64, _> = layouts
        .map(|it| &it.list)
        .chain([&own.list])
        .map(|it| (it.digest, it))
        .collect();
    View::new(&Basis {
        roster,
        own: &own.placement,
        own_list: rules.own_list(),
        is_held_up: rules.is_held_up(),
        placement: &|digest| Some(placement(lists[&digest])),
        server: &|id| rules.knows(id).then(|| index_of(id)),
        can_use: &|id| rules.can_use(id),
        cutoffs: None,
        epoch: world.clock.start,
    })
}

impl Surroundings for Process {
    fn is_down(&self, server: &Id) -> bool {
        !self.world.is_up(&self.links, index_of(server))
    }

    fn is_quiet(&self) -> bool {
        self.earlier_views
            .borrow()
            .iter()
            .all(|view| view.strong_count() == 0)
    }
}

impl Environment for Process {
    type Server = usize;

    fn now(&self) -> Instant {
        self.world.clock.now()
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn view(&self) -> Arc<View<usize>> {
        self.view.borrow().clone()
    }

    async fn watch<T>(
        &self,
        poll_from: Option<Instant>,
        limit: Instant,
        check: impl Fn(&Arc<View<usize>>) -> Option<T>,
    ) -> Option<T> {
        let clock = &self.world.clock;
        poll_from.inspect(|moment| self.tell_rules(|rules| rules.handle_demand(*moment)));
        clock.wake(clock.running(), limit);
        loop {
            let answer = check(&self.view());
            if answer.is_some() || self.now() >= limit {
                return answer;
            }
            self.watchers.borrow_mut().push(clock.running());
            clock.park().await;
        }
    }

    async fn call(&self, &server: &usize, key: &Key, command: Command, _: Deadline) -> Outcome {
        self.give_leases_back();
        let (supersedes, mut error) = (command.supersedes(), self.refusal(&server));
        if error.is_none() {
            let is_dirty = self
                .pending_deletes
                .borrow_mut()
                .remove(&(server, key.bytes().to_vec()));
            let (slot, world, task) = (
                Rc::new(Cell::new(None)),
                self.world.clone(),
                self.world.clock.running(),
            );
            let (sent_key, filled) = (key.clone(), slot.clone());
            let request = move |world: &World| {
                if is_dirty {
                    world.run(server, &sent_key, &Command::Delete);
                }
                world.run(server, &sent_key, &command)
            };
            self.world.send(&self.links, server, request, move |reply| {
                filled.set(Some(reply));
                world.clock.wake(task, world.clock.now());
            });
            let reply = loop {
                match slot.take() {
                    Some(reply) => break reply,
                    None => self.world.clock.park().await,
                }
            };
            if let Some(reply) = reply {
                let token = if let Reply::Found(found) = &reply {
                    Some(found.token)
                } else {
                    None
                };
                let (queue, key) = (self.leases_to_give_back.clone(), key.clone());
                return Ok(reply.with_lease(|| {
                    Lease::new(move || queue.lock().extend(token.map(|it| (server, key, it))))
                }));
            }
            error = Some(down().with_effect(Effect::Unknown));
        }
        if supersedes {
            self.delete_later(&server, key);
        }
        Err(error.unwrap_or_else(down))
    }

    async fn read_counter(&self, _: &usize, _: Deadline) -> Result<Option<Token>> {
        unreachable!("the simulated fleet is owned")
    }

    fn refusal(&self, &server: &usize) -> Option<Error> {
        (!self.world.is_up(&self.links, server)).then(down)
    }

    fn delete_later(&self, &server: &usize, key: &Key) {
        self.pending_deletes
            .borrow_mut()
            .insert((server, key.bytes().to_vec()));
    }
}

fn down() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is down")
}
