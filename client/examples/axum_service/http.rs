//! Just enough of an HTTP client to try the service.

use std::net::SocketAddr;

use memshard::BoxError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Sends a request such as `GET /ready`, and returns the status and the body.
pub async fn send(
    address: SocketAddr,
    request: &str,
    json: &str,
) -> Result<(u16, String), BoxError> {
    finish(begin(address, request, json.len()).await?, json).await
}

/// Sends all but the body.
pub async fn begin(
    address: SocketAddr,
    request: &str,
    length: usize,
) -> Result<TcpStream, BoxError> {
    let mut stream = TcpStream::connect(address).await?;
    let headers = format!("content-type: application/json\r\ncontent-length: {length}\r\n");
    let head = format!("{request} HTTP/1.0\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await?;
    Ok(stream)
}

pub async fn finish(mut stream: TcpStream, json: &str) -> Result<(u16, String), BoxError> {
    stream.write_all(json.as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    let (head, body) = response.split_once("\r\n\r\n").ok_or("no response")?;
    let status = head.split(' ').nth(1).ok_or("no status")?;
    Ok((status.parse()?, body.to_owned()))
}
