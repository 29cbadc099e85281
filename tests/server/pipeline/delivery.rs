use std::fs;

use super::relay::{Mode, Relay};
use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::database::copy;
use crate::harness::{CacheFile, Deployment, Launch, Server, wait_until};

const KEYS: &str = "user:1 user:2 other";

#[track_caller]
fn check_after_gap(rig: &Rig, server: &mut Server, kept: &str) {
    let mut client = server.connect();
    wait_until("the gap is counted", || client.stat("pipeline_gaps") == 1);
    rig.settle(&mut client);
    assert_eq!(survivors(&mut client, KEYS), kept);
    server.await_ever("a gap in the log");
    rig.check(
        server,
        "UPDATE users SET note = concat(note, 'x') WHERE id = 1",
        "user:1",
        "user:2 other",
    );
}

on! { [mariadb, mysql, postgres]
    fn no_delete_is_lost_to_a_kill_a_restart_a_rotation_or_a_takeover(engine) {
        let mut rig = Rig::new(engine);
        let relay = Relay::to(rig.database.address);
        let launch = rig.launch(USERS).following(&format!("{}?sslmode=disable", rig.database.url_at(relay.address)));
        let server = launch.clone().start();
        let keys = "user:10 user:20009 user:1 user:2";
        store(&mut server.connect(), keys);
        relay.set(Mode::SilentAt(b"x1500"));
        rig.database.sql(&rig.many_users(20_000));
        wait_until("it is in the middle of the transaction", || relay.is_silent());
        drop(server);
        relay.set(Mode::Open);
        rig.database.sql(if engine.is_postgres() { "SELECT pg_switch_wal()" } else { "FLUSH BINARY LOGS" });
        rig.database.sql("DELETE FROM users WHERE id = 1");
        rig.database.stop();

        let server = launch.clone().start();
        let mut client = server.connect();
        assert_eq!(client.stat("pipeline_connected"), 0);
        rig.database.start();
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, keys), "user:2");

        rig.database.restart_with("");
        rig.check(&server, "DELETE FROM users WHERE id = 10", "user:10", "user:2");
        let successor = launch.flags("--takeover").start();
        rig.check(&successor, "DELETE FROM users WHERE id = 11", "user:11", "user:10 user:2");
        assert_eq!((server.exit().0, client.stat("pipeline_gaps"), client.stat("pipeline_keys")), (0, 0, 2));
    }

    fn a_server_that_works_through_its_log_in_silence_is_waited_for(engine) {
        let rig = Rig::new(engine);
        let relay = Relay::to(rig.database.address);
        let launch = rig.launch(USERS).following(&format!("{}?sslmode=disable", rig.database.url_at(relay.address)));
        let server = launch.clone().start();
        store(&mut server.connect(), "email:slowly other");
        server.stop();
        rig.database.sql("INSERT INTO users VALUES (3, 'slowly', '')");
        relay.set(Mode::SlowAt(b"slowly"));
        let server = launch.start();
        let mut client = server.connect();
        wait_until("its key is gone", || survivors(&mut client, "email:slowly other") == "other");
    }

    fn a_delete_whose_checkpoint_was_not_written_comes_again(engine) {
        let rig = Rig::new(engine);
        let mut server = rig.launch(USERS).start();
        let obstacle = rig.state.path().join("checkpoint.new");
        wait_until("it is in the way", || fs::create_dir(&obstacle).is_ok());
        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
        server.await_line("cannot write a checkpoint");
        store(&mut server.connect(), KEYS);
        drop(server);
        fs::remove_dir(obstacle).unwrap();
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), KEYS), "user:2 other");
    }

    fn a_lost_log_or_a_damaged_checkpoint_deletes_all_that_it_could_have_named(engine) {
        let rig = Rig::new(engine);
        let stop = |server: Server| {
            store(&mut server.connect(), KEYS);
            server.stop();
        };
        stop(rig.launch(USERS).start());
        rig.database.sql("UPDATE users SET note = 'missed' WHERE id = 1");
        if engine.is_postgres() {
            wait_until("it is free", || rig.database.sql("SELECT active FROM pg_replication_slots") == "f");
            rig.database.sql("SELECT pg_replication_slot_advance('lookaside', pg_current_wal_lsn())");
        } else {
            rig.database.sql("FLUSH BINARY LOGS");
            wait_until("it is purged", || rig.database.sql("PURGE BINARY LOGS TO 'bin.000002'; SHOW BINARY LOGS").starts_with("bin.000002"));
        }
        let mut server = rig.launch(USERS).flags("--templates-only").start();
        check_after_gap(&rig, &mut server, "other");

        stop(server);
        let path = rig.state.path().join("checkpoint");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("position", "positron")).unwrap();
        check_after_gap(&rig, &mut rig.launch(USERS).flags("--statement-keys").start(), "");
    }

    fn a_database_that_is_restored_from_a_backup_is_a_gap(engine) {
        let mut rig = Rig::new(engine);
        let mut server = rig.launch(USERS).flags("--templates-only").start();
        let (data, backup) = (rig.database.data(), rig.database.data().with_extension("backup"));
        rig.database.stop();
        copy(&data, &backup);
        rig.database.start();
        rig.check(&server, &rig.many_users(1000), "user:10", KEYS);
        rig.database.stop();
        fs::remove_dir_all(&data).and_then(|()| fs::rename(backup, data)).unwrap();
        rig.database.start();
        check_after_gap(&rig, &mut server, "other");
    }

    fn a_cache_that_is_too_far_behind_answers_misses_until_it_has_caught_up(engine) {
        let rig = Rig::new(engine);
        let relay = Relay::to(rig.database.address);
        let launch = rig.launch(USERS).flags("--templates-only --max-lag 300ms").following(&rig.database.url_at(relay.address));
        let mut server = launch.clone().start();
        let mut client = server.connect();
        store(&mut client, KEYS);
        wait_until("it is current", || survivors(&mut client, KEYS) == KEYS);
        relay.set(Mode::Silent);
        wait_until("it is behind", || survivors(&mut client, KEYS) == "other");
        client.check("lease-get user:1|mg user:2 v|", "LVALUE user:1 0 0 0||END|EN|");
        server.await_ever("answering misses for the keys beat email:* user:* until");
        server.await_ever("silent");
        assert!(client.stat("pipeline_lag_ms") > 300);
        server.stop();

        rig.database.sql("DELETE FROM users WHERE id = 1");
        relay.set(Mode::Open);
        let server = launch.flags("--max-lag 1h").start();
        let mut client = server.connect();
        wait_until("it has caught up", || {
            let seen = survivors(&mut client, "user:2 user:1");
            assert!(!seen.contains("user:1"));
            seen == "user:2"
        });
    }
}

