//! How evenly keys fall, and how many move when a server comes or goes.

use super::world::World;
use super::{KEYS, SERVERS, addresses};
use crate::chart::{OFF, ON, OTHER, Panel, Scale};
use crate::report::Report;
use crate::rig;

pub fn run() -> Report {
    let title = "Simulated: a server's keys over the mean";
    let mut panel = Panel::new(title, "servers, from the emptiest", [Scale::Linear; 2]);
    let mut rows = Vec::new();
    for (hash, colour) in [("ch3", ON), ("rendezvous", OTHER), ("twemproxy-md5", OFF)] {
        let file = |servers: &[String]| {
            format!("pool.default = {{ servers = {servers:?}, hash = '{hash}' }}")
        };
        let mut world = World::new(&file(&addresses(0..SERVERS)));
        assert!(world.set(0..KEYS).failed.is_empty());
        let shares = shares(&world);
        let holed = [addresses(0..SERVERS / 2), addresses(SERVERS / 2 + 1..SERVERS)].concat();
        // Nothing is filled again, so each change is measured against the first placement.
        let [added, removed] = [addresses(0..SERVERS + 1), holed].map(|servers| {
            world.replace_router(&file(&servers));
            rig::percent(world.get(0..KEYS).missed.len(), KEYS)
        });
        rows.push(format!("`{hash}` | {} | {added:.2}% | {removed:.2}%", spread(&shares)));
        panel.add(hash, colour, (1..).map(f64::from).zip(shares));
    }
    Report {
        summary: None,
        panels: vec![panel],
        heading: "Simulated `hash` | Keys over the mean: least / most | Standard deviation | \
                  Moved by a new last server | By removing a middle one",
        rows,
    }
}

/// Each server's keys over the mean, in ascending order.
fn shares(world: &World) -> Vec<f64> {
    let mut counts: Vec<_> = world.servers.values().map(|server| server.items.len()).collect();
    counts.resize(SERVERS, 0);
    counts.sort_unstable();
    counts.into_iter().map(|count| (count * SERVERS) as f64 / KEYS as f64).collect()
}

fn spread(shares: &[f64]) -> String {
    let variance = shares.iter().map(|share| (share - 1.0).powi(2)).sum::<f64>() / SERVERS as f64;
    format!("{:.2} / {:.2} | {:.1}%", shares[0], shares[SERVERS - 1], 100.0 * variance.sqrt())
}
