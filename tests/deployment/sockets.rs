//! Unix sockets and IPv6.

use memshard::ErrorKind;
use memshard_tests::{Memcached, connect, count_hits, keys, store_all};

use crate::common::{assert_verbs_work, read_error, until_readable};

#[tokio::test]
#[ignore = "needs memcached"]
async fn unix_sockets_and_ipv6_work_and_reconnect() {
    for builder in [
        Memcached::builder().unix_socket(),
        Memcached::builder().ipv6(),
    ] {
        let server = builder.start().await;
        let cache = connect([server.address()]).await;
        assert_verbs_work(&cache).await;
        assert_eq!(cache.version().await[0].address, server.address());

        server.kill();
        let error = read_error(&cache).await;
        assert_eq!(
            (error.kind(), error.server()),
            (ErrorKind::Unavailable, Some(&*server.address()))
        );
        server.restart().await;
        until_readable(&cache).await;
    }
}

#[tokio::test]
#[ignore = "needs memcached"]
async fn one_list_may_mix_them_with_names_and_weights() {
    let unix = Memcached::builder().unix_socket().start().await;
    let ipv6 = Memcached::builder().ipv6().start().await;
    let ipv4 = Memcached::start().await;
    let list = format!(
        "a={}:2, b={}:2 {}",
        unix.address(),
        ipv6.address(),
        ipv4.address()
    );
    let (cache, keys) = (connect([list]).await, keys(1000));
    store_all(&cache, &keys, str::to_owned).await;
    for (server, ideal) in [(&unix, 400), (&ipv6, 400), (&ipv4, 200)] {
        let held = count_hits(&connect([server.address()]).await, &keys, str::to_owned).await;
        assert!(held.abs_diff(ideal) < 100, "{}: {held}", server.address());
    }
}
