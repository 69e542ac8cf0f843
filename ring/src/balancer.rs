//! Spreading calls over endpoints that all reach the same data.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::quoted;
use crate::layout::Slots;
use crate::{Error, MAX_WEIGHT};

/// How often source hash looks for a live endpoint before it gives way to round robin.
const SOURCE_HASH_TRIES: usize = 20;

/// How a [`Picker`] chooses. Never use one over shards: it does not look at keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Balancer {
    /// `round-robin`: each in turn.
    RoundRobin,
    /// `weighted-round-robin`: in proportion to weight, interleaved in nginx's order.
    WeightedRoundRobin,
    /// `random`: any, with equal chance.
    Random,
    /// `weighted-random`: any, with a chance in proportion to its weight.
    WeightedRandom,
    /// `least-connections`: the one with the fewest [`Pick`]s held; equals take turns.
    LeastConnections,
    /// `weighted-least-connections`: the one with the fewest [`Pick`]s held for its weight.
    WeightedLeastConnections,
    /// `source-hash`: the same one for a source address, as nginx's `ip_hash`. Uses weights.
    SourceHash,
}

impl Balancer {
    /// Every balancer.
    pub const ALL: &'static [Balancer] = &[
        Balancer::RoundRobin,
        Balancer::WeightedRoundRobin,
        Balancer::Random,
        Balancer::WeightedRandom,
        Balancer::LeastConnections,
        Balancer::WeightedLeastConnections,
        Balancer::SourceHash,
    ];

    fn name(self) -> &'static str {
        match self {
            Balancer::RoundRobin => "round-robin",
            Balancer::WeightedRoundRobin => "weighted-round-robin",
            Balancer::Random => "random",
            Balancer::WeightedRandom => "weighted-random",
            Balancer::LeastConnections => "least-connections",
            Balancer::WeightedLeastConnections => "weighted-least-connections",
            Balancer::SourceHash => "source-hash",
        }
    }

    pub(crate) fn is_weighted(self) -> bool {
        !matches!(
            self,
            Self::RoundRobin | Self::Random | Self::LeastConnections
        )
    }
}

impl FromStr for Balancer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL
            .iter()
            .find(|b| b.name().eq_ignore_ascii_case(text));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|b| b.name()).collect();
            Error::new(format!(
                "unknown balancer {}; choose from {}",
                quoted(text),
                names.join(", ")
            ))
        })
    }
}

impl fmt::Display for Balancer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A thread-safe choice among endpoints, which skips those marked down.
///
/// ```
/// use memshard_ring::{Balancer, Picker};
///
/// let picker = Picker::new(Balancer::WeightedRoundRobin, &[3, 2, 1])?;
/// let order: Vec<_> = (0..6).filter_map(|_| picker.pick(None)).map(|p| p.index()).collect();
/// assert_eq!(order, [0, 1, 0, 2, 1, 0]);
/// # Ok::<(), memshard_ring::Error>(())
/// ```
#[derive(Debug)]
pub struct Picker {
    balancer: Balancer,
    slots: Slots,
    members: Mutex<Vec<Member>>,
}

#[derive(Debug)]
struct Member {
    weight: i64,
    credit: i64,
    down: bool,
    /// Every [`Pick`] holds a clone, so the reference count is the count of connections.
    connections: Arc<()>,
}

impl Member {
    fn load(&self) -> Load {
        Load {
            open: Arc::strong_count(&self.connections) as i64 - 1,
            weight: self.weight,
        }
    }
}

#[derive(Clone, Copy)]
struct Load {
    open: i64,
    weight: i64,
}

impl Load {
    fn compare(&self, other: &Load) -> std::cmp::Ordering {
        (self.open * other.weight).cmp(&(other.open * self.weight))
    }
}

/// A chosen endpoint. It counts as one open connection until it is dropped.
#[derive(Debug)]
#[must_use = "the connection is counted only while the pick is held"]
pub struct Pick {
    index: usize,
    _connection: Arc<()>,
}

impl Pick {
    /// The endpoint's index in the weights given to [`Picker::new`].
    pub fn index(&self) -> usize {
        self.index
    }
}

