//! mcrouter's route handles at work.

use std::time::Duration;

use serde_json::{Value, json};

use super::server::Condition;
use super::world::{POLICY, World};
use crate::router::shared::Policy;

/// With a pool for each of the servers `a`, `b` and `c`, the pool `abc`, and the pool `none`.
pub fn config(route: &Value) -> String {
    let pools = json!({
        "a": {"servers": ["a:1"]}, "b": {"servers": ["b:1"]}, "c": {"servers": ["c:1"]},
        "abc": {"servers": ["a:1", "b:1", "c:1"]}, "none": {"servers": []},
    });
    json!({"pools": pools, "route": route}).to_string()
}

fn start(route: Value) -> World {
    World::new(&config(&route))
}

fn error(result: &str) -> Value {
    json!({"type": "ErrorRoute", "result": result, "response": result})
}

fn failover(children: Value, field: &str, value: Value) -> World {
    start(json!({"type": "FailoverRoute", "children": children, field: value}))
}

fn hits(world: &mut World, gets: usize) -> usize {
    (0..gets).filter(|_| world.get(0, "k").is_some()).count()
}

fn seconds_left(world: &mut World, host: &str) -> u32 {
    let now = world.now.as_secs() as u32;
    world.server(host).items[&b"k"[..]].end - now
}

fn warm_up() -> Value {
    json!({"type": "WarmUpRoute", "cold": "PoolRoute|a", "warm": "PoolRoute|b", "exptime": 10})
}

#[test]
fn the_warm_side_answers_while_the_cold_side_is_dead_or_full() {
    for is_dead in [true, false] {
        let mut world = start(warm_up());
        world.server("b").put("k", "v");
        match is_dead {
            true => world.server("a").condition = Condition::Dead,
            false => world.server("a").is_full = true,
        }
        assert_eq!(hits(&mut world, 10), 10, "{is_dead}");
        assert!(world.ask(0, "lease-get k|").starts_with("VALUE k 0 1|v|"), "{is_dead}");
        assert_eq!(world.ask(0, "gets k|"), "", "a CAS value would be the warm side's");
        world.ask(0, "set k 0 0 3|new|");
        assert_eq!(world.get(1, "k"), None);
    }
}

#[test]
fn a_warm_ups_copy_lives_for_its_exptime_and_an_inspection_makes_none() {
    let mut world = start(warm_up());
    world.server("b").put("k", "v");
    assert!(world.ask(0, "me k|").starts_with("ME k") && world.value_on("a", "k").is_none());
    assert_eq!(hits(&mut world, 1), 1);
    assert!((9..=10).contains(&seconds_left(&mut world, "a")));
}

#[test]
fn a_failover_limit_holds_back_errors_but_not_the_requests_of_a_dead_server() {
    for (first, expected) in
        [(json!("PoolRoute|a"), 100), (error("tko"), 100), (error("timeout"), 26)]
    {
        let limit = json!({"rate": 0.25, "burst": 2});
        let mut world = failover(json!([first, "PoolRoute|b"]), "failover_limit", limit);
        world.server("a").condition = Condition::Dead;
        world.server("b").put("k", "v");
        assert_eq!(hits(&mut world, 100), expected, "{first}");
    }
}

#[test]
fn only_the_listed_errors_fail_over() {
    for (errors, result, expected) in [
        (json!(["tko"]), "tko", [true, true]),
        (json!(["tko"]), "timeout", [false, false]),
        (json!(["busy"]), "mc_res_busy", [true, true]),
        (json!({"updates": []}), "timeout", [true, false]),
        (json!({"gets": ["tko"]}), "timeout", [false, true]),
        (json!({}), "bad_key", [false, false]),
    ] {
        let mut world = failover(json!([error(result), "PoolRoute|b"]), "failover_errors", errors);
        world.server("b").put("k", "old");
        let got = [hits(&mut world, 1) == 1, world.ask(0, "set k 0 0 1|v|") == "STORED|"];
        assert_eq!(got, expected, "{result}");
        assert_ne!(world.value_on("b", "k").as_deref(), Some("old"));
    }
}

#[test]
fn max_tries_counts_neither_excluded_errors_nor_dead_servers() {
    for (result, excluded, expected) in
        [("timeout", json!([]), 0), ("timeout", json!(["timeout"]), 1), ("tko", json!([]), 1)]
    {
        let children = json!([error("remote_error"), error(result), "PoolRoute|a"]);
        let policy = json!({"type": "InOrderPolicy", "max_tries": 2, "exclude_errors": excluded});
        let mut world = failover(children, "failover_policy", policy);
        world.server("a").put("k", "v");
        assert_eq!(hits(&mut world, 1), expected, "{result} {excluded}");
    }
}

