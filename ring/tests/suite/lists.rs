use memshard_ring::{Address, Balancer, MAX_SERVERS, Placement, Scheme, Server, parse_servers};
use proptest::prelude::*;

use crate::{assert_refused, fleet, seeded};

#[test]
fn entries_are_read_to_their_plain_form() {
    for (written, plain) in [
        ("cache1", "cache1:11211"),
        ("cache1:3", "cache1:3"),
        ("Cache1:11212:3", "Cache1:11212:3"),
        ("a=[::1]", "a=[::1]:11211"),
        ("[fe80::1%eth0]:1:2", "[fe80::1%eth0]:1:2"),
        ("memcache://h:1/", "h:1"),
        ("a=MEMCACHED://h:1:1", "a=h:1"),
        ("tcp://10.0.0.1", "10.0.0.1:11211"),
        ("unix:///run/mc@1.sock:2", "/run/mc@1.sock:2"),
        ("a=./x=y.sock", "a=./x=y.sock"),
        ("/run/x=y.sock", "/run/x=y.sock"),
        ("h/10.0.0.1:1=h:1", "h/10.0.0.1:1=h:1"),
        ("t=random( a | /s@1 ):4", "t=random(a:11211|/s@1):4"),
    ] {
        let servers = parse_servers([written]).unwrap();
        assert_eq!(servers, [plain.parse().unwrap()]);
        assert_eq!(servers[0].to_string(), plain);
    }
}

#[test]
fn a_server_tells_its_parts() {
    let plain: Server = "[::1]:7:3".parse().unwrap();
    let host = "::1".into();
    assert_eq!(plain.address(), Some(&Address::Tcp { host, port: 7 }));
    assert_eq!(
        (plain.name(), plain.id(), plain.weight()),
        (None, "[::1]:7", 3)
    );

    let tier: Server = "t=weighted-random(a:1:3|b):2".parse().unwrap();
    let weights: Vec<_> = tier.endpoints().iter().map(|e| e.weight).collect();
    assert_eq!(
        (tier.name(), tier.weight(), weights),
        (Some("t"), 2, vec![3, 1])
    );
    assert_eq!(tier.balancer(), Some(Balancer::WeightedRandom));
}

#[test]
fn a_saved_list_reads_like_a_clean_one() {
    let clean = parse_servers(["a", "b:2", "c"]).unwrap();
    for saved in [
        "\u{feff}a\r\n\r\nb:2,\r\nc\r\n",
        "# ask ops@example.com\na#first\n\tb:2 , c, # d\n",
        "a\rb:2\rc",
        "a\u{a0}b:2,,c",
    ] {
        assert_eq!(parse_servers([saved]).unwrap(), clean, "{saved:?}");
    }
}

#[test]
fn a_bad_entry_is_named_with_its_fault() {
    for (entry, fault) in [
        ("a:0", "port"),
        ("a:65536", "port"),
        ("a:+1", "port"),
        ("a:", "port"),
        ("a:1:0", "weight"),
        ("a:1:1000001", "weight"),
        ("a:1:1.5", "weight"),
        ("a:1:2:3", "too many colons"),
        ("::1", "ambiguous"),
        ("2001:db8:0:0:0:0:0:1", "ambiguous"),
        ("[::1", "closing ]"),
        ("[a]:1", "not an IPv6"),
        ("[::1]x", "unexpected"),
        (":1", "host is missing"),
        ("11211", "neither"),
        ("10.0.0.256", "neither"),
        ("a;b", "cannot contain ';'"),
        ("=a", "name before ="),
        ("redis://a", "unknown protocol"),
        ("unix://a", "starts with /"),
        ("random(a|b)", "needs a name"),
        ("t=fastest(a|b)", "unknown balancer"),
        ("t=random(a|b", "closing )"),
        ("t=random(a,b)", "separated by |"),
        ("t=random()", "host is missing"),
        ("t=random(a:1:2|b)", "use weighted-random"),
    ] {
        assert_refused(parse_servers(["fine", entry]), fault);
        assert_refused(parse_servers([entry]), entry);
    }
}

#[test]
fn an_error_in_a_file_names_the_line() {
    assert_refused(
        parse_servers(["a\r\n\r\n# c\r\nb:x\r\n"]),
        "line 4: server \"b:x\"",
    );
    assert_refused(parse_servers(["a\nb\na"]), "line 3");
}

#[test]
fn duplicates_are_refused() {
    for list in [
        "a a:11211",
        "a A",
        "x=a x=b",
        "x=a y=a",
        "[::1] [0::1]",
        "t=random(a|a)",
        "a t=random(a|b)",
    ] {
        assert_refused(parse_servers([list]), "duplicate");
    }
    let twice = vec!["a".parse().unwrap(); 2];
    assert_refused(Placement::new(Scheme::Ring, twice), "duplicate");
}

#[test]
fn empty_and_oversized_lists_are_refused() {
    assert_refused(parse_servers([" ,\n# none"]), "empty");
    assert_refused(Placement::new(Scheme::Ring, Vec::new()), "empty");
    assert_refused(parse_servers([fleet(MAX_SERVERS + 1)]), "limited to 4096");
    let error = parse_servers(["x".repeat(100_000)]).unwrap_err();
    assert!(error.to_string().len() < 300);
}

#[test]
fn passwords_are_never_shown() {
    for list in [
        "bob:sesame@host",
        "a=memcached://bob:sesame@host:1",
        "bob:sesame,x@host",
        "bob:sesame#x@host",
        "bob:sesame=x@sesame@host",
        "bob:sesame,x@sesame,y@host",
        "t=random(a|bob:sesame@host)",
    ] {
        let message = parse_servers([list]).unwrap_err().to_string();
        assert!(message.contains("set separately"), "{message}");
        assert!(!message.contains("sesame"), "{message}");
    }
}

#[test]
fn hidden_characters_are_refused_and_escaped() {
    assert_refused(parse_servers(["/a\x1b[2J"]), r"\u{1b}");
    assert_refused(parse_servers(["a\u{200b}=host"]), r"\u{200b}");
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn any_text_round_trips_or_gets_a_printable_error(
        text in r"(n=|t=random\(|tcp://|unix://|\[::1\]|\./|/|a|b|:1|:2|\)|[=|,#@: \n\x1bé]){0,7}",
    ) {
        match parse_servers([&text]) {
            Ok(servers) => {
                let shown = servers.iter().map(Server::to_string);
                prop_assert_eq!(&parse_servers(shown).unwrap(), &servers);
            }
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
