//! Bytes waiting to be written.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::Bytes;

/// From this size a value is written from the caller's buffer instead of being copied.
const SHARED_VALUE: usize = 8 * 1024;

#[derive(Default)]
pub(crate) struct Outbox {
    /// Large values and the text around them. These go first.
    chunks: VecDeque<Bytes>,
    tail: Vec<u8>,
    /// Bytes of `tail` already written; zero while there are chunks.
    tail_written: usize,
    /// Bytes ever moved out of `tail` or added as chunks.
    retired: u64,
    written: u64,
}

impl Outbox {
    #[inline]
    pub fn put(&mut self, text: &[u8]) -> &mut Outbox {
        self.tail.extend_from_slice(text);
        self
    }

    #[inline]
    pub fn number(&mut self, label: &[u8], number: impl itoa::Integer) -> &mut Outbox {
        self.put(label)
            .put(itoa::Buffer::new().format(number).as_bytes())
    }

    pub fn value(&mut self, value: &Bytes) -> &mut Outbox {
        if value.len() < SHARED_VALUE {
            return self.put(value);
        }
        self.chunks
            .push_back(Bytes::copy_from_slice(&self.tail[self.tail_written..]));
        self.chunks.push_back(value.clone());
        self.retire_tail();
        self.retired += value.len() as u64;
        self
    }

    /// The stream offset of the next byte to be added.
    #[inline]
    pub fn added(&self) -> u64 {
        self.retired + self.tail.len() as u64
    }

    /// The stream offset of the next byte to be written.
    pub fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    pub fn len(&self) -> u64 {
        self.added() - self.written
    }

    /// Fills `slices` with up to `most` of the next bytes, and returns how many it used.
    pub fn slices<'a>(&'a self, slices: &mut [IoSlice<'a>], mut most: usize) -> usize {
        let parts = self.chunks.iter().map(|chunk| &chunk[..]);
        let parts = parts.chain([&self.tail[self.tail_written..]]);
        let mut used = 0;
        for (slice, part) in slices.iter_mut().zip(parts) {
            let len = part.len().min(most);
            *slice = IoSlice::new(&part[..len]);
            most -= len;
            used += 1;
        }
        used
    }

    pub fn advance(&mut self, mut count: usize) {
        self.written += count as u64;
        while let Some(chunk) = self.chunks.front_mut() {
            if count < chunk.len() {
                return bytes::Buf::advance(chunk, count);
            }
            count -= chunk.len();
            self.chunks.pop_front();
        }
        // Dropping the written part keeps a tail that never runs dry from growing.
        self.tail_written += count;
        if self.tail_written * 2 >= self.tail.len() {
            self.tail.drain(..self.tail_written);
            self.retired += std::mem::take(&mut self.tail_written) as u64;
        }
    }

    fn retire_tail(&mut self) {
        self.retired += self.tail.len() as u64;
        self.tail.clear();
        self.tail_written = 0;
    }

    pub fn shrink(&mut self) {
        self.tail.shrink_to(4096);
        self.chunks.shrink_to_fit();
    }
}
