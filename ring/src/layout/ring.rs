//! The default scheme. It is a stored format, specified in docs/placement.md: any change to
//! the numbers here would move users' keys.

use xxhash_rust::xxh3::xxh3_64;

use super::{Owner, ranked_by, total_weight};
use crate::Server;

const POSITION_BITS: u32 = 18;
const POSITIONS: usize = 1 << POSITION_BITS;
const NODES_PER_WEIGHT: u64 = 16_384;
/// A node's offset inside its position is a fraction with this many bits.
const FRACTION_BITS: u32 = 28;
/// Every offset is below this.
const OFFSET_LIMIT: u64 = NODES_PER_WEIGHT << FRACTION_BITS;

/// About how many nodes are placed between looks at whether the ring is settled.
const NODES_PER_ROUND: u64 = 2 * POSITIONS as u64;
const VACANT: u64 = u64::MAX;

/// The owner of every position, so that a lookup is one hash and one load.
pub(crate) struct Ring {
    owners: Box<[Owner; POSITIONS]>,
}

impl Ring {
    pub(super) fn new(servers: &[Server]) -> Self {
        let by_id = ranked_by(servers.len(), |index| servers[index].id());
        let ranked: Vec<_> = by_id.iter().map(|&i| &servers[usize::from(i)]).collect();
        let firsts = first_nodes(&ranked, total_weight(servers));

        // Positions after the last node wrap round to the first.
        let mut next = firsts.iter().copied().find(|&node| node != VACANT);
        let mut owners = vec![0; POSITIONS];
        for (owner, &node) in owners.iter_mut().zip(&firsts).rev() {
            next = if node == VACANT { next } else { Some(node) };
            *owner = by_id[usize::from(next.unwrap_or(0) as Owner)];
        }
        let owners = owners.try_into().expect("one owner for each position");
        Self { owners }
    }

    #[inline(always)]
    pub(super) fn owner(&self, key: &[u8]) -> usize {
        self.owners[position(xxh3_64(key))].into()
    }

    pub(super) fn arcs(&self) -> impl Iterator<Item = (Owner, f64)> {
        let length = 1.0 / POSITIONS as f64;
        self.owners.iter().map(move |&owner| (owner, length))
    }
}

#[inline]
fn position(hash: u64) -> usize {
    (hash >> (u64::BITS - POSITION_BITS)) as usize
}

/// The first node in each position, as its offset followed by its server's rank.
///
/// A server's offsets grow with the node number, so nodes are placed in rounds of rising
/// offset. Once every position holds a node below the round's bound, no later node can win.
/// That takes about four million nodes, however many the weights call for.
fn first_nodes(servers: &[&Server], total_weight: u64) -> Vec<u64> {
    let mut firsts = vec![VACANT; POSITIONS];
    let step = (NODES_PER_ROUND << FRACTION_BITS) / total_weight;
    let mut reached = 0;
    while reached < OFFSET_LIMIT && firsts.iter().any(|&node| node >> Owner::BITS >= reached) {
        let bound = (reached + step).min(OFFSET_LIMIT);
        for (rank, server) in (0..).zip(servers) {
            let seed = xxh3_64(server.id().as_bytes());
            let weight = u64::from(server.weight());
            let nodes_below = |offset: u64| (offset * weight).div_ceil(1 << FRACTION_BITS);
            for number in nodes_below(reached)..nodes_below(bound) {
                let random = splitmix64(seed, number);
                let fraction = random & ((1 << FRACTION_BITS) - 1);
                let offset = ((number << FRACTION_BITS) | fraction) / weight;
                let first = &mut firsts[position(random)];
                *first = (*first).min((offset << Owner::BITS) | rank);
            }
        }
        reached = bound;
    }
    firsts
}

/// Output `number`, counted from 0, of the SplitMix64 generator.
fn splitmix64(seed: u64, number: u64) -> u64 {
    let z = seed.wrapping_add((number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
