//! A server list as the caller gives it.

use memshard_ring::{Scheme, Server, parse_servers};

use crate::error::{Error, Result};

/// A list of servers, and optionally the scheme that places keys on them.
///
/// Any list of strings converts into one, so it is needed by name only to change the scheme. A
/// server is written `[name=]host[:port][:weight]`, or is the path of a Unix socket. One string
/// may hold several, apart by commas or white space.
///
/// ```
/// use memshard::{Layout, Scheme};
///
/// let layout = Layout::from(["cache1", "cache2:11212:3"]).scheme(Scheme::Ketama);
/// ```
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) servers: Result<Vec<Server>>,
    pub(crate) scheme: Option<Scheme>,
}

impl Layout {
    /// Places keys by `scheme`, instead of by the client's present one.
    #[must_use]
    pub fn scheme(mut self, scheme: Scheme) -> Layout {
        self.scheme = Some(scheme);
        self
    }

    pub(crate) fn of(servers: Result<Vec<Server>>) -> Layout {
        Layout {
            servers,
            scheme: None,
        }
    }
}

impl<I: IntoIterator<Item: AsRef<str>>> From<I> for Layout {
    fn from(servers: I) -> Layout {
        Layout::of(parse_servers(servers).map_err(Error::config))
    }
}

/// A list of servers: one string, any list of strings, or a [`Layout`]. It has no options.
///
/// `Form` is always inferred. It is there because Rust cannot otherwise tell a string from a list.
#[diagnostic::on_unimplemented(note = "give one string, a list of strings or a `Layout`")]
pub trait IntoLayout<Form> {
    /// The list. If it is invalid, the call that uses it says so.
    fn into_layout(self) -> Layout;
}

impl<T: AsRef<str>> IntoLayout<String> for T {
    fn into_layout(self) -> Layout {
        Layout::from([self])
    }
}

impl<T: Into<Layout>> IntoLayout<Layout> for T {
    fn into_layout(self) -> Layout {
        self.into()
    }
}
