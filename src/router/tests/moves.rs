use std::fs;
use std::time::Duration;

use super::server::Condition;
use super::world::{CORES, POLICY, World};
use crate::router::layouts::Stage;
use crate::router::shared::Policy;

const KEYS: usize = 120;
const HOSTS: [&str; 4] = ["a", "b", "c", "d"];

fn pool(hosts: &str) -> String {
    let servers = Vec::from_iter(hosts.chars().map(|host| format!("{host}:1")));
    format!("pool.default.servers = {servers:?}")
}

/// On lookaside and on memcached, with every key set to `old`.
fn worlds(config: &str) -> [World; 2] {
    [false, true].map(|is_memcached| {
        let mut world = World::empty(0);
        HOSTS.iter().for_each(|host| world.server(host).is_memcached = is_memcached);
        world.dns.insert("name", vec!["a"]);
        world.start(config, POLICY);
        for_all(&mut world, 0, "set KEY 0 0 3|old|");
        world
    })
}

fn for_all(world: &mut World, core: usize, request: &str) -> Vec<String> {
    let submit = |key| world.submit(core, &request.replace("KEY", &format!("k{key}")));
    Vec::from_iter((0..KEYS).map(submit)).into_iter().map(|ticket| world.answer(ticket)).collect()
}

fn count(world: &mut World, core: usize, value: &str) -> usize {
    for_all(world, core, "get KEY|").iter().filter(|it| it.ends_with(&format!("|{value}|"))).count()
}

#[test]
fn every_key_hits_in_every_stage_of_adding_removing_or_replacing_a_server() {
    for (before, after) in [("ab", "abc"), ("abc", "ac"), ("abc", "adc"), ("abc", "cba")] {
        for read_in in [Stage::Announcing, Stage::Switching, Stage::Forgetting, Stage::Settled] {
            for mut world in worlds(&pool(before)) {
                world.reload(&pool(after));
                world.run_until(|world| world.stage(0) == read_in);
                assert_eq!(count(&mut world, 1, "old"), KEYS, "{before} {after} {read_in:?}");
            }
        }
    }
}

#[test]
fn counters_and_locks_keep_their_values_while_they_move() {
    for mut world in worlds(&pool("ab")) {
        for_all(&mut world, 0, "set KEY 0 0 1|7|");
        world.reload(&pool("cd"));
        world.run_until(|world| world.stage(0) == Stage::Switching);
        world.tick();
        let tickets = [(0, "add k1 0 0 1|x|"), (0, "incr k2 1|"), (1, "incr k2 1|")];
        let mut answers =
            tickets.map(|(core, it)| world.submit(core, it)).map(|it| world.answer(it));
        answers.sort();
        assert_eq!(answers, ["8|", "9|", "NOT_STORED|"]);
    }
}

#[test]
fn a_rollback_in_any_stage_brings_no_value_back() {
    for stage in [Stage::Announcing, Stage::Switching, Stage::Forgetting, Stage::Settled] {
        for mut world in worlds(&pool("ab")) {
            world.reload(&pool("abc"));
            world.run_until(|world| world.stage(0) == stage);
            for_all(&mut world, 0, "delete KEY|");
            world.reload(&pool("ab"));
            assert_eq!(count(&mut world, 1, "old"), 0);
            world.finish_moves();
            assert_eq!(count(&mut world, 1, "old"), 0);
        }
    }
}

#[test]
fn a_server_that_could_not_be_drained_loses_its_keys_before_it_gets_them_back() {
    for refuses_listing in [false, true] {
        for mut world in worlds("pool.default.servers = ['name:1']") {
            world.server("a").condition = Condition::Frozen;
            for host in ["b", "a"] {
                world.dns.insert("name", vec![host]);
                world.reload("pool.default.servers = ['name:1']");
                world.finish_moves();
                if host == "b" {
                    for_all(&mut world, 0, "delete KEY|");
                    let server = world.server("a");
                    (server.condition, server.refuses_listing) = (Condition::Well, refuses_listing);
                }
            }
            world.revive("a");
            assert_eq!(count(&mut world, 0, "old"), 0);
        }
    }
}

#[test]
fn servers_that_do_not_list_their_keys_are_read_through_and_not_flushed() {
    let [mut world, _] = worlds(&pool("ab"));
    HOSTS.iter().for_each(|host| world.server(host).refuses_listing = true);
    world.reload(&pool("abc"));
    world.run_for(Duration::from_secs(60));
    assert_eq!((count(&mut world, 0, "old"), world.stage(0)), (KEYS, Stage::Draining));
}

