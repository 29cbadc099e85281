//! Changes that the log of MariaDB or MySQL does not show.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;

use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::wait_until;

const KEYS: &str = "user:1 user:2 other";

on! { [mariadb, mysql]
    fn a_cascade_deletes_single_keys_where_the_parent_gives_them_and_else_a_prefix(engine) {
        let mut rig = Rig::new(engine);
        if engine == Engine::Mysql {
            rig.database.restart_with("loose-innodb-native-foreign-keys=ON");
        }
        rig.database.sql(
            "CREATE TABLE orders (id int PRIMARY KEY, buyer int, FOREIGN KEY (buyer) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE); \
             CREATE TABLE items (id int PRIMARY KEY, sale int, FOREIGN KEY (sale) REFERENCES orders (id) ON DELETE CASCADE); \
             CREATE TABLE notes (id int PRIMARY KEY, author int); \
             INSERT INTO orders VALUES (7, 1), (8, 2); INSERT INTO items VALUES (70, 7), (80, 8)",
        );
        let templates = "--invalidate orders=orders_of:{buyer} --invalidate items=items_of:{sale} --invalidate notes=note:{id}";
        let mut server = rig.launch(templates).start();
        server.await_ever("so each such change deletes the keys items_of:*");
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("UPDATE users SET note = 'x'", "", "orders_of:1 items_of:7");
        check("UPDATE users SET id = 3 WHERE id = 1", "orders_of:1 orders_of:3", "orders_of:2 items_of:7");
        check("DELETE FROM orders WHERE id = 8", "orders_of:2 items_of:8", "orders_of:3 items_of:7");
        check("DELETE FROM users WHERE id = 3", "orders_of:3 items_of:7 items_of:9", "orders_of:2 note:5");

        let mut client = server.connect();
        let earlier = client.stat("cmd_delete_prefix");
        rig.database.sql(&rig.many_users(300));
        rig.database.sql(&String::from_iter((10..310).map(|id| format!("DELETE FROM users WHERE id = {id};"))));
        rig.settle(&mut client);
        assert!(client.stat("cmd_delete_prefix") - earlier < 60);

        rig.database.sql("INSERT INTO notes VALUES (5, 2); ALTER TABLE notes ADD FOREIGN KEY (author) REFERENCES users (id) ON DELETE SET NULL");
        server.await_ever("`notes` has gained or lost a foreign key");
        wait_until("they are served", || { store(&mut client, "note:5"); client.get("note:5").is_some() });
        rig.check(&server, "DELETE FROM users WHERE id = 2", "note:5", "other");

        rig.database.sql("INSERT INTO users VALUES (4, '', ''); RENAME TABLE users TO accounts");
        server.await_ever("`orders` has gained or lost a foreign key");
        wait_until("they are served", || { store(&mut client, "orders_of:4"); client.get("orders_of:4").is_some() });
        rig.check(&server, "DELETE FROM accounts WHERE id = 4", "orders_of:4", "other");
    }

    fn a_write_that_no_log_has_is_noticed_by_its_tables_time(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE front (id int); CREATE TRIGGER t AFTER INSERT ON front FOR EACH ROW UPDATE users SET note = NEW.id");
        let mut server = rig.launch(USERS).start();
        if engine == Engine::Mariadb {
            rig.await_unlogged(&server, "UPDATE beat SET count = count + 1; SET sql_log_bin = 0; UPDATE users SET note = uuid()");
        }
        let by_trigger = "SET binlog_format = STATEMENT; INSERT INTO front VALUES (connection_id())";
        rig.await_unlogged(&server, by_trigger);
        server.await_ever("`users` has changed, and the log does not show how");

        store(&mut server.connect(), KEYS);
        server.stop();
        rig.database.sql(by_trigger);
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), KEYS), "other");
    }

    fn a_filter_on_the_log_is_refused_or_else_noticed(engine) {
        let mut rig = Rig::new(engine);
        rig.database.sql("CREATE USER blind IDENTIFIED BY 's3cret'; GRANT REPLICATION SLAVE ON *.* TO blind; GRANT SELECT ON app.* TO blind");
        rig.database.restart_with("binlog-do-db=elsewhere");
        rig.launch(USERS).assert_refused(78, "binlog_do_db or binlog_ignore_db keeps changes out");
        let server = rig.launch(USERS).following(&rig.database.url().replace("cache:", "blind:")).start();
        assert!(server.has_logged("GRANT REPLICATION CLIENT ON *.* TO `blind`@`%`;"));
        rig.await_unlogged(&server, "UPDATE users SET note = uuid()");
    }

    fn a_setting_that_goes_wrong_suspends_the_keys_until_it_is_mended(engine) {
        let rig = Rig::new(engine);
        rig.check_suspension(USERS, "SET GLOBAL binlog_format = MIXED", "binlog_format is MIXED", "SET GLOBAL binlog_format = ROW");
        let altered = "ALTER TABLE users MODIFY id double";
        rig.check_suspension(USERS, altered, "id is double", "ALTER TABLE users MODIFY id int");
    }

    fn a_crash_is_a_gap_unless_each_commit_is_synced(engine) {
        let mut rig = Rig::new(engine);
        for (settings, kept) in [("", "other"), ("sync-binlog=1 innodb-flush-log-at-trx-commit=1", KEYS)] {
            rig.database.restart_with(settings);
            let server = rig.launch(USERS).start();
            let mut client = server.connect();
            rig.settle(&mut client);
            store(&mut client, KEYS);
            rig.database.sql("FLUSH LOCAL ENGINE LOGS");
            rig.database.end(Signal::SIGKILL);
            rig.database.start();
            rig.settle(&mut client);
            assert_eq!(survivors(&mut client, KEYS), kept);
            server.stop();
        }
    }

    fn a_log_that_is_reset_and_grows_past_its_old_length_is_a_gap(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        store(&mut server.connect(), KEYS);
        server.stop();
        rig.database.sql("UPDATE users SET note = 'missed'");
        // A file is known by its name and the second in which it was begun.
        let second = || rig.database.sql("SELECT UNIX_TIMESTAMP()");
        let first = second();
        wait_until("the second is over", || second() != first);
        let is_reset = |statement| rig.database.client("", statement).output().unwrap().status.success();
        assert!(is_reset("RESET MASTER") || is_reset("RESET BINARY LOGS AND GTIDS"));
        rig.database.sql(&"UPDATE beat SET count = count + 1;".repeat(100));
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), KEYS), "other");
    }

    fn rows_that_come_without_their_statement_cost_the_keys_that_it_may_have_named(engine) {
        let rig = Rig::new(engine);
        let name = if engine == Engine::Mariadb { "binlog_annotate_row_events" } else { "binlog_rows_query_log_events" };
        let write = format!("SET {name} = OFF; /* invalidate: feed:9 */ UPDATE users SET note = uuid() WHERE id = 1");
        for (flags, deleted, kept) in [("", "user:1", "user:2 other"), ("--statement-keys", "feed:9", "")] {
            let mut server = rig.launch(USERS).flags(flags).start();
            rig.check(&server, &write, deleted, kept);
            server.await_ever("rows are logged without their statement");
            server.stop();
        }
    }

    fn a_partition_that_is_reorganized_may_lose_rows(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE parts (id int) PARTITION BY LIST (id) (PARTITION p VALUES IN (1, 2)); INSERT INTO parts VALUES (1), (2)");
        let server = rig.launch("--invalidate parts=part:{id}").start();
        rig.check(&server, "ALTER TABLE parts REORGANIZE PARTITION p INTO (PARTITION q VALUES IN (1))", "part:2", "other");
    }

    fn a_migration_that_changes_no_value_deletes_nothing(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE witness (id int, gone int); CREATE INDEX by_email ON users (email)");
        let mut server = rig.launch(USERS).flags("--invalidate witness=witness:{id}").start();
        let migrations = "ALTER TABLE users DROP INDEX by_email; ALTER TABLE users ADD age int DEFAULT 0 NOT NULL; \
            ALTER TABLE users ALTER COLUMN age DROP DEFAULT; ALTER TABLE users MODIFY email varchar(400) COLLATE utf8mb4_bin; \
            ALTER TABLE users ADD COLUMN nick varchar(10); ALTER TABLE users MODIFY nick varchar(20); \
            ALTER TABLE users MODIFY id bigint; OPTIMIZE TABLE users; CREATE TABLE sums (count int); \
            SET binlog_format = STATEMENT; REPLACE INTO sums SELECT count(*) FROM users; DO sleep(2)";
        rig.check(&server, migrations, "", "user:1 email:a");
        rig.database.sql("SET sql_log_bin = 0; ALTER TABLE witness DROP gone");
        server.await_line("`witness` has lost or changed the column `gone`");
        assert_eq!(survivors(&mut server.connect(), "user:1 email:a"), "user:1 email:a");
    }
}

