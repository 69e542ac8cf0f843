//! A counter never exceeds the increments attempted, and goes back only if it can have been lost.

use std::collections::BTreeSet;

use fastrand::Rng;
use memshard_tests::HOUR;
use tokio::time::Instant;

use crate::caller::Caller;
use crate::seen::Event;

#[derive(Default)]
pub struct Counter {
    attempts: u64,
    sums: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    IncrOrCreate,
    Incr,
    /// By zero, so that sums stay unique.
    Decr,
    Get,
}

impl Verb {
    pub fn choose(rng: &mut Rng) -> Verb {
        match rng.u8(..8) {
            0..4 => Verb::IncrOrCreate,
            4..6 => Verb::Incr,
            6 => Verb::Decr,
            _ => Verb::Get,
        }
    }
}

pub async fn call(caller: &Caller, verb: Verb, rng: &mut Rng) {
    let Caller { client, world, .. } = caller;
    let counter = world.counters.pick(world, rng);
    let (name, began) = (&counter.name, Instant::now());
    let adds = matches!(verb, Verb::IncrOrCreate | Verb::Incr);
    let highest = {
        let mut state = counter.state.lock();
        state.attempts += u64::from(adds);
        state.sums.last().copied()
    };
    let result = match verb {
        Verb::IncrOrCreate => client.incr_or_create(name, 1, HOUR).await.map(Some),
        Verb::Incr => client.incr(name, 1).await,
        Verb::Decr => client.decr(name, 0).await,
        Verb::Get => client.get(name).await,
    };
    let Some(sum) = world.answer(name, began, result) else {
        return;
    };
    // In a storm a read may miss because a server is down.
    if matches!((verb, sum), (Verb::Get, None)) && !world.is_calm() {
        return;
    }
    if sum < highest {
        counter.assert_may_be_lost(
            world,
            &format!("fell from {highest:?} to {sum:?} in {verb:?}"),
        );
    }
    let (Some(sum), mut state) = (sum, counter.state.lock()) else {
        return;
    };
    let attempts = state.attempts;
    assert!(
        sum <= attempts,
        "{name} is {sum} after {attempts} increments"
    );
    if adds {
        world.seen.note(Event::Increment);
        if !state.sums.insert(sum) {
            counter.assert_may_be_lost(world, &format!("reached {sum} twice"));
        }
    }
}
