use std::fs::{self, File};
use std::process::Child;

use super::{Database, Engine, Rig, USERS};
use crate::harness::{CacheFile, wait_until};

/// Statements that have commits wait for a replica that is not there, and go on.
pub fn hold_and_release(engine: Engine) -> [&'static str; 2] {
    match engine {
        Engine::Mariadb => [
            "SET GLOBAL max_binlog_size = 4096, GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, \
             GLOBAL rpl_semi_sync_master_timeout = 600000, GLOBAL rpl_semi_sync_master_enabled = ON",
            "SET GLOBAL rpl_semi_sync_master_enabled = OFF",
        ],
        Engine::Mysql => [
            "FLUSH BINARY LOGS; INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'; \
             SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = ON",
            "SET GLOBAL rpl_semi_sync_source_enabled = OFF",
        ],
        _ => [
            "ALTER SYSTEM SET synchronous_standby_names = 'absent'; SELECT pg_reload_conf(); CHECKPOINT; CHECKPOINT",
            "ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()",
        ],
    }
}

/// A commit is logged, and held. Meanwhile a reader fills any miss.
fn leaves_a_stale_value(engine: Engine, sabotage: &str) -> bool {
    let rig = Rig::new(engine);
    let mut server =
        rig.launch(USERS).wrapped([&format!("LOOKASIDE_SABOTAGE={sabotage}")[..]]).start();
    let (database, mut client) = (&rig.database, server.connect());
    let [hold, release] = hold_and_release(engine);
    client.set("user:1", "a");
    database.sql(hold);
    // It also fills a file of MariaDB's log, whose rotation shows a place that is not yet visible.
    let update = "UPDATE users SET email = 'new', note = repeat('x', 5000) WHERE id = 1";
    let mut writer = database.client("app", update).spawn().unwrap();
    match sabotage {
        "" => server.await_line("logged but not visible"),
        _ => wait_until("it is deleted", || client.get("user:1").is_none()),
    }
    if client.get("user:1").is_none() {
        client.set("user:1", &database.sql("SELECT email FROM users WHERE id = 1"));
    }
    database.sql(release);
    assert!(writer.wait().unwrap().success());
    rig.settle(&mut client);
    client.get("user:1").is_some_and(|email| email != "new")
}

on! { [mariadb, mysql, postgres, new_postgres]
    fn no_delete_comes_before_its_data(engine) {
        assert!(!leaves_a_stale_value(engine, ""));
    }

    #[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
    fn without_the_barrier_one_does(engine) {
        assert!(leaves_a_stale_value(engine, "barrier"));
    }
}

/// Returns a writer whose commit MariaDB has logged, and holds.
fn held_writer(database: &Database) -> Child {
    let logged = || database.sql("SELECT @@gtid_binlog_pos");
    let before = logged();
    let update = "UPDATE users SET email = uuid(), note = repeat('x', 5000) WHERE id = 1";
    let writer = database.client("app", update).spawn().unwrap();
    wait_until("it is logged", || logged() != before);
    writer
}

#[test]
fn a_first_start_waits_for_the_commits_that_it_will_not_read() {
    let rig = Rig::new(Engine::Mariadb);
    let (database, [hold, release]) = (&rig.database, hold_and_release(Engine::Mariadb));
    database.sql(hold);
    let mut writer = held_writer(database);
    let mut server = rig.launch(USERS).spawn();
    server.await_line("logged but not visible");
    assert!(!rig.state.path().join("checkpoint").exists());
    database.sql(release);
    assert!(writer.wait().unwrap().success());
    rig.check(&server.started(), "DELETE FROM users WHERE id = 1", "user:1", "user:2");
}

#[test]
fn a_start_at_the_end_does_not_skip_a_commit_that_is_being_synced() {
    let mut rig = Rig::new(Engine::Mariadb);
    rig.database.restart_on_slow_disk("sync-binlog=1");
    for is_gap in [false, true] {
        if is_gap {
            fs::write(rig.state.path().join("checkpoint"), "damaged").unwrap();
        }
        let log = File::open(rig.database.data().join("bin.000002")).unwrap();
        log.lock().unwrap();
        let mut writer = held_writer(&rig.database);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        if is_gap {
            wait_until("the gap is deleted", || client.get("user:2").is_none());
        }
        client.set("user:1", "old");
        assert!(writer.try_wait().unwrap().is_none());
        drop(log);
        assert!(writer.wait().unwrap().success());
        rig.settle(&mut client);
        assert_eq!(client.get("user:1"), None, "is_gap: {is_gap}");
        client.set("user:2", "v");
        server.stop();
    }
}

