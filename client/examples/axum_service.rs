//! A web service that caches a slow lookup and serves its cache metrics.
//!
//! `cargo run -p memshard --features serde,metrics --example axum_service` starts it on stubs,
//! makes a few requests and stops. Add `-- --serve` to leave it running.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use memshard::{BoxError, Client, Freshness, Json, Ttl};
use memshard_stub::Cluster;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(Serialize, Deserialize)]
struct User {
    id: u64,
    name: String,
}

async fn slow_lookup(id: u64) -> std::io::Result<User> {
    tokio::time::sleep(Duration::from_millis(200)).await;
    Ok(User {
        id,
        name: format!("user {id}"),
    })
}

async fn user(
    State(cache): State<Client>,
    Path(id): Path<u64>,
) -> Result<axum::Json<User>, StatusCode> {
    let freshness = Freshness::from(Ttl::secs(300)).refresh_ahead(Duration::from_secs(30));
    let load = || async { slow_lookup(id).await.map(Json) };
    match cache.fetch(format!("user:{id}"), freshness, load).await {
        Ok(Json(user)) => Ok(axum::Json(user)),
        Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let servers = Cluster::start(2).await?;
    let cache = Client::connect(servers.addresses()).await?;

    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let metrics = async move |State(cache): State<Client>| {
        cache.record_metrics();
        prometheus.render()
    };
    let app = Router::new()
        .route("/users/{id}", get(user))
        .route("/metrics", get(metrics))
        .with_state(cache);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let service = tokio::spawn(axum::serve(listener, app).into_future());
    println!("serving http://{address}/users/7 and /metrics");
    if std::env::args().any(|argument| argument == "--serve") {
        return Ok(service.await??);
    }

    for _ in 0..2 {
        let started = Instant::now();
        let body = request(address, "/users/7").await?;
        assert_eq!(body, r#"{"id":7,"name":"user 7"}"#);
        println!("{body} in {:.1?}", started.elapsed());
    }
    let metrics = request(address, "/metrics").await?;
    assert!(
        metrics
            .lines()
            .any(|line| line.starts_with("memshard_hits_total") && line.ends_with(" 1"))
    );
    print!("{metrics}");
    Ok(())
}

async fn request(address: SocketAddr, path: &str) -> Result<String, BoxError> {
    let mut stream = TcpStream::connect(address).await?;
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    Ok(response
        .split_once("\r\n\r\n")
        .ok_or("a response without a body")?
        .1
        .to_owned())
}
