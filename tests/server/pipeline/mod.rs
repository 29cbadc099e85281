//! Caches that follow real databases.

/// Makes a test of each function for each of these engines.
macro_rules! on {
    (@tests $name:ident [$($engine:ident),+]) => { $(on!(@test $name $engine);)+ };
    (@test $name:ident mariadb) => { #[test] fn mariadb() { super::$name($crate::pipeline::Engine::Mariadb) } };
    (@test $name:ident postgres) => { #[test] fn postgres() { super::$name($crate::pipeline::Engine::Postgres) } };
    (@test $name:ident mysql) => {
        #[test]
        #[ignore = "needs Oracle's MySQL; see scripts/test"]
        fn mysql() { super::$name($crate::pipeline::Engine::Mysql) }
    };
    (@test $name:ident new_postgres) => {
        #[test]
        #[ignore = "needs PostgreSQL 16 or later; see scripts/test"]
        fn new_postgres() { super::$name($crate::pipeline::Engine::NewPostgres) }
    };
    ($engines:tt $(fn $name:ident($engine:ident) $body:block)+) => {$(
        fn $name($engine: $crate::pipeline::Engine) $body

        mod $name {
            on!(@tests $name $engines);
        }
    )+};
}

mod binlog;
mod clusters;
mod connect;
mod delivery;
mod fence;
mod keys;
mod postgres;
mod regions;
mod relay;
mod start;

use tempfile::TempDir;

use crate::harness::database::{Database, Engine};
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
        database.sql(
            "CREATE TABLE users (id int PRIMARY KEY, email varchar(300), note text); CREATE TABLE beat (count int PRIMARY KEY); \
             INSERT INTO users VALUES (1, 'a', ''), (2, 'b', ''); INSERT INTO beat VALUES (0)",
        );
        if engine.is_postgres() {
            database.sql("ALTER TABLE users REPLICA IDENTITY FULL");
        }
        Self { database, state: TempDir::new().unwrap(), file: CacheFile::new() }
    }

    fn launch(&self, flags: &str) -> Launch {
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
            client.set("beat", "v");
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

fn store(client: &mut Client, keys: &str) {
    keys.split_whitespace().for_each(|key| client.set(key, "v"));
}

fn survivors(client: &mut Client, keys: &str) -> String {
    keys.split_whitespace().filter(|key| client.get(key).is_some()).collect::<Vec<_>>().join(" ")
}