#[test]
fn a_change_made_while_the_router_was_stopped_is_a_move_too() {
    for mut world in worlds(&pool("ab")) {
        world.restart(&pool("abc"), 1);
        assert_eq!(count(&mut world, 0, "old"), KEYS);
        world.run_until(|world| world.stage(0) == Stage::Switching);
        for_all(&mut world, 0, "set KEY 0 0 3|new|");
        world.restart(&pool("ab"), 1);
        assert_eq!(count(&mut world, 0, "old"), 0);
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "new"), KEYS);
    }
}

#[test]
fn a_damaged_record_of_the_pools_has_every_server_flushed() {
    let [mut world, _] = worlds(&pool("ab"));
    fs::write(world.processes[0].spools.path().join("pools.json"), "{").unwrap();
    world.restart(&pool("ab"), 1);
    world.run_until(|world| world.is_all_up());
    assert_eq!(count(&mut world, 0, "old"), 0);
}

#[test]
fn a_record_of_the_first_version_is_still_understood() {
    let [mut world, _] = worlds("pool.default.servers = ['name:1']");
    let record = r#"{"version":1,"layouts":[{"recipe":{"text":"pool.default.servers = ['name:1']",
        "format":"Deployment","home":null,"addresses":{"name:1":["a:1"]}},
        "is_serving":true,"is_source":false,"has_served":true}]}"#;
    fs::write(world.processes[0].spools.path().join("pools.json"), record).unwrap();
    world.restart(&pool("b"), 1);
    world.finish_moves();
    assert_eq!(count(&mut world, 0, "old"), KEYS);
}

#[test]
fn a_move_waits_for_a_router_that_has_not_reloaded_however_long_that_takes() {
    for mut world in worlds(&pool("ab")) {
        let other = CORES * world.start(&pool("ab"), POLICY);
        world.reload(&pool("abc"));
        world.run_for(Duration::from_secs(100));
        assert_eq!((count(&mut world, 0, "old"), world.stage(0)), (KEYS, Stage::Announcing));
        for_all(&mut world, other, "set KEY 0 0 3|new|");
        assert_eq!(count(&mut world, 0, "new"), KEYS);
        world.reload_process(1, &pool("abc"));
        world.finish_moves();
        assert_eq!([0, other].map(|core| count(&mut world, core, "new")), [KEYS; 2]);
    }
}

#[test]
fn a_router_that_has_missed_a_move_neither_reads_nor_undoes_the_old_servers() {
    for mut world in worlds(&pool("ab")) {
        let other = CORES * world.start(&pool("ab"), POLICY);
        world.stop(1);
        world.reload(&pool("abc"));
        world.finish_moves();
        for_all(&mut world, 0, "set KEY 0 0 3|new|");
        HOSTS[..2].iter().for_each(|host| world.server(host).put("unrelated", "kept"));
        world.restart_process(1, &pool("abc"), 1);
        assert_eq!(count(&mut world, other, "new"), KEYS);
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "new"), KEYS);
    }
}

#[test]
fn the_deletes_of_a_router_that_first_starts_during_a_move_hold() {
    for stage in [Stage::Announcing, Stage::Switching] {
        for mut world in worlds(&pool("ab")) {
            world.reload(&pool("abc"));
            world.run_until(|world| world.stage(0) == stage);
            world.run_for(Duration::from_millis(100));
            let other = CORES * world.start(&pool("abc"), POLICY);
            for_all(&mut world, other, "delete KEY|");
            assert_eq!(count(&mut world, 0, "old"), 0);
            world.finish_moves();
            assert_eq!(count(&mut world, 0, "old"), 0);
        }
    }
}

#[test]
fn a_reload_that_moves_no_key_begins_no_move() {
    let [mut world, _] = worlds(&pool("ab"));
    world.reload("pool.default = { servers = ['name:1', 'b:1'], timeout = '2s', max_ttl = '1h' }");
    assert_eq!(world.stage(0), Stage::Settled);
}

