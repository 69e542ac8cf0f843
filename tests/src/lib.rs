//! The harness of the integration tests and the benchmarks.
//!
//! Every server listens on a free loopback port or a Unix socket, and stops when its handle is
//! dropped. Setting something up panics on failure, with a message that names the cause.

mod backend;
mod client;
#[cfg(doctest)]
mod docs;
mod memcached;
mod net;
mod process;
mod raw;
mod relay;
mod trace;
mod twemproxy;
mod wait;

pub use backend::{Backend, Fleet, ServerOptions, TestServer};
pub use client::{
    HOUR, connect, count_hits, keys, keys_on, owner, patient, store_all, until_state,
};
pub use memcached::{Memcached, MemcachedBuilder};
pub use net::ReservedPort;
pub use raw::RawConnection;
pub use relay::Relay;
pub use trace::Trace;
pub use twemproxy::{Twemproxy, TwemproxyBuilder};
pub use wait::{eventually, in_time};
