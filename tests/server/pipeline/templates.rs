//! Hashes, filters, prefixes and column limits.

use super::{Rig, store, survivors};
use crate::harness::database::Engine;
use crate::harness::{Deployment, Launch, Server, wait_until};

/// Django's `{% cache 500 sidebar user.id %}` for the users 1 and 2, up to version 6.0.
const FRAGMENTS: [&str; 2] = [
    ":1:template.cache.sidebar.3afcdbfeb6ecfbdd0ba628696e3cc163",
    ":1:template.cache.sidebar.247730f9d0d2eaad265a470e32aa0cdf",
];

/// The first of those from version 6.1 on.
const NEW_FRAGMENT: &str = ":1:template.cache.sidebar.6709aa7b0015b3f2257cda58f6ae8ed0";

pub fn invalidating(launch: Launch, templates: &[&str]) -> Launch {
    launch.arguments(templates.iter().flat_map(|template| ["--invalidate", template]))
}

on! { [mariadb, mysql, postgres]
    fn hashes_filters_and_prefixes_give_a_frameworks_keys(engine) {
        let rig = Rig::new(engine);
        let time = if engine.is_postgres() { "timestamptz" } else { "datetime(6)" };
        rig.database.sql(&format!("ALTER TABLE users ADD seen {time}"));
        let templates = [
            "users=:1:template.cache.sidebar.{md5({id}:)}",
            "users=:1:template.cache.sidebar.{md5({id:length}:{id},)}",
            "users=by/{email:lower:rails:default(nobody)}",
            "users=users/{id}-{seen:date(%Y%m%d%H%M%S%f)}",
            "users=search:{id}:*",
        ];
        invalidating(rig.launch(""), &["users=d:{id:date}"]).assert_refused(78, "id is neither a date nor a timestamp");
        let server = invalidating(rig.launch(""), &templates).start();
        let check = |statements: &str, deleted: &str, kept: &str| rig.check(&server, statements, deleted, kept);
        check("UPDATE users SET email = 'É %' WHERE id = 1", &format!("{} {NEW_FRAGMENT} by/a by/%C3%A9%20%25", FRAGMENTS[0]), FRAGMENTS[1]);
        check("UPDATE users SET email = NULL WHERE id = 1", "by/nobody search:1: search:1:a:b", "by/b search:10:a search:2:a");
        let zone = if engine.is_postgres() { "+00" } else { "" };
        check(&format!("UPDATE users SET seen = '2026-01-02 03:04:05.06{zone}' WHERE id = 2"), "users/2-20260102030405060000", "users/2-");
        let shortened = format!("by/{}:hash:{}", "y".repeat(209), "0".repeat(32));
        check("UPDATE users SET email = repeat('y', 300) WHERE id = 2", &shortened, "by/y");

        let mut reader = server.connect();
        assert_eq!(reader.get(FRAGMENTS[0]), None);
        rig.database.sql("UPDATE users SET note = 'x' WHERE id = 1");
        rig.settle(&mut server.connect());
        reader.set(FRAGMENTS[0], "late");
        assert_eq!(reader.get(FRAGMENTS[0]), None, "a hashed key is guarded");

        check(&rig.many_users(300).replace("users", "users (id, email, note)"), "search:10:a search:309:a search:2:a", "other");
        check("TRUNCATE users", FRAGMENTS[1], ":1:other");
    }

    fn a_template_with_columns_ignores_only_updates_that_are_seen_to_keep_them(engine) {
        let rig = Rig::new(engine);
        let long = if engine.is_postgres() { "ALTER note SET STORAGE EXTERNAL" } else { "MODIFY note longtext" };
        rig.database.sql(&format!("ALTER TABLE users ADD score float, ADD visits int DEFAULT 0, {long}"));
        invalidating(rig.launch(""), &["users(nope)=k"]).assert_refused(78, "there is no column \"nope\"");
        let mut server = invalidating(rig.launch(""), &["users(note, score)=card:{id}", "users(email)=emails"]).start();
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("UPDATE users SET visits = 1, note = note", "", "card:1 card:2 emails");
        check("UPDATE users SET score = 0.5 WHERE id = 1", "card:1", "card:2 emails");
        check("UPDATE users SET score = 0.25 WHERE id = 1", "card:1", "card:2 emails");
        check("UPDATE users SET email = NULL WHERE id = 1", "emails", "card:1");
        check("UPDATE users SET id = 3 WHERE id = 2", "card:2 card:3", "card:1 emails");
        check("INSERT INTO users (id) VALUES (4)", "card:4 emails", "card:1");
        check("DELETE FROM users WHERE id = 4", "card:4 emails", "card:1");
        check("UPDATE users SET note = repeat('x', 100000) WHERE id = 1", "card:1", "emails");
        check("UPDATE users SET visits = 2 WHERE id = 1", "", "card:1 emails");
        check("UPDATE users SET note = concat(repeat('x', 99999), 'y') WHERE id = 1", "card:1", "emails");

        let without_old_values = match engine.is_postgres() {
            true => "ALTER TABLE users REPLICA IDENTITY DEFAULT",
            false => "SET binlog_row_image = MINIMAL",
        };
        check(&format!("{without_old_values}; UPDATE users SET score = NULL WHERE id = 1"), "card:1 emails", "card:3");
        check(&format!("{without_old_values}; UPDATE users SET visits = 3 WHERE id = 1"), "card:1 emails", "card:3");
        if engine.is_postgres() {
            server.await_ever("every update of public.users counts for users(email)=emails");
        }
    }
}

#[test]
fn a_file_gives_the_same_templates_and_a_rows_prefix_is_deleted_on_memcached() {
    let (rig, memcached) = (Rig::new(Engine::Postgres), Server::memcached());
    let file = "invalidate.'users(email)' = ['search:{id}:*', 'h:{sha1(a {email})}']\npool.default.servers = ['$0']";
    let deployment = Deployment::new(file, &[&memcached]);
    let router = deployment.used_by(rig.launch("")).start();
    let mut client = router.connect();
    // The start deletes each template's prefix.
    client.check("catch_up 60000|", "OK|");
    wait_until("their keys are served", || {
        store(&mut client, "search:1:a");
        client.get("search:1:a").is_some()
    });
    let hashed = "h:7dbde93504122a707f849f2c12bdd9de71b41929";
    rig.check(&router, "UPDATE users SET note = 'x'", "", &format!("search:2:a {hashed}"));
    rig.check(
        &router,
        "UPDATE users SET email = 'c' WHERE id = 2",
        &format!("search:2:a {hashed}"),
        "search:1:a",
    );
    let mut backend = memcached.connect();
    wait_until("memcached has lost it", || {
        survivors(&mut backend, "search:1:a search:2:a") == "search:1:a"
    });
}
