//! Random commands on a few keys, valid and invalid.
//!
//! Every TTL is either already over or far longer than a test, and no two are close, so a tick of
//! the clock changes nothing but the seconds that a reply reports.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

pub const ITEM_SIZE_LIMIT: usize = 4096;
pub const KEYS: [&str; 2] = ["foo", "ba"];
const BASE64_KEYS: [&str; 2] = ["Zm9v", "YmE="];
const TTLS: &[&str] = &["0", "0", "1000", "1000", "5000", "5000", "-1", "2592001"];

/// Stands for a CAS token, which is known only when the command is sent.
pub const TOKEN: &str = "<token>";

#[derive(Clone, Debug)]
pub struct Step {
    /// The index in [`KEYS`] of the key that the command is about.
    pub key: usize,
    pub text: String,
    /// What to add to the key's latest token to get [`TOKEN`]; `None` sends 0.
    pub token_offset: Option<i64>,
}

/// With `classic_only`, leaves out the meta and malformed commands, and guessed tokens.
pub fn step(classic_only: bool) -> impl Strategy<Value = Step> {
    let guesses = if classic_only { 0 } else { 1 };
    let offset = select(vec![
        Some(0),
        Some(0),
        Some(0),
        Some(-guesses),
        Some(guesses),
        None,
    ]);
    let about = |key| {
        let text = match classic_only {
            true => classic(key).boxed(),
            false => prop_oneof![8 => classic(key), 14 => meta(key), 1 => malformed(key)].boxed(),
        };
        (Just(key), text)
    };
    (prop_oneof![about(0), about(1)], offset).prop_map(|((key, text), token_offset)| Step {
        key,
        text,
        token_offset,
    })
}

/// No value has a minus sign. memcached 1.6.18 looks for one past the end of a counter of 2^63 or
/// more, and would find it in memory that an earlier item used.
fn value() -> impl Strategy<Value = String> {
    const SHORT: &[&str] = &[
        "",
        "0",
        "9",
        "10",
        "100",
        "007",
        " 5",
        "+5",
        "5 x",
        "5x",
        "x",
        "a\r\nEND\r\n",
        "18446744073709551615",
        "18446744073709551616",
    ];
    prop_oneof![
        8 => select(SHORT).prop_map(String::from),
        1 => (ITEM_SIZE_LIMIT - 70..ITEM_SIZE_LIMIT - 50).prop_map(|length| "v".repeat(length)),
    ]
}

fn classic(key: usize) -> impl Strategy<Value = String> {
    let (key, other) = (KEYS[key], KEYS[1 - key]);
    let stores = select(&[
        "set", "set", "add", "replace", "append", "prepend", "cas", "cas",
    ]);
    let flags = select(&["0", "0", "7", "4294967295", "4294967297"]);
    let amounts = select(&["0", "1", "95", "18446744073709551615"]);
    let noreply = || select(&["", "", "", "", " noreply"]);
    prop_oneof![
        12 => (stores, flags, select(TTLS), value(), noreply()).prop_map(
            move |(verb, flags, ttl, value, noreply)| {
                let token = if verb == "cas" { TOKEN } else { "" };
                format!("{verb} {key} {flags} {ttl} {} {token}{noreply}\r\n{value}", value.len())
            }
        ),
        4 => select(&["get", "gets"]).prop_map(move |verb| format!("{verb} {key}")),
        1 => Just(format!("gets {other} missing {key} {key}")),
        2 => (select(&["gat", "gats"]), select(TTLS))
            .prop_map(move |(verb, ttl)| format!("{verb} {ttl} {key}")),
        2 => noreply().prop_map(move |noreply| format!("delete {key}{noreply}")),
        2 => (select(TTLS), noreply())
            .prop_map(move |(ttl, noreply)| format!("touch {key} {ttl}{noreply}")),
        5 => (select(&["incr", "decr"]), amounts, noreply())
            .prop_map(move |(verb, amount, noreply)| format!("{verb} {key} {amount}{noreply}")),
    ]
}

