//! The operator's table for the `ranges` scheme, and its text.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use crate::Error;
use crate::address::decimal;
use crate::error::quoted;
use crate::list::{for_each_line, is_separator};

/// What a [`RouteTable`] takes from a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RouteBy {
    /// The first run of decimal digits in the key, or in its hash tag.
    Number,
    /// The key's CRC-32, from 0 to 4294967295.
    Hash,
}

impl RouteBy {
    fn highest(self) -> u64 {
        match self {
            RouteBy::Number => u64::MAX,
            RouteBy::Hash => u32::MAX.into(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            RouteBy::Number => "number",
            RouteBy::Hash => "hash",
        }
    }
}

/// Ranges of a key's number or hash, each assigned to a server by its id.
///
/// As text it is `number:` or `hash:`, then `FIRST-LAST=SERVER` for each range. Both ends are
/// included, and the last range may leave out `LAST`.
///
/// ```
/// use memshard_ring::{RouteBy, RouteTable};
///
/// let table = RouteTable::new(RouteBy::Number, [(0..=999, "a"), (1000..=u64::MAX, "b")])?;
/// assert_eq!(table, "number:0-999=a,1000-=b".parse()?);
/// # Ok::<(), memshard_ring::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteTable {
    by: RouteBy,
    /// Never empty; ascending, each starting right after the one before.
    routes: Arc<[Route]>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) server: String,
}

impl RouteTable {
    /// A table of these ranges, given in any order.
    ///
    /// # Errors
    ///
    /// No range, an empty range, an overlap or a gap. Ranges of the hash must cover all of it.
    pub fn new<S: Into<String>>(
        by: RouteBy,
        ranges: impl IntoIterator<Item = (RangeInclusive<u64>, S)>,
    ) -> Result<Self, Error> {
        let mut routes: Vec<_> = ranges
            .into_iter()
            .map(|(range, server)| Route {
                first: *range.start(),
                last: *range.end(),
                server: server.into(),
            })
            .collect();
        routes.sort_by_key(|route| route.first);
        check(by, &routes).map_err(|problem| Error::new(format!("route table: {problem}")))?;
        // The order of the ranges and a split in one server's range change nothing.
        routes.dedup_by(|next, kept| {
            let same_server = next.server == kept.server;
            if same_server {
                kept.last = next.last;
            }
            same_server
        });
        Ok(Self {
            by,
            routes: routes.into(),
        })
    }

    /// What the table takes from a key.
    pub fn route_by(&self) -> RouteBy {
        self.by
    }

    pub(crate) fn routes(&self) -> &[Route] {
        &self.routes
    }
}

fn check(by: RouteBy, routes: &[Route]) -> Result<(), String> {
    let show = |route: &Route| quoted(&route.text(by));
    let (Some(lowest), Some(highest)) = (routes.first(), routes.last()) else {
        return Err("it has no ranges; write, for example, ranges:number:0-999=a,1000-=b".into());
    };
    for route in routes {
        if route.first > route.last {
            return Err(format!("{} ends before it starts", show(route)));
        }
        if route.last > by.highest() {
            return Err(format!("{} goes past {}", show(route), by.highest()));
        }
    }
    for (lower, upper) in routes.iter().zip(&routes[1..]) {
        if upper.first <= lower.last {
            return Err(format!("{} overlaps {}", show(lower), show(upper)));
        }
        if upper.first - 1 > lower.last {
            let gap = format!("{}-{}", lower.last + 1, upper.first - 1);
            return Err(format!(
                "gap {gap} between {} and {}",
                show(lower),
                show(upper)
            ));
        }
    }
    if by == RouteBy::Hash && lowest.first > 0 {
        return Err(format!(
            "gap 0-{} before {}",
            lowest.first - 1,
            show(lowest)
        ));
    }
    if by == RouteBy::Hash && highest.last < by.highest() {
        let gap = format!("{}-{}", highest.last + 1, by.highest());
        return Err(format!("gap {gap} after {}", show(highest)));
    }
    Ok(())
}

impl Route {
    pub(crate) fn text(&self, by: RouteBy) -> String {
        if self.last == by.highest() {
            format!("{}-={}", self.first, self.server)
        } else {
            format!("{}-{}={}", self.first, self.last, self.server)
        }
    }
}

fn parse_route(text: &str, by: RouteBy) -> Option<(RangeInclusive<u64>, String)> {
    let (range, server) = text.split_once('=')?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let last = match last {
        "" => by.highest(),
        digits => decimal(digits)?,
    };
    let first = decimal(first)?;
    (!server.is_empty()).then(|| (first..=last, server.into()))
}

impl FromStr for RouteTable {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut by = RouteBy::Number;
        let mut ranges = Vec::new();
        for_each_line(text, |mut line| {
            if ranges.is_empty() {
                (by, line) = match line.trim_start().split_once(':') {
                    Some(("hash", rest)) => (RouteBy::Hash, rest),
                    Some(("number", rest)) => (RouteBy::Number, rest),
                    _ => (by, line),
                };
            }
            for entry in line.split(is_separator).filter(|entry| !entry.is_empty()) {
                ranges.push(parse_route(entry, by).ok_or_else(|| {
                    Error::new(format!(
                        "route table: {} is not FIRST-LAST=SERVER",
                        quoted(entry)
                    ))
                })?);
            }
            Ok(())
        })?;
        Self::new(by, ranges)
    }
}

impl fmt::Display for RouteTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routes: Vec<_> = self.routes.iter().map(|r| r.text(self.by)).collect();
        write!(f, "{}:{}", self.by.name(), routes.join(","))
    }
}
