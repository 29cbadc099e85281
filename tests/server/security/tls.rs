use std::fs;
use std::io::Write;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{LOGIN, Secrets};
use crate::harness::{CacheFile, Client, Launch, Server, run_tool, wait_until};

const TLS: &str = "-Z -o ssl_chain_cert=@server.pem";
const VERSION: &str = "VERSION 1.6.45";

/// What OpenSSL's client prints of a session.
fn openssl(server: &Server, secrets: &Secrets, options: &str) -> String {
    let script = format!(
        "printf 'version\\r\\nquit\\r\\n' | openssl s_client -ign_eof -verify_return_error \
         -connect {} -CAfile {} {options} 2>&1 || true",
        server.addresses("tls")[0],
        secrets.path("ca.pem")
    );
    run_tool(Command::new("sh").args(["-c", &script]))
}

on_both_drivers! {
    fn large_values_and_a_reader_who_is_late_get_every_byte(launch) {
        let secrets = Secrets::new();
        let server = secrets.give(launch, TLS).flags("-Y").flags(&secrets.path("accounts")).start();
        let mut client = secrets.connect(server.addresses("tls")[0], None);
        assert_eq!(client.ask("get k|"), "CLIENT_ERROR unauthenticated");
        assert_eq!(client.ask(LOGIN), "STORED");
        let value: String = (0..100_000).map(|number| format!("{number:07}")).collect();
        assert_eq!(client.ask(&format!("set k 0 0 700000|{value}|")), "STORED");
        assert_eq!(client.ask(&format!("mn|{}quit|", "get k|".repeat(30))), "MN");
        assert!(client.rest() == format!("VALUE k 0 700000|{value}|END|").repeat(30));
    }

    fn half_sent_values_and_unread_replies_take_little_memory(launch) {
        let secrets = Secrets::new();
        let server = secrets.give(launch, TLS).start();
        let (connect, half) = (|| secrets.connect(server.addresses("tls")[0], None), "v".repeat(500_000));
        let set = format!("set k 0 0 1000000|{half}{half}|");
        assert_eq!(connect().ask(&set), "STORED");
        let before_kb = server.status("VmHWM");
        let (mut writers, mut readers) = ([(); 60].map(|()| connect()), [(); 40].map(|()| connect()));
        for writer in &mut writers {
            write!(writer.0.get_mut(), "set k 0 0 1000000\r\n{half}").unwrap();
            writer.0.get_mut().flush().unwrap();
        }
        for reader in &mut readers {
            assert_eq!(reader.ask(&format!("{}quit|", "get k|".repeat(6))), "VALUE k 0 1000000");
        }
        assert_eq!(connect().ask(&set), "STORED");
        writers.iter_mut().for_each(|writer| assert_eq!(writer.ask(&format!("{half}|")), "STORED"));
        readers.iter_mut().for_each(|reader| assert_eq!(reader.rest().matches("v|END|").count(), 6));
        let grown_kb = server.status("VmHWM").saturating_sub(before_kb);
        assert!(grown_kb < 24 << 10, "it grew by {grown_kb} KB");
    }

    fn an_idle_connection_keeps_no_room_for_a_large_record(launch) {
        let secrets = Secrets::new();
        let server = secrets.give(launch, TLS).flags("-t 1 -m 4").start();
        let connect = || {
            let mut client = secrets.connect(server.addresses("tls")[0], None);
            assert_eq!(client.ask(&format!("set k 0 0 20000|{}|", "v".repeat(20_000))), "STORED");
            client
        };
        let kb = server.kb_per_idle_connection(100, 200, connect);
        assert!(kb < 16, "each took {kb} KB");
    }

    fn what_is_not_tls_is_counted_and_closed(launch) {
        let secrets = Secrets::new();
        let server = secrets.give(launch, TLS).flags("-l 127.0.0.1,notls:127.0.0.2").start();
        let (address, mut plain) = (server.addresses("tls")[0], server.connect());
        let mut stranger = Client::tcp(address);
        stranger.send("set k 0 0 1|v|");
        assert!(stranger.rest().starts_with('\x15'), "it gets an alert");
        let mut client = secrets.connect(address, None);
        assert_eq!(client.ask("get k|"), "END");
        client.0.get_mut().sock.write_all(&[&[0x17, 3, 3, 0, 32][..], &[0; 32]].concat()).unwrap();
        assert!(client.ask("").contains("BadRecordMac"));
        drop(Client::tcp(address));
        wait_until("all are closed", || plain.stat("curr_connections") == 1);
        assert_eq!(["ssl_handshake_errors", "ssl_proto_errors"].map(|name| plain.stat(name)), [1, 1]);
    }

    fn a_takeover_closes_between_requests_and_sends_nothing_in_the_clear(launch) {
        let (secrets, file) = (Secrets::new(), CacheFile::new());
        let plain = file.used_by(launch).flags("--takeover");
        let (first, encrypted) = (plain.clone().start(), secrets.give(plain, TLS));
        let (address, mut early, value) = (first.address(), first.connect(), "v".repeat(900_000));
        early.set("k", &value);
        let _second = encrypted.clone().start();
        assert_eq!(early.rest(), "");

        let (mut idle, mut slow) = (secrets.connect(address, None), secrets.connect(address, None));
        assert_eq!(idle.ask("version|"), VERSION);
        assert_eq!(slow.ask(&format!("mn|{}", "mg k v|".repeat(50))), "MN");
        let _third = encrypted.start();
        assert_eq!(idle.rest(), "");
        let (rest, reply) = (slow.rest(), format!("VA 900000|{value}|"));
        assert!(!rest.is_empty() && rest == reply.repeat(rest.len() / reply.len()));
        assert_eq!(secrets.connect(address, None).ask("mg k s|"), "HD s900000");
    }
}

