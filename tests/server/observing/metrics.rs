use std::net::TcpStream;

use super::{METRICS, fetch};
use crate::harness::{CacheFile, Client, Deployment, Launch, Server, private_address, wait_until};

#[track_caller]
fn metric(server: &Server, name: &str) -> f64 {
    let (page, start) = (fetch(server, "/metrics").1, format!("lookaside_{name} "));
    let value = page.lines().find_map(|line| line.strip_prefix(&start));
    value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
}

#[test]
fn counters_follow_the_traffic_and_ignore_a_reset() {
    let server = Launch::new().flags(METRICS).start();
    let mut client = server.connect();
    client.set("k", "v");
    assert_eq!(["k", "k", "other"].map(|key| client.get(key).is_some()), [true, true, false]);
    client.check("stats reset|", "RESET|");
    let names = ["get_hits_total", "get_misses_total", "stores_total", "items", "connections"];
    assert_eq!(names.map(|name| metric(&server, name)), [2.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(metric(&server, "service_duration_seconds_count"), 5.0);
    assert!(metric(&server, r#"core_cpu_seconds_total{core="1"}"#) > 0.0);
    assert!(!fetch(&server, "/metrics").1.contains("router"));
}

#[test]
fn a_router_shows_what_it_owes_and_is_not_ready_with_no_server() {
    let launch = Launch::new().at(private_address());
    let cache = launch.clone().start();
    let (deployment, label) =
        (Deployment::of_one_pool(&[&cache]), format!("{{server=\"{}\"}}", cache.address()));
    let router = deployment.used_by(Launch::new()).flags(METRICS).start();
    let state =
        || ["up", "spool_depth"].map(|it| metric(&router, &format!("router_server_{it}{label}")));
    router.connect().set("k", "v");
    assert_eq!(metric(&router, "router_reply_duration_seconds_count"), 1.0);
    assert_eq!((state(), fetch(&router, "/ready").0), ([1.0, 0.0], 200));
    assert_eq!(fetch(&router, "/ready/pipeline"), (503, "it runs no pipeline\n".into()));

    drop(cache);
    router.connect().ask("delete k|");
    assert_eq!(state(), [0.0, 1.0]);
    assert_eq!(["/health", "/ready"].map(|path| fetch(&router, path).0), [200, 503]);
    let _cache = launch.start();
    wait_until("it is ready", || fetch(&router, "/ready").0 == 200);
}

#[test]
fn a_router_whose_routes_need_no_server_is_ready() {
    let deployment = Deployment::new(r#"{"route": "NullRoute"}"#, &[]);
    let router = deployment.used_by(Launch::new()).flags(METRICS).start();
    assert_eq!(fetch(&router, "/ready").0, 200);
}

#[test]
fn neither_idle_nor_bad_requests_keep_a_probe_out_and_a_takeover_keeps_the_port() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new()).flags(METRICS).flags("--takeover");
    let server = launch.clone().start();
    let address = server.addresses("metrics")[0];
    let _idle = [(); 100].map(|()| TcpStream::connect(address).unwrap());
    for (request, status) in [
        ("GET /health?x=1 HTTP/1.0||".into(), "200"),
        ("GET /other HTTP/1.1||".into(), "404"),
        ("POST /metrics HTTP/1.1||".into(), "405"),
        ("stats|".into(), "400"),
        (format!("GET /{}", "x".repeat(8187)), "431"),
    ] {
        assert_eq!(Client::tcp(address).ask(&request).split(' ').nth(1), Some(status));
    }
    let successor = launch.start();
    assert_eq!(server.exit().0, 0);
    assert_eq!((successor.addresses("metrics")[0], fetch(&successor, "/ready").0), (address, 200));
}

#[test]
fn a_server_is_healthy_from_the_moment_that_it_has_started() {
    for _ in 0..10 {
        let server = Launch::new().flags("-t 16 --no-pin --metrics 127.0.0.1:0").start();
        assert_eq!(fetch(&server, "/health"), (200, "ok\n".into()));
    }
}
