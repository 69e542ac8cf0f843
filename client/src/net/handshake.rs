//! The first words on a connection: is it alive, who are we, and what can it do?

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use memshard_ring::Address;

use super::{Network, Session, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::key::Key;
use crate::ttl::EXPIRED;
use crate::wire::Dialect;

/// Behind a proxy one dead back end must not fail the probe, so it tries several keys.
const PROBE_KEYS: usize = 12;
/// The first release whose meta commands are all as we use them.
const META_VERSION: [u32; 3] = [1, 6, 13];

/// Deliberately without `Debug`.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub user: String,
    pub password: String,
}

impl Credentials {
    pub fn check(&self) -> Result<()> {
        for (what, text) in [("user name", &self.user), ("password", &self.password)] {
            if text.is_empty() || text.len() > 1024 || !crate::key::is_one_word(text.as_bytes()) {
                let rule = "must be 1 to 1024 bytes without a space, CR, LF or NUL";
                return Err(Error::config(format_args!("the {what} {rule}")));
            }
        }
        Ok(())
    }
}

/// Identifies one run of a server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Boot {
    pub pid: u64,
    pub started: u64,
    pub uptime: u64,
}

impl Boot {
    /// Whether the server has lost its items since `before`. A warm restart keeps them, along
    /// with its start time, so a new pid alone counts only in a server's first seconds.
    pub fn is_restart_of(self, before: Boot) -> bool {
        self.started != before.started
            || (self.pid != before.pid && before.uptime <= 3 && self.uptime <= 6)
    }
}

pub(crate) struct Opened {
    pub stream: Stream,
    pub dialect: Dialect,
    pub boot: Option<Boot>,
}

/// Opens connections to one address.
pub(crate) struct Dialer {
    network: Arc<Network>,
    address: Address,
    known_addresses: Vec<IpAddr>,
    /// Each failure moves on to a name's next address, since one may accept and not serve.
    failures: usize,
    /// Every other attempt in a row of failures waits long for the resolver, in case it is
    /// only slow and has a new address.
    waits_for_resolver: bool,
    /// Set once the server has answered `mn`; after that it is never taken for a proxy.
    meta_dialect: Option<Dialect>,
    has_stats: bool,
}

impl Dialer {
    pub fn new(network: Arc<Network>, address: Address) -> Dialer {
        Dialer {
            network,
            address,
            known_addresses: Vec::new(),
            failures: 0,
            waits_for_resolver: false,
            meta_dialect: None,
            has_stats: false,
        }
    }

    /// A connection that is authenticated and has answered a real read. `version` would not do:
    /// a proxy answers that while its reads time out.
    pub async fn session(&mut self) -> Result<Session> {
        let session = self.probe().await;
        self.failures += usize::from(session.is_err());
        self.waits_for_resolver = session.is_err() && !self.waits_for_resolver;
        session
    }

    async fn probe(&mut self) -> Result<Session> {
        let mut session = self.bare_session().await?;
        let mut failure = Error::new(ErrorKind::Unavailable, "no read succeeded");
        for _ in 0..PROBE_KEYS {
            let probe = format!(
                "get {}\r\n",
                Key::own(format_args!("probe:{:x}", fastrand::u64(..)))
            );
            match self
                .ask_logging_in(&mut session, probe.as_bytes())
                .await?
                .as_slice()
            {
                b"END" => return Ok(session),
                line => {
                    failure =
                        Error::quoting(ErrorKind::Unavailable, "a read was answered with", line);
                    if !line.starts_with(b"SERVER_ERROR") {
                        break;
                    }
                }
            }
        }
        Err(failure)
    }

    /// A connection on which nothing has been said.
    pub async fn bare_session(&mut self) -> Result<Session> {
        let stream = self
            .network
            .connect(
                &self.address,
                &mut self.known_addresses,
                self.failures,
                self.waits_for_resolver,
            )
            .await?;
        Ok(Session::new(stream, self.network.timeout))
    }

