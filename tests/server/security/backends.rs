//! Routers, the pipeline and the client, before servers that ask for logins and certificates.

use std::process::Command;
use std::time::Duration;

use lookaside::Builder;
use nix::sys::signal::Signal;

use super::{LOGIN, NAME, Secrets};
use crate::harness::database::{Database, Engine};
use crate::harness::{
    CacheFile, Deployment, Launch, PATIENCE, Server, built, private_address, run_tool, wait_until,
};

pub const GUARDED: &str =
    "-Y @accounts -Z -o ssl_chain_cert=@server.pem,ssl_ca_cert=@ca.pem,ssl_verify_mode=2";
pub const PASS: &str = "--login-file @accounts --pem-ca-path @ca.pem --pem-cert-path @client.pem";

on_both_drivers! {
    fn a_router_reaches_each_pool_as_its_file_says(launch) {
        let secrets = Secrets::new();
        let (guarded, plain) = (secrets.give(Launch::new(), GUARDED).start(), Launch::new().start());
        let address = guarded.addresses("tls")[0];
        for file in [
            format!("tls = true\nfamilies.'p:' = 'p'\npool.default.servers = ['{address}']\npool.p = {{ servers = ['$0'], tls = false }}"),
            format!(r#"{{"pools": {{"s": {{"servers": ["{address}"], "use_ssl": true}}, "p": {{"servers": ["$0"]}}}},
                "route": {{"type": "PrefixSelectorRoute", "policies": {{"p:": "PoolRoute|p"}}, "wildcard": "PoolRoute|s"}}}}"#),
            format!(r#"{{"pools": {{"s": {{"servers": ["{address}:ascii:ssl"], "tls_name": "{NAME}"}},
                           "p": {{"servers": ["$0:ascii:plain"], "security_mech": "ssl"}}}},
                "route": {{"type": "PrefixSelectorRoute", "policies": {{"p:": "PoolRoute|p"}}, "wildcard": "PoolRoute|s"}}}}"#),
        ] {
            let deployment = Deployment::new(&file, &[&plain]);
            let router = secrets.give(deployment.used_by(launch.clone()), PASS).start();
            let (mut client, value) = (router.connect(), "v".repeat(300_000));
            for key in ["k", "p:k"] {
                client.set(key, &value);
                assert!(client.get(key).unwrap() == value);
            }
        }
        assert_eq!(plain.connect().stat("cmd_set"), 3, "it was sent no login");
    }
}

#[test]
fn a_server_that_cannot_be_trusted_or_entered_is_down_and_gets_its_deletes_later() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), GUARDED).start();
    let address = server.addresses("tls")[0];
    let mut direct = secrets.connect(address, Some(&secrets));
    assert_eq!(direct.ask(LOGIN), "STORED");
    let file = |name| format!("pool.default = {{ servers = ['{address}'], tls = '{name}' }}");
    for (name, login, cause) in
        [("other.test", "ada:secret", "not valid for name"), (NAME, "ada:x", "authentication")]
    {
        assert_eq!(direct.ask("set k 0 0 1|v|"), "STORED");
        secrets.write("accounts", login);
        let deployment = Deployment::new(&file(name), &[]);
        let mut router = secrets.give(deployment.used_by(Launch::new()), PASS).start();
        router.connect().ask("delete k|");
        router.await_line(cause);
        assert_eq!(direct.ask("mg k|"), "HD");
        secrets.write("accounts", "ada:secret");
        deployment.write(&file(NAME), &[]);
        router.signal(Signal::SIGHUP);
        wait_until("the delete arrives", || direct.ask("mg k|") == "EN");
    }
}

#[test]
fn a_router_loses_no_delete_while_its_server_turns_logins_on() {
    let (secrets, file) = (Secrets::new(), CacheFile::new());
    let open = file.used_by(Launch::new()).flags("--takeover");
    let first = open.clone().start();
    let deployment = Deployment::of_one_pool(&[&first]);
    let router = secrets.give(deployment.used_by(Launch::new()), "--login-file @accounts").start();
    let mut client = router.connect();
    client.set("k", "v");
    let second = secrets.give(open, "-Y @accounts").start();
    client.ask("delete k|");
    let mut direct = second.connect();
    direct.check(LOGIN, "STORED|");
    wait_until("the delete arrives", || direct.get("k").is_none());
}

#[test]
fn a_reload_that_asks_for_tls_leaves_no_link_in_the_clear() {
    let plain = Launch::new().start();
    let file = |tls| format!("tls = {tls}\npool.default.servers = ['$0']");
    let deployment = Deployment::new(&file(false), &[&plain]);
    let mut router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    client.set("k", "v");
    deployment.write(&file(true), &[&plain]);
    router.signal(Signal::SIGHUP);
    router.await_line("reloaded");
    wait_until("sets fail", || client.ask("set k 0 0 1|v|") != "STORED");
}

#[test]
fn a_reload_that_changes_tls_under_load_fails_and_reorders_nothing() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), GUARDED).start();
    let address = server.addresses("tls")[0];
    let file = |tls: &str| format!("tls = {tls}\npool.default.servers = ['{address}']");
    let deployment = Deployment::new(&file("true"), &[]);
    let router = secrets.give(deployment.used_by(Launch::new()), PASS).start();
    let (mut client, mut direct) = (router.connect(), secrets.connect(address, Some(&secrets)));
    assert_eq!(direct.ask(LOGIN), "STORED");
    client.set("n", "0");
    let (before, mut count) = (direct.connections_so_far(), 0);
    deployment.write(&file(&format!("'{NAME}'")), &[]);
    router.signal(Signal::SIGHUP);
    wait_until("the router has connected again", || {
        let counts: String = (count + 1..=count + 2000).map(|count| format!("{count}|")).collect();
        client.check(&"incr n 1|".repeat(2000), &counts);
        count += 2000;
        direct.connections_so_far() > before
    });
}

