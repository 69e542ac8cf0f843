//! A route table bound to a server list.

use std::collections::HashMap;

use super::{HASH_SPACE, Owner};
use crate::error::quoted;
use crate::route_table::Route;
use crate::{Error, KeyError, RouteBy, RouteTable, Server};

pub(crate) struct Ranges {
    table: RouteTable,
    /// The server of each of the table's routes.
    owners: Vec<Owner>,
}

impl Ranges {
    pub(super) fn new(table: &RouteTable, servers: &[Server]) -> Result<Self, Error> {
        let by_id: HashMap<&str, Owner> = servers.iter().map(Server::id).zip(0..).collect();
        let owner = |route: &Route| {
            by_id.get(route.server.as_str()).copied().ok_or_else(|| {
                Error::new(format!(
                    "route table: unknown server {} in {}; use the name of a listed server, \
                     or HOST:PORT if it has none",
                    quoted(&route.server),
                    quoted(&route.text(table.route_by()))
                ))
            })
        };
        Ok(Self {
            owners: table.routes().iter().map(owner).collect::<Result<_, _>>()?,
            table: table.clone(),
        })
    }

    pub(super) fn owner(&self, key: &[u8]) -> Result<usize, KeyError> {
        let value = match self.table.route_by() {
            RouteBy::Number => first_number(key)?,
            RouteBy::Hash => crc32fast::hash(key).into(),
        };
        let routes = self.table.routes();
        let index = routes.partition_point(|route| route.last < value);
        match routes.get(index) {
            Some(route) if route.first <= value => Ok(self.owners[index].into()),
            _ => Err(KeyError::OutOfRange),
        }
    }

    /// `None` for a table by number: only real keys tell how full its ranges are.
    pub(super) fn arcs(&self) -> Option<impl Iterator<Item = (Owner, f64)>> {
        let length = |route: &Route| (route.last - route.first + 1) as f64 / HASH_SPACE;
        let lengths = self.table.routes().iter().map(length);
        (self.table.route_by() == RouteBy::Hash).then(|| self.owners.iter().copied().zip(lengths))
    }
}

/// A number too large for `u64` counts as the largest, so that an open range takes it.
fn first_number(key: &[u8]) -> Result<u64, KeyError> {
    let start = key.iter().position(u8::is_ascii_digit);
    let digits = key[start.ok_or(KeyError::NoNumber)?..]
        .iter()
        .take_while(|byte| byte.is_ascii_digit());
    Ok(digits.fold(0_u64, |number, digit| {
        number
            .saturating_mul(10)
            .saturating_add((digit - b'0').into())
    }))
}
