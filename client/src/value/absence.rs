//! The item that says "this row does not exist". This is a stored format.
//!
//! It starts as a compressed value does, with an impossible length. So no value can be stored in
//! this form, and a release that does not know it reports an error instead of returning its bytes.

use bytes::Bytes;

use super::Raw;

const BYTES: &[u8] = b"\xFFLZ4none";
const FLAGS: u16 = 0xC000;

pub(crate) const ABSENCE: Raw = Raw {
    bytes: Bytes::from_static(BYTES),
    flags: FLAGS as u32,
};

#[inline]
pub(crate) fn is_absence(raw: &Raw) -> bool {
    // The upper flags may hold a stamp.
    raw.flags as u16 == FLAGS && raw.bytes == BYTES
}

/// For an item of `len` bytes that may have been read without them.
#[inline]
pub(crate) fn looks_like_absence(raw: &Raw, len: u32) -> bool {
    raw.flags as u16 == FLAGS
        && len as usize == BYTES.len()
        && (raw.bytes.is_empty() || raw.bytes == BYTES)
}
