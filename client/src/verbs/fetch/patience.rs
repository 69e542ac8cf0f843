//! How long a caller waits for the loads of others. No I/O.
//!
//! It waits for two: the one that it finds, and one that replaces it. So a single failure costs
//! one more load in all, and a run of them costs a caller two loads and its own.

use std::time::Duration;

use tokio::time::Instant;

const LOADS_WAITED_FOR: usize = 2;

/// Tells one load of a key from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LoadId {
    /// The CAS of its placeholder or its claim.
    OnServer(u64),
    InProcess(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Wait {
        since: Instant,
        is_new: bool,
    },
    /// The load has had its lease, and one caller may start another.
    Overdue,
    /// The caller has waited enough, and loads whatever the others do.
    GiveUp,
}

#[derive(Default)]
pub(super) struct Patience {
    awaited: Vec<(LoadId, Instant)>,
    /// Loads of other keys that the caller's batch has run meanwhile.
    own_loads: usize,
    has_given_up: bool,
}

impl Patience {
    /// What to do about the load `id`, which began no later than `began`.
    pub fn judge(&mut self, id: LoadId, began: Instant, now: Instant, lease: Duration) -> Verdict {
        let known = self.awaited.iter().find(|(awaited, _)| *awaited == id);
        let (since, is_new) = known.map_or((began, true), |(_, since)| (*since, false));
        if self.has_given_up || (is_new && self.is_used_up()) {
            return Verdict::GiveUp;
        }
        if is_new {
            self.awaited.push((id, since));
        }
        match now < since + lease {
            true => Verdict::Wait { since, is_new },
            false => Verdict::Overdue,
        }
    }

    /// Whether it would wait for no further load.
    pub fn is_used_up(&self) -> bool {
        self.awaited.len() + self.own_loads >= LOADS_WAITED_FOR
    }

    pub fn give_up(&mut self) {
        self.has_given_up = true;
    }

    pub fn count_own_load(&mut self) {
        self.own_loads += 1;
    }

    pub fn has_waited(&self) -> bool {
        !self.awaited.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_secs(10);

    #[test]
    fn a_caller_waits_a_lease_each_for_two_loads() {
        let (mut patience, start) = (Patience::default(), Instant::now());
        let mut judge = |id, now| patience.judge(LoadId::OnServer(id), now, now, LEASE);
        let wait = |since, is_new| Verdict::Wait { since, is_new };
        assert_eq!(judge(1, start), wait(start, true));
        assert_eq!(judge(1, start + LEASE / 2), wait(start, false));
        assert_eq!(judge(1, start + LEASE), Verdict::Overdue);
        assert_eq!(judge(2, start + LEASE), wait(start + LEASE, true));
        assert_eq!(judge(3, start + LEASE), Verdict::GiveUp);
        assert_eq!(judge(2, start + LEASE * 2), Verdict::Overdue);
    }

    #[test]
    fn a_batch_counts_its_own_loads() {
        let (mut patience, now) = (Patience::default(), Instant::now());
        patience.judge(LoadId::OnServer(1), now, now, LEASE);
        patience.count_own_load();
        let verdict = patience.judge(LoadId::OnServer(2), now, now, LEASE);
        assert_eq!(verdict, Verdict::GiveUp);
    }
}
