//! memcached's command lines.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{CacheFile, Client, Launch, wait_until};

#[test]
fn the_command_lines_of_distributions_and_charts_start_it() {
    let file = CacheFile::new();
    let memory_file = format!("-e{}", file.path.display());
    let lines: [&[&str]; 5] = [
        &["-m", "64", "-u", "root", "-l", "127.0.0.1", "-P", "/nonexistent/memcached.pid"],
        &["-m 128", "--extended=modern,track_sizes", "-I 2m", "-c 1000", "-v", "-u root"],
        &["-m 128", "-o", "modern", "-I 1m", "-c 4096", "-v", &memory_file],
        &[
            "-m2m", "-vv", "-t4", "-f", "1.08", "-n", "48", "-R", "20", "-L", "-r", "-b", "64",
            "-U", "0",
        ],
        &[
            "--memory-l=32",
            "--conn-limit",
            "10",
            "-o",
            "hashpower=20,",
            "-ono_modern",
            "-l",
            "notls:127.0.0.1",
        ],
    ];
    for (arguments, megabytes) in lines.into_iter().zip([64, 128, 128, 2, 32]) {
        let server = Launch::new().arguments(arguments.iter().copied()).start();
        server.connect().set("k", "v");
        assert_eq!(server.connect().stat("limit_maxbytes"), megabytes << 20);
        assert!(server.log.iter().filter(|line| line.contains("tuning options")).count() <= 1);
    }
}

#[test]
fn the_memory_limit_may_have_a_unit_that_means_megabytes() {
    for size in ["8MB", "8mb", "8Mi", "8MiB"] {
        let server = Launch::new().arguments(["-m", size]).start();
        assert_eq!(server.connect().stat("limit_maxbytes"), 8 << 20);
    }
    Launch::new().flags("-m 8G").assert_refused(1, "a number of megabytes");
}

#[test]
fn tuning_is_logged_and_what_would_change_capacity_or_security_is_refused() {
    let server = Launch::new().flags("-f 1.1 -o modern,hashpower=20").start();
    assert!(
        server.log[0].ends_with("no effect here: -f, -o modern, -o hashpower"),
        "{:?}",
        server.log
    );
    for flags in [
        "-S",
        "-Z",
        "-o proxy_config=routes.lua",
        "-o drop_privileges",
        "-o ssl_key=k",
        "-B http",
        "-l mtls:127.0.0.1",
    ] {
        Launch::new().flags(flags).assert_refused(64, &flags[..2]);
    }
    assert_eq!(Launch::new().flags("-o bogus").fail().0, 1);
}

#[test]
fn memory_is_locked_or_the_server_does_not_start() {
    let server = Launch::new().flags("-k -m 2 --driver epoll").start();
    assert_eq!(server.status("VmLck"), 2048);
    Launch::new()
        .flags("-k")
        .limit("--memlock=65536")
        .unprivileged()
        .assert_refused(71, "ulimit -l");
}

#[test]
fn a_daemon_is_serving_when_its_parent_returns_and_cleans_up_after_itself() {
    let directory = tempfile::tempdir().unwrap();
    let (socket, pid_file) = (directory.path().join("socket"), directory.path().join("pid"));
    let paths = ["-s", socket.to_str().unwrap(), "-P", pid_file.to_str().unwrap()];
    let launch = Launch::new().flags("-d -a 770").arguments(paths);
    assert_eq!(launch.clone().fail().0, 0);
    let pid = fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap();
    let observed = (
        Client::unix(&socket).stat("pid"),
        fs::metadata(&socket).unwrap().permissions().mode() & 0o777,
    );
    let second = launch.fail();
    kill(Pid::from_raw(pid), Signal::SIGTERM).unwrap();
    assert_eq!(observed, (pid as u64, 0o770));
    assert!(second.0 == 71 && second.1.contains("in use"), "{second:?}");
    wait_until("its files are gone", || !pid_file.exists() && !socket.exists());
}

#[test]
fn each_of_memcacheds_ways_to_stop_exits_cleanly() {
    for signal in [Signal::SIGINT, Signal::SIGUSR1] {
        let server = Launch::new().start();
        server.signal(signal);
        assert_eq!(server.exit().0, 0);
    }
    let server = Launch::new().flags("-A").start();
    let address = server.address();
    server.connect().check("shutdown now|", "CLIENT_ERROR invalid shutdown mode|");
    server.connect().send("shutdown graceful|");
    assert_eq!(server.exit().0, 0);
    assert!(TcpStream::connect(address).is_err());
}

on_both_drivers! {
    fn without_evictions_a_full_cache_refuses_and_keeps_what_it_has(launch) {
        let server = launch.flags("-M -m 2").start();
        let mut client = server.connect();
        let value = "v".repeat(5000);
        let mut set = |key| client.ask(&format!("set k{key} 0 0 5000|{value}|"));
        let stored = (0..).take_while(|&key| set(key) == "STORED").count();
        assert!(stored > 300, "{stored}");
        assert_eq!([client.stat("store_no_memory"), client.stat("evictions")], [1, 0]);
        assert!((0..stored).all(|key| client.get(&format!("k{key}")).is_some()));
        client.check("flush_all|", "OK|");
        wait_until("there is room again", || client.ask(&format!("set k{stored} 0 0 5000|{value}|")) == "STORED");
    }

    fn a_silent_connection_is_closed_and_a_busy_one_is_not(launch) {
        let server = launch.flags("-o idle_timeout=2").start();
        let (mut busy, mut silent) = (server.connect(), server.connect());
        wait_until("one is closed", || busy.stat("idle_kicks") > 0);
        assert_eq!((silent.rest(), busy.stat("idle_kicks")), (String::new(), 1));
    }

    fn connections_past_the_limit_can_be_made_to_wait(launch) {
        let server = launch.flags("-c 1 -o no_maxconns_fast").start();
        let (mut first, mut second) = (server.connect(), server.connect());
        second.send("mn|");
        wait_until("the second waits", || first.stat("accepting_conns") == 0);
        drop(first);
        second.expect("MN|");
    }
}

#[test]
fn cores_run_on_the_cpus_that_are_listed() {
    let allowed = core_affinity::get_core_ids().unwrap();
    let cpus: Vec<_> = allowed.iter().rev().take(2).map(|cpu| cpu.id.to_string()).collect();
    let launch = Launch::bare().flags("-p -1 -u root --cpus");
    let server = launch.clone().flags(&cpus.join(",")).start();
    assert_eq!(server.core_status("Cpus_allowed_list"), cpus);
    for (flags, cause) in
        [("1023", "CPU 1023"), ("0 -t 2", "more cores"), ("0-1,1", "twice"), ("1-0", "ranges")]
    {
        assert!(launch.clone().flags(flags).fail().1.contains(cause), "{flags}");
    }
}

#[test]
fn a_core_that_polls_does_not_sleep_between_requests() {
    let server = Launch::new().flags("-t 1 --busy-poll 1h").start();
    let mut client = server.connect();
    client.set("k", "v");
    let sleeps = || server.core_status("voluntary_ctxt_switches")[0].parse::<u64>().unwrap();
    let before = sleeps();
    (0..200).for_each(|_| assert!(client.get("k").is_some()));
    assert!(sleeps() - before < 20);
}
