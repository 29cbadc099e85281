//! `--takeover`.

pub mod relay;
mod resizing;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{CacheFile, Client, Ending, Launch, Packet, Server, UdpClient, wait_until};
use relay::{Relay, Step};

#[track_caller]
pub fn replace(old: Server, launch: &Launch) -> Server {
    let new = launch.clone().flags("--takeover").start();
    let (code, log) = old.exit();
    assert!(code == 0 && log.contains(&format!("handed over to process {}", new.pid())), "{log}");
    new
}

/// Counts up on several kinds of client while `disturb` runs. Each sees every number once.
fn under_traffic(server: Server, disturb: impl FnOnce(Server, &dyn Fn()) -> Server) {
    let (address, udp_addresses) = (server.address(), server.addresses("udp"));
    let (is_over, counts) = (AtomicBool::new(false), [const { AtomicU64::new(0) }; 6]);
    (0..counts.len()).for_each(|key| server.connect().set(&key.to_string(), "0"));
    let count_up = |key: usize| {
        let (mut client, mut udp) = (Client::tcp(address), UdpClient::new(udp_addresses[key % 2]));
        let increment = format!("incr {key} 1|");
        while !is_over.load(Relaxed) {
            let count = counts[key].load(Relaxed);
            let steps = match key {
                0 | 1 => {
                    assert_eq!(udp.ask(&increment), format!("{}|", count + 1));
                    1
                }
                2 => {
                    Client::tcp(address).check(&increment, &format!("{}|", count + 1));
                    1
                }
                _ => {
                    client.send(&format!("incr {key} 1 noreply|{increment}get {key}|").repeat(100));
                    for number in (1..=100).map(|step| (count + 2 * step).to_string()) {
                        client.expect(&format!(
                            "{number}|VALUE {key} 0 {}|{number}|END|",
                            number.len()
                        ));
                    }
                    200
                }
            };
            counts[key].fetch_add(steps, Relaxed);
        }
    };
    let await_progress = || {
        for count in &counts {
            let before = count.load(Relaxed);
            wait_until("each client is served", || count.load(Relaxed) > before);
        }
    };
    let server = thread::scope(|scope| {
        let _ending = Ending(&is_over);
        (0..counts.len()).for_each(|key| drop(scope.spawn(move || count_up(key))));
        await_progress();
        let server = disturb(server, &await_progress);
        await_progress();
        server
    });
    for (key, count) in counts.iter().enumerate() {
        assert_eq!(server.connect().get(&key.to_string()), Some(count.load(Relaxed).to_string()));
    }
}