impl Picker {
    /// A picker over one endpoint for each weight, all up. Unweighted balancers count each as 1.
    ///
    /// # Errors
    ///
    /// There is no weight, or one is 0 or above [`MAX_WEIGHT`].
    pub fn new(balancer: Balancer, weights: &[u32]) -> Result<Self, Error> {
        if weights.is_empty() {
            return Err(Error::new("a balancer needs at least one endpoint"));
        }
        if let Some(index) = weights.iter().position(|w| !(1..=MAX_WEIGHT).contains(w)) {
            return Err(Error::new(format!(
                "endpoint {index}: weight {} is not from 1 to {MAX_WEIGHT}",
                weights[index]
            )));
        }
        let member = |&weight: &u32| Member {
            weight: if balancer.is_weighted() {
                weight.into()
            } else {
                1
            },
            credit: 0,
            down: false,
            connections: Arc::new(()),
        };
        Ok(Self {
            balancer,
            slots: Slots::new(weights.iter().copied()),
            members: Mutex::new(weights.iter().map(member).collect()),
        })
    }

    /// Marks an endpoint down, or up again. An index past the last endpoint is ignored.
    pub fn set_down(&self, index: usize, down: bool) {
        if let Some(member) = self.members.lock().get_mut(index) {
            member.down = down;
        }
    }

    /// Chooses an endpoint; `None` if all are down.
    ///
    /// Only source hash reads `source`, and without one it goes round robin.
    pub fn pick(&self, source: Option<IpAddr>) -> Option<Pick> {
        let mut members = self.members.lock();
        let index = match self.balancer {
            Balancer::RoundRobin | Balancer::WeightedRoundRobin => in_turn(&mut members, |_| true),
            Balancer::Random | Balancer::WeightedRandom => at_random(&members),
            Balancer::LeastConnections | Balancer::WeightedLeastConnections => {
                least_loaded(&mut members)
            }
            Balancer::SourceHash => source
                .and_then(|source| self.by_source(&members, source))
                .or_else(|| in_turn(&mut members, |_| true)),
        }?;
        Some(Pick {
            index,
            _connection: Arc::clone(&members[index].connections),
        })
    }

    fn by_source(&self, members: &[Member], source: IpAddr) -> Option<usize> {
        let octets = match source.to_canonical() {
            IpAddr::V4(ip) => &ip.octets()[..3],
            IpAddr::V6(ip) => &ip.octets()[..],
        };
        let mut hash = 89;
        (0..SOURCE_HASH_TRIES).find_map(|_| {
            for &octet in octets {
                hash = (hash * 113 + u64::from(octet)) % 6271;
            }
            let index = self.slots.owner(hash);
            (!members[index].down).then_some(index)
        })
    }
}

/// nginx's smooth weighted round robin, among the live members that are `eligible`.
fn in_turn(members: &mut [Member], eligible: impl Fn(&Member) -> bool) -> Option<usize> {
    let mut total = 0;
    let mut best: Option<(usize, i64)> = None;
    for (index, member) in members.iter_mut().enumerate() {
        if member.down || !eligible(member) {
            continue;
        }
        member.credit += member.weight;
        total += member.weight;
        if best.is_none_or(|(_, credit)| member.credit > credit) {
            best = Some((index, member.credit));
        }
    }
    let (index, _) = best?;
    members[index].credit -= total;
    Some(index)
}

fn at_random(members: &[Member]) -> Option<usize> {
    let live_weight = |member: &Member| if member.down { 0 } else { member.weight };
    let total: i64 = members.iter().map(live_weight).sum();
    let mut ticket = (total > 0).then(|| fastrand::i64(0..total))?;
    members.iter().position(|member| {
        ticket -= live_weight(member);
        ticket < 0
    })
}

fn least_loaded(members: &mut [Member]) -> Option<usize> {
    let live = members.iter().filter(|member| !member.down);
    let least = live.map(Member::load).min_by(Load::compare)?;
    // Picks are dropped without the lock, so a load may have fallen below `least` by now.
    in_turn(members, |member| member.load().compare(&least).is_le())
}
