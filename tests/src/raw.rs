//! A connection that speaks the text protocol directly, independently of the client.

use std::collections::HashMap;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::in_time;
use crate::net::{self, Stream};

/// For putting something on one server, or checking what it holds.
#[derive(Debug)]
pub struct RawConnection {
    stream: BufReader<Stream>,
}

impl RawConnection {
    /// Connects to `host:port` or a Unix socket path.
    pub async fn open(address: impl AsRef<str>) -> Self {
        let address = address.as_ref();
        let stream = net::connect(address).await;
        let stream = stream.unwrap_or_else(|error| panic!("cannot connect to {address}: {error}"));
        Self {
            stream: BufReader::new(stream),
        }
    }

    /// Sends `text` and a line end, without waiting for a reply.
    pub async fn send(&mut self, text: impl AsRef<[u8]>) {
        let bytes = [text.as_ref(), b"\r\n"].concat();
        let sent = in_time("the server to read", self.stream.write_all(&bytes)).await;
        sent.expect("send a request");
    }

    /// Sends `text` and a line end, and returns the next [`reply`](Self::reply).
    pub async fn request(&mut self, text: impl AsRef<[u8]>) -> String {
        self.send(text).await;
        self.reply().await
    }

    /// Reads one whole reply, values included, without its last line end.
    pub async fn reply(&mut self) -> String {
        let reply = in_time("a reply", self.reply_bytes()).await;
        String::from_utf8_lossy(&reply).into_owned()
    }

    /// Reads until the server closes or resets the connection.
    pub async fn read_to_close(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = in_time("the server to close", self.stream.read_to_end(&mut bytes)).await;
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The value under `key`, read with a classic `get`.
    pub async fn get(&mut self, key: &str) -> Option<Vec<u8>> {
        self.send(format!("get {key}")).await;
        let reply = in_time("a reply", self.reply_bytes()).await;
        if reply == b"END" {
            return None;
        }
        let value = reply.splitn(2, |&byte| byte == b'\n').nth(1);
        let value = value.and_then(|rest| rest.strip_suffix(b"\r\nEND"));
        let value = value.unwrap_or_else(|| panic!("get {key}: {}", reply.escape_ascii()));
        Some(value.to_vec())
    }

    /// Stores `value` under `key`, with no flags and no expiry.
    pub async fn set(&mut self, key: &str, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        let line = format!("set {key} 0 0 {}\r\n", value.len());
        let reply = self.request([line.as_bytes(), value].concat()).await;
        assert_eq!(reply, "STORED", "set {key}");
    }

    /// The server's `stats`, by name.
    pub async fn stats(&mut self) -> HashMap<String, String> {
        let reply = self.request("stats").await;
        let rows = reply.lines().filter_map(|line| {
            let (name, value) = line.strip_prefix("STAT ")?.split_once(' ')?;
            Some((name.to_owned(), value.to_owned()))
        });
        rows.collect()
    }

    async fn reply_bytes(&mut self) -> Vec<u8> {
        let mut reply = Vec::new();
        loop {
            let start = reply.len();
            let read = self.stream.read_until(b'\n', &mut reply).await;
            assert!(
                read.is_ok() && reply[start..].ends_with(b"\n"),
                "the connection closed after: {}",
                reply.escape_ascii()
            );
            let line = String::from_utf8_lossy(&reply[start..]).into_owned();
            let (length, is_last) = match line.trim_end().split(' ').collect::<Vec<_>>()[..] {
                ["VALUE" | "CONFIG", _, _, length, ..] => (Some(length), false),
                ["VA", length, ..] => (Some(length), true),
                _ => (
                    None,
                    !line.starts_with("STAT ") && !line.starts_with("key="),
                ),
            };
            if let Some(length) = length {
                let length: u64 = length.parse().expect("a length in the reply");
                let mut value = (&mut self.stream).take(length + 2);
                value.read_to_end(&mut reply).await.expect("read a value");
            }
            if is_last {
                let reply = reply.strip_suffix(b"\r\n");
                return reply.expect("a line end after the reply").to_vec();
            }
        }
    }
}
