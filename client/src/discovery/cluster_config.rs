//! Servers from the configuration endpoint of a managed service.

use std::sync::Arc;
use std::time::Duration;

use memshard_ring::{Address, Server};
use tokio::time::Instant;

use super::{Discovery, Network, SHORTEST_INTERVAL};
use crate::error::BoxError;
use crate::net::{Dialer, Session};

const ANSWERS_TO_PERSIST: u32 = 3;
const TIME_TO_PERSIST: Duration = Duration::from_secs(3);

/// The nodes that an ElastiCache or Memorystore endpoint lists under `config get cluster`.
///
/// The endpoint is reached with the client's TLS settings and credentials. An answer whose
/// version is not higher than the last one's may come from a node that lags, and is ignored. After
/// three such answers in a row, over three seconds or more, the endpoint is taken to have started
/// counting again, and is followed.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    endpoint: String,
    interval: Duration,
    latest: Option<(u64, Vec<String>)>,
    /// When the answers began to be behind `latest`, and how many have been.
    behind: Option<(Instant, u32)>,
}

impl ClusterConfig {
    /// Asks `endpoint`, written `host[:port]`, every 30 seconds.
    pub fn new(endpoint: impl Into<String>) -> ClusterConfig {
        ClusterConfig {
            endpoint: endpoint.into(),
            interval: Duration::from_secs(30),
            latest: None,
            behind: None,
        }
    }

    /// Asks this often instead.
    #[must_use]
    pub fn every(self, interval: Duration) -> ClusterConfig {
        ClusterConfig { interval, ..self }
    }

    /// The nodes to go by, given one more answer.
    fn judge(&mut self, version: u64, nodes: Vec<String>, now: Instant) -> Vec<String> {
        let behind = self.behind.take();
        if nodes.is_empty() {
            return nodes;
        }
        if let Some((latest, known)) = &self.latest
            && version <= *latest
        {
            if version == *latest && nodes == *known {
                return nodes;
            }
            let (since, answers) = behind.map_or((now, 1), |(since, count)| (since, count + 1));
            if answers < ANSWERS_TO_PERSIST || now < since + TIME_TO_PERSIST {
                self.behind = Some((since, answers));
                return known.clone();
            }
            tracing::warn!(
                endpoint = self.endpoint,
                from = latest,
                to = version,
                "the configuration's version has started again; following it"
            );
        }
        self.latest.insert((version, nodes)).1.clone()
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
        Ok(self.judge(version, nodes, Instant::now()))
    }

    async fn changed(&mut self) {
        tokio::time::sleep(self.interval.max(SHORTEST_INTERVAL)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_version_is_followed_only_once_it_persists() {
        let (mut source, start) = (ClusterConfig::new("endpoint"), Instant::now());
        for (second, version, node, expected) in [
            (0, 9, "a", "a"),
            // One node lags, however long.
            (30, 8, "b", "a"),
            (60, 8, "b", "a"),
            (90, 9, "a", "a"),
            // Many answers, in too short a time.
            (120, 1, "c", "a"),
            (121, 1, "c", "a"),
            (122, 1, "c", "a"),
            (123, 2, "d", "d"),
            (124, 3, "e", "e"),
            // It has counted up to the same version again.
            (150, 3, "f", "e"),
            (180, 3, "f", "e"),
            (210, 3, "f", "f"),
        ] {
            let now = start + Duration::from_secs(second);
            let nodes = source.judge(version, vec![node.into()], now);
            assert_eq!(nodes, [expected], "at {second} s");
        }
    }
}
