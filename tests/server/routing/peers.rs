//! A migration keeps its hits: what other software has placed, a router finds.

use std::process::Command;

use super::twemproxy::Twemproxy;
use crate::harness::{Deployment, Launch, Server, run_tool};

const KEYS: usize = 1000;

fn key(number: usize) -> String {
    format!("user:{{{}}}:é{number}", number / 2)
}

#[track_caller]
fn check(settings: &str, place: impl FnOnce(&[Server; 3])) {
    let servers = [(); 3].map(|()| Launch::new().flags("-t 1").start());
    let deployment = Deployment::new(
        &format!("[pool.default]\nservers = ['$0', '$1', '$2']\n{settings}"),
        &servers.each_ref(),
    );
    place(&servers);
    assert!(servers.iter().all(|server| server.connect().stat("curr_items") > 50));
    let router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    assert_eq!(
        (0..KEYS).filter(|&number| client.get(&key(number)).is_some()).count(),
        KEYS,
        "{settings}"
    );
}

#[test]
fn keys_are_where_twemproxy_puts_them() {
    for (settings, theirs, suffixes) in [
        ("hash = 'twemproxy'", "hash: fnv1a_64", ["1", "1", "1"]),
        ("hash = 'twemproxy-md5'\nweights = [1, 2, 4]", "hash: md5", ["1", "2", "4"]),
        (
            "hash = 'twemproxy'\nnames = ['x', 'y', 'z']\nhash_tag = '{}'",
            "hash_tag: '{}'",
            ["1 x", "1 y", "1 z"],
        ),
    ] {
        check(settings, |servers| {
            let entry = |(server, suffix): (&Server, _)| format!("{}:{suffix}", server.address());
            let entries = Vec::from_iter(servers.iter().zip(suffixes).map(entry));
            let pool = format!("distribution: ketama\n  {theirs}");
            let twemproxy = Twemproxy::start(&[pool], &entries);
            let mut client = twemproxy.connect(0);
            (0..KEYS).for_each(|number| client.set(&key(number), "v"));
        });
    }
}

#[test]
fn keys_are_where_libmemcached_puts_them() {
    for (settings, mode) in [
        ("hash = 'libmemcached'\nweights = [1, 2, 3]", "compatible"),
        ("hash = 'libmemcached-consistent'", "consistent"),
    ] {
        check(settings, |servers| {
            let ports = servers.iter().map(|server| server.address().port().to_string());
            let mut php = Command::new("php");
            php.args([
                "tests/clients/place_with_php.php",
                mode,
                &ports.collect::<Vec<_>>().join(","),
            ]);
            run_tool(php.args((0..KEYS).map(key)));
        });
    }
}
