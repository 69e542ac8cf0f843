//! The 32-bit hashes of other clients.

use md5::{Digest, Md5};

/// C's `char` is signed on x86, and the originals widen it.
fn sign_extended(byte: u8) -> u32 {
    byte as i8 as u32
}

/// The MD5 digest as four little-endian words.
#[inline(always)]
pub(crate) fn md5_words(bytes: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(Md5::digest(bytes).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}

pub(crate) fn md5(bytes: &[u8]) -> u32 {
    md5_words(bytes)[0]
}

/// The start of the SHA-1 digest, big-endian.
pub(crate) fn sha1(bytes: &[u8]) -> u32 {
    let digest = sha1::Sha1::digest(bytes);
    u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// Bob Jenkins's hash, as libmemcached has it.
pub(crate) fn one_at_a_time(bytes: &[u8]) -> u32 {
    let hash = bytes.iter().fold(0_u32, |hash, &byte| {
        let hash = hash.wrapping_add(sign_extended(byte)).wrapping_mul(1025);
        hash ^ (hash >> 6)
    });
    let hash = hash.wrapping_mul(9);
    (hash ^ (hash >> 11)).wrapping_mul(32769)
}

/// What twemproxy calls `fnv1a_64`: FNV-1a with its constants cut to 32 bits.
pub(crate) fn twemproxy_fnv(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x8422_2325, |hash, &byte| {
        (hash ^ sign_extended(byte)).wrapping_mul(0x1b3)
    })
}

pub(crate) fn times_33(bytes: &[u8]) -> u32 {
    bytes.iter().fold(5813_u32, |hash, &byte| {
        hash.wrapping_mul(33).wrapping_add(sign_extended(byte))
    })
}
