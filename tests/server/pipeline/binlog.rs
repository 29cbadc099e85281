use std::fs::File;

use nix::sys::signal::Signal;

use super::relay::{Mode, Relay};
use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::wait_until;

on! { [mariadb, mysql]
    fn values_read_as_a_select_shows_them_whatever_columns_come_before(engine) {
        let rig = Rig::new(engine);
        let is_mariadb = engine == Engine::Mariadb;
        let (uuid_type, packed) = if is_mariadb { ("uuid", "COMPRESSED") } else { ("binary(16)", "") };
        let uuid = "0192b3c4-d5e6-4f70-8192-a3b4c5d60000";
        let uuid_value = if is_mariadb { format!("'{uuid}'") } else { format!("uuid_to_bin('{uuid}')") };
        let columns = [
            ("year", "2026"), ("decimal(21,11)", "-1.5"), ("float", "1"), ("double", "1"), ("bit(9)", "3"), ("time(3)", "'1:1'"),
            ("datetime(6)", "now()"), ("timestamp(1) NULL", "now()"), ("set('a','b')", "'b'"), ("json", "'[1]'"), ("point", "point(1, 2)"),
            (&format!("text {packed}"), "repeat('z', 500)"), (&format!("varchar(300) {packed}"), "'z'"), ("char(200) CHARSET utf8mb4", "'z'"), ("int", "NULL"),
        ];
        let used = [
            ("bigint unsigned", "18446744073709551613", ""), ("mediumint", "-5", ""), ("tinyint unsigned", "200", ""),
            ("varchar(9) CHARSET latin1", "'É€'", ":exact"), ("text CHARSET utf8mb4", "'Ü'", ":lower:exact"), ("binary(3)", "'a'", ":hex"),
            ("enum('x','é') COLLATE latin1_bin", "'é'", ""), ("date", "'2026-02-03'", ""), (uuid_type, &uuid_value, ":uuid"),
        ];
        let all = || columns.into_iter().chain(used.map(|(kind, value, _)| (kind, value)));
        let definitions: Vec<_> = all().enumerate().map(|(index, (kind, _))| format!("c{index} {kind}")).collect();
        rig.database.sql(&format!("CREATE TABLE wide ({})", definitions.join(", ")));
        let templates: String = (columns.len()..).zip(used).map(|(index, (.., filter))| format!(" --invalidate wide=k:{{c{index}{filter}}}")).collect();
        let server = rig.launch(&templates).start();
        let insert = format!("INSERT INTO wide VALUES ({})", all().map(|(_, value)| value).collect::<Vec<_>>().join(", "));
        let keys = format!("k:18446744073709551613 k:-5 k:200 k:É€ k:ü k:610000 k:é k:2026-02-03 k:{uuid}");
        rig.check(&server, &insert, &keys, "k:other");
        let partial = if is_mariadb { "" } else { "SET binlog_row_value_options = PARTIAL_JSON; " };
        rig.check(&server, &format!("{partial}UPDATE wide SET c9 = json_replace(c9, '$[0]', 2), c16 = 7"), "k:-5 k:7", "k:other");
    }

    fn numbers_and_times_read_as_a_select_shows_them(engine) {
        let rig = Rig::new(engine);
        let columns = [
            ("decimal(20,0)", "12345678901234567890"), ("decimal(21,11)", "-1.5"), ("decimal(4,4)", "0.0012"), ("decimal(19,9)", "-1000000000.000000001"),
            ("datetime", "'2026-02-03 04:05:06'"), ("datetime(3)", "'1999-12-31 23:59:59.012'"), ("timestamp(6) NULL", "'2031-01-02 03:04:05.000006'"),
            ("time", "'-838:59:59'"), ("time(1)", "'-00:00:01.1'"), ("time(4)", "'12:00:00.0034'"), ("year", "1999"), ("int(5) zerofill", "42"),
            ("varchar(9) COLLATE cp932_bin", "'日本'"), ("varchar(9) COLLATE euckr_bin", "'한국'"),
        ];
        let definitions = columns.iter().enumerate().map(|(index, (kind, _))| format!("c{index} {kind}"));
        rig.database.sql(&format!("SET GLOBAL time_zone = '+02:00'; CREATE TABLE wide (bits bit(9), {})", Vec::from_iter(definitions).join(", ")));
        let templates: String = (0..columns.len()).map(|index| format!(" --invalidate wide=k:{{c{index}}}")).collect();
        rig.launch(&templates).assert_refused(78, "write {c6:exact} if the application's sessions are in UTC");
        rig.database.sql("SET GLOBAL time_zone = '+00:00'");
        let server = rig.launch(&templates).flags("--invalidate wide=k:{bits}").start();
        rig.database.sql(&format!("INSERT INTO wide VALUES (300, {})", columns.map(|(_, value)| value).join(", ")));
        let shown = rig.database.sql("SELECT * FROM wide").replace(' ', "%20");
        let keys: String = shown.split('\t').skip(1).map(|value| format!("k:{value} ")).collect();
        rig.check(&server, "DELETE FROM wide", &format!("{keys} k:300 k:42"), "k:7");
    }

    fn a_column_that_is_compared_loosely_is_refused_until_the_template_vouches_for_it(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE loose (email varchar(99) CHARSET utf8mb4, login varchar(99) CHARSET ascii, id binary(16))");
        rig.launch("--invalidate loose=e:{email}").assert_refused(78, "without case, so the row of bob could be cached under Bob");
        rig.launch("--invalidate loose=e:{email:lower}").assert_refused(78, "write {email:lower:exact} if");
        let server = rig.launch("--invalidate loose=e:{email:exact} --invalidate loose=l:{login:lower} --invalidate loose=u:{id:uuid}").start();
        let insert = "INSERT INTO loose VALUES ('Böb', 'Bob', unhex('1026baba6ccd780c95645b8c656024db'))";
        rig.check(&server, insert, "e:Böb l:bob u:6ccd780c-baba-1026-9564-5b8c656024db u:1026baba-6ccd-780c-9564-5b8c656024db", "e:bob");
    }

    fn what_a_session_logs_in_its_own_way_is_not_missed(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE plain (id int) ENGINE = MyISAM; CREATE TRIGGER t AFTER INSERT ON plain FOR EACH ROW SET @x = 1");
        let server = rig.launch(USERS).flags("--invalidate plain=plain:{id}").start();
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("SET binlog_row_image = MINIMAL; UPDATE users SET note = '1' WHERE id = 1", "user:1 email:a email:b", "user:2");
        check("INSERT INTO plain VALUES (1)", "plain:1", "plain:2");
        check("/* invalidate: k */ UPDATE users SET note = note", "", "k user:1");
        check("PREPARE p FROM '/* invalidate: k */ UPDATE users SET note = ?'; SET @v = '*/ /* invalidate: other */'; EXECUTE p USING @v", "k", "other");
        let (compress, elsewhere) = match engine {
            Engine::Mariadb => ("SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10", "SET gtid_domain_id = 7"),
            _ => ("SET GLOBAL binlog_transaction_compression = ON", "SET @x = 1 /*!80300 , gtid_next = 'AUTOMATIC:blue' */"),
        };
        rig.database.sql(compress);
        check("/* invalidate: k */ UPDATE users SET note = repeat('z', 999) WHERE id = 1", "k user:1", "user:2");
        check("TRUNCATE plain /* and long enough to be compressed */", "plain:2", "user:2");
        check(&format!("{elsewhere}; UPDATE users SET note = '3' WHERE id = 2"), "user:2", "user:1");
        check("SET GLOBAL binlog_checksum = NONE; UPDATE users SET note = '4' WHERE id = 2", "user:2", "user:1");
        check("SET binlog_format = STATEMENT; /* invalidate: k */ UPDATE users SET note = '2' WHERE id = 1", "k user:1 user:2 plain:1", "other");
        check("SET GLOBAL binlog_row_metadata = MINIMAL; UPDATE users SET note = '5' WHERE id = 2; SET GLOBAL binlog_row_metadata = FULL", "user:1 user:2", "other");
        server.stop();

        let server = rig.launch(USERS).start();
        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
        assert_eq!(["pipeline_keys", "pipeline_gaps"].map(|name| server.connect().stat(name)), [2, 0]);
    }

    fn a_prepared_transaction_deletes_at_its_commit_even_after_a_restart(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let prepare = |id: u32| format!("XA START 'x{id}', 'b'; DELETE FROM users WHERE id = {id}; XA END 'x{id}', 'b'; XA PREPARE 'x{id}', 'b'");
        [1, 2].into_iter().for_each(|id| rig.check(&server, &prepare(id), "", "user:1 user:2"));
        server.stop();
        let server = rig.launch(USERS).start();
        rig.check(&server, "XA ROLLBACK 'x2', 'b'; XA COMMIT 'x1', 'b'", "user:1", "user:2");
        rig.check(&server, "XA START 'y'; DELETE FROM users; XA END 'y'; XA COMMIT 'y' ONE PHASE", "user:2", "user:1");
    }

    fn a_checkpoint_holds_on_a_replica_and_a_second_reader_with_its_id_makes_no_gap(engine) {
        let rig = Rig::new(engine);
        let replica = rig.database.replica();
        let server = rig.launch(USERS).start();
        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2 other");
        store(&mut server.connect(), "user:1");
        server.stop();
        rig.database.sql("DELETE FROM users WHERE id = 2");
        wait_until("the replica has it", || replica.sql("SELECT count(*) FROM users") == "0");
        let url = format!("{}?server_id=77", replica.url());
        let mut server = rig.launch(USERS).following(&url).start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), "user:1 user:2 other"), "user:1 other");

        let state = tempfile::tempdir().unwrap();
        let rival = crate::harness::Launch::new().arguments(["--follow", &url, "--state-dir", state.path().to_str().unwrap()]).start();
        server.await_line("will keep trying");
        drop(rival);
        rig.check(&server, "INSERT INTO users VALUES (3, 'c', '')", "user:3", "user:1 other");
    }

    fn a_damaged_event_is_reported_and_in_the_end_taken_for_a_gap(engine) {
        let rig = Rig::new(engine);
        let relay = Relay::to(rig.database.address);
        let url = format!("{}?sslmode=disable", rig.database.url_at(relay.address));
        let mut server = rig.launch(USERS).flags("--templates-only").following(&url).start();
        let mut client = server.connect();
        store(&mut client, "email:unlucky other");
        relay.set(Mode::Damaging(b"unlucky"));
        rig.database.sql("INSERT INTO users VALUES (3, 'unlucky', '')");
        server.await_line("wrong checksum");
        server.await_line("a gap in the log");
        wait_until("its keys are gone", || survivors(&mut client, "email:unlucky other") == "other");
    }

    fn a_write_that_the_server_fails_to_log_is_one_gap_even_after_a_restart(engine) {
        let rig = Rig::new(engine);
        let mut server = rig.launch(USERS).flags("--templates-only").start();
        let mut client = server.connect();
        store(&mut client, "user:1 other");
        write_without_logging(&rig);
        wait_until("its keys are gone", || survivors(&mut client, "user:1 other") == "other");
        server.await_line("failed to log some changes");
        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
        assert_eq!(client.stat("pipeline_gaps"), 1);
        server.stop();

        let server = rig.launch(USERS).flags("--templates-only").start();
        let mut client = server.connect();
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, "user:2 other"), "user:2 other");
        server.stop();
        write_without_logging(&rig);
        rig.database.sql("XA START 'x'; DELETE FROM users; XA END 'x'; XA PREPARE 'x'; XA ROLLBACK 'x'");
        let server = rig.launch(USERS).flags("--templates-only").start();
        let mut client = server.connect();
        wait_until("its keys are gone", || survivors(&mut client, "user:2 other") == "other");
    }

    fn a_write_that_the_server_fails_to_log_is_not_lost_at_the_end_of_a_file(engine) {
        let mut rig = Rig::new(engine);
        write_without_logging(&rig);
        rig.database.sql("FLUSH BINARY LOGS");
        let launch = rig.launch(USERS).flags("--templates-only");
        let server = launch.clone().start();
        store(&mut server.connect(), "user:1 other");
        server.stop();
        write_without_logging(&rig);
        rig.database.sql("FLUSH BINARY LOGS; FLUSH BINARY LOGS");
        let server = launch.clone().start();
        let mut client = server.connect();
        wait_until("its keys are gone", || survivors(&mut client, "user:1 other") == "other");

        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
        write_without_logging(&rig);
        rig.database.restart_with("");
        wait_until("its keys are gone", || survivors(&mut client, "user:2 other") == "other");

        rig.check(&server, "INSERT INTO users VALUES (1, 'a', '')", "user:1", "user:2");
        server.stop();
        rig.database.restart_with("");
        let server = launch.start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), "user:2 other"), "user:2 other");
    }

    fn a_first_start_goes_past_a_write_that_the_server_failed_to_log(engine) {
        let rig = Rig::new(engine);
        write_without_logging(&rig);
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
    }
}

