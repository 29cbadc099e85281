//! The shootout's second part: what each server makes of the same `-m`.

mod capacity;
mod chart;
mod curve;
mod latency;
mod misses;
mod reaction;
mod recency;

use anyhow::{Context, Result};

use super::Options;
use super::section::{Pair, Section, median, pair, verdict};
use super::servers::{self, Contender, Cpus, Server, Sizing};
use super::setting::Setting;
use crate::progress;
use crate::replay::{LookAside, Shapes};

struct Arena<'a> {
    options: &'a Options,
    cpus: Cpus,
}

impl Arena<'_> {
    /// Starts each server in turn, afresh, for `measure`. With one thread it
    /// has a CPU to itself, and the client has the other.
    fn both<T>(
        &self,
        memory_mb: usize,
        threads: usize,
        mut measure: impl FnMut(&Server, &mut LookAside) -> Result<T>,
    ) -> Result<[T; 2]> {
        let mut one = |contender| {
            let (server_cpus, client_cpus) = self.cpus.divide(threads == 1);
            servers::run_on(&server_cpus)?;
            let sizing = Sizing { memory_mb, threads, connections: 1024, udp: false };
            let server = Server::cache(contender, sizing, &[], self.options)?;
            servers::run_on(&client_cpus)?;
            let mut client = LookAside::connect(&server.address.to_string(), Shapes::lasting(32))?;
            measure(&server, &mut client).with_context(|| format!("with {contender:?}"))
        };
        Ok([one(Contender::Lookaside)?, one(Contender::Memcached)?])
    }
}

type Measure = fn(&Arena) -> Result<Section>;

/// Returns the report and its chart, unless nothing was chosen.
pub fn run(
    options: &Options,
    setting: &Setting,
    cpus: Cpus,
) -> Result<Option<(String, Option<String>)>> {
    let measures: [(&str, Measure); 6] = [
        ("capacity", capacity::measure),
        ("misses", misses::measure),
        ("curve", curve::measure),
        ("recency", recency::measure),
        ("reaction", reaction::measure),
        ("latency", latency::measure),
    ];
    let chosen: Vec<_> = measures.into_iter().filter(|(name, _)| options.chooses(name)).collect();
    let Setting { lookaside, memcached, machine, .. } = setting;
    let mut text = format!(
        "# Memory: {lookaside} against {memcached}\n\nWritten by `scripts/shootout` on {machine}, over \
         loopback. Both servers get the same `-m`.\nPairs are lookaside / memcached.\n"
    );
    let (mut chart, bar) = (None, progress::bar("", chosen.len() as u64));
    for (name, measure) in bar.wrap_iter(chosen.iter()) {
        bar.set_message(*name);
        let section =
            measure(&Arena { options, cpus }).with_context(|| format!("in measuring {name}"))?;
        text += &section.text;
        chart = chart.or(section.chart);
    }
    Ok((!chosen.is_empty()).then_some((text, chart)))
}