on! { [mysql]
    fn a_dump_that_is_loaded_is_a_gap(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        store(&mut client, KEYS);
        rig.database.sql("SET sql_log_bin = 0; SET GLOBAL gtid_purged = '+aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:1-9'");
        wait_until("it is counted", || client.stat("pipeline_gaps") == 1);
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, KEYS), "other");
    }
}

#[test]
fn a_primary_that_becomes_a_replica_and_logs_no_updates_is_not_trusted() {
    let mut rig = Rig::new(Engine::Mariadb);
    rig.database.restart_with("log-slave-updates=OFF");
    let (other, mut server) = (rig.database.replica(), rig.launch(USERS).start());
    let mut client = server.connect();
    store(&mut client, KEYS);
    other.sql("STOP REPLICA");
    let (host, port) = (other.address.ip(), other.address.port());
    rig.database.sql(&format!(
        "CHANGE MASTER TO master_host='{host}', master_port={port}, master_user='cache', \
         master_password='s3cret', master_use_gtid=current_pos; START REPLICA"
    ));
    server.await_line("log_slave_updates is OFF");
    wait_until("its keys miss", || survivors(&mut client, KEYS) == "other");
}

#[test]
fn damage_in_the_file_that_is_being_written_is_a_gap_and_stops_nothing() {
    let rig = Rig::new(Engine::Mariadb);
    let server = rig.launch(USERS).start();
    rig.settle(&mut server.connect());
    store(&mut server.connect(), KEYS);
    server.stop();
    let log = File::options().write(true).open(rig.database.data().join("bin.000001")).unwrap();
    let start_of_commit = log.metadata().unwrap().len();
    rig.database.sql("UPDATE users SET note = 'lost'; UPDATE beat SET count = count + 1");
    log.write_all_at(&[0xff; 20], start_of_commit).unwrap();
    for kept in ["other", "user:2 other"] {
        let server = rig.launch(USERS).start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), KEYS), kept);
        rig.check(&server, "UPDATE users SET note = uuid() WHERE id = 1", "user:1", "user:2");
        server.stop();
    }
}