/// MyISAM cannot undo the rows, so the server logs an incident in their place.
fn write_without_logging(rig: &Rig) {
    rig.database.sql(
        "SET sql_log_bin = 0; CREATE TABLE IF NOT EXISTS plain (note text) ENGINE = MyISAM; \
         SET GLOBAL binlog_stmt_cache_size = 4096, GLOBAL max_binlog_stmt_cache_size = 4096",
    );
    let insert =
        "INSERT INTO plain SELECT repeat('x', 30000) FROM users, (SELECT 1 UNION SELECT 2) AS two";
    let errors = rig.database.client("app", insert).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&errors).contains("max_binlog_stmt_cache_size"));
}

#[test]
fn a_crash_of_a_server_that_syncs_is_a_gap_only_if_it_tears_a_commit_from_the_log() {
    const GTID_EVENT_BYTES: u64 = 42;
    let mut rig = Rig::new(Engine::Mariadb);
    rig.database.restart_with("sync-binlog=1 innodb-flush-log-at-trx-commit=1");
    let launch = rig.launch(USERS).flags("--templates-only");
    let mut server = launch.clone().start();
    for (file, kept_bytes) in [(2, None), (3, Some(25)), (4, Some(GTID_EVENT_BYTES))] {
        rig.check(&server, "UPDATE users SET email = uuid() WHERE id = 1", "user:1", "user:2");
        store(&mut server.connect(), "user:1 other");
        server.stop();

        let path = rig.database.data().join(format!("bin.{file:06}"));
        let log = File::options().write(true).open(path).unwrap();
        let start_of_commit = log.metadata().unwrap().len();
        rig.database.sql(&format!("UPDATE users SET email = '{file}' WHERE id = 2"));
        rig.database.sql("FLUSH LOCAL ENGINE LOGS");
        rig.database.end(Signal::SIGKILL);
        if let Some(bytes) = kept_bytes {
            log.set_len(start_of_commit + bytes).unwrap();
        }
        rig.database.start();
        let email = rig.database.sql("SELECT email FROM users WHERE id = 2");
        assert_eq!(email.trim(), file.to_string());

        server = launch.clone().start();
        let mut client = server.connect();
        rig.settle(&mut client);
        let kept = if kept_bytes.is_some() { "other" } else { "user:1 other" };
        assert_eq!(survivors(&mut client, "user:1 user:2 other"), kept, "{kept_bytes:?}");
    }
    rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
}

