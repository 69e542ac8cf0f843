use std::fmt;

use crate::layout::Layout;
use crate::list::check_servers;
use crate::{Error, Fingerprint, HashTag, KeyError, Scheme, Server};

/// A scheme applied to a server list: the answer to "which server holds this key?".
///
/// It never changes; build another when the servers do. Building takes milliseconds of CPU,
/// so async code should do it on a blocking thread.
pub struct Placement {
    layout: Layout,
    hash_tag: Option<HashTag>,
    scheme: Scheme,
    servers: Vec<Server>,
}

impl Placement {
    /// Lays `servers` out by `scheme`.
    ///
    /// # Errors
    ///
    /// The list is empty, too long or has a duplicate, or the scheme cannot work with it.
    pub fn new(scheme: Scheme, servers: Vec<Server>) -> Result<Self, Error> {
        check_servers(&servers)?;
        Ok(Self {
            layout: Layout::new(&scheme, &servers)?,
            hash_tag: None,
            scheme,
            servers,
        })
    }

    /// Places a key that has this tag by the tagged part alone.
    #[must_use]
    pub fn with_hash_tag(self, hash_tag: Option<HashTag>) -> Self {
        Self { hash_tag, ..self }
    }

    /// The index in [`servers`](Self::servers) of the server that holds `key`.
    ///
    /// # Errors
    ///
    /// A route table or a custom scheme has no server for the key. Other schemes never fail.
    #[inline(always)]
    pub fn owner(&self, key: &[u8]) -> Result<usize, KeyError> {
        let hashed = self.hash_tag.map_or(key, |tag| tag.select(key));
        self.layout.owner(hashed)
    }

    /// The servers, in the order given.
    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    /// The scheme.
    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// The hash tag, if one is set.
    pub fn hash_tag(&self) -> Option<HashTag> {
        self.hash_tag
    }

    /// The fraction of evenly hashed keys that each server gets, computed and not sampled.
    ///
    /// `None` for a route table by number and for a custom scheme.
    pub fn shares(&self) -> Option<Vec<f64>> {
        self.layout.shares(self.servers.len())
    }

    /// A short value to compare between clients that must agree.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::new(self, &self.layout.decided_by_order(self.servers.len()))
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placement")
            .field("scheme", &self.scheme.name())
            .field("servers", &self.servers.len())
            .field("hash_tag", &self.hash_tag)
            .finish_non_exhaustive()
    }
}
