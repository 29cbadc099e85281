//! Templates that look up dependent rows.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use super::fence::hold_and_release;
use super::templates::invalidating;
use super::{Rig, store, survivors};
use crate::harness::database::Engine;
use crate::harness::{Deployment, Launch, wait_until};

const PAGES: [&str; 2] =
    ["users=page:{id} FROM SELECT id FROM posts WHERE author = {id}", "posts=page:{id}"];

/// User 1 has the posts 1 and 2, and user 2 has post 3.
fn blog(engine: Engine) -> Rig {
    let rig = Rig::new(engine);
    rig.database.sql(&format!(
        "CREATE TABLE posts (id int PRIMARY KEY, author int, email {}); CREATE INDEX by_author ON posts (author); \
         INSERT INTO posts VALUES (1, 1, 'a'), (2, 1, 'x'' OR ''1''=''1'), (3, 2, NULL)",
        engine.exact_text()
    ));
    if engine.is_postgres() {
        rig.database.sql("GRANT SELECT ON posts TO cache");
    }
    rig
}

on! { [mariadb, mysql, postgres]
    fn a_lookup_deletes_the_keys_of_dependent_rows_even_if_they_have_moved(engine) {
        let rig = blog(engine);
        let refused = |templates: &[&str], cause| invalidating(rig.launch(""), templates).assert_refused(78, cause);
        refused(&PAGES[..1], "needs another template for the same keys, such as posts=page:{id}");
        refused(&[PAGES[0], "posts(email)=page:{id}"], "the lookup reads author");
        refused(&["users=page:{nope} FROM SELECT id FROM posts", PAGES[1]], "its lookup fails");

        let by_email = ["users(email)=mail:{md5({id})}:* FROM SELECT id FROM posts WHERE email = {email}", "posts=mail:*"];
        let server = invalidating(rig.launch(""), &[PAGES, by_email].concat()).start();
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("UPDATE users SET note = 'x' WHERE id = 1", "page:1 page:2", "page:3 page:9");
        // The hashes are those of 1 and 2.
        let (first, second) = ("mail:c4ca4238a0b923820dcc509a6f75849b:a", "mail:c81e728d9d4c2f636f067f89cc14862c:a");
        check("UPDATE users SET email = 'x'' OR ''1''=''1' WHERE id = 2", second, first);
        check("UPDATE users SET email = NULL WHERE id = 1", first, second);
        check("BEGIN; UPDATE users SET note = 'y' WHERE id = 1; UPDATE posts SET author = 9 WHERE id = 1; COMMIT", "page:1 page:2", "page:3");

        let mut client = server.connect();
        store(&mut client, "page:1 page:2 page:3");
        server.freeze();
        rig.database.sql("UPDATE users SET note = 'z' WHERE id = 1; DELETE FROM posts WHERE id = 2");
        server.signal(Signal::SIGCONT);
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, "page:1 page:2 page:3"), "page:1 page:3");

        if engine.is_postgres() {
            rig.database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'cache' AND query LIKE '%AS found%'");
        }
        check("DELETE FROM users WHERE id = 2", "page:3", "page:1");
        store(&mut client, "page:1 page:3");
        rig.database.sql("UPDATE posts SET author = 1 WHERE id = 3");
        client.check("catch_up 60000|", "OK|");
        store(&mut client, "page:3");
        rig.database.sql("UPDATE users SET note = 'w' WHERE id = 1");
        client.check("catch_up 60000|", "OK|");
        assert_eq!(survivors(&mut client, "page:1 page:3"), "page:1");

        let statements = client.stat("pipeline_lookups");
        check(&rig.many_users(150), "", "page:1");
        assert_eq!(client.stat("pipeline_lookups") - statements, 4, "two statements for each template");
        assert_eq!(client.stat("pipeline_lookup_fallbacks"), 0);
    }

    fn a_lookup_that_overflows_fails_or_takes_too_long_deletes_its_prefix(engine) {
        let rig = blog(engine);
        let (sleep, function) = match engine.is_postgres() {
            true => ("pg_sleep(30) IS NULL", "CREATE FUNCTION bump() RETURNS int SECURITY DEFINER AS 'UPDATE beat SET count = -9 RETURNING 1' LANGUAGE sql"),
            false => ("sleep(30)", "SET GLOBAL log_bin_trust_function_creators = 1; GRANT EXECUTE ON app.* TO cache;\n\
                DELIMITER //\nCREATE FUNCTION bump() RETURNS int BEGIN UPDATE beat SET count = -9; RETURN 1; END//"),
        };
        rig.database.sql(function);
        let slow = format!("users(note)=slow:{{id}} FROM SELECT id FROM posts WHERE CASE WHEN length({{note}}) = 4 + 0 * id THEN {sleep} ELSE false END");
        let writing = "posts(email)=bump:{id} FROM SELECT bump() AS id";
        let mut templates = vec![PAGES[0], PAGES[1], &slow, "posts=slow:{id}"];
        // PostgreSQL finds out that a function writes only when it is called.
        match engine.is_postgres() {
            true => templates.push(writing),
            false => invalidating(rig.launch(""), &[writing]).assert_refused(78, "READ ONLY"),
        }
        let mut server = invalidating(rig.launch(""), &templates).start();
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("UPDATE users SET note = 'x' WHERE id = 2", "page:3", "page:0 slow:0");
        check("UPDATE users SET note = 'slow' WHERE id = 2", "page:3 slow:0", "page:0");
        check("UPDATE posts SET email = 'b' WHERE id = 1", if engine.is_postgres() { "bump:0" } else { "" }, "page:0");
        assert_eq!(rig.database.sql("SELECT count(*) FROM beat WHERE count < 0"), "0");
        check(&rig.many_users(1001), "page:0", "other");
        let posts = rig.many_users(10_001).replace("users", "posts").replace("concat(repeat('x', 200), seq)", "1");
        check(&posts, "page:10", "page:0");
        check("UPDATE users SET note = 'x' WHERE id = 1", "page:0", "other");
        for cause in ["has failed: ", "is needed for too many rows", "finds too many rows"] {
            server.await_ever(cause);
        }
    }

    fn a_lookup_waits_until_it_can_see_its_commit(engine) {
        let rig = Rig::new(engine);
        rig.database.sql("GRANT SELECT ON users TO cache; CREATE TABLE edits (id int PRIMARY KEY)");
        let by_note = "edits=note:{note} FROM SELECT note FROM users WHERE id = {id}";
        // This template names other keys, so that only the lookup can delete the new note's.
        let mut server = invalidating(rig.launch(""), &[by_note, "users=note:{id}"]).start();
        let ([hold, release], mut client) = (hold_and_release(engine), server.connect());
        store(&mut client, "note:new note:other");
        rig.database.sql(hold);
        let edit = "BEGIN; INSERT INTO edits VALUES (1); UPDATE users SET note = 'new' WHERE id = 1; COMMIT";
        let mut writer = rig.database.client("app", edit).spawn().unwrap();
        server.await_line("logged but not visible");
        rig.database.sql(release);
        assert!(writer.wait().unwrap().success());
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, "note:new note:other"), "note:other");
    }

    fn a_lookup_spells_each_type_as_the_log_does(engine) {
        let rig = Rig::new(engine);
        let uuid = "6ccd780c-baba-1026-9564-5b8c656024db";
        let columns: &[_] = match engine {
            Engine::Postgres | Engine::NewPostgres => &[
                ("bigint", "9007199254740993", "", "9007199254740993"), ("bytea", r"'\x00ff27'", ":hex", "00ff27"),
                ("uuid", &format!("'{uuid}'"), ":hex", &uuid.replace('-', "")), ("char(5)", "'é b'", "", "é%20b"),
                ("timestamptz", "'2026-01-02 03:04:05+01'", ":date(%H)", "02"), ("boolean", "true", "", "True"),
            ],
            _ => &[
                ("bigint unsigned", "18446744073709551613", "", "18446744073709551613"), ("varbinary(5)", "x'00ff27'", ":hex", "00ff27"),
                (if engine == Engine::Mariadb { "uuid" } else { "char(36)" }, &format!("'{uuid}'"), ":uuid", uuid),
                (if engine == Engine::Mariadb { "uuid" } else { "binary(16)" }, &format!("x'{}'", uuid.replace('-', "")), ":hex", &uuid.replace('-', "")),
                ("varchar(5) CHARSET latin1", "'é b'", ":exact", "é%20b"), ("int(4) zerofill", "7", "", "0007"), ("bit(8)", "5", "", "5"),
                ("datetime(3)", "'2026-01-02 03:04:05.06'", "", "2026-01-02%2003:04:05.060"), ("decimal(5,2)", "-1.5", "", "-1.50"),
                ("enum('a','b')", "'b'", ":exact", "b"), ("year", "2026", "", "2026"),
            ],
        };
        let list = |part: &dyn Fn(usize) -> String, comma| Vec::from_iter((0..columns.len()).map(part)).join(comma);
        let (types, values) = (list(&|it| format!("c{it} {}", columns[it].0), ","), list(&|it| columns[it].1.into(), ","));
        rig.database.sql(&format!(
            "CREATE TABLE one (id int PRIMARY KEY, {types}); CREATE TABLE many (id int PRIMARY KEY, {types}); \
             INSERT INTO many VALUES (1, {values}); GRANT SELECT ON many TO cache"
        ));
        if engine.is_postgres() {
            rig.database.sql("ALTER TABLE one REPLICA IDENTITY FULL");
        }
        let templates = list(&|it| format!("one=k{it}:{{c{it}{}}} FROM SELECT * FROM many WHERE c{it} = {{c{it}}}", columns[it].2), "\n");
        let server = invalidating(rig.launch("--invalidate many=k*"), &Vec::from_iter(templates.lines())).start();
        let keys = list(&|it| format!("k{it}:{}", columns[it].3), " ");
        rig.check(&server, &format!("INSERT INTO one VALUES (1, {values})"), &keys, "k0:1");
        assert_eq!(server.connect().stat("pipeline_lookup_fallbacks"), 0);
    }
}

