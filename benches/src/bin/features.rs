//! Times each feature at a usual size and at ten times it, and prints a Markdown table.

use std::time::{Duration, Instant};

use memshard::{Builder, Bytes, Client, Drain, Json, Loaded, Tls, Ttl};
use memshard_benches::{
    Caller, Cores, Figures, Servers, cpu_time, current_thread, median_by, run_callers,
};
use memshard_tests::{HOUR, count_hits, keys, keys_on, store_all};

const CALLERS: usize = 64;
const KEYS: usize = 1024;
const TIME: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_secs(600);

/// The arguments choose parts by name; without any, all of them run.
fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let runs = |part: &str| wanted.is_empty() || wanted.iter().any(|name| name == part);
    println!("| Work | Thousand keys/s | CPU ns/key |\n|---|---|---|");
    current_thread().block_on(async {
        let servers = Servers::start(4, Cores::Servers, &[]).await;
        if runs("values") {
            values(&servers, 1).await;
            values(&servers, 10).await;
        }
        if runs("patterns") {
            patterns(&servers).await;
            loaders(&servers).await;
        }
        if runs("verbs") {
            verbs(&servers).await;
        }
        if runs("tls") {
            tls().await;
        }
        if runs("failover") {
            failover().await;
        }
        if runs("handover") {
            handover(100_000).await;
            handover(1_000_000).await;
        }
        println!();
        if runs("fetch") {
            fetch_against_get(&servers).await;
        }
        if runs("frozen") {
            one_server_frozen(&servers).await;
        }
        if runs("large") {
            large_fleet(100).await;
            large_fleet(1000).await;
        }
    });
}

/// Calls `work` with one key after another.
struct Each<F> {
    cache: Client,
    keys: std::iter::Cycle<std::vec::IntoIter<String>>,
    work: F,
}

impl<F, R> Caller for Each<F>
where
    F: Fn(Client, String) -> R + Send + 'static,
    R: Future<Output = usize> + Send,
{
    fn call(&mut self) -> impl Future<Output = usize> + Send {
        (self.work)(self.cache.clone(), self.keys.next().expect("some keys"))
    }
}

/// The median of three runs, with a caller for each list of keys.
async fn measure<R>(
    cache: &Client,
    keys: &[Vec<String>],
    work: impl Fn(Client, String) -> R + Clone + Send + 'static,
) -> Figures
where
    R: Future<Output = usize> + Send,
{
    let mut runs = Vec::new();
    for _ in 0..3 {
        let caller = |keys: &Vec<String>| Each {
            cache: cache.clone(),
            keys: keys.clone().into_iter().cycle(),
            work: work.clone(),
        };
        runs.push(run_callers(keys.iter().map(caller).collect(), TIME).await);
    }
    median_by(&runs, |run| run.keys_per_second)
}

async fn row<R>(
    name: String,
    cache: &Client,
    work: impl Fn(Client, String) -> R + Clone + Send + 'static,
) where
    R: Future<Output = usize> + Send,
{
    let shares: Vec<_> = keys(KEYS)
        .chunks(KEYS / CALLERS)
        .map(<[String]>::to_vec)
        .collect();
    let figures = measure(cache, &shares, work).await;
    println!(
        "| {name} | {:.0} | {:.0} |",
        figures.keys_per_second / 1e3,
        figures.cpu_ns_per_key
    );
}

async fn client(builder: Builder, servers: &Servers, prefix: &str) -> Client {
    builder
        .connect(servers.addresses())
        .await
        .unwrap()
        .with_prefix(prefix)
        .unwrap()
}

/// Sets and gets of `value` as `T`.
async fn both_ways<T>(name: &str, cache: &Client, value: T)
where
    T: memshard::Encode + memshard::Decode + Send + Sync + 'static,
{
    let size = value.encode().unwrap().bytes.len();
    let value: &'static T = Box::leak(Box::new(value));
    row(
        format!("set {name}, {size} B"),
        cache,
        move |cache, key| async move { cache.set(key, value, HOUR).await.map(|()| 1).unwrap() },
    )
    .await;
    row(
        format!("get {name}, {size} B"),
        cache,
        |cache, key| async move { cache.get::<T>(key).await.unwrap().map(|_| 1).unwrap() },
    )
    .await;
}

