//! The last step before a value is stored and the first after it is read: size and compression.
//!
//! A compressed value has flag bit 15 set, and is [`MAGIC`], the original length as four
//! little-endian bytes, and one LZ4 block. This is a stored format.

use super::{Raw, decode_error};
use crate::error::{Error, ErrorKind, Result};

const COMPRESSED: u32 = 1 << 15;
/// Tells our values from those of another client that uses the same bit.
const MAGIC: &[u8] = b"\xFFLZ4";

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "compression"), allow(dead_code))]
pub(crate) struct Packing {
    pub compress_above: Option<usize>,
    pub limit: usize,
}

impl Default for Packing {
    fn default() -> Packing {
        Packing {
            compress_above: None,
            limit: 64 << 20,
        }
    }
}

/// Whether an item with these flags may be compressed.
pub(crate) fn is_compressed(flags: u32) -> bool {
    flags & COMPRESSED != 0
}

#[inline]
fn compressed_part(raw: &Raw) -> Option<&[u8]> {
    raw.bytes
        .strip_prefix(MAGIC)
        .filter(|_| is_compressed(raw.flags))
}

impl Packing {
    #[inline]
    pub fn pack(&self, raw: Raw) -> Result<Raw> {
        if compressed_part(&raw).is_some() {
            return Err(Error::new(
                ErrorKind::Encode,
                "flag bit 15 is reserved for compression",
            ));
        }
        #[cfg(feature = "compression")]
        if let Some(compressed) = self.compress(&raw) {
            return Ok(compressed);
        }
        Ok(raw)
    }

    #[inline]
    pub fn unpack(&self, raw: Raw) -> Result<Raw> {
        match compressed_part(&raw) {
            None => Ok(raw),
            Some(part) => Ok(Raw {
                bytes: self.decompress(part)?.into(),
                flags: raw.flags & !COMPRESSED,
            }),
        }
    }

    /// A value over the limit stays as it is, since it could not be read back.
    #[cfg(feature = "compression")]
    fn compress(&self, raw: &Raw) -> Option<Raw> {
        let len = raw.bytes.len();
        // Anything short enough to be a counter has to stay one.
        if len <= self.compress_above?.max(32) || len > self.limit || is_compressed(raw.flags) {
            return None;
        }
        let header = u32::try_from(len).ok()?.to_le_bytes();
        let block = lz4_flex::block::compress(&raw.bytes);
        (MAGIC.len() + header.len() + block.len() < len).then(|| Raw {
            bytes: [MAGIC, &header, &block].concat().into(),
            flags: raw.flags | COMPRESSED,
        })
    }

    #[cfg(feature = "compression")]
    fn decompress(&self, part: &[u8]) -> Result<Vec<u8>> {
        let corrupt = || decode_error(format_args!("because its compressed data is corrupt"));
        let (header, block) = part.split_first_chunk().ok_or_else(corrupt)?;
        let (len, limit) = (u32::from_le_bytes(*header) as usize, self.limit);
        if len > limit {
            return Err(decode_error(format_args!(
                "because it expands to {len} bytes, over the limit of {limit}"
            )));
        }
        // LZ4 cannot expand further than this, so a false length allocates nothing.
        if len / 255 > block.len() {
            return Err(corrupt());
        }
        lz4_flex::block::decompress(block, len)
            .ok()
            .filter(|bytes| bytes.len() == len)
            .ok_or_else(corrupt)
    }

    #[cfg(not(feature = "compression"))]
    fn decompress(&self, _: &[u8]) -> Result<Vec<u8>> {
        Err(decode_error(format_args!(
            "because it is compressed, and the `compression` feature is off"
        )))
    }
}

#[cfg(all(test, feature = "compression"))]
mod tests {
    use bytes::Bytes;

    use super::*;

    /// Values written by any release must stay readable.
    #[test]
    fn the_stored_format_is_frozen() {
        let stored = Raw {
            bytes: Bytes::from_static(b"\xFFLZ4\x28\0\0\0\x1Fa\x01\0\x0F\x50aaaaa"),
            flags: 0x8003,
        };
        let read = Packing::default().unpack(stored).unwrap();
        assert_eq!(
            read,
            Raw {
                bytes: vec![b'a'; 40].into(),
                flags: 3
            }
        );
    }

    #[test]
    fn a_false_length_is_refused() {
        for header in [
            b"\xFFLZ4\xFF\xFF\xFF\xFF\0",
            b"\xFFLZ4\0\0\0\x01\0",
            b"\xFFLZ4\x05\0\0\0\0",
        ] {
            let stored = Raw {
                bytes: Bytes::from_static(header),
                flags: COMPRESSED,
            };
            assert_eq!(
                Packing::default().unpack(stored).unwrap_err().kind(),
                ErrorKind::Decode
            );
        }
    }
}
