use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// What any release has stored must stay readable.
const FROZEN: &str = "memshard roster 1
fleet 2870153287410153651 40321 4 0
server 10.0.0.2:11211
server a
list 0,n1 - ring
layout 0 0 - 600000 0
list n1:2 {} ring
layout 1 1 - - -
steady 0
end
";

fn parse(text: &str) -> Result<Stored, Unreadable> {
    Stored::parse(Bytes::copy_from_slice(text.as_bytes()))
}

#[test]
fn the_stored_format_is_frozen() {
    let stored = parse(FROZEN).unwrap();
    let (roster, [first, second]) = (&stored.roster, &stored.roster.history.layouts[..]) else {
        panic!("two layouts");
    };
    assert_eq!(
        (roster.stamp_offset, roster.step, &roster.stage),
        (40321, 4, &Stage::Steady)
    );
    assert_eq!(Vec::from_iter(first.sources().map(|id| &**id)), ["a"]);
    let member = Member {
        id: "a".into(),
        is_named: true,
        weight: 2,
    };
    assert_eq!(second.list.members, [member]);
    assert_eq!(second.list.digest, xxh3_64(b"ring\n{}\n\x02\0\0\0\x01a\n"));
    assert_eq!(stored.flags(), xxh3_64(FROZEN.as_bytes()) as u32);
    assert_eq!(write(roster), FROZEN);
    let replaced = parse(&FROZEN.replace("layout 1 1 -", "layout 1 1 1:5:6")).unwrap();
    assert_eq!(
        replaced.roster.history.replacement(&"a".into()),
        Some(Replacement { from: 5, to: 6 })
    );
}

#[test]
fn a_later_version_is_told_from_garbage() {
    let later = FROZEN.replace("roster 1", "roster 2");
    assert_eq!(parse(&later).err(), Some(Unreadable::OtherVersion));
    for (sound, broken) in [
        ("end\n", ""),
        ("layout 1 1", "layout 0 1"),
        ("layout 1 1", "layout 1 2"),
        ("layout 1 1 - -", "layout 1 1 - 5"),
        ("0,n1", "n1,n1"),
        ("n1:2", "n1:0"),
        ("server a", "server \x1b[2J"),
        ("steady 0", "steady 1"),
        ("4 0", "18446744073709551615 0"),
        ("steady 0\n", "steady 0\nlayout 3 1 - - -\nannounced 0\n"),
    ] {
        let text = FROZEN.replace(sound, broken);
        assert_eq!(parse(&text).err(), Some(Unreadable::Garbled), "{broken}");
    }
}

#[test]
fn a_roster_past_the_limits_is_refused() {
    let padded = |line: &str, count| FROZEN.replace("steady", &(line.repeat(count) + "steady"));
    assert!(parse(&padded("server x\n", 1000)).is_ok());
    assert!(parse(&padded("server x\n", MAX_BYTES / 9)).is_err());
    assert!(parse(&padded("list 0 - ring\n", MAX_LAYOUTS)).is_err());
}

fn id(index: &usize) -> Id {
    format!("/run/a server {index}").into()
}

fn list() -> impl Strategy<Value = Arc<ServerList>> {
    let schemes = prop_oneof![
        Just("ring"),
        Just("modulo"),
        Just("custom:true:mine and yours")
    ];
    (btree_set(0..9usize, 1..6), 1..3u32, any::<bool>(), schemes).prop_map(
        |(ids, weight, is_named, scheme)| {
            let member = |index| Member {
                id: id(index),
                is_named,
                weight,
            };
            let tag = is_named.then(|| "--".parse().unwrap());
            Arc::new(ServerList::new(
                scheme.into(),
                tag,
                ids.iter().map(member).collect(),
            ))
        },
    )
}

/// Any roster that the rules can make.
fn roster() -> impl Strategy<Value = Roster> {
    let change = (
        list(),
        0..3u64,
        btree_set(0..9usize, 0..2),
        btree_set(0..9usize, 0..3),
    );
    (list(), vec(change, 0..45), 0..5usize).prop_map(|(first, changes, stage)| {
        let mut roster = Roster::new(first);
        for (list, window, replaced, closed) in changes {
            while let Some(advanced) = roster.advanced() {
                roster = advanced;
            }
            let replacement = Replacement {
                from: 1,
                to: u32::MAX,
            };
            let replaced = replaced.iter().map(|it| (id(it), replacement)).collect();
            let mut next = roster
                .history
                .clone()
                .then(list, Duration::from_secs(window), replaced);
            next.close_servers(&closed.iter().map(id).collect());
            roster = roster.announcing(next, 7);
        }
        for _ in 0..stage {
            roster = roster.advanced().unwrap_or_else(|| match roster.stage {
                Stage::Steady => roster.revised(Stage::Proposed(u64::MAX)),
                _ => roster.revised(Stage::Objected(1, "process 1 lists 2: a, b".into())),
            });
        }
        roster
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_roster_reads_back(roster in roster()) {
        prop_assert_eq!(parse(&write(&roster)).unwrap().roster, roster);
    }

    #[test]
    fn a_damaged_roster_is_refused_or_sound(
        roster in roster(),
        edits in vec((any::<prop::sample::Index>(), vec(prop_oneof![any::<u8>(), b'0'..=b'9', b'0'..=b'9', Just(b'\n'), Just(b'-')], 0..3), 0..3usize), 1..3),
    ) {
        let mut text = write(&roster).into_bytes();
        for (at, inserted, removed) in edits {
            let at = at.index(text.len());
            text.splice(at..(at + removed).min(text.len()), inserted);
        }
        if let Ok(Stored { roster, .. }) = Stored::parse(text.into()) {
            let list = roster.history.in_force().list.clone();
            let next = roster.history.clone().then(list, Duration::from_secs(1), BTreeMap::new());
            for edited in [roster.announcing(next, 1)].into_iter().chain(roster.advanced()) {
                prop_assert_eq!(parse(&write(&edited)).unwrap().roster, edited);
            }
        }
    }

    #[test]
    fn arbitrary_bytes_are_no_roster(bytes in vec(any::<u8>(), 0..300)) {
        let text = [b"memshard roster 1\n", &bytes[..], b"\nend\n"].concat();
        prop_assert!(Stored::parse(text.into()).is_err());
    }
}
