//! A configuration from a string, an array of servers, or a table.

use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::options::{NAMES, canonical, invalid};
use super::{Config, IntoConfig, text};
use crate::error::{Error, Result};

/// Accepts anything, because serde's own complaint would quote the value and not name the option.
#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Text(String),
    Switch(bool),
    Number(u64),
    List(Vec<String>),
    Absent(()),
    Other(IgnoredAny),
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Config, D::Error> {
        deserializer.deserialize_any(AnyForm)
    }
}

struct AnyForm;

impl<'de> Visitor<'de> for AnyForm {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a configuration string, an array of servers, or a table with `servers`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Config, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Config, A::Error> {
        let servers = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(items))?;
        servers.into_config().map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Config, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = table.next_entry()? {
            entries.push(entry);
        }
        from_entries(entries).map_err(de::Error::custom)
    }
}

fn from_entries(entries: Vec<(String, Value)>) -> Result<Config> {
    let (servers, options): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(name, _)| name == "servers");
    let mut config = match &servers[..] {
        [(_, Value::Text(servers))] => text::read(servers)?,
        [(_, Value::List(servers))] => servers.into_config()?,
        [] => return Err(Error::config("the table has no \"servers\"")),
        [_] => return Err(invalid("servers", "is neither text nor an array of it")),
        _ => return Err(invalid("servers", "is given twice")),
    };
    for (name, value) in options {
        let text = match value {
            Value::Text(text) => text,
            Value::Switch(switch) => switch.to_string(),
            Value::Number(number) => number.to_string(),
            Value::List(servers) if matches!(&*canonical(&name), "previous" | "next") => {
                servers.join("\n")
            }
            Value::Absent(()) if NAMES.contains(&&*canonical(&name)) => continue,
            Value::Absent(()) => String::new(),
            Value::List(_) | Value::Other(_) => {
                return Err(invalid(&name, "is not text, a switch or a whole number"));
            }
        };
        config.set(&name, &text)?;
    }
    config.check()?;
    Ok(config)
}
