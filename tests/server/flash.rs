//! `-o ext_path`. `differential.rs` compares every command on flash with memcached's in memory.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use crate::harness::{CacheFile, Client, FlashFile, Launch, UdpClient, wait_until};
use crate::takeover::replace;

/// About 24 MB, or six times the memory.
const KEYS: Range<usize> = 0..3000;

fn value(number: usize) -> String {
    format!("{number:07} ").repeat([125, 500, 12_500][number % 15 / 7])
}

fn fill(client: &mut Client, keys: Range<usize>) {
    for number in keys {
        let value = value(number);
        client.send(&format!("set k{number} 0 0 {} noreply|{value}|", value.len()));
    }
    client.check("mn|", "MN|");
}

/// Checks each value that is there, in gets of many keys.
fn count_kept(client: &mut Client, keys: Range<usize>) -> usize {
    let mut kept = 0;
    for numbers in Vec::from_iter(keys).chunks(50) {
        client.send(&format!(
            "get{}|",
            String::from_iter(numbers.iter().map(|it| format!(" k{it}")))
        ));
        while let Some(line) = client.line().strip_prefix("VALUE k") {
            assert!(client.line() == value(line.split(' ').next().unwrap().parse().unwrap()));
            kept += 1;
        }
    }
    kept
}

fn errors(client: &mut Client) -> u64 {
    client.stat("extstore_read_errors") + client.stat("extstore_write_errors")
}

on_both_drivers! {
    fn two_files_on_a_disk_hold_what_memory_cannot(launch) {
        let files = [(); 2].map(|()| FlashFile::within(env!("CARGO_TARGET_TMPDIR")));
        let launch = files[1].used_by(files[0].used_by(launch, "16M"), "24m:compact");
        let server = launch.flags("-m 4 -o ext_wbuf_size=16").start();
        let mut client = server.connect();
        fill(&mut client, KEYS);
        // A disk that other work stalls for a second may cost values.
        assert!(count_kept(&mut client, KEYS) == KEYS.len() || errors(&mut client) > 0);
        assert!(client.stat("get_extstore") > 0 && client.stat("badcrc_from_extstore") == 0);
        assert_eq!(client.stat("extstore_limit_maxbytes"), 40 << 20);
        assert!(server.has_logged("-o ext_wbuf_size") && server.has_logged("flash: 40 MB"));
        assert!(!server.stop().contains("cannot"));
        assert_eq!(fs::metadata(&files[0].path).unwrap().mode() & 0o777, 0o600);
    }

    fn a_damaged_or_shortened_file_gives_misses_and_the_cache_goes_on(launch) {
        let flash = FlashFile::new();
        let server = flash.used_by(launch, "40M").flags("-m 4").start();
        let mut client = server.connect();
        fill(&mut client, KEYS);
        client.demote_all(KEYS.len() as u64);
        let file = File::options().write(true).open(&flash.path).unwrap();
        (1..200).for_each(|step| file.write_all_at(b"!", step * 50_000).unwrap());
        let kept = count_kept(&mut client, KEYS);
        let damaged = client.stat("badcrc_from_extstore");
        assert!(damaged > 0 && kept + damaged as usize == KEYS.len());

        file.set_len(4096).unwrap();
        assert!(count_kept(&mut client, KEYS) < 500 && client.stat("extstore_read_errors") > 0);
        assert!((2980..3000).any(|number| client.ask(&format!("why k{number}|")).contains("unreadable")));
        fill(&mut client, 0..100);
        assert_eq!(count_kept(&mut client, 0..100), 100);
        assert!(server.stop().contains("cannot read"));
    }

    fn a_full_disk_counts_errors_and_the_cache_evicts_from_memory(launch) {
        let flash = FlashFile::new();
        let server = flash.used_by(launch, "40M").flags("-m 4").limit("--fsize=2000000").start();
        let mut client = server.connect();
        fill(&mut client, KEYS);
        assert!(client.stat("extstore_write_errors") > 0 && client.stat("evictions") > 0);
        assert!(count_kept(&mut client, KEYS) > 100 && client.get("k2999").is_some());
        assert_eq!(client.stat("badcrc_from_extstore"), 0);
    }

    fn the_values_outlast_a_stop_a_kill_a_takeover_and_a_resize(launch) {
        let (file, flash) = (CacheFile::new(), FlashFile::new());
        let launch = flash.used_by(file.used_by(launch), "64M");
        let mut server = launch.clone().start();
        for (round, end) in [600, 1200, 1800, 2400].into_iter().enumerate() {
            let mut client = server.connect();
            fill(&mut client, end - 600..end);
            client.demote_all(end as u64);
            let cas = client.ask("mg k0 c|");
            server = match round {
                0 => (server.stop(), launch.clone().start()).1,
                1 => (drop(server), launch.clone().start()).1,
                2 => replace(server, &launch),
                _ => replace(server, &launch.clone().flags("-m 32")),
            };
            let mut client = server.connect();
            assert_eq!((count_kept(&mut client, 0..end), client.ask("mg k0 c|")), (end, cas));
        }
    }
}

