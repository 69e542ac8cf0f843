//! The times that every process of a fleet must agree on. They are part of the roster's format.
//!
//! Each wait is longer than the lease that it outlasts, so no clocks are ever compared.

use std::time::Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// How often the roster is read while nothing is under way.
pub(crate) const POLL: Duration = millis(1000);
/// How long after a poll began its roster may be used.
pub(crate) const LEASE: Duration = millis(2000);
/// How long a proposal or an announcement stands before the next stage.
pub(crate) const WAIT: Duration = millis(2500);
/// The same for a process that reaches fewer than half of its servers.
pub(crate) const LONG_WAIT: Duration = millis(10_000);

/// How old a poll may be when a call begins on a key that is about to move.
pub(crate) const SHORT_LEASE_AT_START: Duration = millis(100);
/// And when that call ends.
pub(crate) const SHORT_LEASE: Duration = millis(380);
/// How long such keys are frozen before the new layout is in force.
pub(crate) const FREEZE: Duration = millis(400);

/// How long a poll waits for a slow server, when the others' answers are too few.
pub(crate) const PATIENCE: Duration = millis(500);
