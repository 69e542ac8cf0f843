//! The state that connections share, and the loop that accepts them.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, process};

use parking_lot::{Mutex, MutexGuard};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::cache::{Cache, Limits};
use crate::connection::Connection;
use crate::fault::Rules;

/// Accepting fails when descriptors run out, and retrying at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub proxy: bool,
    /// `user password`, as a client sends it.
    pub login: Option<String>,
}

pub(crate) struct Server {
    pub settings: Settings,
    state: Mutex<State>,
    changed: Notify,
    shutdown: CancellationToken,
}

/// One lock covers data and faults, so no command runs once `freeze` or `cut` has returned.
pub(crate) struct State {
    pub cache: Cache,
    pub rules: Rules,
    pub delay: Duration,
    pub frozen: bool,
    pub cut: bool,
    pub pid: u32,
    pub cluster_config: Option<String>,
    pub recorded: Option<Vec<String>>,
    pub open_connections: usize,
    pub total_connections: usize,
    /// Cancelled, and replaced, to close the connections accepted so far.
    hang_up: CancellationToken,
}

impl State {
    pub fn new(limits: Limits) -> Self {
        Self {
            cache: Cache::new(limits),
            rules: Rules::default(),
            delay: Duration::ZERO,
            frozen: false,
            cut: false,
            pid: process::id(),
            cluster_config: None,
            recorded: None,
            open_connections: 0,
            total_connections: 0,
            hang_up: CancellationToken::new(),
        }
    }

    pub fn close_connections(&mut self) {
        mem::take(&mut self.hang_up).cancel();
    }

    pub fn restart(&mut self) {
        self.close_connections();
        self.cache.restart();
        self.frozen = false;
        self.pid = self.pid.wrapping_add(1);
    }
}

impl Server {
    pub fn spawn(listener: TcpListener, limits: Limits, settings: Settings) -> Arc<Self> {
        let server = Arc::new(Self {
            settings,
            state: Mutex::new(State::new(limits)),
            changed: Notify::new(),
            shutdown: CancellationToken::new(),
        });
        let accepting = Arc::clone(&server).accept(listener);
        tokio::spawn(server.shutdown.clone().run_until_cancelled_owned(accepting));
        server
    }

    pub fn shut_down(&self) {
        self.shutdown.cancel();
        let mut state = self.state();
        state.cut = true;
        state.close_connections();
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state and wakes whatever waits in [`Self::until`].
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_waiters();
    }

    pub async fn until(&self, condition: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(&self.state()) {
                return;
            }
            changed.await;
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => self.serve(socket),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    fn serve(self: &Arc<Self>, socket: TcpStream) {
        let (hang_up, limits) = {
            let mut state = self.state();
            state.total_connections += 1;
            if state.cut {
                return;
            }
            state.open_connections += 1;
            state.cache.counters.connections += 1;
            (state.hang_up.clone(), state.cache.limits)
        };
        let server = Arc::clone(self);
        tokio::spawn(async move {
            let connection = Connection::new(&server, socket, limits, &hang_up);
            hang_up.run_until_cancelled(connection.run()).await;
            server.state().open_connections -= 1;
        });
    }
}
