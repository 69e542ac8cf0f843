use memshard::{Client, Scheme};
use memshard_tests::{
    Backend, Fleet, ReservedPort, connect, count_hits, eventually, keys, on_both, patient,
    store_all,
};
use rustix::process::Signal;

use crate::{Running, online, run, run_online, total};

on_both!(
    it_moves_the_keys_in_scope_and_no_others,
    it_can_be_interrupted_and_repeated,
    it_changes_the_scheme_of_prefixed_keys,
    it_says_when_the_window_has_passed,
    it_writes_nothing_unless_it_can_start
);

const KEYS: usize = 1000;

/// Two servers that hold keys under `app:`, and a third to join them.
struct Growth {
    fleet: Fleet,
    old: Client,
    command: String,
}

impl Growth {
    async fn start(backend: Backend) -> Self {
        let fleet = backend.fleet(3).await;
        let addresses = fleet.addresses();
        let old = connect(&addresses[..2]).await;
        store_all(
            &old.with_prefix("app:").unwrap(),
            &keys(KEYS),
            str::to_owned,
        )
        .await;
        let (from, to) = (addresses[..2].join(","), addresses.join(","));
        let command = format!("rebalance --from {from} --to {to}");
        Self {
            fleet,
            old,
            command,
        }
    }

    async fn hits_on_the_new_list(&self) -> usize {
        hits(&connect(self.fleet.addresses()).await, "app:").await
    }

    async fn items(&self) -> u64 {
        total("total_items", &self.fleet.addresses()).await
    }
}

async fn hits(client: &Client, prefix: &str) -> usize {
    count_hits(
        &client.with_prefix(prefix).unwrap(),
        &keys(KEYS),
        str::to_owned,
    )
    .await
}

async fn it_moves_the_keys_in_scope_and_no_others(backend: Backend) {
    let growth = Growth::start(backend).await;
    store_all(
        &growth.old.with_prefix("other:").unwrap(),
        &keys(KEYS),
        str::to_owned,
    )
    .await;
    let staying = growth.hits_on_the_new_list().await;
    let command = format!("{} --prefix app: --json", growth.command);

    let preview = run_online(&format!("{command} --dry-run")).json();
    assert!(staying < KEYS && preview["to_move"] == KEYS - staying);
    assert_eq!(growth.items().await, 2 * KEYS as u64);

    assert_eq!(run_online(&command).json()["moved"], KEYS - staying);
    assert_eq!(growth.hits_on_the_new_list().await, KEYS);
    assert_eq!(hits(&growth.old, "app:").await, staying);
    assert_eq!(hits(&growth.old, "other:").await, KEYS);
    let again = run_online(&command).json();
    assert!(again["to_move"] == 0 && again["leftovers"] == 0, "{again}");
}

async fn it_can_be_interrupted_and_repeated(backend: Backend) {
    let growth = Growth::start(backend).await;
    let staying = growth.hits_on_the_new_list().await;
    let command = format!("{} --all-keys", growth.command);
    let running = Running::start(online(&format!("{command} --rate 10")));
    eventually("a key to move", async || {
        hits(&growth.old, "app:").await < KEYS
    })
    .await;
    running
        .stop(Signal::INT)
        .await
        .assert_fails(2, "safe to run again");
    assert!(hits(&growth.old, "app:").await > staying);
    run_online(&command).success();
    assert_eq!(growth.hits_on_the_new_list().await, KEYS);
}

async fn it_changes_the_scheme_of_prefixed_keys(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let old = patient()
        .scheme(Scheme::Ketama)
        .connect(fleet.addresses())
        .await;
    store_all(
        &old.unwrap().with_prefix("app:").unwrap(),
        &keys(KEYS),
        str::to_owned,
    )
    .await;
    let list = fleet.addresses().join(",");
    let options = "--scheme ketama --to-scheme ring --key-prefix app: --all-keys";
    run_online(&format!("rebalance --from {list} --to {list} {options}")).success();
    assert_eq!(hits(&connect(fleet.addresses()).await, "app:").await, KEYS);
}

async fn it_says_when_the_window_has_passed(backend: Backend) {
    let growth = Growth::start(backend).await;
    let late = run_online(&format!(
        "{} --all-keys --window 1ns --json",
        growth.command
    ));
    late.assert_fails(0, "window has passed");
    assert!(late.stdout.contains("\"window_passed\": true"));
    assert!(growth.hits_on_the_new_list().await < KEYS);
}

async fn it_writes_nothing_unless_it_can_start(backend: Backend) {
    let (growth, dead) = (Growth::start(backend).await, ReservedPort::ipv4());
    for (options, message) in [
        ("--json", "--all-keys"),
        ("--prefix a --all-keys", "cannot be used with"),
        ("--prefix=", "empty"),
        ("--all-keys --key-prefix a\nb", "--key-prefix"),
        ("--all-keys --rate 0", "--rate"),
        (
            &format!("--all-keys --to {}", dead.address()),
            &dead.address(),
        ),
    ] {
        run_online(&format!("{} {options}", growth.command)).assert_fails(2, message);
    }
    assert_eq!(growth.items().await, KEYS as u64);
}

#[test]
fn the_help_warns_about_other_writers() {
    assert!(
        run("rebalance -h")
            .success()
            .contains("can bring old values back")
    );
}
