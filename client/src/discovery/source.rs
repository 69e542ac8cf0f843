//! The sources that a configuration can name.

use memshard_ring::Server;

use super::{ClusterConfig, Discovery, Dns, Network};
use crate::error::BoxError;

/// Where the servers of a [`Config`](crate::Config) come from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Source {
    /// A fixed list.
    List(Vec<Server>),
    /// Written `dns+NAME[:PORT]`.
    Dns(Dns),
    /// Written `cluster+ENDPOINT[:PORT]`.
    Cluster(ClusterConfig),
}

impl Discovery for Source {
    async fn servers(&mut self, network: &Network) -> Result<Vec<String>, BoxError> {
        match self {
            Source::List(servers) => Ok(servers.iter().map(Server::to_string).collect()),
            Source::Dns(source) => source.servers(network).await,
            Source::Cluster(source) => source.servers(network).await,
        }
    }

    async fn changed(&mut self) {
        match self {
            Source::List(_) => std::future::pending().await,
            Source::Dns(source) => source.changed().await,
            Source::Cluster(source) => source.changed().await,
        }
    }
}