async fn values(servers: &Servers, scale: usize) {
    let cache = client(Client::builder(), servers, "value:").await;
    let text = |len| {
        (0..)
            .flat_map(|n: u32| format!("row {} is ok; ", n * n % 997).into_bytes())
            .take(len)
            .map(char::from)
            .collect::<String>()
    };
    both_ways("bytes", &cache, Bytes::from(text(200 * scale))).await;
    both_ways("string", &cache, text(200 * scale)).await;
    both_ways(
        "JSON",
        &cache,
        Json(vec![(12345u32, "a name".to_owned()); 12 * scale]),
    )
    .await;
    let compressing = client(Client::builder().compress_above(1024), servers, "packed:").await;
    both_ways("compressed", &compressing, text(10_000 * scale)).await;
}

async fn patterns(servers: &Servers) {
    let cache = client(Client::builder(), servers, "pattern:").await;
    row("get, a miss".into(), &cache, |cache, key| async move {
        cache.get::<Bytes>(key).await.map(|_| 1).unwrap()
    })
    .await;
    row(
        "ready, for each server".into(),
        &cache,
        |cache, _| async move {
            cache.ready().await.unwrap();
            cache.placement().servers().len()
        },
    )
    .await;
    let load = |keys: Vec<String>| async {
        Ok::<_, String>(
            keys.into_iter()
                .map(|key| (key, Bytes::from_static(&[b'x'; 100]))),
        )
    };
    for batch in [10, 100] {
        for (kind, ttl) in [("hits", HOUR), ("misses", Ttl::secs(0))] {
            row(
                format!("fetch_many of {batch}, {kind}"),
                &cache,
                move |cache, key| async move {
                    let found = cache
                        .fetch_many((0..batch).map(|n| format!("{key}:{kind}:{n}")), ttl, load)
                        .await
                        .unwrap();
                    assert!(found.iter().all(|value| matches!(value, Ok(Some(_)))));
                    found.len()
                },
            )
            .await;
        }
    }
    for size in [200, 2000] {
        let rewrite = move |_: Option<Vec<u8>>| vec![b'x'; size];
        row(format!("update, {size} B"), &cache, move |cache, key| async move { cache.update(key, HOUR, rewrite).await.map(|_| 1).unwrap() }).await;
    }
    let add_one = |count: Option<u64>| count.unwrap_or(0) + 1;
    row(
        "update, all on one key".into(),
        &cache,
        move |cache, _| async move { cache.update("hot", HOUR, add_one).await.map(|_| 1).unwrap() },
    )
    .await;
    row("incr_or_create".into(), &cache, |cache, key| async move {
        cache
            .incr_or_create(key + ":n", 1, HOUR)
            .await
            .map(|_| 1)
            .unwrap()
    })
    .await;
    row("delete".into(), &cache, |cache, key| async move {
        cache.delete(key).await.map(|_| 1).unwrap()
    })
    .await;
}

/// The verbs that take several commands, beside a plain `get` and `add`.
async fn verbs(servers: &Servers) {
    let cache = client(Client::builder(), servers, "verb:").await;
    let hashing = cache.with_key_hashing().unwrap();
    for (name, cache, len) in [
        ("get", &cache, 0),
        ("get, hashing handle, key fits", &hashing, 0),
        ("get, hashed key of 300 B", &hashing, 300),
        ("get, hashed key of 3,000 B", &hashing, 3000),
    ] {
        let text: &'static str = "a ".repeat(len / 2).leak();
        let stored: Vec<_> = keys(KEYS).into_iter().map(|key| key + text).collect();
        store_all(cache, &stored, |_| "1".into()).await;
        row(name.into(), cache, move |cache, key| async move {
            cache.get::<usize>(key + text).await.unwrap().unwrap()
        })
        .await;
    }
    row(
        "try_update, declined".into(),
        &cache,
        |cache, key| async move {
            let decline = |_: Option<u8>| Ok::<_, memshard::Error>(None);
            cache
                .try_update(key, HOUR, decline)
                .await
                .map(|_| 1)
                .unwrap()
        },
    )
    .await;
    row("append".into(), &cache, |cache, key| async move {
        usize::from(cache.append(key, "").await.unwrap())
    })
    .await;
    row("invalidate".into(), &cache, |cache, key| async move {
        cache.invalidate(key, GRACE).await.map(|()| 1).unwrap()
    })
    .await;
    row("add, expired at once".into(), &cache, |cache, key| async move {
        usize::from(cache.add(key + ":a", 1, Ttl::secs(0)).await.unwrap())
    })
    .await;
    row(
        "set, get_item, delete_if".into(),
        &cache,
        |cache, key| async move {
            cache.set(&key, 1, HOUR).await.unwrap();
            let item = cache.get_item::<u8>(&key).await.unwrap().unwrap();
            usize::from(cache.delete_if(key, item.cas).await.unwrap())
        },
    )
    .await;
    for (name, extensions) in [("lock, release", 0), ("lock, extend, release", 1)] {
        row(name.into(), &cache, move |cache, key| async move {
            let Some(lock) = cache.lock(key + ":lock", HOUR).await.unwrap() else {
                return 0;
            };
            for _ in 0..extensions {
                assert!(lock.extend(HOUR).await.unwrap());
            }
            usize::from(lock.release().await.unwrap())
        })
        .await;
    }
}

