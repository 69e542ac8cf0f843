//! Clients that list few of the fleet's servers, and other applications on the same servers.

use memshard_tests::{Trace, connect, keys, patient};
use tokio::time::Instant;

use crate::common::*;
use crate::support::*;
use crate::traffic::*;

#[tokio::test(start_paused = true)]
async fn a_stranger_goes_by_its_own_list_and_warns_once() {
    let (fleet, trace) = (stubs(5).await, Trace::start());
    let (list, own) = (named(&fleet, 0..5), named(&fleet, 0..2));
    let (members, keys) = (clients::<2>(&list).await, keys(10));
    put_all(&members[0], &keys, 1).await;
    let began = Instant::now();
    let stranger = [connect(&own).await];
    let its_keys = Vec::from_iter(keys.iter().map(|key| format!("script:{key}")));
    put_all(&stranger[0], &its_keys, 2).await;
    check_seconds("its start", began, ..1.0);
    tokio::join!(
        stay(90, &members, &list, &keys, 1),
        stay(90, &stranger, &own, &its_keys, 2)
    );
    assert_eq!(copies(&own, &its_keys, 2).await, its_keys.len());
    assert_eq!(trace.text().matches("goes by its own list").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stranger_does_not_hold_up_a_change() {
    let fleet = stubs(6).await;
    let members = clients::<2>(&named(&fleet, 0..5)).await;
    let (traffic, processes) = Traffic::start(members.clone()).await;
    let _stranger = connect(named(&fleet, [0])).await;
    pass(4).await;
    let began = Instant::now();
    change_together(&members, &named(&fleet, 0..6)).await;
    check_seconds("the change", began, ..10.0);
    pass(15).await;
    traffic.finish(processes).await.check_none();
}

#[tokio::test(start_paused = true)]
async fn a_stranger_takes_over_when_nobody_objects_any_more() {
    let (fleet, keys) = (stubs(5).await, keys(100));
    let (list, own) = (named(&fleet, 0..5), named(&fleet, 0..2));
    let member = connect(&list).await;
    put_all(&member, &keys, 1).await;
    let stranger = connect(&own).await;
    pass(12).await;
    member.close().await;
    let began = Instant::now();
    // It follows whatever is in force, which a stranger's own placement does not show.
    let observer = passive(&list).await;
    until_in_force([&observer], &own).await;
    check_seconds("the takeover", began, ..20.0);
    let unmoved = copies(&own, &keys, 1).await;
    assert!(unmoved < 70);
    assert_eq!(
        hits(&stranger, &keys, 1).await,
        unmoved,
        "there is no handover"
    );
}

#[tokio::test(start_paused = true)]
async fn a_longer_list_that_is_held_to_under_half_goes_ahead_after_five_minutes() {
    let case = async |count, goes_ahead: bool| {
        let (fleet, keys) = (stubs(count).await, keys(3));
        let (short, long) = (named(&fleet, 0..2), named(&fleet, 0..count));
        let script = connect(&short).await;
        put_all(&script, &keys, 1).await;
        let began = Instant::now();
        let both = [connect(&long).await, script];
        stay(280, &both, &short, &keys, 1).await;
        if !goes_ahead {
            return stay(50, &both, &short, &keys, 1).await;
        }
        until_in_force(&both[..1], &long).await;
        check_seconds("going ahead", began, 300.0..315.0);
        stay(30, &both[..1], &long, &keys, 1).await;
    };
    tokio::join!(case(5, true), case(4, false));
}

#[tokio::test(start_paused = true)]
async fn fleet_names_keep_applications_apart() {
    let (fleet, keys) = (stubs(5).await, keys(50));
    let (ours, theirs) = (named(&fleet, 0..4), named(&fleet, 1..4));
    let members = clients::<2>(&ours).await;
    put_all(&members[0], &keys, 1).await;
    let other = patient().fleet("billing").connect(&theirs).await.unwrap();
    let other = [other.with_prefix("billing:").unwrap()];
    put_all(&other[0], &keys, 2).await;
    tokio::join!(
        stay(10, &members, &ours, &keys, 1),
        stay(10, &other, &theirs, &keys, 2)
    );

    let (began, grown) = (Instant::now(), named(&fleet, 1..5));
    change_together(&other, &grown).await;
    check_seconds("the change", began, ..10.0);
    tokio::join!(
        stay(10, &members, &ours, &keys, 1),
        stay(10, &other, &grown, &keys, 2)
    );
    assert!(
        stub(&fleet[1])
            .peek("memshard:own:roster:billing")
            .is_some()
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_that_a_stranger_has_had_to_itself_comes_back_at_no_cost() {
    let (fleet, keys) = (stubs(4).await, keys(200));
    let (all, three) = (named(&fleet, 0..4), named(&fleet, 0..3));
    let members = clients::<2>(&all).await;
    change_together(&members, &three).await;
    pass(700).await;
    let stranger = connect(&all[3..]).await;
    pass(40).await;
    stranger.close().await;
    put_all(&members[0], &keys, 1).await;
    let newcomer = connect(&all).await;
    assert_eq!(hits(&newcomer, &keys, 1).await, keys.len());
    change_together(&members, &all).await;
    let [first, second] = members;
    stay(10, &[first, second, newcomer], &all, &keys, 1).await;
}
