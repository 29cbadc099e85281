//! The text protocol, byte for byte.

use std::net::Shutdown;

use crate::harness::{Client, wait_until};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";
const NOT_A_NUMBER: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value|";
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache|";

/// Requests and their replies, in order, from an empty cache.
const CONVERSATION: &[(&str, &str)] = &[
    ("version|", "VERSION 1.6.45|"),
    // Storing
    ("set a 5 0 1|x|get a b a|", "STORED|VALUE a 5 1|x|VALUE a 5 1|x|END|"),
    ("add a 0 0 1|y|add b 0 0 0||get b|", "NOT_STORED|STORED|VALUE b 0 0||END|"),
    ("replace c 0 0 1|y|replace b 1 0 1|y|", "NOT_STORED|STORED|"),
    ("append a 9 -1 1|>|prepend a 9 -1 1|<|get a|", "STORED|STORED|VALUE a 5 3|<x>|END|"),
    ("append c 0 0 1|y|prepend c 0 0 1|y|", "NOT_STORED|NOT_STORED|"),
    ("cas a 0 0 1 0|y|cas c 0 0 1 1|y|", "EXISTS|NOT_FOUND|"),
    ("set a 0 0 1|abcget a|", "CLIENT_ERROR bad data chunk|VALUE a 5 3|<x>|END|"),
    ("set v 0 0 7|END|a!|get v|", "STORED|VALUE v 0 7|END|a!|END|"),
    // Flags
    ("set f 4294967295 0 1|x|get f|", "STORED|VALUE f 4294967295 1|x|END|"),
    ("set f 4294967296 0 1|x|get f|", "STORED|VALUE f 0 1|x|END|"),
    ("set f -1 0 7|version|", BAD_FORMAT),
    // Deleting
    ("delete a|delete a|delete b 0|", "DELETED|NOT_FOUND|DELETED|"),
    ("delete f x|", "CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]|"),
    ("set noreply 0 0 1|x|delete noreply|", "STORED|DELETED|"),
    // Numbers
    ("set n 3 0 2|10|decr n 1|incr n 91|decr n 500|get n|", "STORED|9|100|0|VALUE n 3 1|0|END|"),
    ("incr n 18446744073709551615|incr n 2|", "18446744073709551615|1|"),
    ("set n 0 0 4| 5 x|incr n 1|set n 0 0 2|+5|incr n 1|", "STORED|6|STORED|6|"),
    ("incr n -1|", "CLIENT_ERROR invalid numeric delta argument|"),
    ("set n 0 0 2 noreply|-5|incr n 1|", NOT_A_NUMBER),
    ("set n 0 0 0 noreply||incr n 1|", NOT_A_NUMBER),
    ("incr n 1 noreply|incr c 1|decr c 1|", "NOT_FOUND|NOT_FOUND|"),
    // Expiry
    ("set e 0 2592000 1|x|get e|", "STORED|VALUE e 0 1|x|END|"),
    ("set e 0 2592001 1|x|get e|", "STORED|END|"),
    ("set e 0 0 1|x|set e 0 -1 1|y|get e|", "STORED|STORED|END|"),
    ("set e 0 4000000000 1|x|touch e 2147483648|get e|", "STORED|TOUCHED|VALUE e 0 1|x|END|"),
    ("gat -1 e|gat 0 e|touch e 0|", "VALUE e 0 1|x|END|END|NOT_FOUND|"),
    ("touch e soon|", "CLIENT_ERROR invalid exptime argument|"),
    // Lines
    ("set  s  0 0 1 \nx|  get s \n", "STORED|VALUE s 0 1|x|END|"),
    ("set s 0 0 1 extra|y|", "STORED|"),
    ("set \x01\t\u{e9} 0 0 1|x|get \x01\t\u{e9}|", "STORED|VALUE \x01\t\u{e9} 0 1|x|END|"),
    ("GET s|bogus|stats bogus|", "ERROR|ERROR|ERROR|"),
    ("|", BAD_FORMAT),
    ("get|", BAD_FORMAT),
    ("set s 0 0|", BAD_FORMAT),
    ("set s 0 0 -1|", BAD_FORMAT),
    // The server
    ("verbosity 0|verbosity 0 noreply|slabs automove 1|lru_crawler crawl all|", "OK|OK|OK|"),
    ("shutdown|", "SERVER_ERROR: shutdown not enabled|"),
    ("flush_all|get s|set s 0 0 1|z|get s|", "OK|END|STORED|VALUE s 0 1|z|END|"),
    ("flush_all 0 noreply|get s|", "END|"),
];

fn converse(client: &mut Client) {
    CONVERSATION.iter().for_each(|(request, reply)| client.check(request, reply));
}

