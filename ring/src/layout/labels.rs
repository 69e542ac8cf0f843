//! The text that other clients hash for a server. A name replaces it in every scheme.

use std::collections::HashMap;

use crate::error::quoted;
use crate::{Address, DEFAULT_PORT, Error, Server};

/// `host`, with `:port` unless that is the default.
pub(super) fn short(host: &str, port: u16) -> String {
    match port {
        DEFAULT_PORT => host.into(),
        _ => with_port(host, port),
    }
}

pub(super) fn with_port(host: &str, port: u16) -> String {
    format!("{host}:{port}")
}

pub(super) fn host_only(host: &str, _port: u16) -> String {
    host.into()
}

/// The host and port of a server that has no name.
pub(super) fn unnamed_tcp(server: &Server) -> Option<(&str, u16)> {
    match (server.name(), server.address()) {
        (None, Some(Address::Tcp { host, port })) => Some((host, *port)),
        _ => None,
    }
}

/// Every server's label. Equal ones are refused: one of the two would get no keys.
pub(super) fn of(servers: &[Server], style: fn(&str, u16) -> String) -> Result<Vec<String>, Error> {
    let label = |server: &Server| match unnamed_tcp(server) {
        Some((host, port)) => style(host, port),
        None => server.id().into(),
    };
    let labels: Vec<_> = servers.iter().map(label).collect();
    let mut taken = HashMap::new();
    for (server, label) in servers.iter().zip(&labels) {
        if let Some(other) = taken.insert(label, server) {
            let problem = format!(
                "this scheme hashes both it and {} as {}, so one would get no keys; \
                 give them different names (NAME=HOST:PORT)",
                quoted(&other.to_string()),
                quoted(label)
            );
            return Err(Error::in_server(&server.to_string(), problem));
        }
    }
    Ok(labels)
}
