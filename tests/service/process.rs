//! The service in a child process, which is this test binary again.

use std::env;
use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use memshard::Client;
use memshard_tests::in_time;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;

use crate::database::Database;
use crate::{http, service};

const SERVERS: &str = "MEMSHARD_TEST_SERVICE_SERVERS";
const FOLDER: &str = "MEMSHARD_TEST_SERVICE_FOLDER";

/// Killed when dropped.
pub struct Process {
    child: Child,
    pub address: SocketAddr,
}

impl Process {
    pub async fn start(servers: &str, folder: &Path) -> Process {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["process::serve", "--exact", "--nocapture"])
            .env(SERVERS, servers)
            .env(FOLDER, folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let address = spawn_blocking(move || {
            lines.find_map(|line| line.unwrap().split_once("serving ")?.1.parse().ok())
        });
        let address = in_time("the service to start", address).await.unwrap();
        let address = address.expect("an address");
        Process { child, address }
    }

    pub async fn send(&self, request: &str, json: &str) -> (u16, String) {
        in_time(request, http::send(self.address, request, json))
            .await
            .unwrap()
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path}"), "").await
    }

    /// The sum over all labels.
    pub async fn metric(&self, name: &str) -> u64 {
        let (_, text) = self.get("/metrics").await;
        let series = text.lines().filter(|line| line.starts_with(name));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Does nothing but in a child.
#[tokio::test]
async fn serve() {
    let (Ok(servers), Some(folder)) = (env::var(SERVERS), env::var_os(FOLDER)) else {
        return;
    };
    let cache = Client::connect(servers).await.unwrap();
    cache.ready().await.unwrap();
    let app = service::routes(cache, Database::new(folder.into())).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("serving {}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    // The pipe closes if the parent dies.
    spawn_blocking(|| io::stdin().read_to_end(&mut Vec::new()))
        .await
        .unwrap()
        .unwrap();
}
