//! The mechanisms of "Scaling Memcache at Facebook", each on and off. `scripts/paper` runs it.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod batching;
mod chart;
mod delay;
mod gutter;
mod leases;
mod markers;
mod pools;
mod replication;
mod report;
mod rig;
mod simulation;
mod warm_up;
mod window;

use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use report::Report;

type Experiment = (&'static str, fn() -> Report);

const EXPERIMENTS: [Experiment; 12] = [
    ("leases", leases::run),
    ("gutter", gutter::run),
    ("window", window::run),
    ("pools", pools::run),
    ("replication", replication::run),
    ("batching", batching::run),
    ("delay", delay::run),
    ("warm-up", warm_up::run),
    ("markers", markers::run),
    ("placement", simulation::placement::run),
    ("outage", simulation::outage::run),
    ("footprint", simulation::footprint::run),
];

fn main() -> Result<()> {
    if !has_own_network()? {
        eprintln!("These experiments shape their network, so only scripts/paper runs them.");
        return Ok(());
    }
    let names = EXPERIMENTS.map(|(name, _)| name);
    let chosen: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    for name in &chosen {
        ensure!(names.contains(&name.as_str()), "{name} is not one of: {}", names.join(" "));
    }
    for (name, run) in EXPERIMENTS {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            let start = Instant::now();
            let report = run();
            println!("{name}, in {:.0?}\n\n{}", start.elapsed(), report.table());
            report.publish(name)?;
        }
    }
    Ok(())
}

fn has_own_network() -> Result<bool> {
    let own = fs::read_link("/proc/self/ns/net")?;
    Ok(env::var_os("OUTER_NETWORK").is_some_and(|outer| outer != own))
}
