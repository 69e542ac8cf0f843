//! The counters, locks or logs in use. One that may have been lost proves little from then on, so
//! each soon gives way to another under a new name.

use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::seen::Event;
use crate::world::World;

const SLOTS: usize = 24;
/// On average. Their lives differ, so that some end soon and some see many changes.
const USES: usize = 60;

pub struct Pool<T> {
    kind: &'static str,
    state: Mutex<State<T>>,
}

struct State<T> {
    slots: [Option<Arc<Item<T>>>; SLOTS],
    made: u64,
}

pub struct Item<T> {
    pub name: String,
    pub serial: u64,
    pub state: Mutex<T>,
    born: Instant,
}

impl<T: Default> Pool<T> {
    pub fn new(kind: &'static str) -> Pool<T> {
        let state = State {
            slots: [const { None }; SLOTS],
            made: 0,
        };
        Pool {
            kind,
            state: Mutex::new(state),
        }
    }

    pub fn pick(&self, world: &World, rng: &mut Rng) -> Arc<Item<T>> {
        let State { slots, made } = &mut *self.state.lock();
        // The first slots are busy, and the last are left alone through whole changes.
        let among = rng.usize(1..=SLOTS);
        let slot = &mut slots[rng.usize(..among)];
        if let Some(old) = slot.take_if(|_| rng.usize(..USES) == 0)
            && !world.risks.may_be_lost(&old.name, old.born)
        {
            world.seen.note(Event::SafeItem);
        }
        let item = slot.get_or_insert_with(|| {
            *made += 1;
            Arc::new(Item {
                name: format!("{}:{made}", self.kind),
                serial: *made,
                state: Mutex::default(),
                born: Instant::now(),
            })
        });
        item.clone()
    }
}

impl<T> Item<T> {
    /// For something that only the loss of the item explains.
    pub fn assert_may_be_lost(&self, world: &World, what: &str) {
        let (name, age) = (&self.name, self.born.elapsed());
        let may_be_lost = world.risks.may_be_lost(name, self.born);
        let owner = world.risks.owner(name);
        assert!(
            may_be_lost,
            "{name} on {owner} {what}, {age:.1?} after its first use"
        );
        world.seen.note(Event::ExcusedLoss);
    }
}