    /// Asks, logging in only if the server demands it: one that does not would store the
    /// credentials as an ordinary item.
    pub async fn ask_logging_in(&self, session: &mut Session, request: &[u8]) -> Result<Vec<u8>> {
        let line = session.ask(request).await?;
        if !line.starts_with(b"CLIENT_ERROR unauthenticated") {
            return Ok(line.to_vec());
        }
        let refused = |why| Error::new(ErrorKind::Authentication, why);
        let Some(Credentials { user, password }) = &self.network.credentials else {
            return Err(refused(
                "the server requires authentication, and no credentials are set",
            ));
        };
        let len = user.len() + 1 + password.len();
        let login = format!("set auth 0 {EXPIRED} {len}\r\n{user} {password}\r\n");
        if session.ask(login.as_bytes()).await? != b"STORED" {
            return Err(refused(
                "authentication failed: wrong user name or password",
            ));
        }
        Ok(session.ask(request).await?.to_vec())
    }

    /// A connection ready for calls.
    ///
    /// twemproxy closes the connection on a meta command, but so may a failing server. The
    /// other end counts as a proxy only if it does so twice, with reads working before and after.
    pub async fn open(&mut self) -> Result<Opened> {
        if let Ok(opened) = self.try_meta(true).await? {
            return Ok(opened);
        }
        let plain = match self.try_meta(false).await? {
            Ok(opened) => opened,
            Err(error) if self.meta_dialect.is_some() => return Err(error),
            Err(_) => {
                let stream = self.session().await?.into_stream()?;
                return Ok(Opened {
                    stream,
                    dialect: Dialect::CLASSIC,
                    boot: None,
                });
            }
        };
        // Without statistics a restart goes unnoticed, so only a server that never has any goes without.
        match self.try_meta(true).await? {
            Err(_) if !self.has_stats => Ok(plain),
            opened => opened,
        }
    }

    /// The outer error is a failure of classic reads, the inner one of the meta greeting.
    async fn try_meta(&mut self, with_stats: bool) -> Result<Result<Opened>> {
        let mut session = self.session().await?;
        let described = self.describe(&mut session, with_stats).await;
        self.has_stats |= with_stats && described.is_ok();
        Ok(described.and_then(|(dialect, boot)| {
            Ok(Opened {
                stream: session.into_stream()?,
                dialect,
                boot,
            })
        }))
    }

    async fn describe(
        &mut self,
        session: &mut Session,
        with_stats: bool,
    ) -> Result<(Dialect, Option<Boot>)> {
        let request: &[u8] = if with_stats {
            b"mn\r\nstats\r\nstats settings\r\n"
        } else {
            b"mn\r\n"
        };
        let line = session.ask(request).await?;
        if line != b"MN" {
            return Err(Session::refusal(line));
        }
        let dialect = self.meta_dialect.get_or_insert(Dialect::MODERN);
        if !with_stats {
            return Ok((*dialect, None));
        }
        let mut stats = BTreeMap::new();
        for _ in 0..2 {
            match session.read_stats().await {
                Ok(mut part) => stats.append(&mut part),
                // Managed services refuse some statistics; the defaults hold for them.
                Err(error) if error.kind() == ErrorKind::Server => {}
                Err(error) => return Err(error),
            }
        }
        let number = |name: &str| stats.get(name)?.parse::<u64>().ok();
        let is_old = stats
            .get("version")
            .is_some_and(|version| predates_meta(version));
        *dialect = Dialect {
            meta: true,
            leases: !is_old
                && stats
                    .get("cas_enabled")
                    .is_none_or(|enabled| enabled != "no"),
            usage: number("curr_connections").is_some()
                && stats.get("proxy_enabled").is_none_or(|on| on != "yes"),
            item_limit: number("item_size_max")
                .map_or(Dialect::MODERN.item_limit, |limit| limit as usize),
        };
        let boot = || {
            let uptime = number("uptime")?;
            Some(Boot {
                pid: number("pid")?,
                started: number("time")?.checked_sub(uptime)?,
                uptime,
            })
        };
        Ok((*dialect, boot()))
    }
}

fn predates_meta(version: &str) -> bool {
    let parts = version
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|part| part.parse().ok());
    let parts: Vec<u32> = parts.take(3).collect();
    parts.len() == 3 && parts[0] == 1 && parts[..] < META_VERSION[..]
}

#[cfg(test)]
mod tests {
    #[test]
    fn releases_before_1_6_13_predate_our_meta_commands() {
        for (version, old) in [
            ("1.5.22", true),
            ("1.6.9", true),
            ("1.6.12-rc1", true),
            ("1.6.13", false),
            ("1.7.0", false),
            ("x", false),
        ] {
            assert_eq!(super::predates_meta(version), old, "{version}");
        }
    }
}
