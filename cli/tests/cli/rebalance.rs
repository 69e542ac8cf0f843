use memshard::{Builder, Bytes, Client, Scheme};
use memshard_tests::{
    Backend, Fleet, ReservedPort, connect, count_hits, eventually, keys, on_both, patient,
    store_all,
};
use rustix::process::Signal;

use crate::{Running, online, rosters, run, run_online, total, until_roster};

on_both!(
    it_moves_the_keys_in_scope_and_no_others,
    it_can_be_interrupted_and_repeated,
    it_changes_the_scheme_of_prefixed_keys,
    it_says_when_the_window_has_passed,
    it_writes_nothing_unless_it_can_start,
    it_waits_for_every_process_to_have_the_list,
    it_refuses_lists_that_are_not_in_force,
    it_finishes_a_named_fleets_own_change,
    in_a_shared_fleet_it_only_deletes,
    in_a_shared_fleet_it_moves_once_writers_are_stopped
);

const KEYS: usize = 1000;

/// Two servers that hold keys under `app:`, and a third to join them. The application has ended,
/// since a change takes seconds while anything else is connected.
struct Growth {
    fleet: Fleet,
    application: Builder,
    from: Vec<String>,
    to: Vec<String>,
}

impl Growth {
    async fn start(backend: Backend, application: Builder) -> Self {
        let fleet = backend.fleet(3).await;
        let to = fleet.addresses();
        let growth = Self {
            fleet,
            application,
            from: to[..2].to_vec(),
            to,
        };
        growth.store("app:").await;
        growth
    }

    async fn client(&self, list: &[String]) -> Client {
        self.application.clone().connect(list).await.unwrap()
    }

    async fn store(&self, prefix: &str) {
        let client = self.client(&self.from).await.with_prefix(prefix).unwrap();
        store_all(&client, &keys(KEYS), str::to_owned).await;
        client.close().await;
    }

    fn command(&self, options: &str) -> String {
        let (from, to) = (self.from.join(","), self.to.join(","));
        format!("rebalance --from {from} --to {to} {options}")
    }

    /// How many keys lie where `list` puts them. It moves none.
    async fn placed_by(&self, list: &[String], prefix: &str) -> usize {
        let client = self.application.clone().shared(true).connect(list).await;
        let client = client.unwrap().with_prefix(prefix).unwrap();
        let found = client.get_many::<Bytes>(keys(KEYS)).await;
        client.close().await;
        found.into_iter().filter_map(Result::unwrap).count()
    }

    async fn hits_on_the_new_list(&self) -> usize {
        hits(&self.client(&self.to).await).await
    }

    async fn writes(&self) -> u64 {
        total("total_items", &self.to).await
    }
}

async fn hits(client: &Client) -> usize {
    let client = client.with_prefix("app:").unwrap();
    count_hits(&client, &keys(KEYS), str::to_owned).await
}

async fn it_moves_the_keys_in_scope_and_no_others(backend: Backend) {
    let growth = Growth::start(backend, patient()).await;
    growth.store("other:").await;
    let staying = growth.placed_by(&growth.to, "app:").await;
    let command = growth.command("--prefix app:");

    let writes = growth.writes().await;
    let preview = run_online(&format!("{command} --dry-run --json")).json();
    assert!(staying < KEYS && preview["to_move"] == KEYS - staying);
    assert!(preview["changes_layout"] == true && preview["shared"] == false);
    let text = run_online(&format!("{command} --dry-run")).success();
    assert!(text.contains("--to would be put in force"), "{text}");
    assert_eq!(growth.writes().await, writes);

    let report = run_online(&format!("{command} --json")).json();
    assert!(report["moved"] == KEYS - staying && report["changes_layout"] == true);
    assert_eq!(growth.placed_by(&growth.to, "app:").await, KEYS);
    assert_eq!(growth.placed_by(&growth.from, "app:").await, staying);
    assert_eq!(growth.placed_by(&growth.from, "other:").await, KEYS);
    let again = run_online(&format!("{command} --json")).json();
    assert!(again["to_move"] == 0 && again["leftovers"] == 0, "{again}");
    assert_eq!(again["changes_layout"], false);
    assert_eq!(growth.hits_on_the_new_list().await, KEYS);
}

async fn it_can_be_interrupted_and_repeated(backend: Backend) {
    let growth = Growth::start(backend, patient()).await;
    let staying = growth.placed_by(&growth.to, "app:").await;
    let running = Running::start(online(&growth.command("--all-keys --rate 10")));
    eventually("a key to move", async || {
        // More than the roster and a probe.
        total("curr_items", &growth.to[2..]).await > 3
    })
    .await;
    running
        .stop(Signal::INT)
        .await
        .assert_fails(2, "safe to run again");
    assert!(growth.placed_by(&growth.from, "app:").await > staying);
    run_online(&growth.command("--all-keys")).success();
    assert_eq!(growth.placed_by(&growth.to, "app:").await, KEYS);
}

async fn it_changes_the_scheme_of_prefixed_keys(backend: Backend) {
    let growth = Growth::start(backend, patient().scheme(Scheme::Ketama)).await;
    let options = "--owned --scheme ketama --to-scheme ring --key-prefix app: --all-keys --json";
    let report = run_online(&growth.command(options)).json();
    assert!(report["shared"] == false && report["moved"] != 0);
    assert_eq!(hits(&connect(&growth.to).await).await, KEYS);
}

async fn it_says_when_the_window_has_passed(backend: Backend) {
    let growth = Growth::start(backend, patient()).await;
    let late = run_online(&growth.command("--all-keys --window 1ns --json"));
    late.assert_fails(0, "window has passed");
    assert!(late.stdout.contains("\"window_passed\": true"));
    assert!(growth.hits_on_the_new_list().await < KEYS);
}

