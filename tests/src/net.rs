//! Ports and sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio_util::either::Either;

pub(crate) type Stream = Either<TcpStream, UnixStream>;

/// Connects to `host:port`, or to a Unix socket given by its absolute path.
pub(crate) async fn connect(address: &str) -> io::Result<Stream> {
    if address.starts_with('/') {
        return UnixStream::connect(address).await.map(Either::Right);
    }
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Either::Left(stream))
}

/// A loopback port that refuses connections until a server is told to listen on it.
///
/// Linux lets a server bind beside a socket that does not listen, and meanwhile gives the port to
/// nobody else. So parallel tests cannot take it, even while its server is down. Other systems
/// allow no such sharing, and there the port is only known to have been free.
#[derive(Debug)]
pub struct ReservedPort {
    address: SocketAddr,
    _claim: Option<TcpSocket>,
}

impl ReservedPort {
    /// Reserves a port of 127.0.0.1.
    pub fn ipv4() -> Self {
        Self::on(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn on(ip: IpAddr) -> Self {
        Self::bind(ip).unwrap_or_else(|error| panic!("cannot bind a port of {ip}: {error}"))
    }

    fn bind(ip: IpAddr) -> io::Result<Self> {
        let socket = match ip {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind((ip, 0).into())?;
        Ok(Self {
            address: socket.local_addr()?,
            _claim: cfg!(target_os = "linux").then_some(socket),
        })
    }

    /// The port, as `ip:port`.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub(crate) fn number(&self) -> u16 {
        self.address.port()
    }
}
