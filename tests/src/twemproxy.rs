//! Real twemproxy.

use std::fs;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::ReservedPort;
use crate::process::{Process, Program};

const NUTCRACKER: Program = Program {
    name: "nutcracker",
    variable: "MEMSHARD_TEST_NUTCRACKER",
};

/// A twemproxy process: the program that `MEMSHARD_TEST_NUTCRACKER` names, or `nutcracker` on
/// `PATH`.
#[derive(Debug)]
pub struct Twemproxy {
    _process: Process,
    port: ReservedPort,
    _stats_port: ReservedPort,
}

/// The pool of a [`Twemproxy`]. What is not set keeps twemproxy's default.
#[derive(Debug, Default)]
#[must_use]
pub struct TwemproxyBuilder {
    settings: String,
    servers: String,
}

impl TwemproxyBuilder {
    /// Adds a back end.
    pub fn server(mut self, address: &str, weight: u32) -> Self {
        self.servers += &format!("    - {address}:{weight}\n");
        self
    }

    /// Adds a back end that is placed on the ring by `name`.
    pub fn named_server(mut self, name: &str, address: &str, weight: u32) -> Self {
        self.servers += &format!("    - {address}:{weight} {name}\n");
        self
    }

    /// The hash of keys, such as `md5`. The default is `fnv1a_64`.
    pub fn hash(self, hash: &str) -> Self {
        self.setting("hash", hash)
    }

    /// How hashes map to back ends, such as `modula`. The default is `ketama`.
    pub fn distribution(self, distribution: &str) -> Self {
        self.setting("distribution", distribution)
    }

    /// The two characters around the part of a key that is hashed.
    pub fn hash_tag(self, tag: &str) -> Self {
        self.setting("hash_tag", tag)
    }

    /// How long to wait for a back end. The default is for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.setting("timeout", &timeout.as_millis().to_string())
    }

    fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings += &format!("  {name}: {value:?}\n");
        self
    }

    /// Starts the proxy, and returns once it accepts connections.
    pub async fn start(self) -> Twemproxy {
        let (port, stats_port) = (ReservedPort::ipv4(), ReservedPort::ipv4());
        let Self { settings, servers } = self.setting("listen", &port.address());
        let config = NamedTempFile::new().expect("create the configuration file");
        fs::write(&config, format!("pool:\n{settings}  servers:\n{servers}"))
            .expect("write the configuration file");
        let args = [
            "--conf-file".into(),
            config.path().into(),
            "--stats-addr=127.0.0.1".into(),
            format!("--stats-port={}", stats_port.number()).into(),
        ];
        Twemproxy {
            _process: NUTCRACKER.serve(&args, &port.address()).await,
            port,
            _stats_port: stats_port,
        }
    }
}

impl Twemproxy {
    /// Starts a proxy with default options over back ends of equal weight.
    pub async fn start(backends: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let add = |pool: TwemproxyBuilder, address: _| pool.server(AsRef::as_ref(&address), 1);
        backends
            .into_iter()
            .fold(Self::builder(), add)
            .start()
            .await
    }

    /// Chooses back ends and options before starting.
    pub fn builder() -> TwemproxyBuilder {
        TwemproxyBuilder::default()
    }

    /// Where clients connect.
    pub fn address(&self) -> String {
        self.port.address()
    }
}