on_both_drivers! {
    fn repeated_takeovers_apply_each_request_once(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch).flags("-U -1");
        under_traffic(launch.clone().start(), |mut server, await_progress| {
            for round in 0..15 {
                let driver = ["", "", "", "--driver epoll", "--driver io_uring"][round % 5];
                server = replace(server, &launch.clone().flags(driver));
                await_progress();
            }
            server
        });
    }

    fn half_read_requests_and_unsent_replies_move(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch);
        let server = launch.clone().start();
        let large = "0123456789".repeat(30_000);
        server.connect().set("large", &large);
        server.connect().set("k", "v");
        let (too_large, keys) = ("x".repeat(1 << 20), "absent ".repeat(20_000));
        let halves = [
            ("se".into(), "t a 0 0 1|v|".into(), "STORED|"),
            ("set b 0 0 4|va".into(), "lu|get b|".into(), "STORED|VALUE b 0 4|valu|END|"),
            (format!("get k {keys}"), "k|".into(), "VALUE k 0 1|v|VALUE k 0 1|v|END|"),
            (
                format!("set c 0 0 {}|{too_large}", 2 << 20),
                format!("{too_large}|mn|"),
                "SERVER_ERROR object too large for cache|MN|",
            ),
        ];
        let mut clients = halves.each_ref().map(|(first, ..): &(String, String, _)| {
            let mut client = server.connect();
            client.send(first);
            client
        });
        let (mut slow, mut binary, mut watcher) = (server.connect(), server.connect(), server.connect());
        slow.send(&"get large|".repeat(100));
        slow.socket().shutdown(std::net::Shutdown::Write).unwrap();
        let packet = Packet::new(Packet::GET, "k").bytes();
        binary.send_bytes(&packet[..10]);
        watcher.check("watch deletions|", "OK|");
        let lease = server.connect().ask("lease-get leased|");

        let server = replace(replace(server, &launch), &launch.clone().flags("-m 8 -t 3"));
        for (client, (_, second, reply)) in clients.iter_mut().zip(&halves) {
            client.check(second, reply);
        }
        (0..100).for_each(|_| slow.expect(&format!("VALUE large 0 300000|{large}|END|")));
        assert_eq!(slow.rest(), "");
        binary.send_bytes(&packet[10..]);
        assert_eq!(binary.packet().value, b"v");
        let token = lease.split(' ').nth(2).unwrap();
        server.connect().check(&format!("lease-set leased {token} 0 0 1|v|delete k|"), "STORED|DELETED|");
        assert!(watcher.line().contains("key=k"));
    }

    fn connections_that_hold_much_follow_the_offer_and_outlive_a_failed_takeover(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch).flags("-m 256 -I 8m");
        let mut old = launch.clone().start();
        let (mut client, large) = (old.connect(), "0123456789".repeat(800_000));
        client.set("large", &large);
        client.set("k", "v");
        // The kernel takes only a part of each reply, and the long get is read ahead.
        let (mut slow, mut long) = (old.connect(), old.connect());
        slow.send("get large|get large|");
        long.send(&format!("get large{} k|", format!(" {}", "a".repeat(250)).repeat(80_000)));
        wait_until("both have a reply", || client.stat("get_hits") >= 2);

        drop(Relay::up_to(Step::Offered, &file, &launch));
        old.await_line("a takeover failed");
        let _server = replace(replace(old, &launch), &launch);
        client.check("get k|", "VALUE k 0 1|v|END|");
        let hit = format!("VALUE large 0 8000000|{large}|");
        slow.expect(&format!("{hit}END|{hit}END|"));
        long.expect(&format!("{hit}VALUE k 0 1|v|END|"));
    }

    fn the_old_process_goes_on_if_the_new_one_dies_or_hangs_at_any_step(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch).flags("-U -1");
        under_traffic(launch.clone().start(), |mut old, await_progress| {
            for step in Step::ALL {
                let (new, relay) = Relay::up_to(step, &file, &launch);
                drop((new, relay));
                old.await_line("a takeover failed");
                await_progress();
            }
            // It wakes with the offer in its hands, too late.
            let (new, mut relay) = Relay::up_to(Step::Offered, &file, &launch);
            new.signal(Signal::SIGSTOP);
            relay.deliver();
            old.await_line("took too long");
            await_progress();
            new.signal(Signal::SIGCONT);
            let (code, log) = new.exit();
            assert!(code == 71 && log.contains("gave up waiting"), "{log}");

            let _hanging = Relay::up_to(Step::Ready, &file, &launch);
            replace(old, &launch)
        });
    }

    fn the_new_process_keeps_the_items_if_the_old_one_dies_at_any_step(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch);
        let mut server = launch.clone().start();
        for step in Step::ALL {
            server.connect().set("k", &format!("{step:?}"));
            let (new, mut relay) = Relay::up_to(step, &file, &launch);
            drop(server);
            relay.deliver();
            drop(relay);
            server = new.started();
            if !server.log.iter().any(|line| line.contains("mid-write") && !line.contains("; 0 of")) {
                assert_eq!(server.connect().get("k").unwrap(), format!("{step:?}"));
            }
        }
        replace(server, &launch).stop();
    }

    fn the_death_of_the_old_process_before_its_offer_counts_as_downtime(launch) {
        let file = CacheFile::new();
        let launch = launch.flags("-m 4 --cold-after-downtime -e").arguments([file.path.to_str().unwrap()]);
        let mut server = launch.clone().start();
        for step in [Step::Hello, Step::Welcomed, Step::Ready] {
            server.connect().set("k", "v");
            let (new, mut relay) = Relay::up_to(step, &file, &launch);
            drop(server);
            relay.deliver();
            drop(relay);
            server = new.started();
            assert_eq!(server.connect().get("k"), None, "{step:?}");
        }
    }
}

