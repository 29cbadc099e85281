//! mcrouter's command lines. `security/tls_port.rs` has its flags for TLS.

use std::collections::HashSet;
use std::fs;
use std::net::{SocketAddr, TcpStream};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use super::health;
use crate::harness::{
    Client, Deployment, Launch, Server, free_address, private_address, wait_until,
};

/// These lists have every long flag of mcrouter. One that takes a value is followed by a sample.
const IMPLEMENTED: &str = "\
    async-dir=spool asynclog-disable connect-timeout-retries=5 cross-cluster-timeout-ms=5 \
    cross-region-timeout-ms=5 disable-miss-on-get-errors disable-reload-configs enable-flush-cmd \
    file-observer-poll-period-ms=5 group-remote-errors keepalive-count=5 keepalive-idle=5 \
    keepalive-interval=5 listen-addresses=127.0.0.1 max-client-outstanding-reqs=5 max-conns=5 \
    num-proxies=5 pid-file=pid port=5000,5001 probe-timeout-initial=5 probe-timeout-max=5 \
    proxy-max-inflight-requests=5 proxy-threads=5 retry-timeout=5 route-prefix=/a/b/ \
    send-invalid-route-to-default server-timeout=5 target-max-inflight-requests=5 \
    target-max-pending-requests=5 tcp-listen-backlog=5 timeouts-until-tko=5 \
    unix-domain-sock=socket validate-config within-cluster-timeout-ms=5";
/// These need others, or files, or macros, or end the process.
const IMPLEMENTED_AND_TESTED_APART: &str = "\
    config config-file config-params config-str help pem-ca-path pem-cert-path pem-key-path server-pem-ca-path \
    server-pem-cert-path server-pem-key-path service-name ssl-port ssl-require-peer-certs version";
const IGNORED: &str = "\
    additional-ssl-service-identities=5 big-value-batch-size=5 big-value-hide-reply-flag \
    client-timeout=5 collect-rxmit-stats-every-hz=5 config-dump-root=5 constantly-reload-configs \
    core-multiplier-threshold=5 debug-fifo-root=5 default-qos-class=5 default-qos-path=5 \
    delete-carbon-instance-upon-init-failure destination-rate-limiting disable-failure-logging \
    disable-fibers-use-guard-pages disable-request-deadline-check \
    disable-send-to-main-shard-split dump_preprocessed_config_enabled enable-compression \
    enable-logging-route enable-pass-through-mode enable-server-compression enable-ssl-tfo \
    external-carbon-connection-log-max-burst=5 external-carbon-connection-log-rate-per-hour=5 \
    external-carbon-connection-log-sample-rate=5 external-carbon-connection-logging-enabled \
    fibers-max-pool-size=5 fibers-pool-resize-period-ms=5 fibers-record-stack-size-every=5 \
    fibers-stack-size=5 file-observer-sleep-before-update-ms=5 force-same-thread gets \
    jemalloc-nodump-buffers key-client-binding-nonlookaside-verifier=5 log-path=5 \
    logging-rtt-outlier-threshold-us=5 max-dumped-config-age=5 max-no-flush-event-loops=5 \
    max-rxmit-reconnect-threshold=5 max-shadow-token-map-size=5 \
    max_preprocessed_config_history=5 min-rxmit-reconnect-threshold=5 num-listening-sockets=5 \
    pool-stats-config-file=5 post-reconfiguration-delay-ms=5 postprocess-logging-route \
    proxy-cpu-interval-s=5 reconfiguration-delay-ms=5 reconfiguration-jitter-ms=5 remote-thread \
    reqs-per-read=5 reset-inactive-connection-interval=5 retain-source-ip \
    rxmit-latency-deviation-us=5 server-load-interval-ms=5 server-ssl-service-identity=5 \
    skip-sanity-checks ssl-connection-cache ssl-handshake-offload \
    ssl-service-identity-authorization-log ssl-service-identity=5 ssl-use-ktls12 \
    ssl-verify-peers stats-async-queue-length=5 stats-logging-interval=5 stats-root=5 \
    tcp-rto-min=5 tcp-zero-copy-threshold=5 test-mode tfo-queue-size=5 thread-affinity \
    thrift-compression-threshold=5 tls-prefer-ocb-cipher tls-ticket-key-seed-path=5 \
    use-asynclog-version2 use-compact-serialization use-mux-io-thread-pool verbosity=5 \
    xdp-tx-truncate-bytes=5";
const REFUSED: &str = "\
    acl-checker-enable acl-checker-enforce additional-config-params=5 allow-only-gets \
    big-value-split-threshold=5 carbon-router-name=5 cluster-pools-timeout=5 \
    connection-limit=5 core-multiplier=5 disable-shard-split-route disable-tko-tracking \
    enable-axonlog enable-qos enable-service-router key-client-binding-enable \
    key-client-binding-nonlookaside-enable listen-sock-fd=5 maximum-soft-tkos=5 no-network \
    prefix-acl-checker-enable proxy-max-inflight-shadow-requests=5 \
    proxy-max-throttled-requests=5 regional-pools-timeout=5 runtime-vars-file=5 \
    ssl-service-identity-authorization-enforce target-max-shadow-requests=5 \
    thrift-listen-sock-fd=5 thrift-port=5 use-thrift waiting-request-timeout-ms=5";

