//! How even two placements are, and which keys move between them.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, KeyError, Placement, RouteBy, Scheme, Server};

/// Enough to put the moved fraction within about 0.2 percentage points.
const SAMPLE_KEYS: u64 = 250_000;

/// What a change from one placement to another does. All fractions are from 0 to 1.
///
/// A server stays the same if it keeps an address, whatever its name: that is where its data is.
///
/// ```
/// use memshard_ring::{Placement, Plan, Scheme, parse_servers};
///
/// let from = Placement::new(Scheme::Ring, parse_servers(["a b c"])?)?;
/// let to = Placement::new(Scheme::Ring, parse_servers(["a b c d"])?)?;
/// let plan = Plan::estimate(&from, &to)?;
/// assert!((plan.moved - 0.25).abs() < 0.01);
/// assert!(plan.flows.iter().all(|flow| to.servers()[flow.to].id() == "d:11211"));
/// # Ok::<(), memshard_ring::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The number of keys compared.
    pub keys: u64,
    /// The share of each server of the first placement.
    pub before: Vec<Share>,
    /// The share of each server of the second placement.
    pub after: Vec<Share>,
    /// For each server of the first placement, its index in the second if it stays.
    pub successors: Vec<Option<usize>>,
    /// The fraction of keys that change server, and so miss after the change.
    pub moved: f64,
    /// The least that must move between two placements that follow the weights exactly.
    pub ideal_moved: f64,
    /// Where the moving keys go, the largest flow first.
    pub flows: Vec<Flow>,
}

/// One server's part of the keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Share {
    /// The fraction that it gets.
    pub actual: f64,
    /// The fraction that its weight calls for.
    pub ideal: f64,
}

impl Share {
    /// How far it is from its weight's share: 0.05 is 5% too many keys, -0.05 is 5% too few.
    pub fn deviation(&self) -> f64 {
        self.actual / self.ideal - 1.0
    }
}

/// The keys that move from one server to another.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Flow {
    /// An index into the first placement's servers.
    pub from: usize,
    /// An index into the second placement's servers.
    pub to: usize,
    /// These keys as a fraction of all keys.
    pub fraction: f64,
}

impl Plan {
    /// The plan for evenly hashed keys. For real keys, use a [`Tally`].
    ///
    /// Shares are exact where [`Placement::shares`] knows them. Movement is measured on a fixed
    /// sample, so the result is the same every time.
    ///
    /// # Errors
    ///
    /// A placement goes by the keys' numbers, or a custom scheme refuses a sample key.
    pub fn estimate(from: &Placement, to: &Placement) -> Result<Self, Error> {
        let by_number = |p: &Placement| matches!(p.scheme(), Scheme::Ranges(t) if t.route_by() == RouteBy::Number);
        if by_number(from) || by_number(to) {
            return Err(Error::new(
                "a route table by number can only be planned with real keys",
            ));
        }
        let mut tally = Tally::new(from, to);
        for number in 0..SAMPLE_KEYS {
            // Scrambled, because weak hashes spread consecutive numbers unevenly.
            let key = format!("{:016x}", xxh3_64(&number.to_le_bytes()));
            tally.add(key.as_bytes()).map_err(|error| {
                Error::new(format!(
                    "this change can only be planned with real keys: {error}"
                ))
            })?;
        }
        let mut plan = tally.plan();
        for (placement, shares) in [(from, &mut plan.before), (to, &mut plan.after)] {
            if let Some(exact) = placement.shares() {
                *shares = against_weights(placement.servers(), exact);
            }
        }
        Ok(plan)
    }

    /// The fraction of hits that survive the change when nothing is handed over.
    pub fn hit_rate(&self) -> f64 {
        1.0 - self.moved
    }
}

/// Counts where two placements put a stream of keys, without keeping the keys.
#[derive(Debug)]
pub struct Tally<'a> {
    from: &'a Placement,
    to: &'a Placement,
    keys_by_owners: HashMap<(usize, usize), u64>,
}

impl<'a> Tally<'a> {
    /// An empty tally of the change from `from` to `to`.
    pub fn new(from: &'a Placement, to: &'a Placement) -> Self {
        Self {
            from,
            to,
            keys_by_owners: HashMap::new(),
        }
    }

    /// Counts one key. A key added twice counts twice, so an access log weighs by traffic.
    ///
    /// # Errors
    ///
    /// One of the placements has no server for the key, which is then not counted.
    pub fn add(&mut self, key: &[u8]) -> Result<(), KeyError> {
        let owners = (self.from.owner(key)?, self.to.owner(key)?);
        *self.keys_by_owners.entry(owners).or_default() += 1;
        Ok(())
    }

    /// The plan for the keys so far. With none, every share is 0 and nothing moves.
    pub fn plan(&self) -> Plan {
        let (old, new) = (self.from.servers(), self.to.servers());
        let successors = successors(old, new);
        let (mut before, mut after) = (vec![0; old.len()], vec![0; new.len()]);
        let mut moves = Vec::new();
        for (&(from, to), &count) in &self.keys_by_owners {
            before[from] += count;
            after[to] += count;
            if successors[from] != Some(to) {
                moves.push((from, to, count));
            }
        }
        moves.sort_unstable_by_key(|&(from, to, count)| (std::cmp::Reverse(count), from, to));

        let keys: u64 = before.iter().sum();
        let fraction = |count: u64| count as f64 / keys.max(1) as f64;
        let before = against_weights(old, before.into_iter().map(fraction));
        let after = against_weights(new, after.into_iter().map(fraction));
        let must_leave = |(share, successor): (&Share, &Option<usize>)| {
            (share.ideal - successor.map_or(0.0, |index| after[index].ideal)).max(0.0)
        };
        let flow = |&(from, to, count): &(usize, usize, u64)| Flow {
            from,
            to,
            fraction: fraction(count),
        };
        Plan {
            keys,
            moved: fraction(moves.iter().map(|&(.., count)| count).sum()),
            ideal_moved: before.iter().zip(&successors).map(must_leave).sum(),
            flows: moves.iter().map(flow).collect(),
            before,
            after,
            successors,
        }
    }
}

fn against_weights(servers: &[Server], actual: impl IntoIterator<Item = f64>) -> Vec<Share> {
    let weights = servers.iter().map(|server| f64::from(server.weight()));
    let total: f64 = weights.clone().sum();
    let share = |(weight, actual)| Share {
        actual,
        ideal: weight / total,
    };
    weights.zip(actual).map(share).collect()
}

fn successors(old: &[Server], new: &[Server]) -> Vec<Option<usize>> {
    let mut by_address = HashMap::new();
    for (index, server) in new.iter().enumerate() {
        by_address.extend(
            server
                .endpoints()
                .iter()
                .map(|e| (e.address.canonical(), index)),
        );
    }
    let successor = |server: &Server| {
        let mut addresses = server.endpoints().iter().map(|e| e.address.canonical());
        addresses.find_map(|address| by_address.get(&address).copied())
    };
    old.iter().map(successor).collect()
}
