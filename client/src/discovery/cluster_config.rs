//! Servers from the configuration endpoint of a managed service.

use std::sync::Arc;
use std::time::Duration;

use memshard_ring::{Address, Server};

use super::{Discovery, Network, SHORTEST_INTERVAL};
use crate::error::BoxError;
use crate::net::{Dialer, Session};

/// The nodes that an ElastiCache or Memorystore endpoint lists under `config get cluster`.
///
/// The endpoint is reached with the client's TLS settings and credentials. An answer whose
/// version is not higher than the last one's is ignored.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    endpoint: String,
    interval: Duration,
    latest: Option<(u64, Vec<String>)>,
}

impl ClusterConfig {
    /// Asks `endpoint`, written `host[:port]`, every 30 seconds.
    pub fn new(endpoint: impl Into<String>) -> ClusterConfig {
        ClusterConfig {
            endpoint: endpoint.into(),
            interval: Duration::from_secs(30),
            latest: None,
        }
    }

    /// Asks this often instead.
    #[must_use]
    pub fn every(self, interval: Duration) -> ClusterConfig {
        ClusterConfig { interval, ..self }
    }

    async fn ask(&self, network: &Network) -> Result<(u64, Vec<String>), BoxError> {
        let server: Server = self.endpoint.parse()?;
        let [endpoint] = server.endpoints() else {
            return Err("a configuration endpoint is a single address".into());
        };
        let mut dialer = Dialer::new(Arc::new(network.clone()), endpoint.address.clone());
        // Memorystore's endpoint takes no data commands, so there is no probe.
        let mut session = dialer.bare_session().await?;
        let header = dialer
            .ask_logging_in(&mut session, b"config get cluster\r\n")
            .await?;
        if !header.starts_with(b"CONFIG cluster ") {
            return Err(format!(
                "{server} is no configuration endpoint: {}",
                Session::refusal(&header)
            )
            .into());
        }
        let version = std::str::from_utf8(session.line().await?)?.parse()?;
        let nodes = std::str::from_utf8(session.line().await?)?.split_ascii_whitespace();
        Ok((version, nodes.map(parse_node).collect::<Result<_, _>>()?))
    }
}

/// `host|ip|port`. The host name is preferred, because it outlives a replaced node.
fn parse_node(node: &str) -> Result<String, BoxError> {
    let malformed = || format!("the node {node:?} is not host|ip|port");
    let [host, ip, port] = node.split('|').collect::<Vec<_>>()[..] else {
        return Err(malformed().into());
    };
    let host = if host.is_empty() { ip } else { host }.to_owned();
    if host.is_empty()
        || !host
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte))
    {
        return Err(malformed().into());
    }
    Ok(Address::Tcp {
        host,
        port: port.parse().map_err(|_| malformed())?,
    }
    .to_string())
}

impl Discovery for ClusterConfig {
    async fn servers(&mut self, network: &Network) -> Result<Vec<String>, BoxError> {
        let (version, nodes) = self.ask(network).await?;
        match &self.latest {
            Some((latest, known)) if version <= *latest => Ok(known.clone()),
            _ if nodes.is_empty() => Ok(nodes),
            _ => Ok(self.latest.insert((version, nodes)).1.clone()),
        }
    }

    async fn changed(&mut self) {
        tokio::time::sleep(self.interval.max(SHORTEST_INTERVAL)).await;
    }
}
