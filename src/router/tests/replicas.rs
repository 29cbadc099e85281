use std::time::Duration;

use super::server::Condition;
use super::world::{CORES, POLICY, World};

const HOSTS: [&str; 3] = ["a", "b", "c"];
const THREE: &str = "pool.default = { servers = ['a:1', 'b:1', 'c:1'], replicated = true }";

/// Each with two routers, on lookaside and on memcached.
fn worlds() -> [World; 2] {
    [false, true].map(|is_memcached| {
        let mut world = World::empty(0);
        HOSTS.iter().for_each(|host| world.server(host).is_memcached = is_memcached);
        for _ in 0..2 {
            world.start(THREE, POLICY);
        }
        world
    })
}

fn race<const N: usize>(world: &mut World, key: &str, requests: [&str; N]) -> Vec<String> {
    let submit = |(core, request): (_, &&str)| world.submit(core, &request.replace("KEY", key));
    let tickets = Vec::from_iter(requests.iter().enumerate().map(submit));
    let mut answers = Vec::from_iter(tickets.into_iter().map(|ticket| world.answer(ticket)));
    answers.sort();
    answers
}

fn values(world: &mut World, key: &str) -> [Option<String>; 3] {
    // A copy that found nothing leaves a placeholder on memcached.
    HOSTS.map(|host| world.value_on(host, key).filter(|value| !value.contains("placeholder")))
}

#[test]
fn racing_writes_have_one_outcome_which_every_replica_holds() {
    for mut world in worlds() {
        for key in (0..200).map(|number| format!("k{number}")) {
            let adds = race(&mut world, &key, ["add KEY 0 0 1|1|"; 2 * CORES]);
            assert_eq!(adds, ["NOT_STORED|", "NOT_STORED|", "NOT_STORED|", "STORED|"]);
            assert_eq!(race(&mut world, &key, ["incr KEY 1|"; 4]), ["2|", "3|", "4|", "5|"]);
            assert_eq!(values(&mut world, &key), [(); 3].map(|()| Some("5".into())));
            race(
                &mut world,
                &key,
                ["set KEY 0 0 1|a|", "delete KEY|", "set KEY 0 0 1|b|", "get KEY|"],
            );
            world.run_for(Duration::from_millis(100));
            let [first, second, third] = values(&mut world, &key);
            assert!(first == second && second == third, "{first:?} {second:?} {third:?}");
        }
    }
}

#[test]
fn each_client_keeps_to_one_replica() {
    let [mut world, _] = worlds();
    HOSTS.iter().for_each(|host| world.server(host).put("k", host));
    assert_eq!([0, 1, 2, 0].map(|client| world.get(client, "k").unwrap()), ["a", "b", "c", "a"]);
    world.server("a").condition = Condition::Dead;
    assert!(world.get(0, "k").is_some());
    assert_eq!(world.ask(0, "set k 0 0 3|new|"), "STORED|");
    world.revive("a");
    assert_eq!(values(&mut world, "k"), [None, Some("new".into()), Some("new".into())]);
}

#[test]
fn a_replica_that_has_lost_its_items_refills_from_the_others() {
    for read in ["get KEY|", "lease-get KEY|", "append KEY 0 0 0||"] {
        for mut world in worlds() {
            let keys = Vec::from_iter((0..30).map(|number| format!("k{number}")));
            keys.iter().for_each(|key| drop(race(&mut world, key, ["set KEY 0 0 1|v|"])));
            world.server("a").restart_empty();
            for key in &keys {
                let answer = race(&mut world, key, [read]).remove(0);
                assert!(answer.ends_with("|v|") || answer == "STORED|", "{read} {answer}");
            }
            world.run_for(Duration::from_secs(1));
            assert!(keys.iter().all(|key| world.value_on("a", key).as_deref() == Some("v")));
        }
    }
}

#[test]
fn a_get_that_changes_the_time_of_its_item_reaches_every_replica() {
    for mut world in worlds() {
        world.ask(0, "set k 0 100 1|v|");
        world.ask(0, "gat 3600 k|");
        world.run_for(Duration::from_secs(101));
        assert!(values(&mut world, "k").iter().all(Option::is_some));
        for request in ["gat -1 k|", "mg k T-1|"] {
            world.ask(0, "set k 0 0 1|v|");
            world.ask(0, request);
            assert_eq!(values(&mut world, "k"), [None, None, None]);
        }
    }
}

#[test]
fn no_refill_undoes_a_delete() {
    for request in ["delete k|", "touch k -1|", "flush_all|"] {
        for mut world in worlds() {
            for _ in 0..60 {
                world.ask(0, "set k 0 0 1|v|");
                world.run_for(Duration::from_secs(6));
                let ticket = world.submit(0, request);
                // The change's later steps are late.
                world.run_for(Duration::from_millis(2) * (ticket as u32 % 8));
                world.held_core = Some(0);
                for tick in 0..30 {
                    world.submit(1 + tick % 3, "get k|");
                    world.tick();
                }
                world.held_core = None;
                world.answer(ticket);
                world.run_for(Duration::from_millis(100));
                assert_eq!(values(&mut world, "k"), [None, None, None], "{request}");
            }
        }
    }
}

#[test]
fn nor_does_one_from_a_follower_that_only_other_routers_reach() {
    let config = format!("{THREE}\nregion.e.cluster.a.routers = ['r0:1', 'r1:1']");
    let mut world = World::new(&config);
    world.start(&config, POLICY);
    let keys = Vec::from_iter((0..60).map(|number| format!("k{number}")));
    keys.iter().for_each(|key| drop(race(&mut world, key, ["set KEY 0 0 1|v|"])));
    world.processes[0].cut_from = Some("a".into());
    world.run_until(|world| !world.report("a").is_up);
    for key in &keys {
        let ticket = world.submit(0, &format!("delete {key}|"));
        while world.answers[ticket].is_none() {
            world.held_core = Some(0).filter(|_| world.answers.len() % 32 < 30);
            world.submit(CORES, &format!("get {key}|"));
            world.submit(CORES + 1, &format!("mg {key} c|"));
            world.tick();
        }
        world.held_core = None;
        world.run_for(Duration::from_millis(100));
        assert_eq!(values(&mut world, key), [None, None, None]);
    }
}

#[test]
fn a_counter_and_a_lock_survive_any_outage_of_a_replica() {
    for fault in 0..4 {
        for mut world in worlds() {
            let config = format!("{THREE}\nregion.e.cluster.a.routers = ['r0:1', 'r1:1']");
            (0..2).for_each(|process| world.reload_process(process, &config));
            world.finish_moves();
            let keys = ["k1", "k2", "k3", "k4", "k5", "k6"];
            keys.iter().for_each(|key| drop(race(&mut world, key, ["set KEY 0 0 1|0|"])));
            for round in 1..=80 {
                match (round, fault) {
                    (5, 0) => world.server("a").condition = Condition::Frozen,
                    (5, 1 | 2) => world.server("a").condition = Condition::Dead,
                    (5, _) => world.processes[0].cut_from = Some("a".into()),
                    (19, 2) => world.server("a").restart_empty(),
                    (20, _) => {
                        (world.server("a").condition, world.processes[0].cut_from) =
                            Default::default()
                    }
                    _ => {}
                }
                for key in keys {
                    let core = round % (2 * CORES);
                    assert_eq!(
                        world.ask(core, &format!("incr {key} 1|")),
                        format!("{round}|"),
                        "{fault}"
                    );
                    assert_eq!(world.ask(core, &format!("add {key} 0 0 1|x|")), "NOT_STORED|");
                }
            }
        }
    }
}
