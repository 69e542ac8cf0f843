//! `get`, `set` and `delete`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use memshard::{Bytes, Client, Config, Layout, Raw, Ttl};
use memshard_ring::{Placement, Server};

use super::Outcome;
use crate::args::{FleetArgs, parse_duration, parse_size, place};
use crate::connection::{ConnectionArgs, KeyPrefixArgs, builder, closing, connect};
use crate::output::escape;
use crate::roster::{self, RosterArgs};

/// An owned fleet keeps its stamps in the upper 16 bits.
const MAX_OWNED_FLAGS: u32 = 0xFFFF;

const GET_EXAMPLES: &str = "\
Writes the value exactly as it is; on a terminal, with control bytes as \\xNN.
Exits with 0 for a hit, 1 for a miss and 2 for a failure.

Examples:
  memshard get --servers cache1,cache2 user:42
  memshard get --servers @servers.txt --scheme ketama avatar:42 > avatar.png";

const SET_EXAMPLES: &str = "\
Examples:
  memshard set --servers cache1,cache2 --ttl 10m greeting hello
  memshard set --servers @servers.txt avatar:42 < avatar.png";

const DELETE_EXAMPLES: &str = "\
Exits with 0 if there was a value, 1 if there was none and 2 for a failure.

Examples:
  memshard delete --servers cache1,cache2 user:42
  memshard delete --servers @servers.txt --scheme ketama --key-prefix shop: user:42";

/// One key of a fleet.
#[derive(Args)]
struct Target {
    /// The key
    key: OsString,

    #[command(flatten)]
    fleet: FleetArgs,

    #[command(flatten)]
    key_prefix: KeyPrefixArgs,

    #[command(flatten)]
    roster: RosterArgs,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Target {
    async fn fleet(&self) -> Result<(Config, Placement)> {
        let config = self
            .connection
            .apply(self.roster.apply(self.fleet.config()?))?;
        let list = place(&config).await?;
        Ok((config, list))
    }

    async fn call<T>(
        &self,
        (config, list): &(Config, Placement),
        verb: impl AsyncFnOnce(&Client, &[u8]) -> Result<T>,
    ) -> Result<T> {
        let mut builder = roster::join(builder(config)?, config, &[list]);
        if let Some(previous) = &config.previous {
            let scheme = config.previous_scheme.as_ref().unwrap_or(list.scheme());
            let servers = Layout::from(previous.iter().map(Server::to_string));
            builder = builder.previous(servers.scheme(scheme.clone()));
        }
        let client = connect(builder.passive(true), list).await?;
        let client = self.key_prefix.apply(&client)?;
        let result = closing(&client, verb(&client, self.key.as_encoded_bytes())).await;
        result.map_err(|error| match unlisted_server(&error, list) {
            Some(server) => anyhow!(
                "the fleet uses the server {server}, which --servers lacks; list every server \
                 as the application does, and any that is still handing its keys over. If that \
                 fleet is another application's, give --fleet or --shared"
            ),
            None => error,
        })
    }

    /// Scripts have the exit code; a person would see nothing at all.
    fn miss(&self) -> Outcome {
        if io::stderr().is_terminal() {
            let key = escape(self.key.as_encoded_bytes());
            let _ = writeln!(io::stderr(), "{key}: not found");
        }
        Outcome::Negative
    }
}

/// The server that a call failed on, if only the roster names it.
fn unlisted_server<'a>(error: &'a anyhow::Error, list: &Placement) -> Option<&'a str> {
    let failed = error.downcast_ref::<memshard::Error>()?.server()?;
    let has_failed = |server: &Server| {
        let mut endpoints = server.endpoints().iter();
        server.id() == failed || endpoints.any(|it| it.address.to_string() == failed)
    };
    (!list.servers().iter().any(has_failed)).then_some(failed)
}

/// Write a key's value to standard output
#[derive(Args)]
#[command(after_help = GET_EXAMPLES)]
pub struct Get {
    #[command(flatten)]
    target: Target,
}

impl Get {
    pub async fn run(self) -> Result<Outcome> {
        let fleet = self.target.fleet().await?;
        let read = self.target.call(&fleet, async |client, key| {
            Ok(client.get::<Bytes>(key).await?)
        });
        let Some(value) = read.await? else {
            return Ok(self.target.miss());
        };
        let mut out = io::stdout().lock();
        if out.is_terminal() {
            writeln!(out, "{}", escape(&value))?;
        } else {
            out.write_all(&value)?;
        }
        out.flush()?;
        Ok(Outcome::Success)
    }
}

/// Store a value under a key
#[derive(Args)]
#[command(after_help = SET_EXAMPLES)]
pub struct Set {
    /// How long the value lives, such as 60, 10m or never
    #[arg(long, value_name = "TIME", default_value = "never", value_parser = parse_ttl)]
    ttl: Ttl,

    /// The flags that are stored with the value; above 65535 they need --shared
    #[arg(long, value_name = "N", default_value_t = 0)]
    flags: u32,

    /// Refuse more than this from standard input
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = parse_size)]
    max_size: usize,

    #[command(flatten)]
    target: Target,

    /// The value; without it, all of standard input
    #[arg(allow_negative_numbers = true, help_heading = None)]
    value: Option<OsString>,
}

impl Set {
    pub async fn run(self) -> Result<Outcome> {
        let fleet = self.target.fleet().await?;
        let (config, list) = &fleet;
        ensure!(
            self.flags <= MAX_OWNED_FLAGS || roster::is_shared(config, &[list]),
            "--flags above {MAX_OWNED_FLAGS} needs --shared: an owned fleet uses the upper 16 \
             bits to tell when a value was stored"
        );
        // The value is read last, so that a wrong option fails before any wait for input.
        let store = self.target.call(&fleet, async |client, key| {
            let raw = Raw {
                bytes: self.value()?.into(),
                flags: self.flags,
            };
            Ok(client.set(key, raw, self.ttl).await?)
        });
        store.await?;
        Ok(Outcome::Success)
    }

    fn value(&self) -> Result<Vec<u8>> {
        if let Some(value) = &self.value {
            return Ok(value.as_encoded_bytes().to_vec());
        }
        let mut value = Vec::new();
        let mut input = io::stdin().take((self.max_size as u64).saturating_add(1));
        input.read_to_end(&mut value).context("standard input")?;
        ensure!(
            value.len() <= self.max_size,
            "standard input has more than {} bytes, so nothing was stored; see --max-size",
            self.max_size
        );
        Ok(value)
    }
}

/// Zero is refused: memcached reads it as "never", and people as "at once".
fn parse_ttl(text: &str) -> Result<Ttl, String> {
    match text {
        "never" => Ok(Ttl::NEVER),
        _ => parse_duration(text)
            .map(Ttl::from)
            .map_err(|hint| format!("{hint}, or never")),
    }
}

/// Delete a key
#[derive(Args)]
#[command(after_help = DELETE_EXAMPLES)]
pub struct Delete {
    #[command(flatten)]
    target: Target,
}

impl Delete {
    pub async fn run(self) -> Result<Outcome> {
        let fleet = self.target.fleet().await?;
        let delete = self
            .target
            .call(&fleet, async |client, key| Ok(client.delete(key).await?));
        Ok(if delete.await? {
            Outcome::Success
        } else {
            self.target.miss()
        })
    }
}
