use std::process::Command;

use nix::sys::signal::Signal;

use super::{LOGIN, Secrets};
use crate::harness::{CacheFile, Launch, Packet, Server, run_tool};

const REFUSED: &str = "CLIENT_ERROR unauthenticated|";
const SASL_FAILURE: u16 = 0x20;

fn admits(server: &Server, token: &str) -> bool {
    server.connect().ask(&format!("set any 0 0 {}|{token}|", token.len())) == "STORED"
}

fn sasl(mechanism: &str, message: &str) -> Packet {
    Packet { value: message.into(), ..Packet::new(0x21, mechanism) }
}

on_both_drivers! {
    fn nothing_but_the_login_is_answered_before_it(launch) {
        let secrets = Secrets::new();
        let server = secrets.give(launch, "-S -Y @accounts -A").start();
        let mut owner = server.connect();
        owner.check(&format!("{LOGIN}set k 0 0 1|v|get any|"), "STORED|STORED|END|");
        for request in ["get k", "mg k v", "lease-get k", "delete k noreply", "md k q", "flush_all", "version", "stats", "mn", "watch", "shutdown", ""] {
            server.connect().check(&format!("{request}|"), REFUSED);
        }
        for opcode in (0..=u8::MAX).filter(|opcode| !(0x20..=0x21).contains(opcode)) {
            let mut client = server.connect();
            assert_eq!(client.exchange(&Packet::new(opcode, "k")).status, SASL_FAILURE);
            assert_eq!(client.rest(), "");
        }
        assert_eq!(owner.get("k").unwrap(), "v");
    }
}

#[test]
fn a_binary_client_may_ask_for_the_version_before_it_logs_in() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), "-S -Y @accounts").start();
    let version = Packet { opaque: 7, ..Packet::new(0x0b, "") };
    let reply = Packet { value: "1.6.45".into(), ..version.clone() };
    let [mut client, mut stranger] = [(); 2].map(|()| server.connect());
    assert_eq!(client.exchange(&version), reply);
    assert_eq!(client.exchange(&sasl("PLAIN", "\0ada\0secret")).status, 0);
    assert_eq!(client.exchange(&Packet::set("k", "v")).status, 0);
    assert_eq!(stranger.exchange(&version), reply);
    assert_eq!(stranger.exchange(&Packet::new(Packet::GET, "k")).status, SASL_FAILURE);
}

#[test]
fn a_token_must_be_one_accounts_user_and_password_exactly() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), "-Y @accounts").start();
    let wrong = ["ada secre", "ada secrets", "ada ", "bob secret", "adas ecret", "Ada secret", " "];
    assert_eq!(wrong.map(|token| admits(&server, token)), [false; 7]);
    assert!(admits(&server, "bob two words:and a colon"));
    let mut client = server.connect();
    client.check("set any 0 0 3|ada|", "CLIENT_ERROR bad authentication token format|");
    client.check("set any 0 0 1026|", "CLIENT_ERROR auth token too long|");
    client.check(LOGIN, "STORED|");
    assert_eq!(["auth_cmds", "auth_errors"].map(|name| client.stat(name)), [9, 7]);
    assert_eq!(server.connect().exchange(&sasl("PLAIN", "\0ada\0secret")).status, SASL_FAILURE);
}

#[test]
fn a_stranger_gets_sixteen_tries_and_is_not_listened_to_for_long() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), "-S -Y @accounts").start();
    let mut client = server.connect();
    client.send(&format!("{}{LOGIN}", "get k|".repeat(16)));
    assert_eq!(client.rest(), REFUSED.repeat(16));
    let mut client = server.connect();
    client.send(&format!("get {}", "k ".repeat(1100)));
    assert_eq!(client.rest(), REFUSED);
    let mut client = server.connect();
    client.send_bytes(&sasl("PLAIN", &"x".repeat(4000)).bytes()[..24]);
    assert_eq!((client.packet().status, client.rest()), (SASL_FAILURE, String::new()));
}

