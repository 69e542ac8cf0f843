//! A server program as a child process.

use std::ffi::OsString;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::NamedTempFile;

use crate::{eventually, net};

pub(crate) struct Program {
    pub name: &'static str,
    /// The environment variable that overrides the search of `PATH`.
    pub variable: &'static str,
}

/// Killed when dropped.
#[derive(Debug)]
pub(crate) struct Process {
    child: Child,
}

impl Program {
    /// Runs the program, and returns once it accepts connections at `address`.
    pub async fn serve(&self, args: &[OsString], address: &str) -> Process {
        let Self { name, variable } = self;
        let path = env::var_os(variable).unwrap_or_else(|| name.into());
        let log = NamedTempFile::new().expect("create a log file");
        let spawned = Command::new(&path)
            .args(args)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.reopen().expect("open the log file"))
            .spawn();
        let child = spawned.unwrap_or_else(|error| {
            panic!("cannot run {path:?}: {error}. Install {name}, or set {variable} to its path")
        });
        let mut process = Process { child };
        eventually(&format!("{name} to listen on {address}"), async || {
            if let Some(status) = process.child.try_wait().expect("check on the child") {
                let log = fs::read_to_string(&log).unwrap_or_default();
                panic!("{name} {args:?} ended at start-up ({status}): {log}");
            }
            net::connect(address).await.is_ok()
        })
        .await;
        process
    }
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).expect("send SIGSTOP");
        // The signal takes a moment to reach every thread. `NOWAIT` lets a second freeze see
        // the same stop.
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options)).expect("await the stop");
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).expect("send SIGCONT");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the child has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
