//! Takes a configuration string apart.
//!
//! A password may hold any of the string's punctuation. So text that could be part of one is
//! refused before anything else is read, and is never quoted.

use std::borrow::Cow;

use memshard_ring::{Address, Server, parse_servers};
use percent_encoding::percent_decode_str;

use super::Config;
use super::options::{canonical, invalid, quoted};
use crate::discovery::{ClusterConfig, Dns, Source};
use crate::error::{Error, Result};

const CREDENTIALS: &str = "write memcache://USER:PASSWORD@SERVERS";
/// The values of these may have commas and spaces of their own.
const LISTS: [&str; 5] = [
    "previous",
    "next",
    "scheme",
    "previous_scheme",
    "next_scheme",
];

pub(super) fn read(text: &str) -> Result<Config> {
    // A list may have a `?` or an `@` in a comment, a path or a libmemcached weight.
    if let Ok(servers) = parse_servers([text]) {
        return Ok(Config::new(Source::List(servers)));
    }
    let read = read_uncommented(&Vec::from_iter(lines(text).map(|(code, _)| code)).join("\n"));
    if read.is_err() && lines(text).any(may_be_broken_login) {
        return Err(Error::config(format_args!(
            "a server is malformed, and is not quoted since it may hold a password; write HOST:PORT with a port from 1 to 65535, or for credentials {CREDENTIALS}, with a space as %20 and # as %23"
        )));
    }
    read
}

/// Whether the line is malformed, and may be a `USER:PASSWORD` whose `@` is missing or was taken
/// for part of a comment.
fn may_be_broken_login((code, comment): (&str, &str)) -> bool {
    if comment.contains('@') && code.contains(':') {
        return read_uncommented(code).is_err();
    }
    let code = unquoted(code);
    let head = code.split_once('?').map_or(code, |(head, _)| head);
    let has_colon = |(_, rest): (&str, &str)| rest.contains(':');
    !code.contains('@') && head.split_once("://").is_some_and(has_colon) && read_head(head).is_err()
}

fn read_uncommented(text: &str) -> Result<Config> {
    let text = unquoted(text);
    let (head, query) = text.split_once('?').unwrap_or((text, ""));
    if query.contains('@') {
        return Err(Error::config(
            "an @ follows the ?; write ? in a password as %3F, and @ in an option as %40",
        ));
    }
    if query.to_ascii_lowercase().contains("password=") {
        return Err(invalid(
            "password",
            format_args!("does not follow the ?; {CREDENTIALS}"),
        ));
    }
    let mut config = read_head(head)?;
    for option in query.split('&').map(str::trim).filter(|it| !it.is_empty()) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let (name, value) = (name.trim(), value.trim());
        let decoded = decode(value).ok_or_else(|| invalid(name, "is not UTF-8 once decoded"))?;
        config.set(name, &decoded)?;
        // Or a server that was put after the options would pass for a part of the last.
        if value.contains(is_separator) && !LISTS.contains(&&*canonical(name)) {
            let why = "has a comma, semicolon or space; put every server before the ?, and & between options";
            return Err(invalid(name, why));
        }
    }
    Ok(config)
}

/// Reads what comes before the `?`.
fn read_head(head: &str) -> Result<Config> {
    let trimmed = head.trim();
    let (kind, url) = split_source(trimmed);
    let protocols = ["memcache://", "memcached://"];
    let Some(rest) = protocols.iter().find_map(|it| strip_prefix(url, it)) else {
        // With its blank lines, so that an error has the right line number.
        return Ok(Config::new(read_source(head)?));
    };
    let (login, servers) = match rest.rsplit_once('@') {
        Some((login, servers)) if !rest.starts_with(['/', '.']) => (Some(login), servers),
        _ => (None, rest),
    };
    let credentials = login.map(read_login).transpose()?;
    let servers = servers.strip_suffix('/').unwrap_or(servers);
    let mut config = Config::new(read_source(&format!("{kind}{servers}"))?);
    (config.user, config.password) = credentials.unzip();
    Ok(config)
}

fn read_login(login: &str) -> Result<(String, String)> {
    if login.contains(|c| c == '@' || c == ',' || char::is_whitespace(c)) {
        return Err(Error::config(
            "USER:PASSWORD@ comes once, before all the servers; in it, write @ as %40 and a comma as %2C",
        ));
    }
    let parts = login.split_once(':').and_then(|(user, password)| {
        Some((decode(user)?.into_owned(), decode(password)?.into_owned()))
    });
    parts.ok_or_else(|| Error::config(format_args!("the credentials are malformed; {CREDENTIALS}")))
}

fn read_source(text: &str) -> Result<Source> {
    let (kind, target) = split_source(text.trim());
    if kind.is_empty() {
        return Ok(Source::List(parse_servers([text]).map_err(Error::config)?));
    }
    let targets = parse_servers([target]).map_err(Error::config)?;
    let is_plain = |server: &Server| server.name().is_none() && server.weight() == 1;
    match &targets[..] {
        [only] if is_plain(only) => match (kind, only.address()) {
            ("dns+", Some(Address::Tcp { host, port })) => Some(Source::Dns(Dns::new(host, *port))),
            ("cluster+", _) => Some(Source::Cluster(ClusterConfig::new(only.id()))),
            _ => None,
        },
        _ => None,
    }
    .ok_or_else(|| {
        let kind = quoted(kind);
        Error::config(format_args!(
            "{kind} takes one HOST[:PORT], and no other server"
        ))
    })
}

/// The prefix that names a discovery source, which is empty for a list, and the rest.
fn split_source(text: &str) -> (&'static str, &str) {
    let split = |kind| Some((kind, strip_prefix(text, kind)?));
    split("dns+").or(split("cluster+")).unwrap_or(("", text))
}

fn strip_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

fn is_separator(c: char) -> bool {
    matches!(c, ',' | ';') || c.is_whitespace()
}

fn decode(text: &str) -> Option<Cow<'_, str>> {
    percent_decode_str(text).decode_utf8().ok()
}

/// Each line, split before its comment. A `#` inside a word starts none, since it may be in a
/// password.
fn lines(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().flat_map(|line| line.split('\r')).map(|line| {
        let line = line.trim_start_matches('\u{feff}');
        let starts_word = |at: &usize| !line[..*at].ends_with(|c: char| !c.is_whitespace());
        let comment = line.match_indices('#').map(|(at, _)| at).find(starts_word);
        line.split_at(comment.unwrap_or(line.len()))
    })
}

/// Some readers of `.env` files leave the quotes on.
fn unquoted(text: &str) -> &str {
    let inside = |quote: char| {
        let inside = text.trim().strip_prefix(quote)?.strip_suffix(quote)?;
        (!inside.contains(quote) && inside.contains(['?', '@', '+'])).then_some(inside)
    };
    inside('"').or(inside('\'')).unwrap_or(text)
}