#[test]
fn a_full_server_does_not_consent_for_other_routers() {
    let [mut world, _] = worlds(&pool("ab"));
    world.start(&pool("ab"), POLICY);
    HOSTS[..2].iter().for_each(|host| world.server(host).is_full = true);
    world.reload(&pool("abc"));
    world.run_for(Duration::from_secs(20));
    assert_eq!(world.stage(0), Stage::Announcing);
    world.reload_process(1, &pool("abc"));
    world.server("a").is_full = false;
    world.finish_moves();
}

#[test]
fn a_router_that_has_served_by_an_outdated_file_purges_what_it_has_missed() {
    for mut world in worlds(&pool("ab")) {
        let other = CORES * world.start(&pool("ab"), POLICY);
        world.stop(1);
        world.reload(&pool("abc"));
        world.finish_moves();
        world.restart_process(1, &pool("ab"), 1);
        for_all(&mut world, other, "delete KEY|");
        world.reload_process(1, &pool("abc"));
        world.finish_moves();
        assert_eq!([0, other].map(|core| count(&mut world, core, "old")), [0, 0]);
    }
}

#[test]
fn a_router_that_could_not_purge_a_server_does_not_spare_the_others_that() {
    let [mut world, _] = worlds(&pool("abc"));
    for key in (0..KEYS).map(|key| format!("k{key}")) {
        if world.value_on("c", &key).is_none() {
            world.server("c").put(&key, "stale");
        }
    }
    // A client lists last.
    let client = CORES * world.start(&pool("abc"), Policy { is_in_client: true, ..POLICY });
    (0..2).for_each(|process| world.reload_process(process, &pool("cba")));
    world.server("c").refuses_listing = true;
    world.run_until(|world| world.stage(0) == Stage::Purging);
    world.processes[0].cut_from = Some("c".into());
    world.run_until(|world| world.stage(0) == Stage::Switching);
    world.server("c").refuses_listing = false;
    world.run_until(|world| world.stage(1) == Stage::Switching);
    assert_eq!(count(&mut world, client, "stale"), 0);
}

#[test]
fn a_second_change_in_any_stage_loses_no_key() {
    for stage in [Stage::Announcing, Stage::Switching, Stage::Draining, Stage::Forgetting] {
        for second in ["ab", "abcd", "dc"] {
            for mut world in worlds(&pool("ab")) {
                for_all(&mut world, 0, "set KEY 0 0 1|0|");
                world.reload(&pool("abc"));
                world.run_until(|world| world.stage(0) == stage);
                world.reload(&pool(second));
                let mut rounds = 0;
                while world.stage(0) != Stage::Settled {
                    rounds += 1;
                    assert_eq!(world.ask(0, "incr k7 1|"), format!("{rounds}|"));
                    for key in 0..7 {
                        assert_eq!(world.ask(1, &format!("add k{key} 0 0 1|x|")), "NOT_STORED|");
                    }
                }
                assert_eq!(count(&mut world, 0, "0"), KEYS - 1, "{stage:?} {second}");
            }
        }
    }
}

#[test]
fn a_move_to_an_address_that_does_not_answer_waits_and_can_be_undone() {
    for mut world in worlds(&pool("ab")) {
        world.server("c").condition = Condition::Dead;
        world.reload(&pool("ac"));
        world.run_for(Duration::from_secs(60));
        assert_eq!((world.stage(0), count(&mut world, 0, "old")), (Stage::Purging, KEYS));
        world.reload(&pool("ab"));
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "old"), KEYS);
    }
}

#[test]
fn every_replica_has_every_key_once_a_move_is_over() {
    for mut world in worlds(&pool("ab")) {
        for hosts in ["ab", "abc", "bc", "bd", "d", "da"] {
            world.reload(&replicas(hosts));
            world.finish_moves();
            for host in hosts.chars().map(String::from) {
                let has_key = |key: &usize| {
                    world.value_on(&host, &format!("k{key}")).as_deref() == Some("old")
                };
                assert_eq!((0..KEYS).filter(has_key).count(), KEYS, "{host} of {hosts}");
            }
        }
    }
}

fn replicas(hosts: &str) -> String {
    format!("{}\npool.default.replicated = true", pool(hosts))
}

fn count_on(world: &mut World, host: &str, value: &str) -> usize {
    (0..KEYS)
        .filter(|key| world.value_on(host, &format!("k{key}")).as_deref() == Some(value))
        .count()
}

