//! `-e`: stops, crashes, and files that cannot be used.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use lookaside::base::time::unix_time;
use lzma_rust2::XzReader;
use nix::sys::signal::Signal;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{CacheFile, Client, Launch, run_tool, wait_until};

/// That word of the reply's first line.
fn number_in_reply(client: &mut Client, request: &str, word: usize) -> u64 {
    let number = client.ask(request).split(' ').nth(word).unwrap().parse().unwrap();
    while client.line() != "END" {}
    number
}

fn cas(client: &mut Client, key: &str) -> u64 {
    number_in_reply(client, &format!("gets {key}|"), 4)
}

fn token(client: &mut Client, key: &str) -> u64 {
    number_in_reply(client, &format!("lease-get {key}|"), 2)
}

/// Only the time of day is faked.
fn with_clock(launch: &Launch, offset: &str) -> Launch {
    let library = run_tool(Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"]));
    launch.clone().wrapped([
        &*format!("LD_PRELOAD={}", library.trim()),
        &format!("FAKETIME={offset}"),
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
    ])
}

on_both_drivers! {
    fn a_stop_keeps_all_that_was_stored(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch);
        let large = "0123456789".repeat(50_000);
        for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1] {
            let server = launch.clone().start();
            let mut client = server.connect();
            client.check("flush_all|set k 7 1000 1|v|delete held 100|", "OK|STORED|NOT_FOUND|");
            client.set("large", &large);
            client.set("p:1", "v");
            client.check("delete-prefix p:|", "OK|");
            let (old_cas, old_token) = (cas(&mut client, "k"), token(&mut client, "leased"));
            server.signal(signal);
            assert_eq!(server.exit().0, 0);

            let server = launch.clone().start();
            let mut client = server.connect();
            client.check("gets k p:1|", &format!("VALUE k 7 1 {old_cas}|v|END|"));
            assert!(client.ask("mg k t|").strip_prefix("HD t").unwrap().parse::<u32>().unwrap() > 900);
            assert_eq!(client.get("large").unwrap(), large);
            client.check("add held 0 0 1|v|", "NOT_STORED|");
            client.check(&format!("lease-set leased {old_token} 0 0 1|v|"), "NOT_STORED|");
            assert!(![1, old_token].contains(&token(&mut client, "leased")));
            client.set("k", "w");
            assert!(cas(&mut client, "k") > old_cas);
            server.stop();
        }
    }

    fn a_kill_under_writes_leaves_each_key_whole_and_current_or_absent(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch);
        let (mut random, mut history) = (SmallRng::seed_from_u64(5), History::default());
        let mut survivors = 0;
        for _ in 0..25 {
            let server = launch.clone().start();
            survivors += history.check(&mut server.connect());
            let (stream, batches) = (TcpStream::connect(server.address()).unwrap(), AtomicUsize::new(0));
            let last_batch = random.random_range(1..200);
            thread::scope(|scope| {
                scope.spawn(|| history.write_until_it_dies(stream, &batches));
                wait_until("it has been written to", || batches.load(Relaxed) >= last_batch);
                drop(server);
            });
        }
        assert!(survivors > 0);
    }
}

const KEYS: usize = 1500;

/// Step `n` is about key `n % KEYS`, and some steps are deletes.
#[derive(Default)]
struct History {
    acknowledged: usize,
    sent: usize,
}

impl History {
    fn value(step: usize) -> Option<String> {
        let repeats = if step.is_multiple_of(101) { 9000 } else { 1 + step * 31 % 600 };
        (!step.is_multiple_of(7)).then(|| format!("{step},").repeat(repeats))
    }

    fn write_until_it_dies(&mut self, stream: TcpStream, batches: &AtomicUsize) {
        let mut replies = BufReader::new(&stream).lines();
        loop {
            let request = |step| match Self::value(step) {
                Some(value) => format!("set {} 0 0 {}\r\n{value}\r\n", step % KEYS, value.len()),
                None => format!("delete {}\r\n", step % KEYS),
            };
            self.sent = self.acknowledged + 50;
            let batch: String = (self.acknowledged..self.sent).map(request).collect();
            let _ = (&stream).write_all(batch.as_bytes());
            while self.acknowledged < self.sent {
                let Some(Ok(_)) = replies.next() else { return };
                self.acknowledged += 1;
            }
            batches.fetch_add(1, Relaxed);
        }
    }

    /// Returns how many keys are there.
    fn check(&self, client: &mut Client) -> usize {
        let is_there = |&key: &usize| {
            let Some(value) = client.get(&key.to_string()) else { return false };
            let step: usize = value.split(',').next().unwrap().parse().unwrap();
            assert_eq!((step % KEYS, Some(value)), (key, Self::value(step)));
            assert!(step < self.sent && step + KEYS >= self.acknowledged, "step {step} is back");
            true
        };
        (0..KEYS).filter(is_there).count()
    }
}

#[test]
fn a_kill_at_rest_loses_nothing() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    // A background step might be under way, which is rare.
    let has_lost_nothing = |_| {
        let server = launch.clone().start();
        (0..100).for_each(|key| server.connect().set(&key.to_string(), "v"));
        drop(server);
        let server = launch.clone().start();
        assert!(server.has_logged("did not stop cleanly"), "{:?}", server.log);
        server.connect().stat("curr_items") == 100
    };
    assert!((0..3).any(has_lost_nothing));
}

