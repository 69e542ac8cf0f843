//! The lookup structure behind each scheme.

mod continuum;
mod labels;
mod other_rings;
mod ranges;
mod rendezvous;
mod ring;
mod slots;

use self::continuum::Continuum;
use self::ranges::Ranges;
use self::rendezvous::Rendezvous;
use self::ring::Ring;
pub(crate) use self::slots::Slots;
use crate::{Error, KeyError, Locator, Scheme, Server, hash};

/// An index into the server list; [`crate::MAX_SERVERS`] keeps it small.
type Owner = u16;

pub(crate) type KeyHash = fn(&[u8]) -> u32;

/// How many values a 32-bit hash has.
const HASH_SPACE: f64 = (1_u64 << 32) as f64;

pub(crate) enum Layout {
    Ring(Ring),
    Continuum(Continuum),
    Modulo(KeyHash, Slots),
    Rendezvous(Rendezvous),
    Ranges(Ranges),
    Custom(Locator, usize),
}

impl Layout {
    pub(crate) fn new(scheme: &Scheme, servers: &[Server]) -> Result<Self, Error> {
        use other_rings as rings;
        let weights = servers.iter().map(Server::weight);
        let ring = match scheme {
            Scheme::Ring => return Ok(Self::Ring(Ring::new(servers))),
            Scheme::Modulo => return Ok(Self::Modulo(crc32fast::hash, Slots::new(weights))),
            Scheme::LibmemcachedModulo => {
                let slots = Slots::new(weights.map(|_| 1));
                return Ok(Self::Modulo(hash::one_at_a_time, slots));
            }
            Scheme::Pymemcache => return Rendezvous::new(servers).map(Self::Rendezvous),
            Scheme::Ranges(table) => return Ranges::new(table, servers).map(Self::Ranges),
            Scheme::Custom(custom) => {
                return Ok(Self::Custom(custom.build(servers)?, servers.len()));
            }
            Scheme::Ketama => rings::ketama(servers, hash::md5),
            Scheme::LibmemcachedConsistent => rings::libmemcached_consistent(servers),
            Scheme::Twemproxy => rings::twemproxy(servers, hash::twemproxy_fnv),
            Scheme::TwemproxyMd5 => rings::twemproxy(servers, hash::md5),
            Scheme::Spymemcached => rings::spymemcached(servers),
            Scheme::Nginx => rings::nginx(servers),
            Scheme::Dalli => rings::dalli(servers),
            Scheme::Md5Ring => rings::md5_ring(servers),
            Scheme::IpRing => rings::ip_ring(servers),
        };
        ring.map(Self::Continuum)
    }

    /// A call would be a large part of the default scheme's lookup, so that one is inlined.
    #[inline(always)]
    pub(crate) fn owner(&self, key: &[u8]) -> Result<usize, KeyError> {
        match self {
            Self::Ring(ring) => Ok(ring.owner(key)),
            _ => self.owner_by_any_scheme(key),
        }
    }

    fn owner_by_any_scheme(&self, key: &[u8]) -> Result<usize, KeyError> {
        match self {
            Self::Ring(ring) => Ok(ring.owner(key)),
            Self::Continuum(continuum) => Ok(continuum.owner(key)),
            Self::Modulo(hash, slots) => Ok(slots.owner(hash(key).into())),
            Self::Rendezvous(rendezvous) => Ok(rendezvous.owner(key)),
            Self::Ranges(ranges) => ranges.owner(key),
            Self::Custom(locate, servers) => match locate(key)? {
                index if index < *servers => Ok(index),
                _ => Err(KeyError::Refused),
            },
        }
    }

    /// Each server's fraction of the hash values, where the layout alone tells it.
    pub(crate) fn shares(&self, servers: usize) -> Option<Vec<f64>> {
        match self {
            Self::Ring(ring) => Some(sum_by_owner(servers, ring.arcs())),
            Self::Continuum(continuum) => Some(sum_by_owner(servers, continuum.arcs())),
            Self::Modulo(_, slots) => Some(slots.shares()),
            Self::Rendezvous(_) => Some(vec![1.0 / servers as f64; servers]),
            Self::Ranges(ranges) => Some(sum_by_owner(servers, ranges.arcs()?)),
            Self::Custom(..) => None,
        }
    }

    /// All that the order of the list decided, as a sequence of servers.
    pub(crate) fn decided_by_order(&self, servers: usize) -> Vec<usize> {
        match self {
            Self::Ring(_) | Self::Rendezvous(_) | Self::Ranges(_) => Vec::new(),
            Self::Continuum(continuum) => continuum.collision_winners().collect(),
            Self::Modulo(..) | Self::Custom(..) => (0..servers).collect(),
        }
    }
}

fn sum_by_owner(servers: usize, arcs: impl Iterator<Item = (Owner, f64)>) -> Vec<f64> {
    let mut shares = vec![0.0; servers];
    for (owner, length) in arcs {
        shares[usize::from(owner)] += length;
    }
    shares
}

fn total_weight(servers: &[Server]) -> u64 {
    servers.iter().map(|s| u64::from(s.weight())).sum()
}

/// The indices of `count` servers, sorted by `key`.
fn ranked_by<K: Ord>(count: usize, key: impl Fn(usize) -> K) -> Vec<Owner> {
    let mut order: Vec<Owner> = (0..).take(count).collect();
    order.sort_by_key(|&owner| key(owner.into()));
    order
}
