//! The shootout's part on the router: its CPU and its latency beside twemproxy's.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::Parser;
use indicatif::ProgressBar;

use super::section::{Section, median, pair, round_down, verdict};
use super::servers::{self, Contender, Cpus, Server, Sizing};
use super::setting::{Setting, version_of};
use super::{Options, take_turns};
use crate::report::Report;
use crate::workload::Workload;

const BACKENDS: usize = 3;
const SIZING: Sizing = Sizing { memory_mb: 64, threads: 1, connections: 1024, udp: false };
const LOADS: [(&str, &str, Option<f64>); 7] = [
    ("one get, 32 connections", "-c 32", Some(1.3)),
    ("one get, 128 connections", "-c 128", Some(1.3)),
    ("24-key get", "--multiget 24", Some(2.0)),
    ("32 pipelined, 10% sets", "--pipeline 32 --set-ratio 0.1", Some(2.0)),
    ("one get, 1 connection", "-c 1", None),
    ("one get of 100 KB", "--keys 300 --value-bytes 100000", Some(1.1)),
    ("one set of 100 KB", "--keys 300 --value-bytes 100000 --set-ratio 1", None),
];

pub fn has_chosen_loads(options: &Options) -> bool {
    LOADS.iter().any(|(name, ..)| options.chooses(name))
}

/// `--only` can choose single loads, or the whole part by its name.
fn is_whole(options: &Options) -> bool {
    options.chooses("routing")
}

pub fn run(options: &Options, setting: &Setting, cpus: Cpus) -> Result<String> {
    let Setting { lookaside, memcached, machine, .. } = setting;
    let twemproxy = version_of(&options.twemproxy, &options.host)?;
    let (rounds, seconds) = (options.rounds, options.seconds.as_secs_f64());
    Ok(format!(
        "# Routing: {lookaside} against {twemproxy}\n\nWritten by `scripts/shootout` on {machine}. Each \
         router has one CPU.\nThe client and {BACKENDS} servers, the same for both routers, share the other. \
         Each figure is the median of\n{rounds} alternating rounds of {seconds} s. Pairs are lookaside / \
         twemproxy.\n{}{}{}",
        cost(Contender::Lookaside, lookaside, options, cpus)?.text,
        cost(Contender::Memcached, memcached, options, cpus)?.text,
        if is_whole(options) { latency(options, cpus)?.text } else { String::new() },
    ))
}

fn cost(backend: Contender, version: &str, options: &Options, cpus: Cpus) -> Result<Section> {
    let mut section = Section::new(
        &format!("Router CPU, in front of {version}"),
        "Unless a load says otherwise: 32 connections, 100,000 keys of 20 B, and 32 B values.",
        &["Load", "ns a key", "Less CPU", "Target", "Thousands of keys a second"],
    );
    for (name, flags, target) in LOADS {
        if !is_whole(options) && !options.chooses(name) {
            continue;
        }
        let reports = race(backend, flags, false, options, cpus)?;
        let cpu = |report: &Report| report.server_cpu_ns_per_key.unwrap_or(f64::NAN);
        let medians = |figure: &dyn Fn(&Report) -> f64| {
            [0, 1].map(|side| median(reports[side].iter().map(figure)))
        };
        let ratio = median(
            reports[0].iter().zip(&reports[1]).map(|(ours, theirs)| cpu(theirs) / cpu(ours)),
        );
        let outcome = match target {
            Some(target) => verdict(&format!("{target}×"), ratio >= target),
            None if ratio < 1.0 => "**a loss**".into(),
            None => String::new(),
        };
        section.row(&[
            name.into(),
            pair(medians(&cpu), 0),
            format!("**{:.2}×**", round_down(ratio)),
            outcome,
            pair(medians(&|report| report.keys_per_second / 1e3), 0),
        ]);
    }
    Ok(section)
}

fn latency(options: &Options, cpus: Cpus) -> Result<Section> {
    let mut section = Section::new(
        "Latency added",
        "To a round trip, over that to one lookaside with no router. Much of it is the waking of the other CPU.",
        &["Load", "Direct p50 (µs)", "Added to p50 (µs)", "Added to p99 (µs)"],
    );
    for (name, flags) in
        [("one get, 1 connection", "-c 1"), ("24-key get, 1 connection", "-c 1 --multiget 24")]
    {
        let reports = race(Contender::Lookaside, flags, true, options, cpus)?;
        let added = |figure: fn(&Report) -> f64| {
            let of = |side: usize| reports[side].iter().map(figure);
            pair(
                [0, 1].map(|side| {
                    median(of(side).zip(of(2)).map(|(routed, direct)| routed - direct))
                }),
                0,
            )
        };
        section.row(&[
            name.into(),
            format!("{:.0}", median(reports[2].iter().map(|report| report.latency_us.p50))),
            added(|report| report.latency_us.p50),
            added(|report| report.latency_us.p99),
        ]);
    }
    Ok(section)
}

/// The rounds of lookaside, of twemproxy, and perhaps of a server alone.
fn race(
    backend: Contender,
    flags: &str,
    with_direct: bool,
    options: &Options,
    cpus: Cpus,
) -> Result<Vec<Vec<Report>>> {
    let (routers_cpus, other_cpus) = cpus.divide(true);
    let start_backend = || Server::cache(backend, SIZING, &[], options);
    servers::run_on(&other_cpus)?;
    let backends = (0..BACKENDS).map(|_| start_backend()).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = backends.iter().map(|backend| backend.address.to_string()).collect();
    let directory = tempfile::tempdir()?;
    servers::run_on(&routers_cpus)?;
    let mut contenders =
        vec![router(&addresses, options)?, twemproxy(&addresses, directory.path(), options)?];
    servers::run_on(&other_cpus)?;
    contenders.extend(with_direct.then(start_backend).transpose()?);
    let keys = if flags.contains("--keys") { "" } else { "--keys 100000" };
    let workload = Workload::parse_from(format!("shootout {keys} {flags}").split_whitespace());
    take_turns(&contenders, &workload, options, &ProgressBar::hidden())
}

/// With twemproxy's placement, so that both give the servers the same work.
fn router(addresses: &[String], options: &Options) -> Result<Server> {
    let config = serde_json::json!({
        "pools": { "all": { "servers": addresses } },
        "route": { "type": "PoolRoute", "pool": "all", "hash": "twemproxy" },
    });
    let flags = ["--asynclog-disable".into(), format!("--config={config}")];
    Server::cache(Contender::Lookaside, SIZING, &flags, options)
}

fn twemproxy(addresses: &[String], directory: &Path, options: &Options) -> Result<Server> {
    let (address, file) = (servers::free_address()?, directory.join("twemproxy.yml"));
    let entries: String = addresses.iter().map(|address| format!("    - {address}:1\n")).collect();
    fs::write(
        &file,
        format!(
            "all:\n  listen: {address}\n  distribution: ketama\n  timeout: 1000\n  servers:\n{entries}"
        ),
    )?;
    let mut command = std::process::Command::new(&options.twemproxy);
    let stats_port = servers::free_address()?.port().to_string();
    command.args(["-v", "0", "-a", "127.0.0.1", "-s", &stats_port, "-c"]).arg(file);
    Server::start(Contender::Twemproxy, command, address)
}
