use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use super::{Advice, Database, Rig, USERS, follow_advice};
use crate::harness::database::{PASSWORD, give_away};
use crate::harness::{Launch, private_address, wait_until};

on! { [mariadb, mysql, postgres, new_postgres]
    fn doing_what_the_errors_say_makes_a_default_server_fit(engine) {
        let mut database = Database::bare(engine, if engine == super::Engine::Mysql { "gtid-mode=OFF enforce-gtid-consistency=OFF" } else { "" });
        database.sql(&format!("CREATE TABLE users (id int PRIMARY KEY, email {})", engine.exact_text()));
        let state = tempfile::tempdir().unwrap();
        let launch = Launch::new().flags(USERS).arguments(["--follow", &database.url(), "--state-dir", state.path().to_str().unwrap()]);
        let server = follow_advice(&launch, |advice| {
            for Advice { statement, setting } in advice {
                statement.inspect(|statement| drop(database.sql(statement)));
                database.sql("INSERT INTO users VALUES (1, 'a'); UPDATE users SET email = 'b'; DELETE FROM users");
                // These servers read no file, so they forget what is persisted.
                let persisted = statement.and_then(|statement| statement.strip_prefix("SET PERSIST "));
                database.settings.extend(setting.or(persisted).map(str::to_owned));
            }
            database.restart_with("");
        });
        let mut client = server.connect();
        client.set("email:a", "v");
        database.sql("INSERT INTO users VALUES (1, 'a')");
        wait_until("its key is gone", || client.get("email:a").is_none());
    }

    fn a_wrong_template_or_password_is_named_and_a_cascade_is_warned_of(engine) {
        let rig = Rig::new(engine);
        let refusal = |flags: &str| {
            let (code, log) = rig.launch(flags).fail();
            assert!(code == 78 && !log.contains("cret"), "{log}");
            log
        };
        assert!(refusal("--invalidate absent=k:{id}").contains("there is no table"));
        assert!(refusal("--invalidate users=k:{mail}").contains("there is no column \"mail\", only [\"id\", \"email\""));
        assert!(refusal("--invalidate us`e'r\"s;--=k:{id}").contains("there is no table"));
        let (code, log) = rig.launch("").following(&rig.database.url().replace("s3", "bad")).fail();
        assert!(code == 78 && log.contains("cache") && !log.contains("cret"), "{log}");
        assert_eq!(rig.launch("").following(&rig.database.url_at(private_address())).fail().0, 69);

        rig.database.sql("CREATE TABLE posts (id int PRIMARY KEY, author int, FOREIGN KEY (author) REFERENCES users (id) ON DELETE CASCADE)");
        let file = rig.state.path().join("password");
        fs::write(&file, format!("\u{feff}{PASSWORD}\r\n")).unwrap();
        let url = rig.database.url().replace(&format!(":{PASSWORD}"), "");
        let launch = rig.launch("--invalidate posts=post:{id}").following(&url);
        let server = launch.clone().arguments(["--password-file", file.to_str().unwrap()]).start();
        let logs_cascades = engine.is_postgres() || rig.database.sql("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'").ends_with("OFF");
        assert_eq!(server.has_logged("ON DELETE CASCADE"), !logs_cascades);
        server.stop();
        let server = launch.wrapped([&format!("LOOKASIDE_DATABASE_PASSWORD={PASSWORD}")[..]]).start();
        rig.settle(&mut server.connect());
        assert!(!format!("{:?}", ["", "settings", "pipeline"].map(|group| server.connect().stats(group))).contains(PASSWORD));
    }

    fn tls_is_used_and_checked(engine) {
        let mut rig = Rig::new(engine);
        let issue = |name: &str, host: String| {
            let issued = rcgen::generate_simple_self_signed([host]).unwrap();
            [("crt", issued.cert.pem()), ("key", issued.signing_key.serialize_pem())].map(|(kind, text)| {
                let path = rig.database.directory.path().join(name).with_extension(kind);
                fs::write(&path, text).and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o600))).unwrap();
                give_away(&path);
                path.display().to_string()
            })
        };
        let ([certificate, key], [stranger, _]) = (issue("own", rig.database.address.ip().to_string()), issue("stranger", "x".into()));
        if engine.is_postgres() {
            fs::write(rig.database.data().join("pg_hba.conf"), "local all all trust\nhostssl all all all scram-sha-256\n").unwrap();
            rig.database.restart_with(&format!("ssl=on ssl_cert_file={certificate} ssl_key_file={key}"));
        } else {
            rig.database.sql("ALTER USER cache REQUIRE SSL");
            rig.database.restart_with(&format!("ssl-cert={certificate} ssl-key={key}"));
        }
        let launch = |url: String, query: &str| rig.launch(USERS).following(&format!("{url}?{query}"));
        let (url, checked) = (rig.database.url(), format!("sslmode=verify-full&sslrootcert={certificate}"));
        assert_eq!(launch(url.clone(), "sslmode=disable").fail().0, 78);
        assert!(launch(url.clone(), &format!("sslmode=verify-ca&sslrootcert={stranger}")).fail().1.contains("invalid peer certificate"));
        let relay = super::relay::Relay::to(rig.database.address);
        assert!(launch(rig.database.url_at(relay.address), &checked).fail().1.contains("not valid for name"));
        rig.check(&launch(url, &checked).start(), &rig.many_users(5000), "user:10 user:5009", "user:1");
    }

    fn a_dry_run_prints_and_leaves_nothing(engine) {
        let rig = Rig::new(engine);
        let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside"));
        command.args(["--dry-run", "--follow", &rig.database.url()]).args(USERS.split(' '));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("following")));
        rig.database.sql("DELETE FROM users WHERE id = 1; TRUNCATE users");
        let lines: Vec<_> = BufReader::new(child.stdout.take().unwrap()).lines().take(4).flatten().collect();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(lines, ["delete user:1", "delete email:a", "delete-prefix email:", "delete-prefix user:"]);
        wait_until("no slot is left", || !engine.is_postgres() || rig.database.sql("SELECT 1 FROM pg_replication_slots").is_empty());
    }
}
