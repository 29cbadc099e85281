//! What the differential test cannot reach in the meta and binary protocols.

use crate::harness::{Packet, UdpClient, wait_until};

on_both_drivers! {
    fn one_port_speaks_all_three_about_the_same_items(launch) {
        let server = launch.flags("-U -1").start();
        let cas = server.connect().exchange(&Packet::set("a b", "x")).cas;
        server.connect().check("mg YSBi b k c v|", &format!("VA 1 kYSBi b c{cas}|x|"));
        server.connect().check("ms aw== 1 b|y|get k|mg ! b|", "HD|VALUE k 0 1|y|END|CLIENT_ERROR error decoding key|");
        let mut udp = UdpClient::new(server.addresses("udp")[0]);
        assert_eq!(udp.ask("mg k v|"), "VA 1|y|");
        udp.send_bytes(&Packet::new(Packet::GET, "k").bytes());
        assert_eq!(udp.message()[24..], *b"\0\0\0\0y");
    }

    fn a_protocol_can_be_ruled_out(launch) {
        let server = launch.clone().flags("-B binary").start();
        let mut client = server.connect();
        client.send("version|");
        assert_eq!(client.rest(), "");
        assert_eq!(server.connect().exchange(&Packet::set("k", "x")).status, 0);

        let server = launch.flags("-B ascii").start();
        let mut client = server.connect();
        client.send_bytes(&Packet::new(Packet::GET, "k").bytes());
        client.check(" |", "ERROR|");
    }

    fn a_malformed_packet_is_refused_and_ends_the_connection(launch) {
        let server = launch.start();
        let bad_extras = Packet { extras: vec![0], ..Packet::new(Packet::GET, "k") };
        for packet in [bad_extras, Packet::new(Packet::GET, &"k".repeat(251)), Packet::new(Packet::GET, "")] {
            let mut client = server.connect();
            assert_eq!(client.exchange(&packet).status, 4);
            assert_eq!(client.rest(), "");
        }
    }

    fn an_unknown_opcode_is_skipped_whole(launch) {
        let server = launch.start();
        let mut client = server.connect();
        let login = Packet { value: b"\0user\0secret".into(), ..Packet::new(0x21, "PLAIN") };
        assert_eq!(client.exchange(&login).status, 0x81);
        assert_eq!(client.exchange(&Packet::new(0x0b, "")).value, b"1.6.45");
    }

    fn one_client_on_any_core_wins_the_right_to_refresh(launch) {
        let server = launch.start();
        let (mut first, mut second) = (server.connect(), server.connect());
        first.check("mg k v N30|", "VA 0 W||");
        second.check("mg k v N30|ms k 1 T100|x|mg k R50|", "VA 0 Z||HD|HD|");
        first.check("mg k R200|md k I|", "HD W|HD|");
        second.check("mg k v|", "VA 1 X W|x|");
        first.check("mg k v|", "VA 1 Z X|x|");
    }

    fn a_client_may_choose_cas_values_and_a_flush_still_knows_the_order(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("ms k 1 E18446744073709551615|5|flush_all|mg k|", "HD|OK|EN|");
        client.check("ms k 1 E1|5|ma k C1 E2 c v t T100|md k I E3|mg k c|", "HD|VA 1 c2 t-1|6|HD|HD c3 X W|");
    }

    fn an_item_tells_whether_and_when_it_was_read(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("ms k 1|x|mg k h u|mg k h|mg k h|ms k 1|y|", "HD|HD h0|HD h0|HD h1|HD|");
        assert!(client.ask("me k|").contains(" fetch=no "));
        wait_until("it has been idle", || !matches!(&*client.ask("mg k l u|"), "HD l0" | "HD l1"));
        client.check("mg k v|mg k l|", "VA 1|y|");
        assert!(matches!(&*client.line(), "HD l0" | "HD l1"));
    }

    fn commands_can_be_forbidden(launch) {
        let server = launch.flags("-F -X -W -C").start();
        let mut client = server.connect();
        client.check("set k 0 0 1|x|gets k|cas k 0 0 1 0|y|", "STORED|VALUE k 0 1 0|x|END|EXISTS|");
        for request in ["flush_all|", "watch|", "stats cachedump 1 0|", "stats detail dump|", "lru_crawler metadump all|", "lru_crawler mgdump all|"] {
            assert!(client.ask(request).ends_with("not allowed"), "{request}");
        }
        assert_eq!(server.connect().exchange(&Packet::new(0x08, "")).status, 0x20);
        assert_eq!(client.get("k").unwrap(), "x");
    }
}
