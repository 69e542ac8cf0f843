//! Lists, clients and checks that the tests share.

use std::convert::Infallible;
use std::time::Duration;

use memshard::{Builder, Client, Layout};
use memshard_stub::{Stub, Trigger};
use memshard_tests::{Fleet, HOUR, eventually, patient};

use crate::common::*;

/// A window that outlasts any test.
pub const WINDOW: Duration = Duration::from_secs(600);

/// The two ways to change servers without copying.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Stamps tell the leftovers.
    Owned,
    /// The CAS cut-off does.
    Shared,
}

impl Mode {
    pub fn builder(self) -> Builder {
        match self {
            Mode::Owned => patient().handover(Duration::ZERO),
            Mode::Shared => patient().shared(true),
        }
    }

    pub async fn connect(self, servers: impl Into<Layout>) -> Client {
        self.builder().connect(servers).await.unwrap()
    }
}

/// Options for each way to change servers.
pub fn every_mode() -> [Builder; 3] {
    [patient(), Mode::Owned.builder(), Mode::Shared.builder()]
}

/// Owned on any scheme and any server.
pub fn with_handover() -> Builder {
    patient().handover(WINDOW)
}

/// A process that lists `old`, and will not object to `new`.
pub async fn prepared(old: impl Into<Layout>, new: impl Into<Layout>) -> Client {
    patient().next(new).connect(old).await.unwrap()
}

/// Each server as a list of its own, so that a change between two moves every key.
pub fn alone<const N: usize>(fleet: &Fleet) -> [Vec<String>; N] {
    std::array::from_fn(|index| named(fleet, [index]))
}

/// Another spelling of `address`, for clients that are [`resolving`].
pub fn respelt(address: &str) -> String {
    address.replace("127.0.0.1", "twin.test")
}

pub fn resolving() -> Builder {
    patient().resolver(|_| async { Ok(vec![[127, 0, 0, 1].into()]) })
}

/// Changes the servers, and splits `keys` into those that moved and those that stayed.
pub async fn change(client: &Client, to: &[String], keys: &[String]) -> (Vec<String>, Vec<String>) {
    let before: Vec<_> = keys.iter().map(|key| owner_name(client, key)).collect();
    client.set_servers(to).await.unwrap();
    let mut before = before.into_iter();
    let has_moved = |key: &String| before.next() != Some(owner_name(client, key));
    keys.iter().cloned().partition(has_moved)
}

/// Makes a change with a brief window, and waits until the client has let go of `old`.
pub async fn finish_handover(old: &Stub, new: &Stub) -> Client {
    let brief = patient().handover(Duration::from_millis(100));
    let client = brief.connect([old.address()]).await.unwrap();
    put(&client, KEY, 1).await;
    client.set_servers([new.address()]).await.unwrap();
    eventually("the window's end", async || old.open_connections() == 0).await;
    client
}

pub async fn stubs<const N: usize>() -> [Stub; N] {
    let starting = (0..N).map(|_| async { Stub::start().await.unwrap() });
    let started = futures_util::future::join_all(starting).await;
    started.try_into().unwrap()
}

/// Runs `call` as far as `hold`, then all of `meanwhile`, then the rest of `call`.
pub async fn interleave<T>(
    call: impl Future<Output = T>,
    hold: Trigger,
    meanwhile: impl Future,
) -> T {
    let other = async {
        memshard_tests::in_time("the held command", hold.fired()).await;
        meanwhile.await;
        hold.release();
    };
    tokio::join!(call, other).0
}

/// Runs `call` until `hold` meets it, and lets the server go on. The call stays unpolled, as in a
/// paused process, until it is awaited again.
pub async fn pause_at(call: std::pin::Pin<&mut impl Future>, hold: Trigger) {
    tokio::select! {
        _ = call => panic!("the call was not held"),
        () = hold.fired() => hold.release(),
    }
}

/// One call of each kind, on values that are numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    GetMany,
    GetItem,
    GetAndTouch,
    Touch,
    Set,
    SetMany,
    Delete,
    DeleteMany,
    Add,
    Replace,
    Append,
    Prepend,
    Incr,
    Decr,
    IncrOrCreate,
    Update,
    Fetch,
    FetchMany,
}

impl Verb {
    pub const ALL: [Verb; 19] = {
        use Verb::*;
        [
            Get,
            GetMany,
            GetItem,
            GetAndTouch,
            Touch,
            Set,
            SetMany,
            Delete,
            DeleteMany,
            Add,
            Replace,
            Append,
            Prepend,
            Incr,
            Decr,
            IncrOrCreate,
            Update,
            Fetch,
            FetchMany,
        ]
    };

