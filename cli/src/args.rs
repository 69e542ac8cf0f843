//! Options that several commands share.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::error::{ContextKind, ContextValue};
use memshard_ring::{HashTag, Placement, Scheme, Server, parse_servers};

use crate::output::escape;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// A fleet and how its keys are placed.
#[derive(Args)]
pub struct FleetArgs {
    /// Servers as [NAME=]HOST[:PORT][:WEIGHT] with commas between them, or @FILE
    // The value stays out of --help in case someone has put a password in it.
    #[arg(short, long, value_name = "LIST", required = true)]
    #[arg(env = "MEMSHARD_SERVERS", hide_env_values = true)]
    servers: Vec<String>,

    #[command(flatten)]
    placement: PlacementArgs,
}

impl FleetArgs {
    pub fn placement(&self) -> Result<Placement> {
        self.placement.place_list(&self.servers)
    }
}

/// How keys are placed, whatever the servers.
#[derive(Args, Clone)]
pub struct PlacementArgs {
    /// How keys map to servers
    #[arg(long, default_value = "ring", value_parser = parse_scheme, long_help = scheme_help())]
    pub scheme: Scheme,

    /// Hash only the part of a key between these two characters, such as '{}'
    #[arg(long, value_name = "XY")]
    pub hash_tag: Option<HashTag>,
}

impl PlacementArgs {
    pub fn place_list(&self, values: &[String]) -> Result<Placement> {
        self.place(read_servers(values)?)
    }

    pub fn place(&self, servers: Vec<Server>) -> Result<Placement> {
        Ok(Placement::new(self.scheme.clone(), servers)?.with_hash_tag(self.hash_tag))
    }
}

fn scheme_help() -> String {
    let names: Vec<_> = Scheme::BUILT_IN.iter().map(Scheme::name).collect();
    let rows: Vec<_> = names.chunks(5).map(|row| row.join(", ")).collect();
    format!(
        "How keys map to servers:\n  {}\n\
         or a route table, such as ranges:number:0-999=a,1000-=b or ranges:@FILE",
        rows.join(",\n  ")
    )
}

/// A scheme's text, where `ranges:@FILE` takes the route table from a file.
pub fn parse_scheme(text: &str) -> Result<Scheme, String> {
    let scheme = match text.strip_prefix("ranges:@") {
        Some(path) => read_file(path, |table| Ok(Scheme::Ranges(table.parse()?))),
        None => text.parse().map_err(Into::into),
    };
    scheme.map_err(|error| escape(format!("{error:#}").as_bytes()).into_owned())
}

/// The servers of an option's values, each a list or `@FILE`.
pub fn read_servers(values: &[String]) -> Result<Vec<Server>> {
    let mut servers = Vec::new();
    for value in values {
        match value.strip_prefix('@') {
            Some(path) => servers.extend(read_file(path, |list| Ok(parse_servers([list])?))?),
            None => servers.extend(parse_inline(value)?),
        }
    }
    Ok(servers)
}

/// A file's name without its `@` would pass for a host or a socket, and own every key.
fn parse_inline(list: &str) -> Result<Vec<Server>> {
    if list.contains(['.', '/']) && Path::new(list).is_file() {
        bail!("{list} is a file; write @{list} to read servers from it");
    }
    Ok(parse_servers([list])?)
}

/// Parses a small text file. Any error names it.
pub fn read_file<T>(path: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "the file is larger than 4 MiB"
        );
        parse(&String::from_utf8(bytes).context("the file is not UTF-8 text")?)
    };
    read().with_context(|| path.to_owned())
}

/// A time above zero, in seconds unless it has a unit.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().map(Duration::from_secs);
    match seconds.or_else(|_| humantime::parse_duration(text)) {
        Ok(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("write a time above zero, such as 250ms, 30s or 10m"),
    }
}

/// A size in bytes unless it has a unit.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| size.as_u64().try_into().ok())
        .ok_or("write a size such as 100, 4KiB or 64MiB")
}

/// clap quotes the argument that it rejects, which may hold control bytes or a password.
pub fn redact(mut error: clap::Error) -> clap::Error {
    use ContextKind::{InvalidArg, InvalidSubcommand, InvalidValue, Suggested};
    for kind in [InvalidArg, InvalidSubcommand, InvalidValue] {
        let Some(ContextValue::String(given)) = error.get(kind) else {
            continue;
        };
        let shown = match given.rsplit_once('@') {
            Some((user, host)) if user.contains(':') => format!("...@{host}"),
            _ => given.clone(),
        };
        let shown = escape(shown.as_bytes()).into_owned();
        if shown != *given {
            error.insert(kind, ContextValue::String(shown));
            error.remove(Suggested);
        }
    }
    error
}
