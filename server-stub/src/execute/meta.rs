//! The meta commands.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

use super::classic::refusal_line;
use crate::cache::{Cache, Item, Refusal};
use crate::clock::expiry;
use crate::command::{Delta, Meta, MetaFlags, Store};
use crate::replies::Replies;

pub(super) fn get(command: &Meta, cache: &mut Cache, out: &mut Replies) {
    let Meta { key, flags } = command;
    let now = cache.now();
    let found = if flags.has(b'u') {
        cache.find(key)
    } else {
        cache.find_and_promote(key)
    };
    let hit = if let Some(item) = found {
        read(command, item, false, now, out);
        true
    } else if flags.has(b'N')
        && let Ok(placeholder) = cache.insert(key, Item::default())
    {
        read(command, placeholder, true, now, out);
        cache.counters.total_items += 1;
        true
    } else {
        if !flags.has(b'q') {
            status("EN", key, flags, None, out);
        }
        false
    };
    // memcached counts a hit that sets the TTL as a touch.
    if !flags.has(b'T') || !hit {
        cache.counters.count_get(hit);
    }
}

/// Answers `mg` for an item, and decides who gets its lease.
fn read(command: &Meta, item: &mut Item, created: bool, now: u64, out: &mut Replies) {
    let Meta { key, flags } = command;
    let mut wins = created || (item.stale && !item.leased);
    start_hit(flags, item.value.len(), out);
    for (flag, token) in flags.iter() {
        match flag {
            b'R' => {
                let threshold = flags.ttl(b'R').and_then(|ttl| expiry(ttl, now));
                let is_due = item.expires.zip(threshold).is_some_and(|(at, by)| at < by);
                wins |= is_due && !item.leased;
            }
            b's' => numeric_flag(flag, item.value.len(), out),
            b'f' => numeric_flag(flag, item.flags, out),
            b'l' => numeric_flag(flag, now - item.last_access, out),
            b'h' => numeric_flag(flag, u8::from(item.fetched), out),
            b'k' => echo_key(key, item.base64_key, out),
            _ => item_flag((flag, token), command, item, created, now, out),
        }
    }
    for (is_set, flag) in [(item.leased, " Z"), (item.stale, " X"), (wins, " W")] {
        if is_set {
            out.put(flag);
        }
    }
    item.leased |= wins;
    if !flags.has(b'u') {
        item.mark_read(now);
    }
    end_hit(flags, &item.value, out);
}

pub(super) fn store(store: &Store, flags: &MetaFlags, cache: &mut Cache, out: &mut Replies) {
    match cache.store(store) {
        Ok(_) if flags.has(b'q') => {}
        Ok(cas) => status("HD", &store.key, flags, Some(cas), out),
        Err(refusal) => refuse(refusal, &store.key, flags, Some(0), out),
    }
}

pub(super) fn delete(Meta { key, flags }: &Meta, cache: &mut Cache, out: &mut Replies) {
    let now = cache.now();
    let Some(item) = cache.find(key) else {
        return refuse(Refusal::NotFound, key, flags, None, out);
    };
    if flags.number(b'C').is_some_and(|cas| cas != item.cas) {
        return refuse(Refusal::Exists, key, flags, None, out);
    }
    if flags.has(b'I') {
        if let Some(ttl) = flags.ttl(b'T') {
            item.expires = expiry(ttl, now);
        }
        item.stale = true;
        item.leased = false;
        cache.renew_cas(key);
    } else {
        cache.remove(key);
    }
    if !flags.has(b'q') {
        status("HD", key, flags, None, out);
    }
}

pub(super) fn count(command: &Meta, delta: Delta, cache: &mut Cache, out: &mut Replies) {
    if let Err(refusal) = try_count(command, delta, cache, out) {
        refuse(refusal, &command.key, &command.flags, None, out);
    }
}

