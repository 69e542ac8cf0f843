//! The sorted ring of 32-bit points that the other clients' schemes share.

use super::{HASH_SPACE, KeyHash, Owner};

/// Caps the bucket index at 4 MB.
const MAX_BUCKET_BITS: u32 = 20;

#[derive(Clone, Copy)]
struct Point {
    value: u32,
    owner: Owner,
}

/// A key belongs to the first point at or above its hash, else to the lowest point.
pub(crate) struct Continuum {
    hash: KeyHash,
    /// Ascending. The last is the lowest point again, at `u32::MAX`, so no search wraps.
    points: Vec<Point>,
    /// For each value of a hash's top bits, where in `points` its search starts.
    buckets: Vec<u32>,
    shift: u32,
    collision_winners: Vec<Owner>,
}

impl Continuum {
    /// `precedence` lists the servers so that, of two with the same point, the earlier keeps it.
    pub(super) fn new<P: IntoIterator<Item = u32>>(
        hash: KeyHash,
        precedence: &[Owner],
        points_of: impl Fn(usize) -> P,
    ) -> Self {
        // Until they are sorted, points carry their server's rank in place of its index.
        let mut points = Vec::new();
        for (owner, &server) in (0..).zip(precedence) {
            let values = points_of(server.into()).into_iter();
            points.extend(values.map(|value| Point { value, owner }));
        }
        points.sort_unstable_by_key(|p| (u64::from(p.value) << Owner::BITS) | u64::from(p.owner));
        for point in &mut points {
            point.owner = precedence[usize::from(point.owner)];
        }

        let collision_winners = points
            .chunk_by(|a, b| a.value == b.value)
            .filter(|rivals| rivals.iter().any(|point| point.owner != rivals[0].owner))
            .map(|rivals| rivals[0].owner)
            .collect();
        points.dedup_by_key(|point| point.value);
        points.push(Point {
            value: u32::MAX,
            owner: points.first().map_or(0, |lowest| lowest.owner),
        });
        points.shrink_to_fit();

        // With several buckets a point, most searches end at their first comparison.
        let bits = (points.len().ilog2() + 3).min(MAX_BUCKET_BITS);
        let shift = u32::BITS - bits;
        let mut buckets = Vec::with_capacity(1 << bits);
        for (index, point) in (0..).zip(&points) {
            buckets.resize((point.value >> shift) as usize + 1, index);
        }
        Self {
            hash,
            points,
            buckets,
            shift,
            collision_winners,
        }
    }

    pub(super) fn owner(&self, key: &[u8]) -> usize {
        let hash = (self.hash)(key);
        let mut index = self.buckets[(hash >> self.shift) as usize] as usize;
        while self.points[index].value < hash {
            index += 1;
        }
        self.points[index].owner.into()
    }

    pub(super) fn arcs(&self) -> impl Iterator<Item = (Owner, f64)> {
        self.points.iter().scan(-1.0, |previous, point| {
            let end = f64::from(point.value);
            let start = std::mem::replace(previous, end);
            Some((point.owner, (end - start) / HASH_SPACE))
        })
    }

    /// The server that kept each point which several servers produced.
    pub(super) fn collision_winners(&self) -> impl Iterator<Item = usize> {
        self.collision_winners.iter().map(|&owner| owner.into())
    }
}