/// Each kind of fetch, beside a get of the same keys.
async fn loaders(servers: &Servers) {
    const VALUE: Bytes = Bytes::from_static(&[b'x'; 100]);
    let cache = client(Client::builder(), servers, "loader:").await;
    store_all(&cache, &keys(KEYS), |key| format!("{key:100}")).await;
    row("get, 100 B".into(), &cache, |cache, key| async move {
        cache.get::<Bytes>(key).await.unwrap().map(|_| 1).unwrap()
    })
    .await;
    type Loader = fn() -> Loaded<Bytes>;
    let answers: [(_, _, Loader); 3] = [
        ("hits", "", || Loaded::new(VALUE)),
        ("cached absences", ":absent", || Loaded::absent(HOUR)),
        ("uncached", ":uncached", || Loaded::new(VALUE).uncached()),
    ];
    for (kind, suffix, answer) in answers {
        let load = move || async move { Ok::<_, String>(answer()) };
        row(
            format!("fetch_with, {kind}"),
            &cache,
            move |cache, key| async move {
                cache
                    .fetch_with(key + suffix, HOUR, load)
                    .await
                    .map(|_| 1)
                    .unwrap()
            },
        )
        .await;
    }
    let load = || async { Ok::<_, String>(Loaded::new(VALUE)) };
    row("fetch_ahead, hits".into(), &cache, move |cache, key| async move {
        cache.fetch_ahead(key, HOUR, load).await.map(|_| 1).unwrap()
    })
    .await;
    let load = |keys: Vec<String>| async {
        Ok::<_, String>(keys.into_iter().map(|key| (key, Loaded::new(VALUE))))
    };
    let batch = |key: String| (0..10).map(move |n| format!("{key}:{n}"));
    row(
        "fetch_many_with of 10, hits".into(),
        &cache,
        move |cache, key| async move {
            cache
                .fetch_many_with(batch(key), HOUR, load)
                .await
                .unwrap()
                .len()
        },
    )
    .await;
    row(
        "fetch_many_ahead of 10, hits".into(),
        &cache,
        move |cache, key| async move {
            cache
                .fetch_many_ahead(batch(key), HOUR, load)
                .await
                .unwrap()
                .len()
        },
    )
    .await;
}

async fn tls() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let pem = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &pem,
        issued.cert.pem() + &issued.signing_key.serialize_pem(),
    )
    .unwrap();
    let files = format!("ssl_chain_cert={0},ssl_key={0}", pem.path().display());
    let servers = Servers::start(4, Cores::Servers, &["-Z", "-o", &files]).await;
    let cache = client(
        Client::builder().tls(Tls::new().ca(issued.cert.pem())),
        &servers,
        "",
    )
    .await;
    for size in [200, 2000] {
        both_ways("through TLS", &cache, Bytes::from(vec![b'x'; size])).await;
    }
}

/// Every key moves, from four servers to four others.
async fn handover(count: usize) {
    let (keys, value) = (keys(count), |key: &str| format!("{key:100}"));
    let moved = async || {
        let (old, new) = (
            Servers::start(4, Cores::Servers, &[]).await,
            Servers::start(4, Cores::Servers, &[]).await,
        );
        let cache = client(Client::builder(), &old, "").await;
        store_all(&cache, &keys, value).await;
        cache.set_servers(new.addresses()).await.unwrap();
        (cache, old, new)
    };
    let print = |name: &str, started: Instant| {
        println!(
            "| {name}, {count} keys | {:.0} | |",
            count as f64 / started.elapsed().as_secs_f64() / 1e3
        )
    };
    let (cache, _old, _new) = moved().await;
    for name in [
        "handover: first read of moved keys",
        "handover: second read",
    ] {
        let started = Instant::now();
        for batch in keys.chunks(1000) {
            assert_eq!(count_hits(&cache, batch, value).await, batch.len());
        }
        print(name, started);
    }
    let (cache, _old, _new) = moved().await;
    let started = Instant::now();
    assert_eq!(
        cache.drain(&Drain::all_keys(), |_| ()).await.unwrap().moved,
        count as u64
    );
    print("drain", started);
}

