//! Time as memcached counts it: whole Unix seconds that never go back.

use std::time::{Duration, Instant, SystemTime};

/// A longer TTL is read as a Unix time.
const LONGEST_RELATIVE_TTL: u64 = 30 * 24 * 60 * 60;

/// Keeps sums of times far from overflow, however far the clock is advanced.
const FURTHEST_ADVANCE: Duration = Duration::from_secs(1 << 40);

pub(crate) struct Clock {
    started: Instant,
    started_unix: u64,
    advanced: Duration,
}

impl Clock {
    pub fn new() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            started: Instant::now(),
            started_unix: since_epoch.as_secs(),
            advanced: Duration::ZERO,
        }
    }

    pub fn now(&self) -> u64 {
        self.started_unix + (self.started.elapsed() + self.advanced).as_secs()
    }

    pub fn advance(&mut self, by: Duration) {
        self.advanced = self.advanced.saturating_add(by).min(FURTHEST_ADVANCE);
    }
}

/// When something given this TTL expires; `None` is never.
pub(crate) fn expiry(ttl: i32, now: u64) -> Option<u64> {
    match u64::try_from(ttl) {
        Ok(0) => None,
        Ok(seconds @ ..=LONGEST_RELATIVE_TTL) => Some(now + seconds),
        Ok(unix_time) => Some(unix_time),
        Err(_) => Some(0),
    }
}
