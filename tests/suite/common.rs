//! What several topics need.

use std::fmt::Debug;
use std::time::Duration;

use futures_util::future::join_all;
use memshard::{Client, ErrorKind, FetchError, Freshness, Result};
use memshard_tests::{Backend, HOUR, TestServer, connect, eventually, in_time};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub type Fetched = Result<String, FetchError<Outage>>;

/// A loader's own error.
#[derive(Debug, PartialEq, Eq)]
pub struct Outage;

pub async fn one_server(backend: Backend) -> (TestServer, Client) {
    let server = backend.server().await;
    let cache = connect([server.address()]).await;
    (server, cache)
}

/// Clients that share nothing but the servers, as processes do.
pub async fn clients(servers: &[String], count: usize) -> Vec<Client> {
    join_all((0..count).map(|_| connect(servers))).await
}

/// `name=address` for each name.
pub fn named(names: &[impl AsRef<str>], addresses: &[String]) -> Vec<String> {
    let entry = |(name, address): (&_, _)| format!("{}={address}", AsRef::<str>::as_ref(name));
    names.iter().zip(addresses).map(entry).collect()
}

pub async fn text(cache: &Client, key: &str) -> Option<String> {
    cache.get(key).await.unwrap()
}

#[track_caller]
pub fn kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[track_caller]
pub fn all_ok<T>(results: impl IntoIterator<Item = Result<T>>) -> Vec<T> {
    results.into_iter().collect::<Result<_>>().unwrap()
}

/// The lifetime that `key` has left; `None` if it is permanent.
pub async fn seconds_left(cache: &Client, key: &str) -> Option<u64> {
    let item = cache.get_item::<Vec<u8>>(key).await.unwrap();
    item.expect("a hit").ttl.unwrap().remaining_secs()
}

/// Allows for a slow test, and for a server clock that trails by a few seconds.
pub async fn assert_lives(cache: &Client, key: &str, seconds: u64) {
    let left = seconds_left(cache, key).await.expect("an expiry");
    let expected = seconds.saturating_sub(40)..=seconds + 5;
    assert!(expected.contains(&left), "{key}: {left} s, not {seconds}");
}

pub async fn until_misses(cache: &Client, count: u64) {
    let misses = || cache.snapshot().iter().map(|s| s.misses).sum::<u64>();
    eventually("callers to miss", async || misses() >= count).await;
}

/// With this lease, a caller that waits for one to run out fails its test.
pub fn long_lease() -> Freshness {
    Freshness::from(HOUR).lease(Duration::from_secs(3600))
}

/// Fetches with a loader that returns `value` at once.
pub async fn fetch_or(cache: &Client, key: &str, freshness: Freshness, value: &str) -> String {
    let fetch = cache.fetch(key, freshness, || async {
        Ok::<_, Outage>(value.to_owned())
    });
    in_time("a fetch", fetch).await.unwrap()
}

/// A fetch whose loader is running, and ends as the test says.
pub struct Load {
    outcome: oneshot::Sender<Result<String, Outage>>,
    task: JoinHandle<Fetched>,
}

impl Load {
    pub async fn begin(cache: &Client, key: &str, freshness: Freshness) -> Load {
        let (started, has_started) = oneshot::channel();
        let (outcome, decided) = oneshot::channel();
        let (cache, key) = (cache.clone(), key.to_owned());
        let loader = || async {
            started.send(()).unwrap();
            decided.await.expect("the loader panics on purpose")
        };
        let task = tokio::spawn(async move { cache.fetch(key, freshness, loader).await });
        let began = in_time("the loader to start", has_started).await;
        began.expect("the fetch did not call its loader");
        Load { outcome, task }
    }

    pub async fn finish(self, value: &str) {
        assert_eq!(self.end(Ok(value.to_owned())).await.unwrap(), value);
    }

    pub async fn end(self, outcome: Result<String, Outage>) -> Fetched {
        self.outcome.send(outcome).unwrap();
        in_time("the fetch to end", self.task).await.unwrap()
    }

    pub async fn panic(self) {
        drop(self.outcome);
        assert!(self.task.await.unwrap_err().is_panic());
    }

    pub async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}

/// Drops `future` at its `step`th chance: each await point counts once on arrival and once on
/// waking. False if it finished first.
pub async fn cancel_at(step: usize, future: impl Future) -> bool {
    use std::task::Poll;

    let mut future = std::pin::pin!(future);
    let mut chances = 0..step;
    std::future::poll_fn(|cx| {
        if chances.next().is_none() {
            return Poll::Ready(true);
        }
        match future.as_mut().poll(cx) {
            Poll::Ready(_) => Poll::Ready(false),
            Poll::Pending if chances.next().is_none() => Poll::Ready(true),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}
