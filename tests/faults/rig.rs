//! What the fault tests share.

use std::pin::Pin;
use std::time::Duration;

use memshard::{Builder, Client, Effect, Error, ErrorKind, Layout, ServerState};
use memshard_stub::{Stub, When};
use memshard_tests::{
    Backend, HOUR, Relay, TestServer, connect, eventually, in_time, patient, until_state,
};

/// A deadline that tests can afford to wait out. A busy machine may reach it by itself, so the
/// calls that have to succeed go through [`read`] and [`write`].
pub const SHORT: Duration = Duration::from_millis(200);

/// A connected client with this deadline.
pub async fn client_within(timeout: Duration, servers: impl Into<Layout>) -> Client {
    let client = Client::builder().timeout(timeout).connect(servers);
    let client = client.await.unwrap();
    for index in 0..client.snapshot().len() {
        read(&client, &memshard_tests::keys_on(&client, index, 1)[0]).await;
    }
    client
}

/// A stub, and a patient client that is connected to it.
pub async fn stub_and_client() -> (Stub, Client) {
    let stub = Stub::start().await.unwrap();
    let client = connect([stub.address()]).await;
    read(&client, "warm").await;
    (stub, client)
}

/// A patient client whose link to its one server can fail.
pub struct Relayed {
    pub server: TestServer,
    pub relay: Relay,
    pub client: Client,
}

impl Relayed {
    pub async fn start(backend: Backend) -> Relayed {
        Relayed::to(backend.server().await).await
    }

    pub async fn to(server: TestServer) -> Relayed {
        Relayed::built(patient(), server).await
    }

    pub async fn built(builder: Builder, server: TestServer) -> Relayed {
        if let TestServer::Stub(stub) = &server {
            stub.record();
        }
        let relay = Relay::start(server.address()).await;
        let client = builder.connect([relay.address()]).await.unwrap();
        read(&client, "warm").await;
        Relayed {
            server,
            relay,
            client,
        }
    }

    /// Cuts the link, and waits until the client knows.
    pub async fn cut(&self) {
        self.relay.cut();
        until_down(&self.client, "warm").await;
    }

    pub async fn assert_never_flushed(&self) {
        match &self.server {
            TestServer::Stub(stub) => {
                assert!(
                    !stub
                        .take_commands()
                        .iter()
                        .any(|line| line.starts_with("flush"))
                );
            }
            real => assert_eq!(real.raw().await.stats().await["cmd_flush"], "0"),
        }
    }

    pub async fn heal(&self) {
        self.relay.heal();
        until_state(&self.client, 0, ServerState::Up).await;
    }
}

/// The first answer for `key` that is no error.
pub async fn read(client: &Client, key: &str) -> Option<String> {
    let mut found = None;
    eventually(&format!("a read of {key}"), async || {
        client.get(key).await.map(|value| found = value).is_ok()
    })
    .await;
    found
}

/// Sets `key` until that is acknowledged.
pub async fn write(client: &Client, key: &str, value: &str) {
    eventually(&format!("a write of {key}"), async || {
        client.set(key, value, HOUR).await.is_ok()
    })
    .await;
}

/// Reads `key` until its server is marked down.
pub async fn until_down(client: &Client, key: &str) {
    let index = memshard_tests::owner(client, key);
    eventually("the server to be marked down", async || {
        let _ = client.get::<String>(key).await;
        client.snapshot()[index].state == ServerState::Down
    })
    .await;
}

/// Waits until every server is up, with nothing in flight and nothing left to delete.
pub async fn until_calm(client: &Client) {
    eventually("the client to calm down", async || {
        client.snapshot().iter().all(|server| {
            server.state == ServerState::Up && server.in_flight + server.pending_deletes == 0
        })
    })
    .await;
}

/// The error of a call that must fail.
pub async fn failure<T>(call: impl Future<Output = Result<T, Error>>) -> Error {
    let result = in_time("a call to fail", call).await;
    result.err().expect("the call succeeded")
}

pub fn verdict(error: &Error) -> (ErrorKind, Effect) {
    (error.kind(), error.effect())
}

/// Polls `call` once, which queues it.
pub async fn begin<F: Future>(call: F) -> Pin<Box<F>> {
    let mut call = Box::pin(call);
    assert!(
        futures_util::future::poll_immediate(&mut call)
            .await
            .is_none()
    );
    call
}

pub fn reads_of(key: &str) -> When {
    When::commands(["get", "gets", "mg"]).key(key)
}

pub fn stores_of(key: &str) -> When {
    When::commands(["set", "add", "replace", "append", "prepend", "cas", "ms"]).key(key)
}

pub fn own_value(key: &str) -> String {
    format!("value of {key}")
}