const ONE_POOL: &str = r#"{ "pools": { "A": { "servers": ["$0"] } }, "route": "PoolRoute|A" }"#;

fn name(flag: &str) -> String {
    format!("--{}", flag.split('=').next().unwrap())
}

/// Each value is an argument of its own.
fn validate(flags: &str) -> (i32, String) {
    let flags = flags.split(' ').map(|flag| format!("--{} ", flag.replace('=', " ")));
    let launch = Launch::bare().flags(&flags.collect::<String>());
    launch.arguments(["--validate-config", "--config", r#"{ "route": "NullRoute" }"#]).fail()
}

fn router_of(server: SocketAddr, flags: &str) -> (Deployment, Server) {
    let deployment = Deployment::new(&ONE_POOL.replace("$0", &server.to_string()), &[]);
    let router = deployment.used_by(Launch::bare().flags("-p -1 -u root --num-proxies 1 --no-pin"));
    let router = router.flags(flags).start();
    (deployment, router)
}

/// The kernel's rows for the TCP connections to an address.
fn connections_to(address: SocketAddr) -> Vec<Vec<String>> {
    let SocketAddr::V4(address) = address else { panic!("{address} is not IPv4") };
    let ip = u32::from_ne_bytes(address.ip().octets());
    let (peer, table) = (format!("{ip:08X}:{:04X}", address.port()), "/proc/net/tcp");
    let table = fs::read_to_string(table).unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace().map(str::to_owned)));
    rows.filter(|row| row[2] == peer).collect()
}

fn option(client: &mut Client, name: &str) -> String {
    client.get(&format!("__mcrouter__.options({name})")).unwrap()
}

#[test]
fn each_long_flag_is_implemented_or_ignored_in_one_line_or_refused_by_name() {
    let (code, log) = validate(IMPLEMENTED);
    assert!(code == 0 && !log.contains("no effect"), "{log}");

    let (code, log) = validate(IGNORED);
    let names = Vec::from_iter(IGNORED.split(' ').map(name)).join(", ");
    assert!(code == 0 && log.contains(&format!("no effect here: {names}\n")), "{log}");

    for flag in REFUSED.split(' ') {
        let (code, log) = validate(flag);
        assert!(code == 64 && log.contains(&format!("{} asks for", name(flag))), "{log}");
    }
    let (code, log) = validate("big-value-split-threshold=0");
    assert!(code == 0 && log.contains("no effect here: --big-value-split-threshold"), "{log}");
}

#[test]
fn the_manual_has_each_flag_in_its_section() {
    let manual = include_str!("../../../docs/mcrouter-flags.md");
    for (title, flags) in [
        ("Implemented", IMPLEMENTED),
        ("Implemented", IMPLEMENTED_AND_TESTED_APART),
        ("Ignored", IGNORED),
        ("Refused", REFUSED),
    ] {
        let section = manual.split("\n## ").find(|section| section.starts_with(title)).unwrap();
        for flag in flags.split(' ') {
            assert!(section.contains(&format!("`{}`", name(flag))), "{flag}");
        }
    }
}

#[test]
fn a_command_line_with_mcrouters_short_flags_has_their_meanings() {
    let cache = Launch::new().start();
    let deployment = Deployment::new(ONE_POOL, &[&cache]);
    let (first, spools) = (private_address(), deployment.directory.path().join("spools"));
    let second =
        std::iter::repeat_with(|| free_address(first.ip())).find(|it| *it != first).unwrap();
    let ports = format!("{},{}", first.port(), second.port());
    let router = Launch::bare()
        .flags(&format!("-u root -l {} -p {ports} -t 20000 -R /a/b/ -r 70 -v 2", first.ip()))
        .flags("--proxy-threads 1 -L /absent/log -K 4 -I 77 -i 9 --tcp-listen-backlog 33")
        .arguments(["-f", deployment.file.to_str().unwrap(), "-a", spools.to_str().unwrap()])
        .start();
    assert!(router.has_logged("no effect here: --verbosity, --log-path") && spools.is_dir());
    Client::tcp(first).set("/a/b/k", "v");
    let client = &mut Client::tcp(second);
    assert_eq!(client.get("k").as_deref(), Some("v"));
    for (name, value) in [
        ("server_timeout_ms", "20000"),
        ("num_proxies", "1"),
        ("default_route", "/a/b/"),
        ("probe_delay_initial_ms", "70"),
        ("keepalive_idle_s", "77"),
        ("tcp_listen_backlog", "33"),
        ("ports", &ports),
        ("absent", "ERROR: options: option absent not found"),
    ] {
        assert_eq!(option(client, name), value);
    }
    wait_until("a keepalive is due within -I", || {
        let mut rows = connections_to(cache.address()).into_iter();
        let ticks = rows.find_map(|row| u32::from_str_radix(row[5].strip_prefix("02:")?, 16).ok());
        ticks.is_some_and(|ticks| ticks <= 7700)
    });
}

