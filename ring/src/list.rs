//! Server lists as people type and save them.

use std::collections::{HashMap, HashSet};

use crate::error::quoted;
use crate::server::refuse_credentials;
use crate::{Address, Error, Server};

/// The most servers in one list.
pub const MAX_SERVERS: usize = 4096;

/// Reads servers from entries, each of which may itself be a list.
///
/// Servers are separated by commas or white space. `#` starts a comment; a byte-order mark,
/// blank lines and trailing commas are ignored.
///
/// ```
/// let servers = memshard_ring::parse_servers(["a, b:11212  # rack 1", "c:11211:2"])?;
/// assert_eq!(servers.len(), 3);
/// # Ok::<(), memshard_ring::Error>(())
/// ```
///
/// # Errors
///
/// A malformed entry, a duplicate, no server at all, or more than [`MAX_SERVERS`]. The error
/// names the entry and, in text of several lines, its line.
pub fn parse_servers<I: IntoIterator<Item: AsRef<str>>>(entries: I) -> Result<Vec<Server>, Error> {
    let mut servers = Vec::new();
    let mut seen = Seen::default();
    for text in entries {
        for_each_line(text.as_ref(), |line| {
            // A password may contain separators, so no entry is shown before all are checked,
            // and then only the last piece, which holds the host.
            let refusals = split_entries(line).filter_map(|entry| refuse_credentials(entry).err());
            refusals.last().map_or(Ok(()), Err)?;
            for entry in split_entries(line) {
                let server = entry.parse()?;
                seen.admit(&server)?;
                servers.push(server);
            }
            Ok(())
        })?;
    }
    seen.finish()?;
    Ok(servers)
}

/// Applies the rules of [`parse_servers`] to a list that was put together in code.
pub(crate) fn check_servers(servers: &[Server]) -> Result<(), Error> {
    let mut seen = Seen::default();
    servers.iter().try_for_each(|server| seen.admit(server))?;
    seen.finish()
}

/// Calls `read` with each line less its comment, and adds the line's number to an error.
pub(crate) fn for_each_line(
    text: &str,
    mut read: impl FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let several_lines = text.contains(['\n', '\r']);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        match read(strip_comment(line.trim_start_matches('\u{feff}'))) {
            Err(error) if several_lines => return Err(error.on_line(number)),
            result => result?,
        }
    }
    Ok(())
}

fn strip_comment(line: &str) -> &str {
    let Some((before, after)) = line.split_once('#') else {
        return line;
    };
    // Cutting `user:pa#ss@host` short would show half of the password as a bad port.
    let inside_entry = before.ends_with(|c| !is_separator(c));
    let mut rest_of_entry = after.chars().take_while(|c| !c.is_whitespace());
    if inside_entry && rest_of_entry.any(|c| c == '@') {
        return line;
    }
    before
}

pub(crate) fn is_separator(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

/// Splits at separators, except between a balancer's parentheses.
fn split_entries(line: &str) -> impl Iterator<Item = &str> {
    let mut in_parentheses = false;
    line.split(move |c| {
        in_parentheses = c == '(' || (in_parentheses && c != ')');
        !in_parentheses && is_separator(c)
    })
    .filter(|entry| !entry.is_empty())
}

#[derive(Default)]
struct Seen {
    ids: HashSet<String>,
    id_by_address: HashMap<Address, String>,
}

impl Seen {
    fn admit(&mut self, server: &Server) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::in_server(&server.to_string(), problem));
        if self.ids.len() == MAX_SERVERS {
            return refuse(format!("a list is limited to {MAX_SERVERS} servers"));
        }
        if !self.ids.insert(server.id().into()) {
            return refuse(format!(
                "duplicate: {} is listed twice; to give a server more keys, raise its weight",
                server.id()
            ));
        }
        for endpoint in server.endpoints() {
            let address = endpoint.address.canonical();
            if let Some(other) = self.id_by_address.insert(address, server.id().into()) {
                return refuse(format!(
                    "duplicate: {} is already an address of {}",
                    endpoint.address,
                    quoted(&other)
                ));
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<(), Error> {
        if self.ids.is_empty() {
            return Err(Error::new("the server list is empty"));
        }
        Ok(())
    }
}
