//! Servers from the addresses of one DNS name.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Discovery, Network, SHORTEST_INTERVAL};
use crate::error::BoxError;

/// One server for each address of a name, such as a Kubernetes headless service.
///
/// A server is known by its address, so a pod that comes back with another one is a new server.
/// If the name has both IPv4 and IPv6 addresses, only the IPv4 ones are used, since both
/// usually lead to the same servers.
#[derive(Clone, Debug)]
pub struct Dns {
    host: String,
    port: u16,
    interval: Duration,
}

impl Dns {
    /// Resolves `host` every 5 seconds.
    pub fn new(host: impl Into<String>, port: u16) -> Dns {
        Dns {
            host: host.into(),
            port,
            interval: Duration::from_secs(5),
        }
    }

    /// Resolves this often instead.
    #[must_use]
    pub fn every(self, interval: Duration) -> Dns {
        Dns { interval, ..self }
    }
}

impl Discovery for Dns {
    async fn servers(&mut self, network: &Network) -> Result<Vec<String>, BoxError> {
        let mut addresses = network.resolve(&self.host).await?;
        if addresses.iter().any(|ip| ip.is_ipv4()) {
            addresses.retain(|ip| ip.is_ipv4());
        }
        // Resolvers rotate their answers, and some schemes depend on the order.
        addresses.sort();
        addresses.dedup();
        Ok(addresses
            .into_iter()
            .map(|ip| SocketAddr::new(ip, self.port).to_string())
            .collect())
    }

    async fn changed(&mut self) {
        tokio::time::sleep(self.interval.max(SHORTEST_INTERVAL)).await;
    }
}
