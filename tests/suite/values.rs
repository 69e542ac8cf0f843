//! Typed, foreign and compressed values.

use memshard::{BoxError, Bytes, Client, Decode, Encode, ErrorKind, Json, Raw};
use memshard_tests::{Backend, HOUR, connect, on_both, patient};
use serde::{Deserialize, Serialize};

use crate::common::{Outage, all_ok, fetch_or, kind, one_server, text};

on_both!(
    built_in_types_are_plain_text,
    a_value_of_another_type_is_an_error,
    a_bool_or_float_is_not_guessed,
    foreign_flags_are_readable_and_never_misdecoded,
    a_users_own_encoding_chooses_its_flags,
    large_values_are_compressed_for_every_verb,
    small_and_random_values_stay_as_they_are,
    decompression_has_a_cap,
);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct User {
    id: u32,
}

/// Stored as one byte under flag 7; only even numbers encode.
#[derive(Debug, PartialEq)]
struct Even(u8);

impl Encode for Even {
    fn encode(&self) -> Result<Raw, BoxError> {
        match self.0 % 2 {
            0 => Ok(Raw {
                bytes: vec![self.0].into(),
                flags: 7,
            }),
            _ => Err("it is odd".into()),
        }
    }
}

impl Decode for Even {
    fn decode(raw: Raw) -> Result<Even, BoxError> {
        match (&raw.bytes[..], raw.flags) {
            (&[byte], 7) => Ok(Even(byte)),
            _ => Err("it is no Even".into()),
        }
    }
}

async fn compressing(address: String) -> Client {
    patient()
        .compress_above(1000)
        .connect([address])
        .await
        .unwrap()
}

async fn built_in_types_are_plain_text(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    let mut raw = server.raw().await;
    macro_rules! stored_as {
        ($($value:expr => $read:expr, $wire:literal;)*) => {$(
            cache.set("k", $value, HOUR).await.unwrap();
            assert_eq!(raw.request("get k").await, format!("VALUE k 0 {}\r\n{}\r\nEND", $wire.len(), $wire));
            assert_eq!(cache.get("k").await.unwrap(), Some($read));
        )*};
    }
    stored_as! {
        "é " => "é ".to_owned(), "é ";
        String::from("s") => "s".to_owned(), "s";
        &b"slice"[..] => b"slice".to_vec(), "slice";
        b"vec".to_vec() => Bytes::from("vec"), "vec";
        Bytes::new() => Bytes::new(), "";
        u64::MAX => u64::MAX, "18446744073709551615";
        true => true, "1";
        false => false, "0";
        "true" => true, "true";
        0.1f32 => 0.1f32, "0.1";
        0.1 + 0.2 => 0.1 + 0.2, "0.30000000000000004";
        -2.0 => -2i8, "-2";
        "1.5e3" => 1500.0, "1.5e3";
        f64::NEG_INFINITY => f64::NEG_INFINITY, "-inf";
        i8::MIN => -128i64, "-128";
        Json(User { id: 7 }) => Json(User { id: 7 }), r#"{"id":7}"#;
    }
}

async fn a_value_of_another_type_is_an_error(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    for value in [&b"256"[..], b"-1", b"", b"1 2", b"\xff"] {
        cache.set("k", value, HOUR).await.unwrap();
        assert_eq!(kind(cache.get::<u8>("k").await), ErrorKind::Decode);
        assert_eq!(kind(cache.get::<Json<User>>("k").await), ErrorKind::Decode);
        assert_eq!(
            kind(cache.update("k", HOUR, |_| 0u8).await),
            ErrorKind::Decode
        );
        assert_eq!(cache.get::<Bytes>("k").await.unwrap().unwrap(), value);
    }
    assert_eq!(kind(cache.get::<String>("k").await), ErrorKind::Decode);
}

async fn foreign_flags_are_readable_and_never_misdecoded(backend: Backend) {
    let server = backend.server().await;
    let cache = memshard_tests::patient()
        .shared(true)
        .connect([server.address()]);
    let cache = cache.await.unwrap();
    for flags in [1, 4, 1 << 15, u32::MAX] {
        let stored = server
            .raw()
            .await
            .request(format!("set k {flags} 0 2\r\n42"))
            .await;
        assert_eq!(stored, "STORED");
        let raw = Raw {
            bytes: "42".into(),
            flags,
        };
        assert_eq!(cache.get("k").await.unwrap(), Some(raw.clone()));
        assert_eq!(
            cache.get_item::<Raw>("k").await.unwrap().unwrap().value,
            raw
        );
        assert_eq!(cache.get::<Bytes>("k").await.unwrap().unwrap(), "42");
        assert_eq!(kind(cache.get::<String>("k").await), ErrorKind::Decode);
        assert_eq!(kind(cache.get::<u8>("k").await), ErrorKind::Decode);
        assert_eq!(kind(cache.get::<Json<u8>>("k").await), ErrorKind::Decode);

        cache.set("copy", raw, HOUR).await.unwrap();
        assert_eq!(
            server.raw().await.request("mg copy f").await,
            format!("HD f{flags}")
        );
    }
}

