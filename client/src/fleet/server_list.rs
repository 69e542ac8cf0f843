//! A layout as processes compare it: the scheme, and each server's id and weight. Addresses are
//! left out, because one name may have different ones in different processes.

use std::collections::BTreeSet;
use std::sync::Arc;

use memshard_ring::{HashTag, Placement, Scheme, Server};
use xxhash_rust::xxh3::Xxh3;

/// A server's name, or else its address.
pub(crate) type Id = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub id: Id,
    /// Some schemes hash a name and an address differently.
    pub is_named: bool,
    pub weight: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ServerList {
    pub scheme: String,
    pub hash_tag: Option<HashTag>,
    pub members: Vec<Member>,
    /// Equal for equal lists.
    pub digest: u64,
}

impl ServerList {
    pub fn new(scheme: String, hash_tag: Option<HashTag>, mut members: Vec<Member>) -> ServerList {
        if matches!(&*scheme, "ring" | "pymemcache") || scheme.starts_with("ranges:") {
            // These schemes place keys alike whatever the order.
            members.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        }
        let mut digest = Xxh3::new();
        let tag = hash_tag.map(|tag| tag.to_string()).unwrap_or_default();
        digest.update(format!("{scheme}\n{tag}\n").as_bytes());
        for member in &members {
            digest.update(&member.weight.to_le_bytes());
            digest.update(&[member.is_named.into()]);
            digest.update(member.id.as_bytes());
            digest.update(b"\n");
        }
        ServerList {
            scheme,
            hash_tag,
            members,
            digest: digest.digest(),
        }
    }

    pub fn of(placement: &Placement) -> ServerList {
        let member = |server: &Server| Member {
            id: server.id().into(),
            is_named: server.name().is_some(),
            weight: server.weight(),
        };
        ServerList::new(
            scheme_text(placement.scheme()),
            placement.hash_tag(),
            placement.servers().iter().map(member).collect(),
        )
    }

    pub fn ids(&self) -> impl Iterator<Item = &Id> + Clone {
        self.members.iter().map(|member| &member.id)
    }

    /// The list without `gone`, if anything is left that can be placed. A route table or a custom
    /// scheme may depend on every server.
    pub fn without(&self, gone: &BTreeSet<Id>) -> Option<ServerList> {
        let mut members = self.members.clone();
        members.retain(|member| !gone.contains(&member.id));
        (!members.is_empty() && !self.scheme.contains(':'))
            .then(|| ServerList::new(self.scheme.clone(), self.hash_tag, members))
    }

    /// Builds the placement, with this process's own entry for each server that it has one for.
    /// `None` if the list makes no sense here, as with a custom scheme that is not in `schemes`.
    pub fn place(
        &self,
        schemes: &[Scheme],
        own: impl Fn(&str) -> Option<Server>,
    ) -> Option<Placement> {
        let known = schemes.iter().find(|it| scheme_text(it) == self.scheme);
        let scheme = known.cloned().or_else(|| self.scheme.parse().ok())?;
        let build = |own: &dyn Fn(&str) -> Option<Server>| {
            let server = |(index, member): (usize, &Member)| {
                let own = own(&member.id).filter(|own| own.name().is_some() == member.is_named);
                let server = own.or_else(|| match member.is_named {
                    // Only the name is hashed, and the address is never dialled.
                    true => format!("{}=unknown-{index}.invalid", member.id)
                        .parse()
                        .ok(),
                    false => member.id.parse().ok(),
                })?;
                (*server.id() == *member.id).then_some(server.with_weight(member.weight).ok()?)
            };
            let servers = self.members.iter().enumerate().map(server);
            Placement::new(scheme.clone(), servers.collect::<Option<_>>()?).ok()
        };
        // Entries from different lists of this process's may have one address between them.
        let placement = build(&own).or_else(|| build(&|_| None))?;
        Some(placement.with_hash_tag(self.hash_tag))
    }
}

fn scheme_text(scheme: &Scheme) -> String {
    match scheme {
        Scheme::Custom(custom) => {
            let (prefix, name) = (custom.hashes_prefix(), custom.name().escape_debug());
            format!("custom:{prefix}:{name}")
        }
        scheme => scheme.to_string(),
    }
}

/// The first few of `ids`, for a message.
pub(crate) fn name_some<'a>(ids: impl Iterator<Item = &'a Id>) -> String {
    const SHOWN: usize = 5;
    let ids: Vec<&str> = ids.map(|id| &**id).collect();
    match ids.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => ids.join(", "),
    }
}
