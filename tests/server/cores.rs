//! What clients can rely on although keys and connections are on different cores.

use std::thread;

use crate::harness::wait_until;

on_both_drivers! {
    fn a_connection_sees_its_own_quiet_writes_and_gets_replies_in_order(launch) {
        let server = launch.flags("-t 4").start();
        let mut client = server.connect();
        for round in 0..20 {
            let (mut request, mut reply) = (String::new(), String::new());
            for step in 0..200 {
                let (key, number) = (format!("k{}", step % 7), 10_000 + round * 200 + step);
                request += &format!("set {key} 0 0 5 noreply|{number}|get {key}|incr {key} 1|");
                request += &format!("touch {key} 0|delete {key} noreply|get {key}|");
                reply += &format!("VALUE {key} 0 5|{number}|END|{}|TOUCHED|END|", number + 1);
            }
            client.check(&request, &reply);
        }
    }

    fn any_reply_means_that_earlier_writes_are_visible_on_every_core(launch) {
        let server = launch.flags("-t 4").start();
        let mut clients = [(); 4].map(|()| server.connect());
        for round in 100..600 {
            let key = format!("k{}", round % 13);
            let (write, expected) = match round % 5 {
                0 => (format!("delete {key} noreply|"), None),
                1 => ("flush_all noreply|".to_owned(), None),
                _ => (format!("set {key} 0 0 3 noreply|{round}|"), Some(round.to_string())),
            };
            clients[round % 4].check(&format!("{write}get absent|"), "END|");
            clients.iter_mut().for_each(|client| assert_eq!(client.get(&key), expected));
        }
    }

    fn increments_from_every_core_all_count(launch) {
        let server = launch.flags("-t 4").start();
        let mut client = server.connect();
        client.set("counter", "0");
        thread::scope(|scope| {
            for mut client in [(); 8].map(|()| server.connect()) {
                let burst = "incr counter 1 noreply|".repeat(20_000) + "version|";
                scope.spawn(move || client.check(&burst, "VERSION 1.6.45|"));
            }
        });
        assert_eq!(client.get("counter").unwrap(), "160000");
    }

    fn quiet_writes_are_applied_although_the_client_has_gone(launch) {
        let server = launch.start();
        let sets: String = (0..5000).map(|key| format!("set k{key} 0 0 1 noreply|x|")).collect();
        server.connect().send(&sets);
        let mut client = server.connect();
        wait_until("all are stored", || client.stat("curr_items") == 5000);
    }

    fn connections_are_spread_evenly(launch) {
        let server = launch.flags("-t 4").start();
        let mut clients = [(); 40].map(|()| server.connect());
        assert_eq!(clients[39].stat("curr_connections"), 40);
        assert_eq!(clients[39].stat("busiest_core_connections"), 10);
    }

    fn a_full_cache_evicts_and_stays_within_its_memory(launch) {
        let server = launch.flags("-t 4 -m 16").start();
        let mut client = server.connect();
        let before_kb = server.status("VmRSS");
        for key in 0..3000 {
            let value = "v".repeat([10, 700, 5000, 90_000][key % 4] + key);
            client.set(&format!("k{key}"), &value);
            assert!(client.get(&format!("k{key}")) == Some(value));
        }
        assert!(client.stat("evictions") > 1000);
        assert!(server.status("VmRSS") < before_kb + (20 << 10));
    }

    fn buffers_freed_between_those_in_use_go_back_to_the_kernel(launch) {
        let server = launch.flags("-t 1 -m 4096").start();
        let before_kb = server.status("VmRSS");
        let gained_mb = || server.status("VmRSS").saturating_sub(before_kb) >> 10;
        let mut clients: Vec<_> = (0..100).map(|_| server.connect()).collect();
        let unfinished = format!("set k 0 0 150000|{}", "v".repeat(149_000));
        clients.iter_mut().for_each(|client| client.send(&unfinished));
        wait_until("they are held", || gained_mb() > 11);
        let _kept: Vec<_> = clients.into_iter().rev().step_by(10).collect();
        wait_until("the others are given back", || gained_mb() < 8);
    }

    fn a_trickle_of_requests_keeps_no_large_buffer(launch) {
        let server = launch.flags("-t 1 -m 2048").start();
        let mut client = server.connect();
        let set = |bytes| format!("cas k 0 0 {bytes} 1|{}|", "v".repeat(bytes));
        // These use every receive buffer, and store nothing.
        (0..1000).for_each(|_| assert_eq!(client.ask(&set(4000)), "NOT_FOUND"));
        let before_kb = server.status("RssAnon");
        let gained_kb = || server.status("RssAnon").saturating_sub(before_kb);
        let mut senders: Vec<_> = (0..14).map(|_| server.connect()).collect();
        senders.iter_mut().for_each(|sender| sender.send(&set(500_000)[..499_000]));
        wait_until("they are held", || gained_kb() > 6000);
        drop(senders);
        // A heap keeps up to 4 MB at its end.
        wait_until("they are given back", || client.get("k").is_none() && gained_kb() < 4600);
    }
}