/// A quarter of the keys are on a server that is frozen.
async fn failover() {
    let servers = Servers::start(4, Cores::Servers, &[]).await;
    let builder = Client::builder().failover(Duration::from_secs(60));
    let cache = client(builder, &servers, "").await;
    servers.0[0].freeze();
    let value = Bytes::from(vec![b'x'; 200]);
    // It takes a deadline to find the server down.
    store_all(&cache, &keys(KEYS), |_| "x".into()).await;
    both_ways("with one server of four down and failover", &cache, value).await;
}

async fn fetch_against_get(servers: &Servers) {
    let cache = client(Client::builder(), servers, "").await;
    let shares: Vec<_> = keys(2560).chunks(10).map(<[String]>::to_vec).collect();
    store_all(&cache, &shares.concat(), |key| format!("{key:100}")).await;
    let get = |cache: Client, key: String| async move {
        cache.get::<Bytes>(key).await.unwrap().map(|_| 1).unwrap()
    };
    let fetch = |cache: Client, key: String| async move {
        let no_load = || async { Err::<Bytes, _>("every fetch should hit") };
        cache.fetch(key, HOUR, no_load).await.map(|_| 1).unwrap()
    };
    let mut ratios = Vec::new();
    for _ in 0..5 {
        let plain = measure(&cache, &shares, get).await.cpu_ns_per_key;
        ratios.push(measure(&cache, &shares, fetch).await.cpu_ns_per_key / plain);
    }
    println!(
        "A fetch hit costs {:.2} times the CPU of a get.",
        median_by(&ratios, |ratio| *ratio)
    );
}

/// A quarter of the callers use the server that freezes, and keep calling it.
async fn one_server_frozen(servers: &Servers) {
    let cache = client(Client::builder(), servers, "").await;
    let shares: Vec<_> = (0..256)
        .map(|caller| keys_on(&cache, caller % 4, 100))
        .collect();
    store_all(&cache, &shares[..4].concat(), |key| format!("{key:100}")).await;
    let victim = |cache: &Client, key: &str| memshard_tests::owner(cache, key) == 0;
    let get = move |cache: Client, key: String| async move {
        let found = cache.get::<Bytes>(&key).await;
        if victim(&cache, &key) {
            0
        } else {
            found.unwrap().map(|_| 1).unwrap()
        }
    };
    let mut kept = Vec::new();
    for _ in 0..5 {
        let healthy = measure(&cache, &shares, get).await.keys_per_second;
        servers.0[0].freeze();
        kept.push(measure(&cache, &shares, get).await.keys_per_second / healthy);
        servers.0[0].resume();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    println!(
        "With one of four servers frozen, the others' callers keep {:.0}% of their throughput.",
        100.0 * median_by(&kept, |share| *share)
    );
}

/// What an idle client of `count` servers costs, and the longest that a task waits for its turn
/// while one more is added.
async fn large_fleet(count: usize) {
    let small = ["-c", "64", "-o", "hashpower=12,no_lru_maintainer"];
    let list = Servers::start(count + 1, Cores::Servers, &small).await;
    let cache = Client::connect(&list.addresses()[..count]).await.unwrap();
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (idle, before) = (Duration::from_secs(10), cpu_time());
    tokio::time::sleep(idle).await;
    let share = 100.0 * (cpu_time() - before).div_duration_f64(idle);
    let (started, mut longest, longer) = (Instant::now(), Duration::ZERO, list.addresses());
    let change = tokio::spawn(async move { cache.set_servers(longer).await.map(|()| cache) });
    while !change.is_finished() {
        let before = Instant::now();
        tokio::task::yield_now().await;
        longest = longest.max(before.elapsed());
    }
    let took = started.elapsed();
    let cache = change.await.unwrap().unwrap();
    assert_eq!(cache.placement().servers().len(), count + 1);
    println!("An idle client of {count} servers uses {share:.2}% of a core.");
    println!("Adding a server takes {took:.1?}; the runtime's longest pause is {longest:.1?}.");
}
