//! A table with `weight` slots for each entry, in list order.

/// Stores only where each entry's slots end, so large weights cost nothing.
#[derive(Debug)]
pub(crate) struct Slots {
    ends: Vec<u64>,
    total: u64,
}

impl Slots {
    /// There must be at least one weight, and none of zero.
    pub(crate) fn new(weights: impl IntoIterator<Item = u32>) -> Self {
        let mut total = 0;
        let ends = weights.into_iter().map(|weight| {
            total += u64::from(weight);
            total
        });
        Self {
            ends: ends.collect(),
            total,
        }
    }

    /// The entry that has slot `hash` modulo the table's length.
    pub(crate) fn owner(&self, hash: u64) -> usize {
        let slot = hash % self.total;
        if self.total == self.ends.len() as u64 {
            return slot as usize;
        }
        self.ends.partition_point(|&end| end <= slot)
    }

    pub(super) fn shares(&self) -> Vec<f64> {
        let starts = [0].iter().chain(&self.ends);
        let share = |(start, end)| (end - start) as f64 / self.total as f64;
        starts
            .copied()
            .zip(self.ends.iter().copied())
            .map(share)
            .collect()
    }
}
