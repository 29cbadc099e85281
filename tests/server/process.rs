//! Starting, idling and stopping.

use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::{fs, thread};

use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};

use crate::harness::{Client, Launch, wait_until};

#[test]
fn a_bad_command_line_is_refused_with_its_cause_and_memcacheds_code() {
    for (flags, code, cause) in [
        ("--bogus", 1, "--bogus"),
        ("-t 0", 1, "--threads"),
        ("-p 65536", 1, "a port is a number"),
        ("-I 1000", 64, "less than 1024"),
        ("-I 33m", 64, "half of -m"),
        ("-I big", 64, "not a size"),
        ("-m 99999999999", 64, "at most"),
        ("-p 0", 64, "nothing to listen on"),
    ] {
        Launch::new().flags(flags).assert_refused(code, cause);
    }
}

#[test]
fn a_user_is_required_of_root_and_ignored_for_others() {
    let launch = Launch::bare().flags("-p -1");
    let mut expected = geteuid();
    if expected.is_root() {
        launch.clone().assert_refused(64, "needs -u");
        launch.clone().flags("-u no-such-user").assert_refused(67, "no-such-user");
        expected = User::from_name("nobody").unwrap().unwrap().uid;
    }
    let server = launch.flags("-u nobody").start();
    assert_eq!(server.status("Uid"), u64::from(expected.as_raw()));
    server.connect().set("k", "v");
}

#[test]
fn a_second_server_cannot_share_a_port() {
    let first = Launch::new().flags("-U -1").start();
    let (tcp, udp) = (first.address(), first.addresses("udp")[1]);
    for (flag, kind, address) in [("-p", "tcp", tcp), ("-U", "udp", udp)] {
        let second = Launch::new().flags(&format!("{flag} {}", address.port()));
        second.assert_refused(71, &format!("{kind} {address}: Address already in use"));
    }
}

#[test]
fn a_killed_server_can_be_restarted_at_once() {
    let mut server = Launch::new().flags("-t 1 -U -1").start();
    let (tcp, udp) = (server.address().port(), server.addresses("udp")[0].port());
    for _ in 0..5 {
        server.connect().set("k", "v");
        drop(server);
        server = Launch::new().flags(&format!("-t 1 -p {tcp} -U {udp}")).start();
    }
}

#[test]
fn a_unix_socket_replaces_only_a_dead_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let launch = Launch::new().arguments(["-s", path.to_str().unwrap()]);
    fs::write(&path, "precious").unwrap();
    launch.clone().assert_refused(71, "in use");
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");

    fs::remove_file(&path).unwrap();
    drop(launch.clone().start());
    assert!(UnixListener::bind(&path).is_err(), "a killed server leaves its socket");
    let _server = launch.clone().start();
    launch.assert_refused(71, "in use");
    Client::unix(&path).set("k", "v");
}

#[test]
fn each_core_is_pinned_to_its_own_cpu_unless_they_are_too_many() {
    let cpus = thread::available_parallelism().unwrap().get();
    let allowed = |flags: &str| {
        let server = Launch::bare().flags("-p -1 -u root").flags(flags).start();
        let mut lists = server.core_status("Cpus_allowed_list");
        let cores = lists.len();
        lists.sort();
        lists.dedup();
        (cores, lists.len())
    };
    let has_quota = cpus < core_affinity::get_core_ids().unwrap().len();
    assert_eq!(allowed(""), (cpus, if has_quota { 1 } else { cpus }));
    assert_eq!(allowed("--no-pin"), (cpus, 1));
    assert_eq!(allowed(&format!("-t {}", cpus + 1)), (cpus + 1, 1));
}

on_both_drivers! {
    fn hangup_is_survived_and_terminate_exits_cleanly(launch) {
        let server = launch.start();
        server.signal(Signal::SIGHUP);
        server.connect().set("k", "v");
        server.signal(Signal::SIGTERM);
        let address = server.address();
        let (code, log) = server.exit();
        assert_eq!((code, log.lines().count()), (0, 1), "{log}");
        assert!(TcpStream::connect(address).is_err(), "it still holds its port");
    }

    fn an_idle_core_sleeps(launch) {
        let server = launch.start();
        let mut client = server.connect();
        client.check("set k 0 0 1|v|flush_all|", "STORED|OK|");
        let start = client.stat("uptime");
        let cpu_seconds = |client: &mut Client| -> f64 {
            let stats = client.stats("");
            ["rusage_user", "rusage_system"].iter().map(|name| stats[*name].parse::<f64>().unwrap()).sum()
        };
        let sleeps = || -> u64 {
            let counts = server.core_status("voluntary_ctxt_switches");
            counts.iter().map(|count| count.parse::<u64>().unwrap()).sum()
        };
        let (cpu_before, sleeps_before) = (cpu_seconds(&mut client), sleeps());
        wait_until("the cores have woken by themselves", || sleeps() > sleeps_before + 12);
        assert!(cpu_seconds(&mut client) - cpu_before < 0.1, "a core spins");
        assert!(client.stat("uptime") > start, "the cores wake too often");
    }
}
