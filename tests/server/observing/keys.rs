//! `lookaside get`, `set`, `delete` and `why`, and the sources of deletes.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::harness::{
    CacheFile, Deployment, Launch, Packet, Server, built, private_address, wait_until,
};

/// The exit code, the standard output and the standard error.
fn run(server: &str, arguments: &[&str], input: &[u8]) -> (i32, Vec<u8>, String) {
    let mut child = Command::new(built("lookaside"))
        .args(arguments)
        .args(["--server", server])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), output.stdout, String::from_utf8(output.stderr).unwrap())
}

fn tool(server: &Server, arguments: &[&str]) -> (i32, Vec<u8>, String) {
    run(&server.address().to_string(), arguments, b"")
}

pub fn why(server: &Server, key: &str) -> String {
    String::from_utf8(tool(server, &["why", key]).1).unwrap()
}

#[track_caller]
pub fn assert_says(server: &Server, key: &str, parts: &[&str]) {
    let text = why(server, key);
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} is not in:\n{text}");
}

#[test]
fn any_bytes_go_in_and_come_out_of_a_cache_a_router_or_memcached() {
    let (cache, memcached) = (Launch::new().start(), Server::memcached());
    let deployment = Deployment::of_one_pool(&[&cache, &memcached]);
    let router = deployment.used_by(Launch::new()).start();
    let value = Vec::from_iter((0..=255).chain(*b"\r\nEND\r\n").cycle().take(200_000));
    for server in [&cache, &memcached, &router] {
        for key in ["plain", "a%20b%0D%0Aflush_all%00%FF", "noreply"] {
            let address = server.address().to_string();
            let on_key = |verb, input| run(&address, &[verb, "--escaped", key], input);
            assert_eq!(on_key("set", &value), (0, vec![], String::new()));
            assert!(on_key("get", b"") == (0, value.clone(), String::new()), "{key}");
            // memcached cannot be asked about the other keys, which must not pass for a miss.
            let may_refuse = key != "plain" && server.pid() != cache.pid();
            let why_is =
                |code| [code, if may_refuse { 69 } else { code }].contains(&on_key("why", b"").0);
            assert!(why_is(0) && on_key("delete", b"").0 == 0, "{key}");
            for verb in ["get", "delete"] {
                let (code, output, log) = on_key(verb, b"");
                assert!(code == 1 && output.is_empty() && log.contains("not found"), "{log}");
            }
            assert!(why_is(1), "{key}");
        }
    }
    assert_eq!(tool(&cache, &["set", "a b", "text", "--ttl", "1h", "--flags", "7"]).0, 0);
    assert_eq!(cache.connect().exchange(&Packet::new(Packet::GET, "a b")).value, b"text");
    cache.connect().check("mg YSBi b f|", "HD f7|");
    assert_says(&cache, "a b", &["a%20b is on", "4 bytes, or"]);
    let text = why(&cache, "a b");
    assert!(text.contains("ttl        1h") || text.contains("ttl        59m"), "{text}");
}

#[test]
fn a_failure_has_another_exit_code_than_a_miss_and_names_its_cause() {
    let cache = Launch::new().flags("-I 1k -X").start();
    let (long, long_with_space) = ("k".repeat(251), "k ".repeat(100));
    for (arguments, expected_code, cause) in [
        (&["get"][..], 64, "<KEY>"),
        (&["get", ""], 64, "empty"),
        (&["get", &long], 64, "251 bytes"),
        (&["delete", &long_with_space], 64, "too long"),
        (&["set", "k", "v", "--ttl", "soon"], 64, "--ttl"),
        (&["set", "k", &"v".repeat(2000)], 69, "too large"),
        (&["why", "k"], 69, "why not allowed"),
    ] {
        let (code, _, log) = tool(&cache, arguments);
        assert!(code == expected_code && log.contains(cause), "{code}: {log}");
    }
    let (code, _, log) = run(&private_address().to_string(), &["get", "k"], b"");
    assert!(code == 69 && log.contains("refused"), "{log}");
    let bad_format = "CLIENT_ERROR bad command line format|";
    cache.connect().check("why|why a c|", &bad_format.repeat(2));
    cache.connect().check("why !! b|", "CLIENT_ERROR error decoding key|");
}

#[test]
fn why_tells_each_cause_and_admits_when_it_knows_none() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new()).flags("-m 4 -I 2k --guard-fills fill:");
    let cache = launch.clone().start();
    let mut client = cache.connect();
    assert_says(&cache, "never", &["never is not on", "not known: it was never stored"]);
    for key in ["kept", "deleted", "page:1", "large", "touched"] {
        client.set(key, "v");
    }
    (0..2).for_each(|_| {
        assert_says(&cache, "kept", &["written at", "ttl        none", "read  never"])
    });
    assert_eq!(client.stat("cmd_get"), 0);

    client.check("delete deleted|delete-prefix page:|touch touched -1|", "DELETED|OK|TOUCHED|");
    client.ask(&format!("set large 0 0 3000|{}|", "v".repeat(3000)));
    client.check("set brief 0 1 1|v|get fill:1|", "STORED|END|");
    cache.connect().check("delete fill:1|", "NOT_FOUND|");
    client.set("fill:1", "late");
    assert_says(&cache, "deleted", &["deleted at 2", "by a client"]);
    assert_says(&cache, "page:1", &["deleted with the prefix page: at", "by a client"]);
    assert_says(&cache, "page:2", &["not known", "any item that it had was deleted with"]);
    assert_says(&cache, "touched", &["expired at 2"]);
    assert_says(&cache, "large", &["a set failed"]);
    assert_says(&cache, "fill:1", &["a fill was dropped"]);
    wait_until("it has expired", || why(&cache, "brief").contains("expired at"));

    let (mut numbers, value) = (0.., "v".repeat(1900));
    client.set("victim", &value);
    wait_until("it has been evicted", || {
        numbers.by_ref().take(300).for_each(|number| client.set(&format!("f:{number}"), &value));
        why(&cache, "victim").contains("is not on")
    });
    assert_says(&cache, "victim", &["evicted at", "without ever being read"]);
    client.check("set deleted 0 0 1|v|flush_all|set heir 0 0 1|v|", "STORED|OK|STORED|");
    wait_until("the flush is its cause", || why(&cache, "deleted").contains("flushed at"));

    let successor = launch.flags("--takeover").start();
    assert_says(&successor, "deleted", &["not known"]);
    assert_says(&successor, "heir", &["heir is on", "age        not known"]);
}

