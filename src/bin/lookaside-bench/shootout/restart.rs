//! The shootout's part on `-e`: how long a restart takes, and what the file costs.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use indicatif::ProgressBar;

use super::section::{Section, median, pair, verdict};
use super::servers::{self, Contender, Cpus, Server, Sizing};
use super::setting::Setting;
use super::{Options, take_turns};
use crate::control::Control;
use crate::workload::Workload;

const ROUNDS: usize = 3;
const CONNECTIONS: usize = 1000;
/// Before a takeover and after it, while the new process maps the file.
const WATCH: Duration = Duration::from_millis(500);
const SHARED_MEMORY: &str = "/dev/shm";

pub fn run(options: &Options, setting: &Setting, cpus: Cpus) -> Result<String> {
    let Setting { lookaside, memcached, machine, .. } = setting;
    Ok(format!(
        "# Restarts: {lookaside} against {memcached}\n\nWritten by `scripts/shootout` on {machine}, with \
         `-e` on tmpfs. Pairs are lookaside / memcached.\n{}{}",
        downtime(options, cpus)?.text,
        cost(options, cpus)?.text,
    ))
}

fn downtime(options: &Options, cpus: Cpus) -> Result<Section> {
    let mut section = Section::new(
        "Time out of service",
        "With `-t 2`, 20 B keys and 32 B values; medians of 3 alternating rounds. A stop lasts from SIGUSR1 to\n\
         the exit, and a start from `exec` to the first reply. The pause is the slowest set and get of a busy client\n\
         across a takeover, with 1,000 connections open. A resize is a takeover that adds a quarter to\n\
         `-m`. memcached has neither.",
        &[
            "Items",
            "Stop (ms)",
            "Start (ms)",
            "Pause (ms)",
            "Resize (s)",
            "Its pause (ms)",
            "Target",
        ],
    );
    servers::run_on(&cpus.divide(false).0)?;
    for (millions, memory_mb) in [(3, 512), (30, 4096)] {
        let (directory, items) = (tempfile::tempdir_in(SHARED_MEMORY)?, millions * 1_000_000);
        let workload = Workload::parse_from(["", "--keys", &items.to_string()]);
        let sizing = Sizing { memory_mb, threads: 2, connections: 2 * CONNECTIONS, udp: false };
        let mut servers = Vec::new();
        for contender in [Contender::Lookaside, Contender::Memcached] {
            let server = with_file(contender, sizing, directory.path(), options)?;
            connect(&server)?.preload(&workload, &ProgressBar::hidden())?;
            servers.push(server);
        }
        let mut times = [Vec::new(), Vec::new()];
        for side in (0..2 * ROUNDS).map(|turn| turn % 2) {
            times[side].push(restart(&mut servers[side], items)?);
        }
        let [stop, start] = [0, 1].map(|step| {
            times.each_ref().map(|rounds| median(rounds.iter().map(|round| round[step])))
        });
        servers.truncate(1);
        let server = &mut servers[0];
        let takeovers =
            (0..ROUNDS).map(|_| take_over(server, memory_mb)).collect::<Result<Vec<_>>>()?;
        let sizes = [memory_mb * 5 / 4, memory_mb].into_iter().cycle().take(ROUNDS);
        let resizes = sizes.map(|size| take_over(server, size)).collect::<Result<Vec<_>>>()?;
        ensure!(connect(server)?.stat("curr_items")? >= f64::from(items), "a resize lost items");
        let pause = median(takeovers.iter().map(|&[_, pause]| pause));
        let [resize, resize_pause] = [0, 1].map(|at| median(resizes.iter().map(|it| it[at])));
        section.row(&[
            format!("{millions}M"),
            pair(stop, 0),
            pair(start, 0),
            format!("{pause:.0}"),
            format!("{:.1}", resize / 1e3),
            format!("{resize_pause:.0}"),
            [
                verdict("start in 200", start[0] < 200.0),
                verdict("pauses under 100", pause.max(resize_pause) < 100.0),
            ]
            .join("; "),
        ]);
    }
    Ok(section)
}

