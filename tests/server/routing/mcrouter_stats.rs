//! A router's reports, as mcrouter's tools ask for them.

use std::collections::BTreeMap;
use std::fs;

use nix::sys::signal::Signal;

use super::{await_all_up, health};
use crate::harness::{Client, Deployment, Launch, Server, private_address, wait_until};

const NOT_LISTED: &str = "SERVER_ERROR a router does not list items; ask each of its servers|";
const LISTINGS: [&str; 6] = [
    "stats items|",
    "stats slabs|",
    "stats sizes|",
    "stats cachedump 1 0|",
    "lru_crawler metadump all|",
    "lru_crawler mgdump hash|",
];

/// Every stat but two must be a number, or mcrouter_exporter shows it as NaN.
fn numbers(client: &mut Client, group: &str) -> BTreeMap<String, f64> {
    let stats = client.stats(group).into_iter();
    let numeric = stats.filter(|(name, _)| name != "version" && name != "commandargs");
    numeric.map(|(name, value)| (name, value.parse().unwrap())).collect()
}

#[test]
fn stats_all_counts_what_clients_ask_and_what_servers_are_sent() {
    let servers = [Launch::new().start(), Server::memcached()];
    let deployment = Deployment::new(
        r#"{ "pools": { "A": { "servers": ["$0"] }, "B": { "servers": ["$1"] } },
             "route": { "type": "OperationSelectorRoute", "default_policy": "PoolRoute|A",
                 "operation_policies": { "set":
                     { "type": "AllSyncRoute", "children": ["PoolRoute|A", "PoolRoute|B"] } } } }"#,
        &servers.each_ref(),
    );
    let router = deployment.used_by(Launch::new()).flags("--guard-fills secret").start();
    let client = &mut router.connect();
    client.set("k", "1");
    client.check("get k a b|", "VALUE k 0 1|1|END|");
    client.check("gets a|add k 0 0 1|2|incr k 1|", "END|NOT_STORED|2|");
    client.check("touch k 0|delete k|delete k|", "TOUCHED|DELETED|NOT_FOUND|");

    let all = numbers(client, "all");
    for (name, count) in [
        ("cmd_get_count", 3),
        ("cmd_gets_count", 1),
        ("cmd_set_count", 1),
        ("cmd_set_out_all_count", 2),
        ("cmd_delete_count", 2),
        ("cmd_incr_count", 1),
        ("cmd_lease_get_count", 0),
        ("request_replied_count", 10),
        ("request_success_count", 10),
        ("result_error_count", 0),
        ("num_client_connections", 1),
        ("num_proxies", 2),
        ("num_servers_up", 2),
        ("pid", router.pid()),
    ] {
        assert_eq!(all[name], f64::from(count), "{name}");
    }
    assert!(0.0 < all["cmd_get"] && all["cmd_get"] <= 3.0 && all["duration_us"] > 0.0);
    assert!(all["ps_rss"] > 1e6 && all["ps_vsize"] > all["ps_rss"]);
    assert_eq!(all["start_time"] + all["uptime"], all["time"]);
    assert_eq!(["cmd_get", "get_hits", "delete_misses"].map(|it| client.stat(it)), [4, 1, 1]);

    let arguments = &client.stats("all")["commandargs"];
    assert!(arguments.contains("--server-timeout=60000") && !arguments.contains("secret"));
    assert!(numbers(client, "detailed").keys().eq(all.keys()));
    assert!(numbers(client, "count").keys().eq(all.keys().filter(|it| it.ends_with("_count"))));
    assert_eq!(numbers(client, "cmd-error").len(), 28);
    assert!(client.stats("version")["mcrouter-version"].starts_with("lookaside "));
    assert!(client.stats("suspect_servers").is_empty() && client.stats("external").is_empty());
    let line = health(client, &servers[0]);
    assert!(
        line.ends_with("; found:1 notfound:4 stored:2 notstored:1 deleted:1 touched:1"),
        "{line}"
    );
    servers[0].connect().check("stats all|", "ERROR|");

    fs::write(&deployment.file, "{").unwrap();
    wait_until("the reload fails", || numbers(client, "all")["config_failures"] > 0.0);
}