#[test]
fn the_child_with_the_least_failures_is_tried_second() {
    let children = json!([error("tko"), error("timeout"), "PoolRoute|a", "PoolRoute|b"]);
    let policy = json!({"type": "LeastFailuresPolicy", "max_tries": 2});
    let mut world = failover(children, "failover_policy", policy);
    ["a", "b"].into_iter().for_each(|host| world.server(host).put("k", "old"));
    assert_eq!([hits(&mut world, 1), hits(&mut world, 5)], [0, 5]);
    assert_eq!(world.ask(0, "set k 0 0 1|v|"), "STORED|");
    assert_eq!(["a", "b"].map(|host| world.value_on(host, "k")), [Some("v".into()), None]);
}

#[test]
fn a_fill_reaches_the_child_that_gave_its_lease() {
    let mut world = failover(json!("Pool|abc"), "enable_lease_pairing", json!(true));
    world.server("a").condition = Condition::Dead;
    let token = world.ask(0, "lease-get k|").split(' ').nth(2).unwrap().to_owned();
    world.revive("a");
    assert_eq!(world.ask(0, &format!("lease-set k {token} 0 0 1|v|")), "STORED|");
    assert!(world.value_on("b", "k").is_some());
}

#[test]
fn a_failover_within_one_pool_keeps_what_it_has_just_stored() {
    let salted = json!({"type": "HashRoute", "children": "Pool|abc", "salt": "s"});
    let mut world = start(json!({"type": "FailoverRoute", "children": ["PoolRoute|abc", salted]}));
    for key in 0..30 {
        let replies = [0, 1].map(|core| world.ask(core, &format!("add k{key} 0 0 1|v|")));
        assert_eq!(replies, ["STORED|", "NOT_STORED|"]);
        assert!(world.get(0, &format!("k{key}")).is_some());
    }
}

