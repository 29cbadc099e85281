//! Requests and replies that go by AF_XDP. The clients' kernel checks each reply's checksums.

use std::time::Duration;

use lookaside::{Builder, Error};

use super::link::{IPV4, IPV6, Link, await_sleep};
use crate::harness::{Launch, PATIENCE};

as_root_on_both_drivers! {
    fn a_reply_comes_from_the_address_and_port_that_were_asked(launch) {
        let link = Link::new();
        let server = link.serve(launch);
        assert!(server.has_logged("; xdp: wire, 1 queue, copy"), "{:?}", server.log);
        assert_ne!(server.status("Uid"), 0);
        let addresses = [IPV4, IPV6, "10.9.0.1:11212", "[fd09::1]:11212", "10.9.0.3:11211"];
        let mut clients = addresses.map(|address| link.udp(address));
        // The lengths end at each place in a checksum's words, and both cores own some keys.
        for key in 0..20 {
            let value = "v".repeat(key);
            assert_eq!(clients[key % 5].ask(&format!("set k{key} 0 0 {key}|{value}|")), "STORED|");
            for client in &mut clients {
                let reply = format!("VALUE k{key} 0 {key}|{value}|END|");
                assert_eq!(client.ask(&format!("get k{key}|")), reply);
            }
        }
        assert_eq!(link.frames(), [120, 120, 0]);
        await_sleep(&server);
        assert!(link.is_redirected(&mut clients[0]));
    }

    fn a_reply_of_more_datagrams_than_the_ring_holds_arrives_in_order(launch) {
        // The clients' kernel has a queue for each CPU, and those can overtake each other.
        assert!(core_affinity::set_for_current(core_affinity::get_core_ids().unwrap()[0]));
        let link = Link::new();
        let _server = link.serve(launch);
        let value = "0123456789".repeat(90_000);
        link.observer().set("k", &value);
        let reply = format!("VALUE k 0 900000|{value}|").repeat(2) + "END|";
        for address in [IPV4, IPV6, IPV4] {
            assert!(link.udp(address).ask("get k k|") == reply);
        }
        assert_eq!(link.frames(), [3, 3 * 1294, 0]);
    }

    fn every_queue_is_served_whether_there_are_fewer_cores_or_more(launch) {
        for (queues, cores) in [(5, 2), (2, 3)] {
            let link = Link::with(&format!("numrxqueues {queues} numtxqueues {queues} mtu 9000"));
            let flags = format!("-l * -U 11211 -u nobody --no-pin -t {cores} --xdp wire");
            let server = link.start(launch.clone().flags(&flags));
            assert!(server.has_logged(&format!("wire, {queues} queues")), "{:?}", server.log);
            // Each socket's flow has a queue at random. Together they go round every ring.
            for flow in 0..100 {
                let mut client = link.udp(&format!("10.9.0.1:{}", 11211 + flow % cores));
                (0..50).for_each(|_| assert_eq!(client.ask("delete k|"), "NOT_FOUND|"));
            }
            assert_eq!(link.frames(), [5000, 5000, 0]);
        }
    }
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_free_ports_are_redirected_too() {
    let link = Link::new();
    let flags = "-l 127.0.0.1,10.9.0.1 -p 11211 -U -1 -t 4 -u nobody --no-pin --xdp wire";
    let server = link.start(Launch::bare().flags(flags));
    let addresses = server.addresses("udp").split_off(4);
    let is_redirected = |address: &_| link.is_redirected(&mut link.udp(&format!("{address}")));
    assert_eq!(Vec::from_iter(addresses.iter().map(is_redirected)), [true; 4]);
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_rust_client_fills_under_leases() {
    let link = Link::new();
    let _server = link.serve(Launch::bare());
    let use_cache = async |address: &str| {
        let client = Builder::servers([address]).timeout(PATIENCE).build().await.unwrap();
        let read = async |value: &str, is_overtaken: bool| {
            let load = |_| async {
                if is_overtaken {
                    link.observer().check("delete k|", "NOT_FOUND|");
                }
                Ok::<_, Error>(value.into())
            };
            client.get_or_load("k", Duration::from_secs(3600), load).await.unwrap()
        };
        let [before, ..] = link.frames();
        assert_eq!(read("stale", true).await, b"stale");
        assert_eq!(read("fresh", false).await, b"fresh");
        assert_eq!(read("unused", false).await, b"fresh");
        assert!(link.frames()[0] >= before + 3);
        link.observer().check("delete k|", "DELETED|");
    };
    link.clients.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        [IPV4, IPV6].into_iter().for_each(|address| runtime.block_on(use_cache(address)));
    });
    assert_eq!(link.observer().stat("lease_fills_refused"), 2);
}