#[test]
fn a_process_that_cannot_use_the_cache_leaves_the_old_one_serving() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let server = launch.clone().flags("--takeover").start();
    let mut client = server.connect();
    client.set("k", "v");
    let without_rings = launch.clone().deny(&[libc::SYS_io_uring_setup]);
    for (launch, cause) in [
        (launch.clone().flags("-m 1000000"), "has no room beside it for a copy of 1000000 MB"),
        (without_rings.flags("--driver io_uring"), "io_uring"),
    ] {
        launch.flags("--takeover").assert_refused(71, cause);
        assert_eq!(client.get("k").unwrap(), "v");
    }
}

#[test]
fn a_unix_socket_and_the_pid_file_pass_to_the_new_process() {
    let file = CacheFile::new();
    let [socket, pid_file] = ["socket", "pid"].map(|name| file.directory.path().join(name));
    let paths = ["-s", socket.to_str().unwrap(), "-P", pid_file.to_str().unwrap()];
    let launch = file.used_by(Launch::new()).arguments(paths);
    let server = launch.clone().start();
    let mut client = Client::unix(&socket);
    client.set("k", "v");
    let server = replace(server, &launch);
    assert_eq!([client.get("k").unwrap(), Client::unix(&socket).get("k").unwrap()], ["v", "v"]);
    assert_eq!(std::fs::read_to_string(&pid_file).unwrap().trim(), server.pid().to_string());
    server.stop();
    assert_eq!(file.directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_daemon_serves_even_if_the_process_that_started_it_is_killed() {
    let file = CacheFile::new();
    let (launch, pid_file) = (file.used_by(Launch::new()), file.path.with_extension("pid"));
    let old = launch.clone().start();
    let mut client = old.connect();
    client.set("k", "v");
    let daemon = launch.flags("-d -P").arguments(pid_file.to_str());
    let (starter, mut relay) = Relay::up_to(Step::Offered, &file, &daemon);
    drop(starter);
    relay.deliver();
    wait_until("it has written its id", || pid_file.exists());
    drop(relay);
    assert_eq!(old.exit().0, 0);
    let pid = std::fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap();
    let has_detached = |output: PathBuf| output == Path::new("/dev/null");
    let output = format!("/proc/{pid}/fd/1");
    wait_until("it has detached", || std::fs::read_link(&output).is_ok_and(has_detached));
    let value = client.get("k");
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    assert_eq!(value.unwrap(), "v");
}

#[test]
fn a_new_process_that_is_told_to_stop_leaves_the_old_one_serving() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let server = launch.clone().start();
    let mut client = server.connect();
    client.set("k", "v");
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1] {
        let (new, mut relay) = Relay::up_to(Step::Offered, &file, &launch);
        new.signal(signal);
        relay.deliver();
        let (code, log) = new.exit();
        assert!(code == 71 && log.contains("was told to stop"), "{log}");
        drop(relay);
        assert_eq!(client.get("k").unwrap(), "v");
    }
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_file_changes_hands_only_when_a_takeover_succeeds() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let owners = || {
        [file.path.clone(), file.path.with_extension("sock")]
            .map(|path| std::fs::metadata(path).unwrap().uid())
    };
    let server = launch.clone().flags("-u nobody").start();
    let first_owners = owners();
    for (flags, cause) in [("-u daemon", "that of -u"), ("-s /absent/socket", "cannot listen")] {
        launch.clone().flags("--takeover").flags(flags).assert_refused(71, cause);
        assert_eq!(owners(), first_owners);
    }
    let _server = replace(replace(server, &launch.clone().flags("-u nobody")), &launch);
    assert_eq!(owners(), [0, 0]);
}

#[test]
fn a_takeover_gives_the_unix_socket_its_new_mode_and_a_lost_file() {
    let file = CacheFile::new();
    let socket = file.directory.path().join("socket");
    let launch = file.used_by(Launch::new()).flags("-s").arguments(socket.to_str());
    let server = replace(launch.clone().flags("-a 777").start(), &launch.clone().flags("-a 700"));
    assert_eq!(std::fs::metadata(&socket).unwrap().mode() & 0o777, 0o700);
    std::fs::remove_file(&socket).unwrap();
    let _server = replace(server, &launch);
    Client::unix(&socket).set("k", "v");
}
