//! Races the servers. For each load, all are started afresh and then take
//! turns, so that the machine's noise falls on them alike. Only ratios within
//! a round mean much.

mod certificate;
mod chart;
mod flash;
mod generators;
mod host;
mod memory;
mod network;
mod offered;
mod restart;
mod results;
mod routing;
mod section;
mod servers;
mod setting;
mod xdp;

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, mem};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::ProgressBar;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::report::Report;
use crate::workload::{self, Protocol, Workload};
use crate::{load, progress};
use certificate::Certificate;
use host::Host;
use results::{Outcome, Results};
use servers::{Contender, Cpus, Server};
use setting::Setting;

const WARM_UP: Duration = Duration::from_millis(300);

#[derive(Args)]
pub struct Options {
    /// The loads to run
    #[arg(long, value_name = "FILE", default_value = "perf/loads.toml")]
    loads: PathBuf,
    /// Run only this part [default: all]
    #[arg(long)]
    part: Option<Part>,
    /// For the memory part: replay the files here that are named *.trace or *.trace.xz too
    #[arg(long, value_name = "DIRECTORY")]
    traces: Option<PathBuf>,
    /// For the flash part: put the servers' files here, on a disk with 3 GB free
    #[arg(long, value_name = "DIRECTORY", default_value = "/var/tmp")]
    flash_dir: PathBuf,
    /// Run only the loads, of speed or routing, or the measures, of memory or flash, whose name contains this, and write no files
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    only: Option<String>,
    /// Where to write the table, the chart and every round's figures
    #[arg(long, value_name = "DIRECTORY", default_value = "perf")]
    out: PathBuf,
    #[arg(long, value_name = "PROGRAM", default_value = "lookaside")]
    lookaside: PathBuf,
    #[arg(long, value_name = "PROGRAM", default_value = "memcached")]
    memcached: PathBuf,
    #[arg(long, value_name = "PROGRAM", default_value = "/usr/sbin/nutcracker")]
    twemproxy: PathBuf,
    /// For the speed part: race this pogocache too
    #[arg(long, value_name = "PROGRAM", conflicts_with = "remote")]
    pogocache: Option<PathBuf>,
    /// For the load part: run this memtier_benchmark too
    #[arg(long, value_name = "PROGRAM")]
    memtier: Option<PathBuf>,
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// How long each server is measured in each round
    #[arg(long, default_value = "2", value_parser = workload::parse_seconds)]
    seconds: Duration,
    #[command(flatten)]
    host: Host,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Speed,
    /// Latency against offered load, and the lead under other load generators
    Load,
    /// Capacity, misses, the miss-ratio curve, recency, reaction and latency
    Memory,
    /// Values on flash: drops, misses, memory, cpu, latency and writes, named as in "cpu 4 KB"
    Flash,
    /// Stops, starts and takeovers with -e, in /dev/shm
    Restart,
    /// The router beside twemproxy
    Routing,
    /// Single UDP gets by AF_XDP, between network namespaces; needs root
    Xdp,
}

impl Options {
    fn runs(&self, part: Part) -> bool {
        self.part.is_none_or(|chosen| chosen == part)
    }