#[test]
fn each_listener_checks_clients_certificates_as_it_is_told() {
    let (secrets, strangers) = (Secrets::new(), Secrets::new());
    let flags = format!("{TLS},ssl_ca_cert=@ca.pem,ssl_verify_mode=1");
    let listeners = Launch::new().flags("-l btls:127.0.0.1,127.0.0.2,mtls:127.0.0.3");
    let server = secrets.give(listeners, &flags).start();
    let admitted = server.addresses("tls").into_iter().map(|address| {
        [None, Some(&strangers), Some(&secrets)]
            .map(|shows| secrets.connect(address, shows).ask("version|") == VERSION)
    });
    assert_eq!(Vec::from_iter(admitted), [[true; 3], [true, false, true], [false, false, true]]);
}

#[test]
fn authorities_that_no_listener_uses_draw_a_warning() {
    let secrets = Secrets::new();
    let warns = |more: &str| {
        let flags = format!("{TLS},ssl_ca_cert=@ca.pem{more}");
        let server = secrets.give(Launch::new(), &flags).start();
        server.log.iter().any(|line| line.contains("keeps no client out"))
    };
    assert_eq!(["", ",ssl_verify_mode=2"].map(warns), [true, false]);
}

#[test]
fn certificates_are_read_again_on_sighup_or_command_unless_they_are_unfit() {
    let (old, new) = (Secrets::new(), Secrets::new());
    let mut server = old.give(Launch::new(), TLS).start();
    let (address, original) =
        (server.addresses("tls")[0], fs::read(old.path("server.pem")).unwrap());
    let is_trusted_by = |it: &Secrets| it.connect(address, None).ask("version|") == VERSION;
    let mut open = old.connect(address, None);
    assert_eq!(open.ask("version|"), VERSION);

    let text = fs::read_to_string(new.path("server.pem")).unwrap();
    old.write("server.pem", format!("\u{feff}{}", text.replace('\n', " \r\n")));
    server.signal(Signal::SIGHUP);
    server.await_line("reloaded the certificates");
    assert_eq!([&old, &new].map(is_trusted_by), [false, true]);
    old.write("server.pem", "nothing");
    assert!(open.ask("refresh_certs|").ends_with("has no PEM certificate"));
    assert!(is_trusted_by(&new));
    old.write("server.pem", original);
    assert_eq!(open.ask("refresh_certs|"), "OK");
    assert!(is_trusted_by(&old));
}

#[test]
fn a_refresh_that_waits_for_its_file_holds_up_no_other_client() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new().flags("-t 1"), TLS).start();
    let [mut asker, mut other] =
        [(); 2].map(|()| secrets.connect(server.addresses("tls")[0], None));
    let path = secrets.path("server.pem");
    fs::remove_file(&path).unwrap();
    nix::unistd::mkfifo(&path[..], nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_eq!(asker.ask("mn|refresh_certs|"), "MN");
    // This returns once the server has opened it too.
    let pipe = fs::File::create(&path).unwrap();
    assert_eq!(other.ask("version|"), VERSION);
    drop(pipe);
    assert!(asker.ask("mn|").ends_with("has no PEM certificate"));
    assert_eq!(asker.ask(""), "MN");
}

#[test]
fn openssl_gets_the_versions_ciphers_and_sessions_that_are_asked_for() {
    let secrets = Secrets::new();
    let start = |options| secrets.give(Launch::new(), &format!("{TLS},{options}")).start();
    let server = start("ssl_ciphers=ECDHE-ECDSA-CHACHA20-POLY1305,ssl_session_cache");
    let session = secrets.path("session");
    let first = openssl(&server, &secrets, &format!("-tls1_2 -sess_out {session}"));
    assert!(first.contains("is ECDHE-ECDSA-CHACHA20") && first.contains(VERSION), "{first}");
    assert!(openssl(&server, &secrets, &format!("-tls1_2 -sess_in {session}")).contains("Reused"));
    let server = start("ssl_min_version=3");
    let is_served = |version| openssl(&server, &secrets, version).contains(VERSION);
    assert_eq!(["-tls1_2", "-tls1_3"].map(is_served), [false, true]);
}

