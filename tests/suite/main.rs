//! The integration tests: one binary, with a module for each topic.

mod balancers;
mod batches;
mod common;
mod compatibility;
mod fetch;
mod fetch_answers;
mod fetch_many;
mod fetch_waits;
mod freshness;
mod harness;
mod hashed_keys;
mod hit_rate;
mod invalidation;
mod keys;
mod lifetimes;
mod locks;
mod membership;
mod observing;
mod placeholders;
mod placement;
mod read_modify_write;
mod sizes;
mod stub;
mod surface;
mod values;
mod verbs;