    fn chooses(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|only| name.contains(only))
    }

    fn write(&self, name: &str, contents: &str) -> Result<()> {
        if self.only.is_some() {
            return Ok(());
        }
        let path = self.out.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LoadsFile {
    load: Vec<Load>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Load {
    pub name: String,
    pub placement: Placement,
    /// The server's threads in a shared placement, if not two.
    pub threads: Option<NonZeroU16>,
    /// The least ratio over memcached that counts as a win.
    pub target: Option<f64>,
    /// The most CPU that it may take, as a multiple of the null server's.
    pub null_target: Option<f64>,
    #[serde(default)]
    pub lookaside_flags: Vec<String>,
    pub workload: Workload,
}

impl Load {
    fn check(&self) -> Result<()> {
        let is_shared = self.placement == Placement::Shared;
        ensure!(is_shared || self.threads.is_none(), "threads needs the shared placement");
        self.workload.check()
    }

    fn threads(&self) -> usize {
        match self.placement {
            Placement::Apart => 1,
            Placement::Shared => self.threads.map_or(2, |threads| threads.get().into()),
        }
    }

    /// The servers that can run it.
    fn contenders(&self, options: &Options) -> Vec<Contender> {
        let workload = &self.workload;
        let mut contenders = vec![Contender::Lookaside, Contender::Memcached];
        if options.pogocache.is_some() && workload.protocol == Protocol::Text && !workload.udp {
            contenders.push(Contender::Pogocache);
        }
        // It has one thread.
        if self.placement == Placement::Apart && workload.suits_null_server() {
            contenders.push(Contender::Null);
        }
        contenders
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    /// One server thread on one CPU and the client on another. Scored by CPU per key.
    Apart,
    /// The server's threads and the client on the same two CPUs. Scored by throughput.
    Shared,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.host.remote.is_none() || matches!(options.part, Some(Part::Speed | Part::Load)),
        "only the speed and load parts can run with --remote"
    );
    // It runs last, so a wrong program must not cost a whole run.
    options.memtier.as_deref().map(generators::memtier_version).transpose()?;
    let (setting, cpus) = (Setting::new(options)?, Cpus::first_two()?);
    let mut has_run = options.runs(Part::Speed) && run_speed(options, &setting, cpus)?;
    if options.runs(Part::Memory)
        && let Some((report, chart)) = memory::run(options, &setting, cpus)?
    {
        println!("{report}");
        options.write("memory.md", &report)?;
        options.write("misses.svg", &chart.unwrap_or_default())?;
        has_run = true;
    }
    if options.runs(Part::Flash)
        && let Some(report) = flash::run(options, &setting, cpus)?
    {
        println!("{report}");
        options.write("flash.md", &report)?;
        has_run = true;
    }
    type Run = fn(&Options, &Setting, Cpus) -> Result<String>;
    let tables: [(_, _, Run); 4] = [
        (Part::Load, "load", offered::run),
        (Part::Restart, "restart", restart::run),
        (Part::Routing, "routing", routing::run),
        (Part::Xdp, "xdp", xdp::run),
    ];
    for (part, name, run) in tables {
        let has_chosen_loads = part == Part::Routing && routing::has_chosen_loads(options);
        if options.runs(part) && (options.chooses(name) || has_chosen_loads) {
            has_run = true;
            if part == Part::Xdp && !geteuid().is_root() {
                eprintln!("lookaside-bench: skipping the xdp part, which needs root");
                continue;
            }
            let report = run(options, &setting, cpus)?;
            println!("{report}");
            options.write(&format!("{name}.md"), &report)?;
        }
    }
    ensure!(has_run, "--only chooses nothing");
    Ok(())
}

/// Returns whether any load was chosen.
fn run_speed(options: &Options, setting: &Setting, cpus: Cpus) -> Result<bool> {
    let path = options.loads.display();
    let text = fs::read_to_string(&options.loads).with_context(|| format!("cannot read {path}"))?;
    let mut loads = toml::from_str::<LoadsFile>(&text).with_context(|| format!("in {path}"))?.load;
    loads.retain(|load| options.chooses(&load.name));
    if options.host.remote.is_some() && loads.iter().any(|load| load.workload.tls) {
        eprintln!("lookaside-bench: warning: skipping the loads in TLS, which cannot run remotely");
        loads.retain(|load| !load.workload.tls);
    }
    if loads.is_empty() {
        return Ok(false);
    }
    for load in &loads {
        load.check().with_context(|| format!("in load {:?}", load.name))?;
    }
    let needs_tls = loads.iter().any(|load| load.workload.tls);
    // Found out now, so that it does not cost a whole run.
    ensure!(
        !needs_tls || options.host.ask(&options.memcached, "-h")?.contains("--enable-ssl"),
        "a load needs TLS, but {} was built without --enable-tls",
        options.memcached.display()
    );
    let certificate = needs_tls.then(Certificate::new).transpose()?;

    let bar = progress::bar("", (loads.len() * options.rounds.get()) as u64);
    let (rounds, seconds) = (options.rounds.get(), options.seconds.as_secs_f64());
    let mut results = Results { setting: setting.clone(), rounds, seconds, outcomes: Vec::new() };
    for load in loads {
        bar.set_message(load.name.clone());
        let name = load.name.clone();
        let certificate = certificate.as_ref().filter(|_| load.workload.tls).map(Certificate::path);
        let outcome = race(load, certificate, options, cpus, &bar);
        results.outcomes.push(outcome.with_context(|| format!("in load {name:?}"))?);
    }
    drop(bar);

    let table = results.to_string();
    println!("{table}");
    options.write("shootout.md", &table)?;
    options.write("shootout.json", &(serde_json::to_string(&results)? + "\n"))?;
    options.write("shootout.svg", &chart::draw(&results)?)?;
    Ok(true)
}

fn race(
    load: Load,
    certificate: Option<&Path>,
    options: &Options,
    cpus: Cpus,
    bar: &ProgressBar,
) -> Result<Outcome> {
    let (server_cpus, client_cpus) = cpus.divide(load.placement == Placement::Apart);
    let contenders = load.contenders(options);
    // Children inherit the affinity.
    servers::run_on(&server_cpus)?;
    let start = |&contender| Server::for_load(contender, &load, certificate, options);
    let servers = contenders.iter().map(start).collect::<Result<Vec<_>>>()?;
    servers::run_on(&client_cpus)?;

    let mut reports = take_turns(&servers, &load.workload, options, bar)?;
    let mut of = |contender| {
        let index = contenders.iter().position(|&raced| raced == contender);
        index.map(|index| mem::take(&mut reports[index])).unwrap_or_default()
    };
    Ok(Outcome {
        load,
        lookaside: of(Contender::Lookaside),
        memcached: of(Contender::Memcached),
        pogocache: of(Contender::Pogocache),
        null: of(Contender::Null),
    })
}

/// Each server's report of each round.
fn take_turns(
    servers: &[Server],
    workload: &Workload,
    options: &Options,
    bar: &ProgressBar,
) -> Result<Vec<Vec<Report>>> {
    for server in servers {
        if server.contender != Contender::Null {
            load::preload(&server.target(), workload, &ProgressBar::hidden())?;
        }
        load::measure(&server.target(), workload, WARM_UP)?;
    }
    let mut reports = vec![Vec::new(); servers.len()];
    for round in 0..options.rounds.get() {
        for turn in 0..servers.len() {
            let index = (round + turn) % servers.len();
            let report = measure(&servers[index], workload, options.seconds)?;
            ensure!(
                report.misses == 0,
                "{:?} missed keys, so the rounds are not comparable",
                servers[index].contender
            );
            reports[index].push(report);
        }
        bar.inc(1);
    }
    Ok(reports)
}

/// The CPU time of pogocache, and of a server with no `stats` such as twemproxy, comes from the kernel.
fn measure(server: &Server, workload: &Workload, duration: Duration) -> Result<Report> {
    let before = server.cpu_seconds()?;
    let mut report = load::measure(&server.target(), workload, duration)?;
    let keys = report.keys_per_second * report.seconds;
    if report.server_cpu_ns_per_key.is_none() || server.contender == Contender::Pogocache {
        report.server_cpu_ns_per_key = Some((server.cpu_seconds()? - before) * 1e9 / keys);
    }
    Ok(report)
}
