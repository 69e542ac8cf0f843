use std::io::{BufRead, BufReader};
use std::process::Command;

use memshard_tests::RawConnection;
use rustix::process::Signal;

use crate::{Running, memshard, run};

fn start(options: &str) -> (Running, String) {
    let mut stub = Running::start(memshard(&format!("stub --listen 127.0.0.1:0{options}")));
    let mut lines = BufReader::new(stub.child().stdout.take().unwrap()).lines();
    (stub, lines.next().unwrap().unwrap())
}

#[tokio::test]
async fn it_serves_within_its_limits_until_a_signal() {
    for signal in [Signal::INT, Signal::TERM] {
        let (stub, address) = start(" --memory 4KiB --item-size 2KiB");
        let mut raw = RawConnection::open(&address).await;
        for key in ["a", "b", "c"] {
            raw.set(key, [b'x'; 1500]).await;
        }
        assert!(raw.get("a").await.is_none() && raw.get("c").await.is_some());
        let large = format!("set d 0 0 3000\r\n{}", "x".repeat(3000));
        assert!(raw.request(large).await.contains("too large"));
        run(&format!("stub --listen {address}")).assert_fails(2, "cannot listen");
        stub.stop(signal).await.success();
    }
    run("stub --listen 127.0.0.1:0 --memory 64").assert_fails(2, "write a unit");
}

#[test]
#[ignore = "needs memccapable"]
fn memccapable_passes() {
    let (_stub, address) = start("");
    let (host, port) = address.split_once(':').unwrap();
    let arguments = ["-a", "-t", "30", "-h", host, "-p", port];
    let output = Command::new("memccapable")
        .args(arguments)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!(report.matches("[pass]").count(), 27, "{report}");
}
