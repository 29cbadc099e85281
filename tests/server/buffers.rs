//! Requests and replies in transit share one budget, and clients that stall neither exceed it nor hog it.

use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::thread;

use crate::harness::{Client, Deployment, Launch, Packet, Server, wait_until};

const MEGABYTE: usize = 1_000_000;
/// For a cache of 64 MB, with the code that a debug build pages in.
const CACHE_ALLOWANCE_KB: u64 = 10 << 10;
/// A router may use its `-m`, and its heap a little more.
const ROUTER_ALLOWANCE_KB: u64 = 80 << 10;

/// Runs `check` on a full cache, and then on a router before it. Neither's peak may grow by much.
fn within_budget(launch: Launch, check: impl Fn(&Server)) {
    let cache = launch.clone().flags("-t 4").start();
    let (mut client, filler) = (cache.connect(), "f".repeat(100_000));
    (0..800).for_each(|key| client.set(&format!("filler{key}"), &filler));
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = deployment.used_by(launch).start();
    for (server, allowance_kb) in [(&cache, CACHE_ALLOWANCE_KB), (&router, ROUTER_ALLOWANCE_KB)] {
        let before_kb = server.status("VmHWM");
        check(server);
        let grown_kb = server.status("VmHWM").saturating_sub(before_kb);
        assert!(grown_kb < allowance_kb, "it grew by {grown_kb} KB, of {allowance_kb}");
    }
}

/// Small and large requests go on, on every core.
fn assert_serves_others(server: &Server) {
    for mut client in [(); 4].map(|()| server.connect()) {
        for value in ["small".into(), "o".repeat(MEGABYTE)] {
            client.set("other", &value);
            assert!(client.get("other") == Some(value));
        }
    }
}

fn long_key(number: usize) -> String {
    format!("{number:072}")
}

/// Stores every one of [`long_key`] up to `count`.
fn store_long_keys(client: &mut Client, count: usize, value: &str) {
    let set = |key| format!("set {} 0 0 {} noreply\r\n{value}\r\n", long_key(key), value.len());
    client.send_bytes(String::from_iter((0..count).map(set)).as_bytes());
    client.check("mn|", "MN|");
}

