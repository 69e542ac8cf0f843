use std::fmt;

/// A server list, scheme, route table, hash tag or balancer was refused.
///
/// The message names the entry at fault. It is safe to log: control characters are escaped
/// and a `user:password@` part and the values of options are left out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
}

impl Error {
    /// An error with this message, for a [`CustomScheme`](crate::CustomScheme) to return.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
        }
    }

    pub(crate) fn in_server(entry: &str, problem: impl fmt::Display) -> Self {
        Self::new(format!("server {}: {problem}", quoted(entry)))
    }

    pub(crate) fn on_line(self, line: usize) -> Self {
        Self::new(format!("line {line}: {self}"))
    }
}

/// The advice for text that looks like a piece of a configuration file.
pub(crate) const ONLY_SERVERS: &str =
    "write only the servers, as [NAME=]HOST:PORT with commas between them";

/// A user's text as it may appear in a message: escaped, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN_CHARS: usize = 120;
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// A key has no server. Only route tables and custom schemes refuse keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The route table goes by a number, and the key has no digit.
    #[error("the key has no number, and the route table places keys by their number")]
    NoNumber,
    /// The key's number is below the first range or above the last.
    #[error("the key's number is outside every range of the route table")]
    OutOfRange,
    /// A custom scheme would not place the key, or chose a server that is not in the list.
    #[error("the custom scheme has no server for the key")]
    Refused,
}
