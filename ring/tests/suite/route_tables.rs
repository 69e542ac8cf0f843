use memshard_ring::{KeyError, Scheme};

use crate::{assert_refused, keys, owner_id, placement, try_placement};

const SERVERS: &str = "a=h:1 b=h:2 h:3";

#[test]
fn keys_go_by_their_first_number() {
    let table = placement("ranges:10-99=a, 100=b, 101-500=h:3", SERVERS);
    for (key, owner) in [
        ("u:10", "a"),
        ("u:099:7", "a"),
        ("100", "b"),
        ("u500x", "h:3"),
    ] {
        assert_eq!(owner_id(&table, key), owner);
    }
    assert_eq!(table.owner(b"user"), Err(KeyError::NoNumber));
    assert_eq!(table.owner(b"u:9"), Err(KeyError::OutOfRange));
    assert_eq!(table.owner(b"u:501"), Err(KeyError::OutOfRange));
    assert!(!table.scheme().hashes_prefix());

    let tagged = table.with_hash_tag("{}".parse().ok());
    assert_eq!(owner_id(&tagged, "v20:{100}"), "b");
}

#[test]
fn an_open_range_takes_numbers_of_any_length() {
    let table = placement("ranges:number:0-9=a,10-=b", SERVERS);
    assert_eq!(owner_id(&table, &"9".repeat(40)), "b");
}

#[test]
fn keys_go_by_their_hash() {
    let table = placement("ranges:hash:0-1073741823=a,1073741824-=b", SERVERS);
    assert_eq!(table.shares().unwrap(), [0.25, 0.75, 0.0]);
    assert!(table.scheme().hashes_prefix());
    for key in keys(100) {
        let in_first_quarter = crc32fast::hash(key.as_bytes()) < 1 << 30;
        assert_eq!(owner_id(&table, &key) == "a", in_first_quarter);
    }
}

#[test]
fn a_table_is_shown_in_one_canonical_form() {
    let scheme: Scheme = "ranges:20-=b # new\r\n10-19=a\r\n0-9=a,\r\n"
        .parse()
        .unwrap();
    assert_eq!(scheme.to_string(), "ranges:number:0-19=a,20-=b");
}

#[test]
fn faults_are_refused_by_name() {
    for (scheme, fault) in [
        ("ranges", "no ranges"),
        (
            "ranges:0-9=a,12-=b",
            r#"gap 10-11 between "0-9=a" and "12-=b""#,
        ),
        ("ranges:0-9=a,9-=b", r#""0-9=a" overlaps "9-=b""#),
        ("ranges:9-0=a", "ends before it starts"),
        ("ranges:0-=c", r#"unknown server "c""#),
        ("ranges:0-x=a", r#""0-x=a" is not"#),
        ("ranges:hash:5-=a", "gap 0-4"),
        ("ranges:hash:0-5=a", "gap 6-4294967295"),
        ("ranges:hash:0-4294967296=a", "goes past"),
    ] {
        assert_refused(try_placement(scheme, SERVERS), fault);
    }
}
