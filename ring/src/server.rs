//! One entry of a server list.

use std::fmt;
use std::str::FromStr;

use crate::address::{is_list_syntax, is_path, parse_endpoint, parse_weight_suffix, write_weight};
use crate::error::quoted;
use crate::{Address, Balancer, Endpoint, Error};

/// Far above any real entry, and low enough that a wrong file is refused at once.
const MAX_ENTRY_BYTES: usize = 16 * 1024;
const MAX_NAME_BYTES: usize = 512;

/// One shard: something that owns keys.
///
/// It is written `[name=]host[:port][:weight]` or `[name=]/socket/path[:weight]`. A shard that
/// is reached through several endpoints, such as a tier of proxies, is written
/// `name=BALANCER(endpoint|endpoint)[:weight]`.
///
/// ```
/// use memshard_ring::Server;
///
/// let server: Server = "cache1:11212:3".parse()?;
/// assert_eq!((server.id(), server.weight()), ("cache1:11212", 3));
///
/// let tier: Server = "tier=weighted-round-robin(a:11211:3|b:11211)".parse()?;
/// assert_eq!((tier.id(), tier.endpoints().len()), ("tier", 2));
/// # Ok::<(), memshard_ring::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Server {
    id: String,
    named: bool,
    weight: u32,
    balancer: Option<Balancer>,
    /// Never empty.
    endpoints: Vec<Endpoint>,
}

impl Server {
    /// The name in front of `=`, if there is one.
    pub fn name(&self) -> Option<&str> {
        self.named.then_some(&self.id)
    }

    /// The name, else `host:port` or the socket path. Unique within a list.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its share of the keys, relative to the other servers' weights.
    pub fn weight(&self) -> u32 {
        self.weight
    }

    /// The same server with another weight.
    ///
    /// # Errors
    ///
    /// The weight is not from 1 to [`MAX_WEIGHT`](crate::MAX_WEIGHT).
    pub fn with_weight(self, weight: u32) -> Result<Self, Error> {
        match parse_weight_suffix(&format!(":{weight}")) {
            Ok(weight) => Ok(Self { weight, ..self }),
            Err(problem) => Err(Error::in_server(&self.id, problem)),
        }
    }

    /// Where to connect: exactly one endpoint unless the server has a balancer.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// How calls are spread over the endpoints; `None` for a plain server.
    pub fn balancer(&self) -> Option<Balancer> {
        self.balancer
    }

    /// The address of a plain server; `None` if it has a balancer.
    pub fn address(&self) -> Option<&Address> {
        self.balancer.is_none().then(|| &self.endpoints[0].address)
    }

    fn parse(entry: &str) -> Result<Self, String> {
        if entry.len() > MAX_ENTRY_BYTES {
            return Err(format!("an entry is limited to {MAX_ENTRY_BYTES} bytes"));
        }
        if entry.contains(char::is_control) {
            return Err("it contains a control character".into());
        }
        let (name, target) = split_name(entry);
        name.map(check_name).transpose()?;
        match target.split_once('(') {
            Some((balancer, rest)) if !is_path(target) => Self::balanced(name, balancer, rest),
            _ => Self::plain(name, target),
        }
    }

    fn plain(name: Option<&str>, target: &str) -> Result<Self, String> {
        let Endpoint { address, weight } = parse_endpoint(target)?;
        Ok(Self {
            id: name.map_or_else(|| address.to_string(), String::from),
            named: name.is_some(),
            weight,
            balancer: None,
            endpoints: vec![Endpoint { address, weight: 1 }],
        })
    }

    fn balanced(name: Option<&str>, balancer: &str, rest: &str) -> Result<Self, String> {
        let balancer: Balancer = balancer.parse().map_err(|e: Error| e.to_string())?;
        let name = name.ok_or_else(|| {
            format!("a server with a balancer needs a name; write NAME={balancer}(A|B)")
        })?;
        let (inside, suffix) = rest.split_once(')').ok_or("the closing ) is missing")?;
        if inside.contains(',') {
            return Err("endpoints are separated by |, not by commas".into());
        }
        let endpoints = inside
            .split('|')
            .map(|text| parse_endpoint(text.trim()))
            .collect::<Result<Vec<_>, _>>()?;
        if !balancer.is_weighted() && endpoints.iter().any(|endpoint| endpoint.weight != 1) {
            return Err(format!(
                "{balancer} would ignore the endpoints' weights; use weighted-{balancer}"
            ));
        }
        Ok(Self {
            id: name.into(),
            named: true,
            weight: parse_weight_suffix(suffix)?,
            balancer: Some(balancer),
            endpoints,
        })
    }
}

fn split_name(entry: &str) -> (Option<&str>, &str) {
    match entry.split_once('=') {
        // An = may also be part of a socket path or of a URL's query.
        Some((name, target)) if !is_path(name) && !name.contains("://") => (Some(name), target),
        _ => (None, entry),
    }
}

fn check_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(format!(
            "the name before = must have 1 to {MAX_NAME_BYTES} bytes; put no space around ="
        ));
    }
    // Names are hashed, so a stray quote or an invisible character would move keys unseen.
    let refused = |c: char| is_list_syntax(c) || c.escape_debug().len() > 1;
    match name.chars().find(|&c| refused(c)) {
        Some(bad) => Err(format!("a name cannot contain {bad:?}")),
        None => Ok(()),
    }
}

/// Refuses `user:password@host`, and shows only what follows the last `@`.
pub(crate) fn refuse_credentials(entry: &str) -> Result<(), Error> {
    let Some((before, after)) = entry.rsplit_once('@') else {
        return Ok(());
    };
    let in_socket_path = |part: &str| {
        let target = split_name(part.trim()).1;
        !part.contains('@') || is_path(target.split_once("://").map_or(target, |url| url.1))
    };
    if entry[..=before.len()].split(['(', '|']).all(in_socket_path) {
        return Ok(());
    }
    Err(Error::new(format!(
        "server {}: user:password@ is not accepted in a server list; credentials are set separately",
        quoted(&format!("...@{after}"))
    )))
}

impl FromStr for Server {
    type Err = Error;

    fn from_str(entry: &str) -> Result<Self, Error> {
        let entry = entry.trim();
        refuse_credentials(entry)?;
        Self::parse(entry).map_err(|problem| Error::in_server(entry, problem))
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.name() {
            write!(f, "{name}=")?;
        }
        let endpoints: Vec<_> = self.endpoints.iter().map(Endpoint::to_string).collect();
        let endpoints = endpoints.join("|");
        match self.balancer {
            Some(balancer) => write!(f, "{balancer}({endpoints})")?,
            None => f.write_str(&endpoints)?,
        }
        write_weight(f, self.weight)
    }
}
