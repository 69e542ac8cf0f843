//! Bytes, strings, numbers and booleans, in the plain form that every language reads.

use std::borrow::Cow;
use std::str::FromStr;

use bytes::Bytes;

use super::{Decode, Encode, Raw, unflagged};
use crate::error::BoxError;

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self) -> Result<Raw, BoxError> {
        T::encode(self)
    }
}

impl Encode for Raw {
    fn encode(&self) -> Result<Raw, BoxError> {
        Ok(self.clone())
    }
}

impl Encode for Bytes {
    fn encode(&self) -> Result<Raw, BoxError> {
        Ok(self.clone().into())
    }
}

impl<const N: usize> Encode for [u8; N] {
    fn encode(&self) -> Result<Raw, BoxError> {
        self[..].encode()
    }
}

impl Encode for [u8] {
    fn encode(&self) -> Result<Raw, BoxError> {
        Ok(Bytes::copy_from_slice(self).into())
    }
}

impl Encode for str {
    fn encode(&self) -> Result<Raw, BoxError> {
        self.as_bytes().encode()
    }
}

impl Encode for Cow<'_, str> {
    fn encode(&self) -> Result<Raw, BoxError> {
        self.as_bytes().encode()
    }
}

macro_rules! owned_buffers {
    ($($buffer:ty),*) => {$(
        impl Encode for $buffer {
            fn encode(&self) -> Result<Raw, BoxError> {
                self[..].encode()
            }

            fn into_raw(self) -> Result<Raw, BoxError> {
                Ok(Bytes::from(self).into())
            }
        }
    )*};
}

owned_buffers!(String, Vec<u8>);

impl Decode for Raw {
    fn decode(raw: Raw) -> Result<Raw, BoxError> {
        Ok(raw)
    }
}

impl Decode for Bytes {
    #[inline]
    fn decode(raw: Raw) -> Result<Bytes, BoxError> {
        Ok(raw.bytes)
    }
}

impl Decode for Vec<u8> {
    fn decode(raw: Raw) -> Result<Vec<u8>, BoxError> {
        Ok(raw.bytes.into())
    }
}

impl Decode for String {
    fn decode(raw: Raw) -> Result<String, BoxError> {
        String::from_utf8(unflagged(raw)?.into()).map_err(|error| error.utf8_error().into())
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Encode for $integer {
            fn encode(&self) -> Result<Raw, BoxError> {
                itoa::Buffer::new().format(*self).encode()
            }
        }

        impl Decode for $integer {
            fn decode(raw: Raw) -> Result<$integer, BoxError> {
                parse(raw)
            }
        }
    )*};
}

integers!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize
);

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Encode for $float {
            fn encode(&self) -> Result<Raw, BoxError> {
                self.to_string().into_raw()
            }
        }

        impl Decode for $float {
            fn decode(raw: Raw) -> Result<$float, BoxError> {
                parse(raw)
            }
        }
    )*};
}

floats!(f32, f64);

impl Encode for bool {
    fn encode(&self) -> Result<Raw, BoxError> {
        Ok(Bytes::from_static(if *self { b"1" } else { b"0" }).into())
    }
}

impl Decode for bool {
    fn decode(raw: Raw) -> Result<bool, BoxError> {
        match unflagged(raw)?.trim_ascii_end() {
            b"1" | b"true" => Ok(true),
            b"0" | b"false" => Ok(false),
            _ => Err("it is not 1, 0, true or false".into()),
        }
    }
}

fn parse<T: FromStr<Err: Into<BoxError>>>(raw: Raw) -> Result<T, BoxError> {
    let bytes = unflagged(raw)?;
    // memcached pads a counter that got shorter with spaces.
    let digits = std::str::from_utf8(&bytes)?.trim_end_matches(' ');
    digits.parse().map_err(Into::into)
}
