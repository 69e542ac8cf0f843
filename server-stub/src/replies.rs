//! Replies that wait to be written.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// Longer values are shared with the cache, so a `get` that repeats a key does not multiply it.
const LONGEST_COPIED_VALUE: usize = 256;

#[derive(Default)]
pub(crate) struct Replies {
    text: Vec<u8>,
    /// Shared values, each with its place in `text`.
    values: Vec<(usize, Bytes)>,
    values_length: usize,
    /// How much of `text` memcached, which writes more often, would have sent by now.
    committed: usize,
}

impl Replies {
    pub fn len(&self) -> usize {
        self.text.len() + self.values_length
    }

    pub fn put(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.text.extend_from_slice(text.as_ref());
        self
    }

    pub fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.put(itoa::Buffer::new().format(number))
    }

    pub fn end_line(&mut self) -> &mut Self {
        self.put("\r\n")
    }

    pub fn line(&mut self, text: impl AsRef<[u8]>) {
        self.put(text).end_line();
    }

    pub fn value(&mut self, value: &Bytes) {
        if value.len() <= LONGEST_COPIED_VALUE {
            self.put(value);
        } else {
            self.values.push((self.text.len(), value.clone()));
            self.values_length += value.len();
        }
        self.end_line();
    }

    /// Marks a point at which memcached writes to the socket.
    pub fn commit(&mut self) {
        self.committed = self.text.len();
    }

    pub fn has_uncommitted(&self) -> bool {
        self.text.len() > self.committed
    }

    pub fn discard_uncommitted(&mut self) {
        self.text.truncate(self.committed);
        while let Some((_, value)) = self.values.pop_if(|(at, _)| *at >= self.committed) {
            self.values_length -= value.len();
        }
    }

    pub fn clear(&mut self) {
        self.committed = 0;
        self.discard_uncommitted();
    }

    /// Edits everything that waits, as one run of bytes.
    pub fn rewrite(&mut self, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.pieces().collect::<Vec<_>>().concat();
        edit(&mut bytes);
        self.clear();
        self.put(bytes).commit();
    }

    pub async fn write_to(&self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        for piece in self.pieces() {
            socket.write_all(piece).await?;
        }
        Ok(())
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> + Send {
        let last_value_at = self.values.last().map_or(0, |(at, _)| *at);
        let mut start = 0;
        self.values
            .iter()
            .flat_map(move |(at, value)| {
                let before = &self.text[start..*at];
                start = *at;
                [before, value]
            })
            .chain([&self.text[last_value_at..]])
    }
}
