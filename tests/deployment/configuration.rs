//! Servers and options from one string, or through serde.

use std::collections::BTreeSet;
use std::time::Duration;

use memshard::discovery::Source;
use memshard::ring::Server;
use memshard::{Client, Config, ErrorKind, Layout, Raw, Scheme};
use memshard_stub::{Cluster, Stub};
use memshard_tests::{Backend, HOUR, ReservedPort, on_both, patient};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::common::{server_ids, text, until_servers};

on_both!(a_string_sets_up_the_client, every_form_of_list_connects);

fn ids(servers: &[Server]) -> String {
    Vec::from_iter(servers.iter().map(Server::id)).join(" ")
}

fn listed(config: &Config) -> String {
    match &config.servers {
        Source::List(servers) => ids(servers),
        source => format!("{source:?}"),
    }
}

async fn a_string_sets_up_the_client(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let list = fleet.addresses().join(",");
    let string = format!("memcache://{list}?scheme=ketama&hash_tag={{}}&compress_above=1KiB");
    let cache = patient()
        .scheme(Scheme::Modulo)
        .connect(&string)
        .await
        .unwrap();
    assert_eq!(server_ids(&cache), fleet.addresses());
    assert_eq!(cache.placement().scheme().name(), "ketama");
    assert_eq!(cache.placement().hash_tag(), "{}".parse().ok());

    cache.set("long", "x".repeat(5000), HOUR).await.unwrap();
    let strict = patient()
        .connect(string + "&decompression_limit=4000")
        .await;
    let error = strict.unwrap().get::<Raw>("long").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Decode);
}

async fn every_form_of_list_connects(backend: Backend) {
    async fn wrapper(servers: impl Into<Layout>) -> memshard::Result<Client> {
        Client::connect(servers).await
    }
    let fleet = backend.fleet(1).await;
    let list = fleet.addresses();
    let (one, array) = (&list[0], [list[0].as_str()]);
    for client in [
        Client::connect(one).await,
        Client::connect(one.as_str()).await,
        Client::connect(one.clone()).await,
        Client::connect(one.parse::<Config>().unwrap()).await,
        Client::connect(array).await,
        Client::connect(&array[..]).await,
        Client::connect(&list).await,
        Client::connect(list.clone()).await,
        Client::connect(list.iter().collect::<BTreeSet<_>>()).await,
        Client::connect(one.split(',')).await,
        Client::connect(Layout::from(&list)).await,
        wrapper(&list).await,
    ] {
        assert_eq!(server_ids(&client.unwrap()), list);
    }
    let cache = patient()
        .shared(true)
        .previous(one)
        .connect(one)
        .await
        .unwrap();
    cache.set_servers(format!("a={one}")).await.unwrap();
    assert_eq!(server_ids(&cache), ["a"]);
    let error = cache
        .set_servers(format!("{one}?timeout=1s"))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("takes no options"), "{error}");
}

