//! Each other client's ring: its points, its key hash, and who keeps a shared point.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use super::{Continuum, KeyHash, Owner, labels, ranked_by, total_weight};
use crate::{Error, Server, hash};

const POINTS_PER_SERVER: u64 = 160;
/// Only nginx's point count grows with the weights; this allows eight million points.
const NGINX_MAX_TOTAL_WEIGHT: u64 = 50_000;
const IP_RING_POSITIONS: u32 = 50_000;

pub(super) fn ketama(servers: &[Server], key_hash: KeyHash) -> Result<Continuum, Error> {
    let labels = labels::of(servers, labels::short)?;
    let digests = ketama_digests(servers);
    Ok(Continuum::new(key_hash, &first_listed(servers), |i| {
        ketama_points(&labels[i], digests[i])
    }))
}

pub(super) fn libmemcached_consistent(servers: &[Server]) -> Result<Continuum, Error> {
    let key_hash = hash::one_at_a_time;
    if is_weighted(servers) {
        return ketama(servers, key_hash);
    }
    let labels = labels::of(servers, labels::short)?;
    Ok(Continuum::new(key_hash, &first_listed(servers), |i| {
        numbered(&labels[i], '-', 100, key_hash)
    }))
}

pub(super) fn twemproxy(servers: &[Server], key_hash: KeyHash) -> Result<Continuum, Error> {
    let labels = labels::of(servers, labels::short)?;
    let digests = ketama_digests(servers);
    let shortest_label = ranked_by(servers.len(), |i| (labels[i].len(), &labels[i]));
    Ok(Continuum::new(key_hash, &shortest_label, |i| {
        ketama_points(&labels[i], digests[i])
    }))
}

pub(super) fn spymemcached(servers: &[Server]) -> Result<Continuum, Error> {
    for server in servers {
        if let Some((host, port)) = labels::unnamed_tcp(server)
            && host.parse::<IpAddr>().is_err()
        {
            let problem = format!(
                "spymemcached hashes a host name together with its IP address; \
                 write {host}/IP:{port}={server}"
            );
            return Err(Error::in_server(&server.to_string(), problem));
        }
    }
    let labels = labels::of(servers, labels::with_port)?;
    let digests = if is_weighted(servers) {
        ketama_digests(servers)
    } else {
        vec![POINTS_PER_SERVER / 4; servers.len()]
    };
    Ok(Continuum::new(hash::md5, &last_listed(servers), |i| {
        ketama_points(&labels[i], digests[i])
    }))
}

pub(super) fn nginx(servers: &[Server]) -> Result<Continuum, Error> {
    let total = total_weight(servers);
    if total > NGINX_MAX_TOTAL_WEIGHT {
        return Err(Error::new(format!(
            "the weights add up to {total}; the nginx scheme makes {POINTS_PER_SERVER} points \
             for each unit and allows a total of {NGINX_MAX_TOTAL_WEIGHT}"
        )));
    }
    let order = first_listed(servers);
    Ok(Continuum::new(crc32fast::hash, &order, |i| {
        nginx_points(&servers[i])
    }))
}

fn nginx_points(server: &Server) -> impl Iterator<Item = u32> + use<> {
    let (host, port) = (server.id().rsplit_once(':'))
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .unwrap_or((server.id(), ""));
    let mut base = crc32fast::Hasher::new();
    base.update(format!("{host}\0{port}").as_bytes());
    let count = POINTS_PER_SERVER * u64::from(server.weight());
    (0..count).scan(0_u32, move |point, _| {
        let mut hasher = base.clone();
        hasher.update(&point.to_le_bytes());
        *point = hasher.finalize();
        Some(*point)
    })
}

/// Dalli searches downwards, which is the usual search with every value complemented.
pub(super) fn dalli(servers: &[Server]) -> Result<Continuum, Error> {
    let labels = labels::of(servers, labels::with_port)?;
    let all_points = servers.len() as u64 * POINTS_PER_SERVER;
    let total = total_weight(servers);
    let key_hash = |key: &[u8]| !crc32fast::hash(key);
    Ok(Continuum::new(key_hash, &last_listed(servers), |i| {
        let count = all_points * u64::from(servers[i].weight()) / total;
        numbered(&labels[i], ':', count, |text| !hash::sha1(text))
    }))
}

/// The first point above a hash is the first at or above the hash plus one.
pub(super) fn md5_ring(servers: &[Server]) -> Result<Continuum, Error> {
    let labels = labels::of(servers, labels::host_only)?;
    let key_hash = |key: &[u8]| hash::md5(key).wrapping_add(1);
    Ok(Continuum::new(key_hash, &first_listed(servers), |i| {
        numbered(&labels[i], '#', 100, hash::md5)
    }))
}

pub(super) fn ip_ring(servers: &[Server]) -> Result<Continuum, Error> {
    /// Stretches the small circle over all 32-bit values, keeping its order.
    fn position(value: u32) -> u32 {
        (value % IP_RING_POSITIONS) * (u32::MAX / IP_RING_POSITIONS)
    }
    let mut points = Vec::new();
    for (server, label) in servers.iter().zip(labels::of(servers, labels::host_only)?) {
        let ip: Ipv4Addr = label.parse().map_err(|_| {
            let problem = "ip-ring needs an IPv4 address as the name or, without one, as the host";
            Error::in_server(&server.to_string(), problem)
        })?;
        points.push(position(u32::from_le_bytes(ip.octets())));
    }
    let key_hash = |key: &[u8]| position(hash::times_33(key));
    let order = first_listed(servers);
    Ok(Continuum::new(key_hash, &order, |i| [points[i]]))
}

/// How many MD5 digests each server gets. The originals round in `f32`, which makes it 39
/// and not 40 for some numbers of equal servers.
fn ketama_digests(servers: &[Server]) -> Vec<u64> {
    let total = total_weight(servers) as f32;
    let count = servers.len() as f32;
    let digests = |weight: f32| (weight / total * POINTS_PER_SERVER as f32 / 4.0 * count) as u64;
    servers.iter().map(|s| digests(s.weight() as f32)).collect()
}

fn ketama_points(label: &str, digests: u64) -> impl Iterator<Item = u32> {
    numbered(label, '-', digests, hash::md5_words).flatten()
}

/// The hashes of `label`, `separator` and each number below `count`.
fn numbered<T>(
    label: &str,
    separator: char,
    count: u64,
    hash: fn(&[u8]) -> T,
) -> impl Iterator<Item = T> {
    (0..count).map(move |number| hash(format!("{label}{separator}{number}").as_bytes()))
}

fn is_weighted(servers: &[Server]) -> bool {
    servers.iter().any(|server| server.weight() > 1)
}

fn first_listed(servers: &[Server]) -> Vec<Owner> {
    ranked_by(servers.len(), |index| index)
}

fn last_listed(servers: &[Server]) -> Vec<Owner> {
    ranked_by(servers.len(), Reverse)
}
