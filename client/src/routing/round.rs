//! One step of a protocol, for many keys on several servers at once.

use futures_util::future::join_all;

use crate::connection::Pass;
use crate::key::Key;
use crate::server::Server;
use crate::wire::{Command, Op, Outcome};

#[derive(Default)]
pub(super) struct Round<'t> {
    groups: Vec<(&'t Server, Vec<Op>)>,
}

impl<'t> Round<'t> {
    pub fn add(&mut self, server: &'t Server, position: usize, key: Key, command: Command) {
        let op = Op::at(position, key, command);
        match self
            .groups
            .iter_mut()
            .find(|(known, _)| known.id() == server.id())
        {
            Some((_, ops)) => ops.push(op),
            None => self.groups.push((server, vec![op])),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The position and outcome of each command, in any order.
    pub async fn run(self, pass_for: impl Fn(&Server) -> Pass) -> Vec<(usize, Outcome)> {
        let mut calls = Vec::new();
        for (server, ops) in self.groups {
            calls.push(server.call(ops, pass_for(server)));
        }
        let ops = join_all(calls).await.into_iter().flatten();
        ops.map(|mut op| (op.position, op.take_outcome())).collect()
    }
}
