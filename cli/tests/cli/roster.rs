//! Commands follow an application's roster, and leave it as it is.

use memshard::Scheme;
use memshard_stub::Stub;
use memshard_tests::{Backend, HOUR, connect, keys_on, on_both, patient};

use crate::{Run, online, rosters, run_online, until_roster};

on_both!(
    one_key_commands_follow_a_handover,
    a_server_that_the_list_lacks_is_named_and_stays,
    the_fleet_is_chosen_by_name_and_kind,
    commands_start_no_roster
);

async fn one_key_commands_follow_a_handover(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let addresses = fleet.addresses();
    let application = connect(&addresses[..1]).await;
    until_roster(&addresses[..1], "default").await;
    let after = patient().shared(true).connect(&addresses).await.unwrap();
    let moved = keys_on(&after, 1, 3);
    after.close().await;
    for key in &moved {
        application.set(key, "old", HOUR).await.unwrap();
    }
    let call = |call: String| run_online(&format!("{call} -s {}", addresses.join(","))).success();
    // A longer list changes nothing.
    assert_eq!(call(format!("get {}", moved[0])), "old");
    assert_eq!(fleet[1].raw().await.get(&moved[0]).await, None);

    application.set_servers(&addresses).await.unwrap();
    assert_eq!(call(format!("get {}", moved[0])), "old");
    call(format!("set {} new", moved[1]));
    call(format!("delete {}", moved[2]));
    let found = application.get_many::<String>(&moved).await;
    let found = Vec::from_iter(found.iter().map(|it| it.as_ref().unwrap().as_deref()));
    assert_eq!(found, [Some("old"), Some("new"), None]);
}

async fn a_server_that_the_list_lacks_is_named_and_stays(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let addresses = fleet.addresses();
    let application = connect(&addresses).await;
    until_roster(&addresses, "default").await;
    let [listed, lacking] = [0, 2].map(|index| keys_on(&application, index, 1).remove(0));
    application.set(&listed, "value", HOUR).await.unwrap();
    application.close().await;
    let before = rosters(&fleet, "default").await;
    let call = |call: String| run_online(&format!("{call} -s {}", addresses[..2].join(",")));
    for verb in ["get KEY", "set KEY v", "delete KEY"] {
        let failed = call(verb.replace("KEY", &lacking));
        failed.assert_fails(2, &format!("{}, which --servers lacks", addresses[2]));
        failed.assert_fails(2, "list every server");
    }
    assert_eq!(call(format!("get {listed}")).success(), "value");
    assert_eq!(rosters(&fleet, "default").await, before);
}

async fn the_fleet_is_chosen_by_name_and_kind(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let addresses = fleet.addresses();
    let builder = patient().scheme(Scheme::Modulo);
    let after = builder.clone().connect(&addresses).await.unwrap();
    let key = keys_on(&after, 1, 1).remove(0);
    let builder = builder.shared(false).fleet("shop");
    let application = builder.connect(&addresses[..1]).await.unwrap();
    until_roster(&addresses[..1], "shop").await;
    application.set(&key, "value", HOUR).await.unwrap();
    application.close().await;
    after.close().await;

    // Only the roster says that the key is on the first server.
    let get = format!("get {key} -s {} --scheme modulo", addresses.join(","));
    for (options, code) in [
        ("--owned --fleet shop", 0),
        ("--owned", 1),
        ("--fleet shop", 1),
        ("--shared --fleet shop", 1),
        ("--shared --owned", 2),
    ] {
        let got = run_online(&format!("{get} {options}"));
        assert_eq!(got.code, code, "{options}: {}", got.stderr);
    }
    let mut by_environment = online(&format!("{get} --owned"));
    by_environment.env("MEMSHARD_FLEET", "shop");
    assert_eq!(
        Run::from(by_environment.output().unwrap()).success(),
        "value"
    );
}

async fn commands_start_no_roster(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let servers = fleet.addresses().join(",");
    for command in [
        "set k v",
        "get k",
        "delete k",
        "status",
        "bench --duration 10ms --keys 10",
    ] {
        run_online(&format!("{command} -s {servers}")).success();
        assert_eq!(rosters(&fleet, "default").await, [None, None], "{command}");
    }
    let (from, to) = (fleet[0].address(), servers);
    run_online(&format!(
        "rebalance --from {from} --to {to} --all-keys --dry-run"
    ))
    .success();
    assert_eq!(rosters(&fleet, "default").await, [None, None]);
}

#[tokio::test(flavor = "multi_thread")]
async fn upper_flags_need_a_shared_fleet() {
    let stub = Stub::start().await.unwrap();
    let set = |options: &str| run_online(&format!("set -s {} k v {options}", stub.address()));
    for options in ["--flags 65536", "--flags 65536 --scheme ketama --owned"] {
        set(options).assert_fails(2, "--flags above 65535 needs --shared");
    }
    assert!(stub.peek("k").is_none());
    for (flags, options) in [
        (65535, "--owned"),
        (65536, "--shared"),
        (1 << 31, "--scheme ketama"),
    ] {
        set(&format!("--flags {flags} {options}")).success();
        assert_eq!(stub.peek("k").unwrap().flags, flags);
    }
}
