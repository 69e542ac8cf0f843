//! One place to connect to, and its `host[:port][:weight]` text.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::{ONLY_SERVERS, quoted};

/// The port of a server that is written without one.
pub const DEFAULT_PORT: u16 = 11211;

/// The largest weight of a server or an endpoint.
pub const MAX_WEIGHT: u32 = 1_000_000;

const CLUSTER_ADVICE: &str =
    "this names a discovery source, not a server; give it alone, as a configuration string";

/// Where a server listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address {
    /// A TCP host and port.
    Tcp {
        /// A host name or an IP address as it was written, IPv6 without its brackets.
        host: String,
        /// The port.
        port: u16,
    },
    /// The path of a Unix socket.
    Unix(PathBuf),
}

impl Address {
    /// One spelling for all that are known, without DNS, to mean this address.
    pub(crate) fn canonical(&self) -> Address {
        match self {
            Address::Tcp { host, port } => Address::Tcp {
                host: match host.parse::<Ipv6Addr>() {
                    Ok(ip) => ip.to_canonical().to_string(),
                    Err(_) => host.to_ascii_lowercase(),
                },
                port: *port,
            },
            Address::Unix(_) => self.clone(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Address::Tcp { host, port } => write!(f, "{host}:{port}"),
            Address::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

/// One of the addresses through which a [`Server`](crate::Server) is reached.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Endpoint {
    /// Where to connect.
    pub address: Address,
    /// Its share of the server's calls under a weighted balancer; 1 for a plain server.
    pub weight: u32,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)?;
        write_weight(f, self.weight)
    }
}

pub(crate) fn write_weight(f: &mut fmt::Formatter<'_>, weight: u32) -> fmt::Result {
    if weight == 1 {
        return Ok(());
    }
    write!(f, ":{weight}")
}

pub(crate) fn is_path(text: &str) -> bool {
    text.starts_with('/') || text.starts_with("./")
}

/// Takes off `unix:`, `inet:`, `inet6:` or `tcp:`. Before a port, these are names of hosts.
pub(crate) fn strip_family(text: &str) -> &str {
    let Some((family, rest)) = text.split_once(':') else {
        return text;
    };
    let is = |name: &str| family.eq_ignore_ascii_case(name);
    let is_host = || {
        !split_before_colon(rest)
            .0
            .bytes()
            .all(|b| b.is_ascii_digit())
    };
    let fits = if is_path(rest) {
        is("unix") && !rest.starts_with("//")
    } else {
        (is("inet") || is("inet6") || is("tcp")) && is_host()
    };
    if fits { rest } else { text }
}

/// Reads an address and its weight. The caller adds the entry to the error.
pub(crate) fn parse_endpoint(text: &str) -> Result<Endpoint, String> {
    refuse_discovery(text)?;
    let Some((protocol, rest)) = text.split_once("://") else {
        let text = strip_family(text);
        return if is_path(text) {
            parse_unix(text)
        } else {
            parse_tcp(text)
        };
    };
    match protocol.to_ascii_lowercase().as_str() {
        "memcache" | "memcached" | "unix" if is_path(rest) => parse_unix(rest),
        "memcache" | "memcached" | "tcp" => parse_tcp(rest.strip_suffix('/').unwrap_or(rest)),
        "unix" => Err("a socket path starts with / or ./".into()),
        _ => Err(format!(
            "unknown protocol {}; use memcache://, tcp://, unix:// or none",
            quoted(protocol)
        )),
    }
}

/// `dns+name` stands for every address of the name, which takes a lookup to know.
fn refuse_discovery(text: &str) -> Result<(), String> {
    let Some((kind, target)) = text.split_once('+') else {
        return Ok(());
    };
    let advice = match kind.to_ascii_lowercase().as_str() {
        "dns" => "give it alone, as a configuration string, or use",
        "cluster" => return Err(CLUSTER_ADVICE.into()),
        "dnssrv" | "dnssrvnoa" => "SRV records are not read, so write dns+NAME:PORT alone, or use",
        _ => return Ok(()),
    };
    let arguments = match parse_tcp(target).map(|endpoint| endpoint.address) {
        Ok(Address::Tcp { host, port }) if !host.starts_with('_') => {
            format!("{}, {port}", quoted(&host))
        }
        _ => "\"NAME\", PORT".into(),
    };
    Err(format!(
        "this names a discovery source, not a server; {advice} Builder::discover(Dns::new({arguments}))"
    ))
}

fn parse_unix(text: &str) -> Result<Endpoint, String> {
    if text.starts_with("//") {
        return Err("a socket path starts with one /, a URL with tcp://, a comment with #".into());
    }
    let (path, suffix) = split_before_colon(text);
    // Any text is a path, so the end of a string or an array would go unnoticed.
    if path.ends_with(['"', '\'']) || (path.ends_with(']') && !path.contains('[')) {
        return Err("a socket path ends in a quote or ] that was never opened; remove it".into());
    }
    if let Some(bad) = path.chars().find(|&c| is_list_syntax(c)) {
        return Err(format!("a socket path cannot contain {bad:?}"));
    }
    Ok(Endpoint {
        address: Address::Unix(path.into()),
        weight: parse_weight_suffix(suffix)?,
    })
}

fn parse_tcp(text: &str) -> Result<Endpoint, String> {
    let (host, suffix) = match text.strip_prefix('[') {
        Some(bracketed) => split_ipv6(bracketed)?,
        None => split_host(text)?,
    };
    let (port, suffix) = match suffix.strip_prefix(':').map(split_before_colon) {
        Some((port, _)) if host == "unix" && decimal::<u64>(port).is_none() => {
            return Err("a socket path starts with / or ./".into());
        }
        Some((port, suffix)) => (parse_port(port)?, suffix),
        None => (DEFAULT_PORT, suffix),
    };
    Ok(Endpoint {
        address: Address::Tcp {
            host: host.into(),
            port,
        },
        weight: parse_weight_suffix(suffix)?,
    })
}

fn split_ipv6(text: &str) -> Result<(&str, &str), String> {
    let (host, suffix) = text.split_once(']').ok_or("the closing ] is missing")?;
    let (ip, zone) = host.split_once('%').unwrap_or((host, ""));
    if ip.parse::<Ipv6Addr>().is_err() || !zone.chars().all(is_host_char) {
        return Err(format!(
            "{} is not an IPv6 address; write a host without brackets, and leave out headings",
            quoted(host)
        ));
    }
    Ok((host, suffix))
}

fn split_host(text: &str) -> Result<(&str, &str), String> {
    let colons = text.matches(':').count();
    if text.contains("::") || colons >= 7 {
        return Err("an IPv6 address is ambiguous without brackets; write [ADDRESS]:PORT".into());
    }
    if colons > 2 {
        return Err("too many colons; write HOST:PORT:WEIGHT, and commas between servers".into());
    }
    let (host, suffix) = split_before_colon(text);
    if let Some(bad) = host.chars().find(|&c| !is_host_char(c)) {
        return Err(format!("a host cannot contain {bad:?}; {ONLY_SERVERS}"));
    }
    if suffix == ":" {
        return Err(format!("the port is missing; {ONLY_SERVERS}"));
    }
    if !host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') {
        return Err("the host is missing, or does not start with a letter or a digit".into());
    }
    // Resolvers take "11211" or "10.0.1" for an IP address, which nobody means.
    let numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
    if numeric && host.parse::<Ipv4Addr>().is_err() {
        return Err("this is neither a host name nor an IPv4 address; write HOST:PORT".into());
    }
    Ok((host, suffix))
}

