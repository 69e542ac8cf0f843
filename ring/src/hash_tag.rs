use std::fmt;
use std::str::FromStr;

use memchr::memchr;

use crate::Error;
use crate::error::quoted;

/// Two delimiters that mark the part of a key to hash, so that related keys share a server.
///
/// ```
/// let tag: memshard_ring::HashTag = "{}".parse()?;
/// assert_eq!(tag.select(b"cart:{user7}:items"), b"user7");
/// assert_eq!(tag.select(b"plain"), b"plain");
/// # Ok::<(), memshard_ring::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HashTag {
    open: u8,
    close: u8,
}

impl HashTag {
    /// What lies between the first opening delimiter and the next closing one; the whole key
    /// if that is nothing.
    pub fn select<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        let tagged = memchr(self.open, key).and_then(|open| {
            let rest = &key[open + 1..];
            Some(&rest[..memchr(self.close, rest)?])
        });
        tagged.filter(|part| !part.is_empty()).unwrap_or(key)
    }
}

impl FromStr for HashTag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match *text.as_bytes() {
            [open, close] if open.is_ascii_graphic() && close.is_ascii_graphic() => {
                Ok(Self { open, close })
            }
            _ => Err(Error::new(format!(
                "hash tag {} is not two visible ASCII characters, such as {{}}",
                quoted(text)
            ))),
        }
    }
}

impl fmt::Display for HashTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", char::from(self.open), char::from(self.close))
    }
}
