//! One server in a hundred dies, with a gutter of as many and without.

use std::ops::Range;
use std::time::Duration;

use super::world::World;
use super::{KEYS, SERVERS, addresses};
use crate::chart::{OFF, ON, Panel, Scale};
use crate::report::Report;
use crate::rig;

const LOST: usize = SERVERS / 100;
const GUTTER: Range<usize> = SERVERS..SERVERS + LOST;
const SECONDS: usize = 25;
const BURSTS_PER_SECOND: usize = 50;
const READS_IN_A_BURST: usize = 2000;

#[derive(Default)]
struct Counts {
    failures: usize,
    database_reads: [usize; SECONDS],
}

pub fn run() -> Report {
    let title = "Simulated: database reads a second";
    let mut panel = Panel::new(title, "seconds since the servers died", [Scale::Linear; 2]);
    let without = format!("pool.default.servers = {:?}", addresses(0..SERVERS));
    let with = format!(
        "{without}\npool.default.gutter = 'gutter'\npool.gutter.servers = {:?}",
        addresses(GUTTER)
    );
    let mut rows = Vec::new();
    for (name, colour, file) in [("no gutter", OFF, without), ("gutter", ON, with)] {
        let mut world = World::new(&file);
        let Counts { failures, database_reads } = measure(&mut world);
        panel.add(name, colour, rig::numbered(database_reads));
        rows.push(format!(
            "{name} | {failures} | {} | {} | {} | {}",
            database_reads.iter().sum::<usize>() / SECONDS,
            get_rates(&world, LOST..SERVERS),
            get_rates(&world, GUTTER),
            world.connections()
        ));
    }
    Report {
        summary: None,
        panels: vec![panel],
        heading: "Simulated pool | Failed requests | Database reads a second | \
                  Gets a second on a survivor: mean / most | On a gutter server | Connections",
        rows,
    }
}

/// The mean, and the most.
fn get_rates(world: &World, servers: Range<usize>) -> String {
    let rate = |address| world.servers.get(address).map_or(0, |server| server.gets / SECONDS);
    let addresses = addresses(servers);
    let rates = addresses.iter().map(rate);
    format!("{} / {}", rates.clone().sum::<usize>() / rates.len(), rates.max().unwrap())
}

fn measure(world: &mut World) -> Counts {
    world.set(0..KEYS);
    for address in addresses(0..LOST) {
        world.servers.get_mut(&address).unwrap().is_dead = true;
    }
    let (mut ids, mut counts, start) = (rig::popular_ids(KEYS, 0), Counts::default(), world.now());
    for burst in 0..SECONDS * BURSTS_PER_SECOND {
        let due = start + Duration::from_secs(burst as u64) / BURSTS_PER_SECOND as u32;
        world.pass(due.saturating_sub(world.now()));
        let unserved = world.get(ids.by_ref().take(READS_IN_A_BURST));
        counts.database_reads[burst / BURSTS_PER_SECOND] +=
            unserved.missed.len() + unserved.failed.len();
        counts.failures += unserved.failed.len() + world.set(unserved.missed).failed.len();
    }
    counts
}
