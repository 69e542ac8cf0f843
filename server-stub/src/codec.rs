//! Splits a byte stream into requests.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio_util::codec::Decoder;

use crate::cache::Limits;
use crate::command::{Command, Request};

const LONGEST_LINE: usize = 2048;
const LONGEST_GET_LINE: usize = 16 * 1024 * 1024;
const LINE_END: &[u8] = b"\r\n";

/// Never reserves memory for a value: the buffer grows only as bytes arrive.
pub(crate) struct RequestDecoder {
    limits: Limits,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
    /// What is left of a refused value.
    to_skip: usize,
    awaiting_value: Option<Request>,
}

impl RequestDecoder {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            searched: 0,
            to_skip: 0,
            awaiting_value: None,
        }
    }

    fn next_line(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let skipped = self.to_skip.min(input.len());
        input.advance(skipped);
        self.to_skip -= skipped;

        let end = memchr::memchr(b'\n', &input[self.searched..]).map(|at| self.searched + at);
        let is_get = || input.starts_with(b"get ") || input.starts_with(b"gets ");
        let length = end.unwrap_or(input.len());
        if length > LONGEST_LINE && (length > LONGEST_GET_LINE || !is_get()) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "line too long"));
        }
        let Some(end) = end else {
            self.searched = input.len();
            return Ok(None);
        };
        self.searched = 0;
        let mut line = input.split_to(end + 1).freeze();
        let text = line[..end].strip_suffix(b"\r").unwrap_or(&line[..end]);
        // memcached reads the line as a C string.
        let length = memchr::memchr(0, text).unwrap_or(text.len());
        line.truncate(length);
        Ok(Some(line))
    }

    fn next_request(&mut self, input: &mut BytesMut) -> io::Result<Option<Request>> {
        if let Some(request) = self.awaiting_value.take() {
            return Ok(Some(request));
        }
        let line = self.next_line(input)?;
        Ok(line.map(|line| Request::parse(line, &self.limits)))
    }
}

impl Decoder for RequestDecoder {
    type Item = Request;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Request>> {
        let Some(mut request) = self.next_request(input)? else {
            return Ok(None);
        };
        let Some(length) = request.value_length else {
            return Ok(Some(request));
        };
        let framed_length = length + LINE_END.len();
        match &mut request.command {
            Command::Store(_) if input.len() < framed_length => {
                self.awaiting_value = Some(request);
                return Ok(None);
            }
            Command::Store(store) => {
                if &input[length..framed_length] == LINE_END {
                    // A copy, so that a stored value does not pin the read buffer.
                    store.value = Bytes::copy_from_slice(&input[..length]);
                } else {
                    request.command = Command::Invalid("CLIENT_ERROR bad data chunk");
                }
                input.advance(framed_length);
            }
            _ => self.to_skip = framed_length,
        }
        Ok(Some(request))
    }
}