#[test]
fn a_server_that_falls_silent_before_its_first_event_is_noticed() {
    let mut rig = Rig::new(Engine::Mariadb);
    let relay = Relay::to(rig.database.address);
    let url = format!("{}?sslmode=disable", rig.database.url_at(relay.address));
    let mut server = rig.launch(USERS).following(&url).start();
    rig.settle(&mut server.connect());
    let first_event = b"\x04\0\0\0\0\0\0\0bin.";
    relay.set(Mode::SlowAt(first_event));
    rig.database.restart_with("");
    wait_until("it has asked", || rig.database.sql("SHOW PROCESSLIST").contains("Binlog Dump"));
    relay.set(Mode::Silent);
    server.await_line("silent for");
    relay.set(Mode::Open);
    rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
}

#[test]
fn a_column_that_would_be_misread_is_refused() {
    let rig = Rig::new(Engine::Mariadb);
    rig.database.sql(
        "CREATE TABLE files (id uuid); SET GLOBAL mysql56_temporal_format = OFF; \
         CREATE TABLE old (at datetime(3), id int)",
    );
    rig.launch("--invalidate files=file:{id:lower}").assert_refused(78, "{id:uuid}");
    rig.launch("--invalidate old=old:{id}").assert_refused(78, "ALTER TABLE `app`.`old` FORCE;");
    rig.database.sql("SET GLOBAL mysql56_temporal_format=ON; ALTER TABLE old FORCE");
    let server = rig.launch("--invalidate old=old:{id}").start();
    rig.check(&server, "INSERT INTO old VALUES (now(), 7)", "old:7", "old:8");
}
