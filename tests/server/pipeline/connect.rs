//! URLs, certificates and logins, and the servers that are refused before any check.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;

use nix::unistd::{User, geteuid};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ServerConfig, ServerConnection};

use super::relay::Relay;
use super::{Database, Engine, Rig, USERS};
use crate::harness::database::{PASSWORD, give_away};
use crate::harness::{Launch, private_address, run_tool, wait_until};

const DIRECTLY: &str = "connect to the database directly";

fn dry_run(url: &str) -> Launch {
    Launch::bare().arguments(["--dry-run", "--follow", url])
}

#[track_caller]
fn assert_follows(url: &str) {
    dry_run(url).spawn().await_line("following");
}

#[track_caller]
fn assert_unfit(url: &str, cause: &str) {
    dry_run(url).assert_refused(78, cause);
}

#[test]
fn a_schema_decides_where_a_table_is_and_options_cannot_change_a_key() {
    let rig = Rig::new(Engine::Postgres);
    rig.database.sql(
        r#"CREATE SCHEMA "My Shop"; GRANT USAGE ON SCHEMA "My Shop" TO cache; CREATE TABLE "My Shop".users (at timestamptz PRIMARY KEY, span interval); ALTER TABLE "My Shop".users REPLICA IDENTITY FULL"#,
    );
    let jdbc = format!(
        "jdbc:postgresql://{}/app?user=cache&password={PASSWORD}&currentSchema=%22My+Shop%22,public",
        rig.database.address
    );
    dry_run(&jdbc).flags("--invalidate users={at}").spawn().await_line("following");
    assert_unfit(&format!("{jdbc}&options=-c+absent=1"), "absent");

    let options = "-c%20TimeZone%3DAsia/Tokyo%20--IntervalStyle%3Diso_8601%20-cDateStyle%3DGerman";
    let url =
        format!("{}?schema=My%20Shop&application_name=shop&options={options}", rig.database.url());
    let server = Launch::new()
        .flags("--invalidate public.beat=beat --invalidate users={at}/{span}")
        .arguments(["--follow", &url, "--state-dir", rig.state.path().to_str().unwrap()])
        .start();
    let insert = r#"INSERT INTO "My Shop".users VALUES ('2020-01-02 03:04:05Z', '1 day')"#;
    rig.check(&server, insert, "2020-01-02%2003:04:05+00/1%20day", "other");
    assert_eq!(rig.database.sql("SELECT application_name FROM pg_stat_replication"), "shop");
}

on! { [mysql, new_postgres]
    fn a_jdbc_url_is_followed(engine) {
        let database = Database::new(engine);
        let (scheme, extra) = match engine.is_postgres() {
            true => ("postgresql", "targetServerType=primary&ApplicationName=shop"),
            false => ("mysql", "sslMode=REQUIRED&serverTimezone=UTC&connectTimeout=9000"),
        };
        let hosts = format!("{},{}", private_address(), database.address);
        assert_follows(&format!("jdbc:{scheme}://{hosts}/app?user=cache&password={PASSWORD}&{extra}"));
    }
}

#[test]
fn a_socket_is_found_in_its_directory() {
    let database = Database::new(Engine::Postgres);
    let (directory, port) = (database.directory.path().display(), database.address.port());
    let own = User::from_uid(geteuid()).unwrap().unwrap().name;
    if own != "root" {
        database.sql(&format!("CREATE USER \"{own}\" REPLICATION"));
    }
    assert_follows(&format!("postgresql:///app?host={directory}&port={port}"));
    assert_follows(&format!("{}?socket={directory}", database.url()));
    assert_follows(&format!("{}?socket={directory}/.s.PGSQL.{port}", database.url()));
    dry_run(&format!("postgresql:///app?host={directory}&port=1")).assert_refused(69, ".s.PGSQL.1");
}

#[test]
fn the_first_host_that_answers_and_fits_is_followed() {
    let rig = Rig::new(Engine::Postgres);
    let standby = rig.database.replica();
    let (down, primary) = (private_address(), rig.database.address);
    let url = |hosts: &[SocketAddr], target: &str| {
        let hosts = hosts.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",");
        format!("postgres://cache:{PASSWORD}@{hosts}/app?target_session_attrs={target}")
    };
    assert_follows(&url(&[down, primary], "prefer-standby"));
    dry_run(&url(&[down, primary], "standby")).assert_refused(69, "it is a primary");
    let url = url(&[down, standby.address, primary], "read-write");
    let server = rig.launch(USERS).following(&url).start();
    rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
}

/// Runs `openssl` as PostgreSQL's manual does, in one directory.
struct Certificates(PathBuf);

impl Certificates {
    fn new(directory: &Path) -> Self {
        fs::write(directory.join("ca.cnf"), "basicConstraints = critical, CA:true").unwrap();
        fs::write(directory.join("leaf.cnf"), "basicConstraints = CA:false").unwrap();
        Self(directory.into())
    }

    fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    fn openssl(&self, arguments: &str) {
        run_tool(Command::new("openssl").current_dir(&self.0).args(arguments.split_whitespace()));
    }

