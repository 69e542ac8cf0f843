//! The stored form of a key that memcached would not take. The guide specifies it.
//!
//! It depends on no option, so that all processes agree on it while a layout changes. It begins
//! as the key does, so that prefixes, hash tags and route tables still apply.

use memchr::memchr;
use sha2::{Digest, Sha256};

use super::{Key, MAX_LEN, OWN_PREFIX, SEPARATORS, fits};
use crate::error::{Error, ErrorKind, Result};

const MARKER: &[u8] = b"~sha256~";
const DIGEST_DIGITS: usize = 64;
const MAX_START_LEN: usize = MAX_LEN - MARKER.len() - DIGEST_DIGITS;
/// With its braces.
const MAX_TAG_LEN: usize = 50;
const MAX_PREFIX_LEN: usize = MAX_START_LEN - MAX_TAG_LEN;

impl Key {
    /// Takes any `key`. `prefix` has already passed [`check_room_for_hash`].
    #[inline]
    pub fn hashed_if_needed(prefix: &[u8], key: &[u8]) -> Key {
        if fits(prefix, key) {
            let plain = Key::join(prefix, key);
            // Whoever chooses the key must not reach another key's item, or the roster.
            if !plain.is_own() && !has_marker(plain.bytes()) {
                return plain;
            }
        }
        Key {
            bytes: hashed_form(&[prefix, key].concat()).into(),
            prefix_len: prefix.len() as u8,
        }
    }
}

/// Checks that a prefix of this length stays whole in every hashed key.
pub(crate) fn check_room_for_hash(prefix_len: usize) -> Result<()> {
    if prefix_len > MAX_PREFIX_LEN {
        let why = format!(
            "the prefix is too long: {prefix_len} bytes, and hashed keys leave room for {MAX_PREFIX_LEN}"
        );
        return Err(Error::new(ErrorKind::InvalidKey, why));
    }
    Ok(())
}

#[inline]
fn has_marker(key: &[u8]) -> bool {
    let digits_at = key.len().saturating_sub(DIGEST_DIGITS);
    key[..digits_at].ends_with(MARKER)
}

fn hashed_form(whole: &[u8]) -> Vec<u8> {
    let tag = late_tag(whole).unwrap_or_default();
    let mut form = Vec::with_capacity(MAX_LEN);
    form.extend_from_slice(&whole[..whole.len().min(MAX_START_LEN - tag.len())]);
    form.extend_from_slice(tag);
    for byte in &mut form {
        *byte = if SEPARATORS.contains(byte) {
            b'_'
        } else {
            *byte
        };
    }
    if form.starts_with(OWN_PREFIX.as_bytes()) {
        form[0] = b'_';
    }
    form.extend_from_slice(MARKER);
    for byte in Sha256::digest(whole) {
        form.extend([byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]));
    }
    form
}

/// The first `{…}`, if shortening the key would cut it off.
fn late_tag(whole: &[u8]) -> Option<&[u8]> {
    let open = memchr(b'{', whole)?;
    let len = memchr(b'}', &whole[open..])? + 1;
    (open + len > MAX_START_LEN && len <= MAX_TAG_LEN).then(|| &whole[open..open + len])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stored(prefix: &str, key: &str) -> String {
        Key::hashed_if_needed(prefix.as_bytes(), key.as_bytes()).to_string()
    }

    /// What any release stored must stay readable. The digests are from Python's `hashlib`.
    #[test]
    fn the_stored_format_is_frozen() {
        let x = |count| "x".repeat(count);
        let spelled = format!("~sha256~{}", x(64));
        for (prefix, key, start, digest) in [
            (
                "",
                String::new(),
                String::new(),
                "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
            ),
            (
                "q:",
                "red shoes".into(),
                "q:red_shoes".into(),
                "dcaff80f470511bd19f548e5885d441209d96eb3935e628fc51f42bfbabda285",
            ),
            (
                "",
                "a\r\n\0b".into(),
                "a___b".into(),
                "3a37e3e0d6fa55a51c92f21426a21e73fd2c1d090d38fba091e22a54a9b882a6",
            ),
            (
                "",
                x(251),
                x(178),
                "90d738c31c5ee1241cbcd2ff3d4aa1257ba5b7d717c545c397d37dc060ecf7ff",
            ),
            (
                "",
                x(300) + "{u7}!",
                x(174) + "{u7}",
                "7e2cfa08c6b8b3d7e5983dd0fda8044692ac4ba7955670c31bad003c9285d7fe",
            ),
            (
                "",
                spelled.clone(),
                spelled,
                "e06c0728cd5f23f20eecf5e42ce6253c8843d5496255dcab5614bf57b7d52899",
            ),
            (
                "",
                "memshard:own:x".into(),
                "_emshard:own:x".into(),
                "3fe883ac0da1b7accdfeca4f9dd7caff1e13b474cf28612068b87046bf0cd650",
            ),
        ] {
            assert_eq!(stored(prefix, &key), format!("{start}~sha256~{digest}"));
        }
        assert_eq!(stored("q:", &x(248)), format!("q:{}", x(248)));
    }

    proptest! {
        #[test]
        fn every_key_fits_and_keeps_its_prefix_and_tag(
            prefix in "[a-z:]{0,128}",
            before in "[a-z \r\n\0é]{0,200}",
            tag in "[a-z0-9]{1,48}",
            after in "[a-z {}]{0,200}",
        ) {
            let text = format!("{before}{{{tag}}}{after}");
            let key = Key::hashed_if_needed(prefix.as_bytes(), text.as_bytes());
            prop_assert!(fits(b"", key.bytes()) && key.bytes().starts_with(prefix.as_bytes()));
            let braces: memshard_ring::HashTag = "{}".parse().unwrap();
            prop_assert_eq!(braces.select(key.without_prefix()), tag.as_bytes());
            prop_assert!(key == Key::hashed_if_needed(b"", (prefix + &text).as_bytes()));
        }
    }
}
