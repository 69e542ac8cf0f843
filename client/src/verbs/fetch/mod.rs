//! Get or load, with one load however many callers miss.
//!
//! `one` and `many` are the verbs. They drive a `Loading`, which asks and waits (`loading`), runs
//! the loader (`watching`) and stores (`filling`). `slot` makes the decisions for each key.

mod enclosing;
mod error;
mod events;
mod filling;
mod freshness;
mod loaded;
mod loading;
mod many;
mod notes;
mod one;
mod patience;
mod running_loads;
mod sightings;
mod slot;
mod watching;

pub use error::FetchError;
pub use freshness::Freshness;
pub use loaded::Loaded;
pub(crate) use running_loads::RunningLoads;
