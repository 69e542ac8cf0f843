//! Bytes that were read and not yet decoded.

use std::ops::Range;

use bytes::Bytes;

const SMALLEST: usize = 8 * 1024;
const LARGEST: usize = 128 * 1024;
/// A value from this size is read into a buffer of its own, which the caller then keeps.
const LARGE_VALUE: usize = 32 * 1024;
/// The most that a reply's header alone can make us allocate.
const UNPROVEN: usize = 1024 * 1024 + 1024;
/// Room after a large value for the line that follows it.
const SLACK: usize = 384;

#[derive(Default)]
pub(crate) struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    /// The length of the incomplete reply at `start`, if its header has arrived.
    awaited: usize,
    /// The shared buffer, set aside while `buffer` belongs to one large value.
    shared: Option<Vec<u8>>,
    /// Large values come in runs, and what lands in the shared buffer has to be copied.
    after_large: bool,
}

impl Inbox {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    pub fn await_reply_of(&mut self, len: usize) {
        self.awaited = len;
    }

    /// Consumes a reply of `len` bytes and returns the part that is its value. The result never
    /// keeps much more than itself alive.
    #[inline]
    pub fn take_value(&mut self, value: Range<usize>, len: usize) -> Bytes {
        self.awaited = 0;
        self.after_large = len >= LARGE_VALUE;
        let Some(mut shared) = self.shared.take() else {
            let bytes = Bytes::copy_from_slice(&self.unread()[value]);
            self.start += len;
            return bytes;
        };
        shared.extend_from_slice(&self.buffer[len..]);
        Bytes::from(std::mem::replace(&mut self.buffer, shared)).slice(value)
    }

    /// The buffer to append the next read to, and how much to read at most.
    pub fn room(&mut self) -> (&mut Vec<u8>, usize) {
        let unread = self.unread().len();
        if self.awaited >= LARGE_VALUE {
            let capacity = (self.awaited + SLACK).min(UNPROVEN.max(unread * 2));
            if self.shared.is_none() {
                let mut own = Vec::with_capacity(capacity);
                own.extend_from_slice(self.unread());
                let mut shared = std::mem::replace(&mut self.buffer, own);
                shared.clear();
                (self.shared, self.start) = (Some(shared), 0);
            } else if unread == self.buffer.capacity() {
                self.buffer.reserve_exact(capacity - unread);
            }
        } else {
            let was_full = self.buffer.len() == self.buffer.capacity();
            self.buffer.drain(..std::mem::take(&mut self.start));
            if was_full {
                let doubled = (self.buffer.capacity() * 2).clamp(SMALLEST, LARGEST);
                self.buffer
                    .reserve_exact(doubled.saturating_sub(unread).max(SLACK));
            }
        }
        let spare = self.buffer.capacity() - unread;
        let header_only = self.after_large && self.awaited == 0;
        (
            &mut self.buffer,
            if header_only { spare.min(4096) } else { spare },
        )
    }

    pub fn shrink(&mut self) {
        if self.unread().is_empty() && self.buffer.capacity() > SMALLEST {
            *self = Inbox::default();
        }
    }
}
