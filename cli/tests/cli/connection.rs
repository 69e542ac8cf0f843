//! Passwords and TLS.

use memshard_stub::Stub;
use memshard_tests::Memcached;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::NamedTempFile;

use crate::{Run, file, online, run_online};

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

fn assert_passwords_work(address: &str) {
    let set = format!("set -s {address} k v --user ann");
    let from_environment = |password| {
        Run::from(
            online(&set)
                .env("MEMSHARD_PASSWORD", password)
                .output()
                .unwrap(),
        )
    };
    let from_file = |text: &str| {
        let saved = file(text);
        run_online(&format!("{set} --password-file {}", path(&saved)))
    };
    from_environment("sesame").success();
    for text in ["sesame", "sesame\n", "sesame\r\n\r\n", "\u{feff}sesame\r\n"] {
        from_file(text).success();
    }
    for (run, message) in [
        (from_environment("sesame2"), "password"),
        (from_file("sesame\nsesame\n"), "only the password"),
        (from_file("\n"), "empty"),
        (run_online(&set), "MEMSHARD_PASSWORD"),
        (
            run_online(&format!("{set} --password=sesame")),
            "unexpected argument",
        ),
        (run_online(&format!("get -s {address} k")), address),
    ] {
        run.assert_fails(2, message);
        assert!(!run.stderr.contains("sesame"), "{}", run.stderr);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn passwords_on_a_stub() {
    let stub = Stub::builder().credentials("ann", "sesame").start().await;
    assert_passwords_work(&stub.as_ref().unwrap().address());
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn passwords_on_memcached() {
    let users = file("ann:sesame\n");
    let server = Memcached::builder()
        .args(["-Y", path(&users)])
        .start()
        .await;
    assert_passwords_work(&server.address());
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn every_command_speaks_tls() {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "test CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let pair = KeyPair::generate().unwrap();
    let params = CertificateParams::new(["cache.test".to_owned()]).unwrap();
    let certificate = params.signed_by(&pair, &issuer).unwrap();
    let files = [issuer.pem(), certificate.pem(), pair.serialize_pem()].map(file);
    let [ca, chain, key] = files.each_ref().map(path);
    let settings =
        format!("ssl_ca_cert={ca},ssl_chain_cert={chain},ssl_key={key},ssl_verify_mode=2");
    let start = || Memcached::builder().args(["-Z", "-o", &settings]).start();
    let servers = [start().await, start().await];
    let [a, b] = servers.each_ref().map(Memcached::address);

    let (trust, name) = (format!("--tls-ca {ca}"), "--tls-server-name cache.test");
    let identity = format!("--tls-cert {chain} --tls-key {key}");
    let secure =
        |command: &str| run_online(&format!("{command} {trust} {name} {identity}")).success();
    secure(&format!("set -s {a} k value"));
    secure(&format!("rebalance --from {a} --to {b} --all-keys"));
    assert_eq!(secure(&format!("get -s {b} k")), "value");
    // A write also visits the server that is handing over.
    secure(&format!("delete -s {a},{b} k"));
    secure(&format!("status -s {a},{b}"));
    secure(&format!(
        "hit-rate -s {a} --add {b} --keys 50 --scheme ring"
    ));
    secure(&format!("bench -s {a} --duration 10ms --keys 10"));

    for (options, message) in [
        (format!("--tls {name} {identity}"), "CA"),
        (format!("{trust} {identity}"), "name"),
        (format!("{trust} {name}"), a.as_str()),
        (format!("--tls-ca {key}"), "not a PEM certificate"),
    ] {
        run_online(&format!("get -s {a} k {options}")).assert_fails(2, message);
    }
}