#[tokio::test]
async fn options_reach_the_client() {
    let port = ReservedPort::ipv4();
    let string = format!("{}?errors_as_misses=true&shared=true", port.address());
    assert_eq!(
        text(&Client::connect(string).await.unwrap(), "k").await,
        None
    );
    for (options, cause) in [
        ("timeout=1us", "timeout"),
        ("shared=true&handover=1m", "handover"),
        ("fleet=a%20b", "fleet's name"),
        ("tls_ca=/no/such/file", "tls_ca"),
    ] {
        let error = Client::connect(format!("{}?{options}", port.address()))
            .await
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_string_logs_in_and_discovers() {
    let stub = Stub::builder()
        .credentials("app", "p@ss,#/")
        .start()
        .await
        .unwrap();
    let name = stub.address().replace("127.0.0.1", "cache.test");
    for start in [
        "memcache://app:p%40ss%2C#/@dns+",
        "dns+memcache://app:p%40ss%2C#/@",
    ] {
        let builder = patient().resolver(|_| async { Ok(vec![[127, 0, 0, 1].into()]) });
        let cache = builder.connect(format!("{start}{name}")).await.unwrap();
        assert_eq!(server_ids(&cache), [stub.address()]);
        cache.ready().await.unwrap();
    }

    let (endpoint, nodes) = (
        Stub::start().await.unwrap(),
        Cluster::start(2).await.unwrap(),
    );
    let all = nodes.addresses();
    endpoint.set_cluster_config(1, &all[..1]);
    let string = format!(
        "cluster+{}?discovery_interval=10ms&damping=0s",
        endpoint.address()
    );
    let cache = patient().connect(string).await.unwrap();
    endpoint.set_cluster_config(2, &all);
    until_servers(&cache, &all).await;
}

#[test]
fn the_options_of_a_change_are_read() {
    let string = "a,b,c?fleet=shop&passive=on&shared=false&handover=0s&previous=a,n=b:1\
                  &previous_scheme=ranges:number:0-9=a:11211,10-=n&next=d&source-ip=::1";
    let config: Config = string.parse().unwrap();
    assert_eq!(config.fleet.unwrap(), "shop");
    assert_eq!((config.passive, config.shared), (Some(true), Some(false)));
    assert_eq!(config.handover, Some(Duration::ZERO));
    assert_eq!(ids(&config.previous.unwrap()), "a:11211 n");
    assert_eq!(config.previous_scheme.unwrap().name(), "ranges");
    assert_eq!(ids(&config.next.unwrap()), "d:11211");
    assert_eq!(config.source_ip, "::1".parse().ok());
}

#[test]
fn strings_are_read_as_people_write_them() {
    for (string, servers) in [
        ("MEMCACHED://a,b:1/?Timeout=250ms&", "a:11211 b:1"),
        ("memcache://x=a, y=[::1]:1 ? timeout = 250ms", "x y"),
        ("memcache:///run/m@1?timeout=250ms", "/run/m@1"),
        ("'a;b?timeout=250ms'", "a:11211 b:11211"),
        (
            "\u{feff}# why? ask a@b\r\na\r\nb # spare\r\n?timeout=250ms\r\n",
            "a:11211 b:11211",
        ),
    ] {
        let config: Config = string
            .parse()
            .unwrap_or_else(|error| panic!("{string}: {error}"));
        assert_eq!(listed(&config), servers);
        assert_eq!(config.timeout, Some(Duration::from_millis(250)));
    }
    let list: Config = "--SERVER=a:1/?2 /m@1 # why?".parse().unwrap();
    assert_eq!(listed(&list), "a:1 /m@1");
}

#[test]
fn a_mistake_is_named_and_the_password_is_not() {
    for (string, cause) in [
        (
            "memcache://u:sesame@a?timout=1s",
            "unknown option \"timout\"",
        ),
        ("a:11211?protocol=ascii", "\"protocol\""),
        ("a?timeout=1s&timeout=1s", "\"timeout\" is given twice"),
        ("a?hash_tag={}&hash-tag=[]", "\"hash-tag\" is given twice"),
        (
            "a?timeout=250",
            "\"timeout\" is malformed: write a time with its unit",
        ),
        ("a?tls", "\"tls\" has no value"),
        ("a?shared=maybe", "\"shared\" is malformed"),
        ("a?scheme=katana", "choose from ring, ketama"),
        ("a?previous=b:x", "\"previous\" is malformed"),
        ("a?fleet=%ff", "\"fleet\" is not UTF-8"),
        ("a?fleet=shop,b", "every server before the ?"),
        ("a?tls_cert=c.pem", "\"tls_cert\" needs tls_key"),
        ("a?tls=false&tls_ca=c.pem", "\"tls_ca\" contradicts"),
        ("a?discovery_interval=1s", "needs dns+"),
        ("dns+a,b", "no other server"),
        ("a,dns+b", "give it alone"),
        ("memcache://?timeout=1s", "empty"),
        ("a?password=x&sesame", "USER:PASSWORD@"),
        ("a?scheme=ring;password=sesame", "USER:PASSWORD@"),
        ("u:sesame@a?timeout=1s", "memcache://USER:PASSWORD@"),
        ("redis://u:sesame@a", "memcache://USER:PASSWORD@"),
        ("memcache://u:sesame", "USER:PASSWORD@"),
        ("memcache://u:sesame?timeout=1s", "USER:PASSWORD@"),
        ("memcache://u:1,x:sesame", "USER:PASSWORD@"),
        ("\"memcache://u:sesame\"", "USER:PASSWORD@"),
        ("dns+memcache://u:sesame", "USER:PASSWORD@"),
        ("redis://u:sesame", "USER:PASSWORD@"),
        ("memcache://u:sesame #x@h", "%23"),
        ("memcache://u:1?sesame #x@h", "%23"),
        ("u:sesame #x@h", "%23"),
        ("memcache://a:1?timout=1s", "\"timout\""),
        ("a:1 # ops@example.com\nb:x", "port \"x\""),
        ("memcache://sesame@a", "USER:PASSWORD@"),
        ("memcache://u:sesame?sesame@a", "%3F"),
        ("memcache://u:sesame@a,memcache://u:sesame@b", "comes once"),
    ] {
        let error = string.parse::<Config>().unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(
            message.contains(cause) && !message.contains("sesame"),
            "{string}: {message}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_punctuation_in_a_password_brings_it_out(
        start in "(dns\\+)?(memcache://)?",
        password in "(zq| #|[1@?&=#,;:/%+'\"(\\[é]){1,8}",
        end in "(,b)?(:x)?(\\?timeout=1s?)?",
    ) {
        if let Err(error) = format!("{start}u:{password}@a{end}").parse::<Config>() {
            prop_assert!(!error.to_string().contains("zq"), "{error}");
        }
    }
}

#[test]
fn serde_reads_a_string_an_array_or_a_table() {
    let read = serde_json::from_str::<Config>;
    assert_eq!(listed(&read(r#"["a", "b:1"]"#).unwrap()), "a:11211 b:1");
    for json in [
        r#""memcache://u:1%2541@a,b?timeout=2s&shared=true&compress_above=9&next=c,d""#,
        r#"{"timeout": "2s", "servers": ["a", "b"], "shared": true, "compress_above": 9,
            "next": ["c", "d"], "user": "u", "password": "1%41", "fleet": null}"#,
        r#"{"servers": "a,b?timeout=2s&next=c,d", "shared": "true", "compress_above": "9",
            "user": "u", "password": "1%41"}"#,
    ] {
        let config = read(json).unwrap();
        assert!(!format!("{config:?}").contains("%41"));
        assert_eq!(listed(&config), "a:11211 b:11211");
        assert_eq!(config.timeout, Some(Duration::from_secs(2)));
        assert_eq!(
            (config.shared, config.compress_above),
            (Some(true), Some(9))
        );
        assert_eq!(ids(&config.next.unwrap()), "c:11211 d:11211");
        assert_eq!(
            (config.password.unwrap(), config.fleet),
            ("1%41".into(), None)
        );
    }
    for (json, cause) in [
        (r#"{"timeout": "1s"}"#, "\"servers\""),
        (r#"{"servers": "a", "timout": "1s"}"#, "\"timout\""),
        (r#"{"servers": "a", "timout": null}"#, "\"timout\""),
        (r#"{"servers": "a?timeout=1s", "timeout": "1s"}"#, "twice"),
        (r#"{"servers": "a", "timeout": 0.25}"#, "\"timeout\""),
        (
            r#"{"servers": "a", "password": ["sesame"]}"#,
            "\"password\"",
        ),
        (r#"{"servers": "a", "password": "sesame"}"#, "needs a user"),
    ] {
        let message = read(json).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("sesame"),
            "{json}: {message}"
        );
    }
}
