//! Memory as a client sees it.

use std::thread;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Packet, wait_until};

on_both_drivers! {
    fn a_prefix_delete_is_seen_at_once_on_every_core_and_frees_the_memory(launch) {
        let server = launch.flags("-t 4").start();
        let mut clients = [(); 4].map(|()| server.connect());
        let sets: String = (0..30_000).map(|key| format!("set {}:{key} 0 0 1 noreply|x|", key % 3)).collect();
        clients[0].check(&format!("{sets}delete 0:3|delete-prefix 0:|set 0:0 0 0 3|new|"), "DELETED|OK|STORED|");
        for client in &mut clients {
            client.check("get 0:0 0:29997 1:1|mg 0:6 v|incr 0:9 1|", "VALUE 0:0 0 3|new|VALUE 1:1 0 1|x|END|EN|NOT_FOUND|");
        }
        assert!(clients[1].ask("lease-get 0:3|").ends_with(" 0 0"), "a stale value is left");
        assert_eq!(server.connect().exchange(&Packet::new(Packet::GET, "0:12")).status, 1);
        wait_until("they are freed", || clients[0].stat("curr_items") == 20_001);
        clients[2].check("delete-prefix 1 noreply|get 1:1|", "END|");
    }

    fn a_prefix_delete_must_be_well_formed_and_allowed(launch) {
        let server = launch.clone().start();
        let mut client = server.connect();
        client.set("k", "x");
        for request in ["delete-prefix|", "delete-prefix  |", "delete-prefix k 2|", &format!("delete-prefix {}|", "k".repeat(251))] {
            client.check(request, "CLIENT_ERROR bad command line format|");
        }
        client.check("delete-prefix kk|get k|", "OK|VALUE k 0 1|x|END|");
        launch.flags("-F").start().connect().check("delete-prefix k|", "CLIENT_ERROR delete-prefix not allowed|");
    }

    fn a_flood_of_prefix_deletes_loses_none(launch) {
        let server = launch.flags("-m 8").start();
        let mut client = server.connect();
        let each = |request: fn(usize) -> String| (0..5000).map(request).collect::<String>();
        client.send(&each(|key| format!("set {key}:a 0 0 1 noreply|x|set {key}b 0 0 1 noreply|x|")));
        client.send(&each(|key| format!("delete-prefix {key}: noreply|mg {key}:a q|")));
        client.check("mn|", "MN|");
        wait_until("they are freed", || client.stat("curr_items") == 5000);
    }

    fn short_lived_items_are_freed_although_nobody_asks(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let sets: String = (0..100_000).map(|key| format!("set {key} 0 {} 1 noreply|x|", key % 2 * 2)).collect();
        client.check(&format!("{sets}mn|"), "MN|");
        wait_until("they are freed", || client.stat("curr_items") == 50_000);
    }

    fn no_set_fails_with_many_threads_and_every_size_mixed(launch) {
        let server = launch.flags("-m 64 -t 16").start();
        let value = &"v".repeat(1_048_000);
        thread::scope(|scope| {
            for seed in 0..4 {
                let (mut client, mut random) = (server.connect(), SmallRng::seed_from_u64(seed));
                scope.spawn(move || {
                    for key in 0..1000 {
                        let bytes = (value.len() as f64).powf(random.random()) as usize;
                        client.set(&format!("{seed}:{key}"), &value[..bytes]);
                    }
                });
            }
        });
        assert!(server.connect().stat("bytes") > 54 << 20);
    }

    fn the_largest_value_is_stored_among_tiny_ones_however_small_the_cache(launch) {
        for (flags, megabytes) in [("-m 2 -t 16", 1), ("-m 8 -t 64 -I 4m", 4), ("-m 32 -I 16m", 16)] {
            let server = launch.clone().flags(flags).start();
            let sets: String = (0..megabytes * 70_000).map(|key| format!("set {key:x} 0 0 1 noreply|x|")).collect();
            server.connect().check(&format!("{sets}mn|"), "MN|");
            let value = &"v".repeat((megabytes << 20) - 100);
            thread::scope(|scope| {
                for (key, mut client) in ["a", "b", "c"].map(|key| (key, server.connect())) {
                    scope.spawn(move || client.set(key, value));
                }
            });
        }
    }

    fn stats_count_the_items_that_died_or_were_evicted_unread(launch) {
        let server = launch.flags("-m 2 -t 1").start();
        let mut client = server.connect();
        client.check("set read 0 0 1|x|mg read|set unread 0 0 1|x|flush_all|", "STORED|HD|STORED|OK|");
        wait_until("they are freed", || client.stat("reclaimed") == 2);
        assert_eq!(client.stat("expired_unfetched"), 1);
        // In one write, so that each get comes before the item is freed.
        client.check("set a 0 0 1|x|touch a -1|get a|", "STORED|TOUCHED|END|");
        client.check("set b 0 0 1|x|delete-prefix b|get b|", "STORED|OK|END|");
        assert_eq!([client.stat("get_expired"), client.stat("get_flushed")], [1, 1]);
        (0..300).for_each(|key| client.set(&key.to_string(), &"v".repeat(10_000)));
        assert!(client.stat("evictions") > 50 && client.stat("evictions") == client.stat("evicted_unfetched"));
    }
}
