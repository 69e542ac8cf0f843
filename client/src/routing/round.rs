//! One step of a protocol, for many keys on several servers at once.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::connection::Pass;
use crate::key::Key;
use crate::server::Server;
use crate::wire::{Command, Op, Outcome};

#[derive(Default)]
pub(super) struct Round<'t> {
    /// By server id.
    groups: BTreeMap<u64, (&'t Server, Vec<Op>)>,
}

impl<'t> Round<'t> {
    pub fn add(&mut self, server: &'t Server, position: usize, key: Key, command: Command) {
        let (_, ops) = self
            .groups
            .entry(server.id())
            .or_insert((server, Vec::new()));
        ops.push(Op::at(position, key, command));
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The position and outcome of each command, in any order.
    pub async fn run(self, pass_for: impl Fn(&Server) -> Pass) -> Vec<(usize, Outcome)> {
        let mut calls = Vec::new();
        for (server, ops) in self.groups.into_values() {
            calls.push(server.call(ops, pass_for(server)));
        }
        let ops = join_all(calls).await.into_iter().flatten();
        ops.map(|mut op| (op.position, op.take_outcome())).collect()
    }
}
