//! The calls on versioned values, which the [oracle](crate::oracle) checks.

use std::convert::Infallible;
use std::time::Duration;

use fastrand::Rng;
use memshard_tests::HOUR;
use parking_lot::Mutex;
use tokio::task::yield_now;
use tokio::time::Instant;

use crate::caller::{Caller, freshness};
use crate::oracle::{KEYS, Kind, Load, Read, Sight, Write};
use crate::seen::Event;

const HOT_KEYS: usize = 16;
const GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Get,
    GetItem,
    GetMany,
    GetAndTouch,
    Touch,
    Fetch,
    FetchMany,
    Set,
    SetMany,
    Delete,
    DeleteMany,
    Invalidate,
    Add,
    Replace,
    Cas,
    Update,
}

impl Verb {
    pub fn choose(rng: &mut Rng) -> Verb {
        match rng.u8(..100) {
            0..30 => Verb::Get,
            30..39 => Verb::GetItem,
            39..46 => Verb::GetMany,
            46..48 => Verb::GetAndTouch,
            48..50 => Verb::Touch,
            50..56 => Verb::Fetch,
            56..58 => Verb::FetchMany,
            58..76 => Verb::Set,
            76..80 => Verb::SetMany,
            80..86 => Verb::Delete,
            86..87 => Verb::DeleteMany,
            87..90 => Verb::Invalidate,
            90..92 => Verb::Add,
            92..94 => Verb::Replace,
            94..98 => Verb::Cas,
            _ => Verb::Update,
        }
    }

    pub fn choose_keys(self, rng: &mut Rng) -> Vec<usize> {
        let most = match self {
            Verb::GetMany => 12,
            Verb::FetchMany | Verb::SetMany | Verb::DeleteMany => 8,
            _ => 1,
        };
        // Hot keys find races. Cold ones keep a stale value long enough for it to be read.
        let among = if rng.u8(..4) == 0 { HOT_KEYS } else { KEYS };
        (0..rng.usize(1..=most))
            .map(|_| rng.usize(..among))
            .collect()
    }
}

pub async fn call(caller: &Caller, verb: Verb, keys: &[usize]) {
    match verb {
        Verb::Get | Verb::GetItem | Verb::GetAndTouch | Verb::Touch => {
            read(caller, verb, keys[0]).await;
        }
        Verb::GetMany => drop(get_many(caller, keys).await),
        Verb::Fetch => fetch(caller, keys[0]).await,
        Verb::FetchMany => fetch_many(caller, keys).await,
        Verb::SetMany | Verb::DeleteMany => write_many(caller, verb, keys).await,
        Verb::Cas => cas(caller, keys[0]).await,
        Verb::Set => write(caller, verb, Kind::Set, keys[0]).await,
        Verb::Delete => write(caller, verb, Kind::Delete, keys[0]).await,
        Verb::Invalidate => write(caller, verb, Kind::Invalidate, keys[0]).await,
        Verb::Replace => write(caller, verb, Kind::Replace, keys[0]).await,
        Verb::Add | Verb::Update => write(caller, verb, Kind::Add, keys[0]).await,
    }
}

fn begin_reads<'a>(caller: &'a Caller, keys: &[usize]) -> Vec<Read<'a>> {
    let begin = |&key| Read::begin(&caller.world, caller.id, key);
    keys.iter().map(begin).collect()
}

fn check(caller: &Caller, read: &Read, found: Option<&str>, sight: Sight) {
    match found {
        Some(found) => {
            read.check(found, sight);
            caller.world.seen.note(Event::Hit);
        }
        None => read.check_absent(),
    }
}

async fn read(caller: &Caller, verb: Verb, key: usize) {
    let Caller { client, id, world } = caller;
    let (read, began) = (Read::begin(world, *id, key), Instant::now());
    let (result, sight) = match verb {
        Verb::Get => (client.get::<String>(&read).await, Sight::Served),
        Verb::GetAndTouch => (client.get_and_touch(&read, HOUR).await, Sight::Current),
        Verb::GetItem => {
            let item = client.get_item(&read).await;
            (item.map(|item| Some(item?.value)), Sight::Current)
        }
        _ => match client.touch(&read, HOUR).await {
            Ok(true) => return,
            result => (result.map(|_| None), Sight::Current),
        },
    };
    if let Some(found) = world.answer(read.name(), began, result) {
        check(caller, &read, found.as_deref(), sight);
    }
}

/// The number of hits, or `None` if a key failed.
pub async fn get_many(caller: &Caller, keys: &[usize]) -> Option<usize> {
    let (reads, began) = (begin_reads(caller, keys), Instant::now());
    let results = caller.client.get_many::<String>(&reads).await;
    assert_eq!(results.len(), reads.len());
    let mut hits = Some(0);
    for (read, result) in reads.iter().zip(results) {
        let answer = caller.world.answer(read.name(), began, result);
        if let Some(found) = &answer {
            check(caller, read, found.as_deref(), Sight::Served);
        }
        hits = hits
            .zip(answer)
            .map(|(hits, found)| hits + usize::from(found.is_some()));
    }
    hits
}

