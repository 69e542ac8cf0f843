//! Real memcached.

use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::ReservedPort;
use crate::process::{Process, Program};

const MEMCACHED: Program = Program {
    name: "memcached",
    variable: "MEMSHARD_TEST_MEMCACHED",
};

/// A memcached process: the program that `MEMSHARD_TEST_MEMCACHED` names, or the one on `PATH`.
#[derive(Debug)]
pub struct Memcached {
    process: Mutex<Option<Process>>,
    args: Vec<OsString>,
    endpoint: Endpoint,
}

/// The options of a [`Memcached`].
#[derive(Debug)]
#[must_use]
pub struct MemcachedBuilder {
    /// `None` for a Unix socket.
    ip: Option<IpAddr>,
    args: Vec<OsString>,
}

#[derive(Debug)]
enum Endpoint {
    Tcp(ReservedPort),
    Unix(TempDir),
}

impl Endpoint {
    fn address(&self) -> String {
        match self {
            Self::Tcp(port) => port.address(),
            Self::Unix(folder) => folder.path().join("socket").display().to_string(),
        }
    }
}

impl MemcachedBuilder {
    /// Adds command-line arguments, such as `["-I", "4m"]`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets the largest item (`-I`), in bytes and a multiple of 1,024.
    pub fn item_size_limit(self, bytes: usize) -> Self {
        const MIB: usize = 1 << 20;
        // memcached wants the limit to be a whole number of chunks, and under half its memory.
        assert!(
            bytes.is_multiple_of(1024),
            "an item size limit is whole KiB"
        );
        let chunk = (1 << bytes.trailing_zeros()).min(MIB / 2) / slab_chunk_unit();
        let memory = (4 * bytes / MIB).max(64);
        self.args(["-I", &bytes.to_string(), "-m", &memory.to_string()])
            .args(["-o", &format!("slab_chunk_max={chunk}")])
    }

    /// Listens on `[::1]`.
    pub fn ipv6(mut self) -> Self {
        self.ip = Some(Ipv6Addr::LOCALHOST.into());
        self
    }

    /// Listens on a Unix socket in a temporary folder.
    pub fn unix_socket(mut self) -> Self {
        self.ip = None;
        self
    }

    /// Starts the server, and returns once it accepts connections.
    pub async fn start(mut self) -> Memcached {
        let endpoint;
        if let Some(ip) = self.ip {
            let port = ReservedPort::on(ip);
            self = self.args(["-l", &ip.to_string(), "-p", &port.number().to_string()]);
            endpoint = Endpoint::Tcp(port);
        } else {
            endpoint = Endpoint::Unix(TempDir::new().expect("create a folder for the socket"));
            self = self.args(["-s", &endpoint.address()]);
        }
        if rustix::process::geteuid().is_root() {
            self = self.args(["-u", "root"]);
        }
        let server = Memcached {
            process: Mutex::new(None),
            args: self.args(["-U", "0"]).args,
            endpoint,
        };
        server.restart().await;
        server
    }
}

/// Older releases read `slab_chunk_max` as bytes. Newer ones read KiB, and refuse this many.
fn slab_chunk_unit() -> usize {
    let program = env::var_os(MEMCACHED.variable).unwrap_or_else(|| MEMCACHED.name.into());
    let probe = Command::new(program)
        .args(["-o", "slab_chunk_max=4096", "-V"])
        .output();
    if probe.is_ok_and(|output| output.status.success()) {
        1
    } else {
        1024
    }
}

impl Memcached {
    /// Starts a server with default options on a free port of 127.0.0.1.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// Chooses options before starting.
    pub fn builder() -> MemcachedBuilder {
        MemcachedBuilder {
            ip: Some(Ipv4Addr::LOCALHOST.into()),
            args: Vec::new(),
        }
    }

    /// `ip:port`, or the path of the Unix socket.
    pub fn address(&self) -> String {
        self.endpoint.address()
    }

    /// The id of the running process.
    pub fn pid(&self) -> u32 {
        let pid = self.process.lock().as_ref().map(Process::pid);
        pid.expect("a killed server has no pid")
    }

    /// Sends `SIGSTOP` unless the server has been killed, and returns once it has stopped.
    pub fn freeze(&self) {
        self.process.lock().iter().for_each(Process::freeze);
    }

    /// Sends `SIGCONT` unless the server has been killed.
    pub fn resume(&self) {
        self.process.lock().iter().for_each(Process::resume);
    }

    /// Kills the process. Its address refuses connections until [`restart`](Self::restart).
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Kills the process if it runs, and starts an empty one at the same address.
    pub async fn restart(&self) {
        self.kill();
        let process = MEMCACHED.serve(&self.args, &self.address()).await;
        *self.process.lock() = Some(process);
    }
}