async fn a_users_own_encoding_chooses_its_flags(backend: Backend) {
    let (server, cache) = one_server(backend).await;
    cache.set("k", Even(4), HOUR).await.unwrap();
    assert_eq!(server.raw().await.request("mg k f s").await, "HD f7 s1");
    assert_eq!(cache.get("k").await.unwrap(), Some(Even(4)));

    let error = cache.set("odd", Even(5), HOUR).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Encode);
    assert!(error.to_string().contains("it is odd"), "{error}");
    let lease = crate::common::long_lease();
    let fetched = cache
        .fetch("odd", lease, || async { Ok::<_, Outage>(Even(5)) })
        .await;
    assert!(
        matches!(fetched, Err(memshard::FetchError::Cache(error)) if error.kind() == ErrorKind::Encode)
    );
    assert_eq!(fetch_or(&cache, "odd", lease, "next").await, "next");
}

async fn large_values_are_compressed_for_every_verb(backend: Backend) {
    let (server, plain) = one_server(backend).await;
    let cache = compressing(server.address()).await;
    // Over the item limit, so it fits only when compressed.
    let large = "0123456789".repeat(110_000);
    cache.set("set", &large, HOUR).await.unwrap();
    cache.add("add", &large, HOUR).await.unwrap();
    all_ok(cache.set_many([("many", &large)], HOUR).await);
    cache
        .update("update", HOUR, |_| large.clone())
        .await
        .unwrap();
    fetch_or(&cache, "fetch", HOUR.into(), &large).await;
    for key in ["set", "add", "many", "update", "fetch"] {
        assert_eq!(
            server.raw().await.request(format!("mg {key} f")).await,
            "HD f32768"
        );
        assert!(text(&plain, key).await.unwrap() == large, "{key}");
    }
    assert!(fetch_or(&cache, "set", HOUR.into(), "miss").await == large);
    assert!(cache.get_and_touch("set", HOUR).await.unwrap() == Some(large.clone()));
    assert_eq!(
        kind(cache.append("set", "tail").await),
        ErrorKind::Unsupported
    );

    let flagged = Raw {
        bytes: large.into(),
        flags: 7,
    };
    cache.set("flagged", &flagged, HOUR).await.unwrap();
    assert!(cache.get("flagged").await.unwrap() == Some(flagged));
}

async fn small_and_random_values_stay_as_they_are(backend: Backend) {
    let server = backend.server().await;
    let cache = compressing(server.address()).await;
    let mut random = vec![0; 5000];
    fastrand::Rng::with_seed(1).fill(&mut random);
    for value in [vec![b'a'; 1000], random] {
        cache.set("k", &value, HOUR).await.unwrap();
        assert!(server.raw().await.get("k").await == Some(value));
    }
}

async fn decompression_has_a_cap(backend: Backend) {
    let server = backend.server().await;
    let writer = compressing(server.address()).await;
    let entries = [
        ("at", vec![0u8; 5000]),
        ("over", vec![0; 5001]),
        ("cut", vec![0; 5000]),
    ];
    all_ok(writer.set_many(entries, HOUR).await);
    let mut raw = server.raw().await;
    let stored = raw.get("cut").await.unwrap();
    let line = format!("set cut 32768 0 {}\r\n", stored.len() - 3);
    raw.request([line.as_bytes(), &stored[..stored.len() - 3]].concat())
        .await;

    let reader = patient()
        .decompression_limit(5000)
        .connect([server.address()])
        .await
        .unwrap();
    assert_eq!(
        reader.get::<Bytes>("at").await.unwrap().unwrap().len(),
        5000
    );
    let error = reader.get::<Bytes>("over").await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Decode && error.to_string().contains("5000"),
        "{error}"
    );
    let uncapped = connect([server.address()]).await;
    assert_eq!(kind(uncapped.get::<Bytes>("cut").await), ErrorKind::Decode);
}

async fn a_bool_or_float_is_not_guessed(backend: Backend) {
    let (_server, cache) = one_server(backend).await;
    for value in ["", "yes", "2,5"] {
        cache.set("k", value, HOUR).await.unwrap();
        assert_eq!(kind(cache.get::<bool>("k").await), ErrorKind::Decode);
        assert_eq!(kind(cache.get::<f64>("k").await), ErrorKind::Decode);
    }
}

#[test]
fn json_derefs() {
    let mut user = Json(User { id: 7 });
    user.id += 1;
    assert_eq!(*user, User { id: 8 });
}