#[test]
fn time_moves_on_in_the_gap_and_follows_a_clock_that_is_put_right() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let server = launch.clone().start();
    let requests = "set brief 0 100 1|v|set lasting 0 0 1|v|flush_all 1000|";
    server.connect().check(requests, "STORED|STORED|OK|");
    server.stop();
    let kept = "VALUE lasting 0 1|v|END|";
    for (offset, reply) in [(500, kept), (-2000, kept), (-1600, kept), (-1400, "END|"), (0, "END|")]
    {
        let server = with_clock(&launch, &format!("{offset:+}")).start();
        assert!(server.has_logged("attached"), "{:?}", server.log);
        let (mut client, now) = (server.connect(), i64::from(unix_time()) + offset);
        client.check("get brief lasting|", reply);
        assert!(now.abs_diff(client.stat("time") as i64) < 100);
        client.check(&format!("set dated 0 {} 1|v|mg dated|", now + 100), "STORED|HD|");
        server.stop();
    }
}

#[test]
fn a_long_gap_empties_the_cache_and_keeps_hold_offs() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let server = launch.clone().start();
    server.connect().check("set k 0 0 1|v|delete held 100|", "STORED|NOT_FOUND|");
    server.stop();
    let server = with_clock(&launch, "+11").flags("--max-downtime 10").start();
    assert!(server.has_logged("--max-downtime is 10s"), "{:?}", server.log);
    server.connect().check("get k|add held 0 0 1|v|add k 0 0 1|v|", "END|NOT_STORED|STORED|");
}

#[test]
fn a_file_that_cannot_be_used_starts_cold_and_says_why() {
    type Damage = fn(&File) -> std::io::Result<()>;
    let cases: [(Damage, &str); 8] = [
        (|file| file.set_len(1 << 20), "is truncated"),
        (|file| file.set_len(30), "is truncated"),
        (|file| file.set_len(1 << 20).and(file.set_len(4 << 20)), "has holes"),
        (|file| file.write_all_at(&[99], 8), "has format version 99"),
        (|file| file.write_all_at(b"seed", 40), "damaged"),
        // The pool's pages in use, pages touched, and first free page.
        (|file| file.write_all_at(&[255; 8], 17 * 8), "damaged"),
        (|file| file.write_all_at(&[1], 18 * 8), "damaged"),
        (|file| file.write_all_at(&[255; 8], 19 * 8), "damaged"),
    ];
    for (damage, cause) in cases {
        let file = CacheFile::new();
        let launch = file.used_by(Launch::new());
        let server = launch.clone().start();
        server.connect().set("k", "v");
        let old_cas = cas(&mut server.connect(), "k");
        server.stop();
        damage(&File::options().write(true).open(&file.path).unwrap()).unwrap();

        let server = launch.start();
        assert!(server.has_logged("starting cold") && server.has_logged(cause), "{:?}", server.log);
        server.connect().check("get k|set k 0 0 1|w|", "END|STORED|");
        assert!(cas(&mut server.connect(), "k") > old_cas);
    }
}

#[test]
fn a_file_that_is_foreign_or_in_use_is_left_alone() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let texts = ["notes\n", "look", "lookaside: version 0.1.0 on tcp 127.0.0.1:11211\n"];
    for contents in texts.map(Vec::from).into_iter().chain([[vec![0; 5000], vec![1]].concat()]) {
        fs::write(&file.path, &contents).unwrap();
        launch.clone().assert_refused(71, "is not a lookaside cache");
        assert_eq!(fs::read(&file.path).unwrap(), contents);
    }

    fs::write(&file.path, "").unwrap();
    fs::set_permissions(&file.path, Permissions::from_mode(0o666)).unwrap();
    let server = launch.clone().start();
    server.connect().set("k", "v");
    for path in [file.path.clone(), file.path.with_extension("sock")] {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
    }
    launch.assert_refused(71, "is in use");
    assert_eq!(server.connect().get("k").unwrap(), "v");
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_a_link_is_followed_unless_it_is_another_users() {
    let file = CacheFile::new();
    let (launch, target) = (file.used_by(Launch::new()), file.directory.path().join("target"));
    symlink(&target, &file.path).unwrap();
    launch.clone().start().stop();
    fs::remove_file(&target).unwrap();
    lchown(&file.path, Some(1), None).unwrap();
    launch.assert_refused(71, "another user's symbolic link");
    assert!(!target.exists());
}

#[test]
fn a_tmpfs_that_is_too_small_is_an_error_at_start() {
    let file = CacheFile::new();
    let mount = r#"mount -t tmpfs -o size=1m none "$0" && exec "$@""#;
    let directory = file.directory.path().to_str().unwrap();
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, directory];
    file.used_by(Launch::new().wrapped(wrapper)).assert_refused(71, "cannot have the 4 MB of -m");
}

#[test]
fn a_file_of_the_last_release_is_served_at_its_own_size_and_at_another() {
    let sample: &[u8] = include_bytes!("../../src/store/tests/format-1.xz");
    let just_after_it_was_written = format!("{:+}", 1_800_000_005 - i64::from(unix_time()));
    for flags in ["-m 2", "-m 8"] {
        let file = CacheFile::new();
        io::copy(&mut XzReader::new(sample, false), &mut File::create(&file.path).unwrap())
            .unwrap();
        let launch = file.used_by(Launch::new()).flags(flags);
        let server = with_clock(&launch, &just_after_it_was_written).start();
        let (mut client, key) = (server.connect(), |number| format!("{number:020}"));
        for number in 0..3000 {
            let bytes = if number % 500 == 1 { 40_000 } else { number % 200 };
            let value: String = key(number).chars().cycle().take(bytes).collect();
            let is_deleted = number % 10 == 0 || number / 100 == 12;
            assert_eq!(client.get(&key(number)), (!is_deleted).then_some(value));
        }
        assert_eq!(fs::read(&file.path).unwrap()[8], 2);
    }
}