#[test]
fn writes_during_a_change_of_replicas_end_up_on_every_replica() {
    for (before, after, last) in [("abc", "ab", "ab"), ("ab", "abc", "abc"), ("ab", "abc", "ab")] {
        for stage in [Stage::Announcing, Stage::Switching] {
            for mut world in worlds(&replicas(before)) {
                world.reload(&replicas(after));
                world.run_until(|world| world.stage(0) == stage);
                for_all(&mut world, 0, "set KEY 0 0 3|new|");
                world.reload(&replicas(last));
                world.finish_moves();
                for host in last.chars().map(String::from) {
                    assert_eq!(
                        count_on(&mut world, &host, "new"),
                        KEYS,
                        "{before} {after} {last} {stage:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn replicas_that_restart_in_turn_lose_no_key_although_none_is_read() {
    for mut world in worlds(&replicas("ab")) {
        for host in ["a", "b"] {
            world.server(host).condition = Condition::Dead;
            world.server(host).restart_empty();
            world.run_until(|world| !world.report(host).is_up);
            world.revive(host);
            assert!(world.report(host).awaits_refill);
            world.run_until(|world| !world.report(host).awaits_refill);
            assert_eq!(count_on(&mut world, host, "old"), KEYS);
        }
    }
}

#[test]
fn an_old_server_keeps_its_keys_while_the_new_one_is_down() {
    for mut world in worlds(&pool("ab")) {
        world.reload(&pool("ac"));
        world.run_until(|world| world.stage(0) == Stage::Switching);
        world.server("c").condition = Condition::Dead;
        world.run_for(Duration::from_secs(30));
        assert_eq!(world.stage(0), Stage::Draining);
        world.reload(&pool("ab"));
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "old"), KEYS);
    }
}

#[test]
fn a_restart_while_keys_are_copied_loses_none() {
    for mut world in worlds(&pool("ab")) {
        world.reload(&pool("ac"));
        world.run_until(|world| world.stage(0) == Stage::Switching);
        world.run_for(Duration::from_millis(300));
        world.restart(&pool("ac"), 1);
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "old"), KEYS);
    }
}

#[test]
fn a_prefix_delete_after_a_second_change_costs_no_other_key() {
    let [mut world, _] = worlds(&pool("ab"));
    for hosts in ["abd", "cd"] {
        world.reload(&pool(hosts));
    }
    world.run_until(|world| world.stage(0) == Stage::Switching);
    assert_eq!(world.ask(0, "delete-prefix other:|"), "OK|");
    world.finish_moves();
    assert_eq!(count(&mut world, 0, "old"), KEYS);
}

#[test]
fn a_router_that_starts_with_the_middle_file_of_two_changes_has_its_deletes_stand() {
    for last in ["ab", "abcd"] {
        for mut world in worlds(&pool("ab")) {
            world.reload(&pool("abc"));
            world.run_until(|world| world.stage(0) == Stage::Switching);
            world.reload(&pool(last));
            let late = world.start(&pool("abc"), POLICY);
            for_all(&mut world, late * CORES, "delete KEY|");
            assert_eq!(count(&mut world, 0, "old"), 0);
            world.reload_process(late, &pool(last));
            world.finish_moves();
            assert_eq!(count(&mut world, 0, "old"), 0, "{last}");
        }
    }
}

#[test]
fn a_refill_outlives_a_failure_of_its_source_and_a_restart_of_its_router() {
    for mut world in worlds(&replicas("ab")) {
        for host in ["a", "b"] {
            world.server(host).condition = Condition::Dead;
        }
        world.server("a").restart_empty();
        world.run_until(|world| !world.report("a").is_up && !world.report("b").is_up);
        world.server("a").condition = Condition::Well;
        world.run_for(Duration::from_secs(20));
        world.restart(&replicas("ab"), 1);
        world.run_until(|world| world.report("a").awaits_refill);
        world.revive("b");
        world.run_until(|world| !world.report("a").awaits_refill);
        assert_eq!(count_on(&mut world, "a", "old"), KEYS);
    }
}

#[test]
fn a_new_server_that_hangs_up_on_copies_costs_no_key() {
    for mut world in worlds(&pool("a")) {
        world.reload(&pool("b"));
        world.run_until(|world| count_on(world, "b", "old") > 0);
        world.server("b").condition = Condition::Dead;
        world.run_for(Duration::from_secs(1));
        world.revive("b");
        world.finish_moves();
        assert_eq!(count(&mut world, 0, "old"), KEYS);
    }
}
