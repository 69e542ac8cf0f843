//! Changing the servers: no leftovers by default, no lost hits with handover, and draining.

mod aliases;
mod drain;
mod failures;
mod handover;
mod leftovers;
mod load;
mod model;
mod races;
mod rollout;
mod support;