    fn request(&self, name: &str, subject: &str, flags: &str) {
        self.openssl(&format!(
            "req -new -nodes -text -keyout {name}.key -subj /CN={subject} {flags}"
        ));
        let key = self.0.join(name).with_extension("key");
        fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
        give_away(&key);
    }

    fn self_signed(&self, name: &str, subject: &str) {
        self.request(name, subject, &format!("-x509 -out {name}.crt"));
    }

    /// With no extensions, OpenSSL before 3.2 makes version 1. The issuer's certificate follows it.
    fn issue(&self, name: &str, subject: &str, issuer: &str, flags: &str) {
        let curve = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
        self.request(name, subject, &format!("{curve} -out {name}.csr"));
        self.openssl(&format!(
            "x509 -req -in {name}.csr -CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial -out {name}.crt {flags}"
        ));
        let [own, issuer] = [name, issuer].map(|name| self.path(&format!("{name}.crt")));
        fs::write(&own, [&own, &issuer].map(|path| fs::read(path).unwrap()).concat()).unwrap();
    }
}

#[test]
fn the_certificates_of_the_postgres_manual_are_accepted_and_checked() {
    let mut database = Database::new(Engine::Postgres);
    let (files, host) =
        (Certificates::new(database.directory.path()), database.address.ip().to_string());
    files.self_signed("alone", &host);
    files.self_signed("root", "root");
    files.self_signed("namesake", "root");
    files.issue("leaf", &host, "root", "");
    files.issue("intermediate", "intermediate", "root", "-extfile ca.cnf");
    files.issue("deep", &host, "intermediate", "-sha384");
    files.issue("modern", &host, "root", "-extfile leaf.cnf");
    files.issue("expired", &host, "root", "-days -1");
    files.issue("unauthorized", &host, "modern", "");
    files.issue("client", "cache", "root", "");
    let (url, relay) = (database.url(), Relay::to(database.address));
    let other_name = database.url_at(relay.address);
    let checked =
        |mode: &str, root: &str| format!("sslmode={mode}&sslrootcert={}.crt", files.path(root));
    let serve = |database: &mut Database, name: &str, version: &str| {
        let path = files.path(name);
        database.restart_with(&format!(
            "ssl=on ssl_cert_file={path}.crt ssl_key_file={path}.key ssl_max_protocol_version={version}"
        ));
    };
    assert_unfit(&format!("{url}?channel_binding=require"), "the connection has no TLS");
    let rules = database.data().join("pg_hba.conf");
    fs::write(&rules, "local all all trust\nhostssl all all all scram-sha-256\n").unwrap();
    for (name, root, version) in [
        ("alone", "alone", "TLSv1.2"),
        ("alone", "alone", "TLSv1.3"),
        ("leaf", "root", "TLSv1.2"),
        ("leaf", "root", "TLSv1.3"),
        ("deep", "root", "TLSv1.3"),
        ("modern", "root", "TLSv1.3"),
    ] {
        serve(&mut database, name, version);
        assert_follows(&url);
        assert_follows(&format!("{url}?{}&channel_binding=require", checked("verify-full", root)));
        assert_follows(&format!("{other_name}?{}", checked("verify-ca", root)));
        assert_unfit(&format!("{other_name}?{}", checked("verify-full", root)), "invalid peer");
        assert_unfit(&format!("{url}?{}", checked("verify-ca", "namesake")), "invalid peer");
    }
    for (name, cause) in [("expired", "xpired"), ("unauthorized", "invalid peer")] {
        serve(&mut database, name, "TLSv1.3");
        assert_unfit(&format!("{url}?{}", checked("verify-ca", "root")), cause);
    }

    fs::write(&rules, "local all all trust\nhostssl all all all cert\n").unwrap();
    database.restart_with(&format!("ssl_ca_file={}", files.path("root.crt")));
    let client = format!("{url}?sslcert={0}.crt&sslkey={0}.key", files.path("client"));
    assert_follows(&client);
    assert_unfit(&client.replace("client.key", "leaf.key"), "sslcert with sslkey");
    assert_unfit(&format!("{client}&channel_binding=require"), "does not ask for scram-sha-256");
}

/// Serves this many connections, one after the other, and reads each to its end.
fn mock(count: usize, serve: impl Fn(&mut TcpStream) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().take(count).flatten() {
            serve(&mut stream);
            let _ = io::copy(&mut stream, &mut io::sink());
        }
    });
    address
}

fn read_startup(stream: &mut TcpStream) -> String {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut body = vec![0; u32::from_be_bytes(length) as usize - length.len()];
    stream.read_exact(&mut body).unwrap();
    String::from_utf8_lossy(&body).into()
}

fn message(kind: u8, body: &str) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()].concat()
}

