//! What several routers do for each other.

use std::time::Duration;

use super::server::Condition;
use super::world::{CORES, POLICY, World};
use super::{ONE, WITH_GUTTER};
use crate::protocol::marker;
use crate::router::stats::RouterCounter;

const WITH_PEERS: &str =
    "region.e.cluster.a = { routers = ['r0:1', 'r1:1'], pool.default.servers = ['a:1'] }";

fn two_routers(config: &str) -> World {
    let mut world = World::new(config);
    world.start(config, POLICY);
    world.ask(0, "set k 0 0 3|old|");
    world
}

#[test]
fn a_gutter_gets_the_deletes_of_a_router_that_never_used_it() {
    let mut world = two_routers(WITH_GUTTER);
    world.run_for(Duration::from_secs(30));
    world.processes[0].cut_from = Some("a".into());
    assert_eq!(world.ask(0, "set k 0 0 3|new|"), "STORED|");
    world.ask(CORES, "delete k|");
    assert_eq!(world.get(0, "k"), None);
}

#[test]
fn a_delete_goes_through_a_peer_and_needs_no_spool() {
    for request in ["delete k|", "delete-prefix k|", "set k 0 0 3|new|"] {
        let mut world = two_routers(WITH_PEERS);
        world.processes[0].cut_from = Some("a".into());
        world.run_until(|world| !world.report("a").is_up);
        world.ask(0, request);
        assert_eq!((world.get(CORES, "k"), world.report("a").spool_depth), (None, 0));
        assert_eq!(world.router(0).stats.get(RouterCounter::Relayed), 1);
    }
}

#[test]
fn a_delete_that_no_peer_can_make_is_spooled_by_each_and_not_passed_round() {
    let mut world = two_routers(WITH_PEERS);
    world.server("a").condition = Condition::Dead;
    assert_eq!(world.ask(0, "delete k|"), "NOT_FOUND|");
    assert_eq!([0, CORES].map(|core| world.router(core).stats.get(RouterCounter::Spooled)), [1, 1]);
    world.stop(0);
    world.server("a").condition = Condition::Well;
    world.run_until(|world| world.value_on("a", "k").is_none());
}

#[test]
fn after_an_outage_of_any_length_no_router_reads_before_the_others_have_replayed() {
    for condition in [Condition::Dead, Condition::Frozen] {
        for milliseconds in (10..2000).step_by(70) {
            let mut world = two_routers(ONE);
            world.max_lateness = 10;
            world.run_for(Duration::from_millis(3 * milliseconds));
            world.server("a").condition = condition;
            world.submit(0, "delete other|");
            world.run_for(Duration::from_millis(milliseconds / 2));
            let delete = world.submit(0, "delete k|");
            world.run_for(Duration::from_millis(milliseconds / 2));
            world.server("a").condition = Condition::Well;
            world.answer(delete);
            for _ in 0..200 {
                assert_eq!(world.get(CORES, "k"), None, "{milliseconds}");
            }
        }
    }
}

#[test]
fn a_marker_server_that_restarts_empty_is_distrusted_even_by_a_later_router() {
    let config = "master = 'm'
        region.m = {}
        region.east = { markers = 'marks', pool.marks.servers = ['m:1'], cluster.a.pool.default.servers = ['a:1'] }";
    let (mut world, key) = (World::new(config), marker::key_of(b"k"));
    assert_eq!(world.get(0, &key), None);
    world.server("m").condition = Condition::Dead;
    world.run_for(Duration::from_secs(1));
    world.server("m").restart_empty();
    world.revive("m");
    world.run_for(Duration::from_secs(2));
    let later = CORES * world.start(config, POLICY);
    world.run_for(Duration::from_millis(50));
    assert_eq!([0, later].map(|core| world.get(core, &key).unwrap()), ["+unknown "; 2]);
    world.now += Duration::from_secs(marker::LIFETIME_SECONDS.into());
    world.run_for(Duration::from_secs(2));
    assert_eq!([0, later].map(|core| world.get(core, &key)), [None, None]);
}
