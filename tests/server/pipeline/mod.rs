//! Caches that follow real databases.

/// Makes a test of each function for each of these engines.
macro_rules! on {
    (@tests $name:ident $attributes:tt [$($engine:ident),+]) => { $(on!(@test $name $attributes $engine);)+ };
    (@test $name:ident [$($attribute:meta)?] mariadb) => {
        #[test]
        $(#[$attribute])?
        fn mariadb() { super::$name($crate::pipeline::Engine::Mariadb) }
    };
    (@test $name:ident [$($attribute:meta)?] postgres) => {
        #[test]
        $(#[$attribute])?
        fn postgres() { super::$name($crate::pipeline::Engine::Postgres) }
    };
    (@test $name:ident $attributes:tt mysql) => {
        #[test]
        #[ignore = "needs Oracle's MySQL; see scripts/test"]
        fn mysql() { super::$name($crate::pipeline::Engine::Mysql) }
    };
    (@test $name:ident $attributes:tt new_postgres) => {
        #[test]
        #[ignore = "needs PostgreSQL 16 or later; see scripts/test"]
        fn new_postgres() { super::$name($crate::pipeline::Engine::NewPostgres) }
    };
    ($engines:tt $($(#[$attribute:meta])? fn $name:ident($engine:ident) $body:block)+) => {$(
        fn $name($engine: $crate::pipeline::Engine) $body

        mod $name {
            on!(@tests $name [$($attribute)?] $engines);
        }
    )+};
}

mod binlog;
mod catalog;
mod catch_up;
mod clusters;
mod connect;
mod defaults;
mod delivery;
mod fence;
mod followers;
mod keys;
mod lookups;
mod migrations;
mod postgres;
mod races;
mod regions;
mod relay;
mod several;
mod start;
mod templates;
mod unlogged;
mod why;
mod wildcards;

use tempfile::TempDir;

use crate::harness::database::{Database, Engine, PASSWORD};
use crate::harness::{CacheFile, Client, Launch, Server, wait_until};

const USERS: &str = "--invalidate app.users=user:{id} --invalidate users=email:{email}";

/// A database with the tables `users` and `beat`, and the files of a cache that follows it.
struct Rig {
    database: Database,
    state: TempDir,
    file: CacheFile,
}

impl Rig {
    fn new(engine: Engine) -> Self {
        let database = Database::new(engine);
        let text = engine.exact_text();
        database.sql(&format!(
            "CREATE TABLE users (id int PRIMARY KEY, email {text}, note text); CREATE TABLE beat (count int PRIMARY KEY); \
             INSERT INTO users VALUES (1, 'a', ''), (2, 'b', ''); INSERT INTO beat VALUES (0)",
        ));
        if engine.is_postgres() {
            database.sql("ALTER TABLE users REPLICA IDENTITY FULL");
        }
        Self { database, state: TempDir::new().unwrap(), file: CacheFile::new() }
    }

    /// With no repeats, so that a key which is stored after its delete stays.
    fn launch(&self, flags: &str) -> Launch {
        self.launch_with_repeats("--delete-again off").flags(flags)
    }

    fn launch_with_repeats(&self, flags: &str) -> Launch {
        let launch =
            self.file.used_by(Launch::new()).flags("--max-downtime 1h --invalidate beat=beat");
        launch
            .arguments([
                "--follow",
                &self.database.url(),
                "--state-dir",
                self.state.path().to_str().unwrap(),
            ])
            .flags(flags)
    }

    /// Returns once the cache has had the deletes of all that was committed before.
    fn settle(&self, client: &mut Client) {
        // The first beat may overtake deletes of its batch that another core owns.
        // The second is in a later batch, which leaves only once that one is answered.
        for _ in 0..2 {
            // It misses while the cache is behind, and a fill after a miss can be dropped.
            wait_until("the beat is served", || {
                client.set("beat", "v");
                client.get("beat").is_some()
            });
            self.database.sql("UPDATE beat SET count = count + 1");
            wait_until("the log has been followed", || client.get("beat").is_none());
        }
    }

    /// Stores both lists of keys, and checks that the statements delete just the first.
    #[track_caller]
    fn check(&self, server: &Server, statements: &str, deleted: &str, kept: &str) {
        let (mut client, keys) = (server.connect(), format!("{deleted} {kept}"));
        store(&mut client, &keys);
        self.database.sql(statements);
        self.settle(&mut client);
        assert_eq!(survivors(&mut client, &keys), kept, "{statements}");
    }

    /// For a write that leaves `user:1` stale, and that only its table's time shows.
    #[track_caller]
    fn await_unlogged(&self, server: &Server, write: &str) {
        let mut client = server.connect();
        store(&mut client, "user:1 other");
        // That time is in whole seconds, and one write may share its second with an earlier one.
        wait_until("its keys are gone", || {
            self.database.sql(write);
            survivors(&mut client, "user:1 other") == "other"
        });
    }

    /// After `fault`, `user:1` misses, even after a restart. After `fix`, what was stored meanwhile is gone.
    #[track_caller]
    fn check_suspension(&self, templates: &str, fault: &str, logged: &str, fix: &str) {
        let mut server = self.launch(templates).start();
        self.settle(&mut server.connect());
        self.database.sql(fault);
        server.await_ever(logged);
        server.stop();
        let mut server = self.launch(templates).start();
        server.await_ever("answering misses for the keys");
        let mut client = server.connect();
        wait_until("they are suspended", || client.stat("pipeline_suspended_rules") > 0);
        store(&mut client, "user:1 other");
        assert_eq!(survivors(&mut client, "user:1 other"), "other");

        self.database.sql(fix);
        wait_until("they are trusted", || client.stat("pipeline_suspended_rules") == 0);
        self.settle(&mut client);
        assert_eq!(survivors(&mut client, "user:1 other"), "other");
        wait_until("they are served", || {
            store(&mut client, "user:1");
            client.get("user:1").is_some()
        });
        server.stop();
    }

    /// The statement, with these keys named in this database's way.
    fn naming(&self, keys: &str, statement: &str) -> String {
        match self.database.engine.is_postgres() {
            true => {
                format!("SELECT pg_logical_emit_message(true, 'invalidate', '{keys}'); {statement}")
            }
            false => format!("/* invalidate: {keys} */ {statement}"),
        }
    }

    /// Adds users from 10 on.
    fn many_users(&self, count: u32) -> String {
        let series = match self.database.engine {
            Engine::Mariadb => format!("seq_10_to_{}", count + 9),
            Engine::Mysql => format!(
                "(WITH RECURSIVE s(seq) AS (SELECT 10 UNION ALL SELECT seq + 1 FROM s WHERE seq < {}) SELECT seq FROM s) s",
                count + 9
            ),
            _ => format!("generate_series(10, {}) seq", count + 9),
        };
        format!(
            "INSERT /*+ SET_VAR(cte_max_recursion_depth = 10000000) */ INTO users SELECT seq, concat(repeat('x', 200), seq), '' FROM {series}"
        )
    }
}

/// One line of a refusal to start.
struct Advice<'a> {
    statement: Option<&'a str>,
    /// For the server's file of settings.
    setting: Option<&'a str>,
}

/// Starts the server again and again, each time after `apply` has had all that it advised.
#[track_caller]
fn follow_advice(launch: &Launch, mut apply: impl FnMut(&[Advice])) -> Server {
    for _ in 0..3 {
        let log = match launch.clone().spawn().started_or_exit() {
            Ok(server) => return server,
            Err((code, log)) => {
                assert!(code == 78 && !log.contains(PASSWORD), "{log}");
                log
            }
        };
        let advice = log.lines().filter(|line| line.starts_with("  ")).map(|line| Advice {
            statement: line
                .split_once(" run ")
                .and_then(|(_, rest)| Some(rest.rsplit_once(';')?.0)),
            setting: line.split_once("put ").and_then(|(_, rest)| rest.split(' ').next()),
        });
        apply(&Vec::from_iter(advice));
    }
    launch.clone().start()
}

fn store(client: &mut Client, keys: &str) {
    // The first may be taken for the fill of an earlier miss, and dropped.
    keys.split_whitespace().flat_map(|key| [key; 2]).for_each(|key| client.set(key, "v"));
}

fn survivors(client: &mut Client, keys: &str) -> String {
    keys.split_whitespace().filter(|key| client.get(key).is_some()).collect::<Vec<_>>().join(" ")
}