#[test]
fn a_server_must_have_the_key_of_a_certificate_that_is_not_verified() {
    let directory = tempfile::tempdir().unwrap();
    let files = Certificates::new(directory.path());
    files.self_signed("root", "root");
    files.issue("leaf", "db", "root", "");
    files.issue("other", "db", "root", "");
    for version in [&TLS12, &TLS13] {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let key = PrivateKeyDer::from_pem_file(files.path("other.key")).unwrap();
        let chain = vec![CertificateDer::from_pem_file(files.path("leaf.crt")).unwrap()];
        let key = CertifiedKey::new(chain, provider.key_provider.load_private_key(key).unwrap());
        let builder =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]);
        let resolver = Arc::new(SingleCertAndKey::from(key));
        let config = Arc::new(builder.unwrap().with_no_client_auth().with_cert_resolver(resolver));
        let address = mock(1, move |stream| {
            read_startup(stream);
            stream.write_all(b"S").unwrap();
            let _ = ServerConnection::new(Arc::clone(&config)).unwrap().complete_io(stream);
        });
        assert_unfit(&format!("postgres://cache@{address}/app?sslmode=require"), "BadSignature");
    }
}

#[test]
fn mariadb_takes_an_ed25519_login_and_a_version_1_certificate() {
    let mut database = Database::new(Engine::Mariadb);
    database.sql(&format!(
        "INSTALL SONAME 'auth_ed25519'; ALTER USER cache IDENTIFIED VIA ed25519 USING PASSWORD('{PASSWORD}')"
    ));
    let url = database.url();
    assert_follows(&format!("{}?charset=utf8mb4", url.replace("mysql:", "mysql+pymysql:")));
    assert_unfit(&url.replace("s3", "bad"), "Access denied");
    assert_unfit(&format!("{url}?ssl-mode=REQUIRED"), "does not offer");

    let files = Certificates::new(database.directory.path());
    files.self_signed("root", "root");
    files.issue("leaf", &database.address.ip().to_string(), "root", "");
    database.restart_with(&format!("ssl-cert={0}.crt ssl-key={0}.key", files.path("leaf")));
    assert_follows(&format!("{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", files.path("root.crt")));
}

struct PgBouncer(Child);

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn pgbouncer_is_named_even_if_it_drops_what_it_does_not_know() {
    let database = Database::new(Engine::Postgres);
    let [settings, users, log] = ["pgbouncer.ini", "users", "pgbouncer.log"]
        .map(|name| database.directory.path().join(name));
    fs::write(&users, format!("\"cache\" \"{PASSWORD}\"\n")).unwrap();
    let all = "options,replication,lock_timeout,wal_sender_timeout,jit,bytea_output,extra_float_digits,IntervalStyle";
    for ignored in ["", all] {
        let (address, server) = (private_address(), database.address);
        let text = format!(
            "[databases]\napp = host={} port={}\n[pgbouncer]\nlisten_addr = {}\nlisten_port = {}\n\
            unix_socket_dir =\nauth_file = {}\nignore_startup_parameters = {ignored}\n",
            server.ip(),
            server.port(),
            address.ip(),
            address.port(),
            users.display(),
        );
        fs::write(&settings, text).unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        command.args(geteuid().is_root().then_some("--user=nobody")).arg(&settings);
        let child = command.stderr(File::create(&log).unwrap()).spawn();
        let _pooler = PgBouncer(child.expect("pgbouncer, which scripts/test installs"));
        wait_until("PgBouncer listens", || TcpStream::connect(address).is_ok());
        assert_unfit(&format!("{}?pgbouncer=true", database.url_at(address)), DIRECTLY);
    }
}

#[test]
fn a_greeting_shows_a_proxy_or_a_server_that_is_too_old() {
    for (version, cause) in [
        ("5.7.44-log", "MySQL 5.7.44 is too old: the oldest that works is 8.0.1"),
        ("8.0.0-dmr", "MySQL 8.0.0 is too old"),
        ("5.5.5-10.4.34-MariaDB", "MariaDB 10.4.34 is too old: the oldest that works is 10.5"),
        ("8.0.30-Vitess", "Vitess: connect to the database directly"),
        ("5.5.5-10.2.12 2.2.9-maxscale", "MaxScale"),
        ("5.5.30", "ProxySQL"),
    ] {
        let address = mock(1, move |stream| {
            let body = [b"\x0a", version.as_bytes(), &[0; 32]].concat();
            stream.write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat()).unwrap();
        });
        assert_unfit(&format!("mysql://cache@{address}/app"), cause);
    }
    for (version, knows_jit) in [("13.4", true), ("9.6.24", false)] {
        let address = mock(2, move |stream| {
            let is_refused = read_startup(stream).contains("jit") && !knows_jit;
            let mut reply = message(b'R', "\0\0\0\0");
            if is_refused {
                reply.extend(message(b'E', "C42704\0Munrecognized parameter \"jit\"\0\0"));
            } else {
                reply.extend(message(b'S', &format!("server_version\0{version} (Debian)\0")));
                reply.extend(message(b'Z', "I"));
            }
            stream.write_all(&reply).unwrap();
        });
        let cause = format!("PostgreSQL {version} is too old: the oldest that works is 14");
        assert_unfit(&format!("postgres://cache@{address}/app?sslmode=disable"), &cause);
    }
}