#[test]
fn why_names_the_tags_of_a_value_and_tells_why_each_outdated_one_went() {
    let cache = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = deployment.used_by(Launch::new()).start();
    let (mut client, old, new) = (cache.connect(), "a".repeat(32), "b".repeat(32));
    let value = format!("tag:a {old} tag:b {old} tag:c {old}\nvalue");
    assert_eq!(tool(&cache, &["set", "k", &value, "--flags", "1073741824"]).0, 0);
    for tag in ["tag:a", "tag:b", "tag:c"] {
        client.set(tag, &old);
    }
    assert_says(&cache, "k", &["Its tags are current"]);
    client.check("delete tag:b by=commit:users|", "DELETED|");
    client.set("tag:c", &new);
    for server in [&cache, &router] {
        let causes = ["tag:b is outdated: deleted at", "commit to users", "tag:c is outdated: it"];
        assert_says(server, "k", &causes);
        assert_says(server, "k", &["miss it", "tag:a is current", "read  never"]);
        assert_says(server, "tag:a", &["read  never"]);
    }
    let json = String::from_utf8(tool(&cache, &["why", "k", "--json"]).1).unwrap();
    assert!(json.contains(r#"{"name":"tag:b","is_current":false,"#), "{json}");

    assert_eq!(tool(&cache, &["set", "small", "v", "--ttl", "1000h"]).0, 0);
    assert_says(&cache, "small", &["1 byte, or", "ttl        41d 1"]);
}

#[test]
fn through_a_router_each_server_of_the_key_is_named_with_what_it_knows() {
    let (first, second, gutter) =
        (Launch::new().start(), Launch::new().start(), Server::memcached());
    let file = "pool.default = { servers = ['$0', '$1'], gutter = 'gutter' }\n\
                pool.gutter = { servers = ['$2'], max_ttl = '1h' }";
    let deployment = Deployment::new(file, &[&first, &second, &gutter]);
    let router = deployment.used_by(Launch::new()).start();
    router.connect().set("k", "v");
    let (home, other) =
        if first.connect().get("k").is_some() { (first, second) } else { (second, first) };
    let (address, spare) = (home.address(), format!("k is not on {}", gutter.address()));
    assert_says(&router, "k", &[&format!("k is on {address}"), &spare, "keeps no record"]);
    assert!(!why(&router, "k").contains(&other.address().to_string()));
    router.connect().check("delete k|", "DELETED|");
    assert_says(
        &router,
        "k",
        &[&format!("k is not on {address}\n  cause      deleted"), "by a client"],
    );
    drop(home);
    assert_says(&router, "k", &[&format!("k may be on {address}\n  no answer"), &spare]);

    let closed = Deployment::of_one_pool(&[&other]);
    closed
        .used_by(Launch::new().flags("-X"))
        .start()
        .connect()
        .check("why k|", "CLIENT_ERROR why not allowed|");
}

#[test]
fn watch_shows_the_source_of_each_delete_even_behind_a_router_and_replicas() {
    let (first, second) = (Launch::new().start(), Launch::new().start());
    let file = "pool.default = { servers = ['$0', '$1'], replicated = true }";
    let deployment = Deployment::new(file, &[&first, &second]);
    let router = deployment.used_by(Launch::new()).flags("--enable-flush-cmd").start();
    let mut client = router.connect();
    for (request, event, source) in [
        ("delete k|", "type=deleted key=k ", " by=client"),
        ("delete k by=commit:users@7|", "type=deleted key=k ", " by=commit:users read_at=7"),
        ("delete k 2 by=commit|", "type=deleted key=k ", " by=commit"),
        ("delete-prefix a: by=pipeline:t|", "type=deleted_prefix prefix=a%3A ", " by=pipeline:t"),
        ("flush_all by=pipeline|", "type=flushed ", " by=pipeline"),
    ] {
        let watchers = [&first, &second].map(|server| {
            let mut watcher = server.connect();
            watcher.set("k", "v");
            watcher.check("watch deletions|", "OK|");
            watcher
        });
        client.ask(request);
        for mut watcher in watchers {
            let line = std::iter::repeat_with(|| watcher.line()).find(|it| it.contains(event));
            assert!(line.as_ref().unwrap().ends_with(source), "{line:?}");
        }
    }
    first.connect().check("set by=k 0 0 1|v|delete by=k|", "STORED|DELETED|");
}
