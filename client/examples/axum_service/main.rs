//! A web service with cached rows, sessions, a rate limit, a lock, readiness and metrics. Any
//! number of its processes can share one cache and one database. `service.rs` has the routes.
//!
//! `cargo run -p memshard --features serde,metrics --example axum_service` starts it on stubs,
//! makes a few requests and stops. Add `-- --serve` to leave it running. To run several, give each
//! the same `MEMSHARD_SERVERS`, such as `memcache://a,b?timeout=250ms`, and the same `DATA_DIR`.

mod database;
mod http;
mod service;

use std::env;

use memshard::{BoxError, Client};
use memshard_stub::Cluster;
use tokio::net::TcpListener;

use crate::database::Database;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (stubs, scratch) = (Cluster::start(2).await?, tempfile::tempdir()?);
    let keeps_serving = env::args().any(|argument| argument == "--serve");
    // The sample requests write, so they stay off real servers and data.
    let setting = |name| env::var(name).ok().filter(|_| keeps_serving);
    let servers = setting("MEMSHARD_SERVERS").unwrap_or_else(|| stubs.addresses().join(","));
    let folder = setting("DATA_DIR").map_or_else(|| scratch.path().into(), Into::into);

    let cache = Client::connect(servers).await?;
    if let Err(error) = cache.ready().await {
        eprintln!("starting without all of the cache: {error}");
    }
    let app = service::routes(cache, Database::new(folder))?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    println!("serving http://{address}");
    if keeps_serving {
        return Ok(server.await??);
    }

    for (request, body, expected) in [
        ("GET /ready", "", 200),
        ("GET /tenants/1/users/7", "", 404),
        ("PUT /tenants/1/users/7", r#"{"name":"Ada"}"#, 204),
        ("GET /tenants/1/users/7", "", 200),
        ("POST /tenants/1/import", r#"{"7":{"name":"Grace"}}"#, 204),
        ("GET /tenants/1/users/7", "", 200),
        ("POST /sessions", r#"{"name":"Ada"}"#, 200),
        ("GET /metrics", "", 200),
    ] {
        let (status, answer) = http::send(address, request, body).await?;
        println!("{request}: {status} {answer}");
        assert_eq!(status, expected);
    }
    Ok(())
}
