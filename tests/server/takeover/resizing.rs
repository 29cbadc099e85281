//! Another `-m` or `-t`, in a takeover and in a restart.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::relay::{Relay, Step};
use super::{replace, under_traffic};
use crate::harness::{CacheFile, Client, Launch};

const KEYS: usize = 5000;

fn fill(client: &mut Client) {
    let sets: String = (0..KEYS).map(|key| format!("set k:{key} {key} 0 1 noreply|v|")).collect();
    client.check(&format!("{sets}mn|"), "MN|");
}

/// The flags, CAS value and value of each key.
fn contents(client: &mut Client) -> Vec<String> {
    client.send(&(0..KEYS).map(|key| format!("mg k:{key} k f c s|")).collect::<String>());
    (0..KEYS).map(|_| client.line()).collect()
}

fn assert_nothing_is_left_beside(file: &CacheFile) {
    assert_eq!(fs::read_dir(file.directory.path()).unwrap().count(), 2);
}

on_both_drivers! {
    fn resizes_under_traffic_apply_each_request_once(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch).flags("-U -1");
        under_traffic(launch.clone().start(), |mut server, await_progress| {
            for flags in ["-m 32", "-m 32 -t 5", "-m 6 -t 3", "-m 6", "-m 4"] {
                server = replace(server, &launch.clone().flags(flags));
                await_progress();
            }
            server
        });
        assert_nothing_is_left_beside(&file);
    }

    fn all_that_happens_during_the_copy_holds_after_it(launch) {
        let file = CacheFile::new();
        let launch = file.used_by(launch);
        let old = launch.clone().start();
        let mut client = old.connect();
        fill(&mut client);
        let mut token = |key| {
            let token = client.ask(&format!("lease-get {key}|")).split(' ').nth(2).unwrap().to_owned();
            client.expect("|END|");
            token
        };
        let (good, void) = (token("good"), token("void"));

        let (new, mut relay) = Relay::up_to(Step::Ready, &file, &launch.flags("-m 48 -t 3"));
        client.check("delete k:1|delete-prefix k:2|delete void 100|", "DELETED|OK|NOT_FOUND|");
        client.check("set k:3 0 0 3|new|touch k:4 -1|append k:5 0 0 1|w|", "STORED|TOUCHED|STORED|");
        let before = contents(&mut client);
        relay.deliver();
        relay.collect();
        relay.deliver();
        let new = new.started();
        drop(relay);

        assert_eq!((old.exit().0, client.stat("pid"), client.stat("shards")), (0, new.pid().into(), 3));
        assert!(contents(&mut client) == before);
        client.check(&format!("lease-set good {good} 0 0 1|v|"), "STORED|");
        client.check(&format!("lease-set void {void} 0 0 1|v|add void 0 0 1|v|"), "NOT_STORED|NOT_STORED|");
    }
}

#[test]
fn a_restart_keeps_the_items_at_any_size() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let server = launch.clone().start();
    fill(&mut server.connect());
    let before = contents(&mut server.connect());
    drop(server.stop());
    for (megabytes, threads) in [(32, 2), (32, 1), (2, 7)] {
        let server = launch.clone().flags(&format!("-m {megabytes} -t {threads}")).start();
        let mut client = server.connect();
        assert_eq!(
            (client.stat("limit_maxbytes"), client.stat("started_warm")),
            (megabytes << 20, 1)
        );
        assert!(contents(&mut client) == before);
        assert_eq!(fs::metadata(&file.path).unwrap().len(), megabytes << 20);
        assert_nothing_is_left_beside(&file);
        server.stop();
    }
    let server = launch.flags("--max-downtime 0").start();
    assert_eq!(server.connect().stat("curr_items"), 0);
}

#[test]
fn a_resize_that_dies_at_any_step_leaves_the_old_process_and_no_file() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let mut old = launch.clone().start();
    let mut client = old.connect();
    client.set("k", "v");
    for step in Step::ALL {
        drop(Relay::up_to(step, &file, &launch.clone().flags("-m 8")));
        old.await_line("a takeover failed");
        assert_eq!(client.get("k").unwrap(), "v");
        assert_nothing_is_left_beside(&file);
    }
}

#[test]
fn a_resize_whose_predecessor_dies_has_its_last_deletes() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new());
    let old = launch.clone().start();
    fill(&mut old.connect());
    let (new, relay) = Relay::up_to(Step::Ready, &file, &launch.flags("-m 8"));
    old.connect().check("delete k:1|delete-prefix k:2|", "DELETED|OK|");
    drop((old, relay));
    let new = new.started();
    new.connect().check("get k:1 k:20|", "END|");
    if new.has_logged("; 0 of") {
        assert_eq!(new.connect().get("k:3").unwrap(), "v");
    }
}

#[test]
fn a_copy_that_a_killed_process_left_is_removed() {
    let file = CacheFile::new();
    fs::write(file.path.with_extension("lookaside-copy-x"), "items").unwrap();
    let _server = file.used_by(Launch::new()).start();
    assert_nothing_is_left_beside(&file);
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_a_user_who_cannot_replace_the_file_starts_cold() {
    let file = CacheFile::new();
    fs::set_permissions(file.directory.path(), Permissions::from_mode(0o755)).unwrap();
    let launch = file.used_by(Launch::new()).flags("-u nobody");
    launch.clone().start().stop();
    let server = launch.flags("-m 8").start();
    assert!(server.has_logged("starting cold") && server.has_logged("Permission denied"));
}
