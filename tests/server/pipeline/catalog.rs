//! Changes that PostgreSQL's log does not show, and the advice on publishing.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::{Database, Engine, Rig, USERS, follow_advice, store, survivors};
use crate::harness::{Launch, wait_until};

const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, buyer int) PARTITION BY RANGE (id); \
    CREATE TABLE early PARTITION OF orders FOR VALUES FROM (0) TO (10)";

on! { [postgres, new_postgres]
    fn doing_what_it_advises_never_breaks_a_write(engine) {
        let database = Database::bare(engine, "wal_level=logical");
        let virtual_kind = if engine == Engine::NewPostgres { "VIRTUAL" } else { "STORED" };
        database.sql(&format!(
            "CREATE TABLE generated (id int PRIMARY KEY, email varchar(99) NOT NULL, twice int GENERATED ALWAYS AS (2 * id) {virtual_kind}); \
             CREATE TABLE nullable (id int PRIMARY KEY, email text, twice int GENERATED ALWAYS AS (2 * id) STORED); \
             CREATE TABLE listed (id int PRIMARY KEY, email varchar(99) NOT NULL, secret text); \
             CREATE TABLE unlisted (id int PRIMARY KEY, email varchar(99) NOT NULL); \
             CREATE PUBLICATION other FOR TABLE listed (id, email), unlisted (id); \
             CREATE TABLE parent (id int PRIMARY KEY, email text); CREATE TABLE kid () INHERITS (parent); \
             CREATE UNLOGGED TABLE keyless (id int, email text); \
             CREATE TABLE whole (id int, email text) PARTITION BY RANGE (id); CREATE TABLE piece PARTITION OF whole FOR VALUES FROM (0) TO (9); \
             CREATE TABLE keyed (id int PRIMARY KEY, email text) PARTITION BY RANGE (id); CREATE TABLE slice PARTITION OF keyed DEFAULT"
        ));
        let tables = ["generated", "nullable", "listed", "unlisted", "kid", "keyless", "whole", "slice"];
        let write = |email: &str| {
            for table in tables {
                database.sql(&format!("INSERT INTO {table} (id, email) VALUES (1, 'old'); UPDATE {table} SET email = '{email}'; DELETE FROM {table}"));
            }
        };
        let templates = tables.map(|it| format!("--invalidate {}={it}:{{email}}", it.replace("kid", "parent"))).join(" ");
        let state = tempfile::tempdir().unwrap();
        let launch = Launch::new().flags(&templates).flags("--delete-again off");
        let launch = launch.arguments(["--follow", &database.url(), "--state-dir", state.path().to_str().unwrap()]);
        let server = follow_advice(&launch, |advice| {
            for statement in advice.iter().flat_map(|line| line.statement.unwrap().split("; ")) {
                database.sql(statement);
                write("new");
            }
        });

        let (mut client, keys) = (server.connect(), tables.map(|it| format!("{it}:old {it}:new")).join(" "));
        store(&mut client, &format!("{keys} kid:other whole:other"));
        write("new");
        wait_until("they are gone", || survivors(&mut client, &keys).is_empty());
        assert_eq!(survivors(&mut client, "kid:other whole:other"), "kid:other whole:other");
        database.sql("CREATE TABLE later PARTITION OF whole DEFAULT; INSERT INTO whole VALUES (99, ''); DELETE FROM whole");
    }

    fn a_partition_that_lacks_its_roots_identity_for_a_moment_costs_the_prefix(engine) {
        let rig = Rig::new(engine);
        let full = "ALTER TABLE early REPLICA IDENTITY FULL";
        rig.database.sql(&format!(
            "{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL; {full}; INSERT INTO orders VALUES (1, 1), (2, NULL)"
        ));
        let server = rig.launch("--invalidate orders=user:{buyer} --invalidate orders=order:{id}").start();
        for write in ["UPDATE orders SET buyer = 2 WHERE id = 1", "DELETE FROM orders WHERE id = 1"] {
            let statements = format!("BEGIN; ALTER TABLE early REPLICA IDENTITY DEFAULT; {write}; {full}; COMMIT");
            rig.check(&server, &statements, "user:1 user:2 order:1", "order:2");
        }
        rig.check(&server, "UPDATE orders SET buyer = 2", "user:2", "user:1");
    }

    fn a_later_partition_or_child_that_hides_its_changes_suspends_the_keys_until_it_is_mended(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(&format!("{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL; ALTER TABLE early REPLICA IDENTITY FULL"));
        let (template, partition) = ("--invalidate orders=user:{buyer}", "TABLE late PARTITION OF orders DEFAULT");
        let fix = "ALTER TABLE public.late REPLICA IDENTITY FULL;";
        rig.check_suspension(template, &format!("CREATE {partition}"), fix, fix);
        let fix = "ALTER TABLE public.late SET LOGGED;";
        rig.check_suspension(template, "ALTER TABLE late SET UNLOGGED", fix, fix);
        rig.database.sql("DROP PUBLICATION lookaside; CREATE PUBLICATION lookaside FOR TABLE users, beat");
        let fix = "ALTER TABLE public.kid REPLICA IDENTITY FULL; ALTER PUBLICATION \"lookaside\" ADD TABLE ONLY public.kid;";
        rig.check_suspension(USERS, "CREATE TABLE kid () INHERITS (users)", fix, fix);
    }

    fn rows_that_come_or_read_otherwise_with_no_log_are_noticed(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(&format!(
            "{ORDERS}; CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN moods AS mood[]; ALTER TABLE users ADD feels moods, ADD at timestamp; \
             CREATE TABLE late (LIKE orders); ALTER TABLE late REPLICA IDENTITY FULL; INSERT INTO late VALUES (11, 1)"
        ));
        let server = rig.launch("--invalidate users=user:{id} --invalidate orders=user:{id}:order").start();
        for change in [
            "ALTER TABLE orders ATTACH PARTITION late DEFAULT",
            "CREATE TABLE middle (id int PRIMARY KEY, buyer int) PARTITION BY RANGE (id); CREATE TABLE piece PARTITION OF middle DEFAULT; \
             INSERT INTO middle VALUES (21, 1); ALTER TABLE orders ATTACH PARTITION middle FOR VALUES FROM (20) TO (30)",
            "BEGIN; CREATE TABLE last PARTITION OF orders FOR VALUES FROM (30) TO (40); INSERT INTO orders VALUES (31, 1); \
             ALTER TABLE last REPLICA IDENTITY FULL; COMMIT",
            "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
            "SET timezone = UTC; ALTER TABLE users ALTER at TYPE timestamptz",
            "BEGIN; ALTER TABLE users SET UNLOGGED; UPDATE users SET note = 'x'; ALTER TABLE users SET LOGGED; COMMIT",
        ] {
            let mut client = server.connect();
            rig.settle(&mut client);
            store(&mut client, "user:99 other");
            rig.database.sql(change);
            wait_until(change, || survivors(&mut client, "user:99 other") == "other");
        }
    }

    fn a_migration_that_changes_no_value_deletes_nothing_and_its_lock_holds_up_nothing(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(&format!(
            "{ORDERS}; CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE users ADD feels mood; CREATE TABLE witness (id int PRIMARY KEY, gone int); \
             DROP PUBLICATION lookaside; CREATE PUBLICATION lookaside FOR TABLE users, beat, orders, witness WITH (publish_via_partition_root)"
        ));
        let launch = rig.launch(USERS).flags("--invalidate orders=order:{id} --invalidate witness=witness:{id}");
        let (server, keys) = (launch.clone().start(), "user:1 email:a order:1");
        let migrations = "ALTER TABLE users ALTER note SET DEFAULT '', ALTER note SET NOT NULL, ALTER note SET STATISTICS 5; \
            GRANT SELECT (note) ON users TO cache; ALTER TABLE users ALTER email TYPE varchar(400); ALTER TABLE users ALTER email TYPE text; \
            ALTER TYPE mood ADD VALUE 'glad'; CREATE INDEX ON users (note); \
            CREATE TABLE middle PARTITION OF orders FOR VALUES FROM (10) TO (20); INSERT INTO orders VALUES (11, 1); \
            CREATE TABLE late (LIKE orders); ALTER TABLE orders ATTACH PARTITION late DEFAULT";
        rig.check(&server, migrations, "order:11", keys);
        server.stop();

        let mut migration = rig.database.client("app", "").stdin(Stdio::piped()).spawn().unwrap();
        migration.stdin.as_mut().unwrap().write_all(b"BEGIN; LOCK users;\n").unwrap();
        wait_until("it is locked", || !rig.database.sql("SELECT 1 FROM pg_locks WHERE mode = 'AccessExclusiveLock'").is_empty());
        let mut server = launch.start();
        rig.database.sql("ALTER TABLE witness DROP gone");
        server.await_ever("witness has lost or changed the column gone");
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), keys), keys);
        migration.wait().unwrap();
    }

    fn changes_outside_a_listed_tables_own_name_are_noticed(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(&format!(
            "{ORDERS}; CREATE SCHEMA inside; CREATE TABLE inside.things (id int PRIMARY KEY); DROP PUBLICATION lookaside; \
             CREATE PUBLICATION lookaside FOR TABLE beat, orders, early, TABLES IN SCHEMA inside WITH (publish_via_partition_root)"
        ));
        let server = rig.launch("--invalidate early=k:{id} --invalidate inside.things=k:{id}:thing").start();
        let away = "BEGIN; ALTER TABLE inside.things SET SCHEMA public; INSERT INTO things VALUES (1); ALTER TABLE things SET SCHEMA inside; COMMIT";
        for change in ["TRUNCATE early", away] {
            let mut client = server.connect();
            rig.settle(&mut client);
            store(&mut client, "k:99");
            rig.database.sql(change);
            wait_until(change, || client.get("k:99").is_none());
        }
    }

    fn a_crash_is_a_gap_since_a_commit_can_be_visible_before_it_is_on_disk(engine) {
        let mut rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        store(&mut client, "user:1 other");
        rig.database.end(Signal::SIGQUIT);
        rig.database.start();
        wait_until("it is counted", || client.stat("pipeline_gaps") > 0);
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, "user:1 other"), "other");
    }

    fn a_key_is_spelled_as_the_application_has_it_or_the_template_is_refused(engine) {
        let rig = Rig::new(engine);
        rig.database.sql(
            "CREATE EXTENSION citext; CREATE DOMAIN digest AS bytea; CREATE DOMAIN code AS char(5); CREATE DOMAIN short AS code; \
             CREATE TABLE kinds (id uuid, hash digest, code short, active bool, name citext, price numeric(9, 2), at timestamp); \
             ALTER TABLE kinds REPLICA IDENTITY FULL",
        );
        rig.launch("--invalidate kinds=k:{name}").assert_refused(78, "or {name:lower} if");
        rig.launch("--invalidate kinds=k:{price:hex}").assert_refused(78, "so write {price}");
        let fields = ["id:hex", "hash:hex", "code", "active", "name:lower", "price", "at"];
        let server = rig.launch(&fields.map(|field| format!("--invalidate kinds=k:{{{field}}}")).join(" ")).start();
        let id = "0192b3c4d5e64f708192a3b4c5d60000";
        let insert = format!("INSERT INTO kinds VALUES ('{id}', '\\x00ff', 'ab', true, 'Bob', 1.5, '2026-02-03 04:05:06')");
        rig.check(&server, &insert, &format!("k:{id} k:00ff k:ab k:t k:true k:True k:1 k:bob k:1.50 k:2026-02-03%2004:05:06"), "k:false");
    }
}

on! { [new_postgres]
    fn a_standby_that_takes_over_from_an_earlier_place_is_a_gap_although_it_has_the_slot(engine) {
        let mut rig = Rig::new(engine);
        let standby = rig.database.replica();
        let mut slot = standby.client("app", "SELECT pg_create_logical_replication_slot('lookaside', 'pgoutput')").stdout(Stdio::null()).spawn().unwrap();
        wait_until("it is made", || !rig.database.sql("SELECT pg_log_standby_snapshot()").is_empty() && slot.try_wait().unwrap().is_some());
        standby.sql("ALTER SYSTEM SET primary_conninfo = ''; SELECT pg_reload_conf()");
        wait_until("it is cut off", || rig.database.sql("SELECT 1 FROM pg_stat_replication").is_empty());
        let server = rig.launch(USERS).start();
        rig.check(&server, "UPDATE users SET note = 'lost' WHERE id = 1", "user:1", "user:2 other");
        server.stop();
        standby.sql(&format!("SELECT pg_promote(); UPDATE users SET note = 'skipped' WHERE id = 2; {}", rig.many_users(5000)));
        rig.database = standby;
        let mut server = rig.launch(USERS).start();
        server.await_ever("on a new timeline");
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), "user:2 other"), "other");
    }
}
