//! Clients that ask too much cost bounded memory, starve nobody and lose nothing.

use std::io::Write;
use std::time::Duration;

use crate::harness::{Client, Deployment, Server, wait_until};

/// A connection may cost two megabytes, and a core's buffers as much again.
const ALLOWANCE_KB: u64 = 5 << 10;

/// Sends `bytes` over and over, until the server has stopped reading or has
/// taken `most`. Returns how many it took.
fn flood(client: &Client, bytes: &[u8], most: usize) -> usize {
    client.socket().set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let mut sent = 0;
    while sent < most
        && let Ok(count) = client.socket().write(&bytes[sent % bytes.len()..])
    {
        sent += count;
    }
    sent
}

#[track_caller]
fn assert_unharmed(server: &Server, before_kb: u64) {
    for mut client in [server.connect(), server.connect()] {
        client.check("set other 0 0 1|x|get other|", "STORED|VALUE other 0 1|x|END|");
    }
    let grown_kb = server.status("VmHWM").saturating_sub(before_kb);
    assert!(grown_kb < ALLOWANCE_KB, "it grew by {grown_kb} KB");
}

on_both_drivers! {
    fn a_client_that_never_reads_is_paused_and_loses_nothing(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.set("k", "0123456789");
        let before_kb = server.status("VmHWM");
        let sent = flood(&client, &b"get k\r\n".repeat(10_000), 1 << 30);
        assert!(sent < 1 << 30, "the server never pushed back");
        assert_unharmed(&server, before_kb);
        let reply = b"VALUE k 0 10\r\n0123456789\r\nEND\r\n";
        assert!(client.read_bytes(sent / 7 * reply.len()) == reply.repeat(sent / 7));
    }

    fn an_endless_line_or_value_costs_nothing(launch) {
        let server = launch.start();
        let before_kb = server.status("VmHWM");
        let endless = [("", "x"), ("get ", "x"), ("get ", " "), ("get ", "absent "), ("set k 0 0 2000000000|", "v")];
        for (start, filler) in endless {
            let mut client = server.connect();
            client.send(start);
            flood(&client, filler.repeat(10_000).as_bytes(), 30 << 20);
            assert_unharmed(&server, before_kb);
        }
    }

    fn a_multiget_of_a_large_value_20000_times_is_answered_as_it_is_read(launch) {
        let server = launch.start();
        let value = "v".repeat(1_000_000);
        let mut client = server.connect();
        client.set("k", &value);
        let before_kb = server.status("VmHWM");
        client.send(&format!("get{}|", " k".repeat(20_000)));
        for _ in 0..200 {
            client.expect("VALUE k 0 1000000|");
            assert!(client.line() == value);
        }
        assert_unharmed(&server, before_kb);

        drop(client);
        let mut other = server.connect();
        wait_until("the connection is closed", || other.stat("curr_connections") == 1);
    }

    fn more_input_than_the_buffers_and_queues_hold_loses_nothing(launch) {
        let server = launch.flags("-m 256").start();
        let mut clients: Vec<_> = (0..400).map(|_| server.connect()).collect();
        let value = |number: usize| format!("{number:05}").repeat(1000);
        // While it is stopped, every socket fills.
        server.freeze();
        for (number, client) in clients.iter_mut().enumerate() {
            let set = |key| format!("set {number}:{key} 0 0 5000 noreply|{}|", value(number));
            client.send(&((0..10).map(set).collect::<String>() + "version|"));
        }
        server.signal(nix::sys::signal::SIGCONT);
        for (number, client) in clients.iter_mut().enumerate() {
            client.expect("VERSION 1.6.45|");
            assert!((0..10).all(|key| client.get(&format!("{number}:{key}")) == Some(value(number))));
        }
    }

    fn an_idle_connection_keeps_no_room_for_the_requests_that_it_had_in_flight(launch) {
        let cache = launch.clone().flags("-t 4 -m 4").start();
        let deployment = Deployment::of_one_pool(&[&cache]);
        let router = deployment.used_by(launch).flags("-m 4").start();
        for server in [&cache, &router] {
            let connect = || {
                let mut client = server.connect();
                client.check(&(0..150).map(|key| format!("delete {key}|")).collect::<String>(), &"NOT_FOUND|".repeat(150));
                client
            };
            let kb = server.kb_per_idle_connection(1100, 500, connect);
            assert!(kb < 3, "each took {kb} KB");
        }
    }

    fn costly_quiet_requests_give_way_to_other_clients(launch) {
        let server = launch.flags("-t 1").start();
        let mut client = server.connect();
        client.set("k", &"v".repeat(1_000_000));
        client.check(&format!("{}mn|", "append k 0 0 0 noreply||mg k q|".repeat(100)), &"HD|".repeat(100));
        client.expect("MN|");
        assert!(client.stat("conn_yields") >= 50);
    }

    fn replies_are_not_made_for_a_client_that_has_gone(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.set("k", &"v".repeat(1_000_000));
        server.connect().send(&format!("gat 0{}|", " k".repeat(5000)));
        wait_until("it is closed", || client.stat("cmd_touch") > 0 && client.stat("curr_connections") == 1);
        assert!(client.stat("bytes_written") < 100_000_000);
    }

    fn an_urgent_byte_hides_no_request(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("mn|", "MN|");
        server.freeze();
        client.send("get k|");
        client.socket().send_out_of_band(b"!").unwrap();
        client.send("mn|");
        server.signal(nix::sys::signal::SIGCONT);
        client.expect("END|MN|");
    }

    fn the_largest_items_are_stored_however_small_the_shards(launch) {
        let server = launch.flags("-t 8 -m 16 -I 7m").start();
        let value = &"v".repeat(7_000_000);
        std::thread::scope(|scope| {
            for (number, mut client) in [(); 3].map(|()| server.connect()).into_iter().enumerate() {
                scope.spawn(move || {
                    for round in 0..6 {
                        (0..300).for_each(|key| client.set(&format!("small{key}"), &value[..20_000]));
                        client.set(&format!("large{number}:{round}"), value);
                    }
                });
            }
        });
    }

    fn without_descriptors_new_clients_wait_their_turn(launch) {
        let server = launch.limit("--nofile=64").unprivileged().start();
        let mut first = server.connect();
        let mut clients: Vec<_> = (0..150).map(|_| server.connect()).collect();
        clients.iter_mut().for_each(|client| client.send("version|"));
        wait_until("accepting pauses", || first.stat("listen_disabled_num") > 0);
        clients.into_iter().for_each(|mut client| client.expect("VERSION 1.6.45|"));
    }

    fn past_the_connection_limit_a_client_is_told_so(launch) {
        let server = launch.flags("-c 4").start();
        let mut clients = [(); 4].map(|()| server.connect());
        assert_eq!(server.connect().rest(), "ERROR Too many open connections|");
        assert_eq!(clients[0].stat("rejected_connections"), 1);
        clients[1].send("quit|");
        assert_eq!(clients[1].rest(), "");
        server.connect().check("version|", "VERSION 1.6.45|");
    }
}