async fn fetch(caller: &Caller, key: usize) {
    let read = Read::begin(&caller.world, caller.id, key);
    let loads = Mutex::default();
    let load = async || Ok::<_, Infallible>(load(caller, &read, &loads).await);
    let fetched = caller.client.fetch(&read, freshness(), load).await;
    read.check(
        &fetched.expect("a fetch outlives any fault"),
        Sight::Fetched,
    );
}

async fn fetch_many<'a>(caller: &'a Caller, keys: &[usize]) {
    let reads = begin_reads(caller, keys);
    let loads = &Mutex::default();
    let load = |missing: Vec<Read<'a>>| async move {
        let mut rows = Vec::new();
        for read in missing {
            let value = load(caller, &read, loads).await;
            rows.push((read, value));
        }
        Ok::<_, Infallible>(rows)
    };
    let Ok(fetched) = (caller.client)
        .fetch_many(reads.clone(), freshness(), load)
        .await;
    assert_eq!(fetched.len(), reads.len());
    for (read, value) in reads.iter().zip(fetched) {
        let value = value.expect("a fetch outlives any fault");
        read.check(&value.expect("the loader has every key"), Sight::Fetched);
    }
}

/// Pauses after reading the database, so that writes can overtake the load.
async fn load<'a>(caller: &Caller, read: &Read<'a>, loads: &Mutex<Vec<Load<'a>>>) -> String {
    caller.world.seen.note(Event::Load);
    let (value, load) = read.load();
    loads.lock().push(load);
    yield_now().await;
    value
}

async fn write(caller: &Caller, verb: Verb, kind: Kind, key: usize) {
    let Caller { client, id, world } = caller;
    let Some(write) = Write::begin(world, *id, key, kind) else {
        return;
    };
    let (name, value, before) = (write.name(), write.value(), &write.before);
    let result = match verb {
        Verb::Set => client.set(name, value, HOUR).await.map(|()| true),
        Verb::Delete => client.delete(name).await.map(|_| true),
        Verb::Invalidate => {
            let result = client.invalidate(name, GRACE).await;
            result
                .map(|()| world.seen.note(Event::Invalidation))
                .map(|()| true)
        }
        Verb::Add => client.add(name, value, HOUR).await,
        Verb::Replace => client.replace(name, value, HOUR).await,
        _ => {
            let change = |found: Option<String>| {
                check(caller, before, found.as_deref(), Sight::Current);
                value.clone()
            };
            client.update(name, HOUR, change).await.map(|_| true)
        }
    };
    if let (Verb::Add, Ok(true)) | (Verb::Replace, Ok(false)) = (verb, &result) {
        before.check_absent();
    }
    write.end(result);
}

async fn cas(caller: &Caller, key: usize) {
    let Caller { client, id, world } = caller;
    let (read, began) = (Read::begin(world, *id, key), Instant::now());
    let item = client.get_item::<String>(&read).await;
    let Some(Some(item)) = world.answer(read.name(), began, item) else {
        return;
    };
    read.check(&item.value, Sight::Current);
    // Long enough for another write to a hot key.
    tokio::time::sleep(Duration::from_millis(item.cas.number() % 4 * 5)).await;
    let Some(write) = Write::begin(world, *id, key, Kind::Add) else {
        return;
    };
    let result = client
        .cas(write.name(), write.value(), HOUR, item.cas)
        .await;
    if let Ok(true) = result {
        // It claims that the value was still there, as a read at that moment would.
        write.before.check(&item.value, Sight::Current);
        world.seen.note(Event::Cas);
    }
    write.end(result);
}

async fn write_many(caller: &Caller, verb: Verb, keys: &[usize]) {
    let Caller { client, id, world } = caller;
    let kind = match verb {
        Verb::SetMany => Kind::Set,
        _ => Kind::Delete,
    };
    let begin = |&key: &usize| Write::begin(world, *id, key, kind);
    let writes: Vec<_> = keys.iter().filter_map(begin).collect();
    let results = if kind == Kind::Set {
        let entries: Vec<_> = writes.iter().map(|it| (it.name(), it.value())).collect();
        client.set_many(entries, HOUR).await
    } else {
        let names: Vec<_> = writes.iter().map(Write::name).collect();
        let deleted = client.delete_many(names).await;
        deleted.into_iter().map(|result| result.map(drop)).collect()
    };
    assert_eq!(results.len(), writes.len());
    for (write, result) in writes.into_iter().zip(results) {
        write.end(result.map(|()| true));
    }
}