#[test]
fn a_checkpoint_that_has_gone_missing_is_a_gap() {
    let rig = Rig::new(Engine::Mariadb);
    let server = rig.launch(USERS).start();
    rig.settle(&mut server.connect());
    store(&mut server.connect(), KEYS);
    server.stop();
    fs::remove_file(rig.state.path().join("checkpoint")).unwrap();
    check_after_gap(&rig, &mut rig.launch(USERS).start(), "other");
}

#[test]
fn a_warm_cache_that_begins_to_follow_doubts_what_it_has() {
    let first_attempts: [fn(&mut Rig); 4] = [
        |_| {},
        |rig| {
            let (_, log) = rig.launch(USERS).flags("--takeover -s /nonexistent/socket").fail();
            assert!(log.contains("has no checkpoint"), "{log}");
        },
        |rig| {
            let deployment = Deployment::new("pool.default.servers = ['local']", &[]);
            deployment.used_by(rig.launch(USERS)).flags("--takeover").start().stop();
        },
        // A rehearsal on another cache.
        |rig| {
            let warm = std::mem::replace(&mut rig.file, CacheFile::new());
            rig.launch(USERS).start().stop();
            rig.file = warm;
        },
    ];
    for first_attempt in first_attempts {
        let mut rig = Rig::new(Engine::Mariadb);
        let server = rig.file.used_by(Launch::new()).start();
        store(&mut server.connect(), KEYS);
        first_attempt(&mut rig);
        let launch = rig.launch(USERS).flags("--takeover --templates-only");
        let successor = launch.clone().start();
        let mut client = successor.connect();
        wait_until("its keys are gone", || survivors(&mut client, KEYS) == "other");

        rig.settle(&mut client);
        store(&mut client, KEYS);
        let _next = launch.start();
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, KEYS), KEYS);
    }
}

