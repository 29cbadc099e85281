use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use lookaside::{Builder, Client};

use super::relay::relay;
use super::{HOUR, client_of, patient, read, until, with_udp};

fn value_of(key: usize) -> String {
    format!("{key} ").repeat(1 + key * 37 % 300)
}

/// A user's friends, then each one's posts, then each post.
async fn page(client: &Client) -> Vec<String> {
    let list = async |key: &str| {
        Vec::from_iter(read(client, key, "unused").await.split(' ').map(str::to_owned))
    };
    let posts_of = async |friend: &String| {
        let posts = list(friend).await;
        join_all(posts.iter().map(|post| read(client, post, "unused"))).await
    };
    let friends = list("friends").await;
    join_all(friends.iter().map(posts_of)).await.concat()
}

#[tokio::test]
async fn a_page_takes_as_many_round_trips_as_it_has_levels_on_all_ports_in_turn() {
    let server = with_udp();
    let (address, traffic) = relay(&server);
    let (client, mut plain) = (patient(Builder::servers([address])).await, server.connect());
    plain.set("friends", "a b c d");
    for friend in ["a", "b", "c", "d"] {
        plain.set(friend, &format!("{friend}1 {friend}2 {friend}3"));
        (1..=3).for_each(|post| plain.set(&format!("{friend}{post}"), "text"));
    }
    assert_eq!(page(&client).await, ["text"; 12]);
    let requests = &traffic.lock().unwrap().requests;
    assert_eq!(
        Vec::from_iter(requests.iter().map(|(_, text)| text.split(' ').count() - 1)),
        [1, 4, 12]
    );
    assert_eq!(BTreeSet::from_iter(requests.iter().map(|(port, _)| port)).len(), 2);
}

#[tokio::test]
async fn a_bad_network_gives_counted_misses_that_are_not_filled_and_no_wrong_value() {
    let server = with_udp();
    let (address, traffic) = relay(&server);
    let mut plain = server.connect();
    (0..200).for_each(|key| plain.set(&format!("k{key}"), &value_of(key)));
    traffic.lock().unwrap().fault_rate = 0.03;
    let client =
        Builder::servers([address]).timeout(Duration::from_millis(30)).build().await.unwrap();
    let mut loads = 0;
    for round in 0..400 {
        let numbers = Vec::from_iter((0..1 + round % 9).map(|step| (round * 13 + step) % 200));
        let values = join_all(
            numbers.iter().map(async |number| read(&client, &format!("k{number}"), "loaded").await),
        )
        .await;
        loads += values.iter().filter(|value| *value == "loaded").count() as u64;
        assert!(
            numbers
                .iter()
                .zip(values)
                .all(|(&number, value)| value == value_of(number) || value == "loaded")
        );
    }
    let stats = client.stats();
    assert!(stats.lost > 20 && stats.hits > 500 && loads == stats.lost + stats.failed, "{stats:?}");
    assert_eq!([plain.stat("cmd_set"), plain.stat("lease_fills_refused")], [200, 0]);
}

#[tokio::test]
async fn a_reply_so_late_that_its_id_is_in_use_again_is_not_taken() {
    let server = crate::harness::Launch::new().flags("-U -1 -t 1").start();
    let (address, traffic) = relay(&server);
    let client = patient(Builder::servers([address])).await;
    traffic.lock().unwrap().echoes = Some(Default::default());
    // Each of these keys fills a fifth of a datagram.
    let keys = vec!["k".repeat(250); 5 * 32];
    server.connect().set(&keys[0], "old");
    while traffic.lock().unwrap().requests.len() < 1 << 16 {
        client.get_many(&keys).await.unwrap();
    }
    server.connect().set(&keys[0], "new");
    assert!(
        client.get_many(&keys).await.unwrap().iter().all(|value| value.as_deref() == Some(b"new"))
    );
}

#[tokio::test]
async fn large_values_come_by_tcp_and_so_does_all_if_udp_is_off_or_blocked() {
    let server = crate::harness::Launch::new().flags("-U -1 -I 4m").start();
    let (address, traffic) = relay(&server);
    let (client, sent) =
        (patient(Builder::servers([&address])).await, || traffic.lock().unwrap().requests.len());
    for (key, bytes) in [("several", 20_000), ("beyond", 3_000_000)] {
        let (value, before) = ("x".repeat(bytes), sent());
        server.connect().set(key, &value);
        assert!(
            read(&client, key, "unused").await == value
                && read(&client, key, "unused").await == value
        );
        assert_eq!(sent(), before + 1);
    }
    let without = patient(Builder::servers([&address]).udp(false)).await;
    without.set("k", "v", HOUR).await.unwrap();
    assert_eq!((read(&without, "k", "unused").await, sent()), ("v".into(), 2));

    traffic.lock().unwrap().fault_rate = 1.0;
    let blocked =
        Builder::servers([&address]).timeout(Duration::from_millis(50)).build().await.unwrap();
    until(async || blocked.get("k").await.unwrap().is_some()).await;
    assert!(blocked.stats().lost >= 3);
}

#[tokio::test]
async fn many_large_values_that_are_asked_for_together_all_come() {
    let server = crate::harness::Launch::new().flags("-U -1 -m 128").start();
    let (keys, value) =
        (Vec::from_iter((0..400).map(|key| format!("k{key}"))), "x".repeat(100_000));
    let mut plain = server.connect();
    keys.iter().for_each(|key| plain.set(key, &value));
    let values = client_of(&server).await.get_many(&keys).await.unwrap();
    assert_eq!(values.iter().flatten().count(), keys.len());
}

#[tokio::test]
async fn a_miss_that_is_asked_for_beside_a_large_value_is_filled() {
    let server = crate::harness::Launch::new().flags("-U -1 --lease-seconds 3600").start();
    server.connect().set("large", &"x".repeat(200_000));
    let client = client_of(&server).await;
    join_all(["before", "large", "after"].map(|key| read(&client, key, "loaded"))).await;
    for key in ["before", "after"] {
        assert_eq!(server.connect().get(key).as_deref(), Some("loaded"));
    }
}

#[tokio::test]
async fn a_reply_from_another_sender_is_ignored() {
    let server = with_udp();
    let (address, traffic) = relay(&server);
    traffic.lock().unwrap().forgery = Some("VALUE k 0 6\r\nforged\r\nEND\r\n");
    server.connect().set("k", "real");
    let client = patient(Builder::servers([address])).await;
    assert_eq!(client.get("k").await.unwrap().unwrap(), b"real");
    assert_eq!(traffic.lock().unwrap().requests.len(), 1);
}