on_both_drivers! {
    fn commands_get_memcacheds_replies_over_ipv4_and_ipv6(launch) {
        let server = launch.flags("-l 127.0.0.1,::1").start();
        let addresses = server.addresses("tcp");
        assert!(addresses[0].is_ipv4() && addresses[1].is_ipv6());
        addresses.into_iter().for_each(|address| converse(&mut Client::tcp(address)));
    }

    fn commands_get_memcacheds_replies_over_a_unix_socket(launch) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let server = launch.arguments(["-s", path.to_str().unwrap()]).start();
        assert_eq!(server.addresses("tcp"), []);
        converse(&mut Client::unix(&path));
    }

    fn requests_may_come_all_at_once_or_byte_by_byte(launch) {
        let server = launch.start();
        let (requests, replies): (String, String) = CONVERSATION.iter().copied().unzip();
        let (mut client, mut other) = (server.connect(), server.connect());
        client.check(&requests, &replies);

        for byte in requests.replace('|', "\r\n").bytes() {
            client.send_bytes(&[byte]);
            // A round trip gives the server time to read the byte alone.
            other.check("version|", "VERSION 1.6.45|");
        }
        client.expect(&replies);
    }

    fn a_client_that_half_closes_gets_every_reply(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let value = "v".repeat(500_000);
        client.send(&format!("set k 0 0 500000|{value}|{}", "get k|".repeat(20)));
        client.socket().shutdown(Shutdown::Write).unwrap();
        let hit = format!("VALUE k 0 500000|{value}|END|");
        assert!(client.rest() == format!("STORED|{}", hit.repeat(20)));
    }

    fn quit_http_and_an_overlong_line_close_after_earlier_replies(launch) {
        let server = launch.start();
        for ending in ["quit|", "POST / HTTP/1.1|", &"x".repeat(3000)] {
            let mut client = server.connect();
            client.send(&format!("set k 0 0 1|x|{ending}delete k|"));
            assert_eq!(client.rest(), "STORED|");
            assert_eq!(server.connect().get("k").unwrap(), "x");
        }
    }

    fn keys_end_at_250_bytes(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let (longest, too_long) = ("k".repeat(250), "k".repeat(251));
        client.set(&longest, "x");
        assert_eq!(client.get(&longest).unwrap(), "x");
        for request in ["get @ #|", "set # 0 0 7|version|", "delete #|", "incr # 1|", "touch # 1|"] {
            client.check(&request.replace('@', &longest).replace('#', &too_long), BAD_FORMAT);
        }
        client.check("get absent|", "END|");
    }

    fn values_end_where_memcacheds_do_and_a_failed_set_removes_the_old_one(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let largest = "v".repeat(1_048_516);
        client.set("k", &largest);
        client.check("append k 0 0 1|v|", "NOT_STORED|");
        client.check(&format!("replace k 0 0 1048517|{largest}v|"), TOO_LARGE);
        assert!(client.get("k").unwrap() == largest);
        client.check(&format!("set k 0 0 1048517|{largest}v|"), TOO_LARGE);
        assert_eq!(client.get("k"), None);
    }

    fn a_larger_item_limit_serves_its_values_from_every_core(launch) {
        let server = launch.flags("-I 8m").start();
        let value: String = (0..1_000_000).map(|number| format!("{number:08}")).collect();
        server.connect().set("k", &value);
        for mut client in [server.connect(), server.connect()] {
            assert!(client.get("k").unwrap() == value);
        }
    }

    fn a_cas_value_outlives_a_touch_and_no_write(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let cas = |client: &mut Client, request| {
            let cas = client.ask(request).rsplit(' ').next().unwrap().to_owned();
            client.line();
            client.expect("END|");
            cas
        };
        client.set("k", "1");
        let first = cas(&mut client, "gets k|");
        assert_eq!(cas(&mut client, "gats 100 k|"), first);
        client.check(&format!("incr k 1|cas k 0 0 1 {first}|x|"), "2|EXISTS|");
        let second = cas(&mut client, "gets k|");
        client.check(&format!("cas k 0 0 1 {second}|x|cas k 0 0 1 {second}|y|"), "STORED|EXISTS|");
    }

    fn items_expire_and_are_then_freed_by_a_read_from_any_core(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let keys: Vec<_> = (0..20).map(|number| format!("k{number}")).collect();
        keys.iter().for_each(|key| client.check(&format!("set {key} 0 2 1|x|"), "STORED|"));
        client.set("lasting", "x");
        wait_until("they expire", || keys.iter().all(|key| client.get(key).is_none()));
        wait_until("they are freed", || client.stat("curr_items") == 1);
    }

    fn a_delayed_flush_kills_all_that_is_stored_before_its_deadline(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("flush_all 3|set later 0 0 1|x|get later|", "OK|STORED|VALUE later 0 1|x|END|");
        wait_until("the flush happens", || client.get("later").is_none());
        client.set("after", "x");
        assert_eq!(client.get("after").unwrap(), "x");
    }

    fn stats_count_what_happened_until_a_reset(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("set a 0 0 1 noreply|1|incr a 1|delete b|get a b c|", "2|NOT_FOUND|VALUE a 0 1|2|END|");
        let names = ["cmd_set", "incr_hits", "delete_misses", "get_hits", "get_misses", "curr_items"];
        assert_eq!(names.map(|name| client.stat(name)), [1, 1, 1, 1, 2, 1]);
        client.check("stats reset|", "RESET|");
        assert_eq!(names.map(|name| client.stat(name)), [0, 0, 0, 0, 0, 1]);
        assert_eq!(client.stats("")["lookaside_version"], env!("CARGO_PKG_VERSION"));
    }
}
