//! A configuration string in place of a list.

use memshard_stub::{Cluster, Stub};
use memshard_tests::{HOUR, ReservedPort, patient};

use crate::{Run, file, memshard, run, run_online};

#[test]
fn a_string_places_keys_as_the_options_do() {
    let fingerprint = |options: &str| run(&format!("fingerprint {options}")).success();
    let expected = fingerprint("-s a,b --scheme ketama --hash-tag {}");
    let string = "memcache://a,b?timeout=250ms&scheme=ketama&hash_tag={}";
    assert_eq!(fingerprint(&format!("-s {string}")), expected);
    let saved = file(format!("# production\r\n{string}\r\n"));
    assert_eq!(
        fingerprint(&format!("-s @{}", saved.path().display())),
        expected
    );
    let output = memshard("fingerprint")
        .env("MEMSHARD_SERVERS", string)
        .output();
    assert_eq!(Run::from(output.unwrap()).success(), expected);
    assert_eq!(
        fingerprint("-s a,b?scheme=modulo&hash_tag={} --scheme ketama"),
        expected
    );
    assert_eq!(
        fingerprint("-s dns+127.0.0.1:7"),
        fingerprint("-s 127.0.0.1:7")
    );

    let plan = |options: &str| run(&format!("plan --json {options}")).success();
    assert_eq!(
        plan("--from a,b?scheme=ketama --to a,b,c"),
        plan("--from a,b --to a,b,c --scheme ketama")
    );
}

#[test]
fn mistakes_are_named_without_the_password() {
    let [a, b] = [ReservedPort::ipv4(), ReservedPort::ipv4()];
    let (a, b) = (a.address(), b.address());
    let rebalance = |options| format!("rebalance --all-keys --from {a}?{options} --to {b}");
    for (arguments, message) in [
        (
            "fingerprint -s memcache://u:sesame@a?timout=1s".into(),
            "timout",
        ),
        (
            "fingerprint -s a?timeout=1s -s b".into(),
            "takes no options",
        ),
        ("fingerprint -s a b?password=sesame".into(), "unexpected"),
        (rebalance("scheme=ketama"), "name it in both"),
        (rebalance("fleet=shop"), "differ in fleet"),
        (format!("get k -s {a}?errors_as_misses=true"), "refused"),
    ] {
        let run = run(&arguments);
        run.assert_fails(2, message);
        assert!(!run.stderr.contains("sesame"), "{}", run.stderr);
        assert!(
            run.stderr.matches("os error").count() <= 1,
            "{}",
            run.stderr
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_string_of_an_application_reaches_its_keys() {
    let stub = Stub::builder()
        .credentials("ann", "sesame")
        .start()
        .await
        .unwrap();
    let endpoint = Stub::start().await.unwrap();
    endpoint.set_cluster_config(1, [stub.address()]);
    let string = format!(
        "memcache://ann:sesame@cluster+{}?fleet=shop",
        endpoint.address()
    );
    let application = patient().connect(&string).await.unwrap();
    application.set("k", "v", HOUR).await.unwrap();
    assert_eq!(run_online(&format!("get -s {string} k")).success(), "v");
    run_online(&format!("status -s {string}")).success();
    run_online(&format!("bench -s {string} --duration 10ms --keys 10")).success();
}

#[tokio::test(flavor = "multi_thread")]
async fn previous_names_a_server_that_is_handing_over() {
    let stubs = Cluster::start(2).await.unwrap();
    let (old, new) = (stubs[0].address(), stubs[1].address());
    let application = patient().fleet("shop").connect(&old).await.unwrap();
    application.set("k", "v", HOUR).await.unwrap();
    application.set_servers(&new).await.unwrap();
    let get = format!("get -s {new}?fleet=shop&previous={old} k");
    assert_eq!(run_online(&get).success(), "v");
}
