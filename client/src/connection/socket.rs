//! A stream with its two buffers.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use crate::net::{Stream, UNSENT_LIMIT, limit_unsent};
use crate::wire::{Inbox, Outbox};

const TLS_RECORD: u64 = 16 * 1024;

pub(super) struct Socket {
    pub stream: Stream,
    pub outbox: Outbox,
    pub inbox: Inbox,
    /// The stream offset up to which everything has been flushed.
    flushed: u64,
    uploads_fast: bool,
}

impl Socket {
    pub fn new(stream: Stream) -> Socket {
        Socket {
            stream,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            flushed: 0,
            uploads_fast: false,
        }
    }

    /// For a link that has shown itself fast, where the small limit on unsent bytes would only
    /// slow large values down.
    pub fn allow_fast_uploads(&mut self) {
        if !std::mem::replace(&mut self.uploads_fast, true)
            && let Some(tcp) = self.stream.tcp()
        {
            limit_unsent(tcp, 32 * UNSENT_LIMIT);
        }
    }

    /// Ready with the number of bytes read. The end of the stream is an error.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let (buffer, most) = self.inbox.room();
        match ready!(pin!(self.stream.read_buf(&mut buffer.limit(most))).poll(cx))? {
            0 => Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            count => Poll::Ready(Ok(count)),
        }
    }

    /// Ready with the number of bytes written, which is zero once all are written and flushed.
    pub fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut most = self.outbox.len();
        if most == 0 {
            if self.flushed < self.outbox.written() {
                ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
                self.flushed = self.outbox.written();
            }
            return Poll::Ready(Ok(0));
        }
        // memcached waits on its socket even when OpenSSL holds the rest of a record that it has
        // half read. A last record of one byte keeps the socket readable until all is read.
        if most > 1 && self.outbox.added() - self.flushed > TLS_RECORD && self.stream.is_tls() {
            most -= 1;
        }
        let mut slices = [IoSlice::new(&[]); 16];
        let stream = Pin::new(&mut self.stream);
        let count = match self.outbox.slices(&mut slices, most as usize) {
            1 => ready!(stream.poll_write(cx, &slices[0]))?,
            used => ready!(stream.poll_write_vectored(cx, &slices[..used]))?,
        };
        self.outbox.advance(count);
        Poll::Ready(if count == 0 {
            Err(io::ErrorKind::WriteZero.into())
        } else {
            Ok(count)
        })
    }
}
