use super::{Rig, USERS, store, survivors};
use crate::harness::wait_until;

on! { [postgres, new_postgres]
    fn old_values_come_from_the_identity_and_only_transactional_messages_count(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(
            "CREATE TABLE files (id uuid PRIMARY KEY, code char(5), hash bytea, body text); \
             ALTER TABLE files ALTER body SET STORAGE EXTERNAL; \
             CREATE TABLE posts (id int PRIMARY KEY, author int REFERENCES users ON DELETE CASCADE, body text); \
             ALTER TABLE files REPLICA IDENTITY FULL; INSERT INTO posts VALUES (7, 2, '')",
        );
        let templates = "--invalidate public.files=f:{id}:{code}:{hash:hex} --invalidate files=body:{body} --invalidate posts=post:{id}";
        let server = rig.launch(USERS).flags(templates).start();
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        let id = "0192b3c4-d5e6-4f70-8192-a3b4c5d60000";
        let key = format!("f:{id}:ab:00ff");
        check(&format!("INSERT INTO files VALUES ('{id}', 'ab', '\\x00ff', repeat('z', 9000))"), &key, "f:other");
        check("UPDATE files SET code = 'cd'", &key, "f:other body:other");
        check("UPDATE posts SET body = 'x'", "post:7", "post:8");
        check("DELETE FROM users WHERE id = 2", "user:2 post:7", "post:8");
        check("ALTER TABLE users REPLICA IDENTITY DEFAULT; UPDATE users SET email = 'new'", "user:1 email:a email:zz", "user:2");
        check("SELECT pg_logical_emit_message(false, 'invalidate', 'a'), pg_logical_emit_message(true, 'other', 'b')", "", "a b");
    }

    fn changes_that_the_log_leaves_out_are_noticed(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(
            "CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id); \
             CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10); CREATE TABLE late PARTITION OF events DEFAULT",
        );
        let server = rig.launch("--templates-only --invalidate events=event:{id}").start();
        rig.check(&server, "INSERT INTO events VALUES (1), (11)", "event:1 event:11", "event:2");
        let mut client = server.connect();
        let republish = "DROP PUBLICATION lookaside; DELETE FROM events; \
            CREATE PUBLICATION lookaside FOR ALL TABLES WITH (publish_via_partition_root)";
        for change in ["TRUNCATE early", "DROP TABLE early", republish] {
            store(&mut client, "event:2 other");
            rig.database.sql(change);
            wait_until("its keys are gone", || survivors(&mut client, "event:2 other") == "other");
        }
        rig.settle(&mut client);
    }

    fn values_that_an_alter_rewrites_within_their_type_are_noticed(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        store(&mut client, "user:1 other");
        rig.database.sql("ALTER TABLE users ALTER note TYPE text USING 'new'");
        wait_until("its keys are gone", || survivors(&mut client, "user:1 other") == "other");
    }

    fn a_deferrable_key_is_no_identity(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("CREATE TABLE ranks (id int PRIMARY KEY DEFERRABLE)");
        assert!(rig.launch("--invalidate ranks=rank:{id}").fail().1.contains("REPLICA IDENTITY FULL"));
    }

    fn a_row_that_the_server_cannot_send_is_a_gap(engine) {
        let rig = Rig::new(engine);
        let elsewhere = |statements| crate::harness::run_tool(&mut rig.database.client("", statements));
        elsewhere("DROP DATABASE app; CREATE DATABASE app ENCODING 'SQL_ASCII' TEMPLATE template0");
        rig.database.sql("CREATE TABLE beat (count int PRIMARY KEY, note text); CREATE PUBLICATION lookaside FOR ALL TABLES");
        let server = rig.launch("").start();
        let mut client = server.connect();
        store(&mut client, "beat");
        rig.database.sql("INSERT INTO beat VALUES (0, E'caf\\xe9')");
        wait_until("there is a gap", || client.stat("pipeline_gaps") == 1);
        wait_until("keys are served again", || {
            store(&mut client, "later");
            client.get("later").is_some()
        });
        assert_eq!(client.get("beat"), None);
    }

    fn so_is_one_on_which_a_filter_failed_but_not_a_cancelled_stream(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        let cancel = "SELECT pg_cancel_backend(active_pid) FROM pg_replication_slots";
        for _ in 0..5 {
            wait_until("it is cancelled", || rig.database.sql(cancel) == "t");
        }
        rig.settle(&mut client);
        assert_eq!(client.stat("pipeline_gaps"), 0);
        server.stop();

        rig.database.sql(
            "BEGIN; DROP PUBLICATION lookaside; CREATE PUBLICATION lookaside FOR TABLE beat, users WHERE (1 / id > 0); COMMIT; \
             INSERT INTO users VALUES (0, '', ''); ALTER PUBLICATION lookaside SET TABLE beat, users",
        );
        let server = rig.launch("").start();
        let mut client = server.connect();
        rig.settle(&mut client);
        assert_eq!(client.stat("pipeline_gaps"), 1);
    }

    fn an_idle_slot_holds_no_log_and_a_lost_one_is_a_gap(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let elsewhere = |statements| crate::harness::run_tool(&mut rig.database.client("", statements));
        let end = elsewhere("CREATE TABLE filler AS SELECT generate_series(1, 9999); SELECT pg_current_wal_flush_lsn()");
        let has_moved = format!("SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots", end.trim());
        wait_until("the slot moves on", || rig.database.sql(&has_moved) == "t");
        store(&mut server.connect(), "user:1");
        server.stop();

        elsewhere("ALTER SYSTEM SET max_slot_wal_keep_size = 0; SELECT pg_reload_conf()");
        let outrun = "DELETE FROM filler WHERE false; SELECT pg_switch_wal(); CHECKPOINT; SELECT wal_status FROM pg_replication_slots";
        wait_until("it is lost", || elsewhere(outrun).ends_with("lost\n"));
        elsewhere("ALTER SYSTEM RESET max_slot_wal_keep_size; SELECT pg_reload_conf()");
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        wait_until("its keys are gone", || client.get("user:1").is_none());
        assert_eq!(client.stat("pipeline_gaps"), 1);
    }
}
