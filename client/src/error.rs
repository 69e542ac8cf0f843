//! The one error type.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as returned by codecs and discovery sources.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed, on which server, and whether it may have been applied.
///
/// The message is complete by itself, and never holds a value or a credential. Where an I/O, TLS,
/// codec or discovery error was the cause, [`source`](std::error::Error::source) is that error.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    effect: Effect,
    server: Option<Arc<str>>,
    message: Cow<'static, str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The key or prefix is empty, too long, holds a forbidden byte, or has no owner.
    InvalidKey,
    /// A server list, option or argument is wrong.
    Config,
    /// The value could not be encoded.
    Encode,
    /// The stored value is not of the type asked for.
    Decode,
    /// The value is larger than the server accepts.
    TooLarge,
    /// The server is down, or the connection was lost.
    Unavailable,
    /// The deadline passed.
    Timeout,
    /// The server's queue is full.
    Overloaded,
    /// The reply made no sense; the connection was replaced.
    Protocol,
    /// The server answered with an error of its own.
    Server,
    /// The server wants credentials, or refused them.
    Authentication,
    /// The TLS handshake failed.
    Tls,
    /// This server or proxy cannot do that.
    Unsupported,
    /// Other writers kept changing the key.
    Contended,
    /// The client was closed.
    Closed,
}

/// What a failed call did to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    /// The command never left this process.
    NotSent,
    /// The server answered, and the command was not applied.
    Refused,
    /// The command was sent and may have been applied.
    Unknown,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Error {
        Error(Arc::new(Details {
            kind,
            effect: Effect::NotSent,
            server: None,
            message: message.into(),
            source: None,
        }))
    }

    pub(crate) fn config(cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Config, cause.to_string())
    }

    pub(crate) fn closed() -> Error {
        Error::new(ErrorKind::Closed, "the client is closed")
    }

    /// Quotes the start of a server's line, made safe to print.
    pub(crate) fn quoting(kind: ErrorKind, what: &str, line: &[u8]) -> Error {
        let start = &line[..line.len().min(100)];
        Error::new(kind, format!("{what}: {}", start.escape_ascii()))
    }

    /// An error line from a server.
    pub(crate) fn answered(line: &[u8]) -> Error {
        Error::quoting(ErrorKind::Server, "the server answered", line)
    }

    pub(crate) fn unasked_reply() -> Error {
        Error::new(
            ErrorKind::Protocol,
            "a reply arrived that was not asked for",
        )
    }

    pub(crate) fn unlisted(server: &Arc<str>) -> Error {
        let why = "the fleet uses this server, and it is not in this client's list";
        Error::new(ErrorKind::Unavailable, why).on(server)
    }

    pub(crate) fn caused_by(mut self, source: impl Into<BoxError>) -> Error {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// The same failure, with its server and source, in other words.
    pub(crate) fn reworded(&self, kind: ErrorKind, message: String) -> Error {
        Error(Arc::new(Details {
            kind,
            message: message.into(),
            ..Details::clone(&self.0)
        }))
    }

    pub(crate) fn on(mut self, server: &Arc<str>) -> Error {
        if self.0.server.is_none() {
            Arc::make_mut(&mut self.0).server = Some(server.clone());
        }
        self
    }

    /// Names the key in the message.
    #[cold]
    pub(crate) fn about(mut self, key: &impl fmt::Display) -> Error {
        let message = format!("key \"{key}\": {}", self.0.message);
        Arc::make_mut(&mut self.0).message = message.into();
        self
    }

    pub(crate) fn with_effect(mut self, effect: Effect) -> Error {
        if self.0.effect != effect {
            Arc::make_mut(&mut self.0).effect = effect;
        }
        self
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// The cause, for matching.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the command was not sent, was refused, or may have been applied.
    pub fn effect(&self) -> Effect {
        self.0.effect
    }

    /// Whether the cache failed, as opposed to the caller: see [`ErrorKind::is_outage`].
    pub fn is_outage(&self) -> bool {
        self.0.kind.is_outage()
    }

    /// The server involved, if the call got as far as choosing one.
    pub fn server(&self) -> Option<&str> {
        self.0.server.as_deref()
    }
}

impl ErrorKind {
    /// A snake-case name, for metric labels and logs.
    pub fn name(self) -> &'static str {
        match self {
            ErrorKind::InvalidKey => "invalid_key",
            ErrorKind::Config => "config",
            ErrorKind::Encode => "encode",
            ErrorKind::Decode => "decode",
            ErrorKind::TooLarge => "too_large",
            ErrorKind::Unavailable => "unavailable",
            ErrorKind::Timeout => "timeout",
            ErrorKind::Overloaded => "overloaded",
            ErrorKind::Protocol => "protocol",
            ErrorKind::Server => "server",
            ErrorKind::Authentication => "authentication",
            ErrorKind::Tls => "tls",
            ErrorKind::Unsupported => "unsupported",
            ErrorKind::Contended => "contended",
            ErrorKind::Closed => "closed",
        }
    }

    /// Whether the cache failed, as opposed to the caller asking for something wrong. These are
    /// the errors to carry on without the cache for, and the ones that
    /// [`errors_as_misses`](crate::Builder::errors_as_misses) hides: `Unavailable`, `Timeout`,
    /// `Overloaded`, `Protocol`, `Server`, `Authentication` and `Tls`.
    pub fn is_outage(self) -> bool {
        use ErrorKind::*;
        matches!(
            self,
            Unavailable | Timeout | Overloaded | Protocol | Server | Authentication | Tls
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(server) = &self.0.server else {
            return f.write_str(&self.0.message);
        };
        let effect = match (self.0.kind, self.0.effect) {
            (ErrorKind::Decode, _) => "",
            (_, Effect::NotSent) => " (not sent)",
            (_, Effect::Refused) => " (refused)",
            (_, Effect::Unknown) => " (outcome unknown: it may have been applied)",
        };
        write!(f, "{server}: {}{effect}", self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}