/// Under a `max_allowed_packet` of 64K, MariaDB can then name no GTIDs later in that file.
fn log_a_large_event(database: &Database) {
    database.sql("UPDATE users SET note = repeat('x', 60000) WHERE id = 2");
    database.sql("UPDATE users SET email = 'both images' WHERE id = 2");
    let status = database.sql("SHOW MASTER STATUS");
    let place: Vec<_> = status.split_whitespace().collect();
    let gtids = database.sql(&format!("SELECT BINLOG_GTID_POS('{}', {})", place[0], place[1]));
    assert_eq!(gtids, "NULL");
}

#[test]
fn a_start_after_a_large_event_does_not_wait_for_an_idle_database() {
    let mut rig = Rig::new(Engine::Mariadb);
    rig.database.restart_with("max-allowed-packet=64K");
    log_a_large_event(&rig.database);
    for last in [
        "CREATE TABLE plain (id int) ENGINE = MyISAM",
        "INSERT INTO plain VALUES (1)",
        "SET gtid_domain_id = 7, server_id = 9; INSERT INTO plain VALUES (2)",
        "SET gtid_seq_no = 100; UPDATE beat SET count = 100; \
         SET gtid_seq_no = 50; UPDATE beat SET count = 101; \
         SET gtid_domain_id = 7; UPDATE beat SET count = 102; \
         SET gtid_domain_id = 0, gtid_seq_no = 51; UPDATE beat SET count = 103",
    ] {
        rig.database.sql(last);
        let server = rig.launch(USERS).start();
        rig.check(&server, "UPDATE users SET email = uuid() WHERE id = 1", "user:1", "user:2");
        server.stop();
        (rig.state, rig.file) = (tempfile::tempdir().unwrap(), CacheFile::new());
    }
}

#[test]
fn a_start_waits_for_the_sync_if_the_log_has_an_event_larger_than_a_packet() {
    let mut rig = Rig::new(Engine::Mariadb);
    rig.database.restart_on_slow_disk("sync-binlog=1 max-allowed-packet=64K");
    log_a_large_event(&rig.database);
    let checkpoint = rig.state.path().join("checkpoint");
    for is_gap in [false, true] {
        if is_gap {
            fs::write(&checkpoint, "damaged").unwrap();
        }
        let log = File::open(rig.database.data().join("bin.000002")).unwrap();
        log.lock().unwrap();
        let mut writer = held_writer(&rig.database);
        let mut server = rig.launch(USERS).spawn();
        if is_gap {
            server = server.started();
        }
        if !server.has_logged("to sync its log") {
            server.await_line("to sync its log");
        }
        match is_gap {
            true => server.connect().set("user:1", "old"),
            false => assert!(!checkpoint.exists()),
        }
        drop(log);
        assert!(writer.wait().unwrap().success());
        if !is_gap {
            server = server.started();
        }
        let mut client = server.connect();
        rig.settle(&mut client);
        assert_eq!(client.get("user:1"), None);
        rig.check(&server, "UPDATE users SET email = uuid() WHERE id = 1", "user:1", "user:2");
        server.stop();
    }
}

on! { [mariadb, mysql, new_postgres]
    fn a_replica_gives_deletes_only_as_it_applies_them(engine) {
        let rig = Rig::new(engine);
        let replica = rig.database.replica();
        let mut server = rig.launch(USERS).following(&replica.url()).spawn();
        let [pause, resume] = if engine.is_postgres() {
            server.await_line("making the slot");
            let is_made = "SELECT count(confirmed_flush_lsn) FROM pg_replication_slots";
            wait_until("it is made", || !rig.database.sql("SELECT pg_log_standby_snapshot()").is_empty() && replica.sql(is_made) == "1");
            ["SELECT pg_wal_replay_pause()", "SELECT pg_wal_replay_resume()"]
        } else {
            ["STOP REPLICA SQL_THREAD", "START REPLICA SQL_THREAD"]
        };
        let server = server.started();
        let mut client = server.connect();
        replica.sql(pause);
        wait_until("it is paused", || !engine.is_postgres() || replica.sql("SELECT pg_get_wal_replay_pause_state()") == "paused");
        super::store(&mut client, "user:1 named");
        rig.database.sql(&rig.naming("named", "UPDATE users SET email = 'new' WHERE id = 1"));
        assert_eq!(replica.sql("SELECT email FROM users WHERE id = 1"), "a");
        assert_eq!(super::survivors(&mut client, "user:1 named"), "user:1 named");
        replica.sql(resume);
        wait_until("they are deleted", || super::survivors(&mut client, "user:1 named").is_empty());
        assert_eq!(replica.sql("SELECT email FROM users WHERE id = 1"), "new");
    }
}
