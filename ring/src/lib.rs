//! Decides which memcached server holds a key. No I/O, no runtime.
//!
//! ```
//! use memshard_ring::{Placement, Scheme, parse_servers};
//!
//! let servers = parse_servers(["cache1, cache2, cache3:11211:2"])?;
//! let placement = Placement::new(Scheme::Ring, servers)?;
//! let owner = &placement.servers()[placement.owner(b"user:42")?];
//! println!("user:42 lives on {}", owner.id());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! - [`parse_servers`] reads lists of [`Server`]s.
//! - [`Placement`] maps keys to servers by a [`Scheme`]: this crate's own ring, that of
//!   another client, a [`RouteTable`] or a [`CustomScheme`].
//! - [`Plan`] tells how even two placements are and what moves between them.
//! - [`Picker`] spreads calls over endpoints that all reach the same data.

mod address;
mod balancer;
mod error;
mod fingerprint;
mod hash;
mod hash_tag;
mod layout;
mod list;
mod placement;
mod plan;
mod route_table;
mod scheme;
mod server;

pub use address::{Address, DEFAULT_PORT, Endpoint, MAX_WEIGHT};
pub use balancer::{Balancer, Pick, Picker};
pub use error::{Error, KeyError};
pub use fingerprint::Fingerprint;
pub use hash_tag::HashTag;
pub use list::{MAX_SERVERS, parse_servers};
pub use placement::Placement;
pub use plan::{Flow, Plan, Share, Tally};
pub use route_table::{RouteBy, RouteTable};
pub use scheme::{CustomScheme, Locator, Scheme};
pub use server::Server;