#[test]
fn validation_finds_unfit_names_and_files() {
    let secrets = Secrets::new();
    for (tls, flags, cause) in [
        ("'not a name!'", "", "host name"),
        ("'false'", "", "unquoted"),
        ("true", "--pem-ca-path @absent", "No such file"),
        ("true", "--login-file @absent", "No such file"),
        ("true", "-Y @absent", "No such file"),
    ] {
        let file = format!("tls = {tls}\npool.default.servers = ['127.0.0.1:1']");
        let deployment = Deployment::new(&file, &[]);
        let flags = format!("--validate-config {flags}");
        let (code, log) = secrets.give(deployment.used_by(Launch::new()), flags.trim()).fail();
        assert!(code != 0 && log.contains(cause), "{log}");
    }
}

#[test]
fn a_router_logs_in_to_memcached() {
    let (secrets, address) = (Secrets::new(), private_address());
    let _memcached = Server::memcached_at(address, &["-Y", &secrets.path("accounts")]);
    let deployment = Deployment::new(&format!("pool.default.servers = ['{address}']"), &[]);
    let router = secrets.give(deployment.used_by(Launch::new()), "--login-file @accounts").start();
    router.connect().set("k", "v");
    assert_eq!(router.connect().get("k").unwrap(), "v");
}

#[tokio::test]
async fn the_client_and_top_log_in_by_tls() {
    let secrets = Secrets::new();
    let server = secrets.give(Launch::new(), GUARDED).start();
    let address = server.addresses("tls")[0].to_string();
    let trusting = Builder::servers([&address]).timeout(PATIENCE).tls(None);
    let trusting = trusting.tls_roots(secrets.path("ca.pem"));
    let certified =
        trusting.clone().tls_certificate(secrets.path("client.pem"), secrets.path("client.pem"));
    let value = vec![b'v'; 300_000];
    for (builder, is_admitted) in [
        (trusting.login("ada", "secret"), false),
        (certified.clone(), false),
        (certified.clone().login("ada", "secret").tls(Some("other.test")), false),
        (certified.clone().login("ada", "secret"), true),
    ] {
        assert!(!format!("{builder:?}").contains("secret"));
        let client = builder.build().await.unwrap();
        assert_eq!(client.set("k", &value, Duration::MAX).await.is_ok(), is_admitted);
        assert_eq!(client.get("k").await.unwrap().is_some_and(|it| it == value), is_admitted);
    }
    assert!(certified.tls_roots(secrets.path("absent")).build().await.is_err());

    let flags = format!("top -n 1 -i 0.1 --tls {address} {}", PASS.replace('@', &secrets.path("")));
    let show = || run_tool(Command::new(built("lookaside")).args(flags.split(' ')));
    wait_until("top shows the item", || show().split_whitespace().nth(16) == Some("1"));
}

#[test]
fn the_pipeline_and_its_monitor_reach_a_guarded_cluster() {
    let (secrets, database) = (Secrets::new(), Database::new(Engine::Mariadb));
    database.sql("CREATE TABLE users (id int PRIMARY KEY)");
    let caches = [(); 2].map(|()| secrets.give(Launch::new(), GUARDED).start());
    let [near, far] = caches.each_ref().map(|cache| cache.addresses("tls")[0]);
    let [own, other] = [(); 2].map(|()| private_address());
    let file = format!(
        "tls = '{NAME}'
         invalidate.users = ['user:{{id}}']
         [region.east]
         database = '{}'
         cluster.a = {{ routers = ['{own}'], pool.default.servers = ['{near}'] }}
         cluster.b = {{ routers = ['{other}'], pool.default.servers = ['{far}'] }}",
        database.url()
    );
    let deployments = [(); 2].map(|()| Deployment::new(&file, &[]));
    let start = |index: usize, address, flags| {
        let launch = deployments[index].used_by(Launch::new().at(address));
        secrets.give(launch, &format!("{PASS} {flags}")).start()
    };
    let _other = start(1, other, format!("--cluster east/b {GUARDED}"));
    let pipeline =
        start(0, own, "--cluster east/a --state-dir @state --monitor-interval 1ms".into());
    let mut clients = [near, far].map(|address| secrets.connect(address, Some(&secrets)));
    clients.iter_mut().for_each(|client| assert_eq!(client.ask(LOGIN), "STORED"));
    let mut ids = 0..;
    // On a busy machine, a first look may be too late.
    wait_until("the monitor has seen a copy", || {
        let id = ids.next().unwrap();
        for client in &mut clients {
            assert_eq!(client.ask(&format!("set user:{id} 0 0 1|v|")), "STORED");
        }
        database.sql(&format!("INSERT INTO users VALUES ({id})"));
        for client in &mut clients {
            wait_until("it is deleted", || client.ask(&format!("mg user:{id}|")) == "EN");
        }
        pipeline.connect().stat("monitor_copies") > 0
    });
}
