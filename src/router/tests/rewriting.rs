//! Deletes, spools and moves, for keys that `ModifyKeyRoute` has changed.

use serde_json::{Value, json};

use super::handles::config;
use super::server::Condition;
use super::world::{CORES, POLICY, World};
use crate::router::layouts::Stage;

const KEYS: usize = 60;

fn prefixed(prefix: &str, target: Value) -> Value {
    json!({"type": "ModifyKeyRoute", "ensure_key_prefix": prefix, "target": target})
}

/// Each key gets `prefix`, and is then hashed over these hosts.
fn over(prefix: &str, hosts: &str) -> String {
    let servers = Vec::from_iter(hosts.chars().map(|host| format!("{host}:1")));
    let pool = json!({"type": "PoolRoute", "pool": {"name": "p", "servers": servers}});
    config(&prefixed(prefix, pool))
}

fn set_all(world: &mut World, core: usize, value: &str) {
    let set = |key| world.submit(core, &format!("set k{key} 0 0 3|{value}|"));
    for ticket in Vec::from_iter((0..KEYS).map(set)) {
        assert_eq!(world.answer(ticket), "STORED|");
    }
}

fn count(world: &mut World, core: usize, value: &str) -> usize {
    (0..KEYS).filter(|key| world.get(core, &format!("k{key}")).as_deref() == Some(value)).count()
}

#[test]
fn the_server_has_the_new_key_and_the_client_sees_its_own() {
    let mut world = World::new(&over("v2:", "a"));
    assert_eq!(world.ask(0, "set k 0 0 1|1|"), "STORED|");
    assert_eq!(world.ask(0, "incr k 1|"), "2|");
    assert_eq!(world.ask(0, "get k|"), "VALUE k 0 1|2|");
    assert_eq!(world.ask(0, "mg k k v|"), "VA 1 kk|2|");
    assert_eq!(world.value_on("a", "v2:k").as_deref(), Some("2"));
    let reply = world.ask(0, &format!("set {} 0 0 1|v|", "k".repeat(248)));
    assert_eq!(reply, "SERVER_ERROR the modified key is empty or too long|");
    assert!(world.router(0).is_idle());
}

#[test]
fn a_delete_of_any_kind_removes_the_new_key_even_from_a_server_that_was_down() {
    for request in ["delete key|", "set key 0 0 3|new|", "delete-prefix ke|"] {
        let mut world = World::new(&over("v2:", "a"));
        for key in ["key", "other"] {
            world.ask(0, &format!("set {key} 0 0 3|old|"));
        }
        world.server("a").condition = Condition::Dead;
        world.ask(0, request);
        world.revive("a");
        assert_eq!(["key", "other"].map(|key| world.get(0, key)), [None, Some("old".into())]);
    }
}

#[test]
fn a_prefix_delete_never_becomes_a_flush() {
    let route =
        json!({"type": "ModifyKeyRoute", "replace_key_prefix": "app:", "target": "PoolRoute|a"});
    let mut world = World::new(&config(&route));
    world.server("a").put("k", "v");
    assert!(world.ask(0, "delete-prefix app:|").starts_with("SERVER_ERROR"));
    assert!(world.value_on("a", "k").is_some());
}

#[test]
fn a_key_that_stays_survives_a_move_and_none_comes_back_stale() {
    for (other, kept) in [(over("v1:", "abc"), 30..KEYS), (over("v2:", "ab"), 0..1)] {
        let mut world = World::new(&over("v1:", "ab"));
        set_all(&mut world, 0, "old");
        world.reload(&other);
        world.finish_moves();
        assert!(kept.contains(&count(&mut world, 0, "old")), "{other}");
        set_all(&mut world, 0, "new");
        for key in 0..KEYS {
            let hosts = ["a", "b"].into_iter();
            hosts.for_each(|host| {
                let key = format!("v1:k{key}");
                if world.value_on(host, &key).is_none() {
                    world.server(host).put(&key, "old");
                }
            });
        }
        world.reload(&over("v1:", "ab"));
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "old"), 0, "{other}");
    }
}

#[test]
fn a_change_through_one_router_is_seen_through_another_in_each_stage_of_a_move() {
    for stage in [Stage::Announcing, Stage::Switching, Stage::Forgetting, Stage::Settled] {
        let mut world = World::new(&over("v1:", "ab"));
        world.start(&over("v1:", "ab"), POLICY);
        set_all(&mut world, 0, "old");
        (0..2).for_each(|process| world.reload_process(process, &over("v1:", "cab")));
        world.tick();
        world.run_until(|world| world.stage(0) == stage);
        set_all(&mut world, 0, "new");
        assert_eq!(count(&mut world, CORES, "old"), 0, "{stage:?}");
        (0..2).for_each(|process| world.reload_process(process, &over("v1:", "ab")));
        world.tick();
        world.finish_moves();
        assert_eq!(count(&mut world, CORES, "old"), 0, "{stage:?}");
    }
}
