//! Clients that share no code with this project work against the stub.

use std::io::ErrorKind;
use std::process::Command;

use memcache_async::ascii::Protocol;
use memshard_stub::Stub;
use memshard_tests::{Backend, on_both};
use tokio::net::TcpStream;
use tokio_util::compat::TokioAsyncReadCompatExt;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs memccapable"]
async fn memccapable_passes_every_text_test() {
    let stub = Stub::start().await.unwrap();
    let address = stub.address();
    let (host, port) = address.split_once(':').unwrap();
    let output = Command::new("memccapable")
        .args(["-h", host, "-p", port, "-t", "30", "-a"])
        .output()
        .expect("memccapable, from libmemcached's tools, is installed");
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!(report.matches("[pass]").count(), 27, "{output:?}");
    assert!(output.status.success(), "{output:?}");
}

on_both!(memcache_async_works);

async fn memcache_async_works(backend: Backend) {
    let server = backend.server().await;
    let stream = TcpStream::connect(server.address()).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let mut cache = Protocol::new(stream.compat());

    assert!(cache.version().await.unwrap().starts_with("1."));
    cache.set("a", b"one", 0).await.unwrap();
    cache.append("a", b" more").await.unwrap();
    cache.add("n", b"10", 60).await.unwrap();
    assert_eq!(cache.increment("n", 5).await.unwrap(), 15);
    assert_eq!(cache.decrement("n", 1).await.unwrap(), 14);

    let found = cache.get_multi(&["a", "missing", "n"]).await.unwrap();
    assert_eq!(found.len(), 2);
    assert_eq!(found["a"], b"one more");

    let (_, token) = cache.gets_cas("a").await.unwrap();
    assert!(cache.cas("a", b"two", token, 0).await.unwrap());
    assert!(!cache.cas("a", b"three", token, 0).await.unwrap());
    assert_eq!(cache.get("a").await.unwrap(), b"two");

    cache.delete("a").await.unwrap();
    assert_eq!(
        cache.get("a").await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    cache.flush().await.unwrap();
    assert_eq!(
        cache.get("n").await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
}