on_both_drivers! {
    fn many_busy_clients_with_large_values_stay_within_the_budget(launch) {
        within_budget(launch, |server| thread::scope(|scope| {
            for number in 0..128 {
                let mut client = server.connect();
                scope.spawn(move || {
                    let (key, value) = (format!("k{number}"), format!("{number:04}").repeat(25_000));
                    for _ in 0..5 {
                        client.set(&key, &value);
                        assert!(client.get(&key).is_none_or(|found| found == value));
                    }
                });
            }
        }));
    }

    fn half_sent_values_wait_in_the_kernel_and_are_all_stored_in_the_end(launch) {
        within_budget(launch, |server| {
            let packet = Packet::set("binary", &"v".repeat(MEGABYTE)).bytes();
            let text = format!("set text 0 0 {MEGABYTE}\r\n{}\r\n", "v".repeat(MEGABYTE));
            let cuts = [MEGABYTE / 2, MEGABYTE, 100];
            let request = |number: usize| [text.as_bytes(), &packet][number % 2].split_at(cuts[number % 3]);
            let mut clients = Vec::from_iter((0..200).map(|_| server.connect()).enumerate());
            clients.iter_mut().for_each(|(number, client)| client.send_bytes(request(*number).0));
            assert_serves_others(server);

            clients.truncate(170);
            // A cache also has its router's connections.
            wait_until("those that gave up are closed", || server.connect().stat("curr_connections") <= 180);
            clients.iter_mut().rev().for_each(|(number, client)| client.send_bytes(request(*number).1));
            for (number, client) in &mut clients {
                match *number % 2 {
                    0 => client.expect("STORED|"),
                    _ => assert_eq!(client.packet().status, 0),
                }
            }
        });
    }

    fn clients_that_do_not_read_large_values_stay_within_the_budget_and_lose_nothing(launch) {
        within_budget(launch, |server| {
            let value = "0123456789".repeat(30_000);
            server.connect().set("big", &value);
            let mut clients = Vec::from_iter((0..100).map(|_| server.connect()));
            clients.iter_mut().for_each(|client| client.send(&"get big|".repeat(20)));
            for client in &clients {
                client.socket().peek(&mut [MaybeUninit::uninit()]).unwrap();
            }
            assert_serves_others(server);
            let reply = format!("VALUE big 0 300000\r\n{value}\r\nEND\r\n");
            for client in clients.iter_mut().rev() {
                (0..20).for_each(|_| assert!(client.read_bytes(reply.len()) == reply.as_bytes()));
            }
        });
    }

    fn a_client_that_stalls_in_a_value_that_the_kernel_cannot_hold_gives_way(launch) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let mut server = launch.arguments(["-I", "8m", "-s", path.to_str().unwrap()]).start();
        let (mut stalled, mut other, value) = (Client::unix(&path), Client::unix(&path), "v".repeat(8 * MEGABYTE));
        // This is more than the socket holds, so it returns only once the value has been admitted.
        stalled.send(&format!("set stalled 0 0 {}|{}", value.len(), &value[MEGABYTE..]));
        other.set("k", &value);
        assert_eq!(stalled.rest(), "");
        server.await_line("it has stalled");
        assert!(other.get("k") == Some(value) && other.get("stalled").is_none());
    }

    fn clients_that_hold_a_gate_and_stall_keep_nobody_waiting_until_they_are_closed(launch) {
        let server = launch.flags("-I 8m").start();
        server.connect().set("big", &"v".repeat(8 * MEGABYTE));
        let set = format!("set k 0 0 {MEGABYTE}|{}|", "v".repeat(MEGABYTE));
        let mut stalled = [(); 6].map(|()| server.connect());
        for client in &mut stalled {
            client.send("mg big v|");
            client.socket().peek(&mut [MaybeUninit::uninit()]).unwrap();
            client.send(&set[..set.len() / 2]);
        }
        assert_serves_others(&server);
        // Had the others waited for these to be closed, the replies would be cut short.
        for client in &mut stalled {
            assert_eq!(client.read_bytes(8 * MEGABYTE + 14).len(), 8 * MEGABYTE + 14);
        }
    }

    fn long_gets_that_begin_with_large_values_do_not_wait_for_each_other(launch) {
        let server = launch.start();
        server.connect().set("big", &"v".repeat(MEGABYTE));
        let absent = String::from_iter((0..150_000).map(|key| format!(" {}", long_key(key))));
        let request = &format!("get{}{absent}|", " big".repeat(20));
        thread::scope(|scope| {
            for mut client in [(); 6].map(|()| server.connect()) {
                scope.spawn(move || {
                    client.send(request);
                    client.read_bytes(20 * (MEGABYTE + "VALUE big 0 1000000\r\n\r\n".len()));
                    client.expect("END|");
                });
            }
        });
    }

    fn a_value_that_arrives_slowly_is_not_idleness(launch) {
        let server = launch.flags("-o idle_timeout=1").start();
        let mut client = server.connect();
        client.send(&format!("set k 0 0 {MEGABYTE}|"));
        let mut sent = 0;
        for kicks in 1..=2 {
            let _idle = server.connect();
            wait_until("an idle client is closed", || {
                client.send("v");
                sent += 1;
                server.connect().stat("idle_kicks") >= kicks
            });
        }
        client.check(&format!("{}|", "v".repeat(MEGABYTE - sent)), "STORED|");
    }

    fn a_long_get_that_is_written_before_any_reading_is_answered_up_to_the_limit(launch) {
        const KEYS: usize = 200_000;
        let cache = launch.clone().flags("-m 128").start();
        let deployment = Deployment::of_one_pool(&[&cache]);
        let router = deployment.used_by(launch).start();
        let value = "v".repeat(200);
        store_long_keys(&mut cache.connect(), KEYS, &value);
        let keys = String::from_iter((0..KEYS).map(|key| format!(" {}", long_key(key))));
        let reply = |key| format!("VALUE {} 0 200\r\n{value}\r\n", long_key(key));
        let replies = String::from_iter((0..KEYS).map(reply));
        for server in [&cache, &router] {
            let mut client = server.connect();
            client.send_bytes(format!("get{keys}\r\n").as_bytes());
            assert!(client.read_bytes(replies.len()) == replies.as_bytes());
            client.expect("END|");

            client.send_bytes(format!("get{}\r\nmn\r\n", keys.repeat(4)).as_bytes());
            client.socket().shutdown(Shutdown::Write).unwrap();
            let rest = client.rest();
            let values = rest.strip_suffix("CLIENT_ERROR get line longer than 32 MB|MN|").unwrap();
            assert!(replies.starts_with(&values.replace('|', "\r\n")));
        }
    }

    fn a_get_past_the_limit_is_refused_before_its_end_even_with_no_replies_to_read(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let keys = format!("{} ", "k".repeat(127)).repeat(256 << 10);
        client.check(&format!("get {}|", keys.trim_end()), "END|");
        client.check(&format!("get {keys}k "), "CLIENT_ERROR get line longer than 32 MB|");
        client.check("more keys|mn|", "MN|");
    }
}
