//! Input past the limits of `docs/limits.md`. Those that belong to one feature are tested with it.

use crate::harness::{Client, Deployment, Launch, Packet};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache|";

/// A limit, a part of the error past it, and the file that goes as far as a given number.
type Case<'a> = (usize, &'a str, &'a dyn Fn(usize) -> String);

/// The start of a binary `set` that claims a body of this length.
fn start_of_set(body_bytes: u32) -> Vec<u8> {
    let mut bytes = Packet::set("k", "").bytes();
    bytes[8..12].copy_from_slice(&body_bytes.to_be_bytes());
    bytes
}

fn validate(text: &str) -> (i32, String) {
    let deployment = Deployment::new(text, &[]);
    deployment.used_by(Launch::bare()).flags("--validate-config").fail()
}

/// Handles `h0` to `hN`. The first is a list of this width, and each other wraps the one before.
fn handles(width: usize, count: usize, wrap: impl Fn(String) -> String, route: &str) -> String {
    let later = (1..=count).map(|at| format!(r#", "h{at}": {}"#, wrap(format!("h{}", at - 1))));
    let (first, later) = (vec!["NullRoute"; width], later.collect::<String>());
    format!(r#"{{"named_handles": {{"h0": {first:?}{later}}}, "route": {route}}}"#)
}

#[test]
fn a_value_that_is_too_large_is_refused_before_any_of_it_is_sent() {
    let server = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    for (target, bytes) in [(&server, 1 << 20), (&router, 32 << 20)] {
        for request in ["set k 0 0 #|", "lease-set k 9 0 0 #|", "ms k #|"] {
            target.connect().check(&request.replace('#', &bytes.to_string()), TOO_LARGE);
        }
        let mut client = target.connect();
        client.send_bytes(&start_of_set(bytes));
        assert_eq!(client.packet().value, b"Too large.");
    }
}

#[test]
fn a_length_that_no_value_can_have_is_not_waited_for() {
    let server = Launch::new().start();
    server.connect().check("set k 0 0 2147483645|", TOO_LARGE);
    server.connect().check("set k 0 0 2147483646|mn|", &format!("{BAD_FORMAT}MN|"));
    let mut client = server.connect();
    client.send_bytes(&start_of_set((1 << 30) + 1)[..24]);
    assert_eq!((client.packet().value, client.rest()), (b"Invalid arguments".into(), "".into()));
}

#[test]
fn a_line_or_a_key_with_no_end_is_cut_off() {
    let server = Launch::new().start();
    let mut client = server.connect();
    client.check(&format!("{:2048}\n", "version"), "VERSION 1.6.45|");
    client.send(&format!("{:2049}", "version"));
    assert_eq!(client.rest(), "");
    let mut client = server.connect();
    client.send(&format!("get{}{}", " k".repeat(32 << 10), "k".repeat(250)));
    assert_eq!(client.rest(), BAD_FORMAT);
}

#[test]
fn meta_flags_and_opaques_are_bounded() {
    let server = Launch::new().start();
    let (mut client, opaque) = (server.connect(), "o".repeat(31));
    client.check(&format!("mg k O{opaque}|"), &format!("EN O{opaque}|"));
    client.check(&format!("mg k O{opaque}o|"), "CLIENT_ERROR opaque token too long|");
    let flags = "c f h l s t u v x I L P C1 D1 E1 F1 J1 R1";
    client.check(&format!("mg k {flags}|"), "EN|");
    client.check(&format!("mg k {flags} k|"), "CLIENT_ERROR options flags are too long|");
}

#[test]
fn the_twenty_first_watcher_is_refused() {
    let server = Launch::new().start();
    let mut watchers = [(); 20].map(|()| server.connect());
    watchers.iter_mut().for_each(|watcher| watcher.check("watch|", "OK|"));
    server.connect().check("watch|", "WATCHER_TOO_MANY log watcher limit reached|");
}

#[test]
fn an_http_request_with_too_many_headers_is_refused_before_its_end() {
    let server = Launch::new().flags("--metrics 127.0.0.1:0").start();
    let status = |count, end| {
        let request = format!("GET /health HTTP/1.1|{}{end}", "Name: value|".repeat(count));
        Client::tcp(server.addresses("metrics")[0]).ask(&request)
    };
    assert_eq!([status(64, "|"), status(65, "")], ["HTTP/1.1 200 OK", "HTTP/1.1 400 Bad Request"]);
}

#[test]
fn a_flag_past_its_limit_is_named_with_that_limit() {
    let long_template = format!("--invalidate t={}", "k".repeat(251));
    for (flags, limit) in [
        ("-I 1025m -m 4096", "1024m"),
        ("--threads 1025", "1024"),
        ("--cpus 1024", "below 1024"),
        ("--lease-seconds 86401", "86400"),
        ("--lease-interval-seconds 86401", "86400"),
        ("--stale-seconds 86401", "86400"),
        ("--busy-poll 61m", "at most 1h"),
        ("--server-timeout 3600001", "3600000"),
        ("--max-window 1000001", "1000000"),
        ("--max-lag 19ms", "at least 20ms"),
        (&long_template, "250 bytes"),
    ] {
        let (code, log) = Launch::bare().flags("-p -1 -u root").flags(flags).fail();
        let flag = flags.split(' ').next().unwrap();
        assert!(matches!(code, 1 | 64) && log.contains(flag) && log.contains(limit), "{log}");
    }
}

#[test]
fn a_configuration_is_taken_up_to_each_limit_and_then_refused_with_it() {
    let pool = |rest: String| format!("[pool.default]\nservers = ['a:1']\n{rest}");
    let server = |address: String| format!("pool.default.servers = ['{address}']");
    let inheriting = |count: usize| {
        let heir = |at| format!(r#", "p{at}": {{"inherit": "p{}"}}"#, at + 1);
        let heirs: String = (1..count).map(heir).collect();
        format!(r#"{{"pools": {{"p{count}": {{"servers": []}}{heirs}}}, "route": "PoolRoute|p1"}}"#)
    };
    // Each is named before it is used, so that they do not nest.
    let chained = |count: usize| {
        let all = Vec::from_iter((0..count - 1).map(|at| format!("h{at}")));
        let route = format!(r#"{{"type": "RandomRoute", "children": {all:?}}}"#);
        handles(1, count - 2, |inner| format!(r#""AllAsyncRoute|{inner}""#), &route)
    };
    let nested = |count| format!(r#"{{"route": "{}NullRoute"}}"#, "HashRoute|".repeat(count - 1));
    let cases: [Case; 12] = [
        (10_000, "10000 servers", &|width| handles(width, 0, |it| it, r#""AllSyncRoute|h0""#)),
        (100_000, "100000 routes", &|width| handles(width, 0, |it| it, r#""HashRoute|h0""#)),
        (200, "200 routes", &chained),
        (64, "64 deep", &nested),
        (16, "16 deep", &inheriting),
        (200, "200 bytes", &|bytes| server("h".repeat(bytes) + ":1")),
        (107, "107 bytes", &|bytes| server(format!("unix:{}", "p".repeat(bytes)))),
        (250, "250 bytes", &|bytes| pool(format!("salt = '{}'", "s".repeat(bytes)))),
        (250, "250 bytes", &|bytes| {
            pool(format!("[pool.{}]\nservers = ['a:1']", "p".repeat(bytes)))
        }),
        (1_000_000, "a million", &|most| pool(format!("hash = 'twemproxy'\nweights = [{most}]"))),
        (3600, "to 1h", &|seconds| pool(format!("timeout = '{seconds}s'"))),
        (30, "to 30d", &|days| pool(format!("max_ttl = '{days}d'"))),
    ];
    for (limit, cause, text) in cases {
        let (within, (code, log)) = (validate(&text(limit)), validate(&text(limit + 1)));
        assert_eq!(within.0, 0, "{cause}: {}", within.1);
        assert!(code == 78 && log.contains(cause), "{cause}: {code} {log}");
    }
}