fn try_count(
    command: &Meta,
    delta: Delta,
    cache: &mut Cache,
    out: &mut Replies,
) -> Result<(), Refusal> {
    let Meta { key, flags } = command;
    let now = cache.now();
    let old_length = cache.find(key).map(|item| item.value.len());
    let created = old_length.is_none() && flags.has(b'N');
    let count = if created {
        flags.number(b'J').unwrap_or(0)
    } else {
        cache.apply(key, delta, flags.number(b'C').unwrap_or(0))?
    };
    let digits = Bytes::from(count.to_string());
    if created {
        cache.insert(key, Item::new(digits.clone()))?;
        cache.counters.total_items += 1;
    }
    let item = cache.find(key).ok_or(Refusal::NotFound)?;
    let old_expiry = item.expires;

    // `q` does not hide the creation of a counter.
    let is_quiet = flags.has(b'q') && !created;
    let unsent = &mut Replies::default();
    let out = if is_quiet { unsent } else { out };
    start_hit(flags, digits.len(), out);
    for flag in flags.iter() {
        item_flag(flag, command, item, created, now, out);
    }
    end_hit(flags, &digits, out);

    // When a counter gains a digit, memcached applies `T` to the item that it has just replaced.
    if old_length.is_some_and(|length| digits.len() > length) {
        item.expires = old_expiry;
    }
    Ok(())
}

/// Acts on a flag that `mg` and `ma` have in common.
fn item_flag(
    (flag, token): (u8, &[u8]),
    Meta { key, flags }: &Meta,
    item: &mut Item,
    created: bool,
    now: u64,
    out: &mut Replies,
) {
    match flag {
        b'N' if !created => {}
        b'T' | b'N' => item.expires = flags.ttl(flag).and_then(|ttl| expiry(ttl, now)),
        b't' => numeric_flag(flag, item.seconds_left(now).map_or(-1, i128::from), out),
        b'c' => numeric_flag(flag, item.cas, out),
        _ => echo((flag, token), key, flags, out),
    }
}

fn start_hit(flags: &MetaFlags, length: usize, out: &mut Replies) {
    if flags.has(b'v') {
        out.put("VA ").number(length);
    } else {
        out.put("HD");
    }
}

fn end_hit(flags: &MetaFlags, value: &Bytes, out: &mut Replies) {
    out.end_line();
    if flags.has(b'v') {
        out.value(value);
    }
}

fn refuse(refusal: Refusal, key: &[u8], flags: &MetaFlags, cas: Option<u64>, out: &mut Replies) {
    let code = match refusal {
        Refusal::NotStored => "NS",
        Refusal::Exists => "EX",
        Refusal::NotFound => "NF",
        Refusal::NotNumeric | Refusal::OutOfMemory => return out.line(refusal_line(refusal)),
    };
    status(code, key, flags, cas, out);
}

/// Writes a reply that describes no item.
fn status(code: &str, key: &[u8], flags: &MetaFlags, cas: Option<u64>, out: &mut Replies) {
    out.put(code);
    for (flag, token) in flags.iter() {
        match cas {
            Some(cas) if flag == b'c' => numeric_flag(flag, cas, out),
            _ => echo((flag, token), key, flags, out),
        }
    }
    out.end_line();
}

fn echo((flag, token): (u8, &[u8]), key: &[u8], flags: &MetaFlags, out: &mut Replies) {
    match flag {
        b'O' => {
            out.put(" O").put(token);
        }
        b'k' => echo_key(key, flags.has(b'b'), out),
        _ => {}
    }
}

fn echo_key(key: &[u8], base64: bool, out: &mut Replies) {
    out.put(" k");
    if base64 {
        out.put(BASE64_STANDARD.encode(key)).put(" b");
    } else {
        out.put(key);
    }
}

fn numeric_flag(flag: u8, number: impl itoa::Integer, out: &mut Replies) {
    out.put([b' ', flag]).number(number);
}