#[test]
fn a_kill_in_the_middle_of_writes_keeps_the_values_on_flash() {
    let (file, flash) = (CacheFile::new(), FlashFile::new());
    let launch = flash.used_by(file.used_by(Launch::new()), "64M");
    let mut server = launch.clone().start();
    fill(&mut server.connect(), 0..300);
    server.connect().demote_all(300);
    let writes =
        String::from_iter((0..5000).map(|key| format!("set {key} 0 0 1 noreply\r\nv\r\n")));
    for _ in 0..15 {
        let (client, rounds) = (server.connect(), AtomicUsize::new(0));
        thread::scope(|scope| {
            scope.spawn(|| {
                while client.socket().write_all(writes.as_bytes()).is_ok() {
                    rounds.fetch_add(1, Relaxed);
                }
            });
            wait_until("it is busy", || rounds.load(Relaxed) > 40);
            drop(server);
        });
        server = launch.clone().start();
    }
    // A kill costs the one bucket that was being written.
    assert!(count_kept(&mut server.connect(), 0..300) > 280);
}

#[test]
fn leases_expiry_counters_and_datagrams_work_on_flash() {
    let flash = FlashFile::new();
    let launch = flash.used_by(Launch::new(), "40M");
    let server =
        launch.flags("-U -1 --stale-seconds 600 -o ext_item_size=0,ext_recache_rate=0").start();
    let (mut client, value) = (server.connect(), format!("41{}", " ".repeat(98)));
    let keys = ["deleted", "counter", "expired", "p:1", "udp", "flushed"];
    keys.iter().for_each(|key| client.set(key, &value));
    client.demote_all(keys.len() as u64);

    assert_eq!(
        UdpClient::new(server.addresses("udp")[0]).ask("get udp|"),
        format!("VALUE udp 0 100|{value}|END|")
    );
    client.check(
        "incr counter 1|touch expired -1|delete-prefix p:|get expired p:1|",
        "42|TOUCHED|OK|END|",
    );
    client.check("delete deleted|get deleted|", "DELETED|END|");
    let lease = client.ask("lease-get deleted|");
    client.expect(&format!("{value}|END|"));
    let token = lease.split(' ').nth(2).unwrap();
    client.check(&format!("lease-set deleted {token} 0 0 1|v|"), "STORED|");
    client.check("mg flushed v|flush_all|mg flushed v|", &format!("VA 100|{value}|OK|EN|"));
    assert_eq!(client.stat("get_extstore"), 4);
}

#[test]
fn a_takeover_may_add_replace_or_remove_flash_and_keeps_what_is_in_memory() {
    let (file, [first, second]) = (CacheFile::new(), [(); 2].map(|()| FlashFile::new()));
    let plain = file.used_by(Launch::new());
    let mut server = plain.clone().start();
    server.connect().set("small", "v");
    for launch in [first.used_by(plain.clone(), "40M"), second.used_by(plain.clone(), "40M")] {
        server = replace(server, &launch);
        let mut client = server.connect();
        assert_eq!(client.stat("curr_items"), 1);
        fill(&mut client, 0..100);
        client.demote_all(100);
    }
    let server = replace(server, &plain);
    server.connect().check("get small k0|add k1 0 0 1|v|", "VALUE small 0 1|v|END|STORED|");
}

#[test]
fn a_file_that_is_foreign_or_in_use_is_refused_and_left_alone() {
    let flash = FlashFile::new();
    let launch = flash.used_by(Launch::new(), "40M");
    fs::write(&flash.path, "someone's data").unwrap();
    launch.clone().assert_refused(71, "is not a flash file");
    assert_eq!(fs::read(&flash.path).unwrap(), b"someone's data");

    let empty = File::create(&flash.path).unwrap();
    empty.set_len(50 << 20).unwrap();
    // As memcached locks its file.
    rustix::fs::fcntl_lock(&empty, rustix::fs::FlockOperation::LockExclusive).unwrap();
    launch.clone().assert_refused(71, "another process is using it");
    drop(empty);
    flash.used_by(launch.clone(), "40M").assert_refused(71, "named twice");
    let _server = launch.clone().start();
    assert_eq!(fs::metadata(&flash.path).unwrap().len(), 40 << 20);
    launch.clone().assert_refused(71, "another process is using it");
    CacheFile::new().used_by(launch).assert_refused(71, "another process is using it");
}

#[test]
fn a_bad_size_is_refused_before_any_file_is_made() {
    let flash = FlashFile::new();
    for (size, code, cause) in [
        ("1GB", 1, "a size in M, G or T"),
        ("0m", 64, "smaller than one extent"),
        ("8m", 64, "at least 16 MB"),
        ("1P", 64, "at most 64T"),
    ] {
        flash.used_by(Launch::new(), size).assert_refused(code, cause);
    }
    assert!(!flash.path.exists());
}
