use std::time::Duration;

use serde_json::json;

use super::server::Condition;
use super::world::{POLICY, TIMEOUT, World};
use crate::router::shared::Policy;

const COLD: &str = "
    region.east.cluster.warm.pool.default.servers = ['w:1']
    region.east.cluster.cold.pool.default.servers = ['c:1']
    region.east.cluster.cold.warm_from = 'warm'";

fn over_three(kind: &str) -> World {
    World::new(&format!(
        r#"{{"pools": {{"p": {{"servers": ["a:1", "b:1", "c:1"]}}}}, "route": "{kind}|Pool|p"}}"#
    ))
}

fn put(world: &mut World, host: &str, value: &str) {
    world.server(host).put("k", value);
}

#[test]
fn the_handles_that_ask_all_differ_in_whom_they_wait_for() {
    for (kind, reply, waits) in [
        ("AllSyncRoute", "SERVER_ERROR", true),
        ("AllAsyncRoute", "NOT_STORED", false),
        ("AllInitialRoute", "STORED", false),
        ("AllFastestRoute", "STORED", false),
        ("AllMajorityRoute", "STORED", false),
    ] {
        let mut world = over_three(kind);
        world.server("c").condition = Condition::Frozen;
        let (start, answer) = (world.now, world.ask(0, "set k 0 0 1|v|"));
        assert!(
            answer.starts_with(reply) && (world.now - start >= TIMEOUT) == waits,
            "{kind}: {answer}"
        );
        world.run_until(|world| world.router(0).is_idle());
        assert_eq!(
            (world.value_on("b", "k").as_deref(), world.report("c").spool_depth),
            (Some("v"), 1)
        );
    }
}

#[test]
fn a_failover_passes_errors_and_a_miss_failover_passes_misses_too() {
    for (kind, expected) in [("FailoverRoute", None), ("MissFailoverRoute", Some("v"))] {
        let mut world = over_three(kind);
        world.server("a").condition = Condition::Dead;
        put(&mut world, "c", "v");
        assert_eq!(world.get(0, "k").as_deref(), expected);
        world.ask(0, "delete k|");
        assert_eq!(world.value_on("c", "k"), None);
    }
}

#[test]
fn a_random_route_uses_every_child() {
    let mut world = over_three("RandomRoute");
    (0..60).for_each(|_| drop(world.get(0, "k")));
    assert!(["a", "b", "c"].iter().all(|host| world.report(host).replies >= 10));
}

#[test]
fn a_cold_miss_is_copied_with_its_remaining_time_until_a_reload_ends_that() {
    let mut world = World::new(COLD);
    world.ask(0, "set /east/warm/k 0 100 1|v|");
    world.ask(0, "set /east/warm/other 0 0 1|v|");
    world.run_for(Duration::from_secs(40));
    assert_eq!(world.get(0, "k").as_deref(), Some("v"));
    let [warm, cold] = ["w", "c"].map(|host| world.server(host).items[&b"k"[..]].end);
    assert!(warm.abs_diff(cold) <= 1);
    world.reload(COLD.rsplit_once('\n').unwrap().0);
    assert_eq!(world.get(0, "other"), None);
}

#[test]
fn after_a_delete_a_cold_cluster_refuses_the_warm_ones_value_for_two_seconds() {
    let mut world = World::new(COLD);
    world.ask(0, "delete k|");
    put(&mut world, "w", "stale");
    assert_eq!((world.get(1, "k"), world.value_on("c", "k")), (None, None));
    put(&mut world, "w", "fresh");
    world.run_for(Duration::from_secs(3));
    assert_eq!(world.get(1, "k").as_deref(), Some("fresh"));
}

#[test]
fn an_add_in_a_cold_cluster_outdates_the_warm_ones_value() {
    let mut world = World::new(COLD);
    put(&mut world, "w", "old");
    assert_eq!(world.ask(0, "add k 0 1 3|new|"), "STORED|");
    world.run_for(Duration::from_secs(3));
    assert_eq!(world.get(0, "k"), None);
}

/// Returns the ticket of a get whose copy of `old` is yet to be added, by core 1.
fn begin_copy(world: &mut World) -> usize {
    put(world, "w", "old");
    world.get(1, "other");
    let (ticket, replies) = (world.submit(1, "get k|"), world.report("c").replies);
    world.run_until(|world| world.report("c").replies > replies);
    world.held_core = Some(1);
    world.run_for(TIMEOUT / 4);
    ticket
}

