//! Reads and overwrites that go on while the servers change, and the count of stale reads.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use memshard::{Bytes, Client};
use tokio::sync::{Mutex, RwLock};
use tokio::time::sleep;

use super::keys::Keys;

/// Between one caller's calls. It keeps the load on listed servers light.
const PAUSE: Duration = Duration::from_millis(1);
const CALLS_PER_WRITE: u8 = 3;

pub struct Traffic<'a> {
    keys: &'a Keys,
    /// One for each live key.
    histories: Vec<History>,
    has_ended: AtomicBool,
    calls: AtomicU64,
    reads: AtomicU64,
    hits: AtomicU64,
    stale: AtomicU64,
}

#[derive(Default)]
struct History {
    acknowledged: AtomicU32,
    /// Writes to one key take turns, or there would be no telling which is the newer.
    writing: Mutex<()>,
}

pub struct Reads {
    pub all: u64,
    pub hits: u64,
    pub stale: u64,
}

impl<'a> Traffic<'a> {
    /// Every live key must hold version 0.
    pub fn new(keys: &'a Keys) -> Self {
        Self {
            keys,
            histories: keys.live().map(|_| History::default()).collect(),
            has_ended: AtomicBool::new(false),
            calls: AtomicU64::new(0),
            reads: AtomicU64::new(0),
            hits: AtomicU64::new(0),
            stale: AtomicU64::new(0),
        }
    }

    /// One caller, until [`end`](Self::end) or a failure. Its client may be replaced between calls.
    pub async fn call(&self, client: &RwLock<Client>) -> Result<()> {
        while !self.has_ended.load(SeqCst) {
            let called = self.call_once(&*client.read().await).await;
            called.inspect_err(|_| self.end())?;
            self.calls.fetch_add(1, SeqCst);
            sleep(PAUSE).await;
        }
        Ok(())
    }

    async fn call_once(&self, client: &Client) -> Result<()> {
        let (keys, index) = (self.keys, fastrand::u32(self.keys.live()));
        let history = &self.histories[(index - keys.live().start) as usize];
        if fastrand::u8(..CALLS_PER_WRITE) == 0 {
            let _turn = history.writing.lock().await;
            let version = history.acknowledged.load(SeqCst) + 1;
            let value = keys.value(index, version);
            client.set(keys.key(index), value, keys.ttl()).await?;
            history.acknowledged.store(version, SeqCst);
            return Ok(());
        }
        let oldest_fresh = history.acknowledged.load(SeqCst);
        let found = client.get::<Bytes>(keys.key(index)).await?;
        self.reads.fetch_add(1, SeqCst);
        if let Some(value) = found {
            // One write may have landed and not yet been acknowledged.
            let version = keys.version(index, &value, history.acknowledged.load(SeqCst) + 1)?;
            self.hits.fetch_add(1, SeqCst);
            self.stale
                .fetch_add((version < oldest_fresh).into(), SeqCst);
        }
        Ok(())
    }

    /// Counts calls and not time, so that a busy machine measures as much as an idle one.
    pub async fn wait_for_calls(&self, count: u64) {
        let target = self.calls.load(SeqCst) + count;
        while self.calls.load(SeqCst) < target && !self.has_ended() {
            sleep(PAUSE * 5).await;
        }
    }

    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn reads(&self) -> Reads {
        Reads {
            all: self.reads.load(SeqCst),
            hits: self.hits.load(SeqCst),
            stale: self.stale.load(SeqCst),
        }
    }
}
