//! Running a command that uses the network, and stopping it on a signal.

use anyhow::{Context, Result, bail};

pub fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let result = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Raises the limit on open files as far as `wanted`, if the system allows. If it does not, the
/// socket that is one too many says so.
#[cfg_attr(not(unix), allow(unused_variables))]
pub fn allow_open_files(wanted: u64) {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, getrlimit, setrlimit};
        let mut limit = getrlimit(Resource::Nofile);
        let allowed = wanted.min(limit.maximum.unwrap_or(wanted));
        limit.current = limit.current.map(|current| current.max(allowed));
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// Ctrl-C and SIGTERM. Once this exists they no longer end the process, so it can tidy up.
pub struct Interrupt {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
}

impl Interrupt {
    /// Runs `work`, or drops it and fails when a signal comes.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.wait() => bail!("interrupted"),
            result = work => result,
        }
    }
}

#[cfg(unix)]
impl Interrupt {
    pub fn listen() -> Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let signals = [
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
        ];
        Ok(Self { signals })
    }

    pub async fn wait(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl Interrupt {
    pub fn listen() -> Result<Self> {
        Ok(Self {})
    }

    pub async fn wait(&mut self) {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }
}
