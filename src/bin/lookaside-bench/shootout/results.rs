//! The rounds' figures, their medians, and the tables.

use std::fmt;

use serde::Serialize;

use super::section::{round_down, verdict};
use super::setting::Setting;
use super::{Load, Placement};
use crate::report::Report;

const NOT_RUN: &str = "–";

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub setting: Setting,
    pub rounds: usize,
    pub seconds: f64,
    pub outcomes: Vec<Outcome>,
}

/// One report a round for each server that can run the load.
#[derive(Serialize)]
pub struct Outcome {
    pub load: Load,
    pub lookaside: Vec<Report>,
    pub memcached: Vec<Report>,
    pub pogocache: Vec<Report>,
    pub null: Vec<Report>,
}

impl Results {
    fn placed(&self, placement: Placement) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().filter(move |outcome| outcome.load.placement == placement)
    }

    /// The headings of the caches' columns, and the rule below them.
    fn cache_columns(&self) -> (String, &'static str) {
        match &self.setting.pogocache {
            Some(version) => (format!("lookaside | memcached | {version}"), "--:|--:|--:"),
            None => ("lookaside | memcached".into(), "--:|--:"),
        }
    }

    fn cache_cells(&self, outcome: &Outcome, figure: fn(&Report) -> f64) -> String {
        let pogocache = self.setting.pogocache.as_ref().map(|_| &outcome.pogocache);
        let caches = [&outcome.lookaside, &outcome.memcached].into_iter().chain(pogocache);
        caches.map(|reports| median(reports, 0, figure)).collect::<Vec<_>>().join(" | ")
    }
}

impl Outcome {
    /// How many times better than memcached: the least, median and greatest round.
    pub fn ratios(&self) -> [f64; 3] {
        let rounds = self.lookaside.iter().zip(&self.memcached);
        let ratios = sorted(rounds.map(|(ours, theirs)| match self.load.placement {
            Placement::Apart => cpu_ns(theirs) / cpu_ns(ours),
            Placement::Shared => ours.keys_per_second / theirs.keys_per_second,
        }));
        [0, ratios.len() / 2, ratios.len() - 1].map(|rank| round_down(ratios[rank]))
    }

    fn over_null(&self) -> String {
        let rounds = self.lookaside.iter().zip(&self.null);
        let ratios = sorted(rounds.map(|(ours, null)| cpu_ns(ours) / cpu_ns(null)));
        match (ratios.get(ratios.len() / 2), self.load.null_target) {
            (None, _) => NOT_RUN.into(),
            (Some(ratio), None) => format!("{ratio:.2}×"),
            (Some(&ratio), Some(most)) => {
                format!("{ratio:.2}× ({})", verdict(&format!("{most}×"), ratio <= most))
            }
        }
    }

    fn verdict(&self) -> String {
        let [least, ratio, greatest] = self.ratios();
        let target = match self.load.target {
            Some(target) if ratio >= target => format!("{target}× met"),
            Some(target) => format!("{target}× **missed**"),
            None if ratio < 1.0 => "**a loss**".into(),
            None => String::new(),
        };
        let p99 = |reports| median(reports, 0, |report| report.latency_us.p99);
        format!(
            "**{ratio:.2}×** ({least:.2}–{greatest:.2}) | {target} | {} / {}",
            p99(&self.lookaside),
            p99(&self.memcached)
        )
    }
}

fn cpu_ns(report: &Report) -> f64 {
    report.server_cpu_ns_per_key.unwrap_or(f64::NAN)
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(reports: &[Report], decimals: usize, figure: impl Fn(&Report) -> f64) -> String {
    let values = sorted(reports.iter().map(figure));
    values
        .get(values.len() / 2)
        .map_or_else(|| NOT_RUN.into(), |value| format!("{value:.decimals$}"))
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            setting: Setting { lookaside, memcached, machine, link, .. },
            rounds,
            seconds,
            ..
        } = self;
        writeln!(out, "# {lookaside} against {memcached}\n")?;
        writeln!(
            out,
            "Written by `scripts/shootout` on {machine}, {link}. Each figure is the median of"
        )?;
        writeln!(
            out,
            "{rounds} alternating rounds of {seconds} s; the least and the greatest ratio are in brackets."
        )?;
        writeln!(
            out,
            "Ratios are over memcached, and pairs are lookaside / memcached. A dash marks a load that a server cannot run.\n"
        )?;
        let (caches, rule) = self.cache_columns();

        writeln!(out, "## One server core, and the client elsewhere: server CPU in ns a key\n")?;
        writeln!(
            out,
            "The null server copies a fixed reply for each line, and parses only the loads that have sets.\n"
        )?;
        writeln!(
            out,
            "| Load | {caches} | null | Over null | Less CPU | Target | p99 (µs) | Core busy |"
        )?;
        writeln!(out, "|---|{rule}|--:|--:|--:|---|--:|--:|")?;
        for outcome in self.placed(Placement::Apart) {
            let (cells, null) =
                (self.cache_cells(outcome, cpu_ns), median(&outcome.null, 0, cpu_ns));
            let busy =
                |reports| median(reports, 2, |report| report.server_cores_busy.unwrap_or(f64::NAN));
            let (name, verdict) = (&outcome.load.name, outcome.verdict());
            writeln!(
                out,
                "| {name} | {cells} | {null} | {} | {verdict} | {} / {} |",
                outcome.over_null(),
                busy(&outcome.lookaside),
                busy(&outcome.memcached)
            )?;
        }

        writeln!(
            out,
            "\n## Several server threads on two CPUs, which a client on loopback shares: thousands of keys a second\n"
        )?;
        writeln!(out, "| Load | {caches} | Throughput | Target | p99 (µs) |")?;
        writeln!(out, "|---|{rule}|--:|---|--:|")?;
        for outcome in self.placed(Placement::Shared) {
            let cells = self.cache_cells(outcome, |report| report.keys_per_second / 1e3);
            writeln!(out, "| {} | {cells} | {} |", outcome.load.name, outcome.verdict())?;
        }
        Ok(())
    }
}