fn is_host_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')
}

/// Whether a list would read `c` as something other than part of a name or a path.
pub(crate) fn is_list_syntax(c: char) -> bool {
    c.is_whitespace() || matches!(c, ',' | ';' | '#' | '(' | '|' | ')')
}

fn split_before_colon(text: &str) -> (&str, &str) {
    text.split_at(text.find(':').unwrap_or(text.len()))
}

fn parse_port(text: &str) -> Result<u16, String> {
    decimal(text)
        .filter(|&port| port != 0)
        .ok_or_else(|| format!("port {} is not a number from 1 to 65535", quoted(text)))
}

/// Reads what may end an entry: nothing, or `:weight`.
pub(crate) fn parse_weight_suffix(suffix: &str) -> Result<u32, String> {
    if suffix.is_empty() {
        return Ok(1);
    }
    let Some(text) = suffix.strip_prefix(':') else {
        return Err(format!("unexpected {} at the end", quoted(suffix)));
    };
    decimal(text)
        .filter(|weight| (1..=MAX_WEIGHT).contains(weight))
        .ok_or_else(|| {
            format!(
                "weight {} is not a whole number from 1 to {MAX_WEIGHT}",
                quoted(text)
            )
        })
}

/// Digits only: `str::parse` would also take a sign.
pub(crate) fn decimal<T: FromStr>(text: &str) -> Option<T> {
    let digits_only = text.bytes().all(|byte| byte.is_ascii_digit());
    digits_only.then(|| text.parse().ok())?
}
