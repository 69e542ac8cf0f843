//! Deletes the keys in a server's journal: before they are used, and in the background for the
//! sake of other processes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout_at};

use super::Endpoints;
use crate::connection::Pass;
use crate::error::{Effect, Error, ErrorKind};
use crate::key::Key;
use crate::server::pending_deletes::Standing;
use crate::wire::{Command, Op, Reply};

const BATCH: usize = 1024;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Endpoints {
    pub(super) async fn keep_clean(self: Arc<Self>) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            match self.clean_some().await {
                // A link that comes up signals too.
                None => self.ledger.journal.work.notified().await,
                Some(true) => pause = SHORTEST_PAUSE,
                Some(false) => {
                    sleep(pause).await;
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
    }

    /// Cleans one batch and says whether that worked; `None` if nothing can be done now.
    pub(super) async fn clean_some(&self) -> Option<bool> {
        if self.is_down() {
            return None;
        }
        let keys = self.ledger.journal.sample(BATCH);
        if keys.is_empty() {
            return None;
        }
        Some(
            self.clean(keys, Pass::new(self.ledger.timeout, None))
                .await
                .is_empty(),
        )
    }

    fn is_down(&self) -> bool {
        self.queues.iter().all(|queue| queue.refusal().is_some())
    }

    /// Cleans the keys of `ops`. An op whose key stays dirty gets its outcome here.
    pub(super) async fn clean_for(&self, ops: &mut [Op], pass: Pass) {
        let mut dirty = Vec::new();
        for op in ops.iter_mut().filter(|op| op.outcome.is_none()) {
            match self.ledger.journal.standing(&op.key) {
                Standing::Clean => {}
                Standing::Dirty(_) => dirty.push(op.key.clone()),
                Standing::Pinned if op.command.is_blind() => {}
                Standing::Pinned if op.command.is_read() => op.outcome = Some(Ok(Reply::Miss)),
                Standing::Pinned => {
                    let why = "an earlier write to this key may still be on its way through another endpoint";
                    self.ledger
                        .fail(op, Error::new(ErrorKind::Unavailable, why));
                }
            }
        }
        if dirty.is_empty() {
            return;
        }
        let failures = self
            .clean(
                dirty,
                Pass {
                    epoch: None,
                    ..pass
                },
            )
            .await;
        for op in ops.iter_mut().filter(|op| op.outcome.is_none()) {
            if let Some(error) = failures.get(&op.key) {
                self.ledger
                    .fail(op, error.clone().with_effect(Effect::NotSent));
            }
        }
    }

    /// Deletes those of `keys` that are still dirty, and returns the failures.
    async fn clean(&self, keys: Vec<Key>, pass: Pass) -> HashMap<Key, Error> {
        let journal = &self.ledger.journal;
        let Ok(_turn) = timeout_at(pass.deadline, self.cleaning.lock()).await else {
            let error = Error::new(
                ErrorKind::Timeout,
                "timed out waiting to delete the key's old value",
            );
            return keys.into_iter().map(|key| (key, error.clone())).collect();
        };
        let (ops, stamps): (Vec<Op>, Vec<u64>) = keys
            .into_iter()
            .filter_map(|key| match journal.standing(&key) {
                Standing::Dirty(stamp) => Some((Op::new(key, Command::Delete), stamp)),
                _ => None,
            })
            .unzip();
        let mut failures = HashMap::new();
        if ops.is_empty() {
            return failures;
        }
        for (mut op, stamp) in self.send(ops, pass).await.into_iter().zip(stamps) {
            match op.take_outcome() {
                Ok(_) => journal.cleaned(&op.key, stamp),
                Err(error) => drop(failures.insert(op.key, error)),
            }
        }
        failures
    }
}
