//! Changing the servers: no lost hits with handover, no leftovers without, and draining.

mod aliases;
mod common;
mod drain;
mod failures;
mod handover;
mod leftovers;
mod load;
mod model;
mod races;
mod rollout;
mod support;
