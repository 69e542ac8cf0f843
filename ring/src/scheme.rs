//! The schemes by name, and the trait for a user's own.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::error::quoted;
use crate::{Error, KeyError, RouteBy, RouteTable, Server};

/// The rule that maps keys to servers.
///
/// Use the default for a new fleet. To share a fleet, use the scheme of its other clients.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Scheme {
    /// `ring`: this crate's own consistent-hash ring, the most even and the fastest.
    #[default]
    Ring,
    /// `ketama`: libmemcached's `KETAMA_WEIGHTED`, PHP's `OPT_LIBKETAMA_COMPATIBLE`.
    Ketama,
    /// `libmemcached-consistent`: libmemcached's `KETAMA`, PHP's `DISTRIBUTION_CONSISTENT`.
    LibmemcachedConsistent,
    /// `libmemcached-modulo`: PHP and pylibmc with no settings. Weights are ignored.
    LibmemcachedModulo,
    /// `twemproxy`: its `ketama` distribution with the `fnv1a_64` hash.
    Twemproxy,
    /// `twemproxy-md5`: its `ketama` distribution with the `md5` hash.
    TwemproxyMd5,
    /// `spymemcached`: its `KetamaConnectionFactory`.
    Spymemcached,
    /// `nginx`: `hash $key consistent`.
    Nginx,
    /// `dalli`: Ruby's Dalli 3, and so Rails.
    Dalli,
    /// `pymemcache`: its `HashClient` with `str` keys. Weights are ignored.
    Pymemcache,
    /// `modulo`: gomemcache. Most keys move whenever the list changes.
    Modulo,
    /// `md5-ring`: the textbook ring with 100 nodes a host. Ports and weights are ignored.
    Md5Ring,
    /// `ip-ring`: the textbook ring with one node an IPv4 address. Ports and weights are ignored.
    IpRing,
    /// `ranges`: a table written by the operator.
    Ranges(RouteTable),
    /// A scheme of your own.
    Custom(Arc<dyn CustomScheme>),
}

impl Scheme {
    /// Every scheme that its name alone selects.
    pub const BUILT_IN: &'static [Scheme] = &[
        Scheme::Ring,
        Scheme::Ketama,
        Scheme::LibmemcachedConsistent,
        Scheme::LibmemcachedModulo,
        Scheme::Twemproxy,
        Scheme::TwemproxyMd5,
        Scheme::Spymemcached,
        Scheme::Nginx,
        Scheme::Dalli,
        Scheme::Pymemcache,
        Scheme::Modulo,
        Scheme::Md5Ring,
        Scheme::IpRing,
    ];

    /// The scheme's name. Unlike `Display`, it leaves out a route table.
    pub fn name(&self) -> &str {
        match self {
            Scheme::Ring => "ring",
            Scheme::Ketama => "ketama",
            Scheme::LibmemcachedConsistent => "libmemcached-consistent",
            Scheme::LibmemcachedModulo => "libmemcached-modulo",
            Scheme::Twemproxy => "twemproxy",
            Scheme::TwemproxyMd5 => "twemproxy-md5",
            Scheme::Spymemcached => "spymemcached",
            Scheme::Nginx => "nginx",
            Scheme::Dalli => "dalli",
            Scheme::Pymemcache => "pymemcache",
            Scheme::Modulo => "modulo",
            Scheme::Md5Ring => "md5-ring",
            Scheme::IpRing => "ip-ring",
            Scheme::Ranges(_) => "ranges",
            Scheme::Custom(custom) => custom.name(),
        }
    }

    /// Whether a client's key prefix is part of what is hashed.
    ///
    /// libmemcached and pymemcache store their prefix but do not hash it. A route table by
    /// number skips it too, or the `2` of a prefix `v2:` would route every key.
    pub fn hashes_prefix(&self) -> bool {
        match self {
            Scheme::Ketama
            | Scheme::LibmemcachedConsistent
            | Scheme::LibmemcachedModulo
            | Scheme::Pymemcache => false,
            Scheme::Ranges(table) => table.route_by() == RouteBy::Hash,
            Scheme::Custom(custom) => custom.hashes_prefix(),
            _ => true,
        }
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (name, table) = text.split_once(':').unwrap_or((text, ""));
        if name.eq_ignore_ascii_case("ranges") {
            return table.parse().map(Scheme::Ranges);
        }
        let found = Self::BUILT_IN
            .iter()
            .find(|scheme| scheme.name().eq_ignore_ascii_case(text));
        found.cloned().ok_or_else(|| {
            let names: Vec<_> = Self::BUILT_IN.iter().map(Scheme::name).collect();
            Error::new(format!(
                "unknown scheme {}; choose from {} and ranges:TABLE",
                quoted(text),
                names.join(", ")
            ))
        })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scheme::Ranges(table) => write!(f, "ranges:{table}"),
            _ => f.pad(self.name()),
        }
    }
}

/// What a [`CustomScheme`] builds: a function from a key to an index into the server list.
pub type Locator = Box<dyn Fn(&[u8]) -> Result<usize, KeyError> + Send + Sync>;

/// A placement rule of your own, for [`Scheme::Custom`].
pub trait CustomScheme: fmt::Debug + Send + Sync {
    /// Stands for the rule in fingerprints, so include any setting that moves keys.
    fn name(&self) -> &str;

    /// Prepares lookups for one list, which is never empty. Called at each change of servers.
    ///
    /// # Errors
    ///
    /// When the rule cannot work with this list.
    fn build(&self, servers: &[Server]) -> Result<Locator, Error>;

    /// Whether the keys to locate include the client's key prefix.
    fn hashes_prefix(&self) -> bool {
        true
    }
}
