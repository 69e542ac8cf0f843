//! Sharded gets on four real servers: `cargo bench -p memshard-benches --bench gets`.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::future::join_all;
use memshard::{Bytes, Client};
use memshard_benches::{Cores, Servers, current_thread};
use memshard_tests::{keys, store_all};

fn sharded_gets(criterion: &mut Criterion) {
    let runtime = current_thread();
    let servers = runtime.block_on(Servers::start(4, Cores::Servers, &[]));
    let cache = runtime
        .block_on(Client::connect(servers.addresses()))
        .unwrap();
    let keys = keys(1000);
    runtime.block_on(store_all(&cache, &keys, |key| format!("{key:100}")));
    let mut group = criterion.benchmark_group("sharded");
    for count in [1, 10, 100, 1000] {
        let keys = &keys[..count];
        let check = |found: Vec<memshard::Result<Option<Bytes>>>| {
            assert!(
                found
                    .into_iter()
                    .zip(keys)
                    .all(|(found, key)| found.unwrap().unwrap().starts_with(key.as_bytes()))
            );
        };
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(BenchmarkId::new("concurrent gets", count), |bencher| {
            bencher
                .iter(|| check(runtime.block_on(join_all(keys.iter().map(|key| cache.get(key))))));
        });
        group.bench_function(BenchmarkId::new("get_many", count), |bencher| {
            bencher.iter(|| check(runtime.block_on(cache.get_many(keys))));
        });
    }
}

criterion_group!(benches, sharded_gets);
criterion_main!(benches);