    /// Makes the call. A yes is `Some(1)` and a no is `None`.
    pub async fn run(self, client: &Client, key: &str) -> Option<u64> {
        let flag = |yes: memshard::Result<bool>| yes.unwrap().then_some(1);
        match self {
            Verb::Get => read(client, key).await,
            Verb::GetMany => client.get_many([key]).await.remove(0).unwrap(),
            Verb::GetItem => client.get_item(key).await.unwrap().map(|item| item.value),
            Verb::GetAndTouch => client.get_and_touch(key, HOUR).await.unwrap(),
            Verb::Touch => flag(client.touch(key, HOUR).await),
            Verb::Set => flag(client.set(key, 70, HOUR).await.map(|()| true)),
            Verb::SetMany => {
                let stored = client.set_many([(key, 71)], HOUR).await.remove(0);
                flag(stored.map(|()| true))
            }
            Verb::Delete => flag(client.delete(key).await),
            Verb::DeleteMany => flag(client.delete_many([key]).await.remove(0)),
            Verb::Add => flag(client.add(key, 72, HOUR).await),
            Verb::Replace => flag(client.replace(key, 73, HOUR).await),
            // Empty, so that the number neither outgrows 64 bits nor meets a counter's padding.
            Verb::Append => flag(client.append(key, "").await),
            Verb::Prepend => flag(client.prepend(key, "").await),
            Verb::Incr => client.incr(key, 3).await.unwrap(),
            Verb::Decr => client.decr(key, 1).await.unwrap(),
            Verb::IncrOrCreate => Some(client.incr_or_create(key, 5, HOUR).await.unwrap()),
            Verb::Update => {
                let grow = |value: Option<u64>| value.unwrap_or(0) + 7;
                Some(client.update(key, HOUR, grow).await.unwrap())
            }
            Verb::Fetch => {
                let load = || async { Ok::<_, Infallible>(74) };
                Some(client.fetch(key, HOUR, load).await.unwrap())
            }
            Verb::FetchMany => {
                let load = |_| async { Ok::<_, Infallible>([(key.to_owned(), 75)]) };
                let fetched = client.fetch_many([key.to_owned()], HOUR, load).await;
                fetched.unwrap().remove(0).unwrap()
            }
        }
    }

    /// What [`run`](Self::run) answers when the key holds `value`, and what it holds afterwards.
    pub fn expect(self, value: Option<u64>) -> (Option<u64>, Option<u64>) {
        let exists = value.map(|_| 1);
        let both = |value| (value, value);
        match self {
            Verb::Get | Verb::GetMany | Verb::GetItem | Verb::GetAndTouch => both(value),
            Verb::Touch | Verb::Append | Verb::Prepend => (exists, value),
            Verb::Set => (Some(1), Some(70)),
            Verb::SetMany => (Some(1), Some(71)),
            Verb::Delete | Verb::DeleteMany => (exists, None),
            Verb::Add => (value.is_none().then_some(1), value.or(Some(72))),
            Verb::Replace => (exists, value.map(|_| 73)),
            Verb::Incr => both(value.map(|value| value + 3)),
            Verb::Decr => both(value.map(|value| value.saturating_sub(1))),
            Verb::IncrOrCreate => both(Some(value.unwrap_or(0) + 5)),
            Verb::Update => both(Some(value.unwrap_or(0) + 7)),
            Verb::Fetch => both(value.or(Some(74))),
            Verb::FetchMany => both(value.or(Some(75))),
        }
    }

    /// The verbs that leave a key that held 50 with something else.
    pub fn writes() -> impl Iterator<Item = Verb> {
        let changes = |verb: &Verb| verb.expect(Some(50)).1 != Some(50);
        Verb::ALL.into_iter().filter(changes)
    }

    pub fn key(self) -> String {
        format!("{self:?}")
    }

    /// A key for each verb.
    pub fn keys() -> Vec<String> {
        Verb::ALL.map(Verb::key).into()
    }
}

/// Checks that each verb is the first to use its own key, and behaves as if that held `value`.
pub async fn check_every_verb(client: &Client, value: Option<u64>) {
    for verb in Verb::ALL {
        let key = verb.key();
        let seen = (verb.run(client, &key).await, read(client, &key).await);
        assert_eq!(seen, verb.expect(value), "{verb:?}");
    }
}

/// The same for no value, on a server without meta commands or CAS. A delete cannot read a stamp
/// there, so it may say that it removed an item that did not count.
pub async fn check_every_verb_misses(client: &Client) {
    for verb in Verb::ALL {
        let key = verb.key();
        let (answer, (expected, value)) = (verb.run(client, &key).await, verb.expect(None));
        if !matches!(verb, Verb::Delete | Verb::DeleteMany) {
            assert_eq!(answer, expected, "{verb:?}");
        }
        assert_eq!(read(client, &key).await, value, "{verb:?}");
    }
}
