//! Parses the meta commands and their flags.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

use super::{
    BAD_FORMAT, Command, Delta, Parsed, Parser, Store, StoreMode, UNKNOWN, first_word, number,
    signed, unsigned, words,
};

const BAD_TOKEN: &str = "CLIENT_ERROR bad token in command line format";
const BAD_FLAG: &str = "CLIENT_ERROR invalid or duplicate flag";
const LONGEST_OPAQUE: usize = 31;
const MOST_WORDS: usize = 19;

#[derive(Debug, PartialEq)]
pub(crate) struct Meta {
    pub key: Bytes,
    pub flags: MetaFlags,
}

/// Flags whose tokens have been checked. The text is kept because they act in order.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct MetaFlags {
    text: Bytes,
    /// One bit for each ASCII character.
    seen: u128,
}

impl MetaFlags {
    pub fn has(&self, flag: u8) -> bool {
        self.seen & (1 << flag) != 0
    }

    /// Each flag with its token.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &[u8])> {
        words(&self.text).map(|word| (word[0], &word[1..]))
    }

    pub fn ttl(&self, flag: u8) -> Option<i32> {
        self.token(flag).and_then(signed)
    }

    pub fn number(&self, flag: u8) -> Option<u64> {
        self.token(flag).and_then(number)
    }

    fn token(&self, wanted: u8) -> Option<&[u8]> {
        if !self.has(wanted) {
            return None;
        }
        self.iter()
            .find_map(|(flag, token)| (flag == wanted).then_some(token))
    }
}

impl Meta {
    fn parse(mut key: Bytes, text: Bytes) -> Parsed<Self> {
        let mut flags = MetaFlags { text, seen: 0 };
        let mut seen = 0;
        // memcached stops at a bad flag, but reports only the last bad token.
        let mut bad_token = None;
        for (flag, token) in flags.iter() {
            if flag >= 127 || seen & (1 << flag) != 0 {
                return Err("CLIENT_ERROR duplicate flag");
            }
            seen |= 1 << flag;
            bad_token = token_error(flag, token)?.or(bad_token);
            if flag == b'b' {
                match BASE64_STANDARD.decode(&key) {
                    Ok(decoded) => key = decoded.into(),
                    Err(_) => bad_token = Some("CLIENT_ERROR error decoding key"),
                }
            }
        }
        flags.seen = seen;
        bad_token.map_or(Ok(Self { key, flags }), Err)
    }

    fn with_valid_opaque(self) -> Parsed<Self> {
        match self.flags.token(b'O') {
            Some(opaque) if opaque.len() > LONGEST_OPAQUE => {
                Err("CLIENT_ERROR opaque token too long")
            }
            _ => Ok(self),
        }
    }

    fn into_store(self) -> Parsed {
        let Self { key, flags } = self;
        let mode = match flags.token(b'M') {
            None | Some(b"S" | b"R") if flags.has(b'C') => StoreMode::Cas,
            None | Some(b"S") => StoreMode::Set,
            Some(b"R") => StoreMode::Replace,
            Some(b"E") => StoreMode::Add,
            Some(b"A") => StoreMode::Append,
            Some(b"P") => StoreMode::Prepend,
            Some(_) => return Err("CLIENT_ERROR invalid mode for ms M token"),
        };
        Ok(Command::Store(Store {
            mode,
            key,
            value: Bytes::new(),
            flags: flags.token(b'F').and_then(unsigned).unwrap_or(0),
            ttl: flags.ttl(b'T').unwrap_or(0),
            cas: flags.number(b'C').unwrap_or(0),
            meta: Some(flags),
        }))
    }

    fn into_count(self) -> Parsed {
        let amount = self.flags.number(b'D').unwrap_or(1);
        let delta = match self.flags.token(b'M') {
            None | Some(b"I" | b"+") => Delta::Add(amount),
            Some(b"D" | b"-") => Delta::Subtract(amount),
            Some(_) => return Err("CLIENT_ERROR invalid mode for ma M token"),
        };
        Ok(Command::MetaCount(self, delta))
    }
}

/// What is wrong with a flag's token, if anything. Fails on an unknown flag.
fn token_error(flag: u8, token: &[u8]) -> Parsed<Option<&'static str>> {
    let is_number = || number::<u64>(token).is_some();
    let (valid, error) = match flag {
        b'T' | b'N' | b'R' => (signed(token).is_some(), BAD_TOKEN),
        b'C' => (is_number(), BAD_TOKEN),
        b'F' => (is_number(), BAD_FORMAT),
        b'J' => (is_number(), "CLIENT_ERROR invalid numeric initial value"),
        b'D' => (is_number(), "CLIENT_ERROR invalid numeric delta value"),
        b'M' => (
            token.len() == 1,
            "CLIENT_ERROR incorrect length for M token",
        ),
        _ if b"bcfhklqstuvILOP".contains(&flag) => return Ok(None),
        _ => return Err("CLIENT_ERROR invalid flag"),
    };
    Ok((!valid).then_some(error))
}

impl Parser<'_> {
    pub(super) fn meta(&mut self, name: &[u8], rest: &[u8]) -> Parsed {
        if name == b"mn" {
            return Ok(Command::MetaNoop);
        }
        let (key, mut flags) = first_word(rest);
        if key.is_empty() {
            return Err(UNKNOWN);
        }
        let key = self.key(key)?;
        if words(self.line).count() > MOST_WORDS {
            return Err(match name {
                b"mg" => "CLIENT_ERROR options flags are too long",
                _ => "CLIENT_ERROR options flags too long",
            });
        }
        if name == b"ms" {
            let (length, after_length) = first_word(flags);
            self.expect_value(length)?;
            flags = after_length;
        }
        let meta = Meta::parse(key, self.line.slice_ref(flags));
        let meta = match name {
            b"md" | b"ma" => meta.map_err(|_| BAD_FLAG)?,
            _ => meta?,
        };
        let meta = meta.with_valid_opaque()?;
        match name {
            b"mg" => Ok(Command::MetaGet(meta)),
            b"ms" => meta.into_store(),
            b"md" => Ok(Command::MetaDelete(meta)),
            _ => meta.into_count(),
        }
    }
}
