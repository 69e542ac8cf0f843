use std::time::Duration;

use memshard::Scheme;
use memshard_stub::{Cluster, Fault, When};
use memshard_tests::{Backend, HOUR, ReservedPort, eventually, on_both, patient};
use rustix::process::Signal;
use serde_json::Value;

use crate::{Run, Running, memshard, number, online, run, run_online, total};

on_both!(
    listed_servers_are_left_as_they_were,
    an_applications_handover_is_not_disturbed,
    an_interrupted_run_tidies_up
);

#[track_caller]
fn assert_rows(report: &Value, expected: &[(&str, bool, f64)]) {
    let rows = report["results"].as_array().unwrap();
    assert_eq!(rows.len(), expected.len());
    for (row, &(scheme, handover, after)) in rows.iter().zip(expected) {
        assert!(
            row["scheme"] == scheme && row["handover"] == handover,
            "{row}"
        );
        assert_eq!(row["before"], 1.0);
        assert!((number(&row["after"]) - after).abs() < 0.06, "{row}");
        let kept = if handover {
            1.0
        } else {
            1.0 - number(&row["moved"])
        };
        assert!((number(&row["after"]) - kept).abs() < 1e-9, "{row}");
        // One point a server makes for an uneven ring.
        let fair = if scheme == "ip-ring" {
            0.15..0.25
        } else {
            0.1..0.15
        };
        assert!(fair.contains(&number(&row["busiest_share"])), "{row}");
    }
}

const DEFAULT_ROWS: [(&str, bool, f64); 4] = [
    ("modulo", false, 0.2),
    ("ip-ring", false, 0.8),
    ("ring", false, 0.8),
    ("ring", true, 1.0),
];

#[test]
fn stubs_give_the_same_four_rows_whatever_the_environment() {
    let report = run("hit-rate --keys 3000 --json").json();
    assert_rows(&report, &DEFAULT_ROWS);
    let dead = ReservedPort::ipv4();
    let mut again = memshard("hit-rate --keys 3000 --json");
    again.env("MEMSHARD_SERVERS", dead.address());
    assert_eq!(Run::from(again.output().unwrap()).json(), report);
}

#[test]
fn one_scheme_or_all() {
    let report = run("hit-rate --keys 3000 --scheme modulo --json").json();
    assert_rows(&report, &[("modulo", false, 0.2), ("modulo", true, 1.0)]);
    let table = run("hit-rate --servers 2 --add 1 --keys 100 --scheme all").success();
    for scheme in Scheme::BUILT_IN {
        assert!(table.contains(&format!("\n{scheme}  ")), "{table}");
    }
    assert!(
        table.lines().all(|line| line.chars().count() <= 90),
        "{table}"
    );
}

#[test]
fn wrong_numbers_are_refused() {
    for (options, message) in [
        ("--servers 0", "from 1 to 100"),
        ("--add 11211", "from 1 to 100"),
        ("--add 1.5", "from 1 to 100"),
        ("--keys 0", "--keys"),
        ("--tls", "stubs do not speak TLS"),
    ] {
        run(&format!("hit-rate {options}")).assert_fails(2, message);
    }
}

fn lists(addresses: &[String], first: usize) -> String {
    let (servers, added) = addresses.split_at(first);
    format!("--servers {} --add {}", servers.join(","), added.join(","))
}

async fn listed_servers_are_left_as_they_were(backend: Backend) {
    let fleet = backend.fleet(10).await;
    fleet[0].raw().await.set("theirs", "kept").await;
    let lists = lists(&fleet.addresses(), 8);
    assert_rows(
        &run_online(&format!("hit-rate {lists} --keys 3000 --json")).json(),
        &DEFAULT_ROWS,
    );
    assert_eq!(total("curr_items", &fleet.addresses()).await, 1);
    assert!(fleet[0].raw().await.get("theirs").await.is_some());
}

async fn an_applications_handover_is_not_disturbed(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let addresses = fleet.addresses();
    let builder = patient().handover(Duration::from_secs(600));
    let application = builder.connect(&addresses[..1]).await.unwrap();
    application.set("key", 1, HOUR).await.unwrap();
    let marker = format!(
        "memshard:own:change:{}",
        application.placement().fingerprint()
    );
    application.set_servers(&addresses).await.unwrap();
    let before = fleet[0].raw().await.get(&marker).await.unwrap();
    run_online(&format!("hit-rate {} --keys 50", lists(&addresses, 1))).success();
    assert_eq!(fleet[0].raw().await.get(&marker).await, Some(before));
}

async fn an_interrupted_run_tidies_up(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let addresses = fleet.addresses();
    let running = Running::start(online(&format!(
        "hit-rate {} --keys 30000",
        lists(&addresses, 1)
    )));
    eventually("the first keys", async || {
        total("curr_items", &addresses).await > 0
    })
    .await;
    running
        .stop(Signal::INT)
        .await
        .assert_fails(2, "interrupted");
    assert_eq!(total("curr_items", &addresses).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_server_is_an_error_and_not_a_low_rate() {
    let (stubs, dead) = (Cluster::start(2).await.unwrap(), ReservedPort::ipv4());
    let mut addresses = stubs.addresses();
    let _breaking = stubs[0].inject(When::commands(["set", "ms"]), Fault::Close);
    run(&format!("hit-rate {} --keys 9", lists(&addresses, 1))).assert_fails(2, &addresses[0]);
    addresses[1] = dead.address();
    run_online(&format!("hit-rate {} --keys 1", lists(&addresses, 1)))
        .assert_fails(2, &addresses[1]);
}
