//! Every option of the client.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use memshard_ring::{HashTag, Scheme};

use crate::client::{Client, Shared};
use crate::discovery::{self, Discovery};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::net::{Credentials, Network};
use crate::routing::{Router, Step, build_placement};
use crate::server::Context;
use crate::value::Packing;

const LONGEST: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// The options of a [`Client`], from [`Client::builder`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let stubs = memshard_stub::Cluster::start(2).await?;
/// # let servers = stubs.addresses();
/// use memshard::{Client, Scheme};
/// use std::time::Duration;
///
/// let cache = Client::builder()
///     .scheme(Scheme::Ketama)
///     .timeout(Duration::from_millis(250))
///     .connect(servers)
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    network: Network,
    scheme: Scheme,
    hash_tag: Option<HashTag>,
    source_ip: Option<IpAddr>,
    errors_as_misses: bool,
    handover: Option<Duration>,
    previous: Option<Layout>,
    next: Option<Layout>,
    damping: Duration,
    packing: Packing,
    #[cfg(feature = "tls")]
    tls: Option<crate::Tls>,
}

impl Default for Builder {
    fn default() -> Builder {
        Builder {
            network: Network::default(),
            scheme: Scheme::default(),
            hash_tag: None,
            source_ip: None,
            errors_as_misses: false,
            handover: None,
            previous: None,
            next: None,
            damping: Duration::from_secs(5),
            packing: Packing::default(),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl Builder {
    /// How keys are placed on servers. The default is [`Scheme::Ring`].
    pub fn scheme(mut self, scheme: Scheme) -> Builder {
        self.scheme = scheme;
        self
    }

    /// Hashes only the tagged part of a key, so that related keys share a server.
    pub fn hash_tag(mut self, tag: HashTag) -> Builder {
        self.hash_tag = Some(tag);
        self
    }

    /// The deadline of a call, covering queueing, dialling and any retry. The default is one
    /// second. A large value or batch gets the time again as long as it makes progress.
    pub fn timeout(mut self, timeout: Duration) -> Builder {
        self.network.timeout = timeout.min(LONGEST);
        self
    }

    /// Has `get`, `get_many`, `get_item` and `get_and_touch` answer `None` when a server fails.
    /// The failure is still counted and traced. Bad keys and undecodable values stay errors.
    pub fn errors_as_misses(mut self, enabled: bool) -> Builder {
        self.errors_as_misses = enabled;
        self
    }

    /// Keeps the hits of keys that move when the servers change, by reading their old server for
    /// `window` afterwards.
    ///
    /// Every process that writes these keys must take part: see [`Client::prepare`]. While a key
    /// is being moved, clients in other languages may read it as an empty value.
    pub fn handover(mut self, window: Duration) -> Builder {
        self.handover = Some(window.min(LONGEST));
        self
    }

    /// Starts as if [`Client::prepare`] had been called: the first step of a change by
    /// redeploying. Needs [`handover`](Self::handover).
    pub fn next(mut self, servers: impl Into<Layout>) -> Builder {
        self.next = Some(servers.into());
        self
    }

    /// Starts as if it had just changed from these servers: the second step of a change by
    /// redeploying. With [`handover`](Self::handover) it keeps the hits of the keys that moved;
    /// without, it only ignores their leftovers. Remove it once the change is over.
    pub fn previous(mut self, servers: impl Into<Layout>) -> Builder {
        self.previous = Some(servers.into());
        self
    }

    /// Logs in to servers that ask for it (`memcached -Y`). Others never see the credentials.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Builder {
        self.network.credentials = Some(Credentials {
            user: user.into(),
            password: password.into(),
        });
        self
    }

    /// Connects through TLS. Needs the `tls` feature.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Builder {
        self.tls = Some(tls);
        self
    }

    /// Resolves host names with this function instead of the system's resolver.
    pub fn resolver<F>(mut self, resolve: impl Fn(String) -> F + Send + Sync + 'static) -> Builder
    where
        F: Future<Output = io::Result<Vec<IpAddr>>> + Send + 'static,
    {
        self.network.resolver = Arc::new(move |host| Box::pin(resolve(host)));
        self
    }

    /// The address by which a `source-hash` balancer picks this client's endpoint.
    pub fn source_ip(mut self, address: IpAddr) -> Builder {
        self.source_ip = Some(address);
        self
    }

    /// How long a discovered list must stay the same before it is used. The default is 5 seconds.
    pub fn damping(mut self, period: Duration) -> Builder {
        self.damping = period.min(LONGEST);
        self
    }

    /// Compresses values longer than `bytes` with LZ4, where that makes them shorter, and sets
    /// bit 15 of their flags. Needs the `compression` feature, as does reading such values.
    #[cfg(feature = "compression")]
    pub fn compress_above(mut self, bytes: usize) -> Builder {
        self.packing.compress_above = Some(bytes);
        self
    }

    /// The largest size that a compressed value may expand to. The default is 64 MiB.
    #[cfg(feature = "compression")]
    pub fn decompression_limit(mut self, bytes: usize) -> Builder {
        self.packing.limit = bytes;
        self
    }

    /// Builds the client. It connects in the background, so a server that is down is no error
    /// here, and joins when it is up.
    pub fn connect(
        self,
        servers: impl Into<Layout>,
    ) -> impl Future<Output = Result<Client>> + Send {
        let layout = servers.into();
        async move { self.checked().await?.start(layout).await }
    }

    /// Builds a client that follows the servers that `source` finds. The first list must be good.
    ///
    /// Later changes are guarded against leftovers but get no handover, because a process that
    /// starts inside the window would not know the previous list.
    pub async fn discover(self, mut source: impl Discovery) -> Result<Client> {
        let builder = self.checked().await?;
        let list = source.servers(&builder.network).await;
        let list = list.map_err(|why| {
            Error::new(ErrorKind::Unavailable, format!("discovery failed: {why}"))
        })?;
        let damping = builder.damping;
        let client = builder.start(Layout::from(&list)).await?;
        discovery::follow(source, list, damping, &client.shared.router);
        Ok(client)
    }

    #[cfg_attr(not(feature = "tls"), allow(unused_mut))]
    async fn checked(mut self) -> Result<Builder> {
        if self.network.timeout < Duration::from_millis(1) {
            return Err(Error::config("the timeout must be at least a millisecond"));
        }
        if self.handover.is_some_and(|window| window.is_zero()) {
            return Err(Error::config("the handover window must not be zero"));
        }
        self.network
            .credentials
            .as_ref()
            .map_or(Ok(()), Credentials::check)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = self.tls.take() {
            let connector = tokio::task::spawn_blocking(move || tls.connector()).await;
            self.network.tls = Some(connector.map_err(Error::config)??);
        }
        Ok(self)
    }

    async fn start(self, mut layout: Layout) -> Result<Client> {
        // The other lists take this one's scheme unless they name their own.
        let scheme = layout.scheme.get_or_insert(self.scheme).clone();
        let (first, then) = match self.previous {
            Some(previous) => (previous, Some(layout)),
            None => (layout, None),
        };
        let placement = build_placement(first, &scheme, self.hash_tag).await?;
        let context = Context {
            network: Arc::new(self.network),
            source_ip: self.source_ip,
            tasks: tokio::sync::watch::Sender::new(()),
        };
        let router = Router::start(placement, context, self.handover)?;
        match then {
            Some(layout) => router.change(Step::Resume, |_| layout).await?,
            None if self.handover.is_some() && self.next.is_none() => router.declare_settled(),
            None => {}
        }
        if let Some(next) = self.next {
            router.change(Step::Prepare, |_| next).await?;
        }
        Ok(Client::new(Shared {
            router,
            packing: self.packing,
            errors_as_misses: self.errors_as_misses,
            loads: Default::default(),
            updating: Default::default(),
        }))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("scheme", &self.scheme)
            .field("timeout", &self.network.timeout)
            .field("handover", &self.handover)
            .finish_non_exhaustive()
    }
}