#[test]
fn failovers_and_shadow_requests_count_only_under_names_with_all() {
    let (cache, dead) = (Launch::new().start(), Launch::new().at(private_address()).start());
    let deployment = Deployment::new(
        r#"{ "pools": { "live": { "servers": ["$0"] }, "dead": { "servers": ["$1"] } },
             "route": { "type": "PrefixSelectorRoute", "wildcard": "DevNullRoute", "policies": {
                 "f": { "type": "FailoverRoute",
                     "children": ["PoolRoute|dead", "PoolRoute|dead", "PoolRoute|live"] },
                 "s": { "type": "PoolRoute", "pool": "live", "shadows": [{
                     "target": "AllAsyncRoute|PoolRoute|live",
                     "index_range": [0, 1], "key_fraction_range": [0, 1] }] } } } }"#,
        &[&cache, &dead],
    );
    drop(dead);
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    client.check("get f|get s|get other|get another|", "END|END|END|END|");

    let all = numbers(client, "all");
    for (name, count) in [
        ("cmd_get_out_count", 1),
        ("cmd_get_out_all_count", 3),
        ("result_error_count", 1),
        ("result_error_all_count", 2),
        ("dev_null_requests", 2),
    ] {
        assert_eq!(all[name], f64::from(count), "{name}");
    }
}

#[test]
fn servers_that_fail_are_suspect_until_they_are_back() {
    let launch = Launch::new().at(private_address());
    let server = launch.clone().start();
    let name = server.address().to_string();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).flags("-t 1 --server-timeout 500").start();
    let client = &mut router.connect();
    wait_until("it is connected", || health(client, &server).contains(" up:1"));

    server.freeze();
    assert!(client.ask("set k 0 0 1|v|").starts_with("SERVER_ERROR"));
    let line = health(client, &server);
    assert!(line.contains(" soft_tko "), "{line}");
    server.signal(Signal::SIGKILL);
    wait_until("it refuses connections", || health(client, &server).contains(" hard_tko "));
    assert!(client.stats("suspect_servers")[&name].starts_with("status:tko num_failures:"));
    let before = numbers(client, "all");
    assert_eq!(client.get("k"), None);
    let after = numbers(client, "all");
    for name in ["result_tko_count", "result_error_all_count", "request_error_count"] {
        assert_eq!(after[name], before[name] + 1.0, "{name}");
    }
    for name in
        ["num_servers_down", "num_suspect_servers", "asynclog_requests", "asynclog_spool_success"]
    {
        assert_eq!(after[name], 1.0, "{name}");
    }

    drop(server);
    let _server = launch.start();
    await_all_up(client);
    // A busy machine can make another poll time out.
    wait_until("it is no longer suspect", || client.stats("suspect_servers").is_empty());
}

#[test]
fn metaget_shows_when_items_expire() {
    let cache = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = deployment.used_by(Launch::new()).start();
    cache.connect().check("set a 0 0 1|v|set b 0 2000000000 1|v|", "STORED|STORED|");
    for mut client in [cache.connect(), router.connect()] {
        let never = "META a age: unknown; exptime: 0; from: unknown; is_transient: 0|";
        client.check("metaget a absent b|", never);
        let line = client.line();
        let time: u64 = line.split([' ', ';']).nth(6).unwrap().parse().unwrap();
        assert!(time.abs_diff(2_000_000_000) < 60, "{line}");
        client.check("metaget absent|", "END|END|");
    }
}

#[test]
fn a_router_lists_items_only_if_its_own_store_has_them_all() {
    let cache = Launch::new().start();
    let deployment = Deployment::new("pool.default.servers = ['local']", &[]);
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    let keys = || (0..40).map(|number| format!("k{number}"));
    keys().for_each(|key| client.set(&key, "v"));
    assert!(!client.stats("items").is_empty());
    client.send("lru_crawler mgdump hash|");
    let lines = std::iter::repeat_with(|| client.line()).take_while(|line| line != "EN");
    assert_eq!(lines.filter(|line| line.starts_with("mg k")).count(), 40);

    // The move lists the own store, which clients no longer can.
    deployment.write("pool.default.servers = ['local', '$0']", &[&cache]);
    wait_until("it has reloaded", || client.stat("num_servers") == 2);
    LISTINGS.iter().for_each(|listing| client.check(listing, NOT_LISTED));
    super::await_move(client);
    assert!(keys().any(|key| cache.connect().get(&key).is_some()));
    assert!(keys().all(|key| client.get(&key).is_some()));

    keys().for_each(|key| client.set(&key, "new"));
    deployment.write("pool.default.servers = ['local']", &[]);
    wait_until("it has reloaded", || client.stat("num_servers") == 1);
    super::await_move(client);
    assert!(keys().all(|key| client.get(&key).as_deref() == Some("new")));
}
