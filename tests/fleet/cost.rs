//! What the roster costs while nothing changes.

use memshard_stub::When;
use memshard_tests::{connect, keys};
use tokio::time::Instant;

use crate::common::*;
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn at_rest_a_process_makes_no_write_and_at_most_eight_reads_a_second() {
    let case = async |count, has_changed| {
        let (fleet, keys) = (stubs(count).await, keys(5));
        let list = named(&fleet, 0..count);
        let clients = match has_changed {
            true => grown(&list[1..], &list).await,
            false => clients(&list).await,
        };
        put_all(&clients[0], &keys, 1).await;
        pass(3).await;
        // The oldest rule that matches is the one that counts.
        let writes = watch_roster(&fleet, &roster_writes());
        let (reads, began) = (watch_roster(&fleet, &When::any()), Instant::now());
        stay(30, &clients, &list, &keys, 1).await;
        let polls = clients.len() * (began.elapsed().as_secs() as usize + 1);
        assert_eq!(total(&writes), 0);
        assert!(
            (polls..=8 * polls).contains(&total(&reads)),
            "{} in {polls}",
            total(&reads)
        );
    };
    tokio::join!(
        case(3, false),
        case(8, true),
        case(30, false),
        case(30, true)
    );
}

#[tokio::test(start_paused = true)]
async fn at_rest_a_call_is_one_command_and_polls_bring_no_others() {
    let fleet = stubs(2).await;
    let client = connect(named(&fleet, 0..2)).await;
    put_all(&client, &keys(10), 1).await;
    fleet.iter().for_each(|server| stub(server).record());
    for _ in 0..10 {
        pass(1).await;
        put(&client, KEY, 1).await;
        assert_eq!(read(&client, KEY).await, Some(1));
    }
    let commands = Vec::from_iter(fleet.iter().flat_map(|it| stub(it).take_commands()));
    assert_eq!(commands.len(), 20, "{commands:?}");
}

#[tokio::test(start_paused = true)]
async fn a_shared_fleet_has_no_roster() {
    let fleet = stubs(3).await;
    let commands = watch_roster(&fleet, &When::any());
    let ketama = memshard_tests::patient().scheme(memshard::Scheme::Ketama);
    let (old, new) = (named(&fleet, 0..2), named(&fleet, 0..3));
    for client in [outsider(&old).await, ketama.connect(&old).await.unwrap()] {
        client.set_servers(&new).await.unwrap();
        assert!(is_in_force(&client, &new));
        put(&client, KEY, 1).await;
        stay(3, &[client], &new, &[KEY.into()], 1).await;
    }
    assert_eq!(total(&commands), 0);
}

/// A debug build copies a future many times over, on its caller's stack.
#[tokio::test]
async fn no_future_is_large() {
    let list = stubs(1).await.addresses();
    let (client, ttl) = (connect(&list).await, memshard::Ttl::NEVER);
    let load = async || Ok::<u64, std::convert::Infallible>(1);
    let sizes = [
        size_of_val(&memshard::Client::connect(&list)),
        size_of_val(&memshard::Client::builder().connect(&list)),
        size_of_val(&client.set_servers(&list)),
        size_of_val(&client.get::<u64>("k")),
        size_of_val(&client.set("k", 1, ttl)),
        size_of_val(&client.fetch("k", ttl, load)),
        size_of_val(&client.lock("k", ttl)),
        size_of_val(&client.close()),
    ];
    assert!(sizes.iter().all(|size| *size <= 4096), "{sizes:?}");
}
