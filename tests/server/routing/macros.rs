//! mcrouter's macros in a running router.

use std::fs;

use md5::{Digest, Md5};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde_json::{Value, json};

use super::{await_move, route};
use crate::harness::{Client, Deployment, Launch, Server, wait_until};

const IMPORTING: &str = r#"{"pools": {"a": "@import(pool.json)"}, "route": "PoolRoute|a"}"#;

fn ask(client: &mut Client, question: &str) -> String {
    let header = client.ask(&format!("get __mcrouter__.{question}|"));
    let bytes = client.read_bytes(header.rsplit(' ').next().unwrap().parse().unwrap());
    client.expect("|END|");
    String::from_utf8(bytes).unwrap()
}

fn ask_for_json(client: &mut Client, question: &str) -> Value {
    serde_json::from_str(&ask(client, question)).unwrap()
}

fn write(deployment: &Deployment, name: &str, value: Value) {
    fs::write(deployment.directory.path().join(name), value.to_string()).unwrap();
}

fn pool_of(server: &Server) -> Value {
    json!({"servers": [server.address()]})
}

fn await_route(client: &mut Client, server: &Server) {
    wait_until("the route changes", || route(client, "get,k") == [server.address().to_string()]);
}

#[test]
fn a_router_expands_macros_and_shows_the_result_and_its_sources() {
    let server = Launch::new().flags("-t 1").start();
    let text = r#"{
        "macros": {"to": {"type": "macroDef", "params": ["pool"], "result": "PoolRoute|%pool%"}},
        "pools": {"%tier%-%default-region%": "@import(pool.json)"},
        "routes": {"%default-route%": "@if(@isLocalIp(127.0.0.1), @to(web:1-east), NullRoute)"},
        "named_handles": {"@str(%num-proxies%)": "@if(@isLocalIp(127.9.9.9), @fail(no), NullRoute)"}
    }"#;
    let deployment = Deployment::new(text, &[]);
    write(&deployment, "pool.json", pool_of(&server));
    let flags = "--route-prefix /east/a/ --config-params other:x,tier:web:1 -t 2";
    let router = deployment.used_by(Launch::new().flags(flags)).start();
    let mut client = router.connect();
    client.set("k", "v");
    assert_eq!(server.connect().get("k").as_deref(), Some("v"));
    assert_eq!(
        ask_for_json(&mut client, "preprocessed_config"),
        json!({
            "pools": {"web:1-east": pool_of(&server)},
            "routes": {"/east/a/": "PoolRoute|web:1-east"},
            "named_handles": {"2": "NullRoute"},
        })
    );
    let digest = |text: &str| hex::encode(Md5::digest(text));
    let import = deployment.directory.path().join("pool.json");
    assert_eq!(
        ask_for_json(&mut client, "config_sources_info"),
        json!({
            "config_file": deployment.file,
            "mcrouter_config": digest(text),
            "config_import": {import.to_str().unwrap(): digest(&pool_of(&server).to_string())},
        })
    );
    assert!(ask(&mut client, "config").starts_with("ERROR"));
}

#[test]
fn imports_are_watched_even_while_they_are_missing_or_broken() {
    let [first, second] = [(); 2].map(|()| Launch::new().flags("-t 1").start());
    let deployment = Deployment::new(IMPORTING, &[]);
    write(&deployment, "pool.json", pool_of(&first));
    let mut router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();

    write(&deployment, "pool.json", json!("@import(later.json)"));
    router.await_line("pools.a > @import(pool.json) > @import(later.json): ");
    assert_eq!(route(&mut client, "get,k"), [first.address().to_string()]);

    write(&deployment, "later.json", pool_of(&second));
    await_route(&mut client, &second);
    write(&deployment, "later.json", pool_of(&first));
    await_route(&mut client, &first);
}

#[test]
fn inline_json_is_shown_and_its_imports_are_watched() {
    let [first, second] = [(); 2].map(|()| Launch::new().flags("-t 1").start());
    let files = Deployment::new("", &[]);
    write(&files, "pool.json", pool_of(&first));
    let path = format!("file:{}/pool.json", files.directory.path().display());
    let text = IMPORTING.replace("pool.json", &path);
    let router = Launch::new().arguments(["--asynclog-disable", "--config", &text]).start();
    let mut client = router.connect();
    assert_eq!(ask(&mut client, "config"), text);
    assert!(ask_for_json(&mut client, "config_sources_info").get("config_file").is_none());
    write(&files, "pool.json", pool_of(&second));
    await_route(&mut client, &second);
}

#[test]
fn keys_move_when_an_import_changed_while_the_router_was_stopped() {
    let [old, new] = [(); 2].map(|()| Launch::new().flags("-t 1").start());
    let deployment = Deployment::new(IMPORTING, &[]);
    write(&deployment, "pool.json", pool_of(&old));
    let router = deployment.used_by(Launch::new()).start();
    router.connect().set("k", "fresh");
    router.stop();

    new.connect().set("k", "stale");
    write(&deployment, "pool.json", pool_of(&new));
    let router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    assert_ne!(client.get("k").as_deref(), Some("stale"));
    await_move(&mut client);
    assert_ne!(client.get("k").as_deref(), Some("stale"));
}

#[test]
fn an_import_that_is_not_a_file_is_refused_without_waiting_for_it() {
    let deployment = Deployment::new(IMPORTING, &[]);
    mkfifo(&deployment.directory.path().join("pool.json"), Mode::S_IRWXU).unwrap();
    deployment.used_by(Launch::new()).assert_refused(78, "is not a regular file");
    deployment.used_by(Launch::new().flags("--config-params x")).assert_refused(1, "NAME:VALUE");
}

#[test]
fn a_deployment_file_is_not_shown_since_it_may_have_passwords() {
    let deployment = Deployment::new("pool.default.servers = ['127.0.0.1:1']", &[]);
    let router = deployment.used_by(Launch::new()).start();
    for question in ["config", "preprocessed_config"] {
        assert!(ask(&mut router.connect(), question).starts_with("ERROR"));
    }
}
