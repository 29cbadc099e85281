//! Key families and the miss-ratio curve, in `stats`, `/metrics` and `top`.

use std::process::Command;

use super::{METRICS, fetch};
use crate::harness::{Client, Deployment, Launch, built, run_tool, wait_until};

fn store(client: &mut Client, prefix: &str, count: usize, value_bytes: usize) {
    let value = "v".repeat(value_bytes);
    let set = |number| format!("set {prefix}{number} 0 0 {value_bytes} noreply|{value}|");
    client.check(&((0..count).map(set).collect::<String>() + "mn|"), "MN|");
}

fn figure(client: &mut Client, family: &str, name: &str) -> u64 {
    let families = client.stats("families");
    let mut fields = families[family].split(' ').filter_map(|field| field.split_once(':'));
    fields.find(|field| field.0 == name).unwrap().1.parse().unwrap()
}

#[test]
fn a_small_cache_has_exact_figures_and_only_a_flag_puts_key_text_in_its_metrics() {
    let [plain, asked] =
        ["", "--metrics-families"].map(|flag| Launch::new().flags(METRICS).flags(flag).start());
    for server in [&plain, &asked] {
        let mut client = server.connect();
        store(&mut client, ":1:post:", 10, 3);
        store(&mut client, ":1:template.cache.sidebar.a1b", 5, 1000);
        for key in [":1:post:1", ":1:post:2", ":1:post:77", "\"}\x1b"] {
            client.get(key);
        }
        client.check(
            "stats families|",
            "STAT :1:template.cache.sidebar.* items:5 bytes:5240 hits:0 misses:0 evictions:0|\
             STAT :1:post:* items:10 bytes:240 hits:2 misses:1 evictions:0|\
             STAT * items:0 bytes:0 hits:0 misses:1 evictions:0|END|",
        );
        let page = fetch(server, "/metrics").1;
        assert!(page.contains("lookaside_estimated_miss_ratio{size=\"0.25x\"} 0.5\n"), "{page}");
    }
    assert!(!fetch(&plain, "/metrics").1.contains(":1:"));
    assert!(fetch(&asked, "/metrics").1.contains("family_items{family=\":1:post:*\"} 10\n"));

    let addresses = [&plain, &asked].map(|server| server.address().to_string());
    wait_until("top has both answers", || {
        let mut top = Command::new(built("lookaside"));
        let frame = run_tool(top.args(["top", "-n", "1", "-i", "0.1"]).args(&addresses));
        let row = frame.lines().find(|line| line.ends_with(" :1:post:*")).unwrap_or_default();
        row.split_whitespace().take(2).eq(["480", "20"]) && frame.contains("0.25x 50.0%  0.5x")
    });
}

#[test]
fn a_large_cache_is_estimated_and_evictions_go_to_their_family() {
    let server = Launch::new().flags("-m 8").start();
    let mut client = server.connect();
    store(&mut client, "small:", 30_000, 1);
    store(&mut client, "large:", 3000, 1000);
    assert!(figure(&mut client, "small:*", "items").abs_diff(30_000) < 1500);
    assert!(figure(&mut client, "large:*", "bytes").abs_diff(3000 * 1032) < 400_000);
    // The older items go first, and after so many only one eviction in 32 may be sampled. So
    // thousands of pages must go too.
    store(&mut client, "page:", 10_000, 3000);
    for (family, stored) in [("small:*", 30_000), ("page:*", 10_000)] {
        let gone = stored - figure(&mut client, family, "items");
        let evictions = figure(&mut client, family, "evictions");
        assert!(gone > 5000 && evictions.abs_diff(gone) < gone / 3, "{family} {evictions} {gone}");
    }
}

#[test]
fn the_curve_shows_where_a_loop_begins_to_fit_and_starts_again_at_a_reset() {
    let server = Launch::new().flags("-m 8").start();
    let (mut client, value) = (server.connect(), "v".repeat(20_000));
    for round in 0..3 {
        for key in (0..600).map(|number| format!("k:{number}")) {
            if client.get(&key).is_none() {
                client.set(&key, &value);
            }
        }
        if round == 0 {
            client.check("stats reset|", "RESET|");
        }
    }
    let curve = client.stats("mrc");
    let ratio = |size| curve[&format!("miss_ratio_{size}x")].parse::<f64>().unwrap();
    assert_eq!((&*curve["reads"], &*curve["bytes_2x"]), ("1200", "16777216"));
    assert!(ratio("0.25") > 0.8 && ratio("1") > 0.3, "{curve:?}");
    assert_eq!([ratio("2"), ratio("4")], [0.0; 2]);
}

#[test]
fn the_misses_of_a_key_count_once_only_if_a_fill_follows_them() {
    let server = Launch::new().start();
    let mut client = server.connect();
    // The two are told apart for only a moment.
    wait_until("no second has ended in between", || {
        client.check("stats reset|delete filled noreply|", "RESET|");
        client.check("get filled filled absent absent|set filled 0 0 1|v|", "END|STORED|");
        let curve = client.stats("mrc");
        (&*curve["misses"], &*curve["miss_ratio_1x"]) == ("4", "0.7500")
    });
}

#[test]
fn a_router_and_a_cache_with_dumps_disabled_refuse() {
    let cache = Launch::new().flags("-X").start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = deployment.used_by(Launch::new()).start();
    for request in ["stats families", "stats mrc"] {
        let line = format!("{request}|");
        cache.connect().check(&line, &format!("CLIENT_ERROR {request} not allowed|"));
        assert!(router.connect().ask(&line).contains("ask each of its servers"));
    }
}
