//! The addresses of `-l` and `--metrics`, and the defaults that an image sets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::harness::{CacheFile, Client, Launch, Server, UdpClient, in_own_network};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

fn hosts(server: &Server, kind: &str) -> Vec<String> {
    server.addresses(kind).iter().map(|address| address.ip().to_string()).collect()
}

#[test]
fn addresses_are_separated_by_commas_or_semicolons() {
    let server =
        Launch::new().flags("-l 127.0.0.1;127.0.0.2:0,notls:127.0.0.3; -l 127.0.0.4").start();
    assert_eq!(hosts(&server, "tcp"), ["127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    Launch::new().flags("-l ;").assert_refused(64, "names no address");
    Launch::new().flags("-l *:http").assert_refused(71, "invalid port");
}

#[test]
fn the_environment_sets_the_default_addresses_and_a_flag_replaces_them() {
    let start = |variable, flags| Launch::new().wrapped([variable]).flags(flags).start();
    let two = "LOOKASIDE_LISTEN=127.0.0.2,127.0.0.3";
    assert_eq!(hosts(&start(two, ""), "tcp"), ["127.0.0.2", "127.0.0.3"]);
    assert_eq!(hosts(&start(two, "-l 127.0.0.1"), "tcp"), ["127.0.0.1"]);
    assert_eq!(hosts(&start("LOOKASIDE_LISTEN=", ""), "tcp"), ["127.0.0.1"]);
}

#[test]
fn the_environment_turns_pinning_off_and_cpus_turns_it_on() {
    let launch = |variable| Launch::bare().wrapped([variable]).flags("-p -1 -u root -t 1");
    let cpus = |launch: Launch| launch.start().core_status("Cpus_allowed_list");
    let (on, off) = (launch("LOOKASIDE_NO_PIN=1"), launch("LOOKASIDE_NO_PIN=0"));
    assert_eq!(cpus(on.clone()), cpus(off.clone().flags("--no-pin")));
    assert_eq!(cpus(off), cpus(launch("LOOKASIDE_NO_PIN=")));
    let last = core_affinity::get_core_ids().unwrap().last().unwrap().id.to_string();
    assert_eq!(cpus(on.flags("--cpus").flags(&last)), [last]);
    launch("LOOKASIDE_NO_PIN=maybe").assert_refused(1, "LOOKASIDE_NO_PIN must be 1 or 0");
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_wildcard_serves_both_families_through_a_takeover() {
    in_own_network("", || {
        let file = CacheFile::new();
        let launch = file.used_by(Launch::new());
        let launch = launch.flags("-p 11211 -U 11211 -l *;*:11300 --metrics *:9150 --takeover");
        let first = launch.clone().start();
        Client::tcp((Ipv4Addr::LOCALHOST, 11211).into()).set("k", "v");
        // It could not bind these ports, since the first still has them.
        let _second = launch.start();
        assert_eq!(first.exit().0, 0);
        for ip in LOOPBACKS {
            for address in [11211, 11300].map(|port| SocketAddr::new(ip, port)) {
                assert_eq!(Client::tcp(address).get("k").unwrap(), "v");
                assert_eq!(UdpClient::new(address).ask("mg k v|"), "VA 1|v|");
            }
            assert_eq!(
                Client::tcp((ip, 9150).into()).ask("GET /health HTTP/1.0||"),
                "HTTP/1.1 200 OK"
            );
        }
    });
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_wildcard_works_on_a_host_with_no_ipv6() {
    let start = || {
        let server = Launch::new().flags("-l *:11211 --metrics *:9150").start();
        Client::tcp((Ipv4Addr::LOCALHOST, 11211).into()).set("k", "v");
        server
    };
    in_own_network("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6", || drop(start()));
    in_own_network("", || {
        seccompiler::apply_filter(&kernel_without_ipv6()).unwrap();
        let server = start();
        assert_eq!([hosts(&server, "tcp"), hosts(&server, "metrics")], [["0.0.0.0"]; 2]);
    });
}

/// Fails `socket` as a kernel does that was booted with `ipv6.disable=1`.
fn kernel_without_ipv6() -> BpfProgram {
    let is_ipv6 =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_INET6 as u64);
    let rules = [(libc::SYS_socket, vec![SeccompRule::new(vec![is_ipv6.unwrap()]).unwrap()])];
    let failure = SeccompAction::Errno(libc::EAFNOSUPPORT as u32);
    let machine = std::env::consts::ARCH.try_into().unwrap();
    SeccompFilter::new(rules.into(), SeccompAction::Allow, failure, machine)
        .unwrap()
        .try_into()
        .unwrap()
}
