//! Which frames the program takes, and which of those the server answers.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use lookaside::io::Endpoint;
use lookaside::io::xdp::frame::Frame;
use nix::ifaddrs::getifaddrs;
use socket2::{Domain, Socket, Type};

use super::link::{CLIENT_MAC, IPV4, IPV6, Link, SERVER_MAC, usual};
use crate::harness::{Client, Launch, PATIENCE, UdpClient, wait_until};

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_all_other_traffic_goes_to_the_kernel() {
    let link = Link::with("mtu 3000");
    let flags = "-l 127.0.0.1,10.9.0.1,fd09::1 -U 11211 -t 2 -u nobody --no-pin --xdp wire";
    let _server = link.start(Launch::bare().flags(flags));
    for address in ["10.9.0.1:11210", "10.9.0.1:11213", "10.9.0.3:11211", "[fd09::1]:11213"] {
        let neighbour = link.server.enter(|| UdpSocket::bind(address).unwrap());
        neighbour.set_read_timeout(Some(PATIENCE)).unwrap();
        link.udp(address).socket.send(b"hello").unwrap();
        assert_eq!(neighbour.recv(&mut [0; 10]).unwrap(), 5);
    }
    for address in [IPV4, IPV6] {
        let mut tcp = link.clients.enter(|| Client::tcp(address.parse().unwrap()));
        // One frame that is larger than a chunk, and then fragments.
        for bytes in [2500, 8000] {
            let value = "v".repeat(bytes);
            assert_eq!(link.udp(address).ask(&format!("set k 0 0 {bytes}|{value}|")), "STORED|");
            assert_eq!(tcp.get("k"), Some(value));
        }
    }
    assert_eq!(link.frames(), [0; 3]);
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_only_allowed_senders_go_around_the_kernel() {
    let link = Link::new();
    let senders = [("10.9.0.2", IPV4), ("10.8.0.2", IPV4), ("fd09::2", IPV6), ("fd08::2", IPV6)];
    for (flags, expected) in [
        ("", [true, false, true, false]),
        ("--xdp-allow 10.8.0.0/16", [false, true, false, false]),
        ("--xdp-allow 10.9.0.3,fd08::/16 --xdp-allow 10.9.0.2/31", [true, false, false, true]),
        ("--xdp-allow 0.0.0.0/0,::/0,10.0.0.0/8,fd08::3", [true; 4]),
    ] {
        let _server = link.start(usual(Launch::bare()).flags("--xdp wire").flags(flags));
        let redirected = senders.map(|(own, server)| {
            let open = || UdpClient::between(own.parse().unwrap(), server.parse().unwrap());
            link.is_redirected(&mut link.clients.enter(open))
        });
        assert_eq!(redirected, expected, "{flags}");
    }
}

/// What becomes of a frame.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Served,
    Dropped,
    /// The kernel gets it, and finds it malformed or not its own.
    Passed,
}

type Change = fn(&mut Vec<u8>);

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_a_malformed_frame_is_dropped_or_left_to_the_kernel() {
    use Fate::{Dropped, Passed, Served};
    let ipv4: &[(&str, Change, Fate)] = &[
        ("nothing", |_| {}, Served),
        ("padding", |frame| frame.extend([7; 20]), Served),
        ("no checksum", |frame| frame[40..42].fill(0), Served),
        ("a damaged payload", |frame| frame[43] ^= 1, Dropped),
        ("a damaged IP header", |frame| frame[22] ^= 1, Dropped),
        ("a group's MAC as its source", |frame| frame[6] |= 1, Dropped),
        (
            "source port 0",
            |frame| [34, 35, 40, 41].into_iter().for_each(|at| frame[at] = 0),
            Dropped,
        ),
        ("another host's MAC", |frame| frame[5] = 9, Passed),
        ("another EtherType", |frame| frame[13] = 9, Passed),
        ("IP options", |frame| frame[14] = 0x46, Passed),
        ("more fragments", |frame| frame[20] = 0x20, Passed),
        ("a fragment's offset", |frame| frame[21] = 1, Passed),
        ("another protocol", |frame| frame[23] = 136, Passed),
        ("a longer IP length", |frame| frame[17] += 1, Passed),
        ("a longer UDP length", |frame| frame[39] += 1, Passed),
        ("lengths within the UDP header", |frame| (frame[17], frame[39]) = (27, 7), Passed),
        ("its last byte cut", |frame| frame.truncate(frame.len() - 1), Passed),
        ("half a UDP header", |frame| frame.truncate(38), Passed),
        ("only an Ethernet header", |frame| frame.truncate(14), Passed),
    ];
    let ipv6: &[(&str, Change, Fate)] = &[
        ("nothing", |_| {}, Served),
        ("no checksum", |frame| frame[60..62].fill(0), Dropped),
        ("a damaged payload", |frame| frame[63] ^= 1, Dropped),
        ("another version", |frame| frame[14] = 0x40, Passed),
        ("an extension header", |frame| frame[20] = 44, Passed),
        ("a longer UDP length", |frame| frame[59] += 1, Passed),
        ("its last byte cut", |frame| frame.truncate(frame.len() - 1), Passed),
        ("half an IP header", |frame| frame.truncate(34), Passed),
    ];
    let link = Link::new();
    let _server = link.serve(Launch::bare());
    let (wire, mut observer) = (link.clients.enter(raw_socket), link.observer());
    let [mut received, mut dropped, mut served] = [0; 3];
    for (source, server, cases) in [("10.9.0.2:9", IPV4, ipv4), ("[fd09::2]:9", IPV6, ipv6)] {
        let mut client = link.udp(server);
        for &(name, change, fate) in cases {
            let mut frame = request(source.parse().unwrap(), server.parse().unwrap());
            change(&mut frame);
            wire.send(&frame).unwrap();
            // It follows the frame through the one queue.
            assert_eq!(client.ask("version|"), "VERSION 1.6.45|");
            received += 1 + u64::from(fate != Passed);
            dropped += u64::from(fate == Dropped);
            served += u64::from(fate == Served);
            wait_until(name, || link.frames() == [received, received - dropped, dropped]);
            assert_eq!(observer.stat("get_misses"), served, "{name}");
        }
    }
}

fn request(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let frame = Frame {
        source: Endpoint { mac: CLIENT_MAC, address: source },
        destination: Endpoint { mac: SERVER_MAC, address: destination },
        payload: b"\0\0\0\0\0\x01\0\0get k\r\n",
    };
    let mut bytes = [0; 100];
    let length = frame.write(&mut bytes).unwrap();
    bytes[..length].into()
}

fn raw_socket() -> Socket {
    let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
    let mut entries = getifaddrs().unwrap().filter(|entry| entry.interface_name == "wire");
    let address = entries.find_map(|entry| entry.address?.as_link_addr().copied()).unwrap();
    nix::sys::socket::bind(socket.as_raw_fd(), &address).unwrap();
    socket
}
