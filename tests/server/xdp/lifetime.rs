//! The start, the end, takeovers, and an interface that goes away.

use nix::sys::signal::Signal;

use super::link::{IPV4, Link, PORT, await_sleep, usual};
use crate::harness::{CacheFile, Launch, Server, wait_until};
use crate::takeover::relay::{Relay, Step};
use crate::takeover::replace;

/// A memory file that the user `nobody` can reach.
fn cache_file() -> CacheFile {
    let file = CacheFile::new();
    let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap();
    nix::unistd::chown(file.directory.path(), Some(nobody.uid), None).unwrap();
    file
}

/// Returns once the new process has the queues, if it wants them.
fn take_over(link: &Link, old: Server, launch: &Launch) -> Server {
    let mut new = link.server.enter(|| replace(old, launch));
    if new.has_logged("waiting") {
        new.await_line("xdp: wire, 1 queue, copy");
    }
    await_sleep(&new);
    new
}

as_root_on_both_drivers! {
    fn nothing_stays_attached_after_any_exit(launch) {
        let link = Link::new();
        let mut client = link.udp(IPV4);
        for is_killed in [true, false, true] {
            let server = link.serve(launch.clone());
            assert!(link.has_program() && link.is_redirected(&mut client));
            if is_killed {
                drop(server);
            } else {
                server.stop();
            }
            assert!(!link.has_program());
        }
    }

    fn takeovers_add_keep_and_remove_it(launch) {
        let (link, file) = (Link::new(), cache_file());
        let plain = file.used_by(usual(launch));
        let with_xdp = plain.clone().flags("--xdp wire");
        let (mut server, mut client) = (link.start(plain.clone()), link.udp(IPV4));
        link.observer().set("count", "0");
        for (step, has_xdp) in [true, true, true, false, true].into_iter().enumerate() {
            server = take_over(&link, server, if has_xdp { &with_xdp } else { &plain });
            for count in 100 * step + 1..=100 * (step + 1) {
                assert_eq!(client.ask("incr count 1|"), format!("{count}|"));
            }
            assert_eq!(link.has_program(), has_xdp);
            if has_xdp {
                assert_eq!(link.frames(), [100, 100, 0], "{step}");
            }
        }
        // The program is the successor's own.
        let server = take_over(&link, server, &with_xdp.flags("--xdp-allow 10.8.0.0/16"));
        assert!(!link.is_redirected(&mut client));
        server.stop();
        assert!(!link.has_program());
    }

    fn a_failed_takeover_loses_neither_the_queues_nor_a_request_of_the_halt(launch) {
        let (link, file) = (Link::new(), CacheFile::new());
        // The relay's socket must belong to the server's user.
        let launch = file.used_by(usual(launch)).flags("--xdp wire -u root");
        let (mut old, mut client) = (link.start(launch.clone()), link.udp(IPV4));
        for step in Step::ALL {
            let successor = link.server.enter(|| Relay::up_to(step, &file, &launch));
            client.send("get absent|");
            drop(successor);
            old.await_line("a takeover failed");
            assert_eq!(client.message(), b"END\r\n");
            wait_until("it has its queue again", || link.is_redirected(&mut client));
        }
    }

    fn a_dead_interface_neither_spins_a_core_nor_holds_up_a_stop(launch) {
        for command in ["ip link set wire down", "ip link delete wire"] {
            let (link, file) = (Link::new(), cache_file());
            let flags = "-m 16 --xdp wire -e";
            let server = link.start(usual(launch.clone()).flags(flags).arguments(file.path.to_str()));
            let mut client = link.udp(IPV4);
            link.observer().set("k", &"v".repeat(900_000));
            assert!(link.is_redirected(&mut client));
            server.freeze();
            client.send("get k k|");
            link.server.shell(command);
            server.signal(Signal::SIGCONT);
            wait_until("the rest of the reply is dropped", || link.frames()[2] > 0);
            await_sleep(&server);
            server.stop();
        }
    }
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_it_serves_again_when_the_interface_comes_back() {
    let link = Link::new();
    let _server = link.serve(Launch::bare());
    link.server.shell("ip link set wire down; ip link set wire up");
    let is_up = || link.clients.shell("ip link show wire").contains("state UP");
    wait_until("the link is up", is_up);
    assert!(link.is_redirected(&mut link.udp(IPV4)));
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_another_program_is_never_replaced() {
    let link = Link::new();
    let _first = link.serve(Launch::bare());
    let second = Launch::new().flags("-l 10.9.0.1 -U -1 --xdp wire");
    link.server.enter(|| second.assert_refused(71, "--xdp wire: it has another XDP program"));
    assert!(link.is_redirected(&mut link.udp(IPV4)));
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_a_refusal_names_its_cause() {
    let link = Link::with("mtu 1440");
    let launch = |flags| Launch::new().flags("-U -1").flags(flags);
    let usable = launch("-l 10.9.0.1 --xdp wire");
    for (launch, cause) in [
        (launch("--xdp absent"), "no such interface"),
        (launch("--xdp lo"), "not an Ethernet interface"),
        (launch("--xdp wire"), "none of the UDP addresses is on it"),
        (launch("-l fd09::1 --xdp wire"), "its MTU is 1440, and a reply's datagrams need 1448"),
        (usable.clone().flags("--xdp-allow ::/0"), "no network of the same IP version"),
        (usable.clone().deny(&[libc::SYS_bpf]), "CAP_BPF"),
        (usable.clone().wrapped(["setpriv", "--bounding-set=-net_raw"]), "CAP_NET_RAW"),
        (usable.limit("--memlock=1000000").unprivileged(), "ulimit -l"),
    ] {
        link.server.enter(|| launch.assert_refused(71, cause));
        assert!(!link.has_program());
    }
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_capabilities_of_the_documented_unit_are_enough() {
    let link = Link::new();
    let bounds = "--bounding-set=-all,+bpf,+net_admin,+net_raw,+ipc_lock";
    let launch = Launch::bare().flags(&format!("-l * -U {PORT} -t 1 -u root --xdp wire"));
    let _server = link.start(launch.wrapped(["setpriv", bounds]));
    assert!(link.is_redirected(&mut link.udp(IPV4)));
}

#[test]
fn its_flags_need_udp_and_each_other() {
    Launch::new().flags("--xdp absent").assert_refused(64, "needs -U");
    Launch::new().flags("-U -1 --xdp-allow 10.0.0.0/8").assert_refused(1, "--xdp <INTERFACE>");
    Launch::new().flags("-U -1 --xdp absent --xdp-allow 10/8").assert_refused(1, "a network such");
}
