//! Leases, stale values and hold-offs.

use std::sync::Barrier;
use std::thread;

use crate::harness::{Client, Packet, UdpClient, wait_until};

const HOT_MISS: u64 = 1;

/// The token and the stale value of a miss.
#[track_caller]
fn miss(client: &mut Client, key: &str) -> (u64, String) {
    let line = client.ask(&format!("lease-get {key}|"));
    let ["LVALUE", _, token, _, _] = line.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    let stale = client.line();
    client.expect("END|");
    (token.parse().unwrap(), stale)
}

fn fill(client: &mut Client, key: &str, token: u64) -> String {
    client.ask(&format!("lease-set {key} {token} 3 0 4|fill|"))
}

on_both_drivers! {
    fn a_token_fills_its_own_key_once(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let (token, other) = (miss(&mut client, "k").0, miss(&mut client, "other").0);
        client.check("lease-get k|get k|", "LVALUE k 1 0 0||END|END|");
        for wrong in [0, 1, other, token + 1, u64::MAX] {
            assert_eq!(fill(&mut client, "k", wrong), "NOT_STORED");
        }
        assert_eq!(fill(&mut server.connect(), "k", token), "STORED");
        client.check("lease-get k other|", "VALUE k 3 4|fill|LVALUE other 1 0 0||END|");
        assert_eq!(fill(&mut client, "k", token), "NOT_STORED");
        client.check("lease-set k x 0 0 7|version|lease-get|", &"CLIENT_ERROR bad command line format|".repeat(2));
        let stats = ["leases_given", "lease_hot_misses", "lease_fills_refused"];
        assert_eq!(stats.map(|name| client.stat(name)), [2, 2, 6]);
    }

    fn of_a_herd_on_every_core_exactly_one_gets_a_token(launch) {
        let server = launch.flags("-t 4").start();
        let start = &Barrier::new(8);
        let keys: &String = &(0..500).map(|key| format!(" k{key}")).collect();
        let tokens: Vec<Vec<bool>> = thread::scope(|scope| {
            let herd = [(); 8].map(|()| server.connect()).map(|mut client| scope.spawn(move || {
                start.wait();
                client.send(&format!("lease-get{keys}|"));
                (0..500).map(|_| (!client.line().ends_with(" 1 0 0"), client.line()).0).collect()
            }));
            herd.map(|reader| reader.join().unwrap()).into()
        });
        assert!((0..500).all(|key| tokens.iter().filter(|won| won[key]).count() == 1));
    }

    fn any_write_voids_a_token_and_frees_the_next(launch) {
        let server = launch.flags("-I 1k").start();
        let (mut reader, mut writer) = (server.connect(), server.connect());
        let too_large = format!("set k 0 0 2000|{}|", "v".repeat(2000));
        let writes = [
            "delete k|", "delete k 0|", "flush_all|", "set k 0 -1 1|x|", "add k 0 -1 1|x|", "replace k 0 0 1|x|",
            "append k 0 0 1|x|", "cas k 0 0 1 1|x|", "incr k 1|", "md k I|", "ms k 1 T-1|x|", "ma k|", &too_large,
            "touch k -1|", "gat -1 k|", "mg k T-1|", "delete-prefix k|",
        ];
        for write in writes {
            let (token, _) = miss(&mut reader, "k");
            assert!(token > HOT_MISS, "before {write}");
            writer.ask(write);
            assert_eq!(fill(&mut reader, "k", token), "NOT_STORED", "after {write}");
            assert_eq!(reader.get("k"), None);
        }
        let (token, _) = miss(&mut reader, "k");
        server.connect().exchange(&Packet::set("k", "new"));
        assert_eq!(fill(&mut reader, "k", token), "NOT_STORED");
        assert_eq!(reader.get("k").unwrap(), "new");
    }

    fn the_token_given_as_a_delete_takes_effect_stands(launch) {
        let server = launch.start();
        let mut clients = [server.connect(), server.connect()];
        // Each event widens the gap between a delete and whatever follows it.
        let mut watcher = server.connect();
        watcher.check("watch deletions|", "OK|");
        for round in 0..300 {
            let key = format!("k{round}");
            clients[0].set(&key, "x");
            clients[1].send(&format!("lease-get{}|", format!(" {key}").repeat(600)));
            clients[0].check(&format!("delete {key}|"), "DELETED|");
            let lines = std::iter::repeat_with(|| clients[1].line()).take_while(|line| line != "END");
            let tokens = lines.filter(|line| line.starts_with("LVALUE") && !line.ends_with(" 1 0 1")).count();
            assert_eq!(tokens + usize::from(miss(&mut clients[1], &key).0 != HOT_MISS), 1);
        }
    }

    fn a_deleted_value_goes_only_to_lease_get_and_not_for_long(launch) {
        let server = launch.flags("--stale-seconds 3").start();
        let mut client = server.connect();
        client.check("set k 0 0 1|5|delete k|", "STORED|DELETED|");
        assert_eq!(miss(&mut client, "k").1, "5");
        assert_eq!(miss(&mut client, "k"), (HOT_MISS, "5".into()));
        client.check("get k|gat 0 k|mg k v|me k|touch k 0|incr k 1|append k 0 0 1|x|delete k|stats cachedump 1 0|",
            "END|END|EN|EN|NOT_FOUND|NOT_FOUND|NOT_STORED|NOT_FOUND|END|");
        assert_eq!(["curr_items", "bytes", "lease_stale_served"].map(|name| client.stat(name)), [0, 0, 2]);
        wait_until("it is freed", || client.stat("curr_stale_values") == 0);
        assert_eq!(miss(&mut client, "k").1, "");

        client.check("add k 0 0 1|x|delete k|flush_all|", "STORED|DELETED|OK|");
        assert_eq!(miss(&mut client, "k").1, "");
    }

    fn the_terms_of_leases_can_be_set(launch) {
        let server = launch.clone().flags("--lease-seconds 0.3 --stale-seconds 0").start();
        let mut client = server.connect();
        client.check("set k 0 0 1|x|delete k|", "STORED|DELETED|");
        let (first, stale) = miss(&mut client, "k");
        assert_eq!(stale, "");
        wait_until("the next token is given", || miss(&mut client, "k").0 != HOT_MISS);
        assert_eq!(fill(&mut client, "k", first), "NOT_STORED");

        let server = launch.flags("--lease-interval-seconds 1000").start();
        let mut client = server.connect();
        assert_ne!(miss(&mut client, "k").0, HOT_MISS);
        client.check("delete k|lease-get k|", "NOT_FOUND|LVALUE k 1 0 0||END|");
    }

    fn what_meta_commands_have_outdated_or_left_empty_is_a_miss(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("ms old 1|x|md old I|mg empty N30|", "HD|HD|HD W|");
        for (key, expected) in [("old", "x"), ("empty", "")] {
            let (token, stale) = miss(&mut client, key);
            assert_eq!((fill(&mut client, key, token), stale), ("STORED".into(), expected.into()));
            client.check(&format!("mg {key} v|"), "VA 4|fill|");
        }
    }

    fn leases_work_over_udp(launch) {
        let server = launch.flags("-U -1").start();
        let mut client = UdpClient::new(server.addresses("udp")[1]);
        let token = client.ask("lease-get k|").split(' ').nth(2).unwrap().to_owned();
        assert_eq!(client.ask(&format!("lease-set k {token} 0 0 1|x|lease-get k|")), "STORED|VALUE k 0 1|x|END|");
    }

    fn a_hold_off_refuses_add_until_it_ends_or_another_store_succeeds(launch) {
        let server = launch.flags("-m 2").start();
        let mut client = server.connect();
        client.check("delete k 1000|delete k|replace k 0 0 1|x|flush_all|", "NOT_FOUND|NOT_FOUND|NOT_STORED|OK|");
        (0..1000).for_each(|key| client.set(&format!("filler{key}"), &"v".repeat(5000)));
        client.check("add k 0 0 1|x|ms k 1 ME|x|", "NOT_STORED|NS|");
        assert_eq!(server.connect().exchange(&Packet { opcode: 0x02, ..Packet::set("k", "x") }).status, 2);
        assert_eq!(client.stat("adds_held_off"), 3);
        let (token, _) = miss(&mut client, "k");
        client.check(&format!("lease-set k {token} 0 -1 0||add k 0 0 1|x|"), "STORED|NOT_STORED|");
        client.check("set k 0 0 1|x|delete k|add k 0 0 1|x|", "STORED|DELETED|STORED|");

        client.check("delete k 2|add k 0 0 1|x|", "DELETED|NOT_STORED|");
        wait_until("it ends", || client.ask("add k 0 0 1|x|") == "STORED");
    }
}
