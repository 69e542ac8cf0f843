//! A sharding memcached client for tokio.
//!
//! It maps each key to one of several servers, batches concurrent calls by itself, never serves
//! a value that it was told to replace, and keeps its hits when the servers change, across all
//! the processes of an application.
//!
//! ```
//! use memshard::{Client, Ttl};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let stubs = memshard_stub::Cluster::start(2).await?;
//! # let servers = stubs.addresses();
//! # async fn render() -> std::io::Result<String> { Ok("<h1>Hello</h1>".into()) }
//! let cache = Client::connect(servers).await?;
//! cache.set("greeting", "hello", Ttl::secs(60)).await?;
//! let greeting: Option<String> = cache.get("greeting").await?;
//! let page: String = cache.fetch("page", Ttl::secs(60), || async { render().await }).await?;
//! # assert_eq!((greeting.unwrap().len(), page.len()), (5, 14));
//! # Ok(()) }
//! ```
//!
//! [`Client`] has the verbs, and [`Builder`] the options.
//!
//! | Feature | Adds |
//! |---|---|
//! | `serde` | `Json<T>` values |
//! | `compression` | LZ4 for large values |
//! | `tls` | TLS, through rustls |
//! | `metrics` | export through the `metrics` crate |
//! | `drain` | `Client::drain`, which finishes a change of servers |

mod builder;
mod client;
mod connection;
pub mod discovery;
#[cfg(feature = "drain")]
mod drain;
mod error;
mod fleet;
mod key;
mod layout;
mod net;
mod routing;
mod server;
#[cfg(test)]
mod simulation;
mod snapshot;
mod ttl;
mod value;
mod verbs;
mod wire;

pub use bytes::Bytes;
/// Server lists, placement schemes and balancers.
pub use memshard_ring as ring;
pub use memshard_ring::{HashTag, Scheme};

pub use builder::Builder;
pub use client::Client;
#[cfg(feature = "drain")]
pub use drain::{Drain, DrainReport};
pub use error::{BoxError, Effect, Error, ErrorKind, Result};
pub use layout::Layout;
#[cfg(feature = "tls")]
pub use net::Tls;
pub use snapshot::{Latency, ServerSnapshot, ServerState};
pub use ttl::Ttl;
#[cfg(feature = "serde")]
pub use value::Json;
pub use value::{Decode, Encode, Raw};
pub use verbs::{Cas, FetchError, Freshness, Item, Loaded, ServerReply};