#[test]
fn a_change_that_a_cold_server_missed_still_refuses_an_older_copy() {
    let mut world =
        World::new(&format!("{COLD}\nregion.east.cluster.warm.pool.default.timeout = '1s'"));
    let ticket = begin_copy(&mut world);
    world.server("c").condition = Condition::Dead;
    world.ask(0, "set k 0 0 3|new|");
    world.revive("c");
    world.held_core = None;
    world.answer(ticket);
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn a_copy_does_not_go_to_a_gutter_that_was_spared_the_delete() {
    let mut world = World::new(&format!(
        "{COLD}
        region.east.cluster.warm.pool.default.timeout = '1s'
        region.east.cluster.cold.pool.default.gutter = 'gutter'
        pool.gutter.servers = ['g:1']"
    ));
    world.run_for(Duration::from_secs(30));
    let ticket = begin_copy(&mut world);
    world.ask(0, "delete k|");
    world.server("c").condition = Condition::Dead;
    world.held_core = None;
    world.answer(ticket);
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn what_others_copied_from_a_server_that_missed_a_delete_goes_once_that_is_replayed() {
    for request in ["delete k|", "set k 0 0 3|new|", "delete-prefix k|"] {
        let mut world = World::new(COLD);
        world.get(0, "other");
        world.server("w").condition = Condition::Dead;
        world.ask(0, request);
        world.run_for(Duration::from_secs(5));
        put(&mut world, "c", "copied by a client that could reach it");
        world.revive("w");
        world.revive("c");
        assert_eq!(world.value_on("c", "k"), None, "{request}");
    }
}

#[test]
fn servers_that_warm_each_other_do_not_pass_an_invalidation_round_for_ever() {
    let side = |cold, warm| json!({"type": "WarmUpRoute", "cold": cold, "warm": warm});
    let (first, second) = ("PoolRoute|a", "PoolRoute|b");
    let config = json!({
        "pools": {"a": {"servers": ["a:1"]}, "b": {"servers": ["b:1"]}},
        "route": {"type": "PrefixSelectorRoute", "policies": {"x": side(first, second)}, "wildcard": side(second, first)},
    });
    let mut world = World::new(&config.to_string());
    world.server("a").condition = Condition::Dead;
    world.ask(0, "delete k|");
    world.revive("a");
    world.run_for(Duration::from_secs(10));
    assert_eq!(["a", "b"].map(|host| world.report(host).outages), [1, 0]);
}

#[test]
fn nothing_is_copied_from_the_warm_sides_gutter() {
    let mut world = World::new(&format!(
        "{COLD}
        region.east.cluster.warm.pool.default.gutter = 'gutter'
        pool.gutter.servers = ['g:1']"
    ));
    put(&mut world, "g", "filled by another router, and spared the delete");
    world.server("w").condition = Condition::Dead;
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn a_copy_that_lands_after_a_prefix_was_passed_on_goes_too() {
    let mut world = World::new(COLD);
    world.get(0, "other");
    world.server("w").condition = Condition::Dead;
    world.ask(0, "delete-prefix k|");
    world.run_for(Duration::from_secs(5));
    put(&mut world, "c", "an early copy");
    world.server("w").condition = Condition::Well;
    while world.value_on("c", "k").is_some() {
        world.run_for(TIMEOUT);
    }
    put(&mut world, "c", "a copy that was on its way");
    world.revive("w");
    world.revive("c");
    assert_eq!(world.value_on("c", "k"), None);
}

#[test]
fn a_client_whose_backlog_overflows_leaves_the_server_to_its_routers() {
    let policy = Policy { max_spool_bytes: 1000, ..POLICY };
    let mut world = World::empty(0);
    let config = "region.e.cluster.a = { routers = ['other:1'], pool.default.servers = ['s:1'] }";
    world.start(config, Policy { is_in_client: true, ..policy });
    put(&mut world, "s", "kept");
    world.server("s").condition = Condition::Dead;
    (0..100).for_each(|number| drop(world.ask(0, &format!("delete other:{number}|"))));
    assert_eq!(world.report("s").spool_depth, 1, "it has overflowed");
    world.revive("s");
    assert!(world.value_on("s", "k").is_some());
}

#[test]
fn a_server_in_both_clusters_gives_add_one_winner() {
    let mut world =
        World::new(&COLD.replace("'w:1'", "'w:1', 's:1'").replace("'c:1'", "'c:1', 's:1'"));
    for key in 0..40 {
        let replies = [0, 1].map(|core| world.ask(core, &format!("add k{key} 0 0 1|v|")));
        assert_eq!(replies, ["STORED|", "NOT_STORED|"]);
    }
}

#[test]
fn a_get_that_expires_its_item_is_a_change_in_a_cold_cluster() {
    for request in ["gat -1 k|", "mg k T-1|", "touch k -1|"] {
        let mut world = World::new(COLD);
        put(&mut world, "w", "old");
        world.ask(0, request);
        assert_eq!(world.get(1, "k"), None, "{request}");
    }
}
