use std::time::Duration;

use super::server::Condition;
use super::world::{POLICY, TICK, TIMEOUT, World};
use super::{ONE, WITH_GUTTER};
use crate::router::shared::Policy;
use crate::router::stats::RouterCounter;

#[test]
fn a_silent_server_gives_counted_misses_on_time_and_then_is_down_for_every_core() {
    let mut world = World::new(ONE);
    world.ask(0, "set k 0 0 1|v|");
    world.server("a").condition = Condition::Frozen;
    let start = world.now;
    assert_eq!(world.get(0, "k"), None);
    assert!((TIMEOUT..=TIMEOUT + TICK).contains(&(world.now - start)));
    assert!(world.report("a").is_up);
    assert_eq!([world.get(0, "k"), world.get(0, "k")], [None, None]);
    assert!(!world.report("a").is_up);
    assert_eq!(world.router(0).stats.get(RouterCounter::FailedGets), 3);

    let start = world.now;
    assert_eq!((world.get(1, "k"), world.now - start), (None, TICK));
    world.revive("a");
    assert_eq!(world.get(1, "k").as_deref(), Some("v"));
}

#[test]
fn a_pause_of_the_router_does_not_count_against_a_server() {
    let mut world = World::new(ONE);
    world.ask(0, "set k 0 0 1|v|");
    let ticket = world.submit(0, "get k|");
    world.now += 5 * TIMEOUT;
    assert_eq!(world.answer(ticket), "VALUE k 0 1|v|");
}

#[test]
fn a_router_that_is_always_late_still_has_timeouts() {
    let mut world = World::new(ONE);
    world.get(0, "k");
    world.server("a").condition = Condition::Frozen;
    let ticket = world.submit(0, "get k|");
    for _ in 0..4 {
        world.now += 3 * TIMEOUT;
        world.tick();
    }
    assert!(world.answers[ticket].is_some());
}

#[test]
fn a_setting_makes_a_failed_get_an_error() {
    let mut world = World::with(ONE, Policy { hides_get_errors: false, ..POLICY }, 0);
    world.server("a").condition = Condition::Dead;
    assert!(world.ask(0, "get k|").starts_with("SERVER_ERROR"));
}

#[test]
fn one_core_probes_four_or_five_times_a_second() {
    let mut world = World::new(ONE);
    world.server("a").condition = Condition::Dead;
    world.get(0, "k");
    world.run_for(Duration::from_secs(20));
    // It closes on the greeting, as twemproxy does, so each probe tries a second connection.
    let probes = world.server("a").connected_at.len() / 2;
    assert!((80..=103).contains(&probes), "{probes}");
}

#[test]
fn a_router_that_starts_before_its_server_uses_it_at_once() {
    let mut world = World::empty(0);
    world.server("a").condition = Condition::Dead;
    world.start(ONE, POLICY);
    world.run_for(Duration::from_secs(5));
    world.server("a").condition = Condition::Well;
    assert_eq!(world.ask(0, "set k 0 0 1|v|"), "STORED|");
}

#[test]
fn a_get_that_changes_the_time_of_its_item_is_spooled() {
    for request in ["gat -1 k|", "gats 100 k|", "mg k T-1|"] {
        let mut world = World::new(ONE);
        world.ask(0, "set k 0 0 1|v|");
        world.server("a").condition = Condition::Dead;
        assert!(!world.ask(0, request).contains("ERROR"));
        world.revive("a");
        assert_eq!(world.get(0, "k"), None, "{request}");
    }
}

#[test]
fn the_window_grows_with_replies_and_shrinks_on_a_timeout() {
    let mut world = World::new(ONE);
    let fill = |world: &mut World| {
        let first = world.answers.len();
        while world.router(0).has_room() {
            world.submit(0, "get k|");
        }
        world.run_until(|world| world.router(0).is_idle());
        world.answers.len() - first
    };
    assert_eq!([(); 3].map(|()| fill(&mut world)), [64, 65, 66]);
    world.server("a").condition = Condition::Frozen;
    assert_eq!([(); 2].map(|()| fill(&mut world)), [67, 33]);
}

#[test]
fn a_write_that_timed_out_cannot_arrive_after_the_delete_that_followed_it() {
    for seed in 0..20 {
        let mut world = World::with(ONE, POLICY, seed);
        world.get(0, "k");
        world.server("a").condition = Condition::Frozen;
        assert!(world.ask(0, "set k 0 0 3|old|").starts_with("SERVER_ERROR"));
        assert_eq!(world.ask(1, "delete k|"), "NOT_FOUND|");
        world.revive("a");
        world.run_for(Duration::from_secs(1));
        assert_eq!(world.get(1, "k"), None, "{seed}");
    }
}

#[test]
fn the_gutter_caps_lifetimes_and_gets_every_delete() {
    let mut world = World::new(WITH_GUTTER);
    world.ask(0, "set k 0 0 3|old|");
    world.server("a").condition = Condition::Dead;
    assert_eq!(world.ask(0, "set k 0 0 3|new|"), "STORED|");
    assert_eq!(world.get(1, "k").as_deref(), Some("new"));
    assert!(u64::from(world.server("g").items[&b"k"[..]].end) <= world.now.as_secs() + 3);

    world.revive("a");
    assert_eq!(world.get(1, "k"), None);
    world.ask(1, "delete k|");
    assert_eq!(world.value_on("g", "k"), None);
}

#[test]
fn a_reload_answers_what_is_in_flight_and_a_server_that_returns_still_gets_its_deletes() {
    let mut world = World::new(ONE);
    world.ask(0, "set k 0 0 1|v|");
    let ticket = world.submit(0, "get k|");
    world.reload("pool.default.servers = ['b:1']");
    assert_eq!(world.answer(ticket), "VALUE k 0 1|v|");

    world.reload(ONE);
    world.server("a").condition = Condition::Dead;
    world.ask(0, "delete k|");
    world.reload("pool.default.servers = ['b:1']");
    world.finish_moves();
    world.reload(ONE);
    world.revive("a");
    assert_eq!(world.value_on("a", "k"), None);
}

#[test]
fn a_server_that_is_dead_from_the_start_shows_as_down_and_is_used_as_soon_as_it_listens() {
    let mut world = World::empty(0);
    world.server("a").condition = Condition::Dead;
    world.start(ONE, POLICY);
    world.run_until(|world| !world.report("a").is_up);
    world.server("a").condition = Condition::Well;
    assert_eq!(world.ask(0, "set k 0 0 1|v|"), "STORED|");
    assert!(world.report("a").is_up);
}
