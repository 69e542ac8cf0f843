//! Stamps in the upper flags, and the applications that use those bits themselves.

use memshard::{Client, Effect, ErrorKind, Raw};
use memshard_tests::{Backend, HOUR, connect, keys, on_both};

use crate::common::*;
use crate::support::*;

on_both!(
    a_fleet_writes_no_stamps_until_it_changes,
    old_items_with_wide_flags_are_read_whole,
    writing_wide_flags_is_refused_with_the_remedy,
);

const WIDE: u32 = 0xABCD_0007;

fn raw(flags: u32) -> Raw {
    let mut raw = Raw::from(bytes::Bytes::from_static(b"1"));
    raw.flags = flags;
    raw
}

async fn flags(client: &Client, key: &str) -> u32 {
    client.get::<Raw>(key).await.unwrap().expect(key).flags
}

async fn a_fleet_writes_no_stamps_until_it_changes(backend: Backend) {
    let fleet = backend.fleet(3).await;
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..3));
    let ([client, other], plain) = (clients(&old).await, outsider(&old).await);
    client.set(KEY, raw(0xFFFF), HOUR).await.unwrap();
    assert_eq!(flags(&plain, KEY).await, 0xFFFF);
    put_all(&other, &keys(20), 1).await;
    assert_eq!(hits(&plain, &keys(20), 1).await, 20);
    tokio::join!(plain.close(), other.close());

    client.set_servers(&new).await.unwrap();
    client.set(KEY, raw(7), HOUR).await.unwrap();
    let stored = flags(&outsider(&new).await, KEY).await;
    assert!(stored > 0xFFFF && stored & 0xFFFF == 7, "{stored:x}");
    assert_eq!(flags(&connect(&new).await, KEY).await, 7);
}

async fn old_items_with_wide_flags_are_read_whole(backend: Backend) {
    let (fleet, keys) = (backend.fleet(2).await, keys(20));
    let list = named(&fleet, 0..2);
    let earlier = outsider(&list).await;
    for key in &keys {
        earlier.set(key, raw(WIDE), HOUR).await.unwrap();
    }
    earlier.close().await;
    for client in clients::<2>(&list).await {
        for key in &keys {
            assert_eq!(client.get::<String>(key).await.unwrap(), None);
            assert_eq!(flags(&client, key).await, WIDE);
        }
    }
}

async fn writing_wide_flags_is_refused_with_the_remedy(backend: Backend) {
    let fleet = backend.fleet(2).await;
    let list = named(&fleet, 0..2);
    let [client, other] = clients(&list).await;
    put(&client, KEY, 5).await;
    let refusals = [
        client.set(KEY, raw(1 << 16), HOUR).await,
        client.replace(KEY, raw(WIDE), HOUR).await.map(drop),
        client.set_many([(KEY, raw(WIDE))], HOUR).await.remove(0),
    ];
    for error in refusals.map(Result::unwrap_err) {
        assert_eq!(
            (error.kind(), error.effect()),
            (ErrorKind::Encode, Effect::NotSent)
        );
        assert!(error.to_string().contains("Builder::shared"), "{error}");
    }
    assert_eq!(read(&other, KEY).await, Some(5));
    let shared = outsider(&list).await;
    shared.set(KEY, raw(WIDE), HOUR).await.unwrap();
    assert_eq!(flags(&shared, KEY).await, WIDE);
}