#[test]
fn a_cascade_and_an_xa_transaction_reach_a_lookups_keys() {
    let rig = blog(Engine::Mariadb);
    rig.database.sql(
        "CREATE TABLE accounts (id int PRIMARY KEY); INSERT INTO accounts VALUES (1), (2); \
         ALTER TABLE users ADD FOREIGN KEY (id) REFERENCES accounts (id) ON DELETE CASCADE",
    );
    let server = invalidating(rig.launch(""), &PAGES).start();
    rig.check(&server, "DELETE FROM accounts WHERE id = 1", "page:1 page:2", "page:3");
    let xa = "XA START 'x'; UPDATE users SET note = 'x'; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'";
    rig.check(&server, xa, "page:3", "other");
}

#[test]
fn a_lookup_works_from_a_file_and_in_a_dry_run_and_no_policy_hides_its_rows() {
    let (rig, cache) = (blog(Engine::Postgres), Launch::new().start());
    let file = "pool.default.servers = ['$0']\n[invalidate]\n'post*' = ['page:{id}']\n\
        users = ['''page:{id} FROM\n  SELECT id FROM posts\n  WHERE author = {id}''']";
    let deployment = Deployment::new(file, &[&cache]);
    let router = deployment.used_by(rig.launch("")).start();
    rig.settle(&mut router.connect());

    let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside"));
    command.args(["--dry-run", "--follow", &rig.database.url()]);
    command.args(PAGES.iter().flat_map(|template| ["--invalidate", template]));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("following")));
    rig.check(&router, "UPDATE users SET note = 'x' WHERE id = 2", "page:3", "page:1");
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(line.unwrap().unwrap(), "delete page:3");

    rig.database.sql("ALTER TABLE posts ENABLE ROW LEVEL SECURITY");
    let mut client = router.connect();
    wait_until("its keys miss", || client.stat("pipeline_suspended_rules") == 1);
}
