//! Finds which servers are one machine under two addresses. A key on "the other" would pass for
//! a leftover, and it is the only copy.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::error::{Error, ErrorKind, Result};
use crate::key::Key;
use crate::server::{Reply, Server, unique_id};
use crate::wire::{Command, Mode};

/// For each of `servers`, the index of the one that stands for its machine.
pub(super) async fn identify(servers: &[Arc<Server>]) -> Result<Vec<usize>> {
    let key = &Key::own(format_args!("who:{:x}", unique_id()));
    // On each machine only the first of these is stored.
    let mut storing = Vec::new();
    for (index, server) in servers.iter().enumerate() {
        let add = Command::Store {
            mode: Mode::Add,
            raw: Bytes::from(index.to_string()).into(),
            exptime: 60,
        };
        storing.push(server.call_one(key, add, server.deadline()));
    }
    try_join_all(storing).await?;
    let mut reading = Vec::new();
    for server in servers {
        reading.push(async move {
            let index = match server
                .call_one(key, Command::Get, server.deadline())
                .await?
            {
                Reply::Found(found) => crate::value::decode::<usize>(found.raw).ok(),
                _ => None,
            };
            index.filter(|index| *index < servers.len()).ok_or_else(|| {
                let why = "the server does not keep a small test item";
                Error::new(ErrorKind::Unavailable, why).on(&server.name)
            })
        });
    }
    let machines = try_join_all(reading).await?;
    let mut deleting = Vec::new();
    for server in servers {
        deleting.push(server.call_one(key, Command::Delete, server.deadline()));
    }
    try_join_all(deleting).await?;
    Ok(machines)
}
