//! One router, and any number of faults at once: servers flap and the router is killed, under load.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::server::Condition;
use super::world::{CORES, POLICY, TIMEOUT, World};

const KEYS: usize = 6;
const TICKS: usize = 15_000;
const HOSTS: [&str; 3] = ["a", "b", "g"];

/// Each key has one writer, whose values count up. A delete takes a number too.
#[derive(Clone, Copy, Default)]
struct History {
    begun: u64,
    answered: u64,
    ticket: Option<usize>,
}

struct Read {
    ticket: usize,
    key: usize,
    least: u64,
    at: Duration,
}

/// Returns how many reads were hits.
fn run(config: &str, seed: u64) -> usize {
    let mut world = World::with(config, POLICY, seed);
    let (mut histories, mut reads, mut hits) = ([History::default(); KEYS], Vec::<Read>::new(), 0);
    for _ in 0..TICKS {
        let is_quiet = world.processes[0].routers.iter().all(|router| router.is_idle());
        match world.random.random_range(0..1500) {
            0..12 => {
                let conditions = [
                    Condition::Well,
                    Condition::Well,
                    Condition::Well,
                    Condition::Frozen,
                    Condition::Dead,
                ];
                let host = HOSTS.choose(&mut world.random).unwrap();
                world.server(host).condition = *conditions.choose(&mut world.random).unwrap();
            }
            12..15 => world.reload(config),
            15..20 if is_quiet && !world.has_unread_write() => world.restart(config, 1),
            _ => {}
        }
        let (key, core) = (world.random.random_range(0..KEYS), world.random.random_range(0..CORES));
        let history = &mut histories[key];
        if history.ticket.take_if(|ticket| world.answers[*ticket].is_some()).is_some() {
            history.answered = history.begun;
        }
        match world.random.random_range(0..30) {
            kind @ 0..3 if history.ticket.is_none() => {
                history.begun += 1;
                let change = match kind {
                    0 if history.begun % 8 == 0 => format!("delete-prefix k{key}|"),
                    0 => format!("delete k{key}|"),
                    _ => format!("set k{key} 0 0 8|{:08}|", history.begun),
                };
                history.ticket = Some(world.submit(core, &change));
            }
            // Or the warm side would never have anything to copy.
            15..18 if history.ticket.is_none() && config.contains("warm_from") => {
                let fill = format!("set /east/warm/k{key} 0 0 8|{:08}|", history.begun);
                history.ticket = Some(world.submit(core, &fill));
            }
            3..15 => {
                let ticket = world.submit(core, &format!("get k{key}|"));
                reads.push(Read { ticket, key, least: history.answered, at: world.now });
            }
            _ => {}
        }
        world.tick();
        reads.retain(|read| {
            let Some(answer) = &world.answers[read.ticket] else {
                assert!(world.now < read.at + 40 * TIMEOUT, "seed {seed}: a get hangs");
                return true;
            };
            if let Some(value) = answer.split('|').nth(1) {
                let possible = read.least..=histories[read.key].begun;
                assert!(
                    possible.contains(&value.parse().unwrap()),
                    "seed {seed}: {answer} is not in {possible:?}"
                );
                hits += 1;
            }
            false
        });
    }
    HOSTS.iter().for_each(|host| world.server(host).condition = Condition::Well);
    world.run_until(|world| world.is_all_up() && world.answers.iter().all(Option::is_some));
    hits
}

fn check(config: &str) {
    let seeds = std::env::var("SEEDS").map_or(25, |seeds| seeds.parse().unwrap());
    let hits: usize = (0..seeds).map(|seed| run(config, seed as u64)).sum();
    assert!(hits > 500 * seeds, "only {hits} hits");
}

#[test]
fn no_read_is_older_than_an_answered_change() {
    check("pool.default.servers = ['a:1', 'b:1']");
}

#[test]
fn nor_with_a_gutter() {
    check(
        "pool.default = { servers = ['a:1', 'b:1'], gutter = 'g' }\npool.g = { servers = ['g:1'], max_ttl = '2s' }",
    );
}

#[test]
fn nor_with_replicas() {
    check("pool.default = { servers = ['a:1', 'b:1', 'g:1'], replicated = true }");
}

#[test]
fn nor_with_a_plain_failover() {
    check(
        r#"{"pools": {"p": {"servers": ["a:1", "b:1", "g:1"]}}, "route": "FailoverRoute|Pool|p"}"#,
    );
}

#[test]
fn nor_while_a_cluster_warms_up() {
    check(
        "region.east.cluster.warm.pool.default.servers = ['a:1']
        region.east.cluster.cold = { pool.default.servers = ['b:1'], warm_from = 'warm' }",
    );
}
