use super::{Rig, USERS, store, survivors};
use crate::harness::wait_until;

on! { [mariadb, mysql, postgres, new_postgres]
    fn a_changed_row_deletes_its_old_and_new_keys(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).flags("-F").start();
        let check = |statements, deleted, kept| rig.check(&server, statements, deleted, kept);
        check("INSERT INTO users VALUES (3, 'c', ''), (4, NULL, '')", "user:3 email:c user:4", "user:1 email: email:NULL");
        check("UPDATE users SET note = 'x' WHERE id = 1", "user:1 email:a", "user:2 email:b");
        check("UPDATE users SET id = 5, email = 'é' WHERE id = 1", "user:1 user:5 email:a email:é", "user:2");
        check("DELETE FROM users WHERE id = 2", "user:2 email:b", "user:3");
        check("UPDATE users SET email = 'x other\r\nflush_all' WHERE id = 3", "email:x%20other%0D%0Aflush_all", "email:x other");
        check("UPDATE users SET email = repeat('y', 300) WHERE id = 3", "user:3", "user:4");
        check("BEGIN; DELETE FROM users; ROLLBACK", "", "user:3 user:4");
        check("BEGIN; SAVEPOINT s; DELETE FROM users; ROLLBACK TO SAVEPOINT s; DELETE FROM users WHERE id = 4; COMMIT", "user:4", "user:3");
        check("CREATE TABLE others (id int PRIMARY KEY); INSERT INTO others VALUES (3); TRUNCATE others", "", "user:3");
        check("ALTER TABLE users ADD COLUMN age int; INSERT INTO users VALUES (6, 'f', '', 1)", "user:6 email:f", "user:3");
        check("TRUNCATE users", "user:3 user:99 email:zz", "other");
        let mut client = server.connect();
        assert_eq!(["pipeline_invalid_keys", "pipeline_gaps", "pipeline_connected"].map(|name| client.stat(name)), [1, 0, 1]);
        assert!(client.stat("pipeline_delete_hits") > 10 && client.stats("pipeline")["position"].len() > 4);
    }

    fn a_template_that_has_lost_its_column_or_table_deletes_all_its_keys(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).start();
        let mut client = server.connect();
        for change in ["ALTER TABLE users RENAME COLUMN email TO address", "UPDATE users SET note = 'x'", "DROP TABLE users"] {
            store(&mut client, "email:zz other");
            rig.database.sql(change);
            wait_until("its keys are gone", || survivors(&mut client, "email:zz other") == "other");
        }
    }

    fn a_transaction_names_keys_and_its_values_do_not(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch("").start();
        let update = |keys: &str, note: &str| rig.naming(keys, &format!("UPDATE users SET note = '{note}'"));
        let long = "k".repeat(251);
        rig.check(&server, &update(&format!("feed:9\n {long} noreply"), "/* invalidate: other */"), "feed:9 noreply", "other");
        rig.check(&server, &format!("BEGIN; {}; ROLLBACK", update("a", "1")), "", "a");
        let partly = format!("BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO SAVEPOINT s; COMMIT", update("a", "2"), update("b", "3"));
        rig.check(&server, &partly, "a", "b");
        assert_eq!(server.connect().stat("pipeline_invalid_keys"), 1);
    }

    fn a_huge_transaction_takes_bounded_memory_and_a_huge_row_is_read(engine) {
        let rig = Rig::new(engine);
        let server = rig.launch(USERS).flags("-m 8 --journal-limit 8").start();
        rig.check(&server, &rig.many_users(300_000), "user:10 user:150000 user:300009", "user:1");
        assert!(server.status("VmHWM") < 55_000, "its keys alone take 70 MB: {}", server.status("VmHWM"));
        if !engine.is_postgres() {
            rig.database.sql("ALTER TABLE users ADD COLUMN large longtext");
        }
        let column = if engine.is_postgres() { "note" } else { "large" };
        rig.check(&server, &format!("UPDATE users SET {column} = repeat('x', 17000000) WHERE id = 1"), "user:1", "user:2");
        let mut client = server.connect();
        assert!(client.stat("pipeline_deletes") > 5 * client.stat("pipeline_packets") && client.stat("pipeline_overruns") == 0);
    }
}