async fn it_writes_nothing_unless_it_can_start(backend: Backend) {
    let (growth, dead) = (
        Growth::start(backend, patient()).await,
        ReservedPort::ipv4(),
    );
    let writes = growth.writes().await;
    for (options, message) in [
        ("--json", "--all-keys"),
        ("--prefix a --all-keys", "cannot be used with"),
        ("--all-keys --shared --owned", "cannot be used with"),
        ("--prefix=", "empty"),
        ("--all-keys --key-prefix a\nb", "--key-prefix"),
        ("--all-keys --fleet a\nb", "fleet's name"),
        ("--all-keys --rate 0", "--rate"),
        (
            &format!("--all-keys --to {}", dead.address()),
            &dead.address(),
        ),
    ] {
        run_online(&growth.command(options)).assert_fails(2, message);
    }
    let (a, b) = (&growth.to[0], &growth.to[1]);
    run_online(&format!("rebalance --from x={a} --to x={b} --all-keys"))
        .assert_fails(2, "a name of its own");
    assert_eq!(growth.writes().await, writes);
}

async fn it_waits_for_every_process_to_have_the_list(backend: Backend) {
    let growth = Growth::start(backend, patient()).await;
    let application = growth.client(&growth.from).await;
    until_roster(&growth.from, "default").await;
    let command = growth.command("--all-keys");
    run_online(&command).assert_fails(2, "other processes still have another list");
    assert_eq!(application.placement().servers().len(), 2);
    assert_eq!(growth.placed_by(&growth.from, "app:").await, KEYS);

    application.prepare(&growth.to).await.unwrap();
    run_online(&command).success();
    assert_eq!(growth.placed_by(&growth.to, "app:").await, KEYS);
    assert_eq!(hits(&application).await, KEYS);
}

async fn it_refuses_lists_that_are_not_in_force(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let addresses = fleet.addresses();
    let application = connect(&addresses).await.with_prefix("app:").unwrap();
    until_roster(&addresses, "default").await;
    store_all(&application, &keys(KEYS), str::to_owned).await;
    application.close().await;
    let before = rosters(&fleet, "default").await;
    let [a, b, c] = &addresses[..] else { panic!() };
    for lists in [
        format!("--from {a} --to {a}"),
        format!("--from {a} --to {a},{b}"),
        format!("--from {a},{b} --to {a},{b} --dry-run"),
        format!("--from {a},{b},{c}:2 --to {a},{b}"),
        format!("--from {a},{b},{c} --to {a},{b} --hash-tag {{}}"),
        format!("--from {a},{b},{c} --to {a},{b} --scheme ketama --owned"),
    ] {
        let refused = run_online(&format!("rebalance {lists} --all-keys"));
        refused.assert_fails(2, "neither --from nor --to");
        refused.assert_fails(2, c);
    }
    assert_eq!(rosters(&fleet, "default").await, before);
    assert_eq!(hits(&connect(&addresses).await).await, KEYS);
}

async fn it_finishes_a_named_fleets_own_change(backend: Backend) {
    let mut growth = Growth::start(backend, patient().fleet("shop")).await;
    let application = growth.client(&growth.from).await;
    application.set_servers(&growth.to).await.unwrap();
    // The order makes no difference on ring.
    growth.to.reverse();
    let text = run_online(&growth.command("--fleet shop --all-keys --dry-run")).success();
    assert!(text.contains("already in force"), "{text}");
    run_online(&growth.command("--fleet shop --all-keys")).success();
    assert_eq!(growth.placed_by(&growth.to, "app:").await, KEYS);
    assert_eq!(rosters(&growth.fleet, "default").await, [None, None, None]);
}

async fn in_a_shared_fleet_it_only_deletes(backend: Backend) {
    let growth = Growth::start(backend, patient().scheme(Scheme::Ketama)).await;
    let staying = growth.placed_by(&growth.to, "app:").await;
    let (command, writes) = (
        growth.command("--scheme ketama --key-prefix app: --all-keys"),
        growth.writes().await,
    );
    let preview = run_online(&format!("{command} --dry-run --json")).json();
    run_online(&format!("{command} --dry-run --window 1m")).assert_fails(0, "needs --owned");
    assert_eq!(growth.writes().await, writes);
    for report in [preview, run_online(&format!("{command} --json")).json()] {
        assert!(report["shared"] == true && report["changes_layout"] == false);
        assert!(report["leftovers"] == KEYS - staying && report["to_move"] == 0);
    }
    assert_eq!(total("curr_items", &growth.to).await, staying as u64);
    assert_eq!(growth.hits_on_the_new_list().await, staying);
}

async fn in_a_shared_fleet_it_moves_once_writers_are_stopped(backend: Backend) {
    let growth = Growth::start(backend, patient().shared(true)).await;
    let moving = KEYS - growth.placed_by(&growth.to, "app:").await;
    for (options, field) in [(" --dry-run", "to_move"), ("", "moved")] {
        let options = format!("--shared --writers-stopped --all-keys --json{options}");
        let moved = run_online(&growth.command(&options));
        moved.assert_fails(0, "can bring old values back");
        assert!(moved.stdout.contains(&format!("\"{field}\": {moving},")));
    }
    assert_eq!(total("curr_items", &growth.to).await, KEYS as u64);
    assert_eq!(growth.hits_on_the_new_list().await, KEYS);
}

#[test]
fn the_help_warns_about_other_writers_only_where_they_matter() {
    let help = run("rebalance -h").success();
    let warnings = Vec::from_iter(help.lines().filter(|line| line.contains("old values back")));
    assert!(warnings.len() == 1 && warnings[0].contains("In a shared fleet"));
}