fn cost(options: &Options, cpus: Cpus) -> Result<Section> {
    let mut section = Section::new(
        "What the file costs",
        "Server CPU per key with `-e` over that without, on one core, with 1M keys and 32 connections.",
        &["Load", "lookaside / memcached"],
    );
    let (server_cpus, client_cpus) = cpus.divide(true);
    let sizing = Sizing { memory_mb: 256, threads: 1, connections: 1024, udp: false };
    for (name, flags) in [
        ("one get", "--multiget 1"),
        ("24-key get", "--multiget 24"),
        ("32 sets pipelined", "--pipeline 32 --set-ratio 1"),
    ] {
        let (directory, mut servers) = (tempfile::tempdir_in(SHARED_MEMORY)?, Vec::new());
        servers::run_on(&server_cpus)?;
        for contender in [Contender::Lookaside, Contender::Memcached] {
            servers.push(with_file(contender, sizing, directory.path(), options)?);
            servers.push(Server::cache(contender, sizing, &[], options)?);
        }
        servers::run_on(&client_cpus)?;
        let workload = Workload::parse_from([""].into_iter().chain(flags.split(' ')));
        let reports = take_turns(&servers, &workload, options, &ProgressBar::hidden())?;
        let ratios = [0, 2].map(|first| {
            let rounds = reports[first].iter().zip(&reports[first + 1]);
            median(rounds.filter_map(|(with, without)| {
                Some(with.server_cpu_ns_per_key? / without.server_cpu_ns_per_key?)
            }))
        });
        section.row(&[name.into(), pair(ratios, 2)]);
    }
    Ok(section)
}

fn with_file(
    contender: Contender,
    sizing: Sizing,
    directory: &Path,
    options: &Options,
) -> Result<Server> {
    // Started as root, both servers become `nobody`, and memcached then writes a second file.
    if let Some(user) =
        nix::unistd::User::from_name("nobody")?.filter(|_| nix::unistd::geteuid().is_root())
    {
        nix::unistd::chown(directory, Some(user.uid), None)?;
    }
    let flag = format!("-e{}/{contender:?}", directory.display());
    Server::cache(contender, sizing, &[flag], options)
}

fn connect(server: &Server) -> Result<Control> {
    Control::connect(&server.target().server)
}

/// The milliseconds to stop, and to start.
fn restart(server: &mut Server, items: u32) -> Result<[f64; 2]> {
    let start = Instant::now();
    server.stop()?;
    let stopping = start.elapsed();
    // memcached starts cold within the second in which it stopped.
    thread::sleep(Duration::from_secs(2));
    let start = Instant::now();
    server.start_again()?;
    let kept = connect(server)?.stat("curr_items")?;
    ensure!(kept == f64::from(items), "a restart kept {kept} of {items} items");
    Ok([stopping, start.elapsed()].map(|time| time.as_secs_f64() * 1e3))
}

/// The milliseconds that it takes, and that a client waits.
fn take_over(server: &mut Server, memory_mb: usize) -> Result<[f64; 2]> {
    let mut clients = (0..CONNECTIONS).map(|_| connect(server)).collect::<Result<Vec<_>>>()?;
    let is_over = AtomicBool::new(false);
    let watch = |client: &mut Control| -> Result<Duration> {
        let mut slowest = Duration::ZERO;
        for key in (0..100_000).cycle().take_while(|_| !is_over.load(Relaxed)) {
            let (request, start) =
                (format!("set {key} 0 0 1 noreply\r\nx\r\nget absent\r\n"), Instant::now());
            client.send(request.as_bytes()).and_then(|()| client.hit())?;
            slowest = slowest.max(start.elapsed());
        }
        Ok(slowest)
    };
    let times = thread::scope(|scope| {
        let watcher = scope.spawn(|| watch(&mut clients[0]));
        thread::sleep(WATCH);
        let start = Instant::now();
        let outcome = server.take_over(memory_mb).map(|()| start.elapsed());
        thread::sleep(WATCH);
        is_over.store(true, Relaxed);
        anyhow::Ok([outcome?, watcher.join().map_err(|_| anyhow!("the client panicked"))??])
    })?;
    Ok(times.map(|time| time.as_secs_f64() * 1e3))
}