/// Up to `most` of `choices` in any order. `T5|T9` is one flag with two possible tokens.
fn flags(choices: &str, most: usize) -> impl Strategy<Value = String> + use<> {
    let variants = |choice: &str| select(choice.split('|').map(String::from).collect::<Vec<_>>());
    let choices: Vec<_> = choices.split(' ').map(variants).collect();
    choices
        .prop_flat_map(move |flags| subsequence(flags, 0..=most))
        .prop_shuffle()
        .prop_map(|flags| flags.join(" "))
}

fn meta(key: usize) -> impl Strategy<Value = String> {
    let plain = KEYS[key];
    let spelling = || select(vec![(plain, ""), (plain, ""), (BASE64_KEYS[key], " b")]);
    let command = |verb: &'static str, choices: &str, most| {
        (spelling(), flags(choices, most))
            .prop_map(move |((key, b), flags)| format!("{verb} {key} {flags}{b}"))
    };
    let ttl = "T0|T1000|T5000|T-1";
    let store = format!("c k O1 q I C{TOKEN} F0|F7 {ttl} MS|ME|MR|MA|MP");
    prop_oneof![
        4 => command("mg", &format!("v f c t k s O1 q u h l N0|N1000 R300|R3000 {ttl}"), 9),
        2 => select(&["", " N1000", " R3000"]).prop_map(move |n| format!("mg {plain} v c f{n} t")),
        5 => (spelling(), flags(&store, 6), value()).prop_map(|((key, b), flags, value)| {
            format!("ms {key} {} {flags}{b}\r\n{value}", value.len())
        }),
        2 => command("md", &format!("k O1 q I C{TOKEN} {ttl}"), 5),
        1 => Just(format!("md {plain} I")),
        3 => command(
            "ma",
            &format!("v t c k O1 q N0|N1000 J9|J100 D0|D95 MI|MD|M+|M- C{TOKEN} {ttl}"),
            8,
        ),
    ]
}

/// Lines that are wrong or unusual, but leave the connection usable.
fn malformed(key: usize) -> impl Strategy<Value = String> {
    const LINES: &str = "|bogus|get|gat|gat 10|gat x K|gets  K |GET K|get LONG|get K\0 junk|\
        set K|set K 0 0|set K x 0 1|set K 0 x 1|set K 0 0 -1|set K -1 0 1|set K 0 0 1 a b|\
        set LONG 0 0 1\r\nx|set K 0 0 1\r\nxyz|set K 0 0 1 other\r\nx|set K x 0 1 noreply|\
        set K 0 4294967296 1\r\nx|set K 0 2147483648 1\r\nx|cas K 0 0 1|cas K 0 0 1 x|\
        delete|delete K 0|delete K 5|delete K 0 noreply|delete K 5 noreply|delete K a b c|\
        delete LONG|delete noreply|incr K|incr K x|incr K -1|incr K x noreply|incr LONG 1|\
        touch K|touch K x|touch LONG 1|verbosity|verbosity 0|verbosity x|verbosity noreply|\
        flush_all x|stats bogus|config get cluster|mx K|\
        mg|mg LONG v|mg K v v|mg K !|mg K Tx|mg K N|mg K Fx|mg K Jx|mg K Dx|mg K MEE|mg K Cx|\
        mg missing q OLONG|mg K Px Lx v|mg ! b v|mg YmE b v|\
        ms|ms K|ms K x|ms K -1|ms LONG 1\r\nx|ms K 1 !\r\nx|ms K 1 MX\r\nx|ms K 1 Fx\r\nx|\
        ms K 1 Tx q\r\nx|ms K 1 OLONG\r\nx|ms K 1\r\nxyz|ms K 1 q\r\nxyz|ms K 1 s v t\r\nx|\
        md|md LONG|md K !|md K q q|md K Cx|md K OLONG|md K c v|\
        ma|ma LONG|ma K !|ma K MX|ma K Dx|ma K Jx|ma K f s";
    select(LINES.split('|').collect::<Vec<_>>()).prop_map(move |line| {
        line.replace('K', KEYS[key])
            .replace("LONG", &"x".repeat(251))
    })
}
