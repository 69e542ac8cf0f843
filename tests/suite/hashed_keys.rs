//! A handle that takes any key.

use memshard::{Client, ErrorKind};
use memshard_tests::{Backend, HOUR, connect, on_both, patient};

use crate::common::{all_ok, fetch_or, kind, long_lease, one_server, text};

on_both!(
    every_key_has_an_item_of_its_own,
    a_key_cannot_spell_its_way_to_another,
    hashed_keys_stay_with_their_tag,
);

const RED_SHOES: &str =
    "q:red_shoes~sha256~dcaff80f470511bd19f548e5885d441209d96eb3935e628fc51f42bfbabda285";

async fn every_key_has_an_item_of_its_own(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let plain = connect(fleet.addresses()).await.with_prefix("p:").unwrap();
    let cache = plain.with_key_hashing().unwrap();
    let long = "é".repeat(1024);
    let short = ["fits", "", "a b", "a_b", "a\nb", "k\r\nflush_all\r\n"].map(String::from);
    let long = [
        long.clone() + "1",
        long + "2",
        "x".repeat(248),
        "x".repeat(249),
    ];
    let keys = [&short[..], &long].concat();
    all_ok(cache.set_many(keys.iter().zip(0..), HOUR).await);
    let found = all_ok(cache.get_many::<usize>(&keys).await);
    assert_eq!(found, Vec::from_iter((0..keys.len()).map(Some)));
    assert_eq!(text(&plain, "fits").await.unwrap(), "0");
    assert_eq!(text(&plain, &long[2]).await.unwrap(), "8");
    assert_eq!(kind(plain.get::<u8>("a b").await), ErrorKind::InvalidKey);

    assert_eq!(cache.incr("a b", 5).await.unwrap(), Some(7));
    assert!(cache.delete("a b").await.unwrap());
    assert_eq!(
        fetch_or(&cache, "a b", long_lease(), "loaded").await,
        "loaded"
    );
    assert_eq!(text(&cache, "a b").await.unwrap(), "loaded");
}

async fn a_key_cannot_spell_its_way_to_another(backend: Backend) {
    let (server, plain) = one_server(backend).await;
    let cache = plain.with_key_hashing().unwrap();
    let searches = cache.with_prefix("q:").unwrap();
    searches.set("red shoes", "mine", HOUR).await.unwrap();
    assert_eq!(server.raw().await.get(RED_SHOES).await.unwrap(), b"mine");
    assert_eq!(text(&cache, "q:red shoes").await.unwrap(), "mine");

    assert_eq!(text(&searches, &RED_SHOES[2..]).await, None);
    cache.set(RED_SHOES, "forged", HOUR).await.unwrap();
    assert_eq!(text(&searches, "red shoes").await.unwrap(), "mine");
}

async fn hashed_keys_stay_with_their_tag(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let builder = patient().hash_tag("{}".parse().unwrap());
    let cache = builder.connect(fleet.addresses()).await.unwrap();
    let cache = cache.with_key_hashing().unwrap();
    let texts = (0..20).map(|count| "some words ".repeat(count * 3));
    let keys: Vec<_> = texts
        .flat_map(|text| [format!("{{u7}}{text}"), format!("{text}{{u7}}")])
        .collect();
    all_ok(cache.set_many(keys.iter().zip(0..), HOUR).await);

    let owner = fleet[cache.placement().owner(b"u7").unwrap()].address();
    let alone = patient().shared(true).connect([owner]).await.unwrap();
    let found = alone.with_key_hashing().unwrap();
    assert!(
        all_ok(found.get_many::<u8>(&keys).await)
            .iter()
            .all(Option::is_some)
    );
}

#[tokio::test]
async fn a_prefix_must_leave_room_for_the_hash() {
    let (_server, cache) = one_server(Backend::Stub).await;
    let prefixed = |cache: &Client, len| cache.with_prefix("p".repeat(len));
    let longest = prefixed(&cache, 128).unwrap().with_key_hashing().unwrap();
    longest.set("x".repeat(2000), 1, HOUR).await.unwrap();
    for refused in [
        prefixed(&longest, 1),
        prefixed(&cache, 129).unwrap().with_key_hashing(),
    ] {
        assert!(refused.unwrap_err().to_string().contains("room for 128"));
    }
}
