//! The text protocol over UDP.

use std::process::Command;

use nix::sys::socket::sockopt::RcvBufForce;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{SockRef, Type};

use crate::harness::{Launch, Server, UdpClient, built, in_own_network, run_tool, wait_until};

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
        let request = format!("get{}|delete k|", " k".repeat(20_000));
        assert_eq!(client.ask(&request), "SERVER_ERROR reply too large for UDP|");
        assert_eq!(server.connect().get("k"), None, "the writes that follow are still applied");
    }

    fn a_get_does_not_overtake_an_earlier_datagrams_write(launch) {
        let server = launch.flags("-U -1").start();
        let mut client = UdpClient::new(server.addresses("udp")[0]);
        for key in 0..200 {
            assert_eq!(client.ask(&format!("set k{key} 0 0 1|x|")), "STORED|");
            client.send(&format!("delete k{key} noreply|"));
            assert_eq!(client.ask(&format!("get k{key}|")), "END|");
        }
    }

    fn a_burst_of_requests_for_large_replies_costs_bounded_memory(launch) {
        let server = launch.flags("-U -1").start();
        let mut observer = server.connect();
        observer.set("big", &"v".repeat(1_000_000));
        let before_kb = server.status("VmHWM");
        let mut client = UdpClient::new(server.addresses("udp")[0]);
        let deletes: String = (0..10).map(|key| format!("delete k{key} noreply|")).collect();
        (0..100).for_each(|_| client.send(&format!("{deletes}get big big|")));
        wait_until("all are answered", || observer.stat("get_hits") == 200);
        let grown_kb = server.status("VmHWM").saturating_sub(before_kb);
        assert!(grown_kb < 40 << 10, "it grew by {grown_kb} KB");
    }
}

#[test]
fn a_long_reply_arrives_over_a_link_too_narrow_for_segmentation_offload() {
    let script = r#"ip link set lo up mtu 1300 && for driver in io_uring epoll; do
        "$0" -d -u root -t 1 -U 11211 -e "$2/cache" --takeover --driver $driver &&
        "$1" run --udp -c 1 --keys 10 --value-bytes 5000 --seconds 0.5 --json; done"#;
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let report = run_tool(
        Command::new("unshare")
            .args(["--map-root-user", "--net", "--pid", "--kill-child", "sh", "-c"])
            .arg(format!("PATH=$PATH:/usr/sbin; {script}"))
            .args([built("lookaside"), built("lookaside-bench")])
            .arg(directory.path()),
    );
    let reports = serde_json::Deserializer::from_str(&report).into_iter::<serde_json::Value>();
    let have_hits = reports.map(|report| report.unwrap()["hits"].as_u64().unwrap() > 0);
    assert_eq!(Vec::from_iter(have_hits), [true; 2], "before and after a takeover");
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_datagrams_of_a_reply_leave_in_order_at_any_mtu() {
    /// What each datagram has of a reply, and how many make a GSO batch.
    const PAYLOAD_BYTES: usize = 1392;
    const BATCH: usize = 46;
    let check = |driver: &str| {
        // Loopback has a queue for each CPU, and those can overtake each other.
        assert!(core_affinity::set_for_current(core_affinity::get_core_ids().unwrap()[0]));
        for datagrams in [BATCH + 1, 2, BATCH, 2 * BATCH + 1, 3 * BATCH + 2] {
            // A new server, which has yet to learn what the route can do.
            let flags = format!("-t 1 -U -1 -l 127.0.0.1,::1 --driver {driver}");
            let server = Launch::new().flags(&flags).start();
            let value = "v".repeat(datagrams * PAYLOAD_BYTES - 100);
            server.connect().set("k", &value);
            // A full socket makes sends wait, which must keep their order too.
            shrink_send_buffers(&server);
            for address in server.addresses("udp") {
                let mut client = UdpClient::new(address);
                nix::sys::socket::setsockopt(&client.socket, RcvBufForce, &(8 << 20)).unwrap();
                for _ in 0..2 {
                    assert!(
                        client.ask("get k|") == format!("VALUE k 0 {}|{value}|END|", value.len())
                    );
                }
            }
        }
    };
    for mtu in [1280, 1427, 1428, 1500] {
        // The queue holds on to the datagrams, as a real link does.
        let link = format!(
            "ip link set lo mtu {mtu}; tc qdisc add dev lo root tbf rate 200mbit burst 70k limit 4m"
        );
        in_own_network(&link, || ["io_uring", "epoll"].into_iter().for_each(check));
    }
}

/// Leaves each of the server's UDP sockets room for less than a GSO batch.
fn shrink_send_buffers(server: &Server) {
    let pid = Pid::from_raw(server.pid() as i32).unwrap();
    let process = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap();
    let numbers = descriptors.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    for copy in numbers.flat_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty())) {
        let socket = SockRef::from(&copy);
        if socket.r#type().is_ok_and(|kind| kind == Type::DGRAM) {
            socket.set_send_buffer_size(16 << 10).unwrap();
        }
    }
}
