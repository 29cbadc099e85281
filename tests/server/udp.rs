//! The text protocol over UDP.

use crate::harness::UdpClient;

on_both_drivers! {
    fn every_cores_port_answers_for_every_key(launch) {
        let server = launch.flags("-t 3 -U -1 -l 127.0.0.1,::1").start();
        let mut clients: Vec<_> = server.addresses("udp").into_iter().map(UdpClient::new).collect();
        assert_eq!(clients.len(), 6);
        for key in 0..24 {
            assert_eq!(clients[key % 6].ask(&format!("set k{key} 0 0 1|x|")), "STORED|");
            for client in &mut clients {
                assert_eq!(client.ask(&format!("get k{key}|")), format!("VALUE k{key} 0 1|x|END|"));
            }
        }
    }

    fn all_replies_to_a_datagram_form_one_numbered_message(launch) {
        let server = launch.flags("-U -1").start();
        let mut client = UdpClient::new(server.addresses("udp")[0]);
        let value = "v".repeat(5000);
        let (mut request, mut reply) = (String::new(), String::new());
        for key in 0..8 {
            request += &format!("set k{key} 0 0 5000|{value}|gat 0 k{key} absent|");
            reply += &format!("STORED|VALUE k{key} 0 5000|{value}|END|");
        }
        assert!(client.ask(&request) == reply);
    }

    fn quiet_and_malformed_datagrams_get_no_reply_and_leave_no_state(launch) {
        let server = launch.flags("-U -1").start();
        let mut client = UdpClient::new(server.addresses("udp")[0]);
        for datagram in [&b""[..], b"\0\x01\0", b"\0\x01\0\0\0\x02\0\0version\r\n"] {
            client.socket.send(datagram).unwrap();
        }
        client.send("delete k noreply|");
        client.send("set k 0 0 100|cut short");
        assert_eq!(client.ask("version|"), "VERSION 1.6.45|");
    }

    fn a_reply_past_the_limit_becomes_an_error(launch) {
        let server = launch.flags("-U -1").start();
        server.connect().set("k", &"v".repeat(1_000_000));
        let mut client = UdpClient::new(server.addresses("udp")[0]);
        let request = format!("get{}|", " k".repeat(20_000));
        assert_eq!(client.ask(&request), "SERVER_ERROR reply too large for UDP|");
    }
}
