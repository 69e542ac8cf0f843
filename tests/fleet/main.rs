//! Several processes on one fleet: what docs/resizing.md promises them, and the bounds on its harm.
//!
//! A process is a client of its own, except in `across_processes`.

mod across_processes;
mod adding;
#[path = "../resize/common.rs"]
mod common;
mod cost;
mod damage;
mod failover;
mod flags;
mod identity;
mod missed_writes;
mod old_lists;
mod outages;
mod paused_clock;
mod removing;
mod rollbacks;
mod strangers;
mod support;
mod traffic;