#[test]
fn a_number_of_threads_that_may_be_a_timeout_is_refused_or_warned_of() {
    let launch = Launch::bare().arguments(["--config-str", r#"{ "route": "NullRoute" }"#]);
    let launch = launch.flags("--validate-config");
    launch.clone().flags("-t 1000").assert_refused(64, "--num-proxies or --server-timeout");
    let (code, log) = launch.flags("-t 10 -I 7200").fail();
    assert!(code == 0 && log.contains("-t 10 is the") && log.contains("-I 7200 is the"), "{log}");
}

#[test]
fn a_router_takes_as_many_connections_as_it_has_descriptors_for() {
    let cache = Launch::new().start();
    let deployment = Deployment::new(ONE_POOL, &[&cache]);
    let launch = deployment.used_by(Launch::new().limit("--nofile=1024:4000"));
    for (flags, limit) in [
        ("", 3000),
        ("--max-conns=0", 3000),
        ("-c 7 --max-conns=1", 3000),
        ("--max-conns=2", 2),
        ("--max-conns=0 -c 1", 1),
    ] {
        let router = launch.clone().flags(flags).start();
        assert_eq!(router.connect().stat("max_connections"), limit, "{flags}");
    }
    assert_eq!(cache.connect().stat("max_connections"), 1024);
}

#[test]
fn requests_past_a_servers_limit_queue_and_then_fail() {
    let cache = Launch::new().start();
    let flags = "--target-max-inflight-requests 4 --target-max-pending-requests 10 \
                 --disable-miss-on-get-errors";
    let (_deployment, router) = router_of(cache.address(), flags);
    let (mut client, mut observer) = (router.connect(), router.connect());
    client.set("k", "v");
    cache.freeze();
    client.send(&"get k|".repeat(20));
    wait_until("the queue is full", || health(&mut observer, &cache).contains("pending_reqs:10 "));
    cache.signal(Signal::SIGCONT);
    let mut hits = 0;
    for _ in 0..20 {
        if client.line() != "SERVER_ERROR local error" {
            client.expect("v|END|");
            hits += 1;
        }
    }
    // The router's two polls may have been among those in flight.
    assert!((12..=14).contains(&hits), "{hits}");
}

#[test]
fn a_limit_on_requests_in_flight_loses_none_and_keeps_each_keys_order() {
    let cache = Server::memcached();
    for flag in ["--target-max-inflight-requests 1", "--max-client-outstanding-reqs 1"] {
        let (_deployment, router) = router_of(cache.address(), flag);
        let pairs = |pair: fn(usize) -> String| (100..400).map(pair).collect::<String>();
        router.connect().check(
            &pairs(|it| format!("set k{} 0 0 3|{it}|get k{0}|", it % 7)),
            &pairs(|it| format!("STORED|VALUE k{} 0 3|{it}|END|", it % 7)),
        );
    }
}

#[test]
fn a_client_at_its_limit_is_not_read() {
    let cache = Launch::new().start();
    let (_deployment, router) = router_of(cache.address(), "--max-client-outstanding-reqs 200");
    let (mut client, mut observer) = (router.connect(), router.connect());
    client.set("k", "v");
    cache.freeze();
    client.send(&"get absent|".repeat(500));
    let mut sent = || observer.stats("count")["cmd_get_out_count"].parse::<u64>().unwrap();
    wait_until("it is at its limit", || sent() >= 200);
    assert_eq!(sent(), 200);
    cache.signal(Signal::SIGCONT);
    client.expect(&"END|".repeat(500));
}

#[test]
fn errors_can_be_grouped() {
    let (_deployment, router) = router_of(private_address(), "--group-remote-errors");
    router.connect().check("set k 0 0 1|v|", "SERVER_ERROR remote error|");
}

#[test]
fn a_connection_that_times_out_is_made_again() {
    // The kernel drops the first packet of a connection while the backlog is full.
    let (address, listener) = (private_address(), Socket::new(Domain::IPV4, Type::STREAM, None));
    let listener = listener.unwrap();
    listener.set_reuse_address(true).unwrap();
    listener.bind(&address.into()).and_then(|()| listener.listen(0)).unwrap();
    let _in_backlog = TcpStream::connect(address).unwrap();
    let flags = "--server-timeout 500 --connect-timeout-retries 100";
    let (_deployment, router) = router_of(address, flags);
    let (mut client, mut observer) = (router.connect(), router.connect());
    client.send("get k|");
    let mut ports = HashSet::new();
    wait_until("it has tried three times", || {
        let unanswered = connections_to(address).into_iter().filter(|row| row[3] == "02");
        ports.extend(unanswered.map(|row| row[1].clone()));
        ports.len() >= 3
    });
    assert_eq!([observer.stat("num_servers_down"), observer.stat("cmd_get")], [0, 0]);
    drop(listener);
    client.expect("END|");
}