#[test]
fn a_warm_cache_doubts_the_keys_of_a_template_that_it_has_not_followed() {
    let rig = Rig::new(Engine::Mariadb);
    let mut server = rig.launch("--templates-only").start();
    let (mut client, keys) = (server.connect(), "user:1 email:a other");
    for (flags, kept) in [
        ("--templates-only --invalidate app.users=user:{id}", "email:a other"),
        (&format!("--templates-only {USERS}"), "user:1 other"),
        ("--templates-only", keys),
        (&format!("--templates-only {USERS}"), "other"),
        (USERS, keys),
        (&format!("--statement-keys {USERS}"), ""),
        (&format!("--statement-keys {USERS}"), keys),
    ] {
        store(&mut client, keys);
        let successor = rig.launch(flags).flags("--takeover").start();
        assert_eq!(std::mem::replace(&mut server, successor).exit().0, 0);
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, keys), kept, "{flags}");
    }
}

#[test]
fn caches_with_copies_of_one_directory_do_not_disconnect_each_other() {
    let mut rig = Rig::new(Engine::Mariadb);
    rig.launch(USERS).start().stop();
    let twin = tempfile::tempdir().unwrap();
    copy(&rig.state.path().join("."), twin.path());
    let first = rig.launch(USERS).start();
    let _firsts = (
        std::mem::replace(&mut rig.state, twin),
        std::mem::replace(&mut rig.file, CacheFile::new()),
    );
    let second = rig.launch(USERS).start();
    for server in [&first, &second, &first] {
        rig.settle(&mut server.connect());
    }
    for log in [first, second].map(Server::stop) {
        assert!(!log.contains("cannot follow"), "{log}");
    }
}

#[test]
fn a_successor_neither_shares_another_caches_directory_nor_trusts_its_lag() {
    let mut rig = Rig::new(Engine::Mariadb);
    let other = rig.launch(USERS).start();
    rig.settle(&mut other.connect());
    let _others_file = std::mem::replace(&mut rig.file, CacheFile::new());
    let server = rig.file.used_by(Launch::new()).start();
    let mut client = server.connect();
    store(&mut client, KEYS);
    let launch = rig.launch(USERS).flags("--takeover --max-lag 1h");
    assert!(launch.clone().fail().1.contains("another pipeline is using it"));

    other.stop();
    let relay = Relay::to(rig.database.address);
    relay.set(Mode::Silent);
    let successor = launch.following(&rig.database.url_at(relay.address)).start();
    wait_until("it has deleted both prefixes", || client.stat("cmd_delete_prefix") == 2);
    assert!(successor.has_logged("does not show that this cache has followed"));
    client.check("set user:1 0 0 1|v|get user:1|", "STORED|END|");
}

#[test]
fn a_successor_shares_no_directory_with_another_process_where_either_is_a_router() {
    let mut rig = Rig::new(Engine::Mariadb);
    let deployment = Deployment::new("pool.default.servers = ['local']", &[]);
    let in_role = |is_router, launch| if is_router { deployment.used_by(launch) } else { launch };
    for [holder, successor] in [[true, false], [false, true], [true, true]] {
        let holder = in_role(holder, rig.launch(USERS)).start();
        let _holders_file = std::mem::replace(&mut rig.file, CacheFile::new());
        let server = rig.file.used_by(Launch::new()).start();
        let (code, log) = in_role(successor, rig.launch(USERS)).flags("--takeover").fail();
        assert!(code == 71 && log.contains("is using it"), "{log}");
        holder.stop();
        server.stop();
    }
}

#[test]
fn an_empty_cache_that_begins_to_follow_voids_its_leases() {
    let rig = Rig::new(Engine::Mariadb);
    let server = rig.file.used_by(Launch::new()).flags("--lease-seconds 3600").start();
    let mut client = server.connect();
    let token = server.connect().ask("lease-get user:1|").split(' ').nth(2).unwrap().to_owned();
    let _successor = rig.launch(USERS).flags("--takeover --lease-seconds 3600").start();
    wait_until("it has deleted both prefixes", || client.stat("cmd_delete_prefix") == 2);
    rig.settle(&mut client);
    client.check(&format!("lease-set user:1 {token} 0 0 3|old|get user:1|"), "NOT_STORED|END|");
}
