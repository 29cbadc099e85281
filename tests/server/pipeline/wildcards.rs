//! Templates whose table is a wildcard.

use super::templates::invalidating;
use super::{Rig, store, survivors};
use crate::harness::database::Engine;
use crate::harness::wait_until;

const BLOG: [&str; 2] = ["blog_*=tag:{@table}", "blog_*=row:{@table}:{id}"];

fn blog(engine: Engine) -> Rig {
    let rig = Rig::new(engine);
    rig.database.sql(
        "CREATE TABLE blog_post (id int PRIMARY KEY); CREATE TABLE blog_word (word int PRIMARY KEY); \
         CREATE TABLE blogs (id int PRIMARY KEY); CREATE VIEW blog_view AS SELECT * FROM blog_post",
    );
    rig
}

on! { [mariadb, mysql, postgres]
    fn a_wildcard_follows_each_table_that_matches_now_or_later(engine) {
        let rig = blog(engine);
        invalidating(rig.launch(""), &["blog_*=k:{nope}"]).assert_refused(78, "there is no column \"nope\"");
        let launch = invalidating(rig.launch("--invalidate shop_*=shop"), &BLOG);
        let mut server = launch.clone().start();
        server.await_ever("blog_word has no column \"id\"");
        server.await_ever("no table matches shop_*=shop yet");
        let check = |statements: &str, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("INSERT INTO blog_post VALUES (1)", "tag:blog_post row:blog_post:1", "tag:blog_word row:blog_post:2");
        check("INSERT INTO blog_word VALUES (1)", "tag:blog_word row:blog_word:9", "tag:blog_post row:blog_post:1");
        check("INSERT INTO blogs VALUES (1)", "", "tag:blogs tag:blog_post shop");
        // No inspection can see this table.
        let brief = "CREATE TABLE shop_cart (id int PRIMARY KEY); INSERT INTO shop_cart VALUES (1); DROP TABLE shop_cart";
        check(&if engine.is_postgres() { format!("BEGIN; {brief}; COMMIT") } else { brief.into() }, "shop", "tag:blog_post");

        let mut client = server.connect();
        for (change, keys) in [
            ("ALTER TABLE blogs RENAME TO blog_list", "tag:blog_list row:blog_list:1"),
            ("DROP TABLE blog_word", "tag:blog_word row:blog_word:1"),
        ] {
            let all = format!("{keys} tag:blog_post row:blog_post:1");
            store(&mut client, &all);
            rig.database.sql(change);
            wait_until("its keys are gone", || survivors(&mut client, &all) == "tag:blog_post row:blog_post:1");
        }
        server.stop();
        rig.database.sql("CREATE TABLE blog_late (id int PRIMARY KEY); INSERT INTO blog_late VALUES (1)");
        let server = launch.start();
        let mut client = server.connect();
        rig.settle(&mut client);
        assert_eq!(survivors(&mut client, "tag:blog_post row:blog_post:1"), "tag:blog_post row:blog_post:1");
        rig.check(&server, "DELETE FROM blog_late", "tag:blog_late row:blog_late:1", "row:blog_late:2 tag:blog_post");
        rig.check(&server, "TRUNCATE blog_post", "tag:blog_post row:blog_post:9", "tag:blog_late row:blog_late:9");
    }
}

#[test]
fn a_wildcard_sees_cascades_and_unlogged_writes_and_needs_the_whole_database() {
    let rig = blog(Engine::Mariadb);
    rig.database.sql(
        "ALTER TABLE blog_post ADD FOREIGN KEY (id) REFERENCES users (id) ON DELETE CASCADE; \
         INSERT INTO blog_post VALUES (1); CREATE DATABASE shop; CREATE TABLE shop.a (id int); GRANT SELECT ON shop.a TO cache",
    );
    rig.launch("--invalidate shop.*=k").assert_refused(78, "run GRANT SELECT ON `shop`.* TO");
    let server = invalidating(rig.launch(""), &BLOG).start();
    let deleted = "tag:blog_post row:blog_post:1";
    rig.check(&server, "DELETE FROM users WHERE id = 1", deleted, "tag:blog_word row:blog_post:2");

    let (mut client, mut word) = (server.connect(), 0);
    store(&mut client, "tag:blog_word row:blog_post:9");
    // The logged changes of one table do not vouch for another.
    wait_until("its keys are gone", || {
        word += 1;
        rig.database.sql(&format!(
            "REPLACE INTO blog_post VALUES (2); DELETE FROM blog_post; SET sql_log_bin = 0; INSERT INTO blog_word VALUES ({word})"
        ));
        survivors(&mut client, "tag:blog_word row:blog_post:9") == "row:blog_post:9"
    });
}

#[test]
fn a_wildcard_names_a_partitions_root_and_misses_while_a_new_table_is_unpublished() {
    let rig = blog(Engine::Postgres);
    rig.database.sql(
        "CREATE TABLE blog_hit (id int PRIMARY KEY) PARTITION BY HASH (id); \
         CREATE TABLE blog_hit_0 PARTITION OF blog_hit FOR VALUES WITH (MODULUS 1, REMAINDER 0); \
         CREATE SCHEMA other; CREATE TABLE other.blog_post (id int PRIMARY KEY)",
    );
    let mut server = invalidating(rig.launch(""), &BLOG).start();
    rig.check(
        &server,
        "INSERT INTO blog_hit VALUES (1)",
        "tag:blog_hit row:blog_hit:1",
        "tag:blog_hit_0",
    );
    rig.check(&server, "INSERT INTO other.blog_post VALUES (1)", "", "tag:blog_post");
    rig.database.sql("CREATE UNLOGGED TABLE blog_draft (id int PRIMARY KEY)");
    server.await_ever("ALTER TABLE public.blog_draft SET LOGGED;");
    let mut client = server.connect();
    wait_until("its keys miss", || client.stat("pipeline_suspended_rules") == 2);
}
