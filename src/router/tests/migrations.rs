//! Moves that begin or end with a `MigrateRoute`, whose idle side has old values.

use serde_json::{Value, json};

use super::handles::config;
use super::world::World;

const LONG_AGO: u32 = 0;
const FAR_AHEAD: u32 = u32::MAX - 100;

fn migration(start_time: u32) -> Value {
    json!({"type": "MigrateRoute", "from": "PoolRoute|a", "to": "PoolRoute|b", "start_time": start_time, "interval": 1})
}

fn values(world: &mut World) -> [Option<String>; 3] {
    ["set", "deleted", "unread"].map(|key| world.get(0, key))
}

#[test]
fn removing_a_migration_keeps_the_values_in_use_and_brings_no_old_one_back() {
    for (start_time, idle) in [(LONG_AGO, "a"), (FAR_AHEAD, "b")] {
        for pool in ["a", "b", "c"] {
            let mut world = World::new(&config(&migration(start_time)));
            ["set", "deleted", "unread"]
                .into_iter()
                .for_each(|it| world.server(idle).put(it, "old"));
            for request in ["set set 0 0 3|new|", "delete deleted|", "set unread 0 0 3|new|"] {
                world.ask(0, request);
            }
            world.reload(&config(&json!(format!("PoolRoute|{pool}"))));
            for _ in 0..200 {
                assert_eq!(world.get(0, "deleted"), None, "{idle} {pool}");
                assert_eq!(world.get(0, "set").as_deref(), Some("new"), "{idle} {pool}");
                world.tick();
            }
            world.finish_moves();
            let new = || Some("new".to_owned());
            assert_eq!(values(&mut world), [new(), None, new()], "{idle} {pool}");
        }
    }
}

#[test]
fn postponing_a_finished_migration_brings_no_old_value_back() {
    let mut world = World::new(&config(&migration(LONG_AGO)));
    ["set", "deleted"].into_iter().for_each(|key| world.server("a").put(key, "old"));
    world.ask(0, "delete deleted|");
    assert_eq!(world.ask(0, "set set 0 0 3|new|"), "STORED|");
    world.reload(&config(&migration(FAR_AHEAD)));
    world.finish_moves();
    assert_eq!(values(&mut world), [None, None, None]);
}

#[test]
fn undoing_a_migration_of_modified_keys_brings_no_old_value_back() {
    let modified = |target| {
        config(&json!({"type": "ModifyKeyRoute", "ensure_key_prefix": "v:", "target": target}))
    };
    let mut world = World::new(&modified(migration(LONG_AGO)));
    world.server("a").put("v:k", "old");
    world.ask(0, "delete k|");
    world.reload(&modified(json!("PoolRoute|a")));
    world.finish_moves();
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn adding_a_migration_keeps_the_old_sides_values_and_purges_the_new_side() {
    let mut world = World::new(&config(&json!("PoolRoute|a")));
    world.ask(0, "set k 0 0 3|new|");
    world.server("b").put("k", "old");
    world.reload(&config(&migration(FAR_AHEAD)));
    world.finish_moves();
    assert_eq!(["a", "b"].map(|host| world.value_on(host, "k")), [Some("new".into()), None]);
}
