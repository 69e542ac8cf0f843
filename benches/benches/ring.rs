//! Lookup and build times of the placement schemes: `cargo bench -p memshard-benches --bench ring`.

use std::hint::black_box;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, SamplingMode};
use md5::{Digest, Md5};
use memshard_ring::{Placement, RouteBy, RouteTable, Scheme, Server, parse_servers};
use pingora_ketama::{Bucket, Continuum};

/// Enough different keys that neither the caches nor the branch predictor learn the answers.
const KEYS: usize = 1 << 16;
const KEY_BYTES: usize = 24;
const POINTS_PER_SERVER: usize = 160;

/// The addresses are only hashed.
fn fleet(size: usize, weight: u32) -> Vec<Server> {
    let entry = |i| format!("10.0.{}.{}:11211:{weight}", i / 250, i % 250 + 1);
    parse_servers((0..size).map(entry)).unwrap()
}

fn placement(scheme: &Scheme, size: usize) -> Placement {
    Placement::new(scheme.clone(), fleet(size, 1)).unwrap()
}

fn pingora(size: usize) -> Continuum {
    let bucket = |server: &Server| Bucket::new(server.id().parse().unwrap(), 1);
    Continuum::new(&fleet(size, 1).iter().map(bucket).collect::<Vec<_>>())
}

fn equal_hash_ranges(size: usize) -> Scheme {
    let start = |index: u64| (index << 32) / size as u64;
    let route = |(i, server): (u64, Server)| (start(i)..=start(i + 1) - 1, server.id().to_owned());
    Scheme::Ranges(RouteTable::new(RouteBy::Hash, (0..).zip(fleet(size, 1)).map(route)).unwrap())
}

fn time_lookups<T>(
    group: &mut BenchmarkGroup<WallTime>,
    name: &str,
    size: usize,
    lookup: impl Fn(&[u8]) -> T,
) {
    let keys: String = (0..KEYS).map(|i| format!("user:{i:011}:profile")).collect();
    group.bench_function(BenchmarkId::new(name, size), |bencher| {
        let mut keys = keys.as_bytes().chunks(KEY_BYTES).cycle();
        bencher.iter(|| lookup(black_box(keys.next().unwrap())));
    });
}

fn against_pingora(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("against-pingora");
    for size in [10, 100, 1000] {
        for scheme in [Scheme::Ring, Scheme::Nginx] {
            let ours = placement(&scheme, size);
            time_lookups(&mut group, scheme.name(), size, |key| ours.owner(key));
        }
        let theirs = pingora(size);
        time_lookups(&mut group, "pingora-ketama", size, |key| theirs.node(key));
    }
}

fn every_scheme(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lookup");
    for size in [10, 100] {
        for scheme in Scheme::BUILT_IN.iter().chain([&equal_hash_ranges(size)]) {
            let placement = placement(scheme, size);
            time_lookups(&mut group, scheme.name(), size, |key| placement.owner(key));
        }
    }
}

/// The textbook lookup over as many points as `ketama` and `nginx` have.
fn hash_and_binary_search(criterion: &mut Criterion) {
    fn md5(key: &[u8]) -> u32 {
        u128::from_le_bytes(Md5::digest(key).into()) as u32
    }
    let mut group = criterion.benchmark_group("binary-search");
    for size in [10, 100] {
        let point = |i: usize| (md5(&i.to_le_bytes()), (i % size) as u32);
        let mut points: Vec<_> = (0..size * POINTS_PER_SERVER).map(point).collect();
        points.sort_unstable();
        let search = |hash: u32| {
            let index = points.partition_point(|&(point, _)| point < hash);
            points.get(index).unwrap_or(&points[0]).1
        };
        time_lookups(&mut group, "md5", size, |key| search(md5(key)));
        time_lookups(&mut group, "crc32", size, |key| {
            search(crc32fast::hash(key))
        });
    }
}

fn build(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("build");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    let cases = [
        ("ring", Scheme::Ring, 1),
        ("ring-weight-65536", Scheme::Ring, 65_536),
        ("ketama", Scheme::Ketama, 1),
        ("nginx", Scheme::Nginx, 1),
    ];
    for size in [10, 100, 1000] {
        for (name, scheme, weight) in &cases {
            let servers = fleet(size, *weight);
            group.bench_function(BenchmarkId::new(*name, size), |bencher| {
                bencher.iter(|| Placement::new(scheme.clone(), servers.clone()).unwrap());
            });
        }
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    against_pingora(&mut criterion);
    every_scheme(&mut criterion);
    hash_and_binary_search(&mut criterion);
    build(&mut criterion);
    criterion.final_summary();
}