#[test]
fn sasl_works_by_packets_and_with_libmemcached() {
    let secrets = Secrets::new();
    let variable = format!("MEMCACHED_SASL_PWDB={}", secrets.path("accounts"));
    let server = Launch::new().wrapped([&variable[..]]).flags("-S").start();
    let mut client = server.connect();
    assert_eq!(client.exchange(&Packet::new(0x20, "")).value, b"PLAIN");
    for (mechanism, message) in [("PLAIN", "\0ada\0x"), ("PLAIN", "ada"), ("X", "\0ada\0secret")] {
        assert_eq!(client.exchange(&sasl(mechanism, message)).status, SASL_FAILURE);
    }
    assert_eq!(client.exchange(&sasl("PLAIN", "ada\0ada\0secret")).value, b"Authenticated");
    assert_eq!(client.exchange(&Packet::set("k", "v")).status, 0);

    let read = |password| {
        let script = format!(
            "$cache = new Memcached(); $cache->setOption(Memcached::OPT_BINARY_PROTOCOL, true);
             $cache->setSaslAuthData('ada', '{password}'); $cache->addServer('127.0.0.1', {});
             $cache->setOption(Memcached::OPT_POLL_TIMEOUT, 60000); echo $cache->get('k');",
            server.address().port()
        );
        run_tool(Command::new("php").args(["-r", &script]))
    };
    assert_eq!(["secret", "wrong"].map(read), ["v", ""]);
}

#[test]
fn sighup_reads_the_accounts_again_unless_they_are_unfit() {
    let secrets = Secrets::new();
    let mut server = secrets.give(Launch::new(), "-Y @accounts").start();
    let mut early = server.connect();
    early.check(LOGIN, "STORED|");
    for (text, line) in [("ada:newer", "reloaded the accounts"), ("hunter2", "line 1")] {
        secrets.write("accounts", text);
        server.signal(Signal::SIGHUP);
        server.await_line(line);
        assert!(admits(&server, "ada newer") && !admits(&server, "ada secret"));
    }
    assert!(!server.has_logged("hunter2"));
    early.set("k", "v");
}

#[test]
fn accounts_work_as_editors_save_them_or_the_error_names_the_cause() {
    let secrets = Secrets::new();
    let launch = secrets.give(Launch::new(), "-Y @accounts");
    secrets.write("accounts", "\u{feff}# ours\r\n\r\n  ada:sécret \t\r\nbob:x");
    let server = launch.clone().start();
    assert!(admits(&server, "ada sécret") && admits(&server, "bob x"));
    for (bytes, cause) in [
        (b"a:b\nada:s\xe9cret".to_vec(), "accounts\": it must be saved as UTF-8, and byte 10"),
        ("a:b\n\u{feff}c:d".into(), "byte order mark after its start"),
        (b"ada:\n".into(), "both a user and a password"),
        (b"ada : secret".into(), "cannot have a space"),
        (b"a:b\rc:d\r".into(), "control character"),
        (b"\n".into(), "no USER:PASSWORD"),
        (format!("a:{}", "b".repeat(1024)).into(), "1024 bytes"),
        ("a:b\n".repeat(1025).into(), "more than 1024 accounts"),
        (vec![b'#'; (16 << 20) + 1], "larger than 16 MB"),
    ] {
        secrets.write("accounts", bytes);
        launch.clone().assert_refused(64, cause);
    }
}

#[test]
fn udp_is_refused_with_logins_or_tls() {
    let secrets = Secrets::new();
    for flags in ["-Y @accounts", "-Z -o ssl_chain_cert=@server.pem"] {
        secrets.give(Launch::new().flags("-U -1"), flags).assert_refused(64, "UDP");
    }
}

#[test]
fn a_takeover_keeps_who_has_logged_in_and_lets_nobody_else_in() {
    let (secrets, file) = (Secrets::new(), CacheFile::new());
    let open = file.used_by(Launch::new()).flags("--takeover");
    let (first, guarded) = (open.clone().start(), secrets.give(open, "-Y @accounts"));
    let mut anonymous = first.connect();
    anonymous.set("k", "v");
    let second = guarded.clone().start();
    assert_eq!(anonymous.rest(), "");
    let (mut inside, mut outside) = (second.connect(), second.connect());
    inside.check(LOGIN, "STORED|");
    outside.check("get k|set any 0 0 10|ada sec", REFUSED);
    let _third = guarded.start();
    assert_eq!(inside.get("k").unwrap(), "v");
    outside.check("xxx|get k|", &format!("CLIENT_ERROR authentication failure|{REFUSED}"));
}

#[test]
fn a_takeover_that_turns_logins_off_does_not_store_a_password() {
    let (secrets, file) = (Secrets::new(), CacheFile::new());
    let open = file.used_by(Launch::new()).flags("--takeover");
    let first = secrets.give(open.clone(), "-Y @accounts").start();
    let mut outside = first.connect();
    outside.check("get k|set any 0 0 10|ada sec", REFUSED);
    let _second = open.start();
    assert_eq!(outside.rest(), "");
}

#[test]
fn logins_that_no_client_could_make_are_refused() {
    let secrets = Secrets::new();
    secrets.give(Launch::new(), "-Y @accounts -B binary").assert_refused(64, "-S");
}
