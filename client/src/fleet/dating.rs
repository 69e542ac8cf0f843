//! Telling under which layout an item was written.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use crate::wire::Token;

/// The flags below a stamp, which are the application's.
pub(crate) const VALUE_FLAGS: u32 = 0xFFFF;
/// Zero is no stamp, so there are this many.
const STAMPS: u64 = 0xFFFF;

/// In an owned fleet, the upper 16 bits of an item's flags say it. Layout 0 has no stamp.
#[derive(Clone, Copy)]
pub(super) struct Stamps {
    pub offset: u16,
    /// The highest number that a layout can have yet.
    pub latest: u64,
}

impl Stamps {
    /// The flags that mark an item as written under layout `number`.
    pub fn flags(self, number: u64) -> u32 {
        match number {
            0 => 0,
            _ => (1 + ((u64::from(self.offset) + number) % STAMPS) as u32) << 16,
        }
    }

    /// The latest layout whose stamp is in `flags`, if any has it.
    #[inline]
    pub fn layout(self, flags: u32) -> Option<u64> {
        let Some(stamp) = u64::from(flags >> 16).checked_sub(1) else {
            return Some(0);
        };
        let age = (u64::from(self.offset) + self.latest + STAMPS - stamp) % STAMPS;
        self.latest.checked_sub(age).filter(|number| *number > 0)
    }
}

/// A reading of a server's CAS counter, or `None` if it has no counter.
pub(crate) type Cutoff = Option<Token>;

/// In a shared fleet the flags are not ours to use. So each server's CAS counter is read at each
/// change, or before the server's first use after it, and an item with a higher CAS is newer.
#[derive(Default)]
pub(crate) struct Cutoffs(BTreeMap<u64, Arc<OnceLock<Cutoff>>>);

impl Cutoffs {
    /// For a server that is in the layouts that `has_layout` accepts, and in `number`.
    pub fn extended(&self, number: u64, has_layout: impl Fn(u64) -> bool) -> Cutoffs {
        let mut cutoffs = self.0.clone();
        cutoffs.retain(|number, _| has_layout(*number));
        cutoffs.insert(number, Arc::default());
        Cutoffs(cutoffs)
    }

    /// Whether the latest reading has yet to be taken.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.0
            .values()
            .next_back()
            .is_some_and(|it| it.get().is_none())
    }

    /// The first reading stands.
    pub fn set(&self, reading: Cutoff) {
        if let Some(latest) = self.0.values().next_back() {
            latest.get_or_init(|| reading);
        }
    }

    /// The latest layout that began before the item with `token` was written. A restart empties
    /// the server, so any item of a later run is newer than the reading.
    #[inline]
    pub fn layout(&self, token: Token) -> u64 {
        let is_older = |cutoff: &Cutoff| {
            cutoff.is_none_or(|cutoff| cutoff.origin != token.origin || cutoff.cas < token.cas)
        };
        let mut readings = self.0.iter().rev();
        let passed = readings.find(|(_, cutoff)| cutoff.get().is_some_and(is_older));
        passed.map_or(0, |(number, _)| *number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stamps_are_frozen() {
        let stamps = Stamps {
            offset: 65_533,
            latest: 3,
        };
        let flags = [0, 1, 2, 3].map(|number| stamps.flags(number));
        assert_eq!(flags, [0, 0xFFFF_0000, 0x0001_0000, 0x0002_0000]);
        assert_eq!(
            flags.map(|flags| stamps.layout(flags | 0x8001)),
            [0, 1, 2, 3].map(Some)
        );
        for foreign in [0x0003_0000, 0xFFFE_0000, 0x8000_0000] {
            assert_eq!(stamps.layout(foreign), None);
        }
    }

    #[test]
    fn a_stamp_that_has_come_round_means_the_latest_layout() {
        let stamps = Stamps {
            offset: 9,
            latest: 70_000,
        };
        assert_eq!(stamps.layout(stamps.flags(5)), Some(5 + STAMPS));
    }
}