#[test]
fn a_spare_that_is_also_a_shadow_keeps_a_set_but_no_item_that_it_has_refused_to_change() {
    let shadow =
        json!({"target": "PoolRoute|b", "index_range": [0, 1], "key_fraction_range": [0, 1]});
    let first = json!({"type": "PoolRoute", "pool": "a", "shadows": [shadow]});
    let mut world = start(json!({"type": "FailoverRoute", "children": [first, "PoolRoute|b"]}));
    world.ask(0, "set k 0 0 3|old|");
    world.tick();
    assert_eq!(world.value_on("b", "k").as_deref(), Some("old"));
    // The two items now have different CAS values.
    world.server("a").items.get_mut(&b"k"[..]).unwrap().cas = 77;
    assert_eq!(world.ask(0, "cas k 0 0 3 77|new|"), "STORED|");
    world.server("a").condition = Condition::Dead;
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn a_change_leaves_no_old_value_in_a_child_that_another_host_or_request_reads() {
    for route in [
        json!({"type": "HostIdRoute"}),
        json!({"type": "LatestRoute", "failover_count": 1}),
        json!({"type": "LoadBalancerRoute", "algorithm": "two-random-choices"}),
        json!({"type": "LoadBalancerRoute", "failover_count": 3}),
        json!({"type": "FailoverRoute"}),
    ] {
        for (is_same_cache, expected) in [(false, 0), (true, 2)] {
            let mut route = route.clone();
            (route["children"], route["same_cache"]) = ("Pool|abc".into(), is_same_cache.into());
            let mut world = start(route.clone());
            ["a", "b", "c"].into_iter().for_each(|host| world.server(host).put("k", "old"));
            assert_eq!(world.ask(0, "set k 0 0 3|new|"), "STORED|");
            let values = ["a", "b", "c"].map(|host| world.value_on(host, "k"));
            let count = |value| values.iter().filter(|it| it.as_deref() == Some(value)).count();
            assert_eq!([count("new"), count("old")], [1, expected], "{route}");
        }
    }
}

#[test]
fn a_host_id_route_does_not_fail_over() {
    let mut world = start(json!("HostIdRoute|Pool|abc"));
    world.server("a").condition = Condition::Dead;
    world.server("b").put("k", "v");
    assert_eq!(hits(&mut world, 3), 0);
}

#[test]
fn routes_set_or_shorten_an_items_life() {
    let modify = |action, exptime| json!({"type": "ModifyExptimeRoute", "target": "PoolRoute|a", "action": action, "exptime": exptime});
    let gutter = json!({"type": "FailoverWithExptimeRoute", "normal": "ErrorRoute", "failover": "PoolRoute|a"});
    let gutter_with = |seconds: i32| {
        let mut route = gutter.clone();
        route["failover_exptime"] = seconds.into();
        route
    };
    for (route, asked, expected) in [
        (modify("set", 500), 100, 500),
        (modify("min", 500), 100, 100),
        (modify("min", 50), 0, 50),
        (modify("min", 0), 100, 100),
        (gutter.clone(), 0, 60),
        (gutter_with(5), 100, 5),
        (gutter_with(0), 100, 100),
    ] {
        let mut world = start(route.clone());
        world.ask(0, &format!("set k 0 {asked} 1|v|"));
        assert!(seconds_left(&mut world, "a").abs_diff(expected) <= 1, "{route}");
    }
}

#[test]
fn routes_with_no_server_answer_for_themselves() {
    let (null, no_servers) = ("NOT_STORED|", "SERVER_ERROR the pool has no servers|");
    let only_gets =
        json!({"type": "OperationSelectorRoute", "operation_policies": {"get": "NullRoute"}});
    let kinds = [
        "AllSync",
        "AllAsync",
        "Failover",
        "MissFailover",
        "Latest",
        "HostId",
        "Random",
        "LoadBalancer",
    ];
    let empty = kinds.map(|kind| (json!(format!("{kind}Route|Pool|none")), null));
    for (route, expected) in empty.into_iter().chain([
        (json!("DevNullRoute"), null),
        (json!({"type": "NullRoute"}), null),
        (json!("ErrorRoute|no"), "SERVER_ERROR no|"),
        (json!({"type": "ErrorRoute", "response": "no"}), "SERVER_ERROR no|"),
        (json!("PoolRoute|none"), no_servers),
        (json!({"type": "PoolRoute", "pool": "none", "hash": "LoadBalancer"}), no_servers),
        (json!({"type": "HashRoute", "children": [], "error_on_empty": false}), null),
        (only_gets, "SERVER_ERROR no route for this operation|"),
    ]) {
        let mut world = start(route.clone());
        assert_eq!(
            (&world.ask(0, "set k 0 0 1|v|")[..], world.get(0, "k")),
            (expected, None),
            "{route}"
        );
    }
}

#[test]
fn of_equally_common_replies_a_majority_route_gives_the_worst() {
    for children in [["PoolRoute|a", "NullRoute"], ["NullRoute", "PoolRoute|a"]] {
        let mut world = start(json!({"type": "AllMajorityRoute", "children": children}));
        assert_eq!(world.ask(0, "set k 0 0 1|v|"), "NOT_STORED|");
    }
    let mut world =
        start(json!({"type": "AllMajorityRoute", "children": ["NullRoute", "ErrorRoute"]}));
    assert!(world.ask(0, "set k 0 0 1|v|").starts_with("SERVER_ERROR"));
}

#[test]
fn a_miss_failover_gives_a_miss_rather_than_a_later_error() {
    let children = ["PoolRoute|a", "ErrorRoute"];
    let route =
        json!({"type": "MissFailoverRoute", "children": children, "return_best_on_error": true});
    let mut world = World::with(&config(&route), Policy { hides_get_errors: false, ..POLICY }, 0);
    assert_eq!(world.ask(0, "get k|"), "");
}

#[test]
fn past_its_rate_a_get_misses_and_a_set_deletes_but_no_delete_is_dropped() {
    let rates = json!({"gets_rate": 0.5, "gets_burst": 3, "sets_rate": 0.1, "sets_burst": 1, "deletes_rate": 0.01});
    let mut world = start(json!({"type": "PoolRoute", "pool": "a", "rates": rates}));
    assert_eq!(world.ask(0, "set k 0 0 3|old|"), "STORED|");
    assert_eq!(hits(&mut world, 10), 3);
    world.run_for(Duration::from_secs(2));
    assert_eq!(hits(&mut world, 10), 1);
    assert_eq!(world.ask(0, "add k 0 0 3|new|"), "NOT_STORED|");
    assert!(world.value_on("a", "k").is_some());
    for (request, reply) in [("set k 0 0 3|new|", "NOT_STORED|"), ("delete k|", "DELETED|")] {
        world.server("a").put("k", "old");
        assert_eq!((&world.ask(0, request)[..], world.value_on("a", "k")), (reply, None));
    }
}

#[test]
fn a_cold_server_gets_a_part_of_its_reads_until_it_is_warm() {
    let settings = json!({"enable_threshold": 0.3, "disable_threshold": 0.6, "start": 0.2, "step": 0.01, "min_requests": 20});
    let slow = json!({"failoverTarget": "PoolRoute|b", "settings": settings});
    let mut world = start(json!({"type": "PoolRoute", "pool": "a", "slow_warmup": slow}));
    world.server("b").put("k", "old");
    assert_eq!(hits(&mut world, 20), 0);
    let from_spare = hits(&mut world, 100);
    assert!((65..95).contains(&from_spare), "{from_spare}");
    world.ask(0, "set k 0 0 3|new|");
    assert_eq!(world.value_on("b", "k"), None);
    assert!(hits(&mut world, 100) < 40);
    hits(&mut world, 400);
    assert_eq!(hits(&mut world, 20), 20);
}
