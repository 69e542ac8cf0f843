use memshard_tests::{Backend, ReservedPort, on_both};

use crate::{Run, memshard, number, run, run_online, total};

on_both!(it_measures_listed_servers_and_leaves_nothing);

const SHORT: &str = "bench --duration 100ms --keys 200 --callers 4";

async fn it_measures_listed_servers_and_leaves_nothing(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let addresses = fleet.addresses();
    let report = run_online(&format!("{SHORT} --json -s {}", addresses.join(","))).json();
    let (sets, gets) = (&report["results"][0], &report["results"][1]);
    assert!(sets["operation"] == "set" && gets["operation"] == "get");
    // Deleting a key may read it once more.
    let calls = gets["calls"].as_u64().unwrap();
    assert!((calls..=calls + 200).contains(&total("get_hits", &addresses).await));
    assert_eq!(gets["misses"], 0);
    assert!(0.0 < number(&sets["p50_us"]) && number(&sets["p50_us"]) <= number(&sets["max_us"]));
    assert_eq!(total("curr_items", &addresses).await, 0);
}

#[test]
fn it_uses_stubs_unless_asked() {
    let dead = ReservedPort::ipv4();
    let output = memshard(SHORT)
        .env("MEMSHARD_SERVERS", dead.address())
        .output();
    assert!(Run::from(output.unwrap()).success().starts_with("4 stubs"));
    run(&format!("{SHORT} -s {}", dead.address())).assert_fails(2, &dead.address());
    run("bench --duration 1h").assert_fails(2, "limited");
    run("bench --value-size 1GiB").assert_fails(2, "limited");
}