#[test]
fn settings_that_cannot_work_are_named() {
    let secrets = Secrets::new();
    for (options, cause) in [
        ("ssl_key=@client.pem", "the key does not belong to the first certificate"),
        ("ssl_key=@ca.pem", "no unencrypted PEM private key"),
        ("ssl_key=@absent", "No such file"),
        ("ssl_keyformat=2", "no DER private key"),
        ("ssl_verify_mode=2", "ssl_ca_cert"),
        ("ssl_verify_mode=4", "from 0 to 3"),
        ("ssl_ciphers=HIGH", "is not one of"),
        ("ssl_bogus", "no such option"),
    ] {
        secrets.give(Launch::new(), &format!("{TLS},{options}")).assert_refused(64, cause);
    }
}

/// Runs a shell script among the secrets.
fn make(secrets: &Secrets, script: &str) {
    run_tool(Command::new("sh").args(["-ec", script]).current_dir(secrets.path("")));
}

/// Replaces the authority, and has it sign `rsa.pem` and `ec.pem`, which have their keys.
fn make_version_1_certificates(secrets: &Secrets) {
    let script = "
        openssl ecparam -name prime256v1 >curve
        openssl req -x509 -newkey ec:curve -nodes -subj /CN=authority -keyout ca.key -out ca.pem
        for kind in rsa:2048 ec:curve; do
            openssl req -newkey $kind -nodes -subj /CN=cache.test -keyout key -out request
            openssl x509 -req -in request -CA ca.pem -CAkey ca.key -set_serial 1 -out certificate
            openssl x509 -in certificate -text | grep 'Version: 1'
            cat certificate key >${kind%:*}.pem
        done";
    make(secrets, script);
}

#[test]
fn a_version_1_certificate_serves_with_its_own_key_only() {
    let secrets = Secrets::new();
    make_version_1_certificates(&secrets);
    for name in ["rsa", "ec"] {
        let launch = secrets.give(Launch::new(), &format!("-Z -o ssl_chain_cert=@{name}.pem"));
        let server = launch.clone().start();
        for version in ["-tls1_2", "-tls1_3"] {
            assert!(openssl(&server, &secrets, version).contains(VERSION), "{name} {version}");
        }
        secrets.give(launch, "-o ssl_key=@ca.key").assert_refused(64, "the key does not belong");
    }
}

#[test]
fn a_client_with_a_version_1_certificate_is_refused_and_the_log_says_why() {
    let secrets = Secrets::new();
    make_version_1_certificates(&secrets);
    let flags = "-v -Z -o ssl_chain_cert=@ec.pem,ssl_ca_cert=@ca.pem,ssl_verify_mode=2";
    let mut server = secrets.give(Launch::new(), flags).start();
    let session = openssl(&server, &secrets, &format!("-cert {}", secrets.path("rsa.pem")));
    assert!(!session.contains(VERSION));
    server.await_line("it is not X.509 version 3");
}

#[test]
fn certificates_and_keys_that_cannot_be_used_are_refused_in_plain_words() {
    let secrets = Secrets::new();
    let script = "
        openssl req -x509 -newkey rsa:1024 -nodes -subj /CN=weak -keyout weak.key -out weak.pem
        openssl ecparam -name secp256k1 -genkey -out curve.key
        openssl rsa -in weak.key -traditional -aes128 -passout pass:secret -out locked.key
        head -n 3 server.pem >cut.pem
        sed '2s/^./!/' server.pem >smudged.pem
        sed 2d server.pem >short.pem";
    make(&secrets, script);
    for (options, cause) in [
        ("ssl_chain_cert=@weak.pem,ssl_key=@weak.key", "RSA with 2048 to 8192 bits"),
        ("ssl_key=@curve.key", "ECDSA on P-256"),
        ("ssl_key=@locked.key", "a section is encrypted"),
        ("ssl_chain_cert=@cut.pem", "an END line is missing"),
        ("ssl_chain_cert=@smudged.pem", "is not base64"),
        ("ssl_chain_cert=@short.pem", "the first certificate is not valid X.509"),
        ("ssl_ca_cert=@short.pem", "has no valid X.509 certificate"),
    ] {
        secrets.give(Launch::new(), &format!("{TLS},{options}")).assert_refused(64, cause);
    }
}
