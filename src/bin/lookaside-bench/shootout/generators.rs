//! The lead under load generators that are not ours. The counts are the servers' own.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Options;
use super::section::{Section, median, pair, round_down};
use super::servers::Server;
use crate::control::Control;

const COLUMNS: [&str; 5] =
    ["Load", "Thousands of keys a second", "Core busy", "Server CPU in ns a key", "Less CPU"];

pub fn memcaslap(servers: &[Server; 2], options: &Options) -> Result<Section> {
    let mut section = Section::new(
        "Under libmemcached's memcaslap",
        "One thread, for 2 s a round, with 20 B keys, 32 B values and 10% sets. Each set is a round trip of its own.",
        &COLUMNS,
    );
    let mix = tempfile::NamedTempFile::new()?;
    fs::write(&mix, "key\n20 20 1\nvalue\n32 32 1\ncmd\n0 0.1\n1 0.9\n")?;
    for (name, flags) in [
        ("128 connections, one get each", "-c 128"),
        ("32 connections, 24-key gets", "-c 32 -d 24"),
    ] {
        section.row(&compare(name, servers, options, |server| {
            let flags = format!("-s {} -T 1 -t 2s {flags} -F", server.address);
            output_of(Command::new("memcaslap").args(flags.split(' ')).arg(mix.path()))
        })?);
    }
    Ok(section)
}

pub fn memtier_version(program: &Path) -> Result<String> {
    let output = output_of(Command::new(program).arg("--version"))?;
    let version = output.strip_prefix("memtier_benchmark ");
    let version = version.and_then(|rest| rest.split_whitespace().next());
    let version = version.with_context(|| format!("{program:?} is not memtier_benchmark"))?;
    Ok(version.trim_start_matches("v=").into())
}

pub fn memtier(program: &Path, servers: &[Server; 2], options: &Options) -> Result<Section> {
    let mut section = Section::new(
        &format!("Under memtier_benchmark {}", memtier_version(program)?),
        "One thread, for 2 s a round, with 1M keys of 20 B and 32 B values.",
        &COLUMNS,
    );
    let run = |server: &Server, flags: &str| {
        let flags = format!(
            "-s {} -p {} -P memcache_text -t 1 -d 32 --key-prefix key:000000000 \
             --key-minimum 1000000 --key-maximum 1999999 {flags}",
            server.address.ip(),
            server.address.port()
        );
        output_of(Command::new(program).args(flags.split(' ')))
    };
    for server in servers {
        run(server, "-c 1 --pipeline 64 --ratio 1:0 --key-pattern S:S -n 1000000")?;
    }
    for (name, flags) in [
        ("128 connections, one get each", "-c 128 --ratio 0:1"),
        ("32 connections, 24-key gets", "-c 32 --ratio 0:24 --multi-key-get 24"),
        ("32 connections, 32 pipelined, 10% sets", "-c 32 --pipeline 32 --ratio 1:9"),
    ] {
        let flags = format!("{flags} --test-time 2 --distinct-client-seed");
        section.row(&compare(name, servers, options, |server| run(server, &flags))?);
    }
    Ok(section)
}

/// A row of [`COLUMNS`].
fn compare(
    name: &str,
    servers: &[Server; 2],
    options: &Options,
    load: impl Fn(&Server) -> Result<String>,
) -> Result<[String; 5]> {
    let measure = |server: &Server| -> Result<[f64; 3]> {
        let mut control = Control::connect(&server.target().server)?;
        let mut totals = || {
            let cpu = control.cpu_seconds().context("the server shows no CPU time")?;
            let keys = control.stat("cmd_get")? + control.stat("cmd_set")?;
            anyhow::Ok([keys, cpu, control.stat("get_misses")?])
        };
        let (before, start) = (totals()?, Instant::now());
        load(server)?;
        let (seconds, after) = (start.elapsed().as_secs_f64(), totals()?);
        let [keys, cpu, misses] = [0, 1, 2].map(|total| after[total] - before[total]);
        ensure!(keys > 0.0, "the load generator asked for no key in {name:?}");
        ensure!(misses == 0.0, "a server missed keys, so the rounds are not comparable");
        Ok([keys / seconds / 1e3, cpu / seconds, cpu * 1e9 / keys])
    };
    let round = |number: usize| {
        let mut figures = [[0.0; 3]; 2];
        for side in [number % 2, (number + 1) % 2] {
            figures[side] = measure(&servers[side])?;
        }
        anyhow::Ok(figures)
    };
    let _warm_up = round(0)?;
    let rounds = (0..options.rounds.get()).map(round).collect::<Result<Vec<_>>>()?;
    let medians =
        |figure: usize| [0, 1].map(|side| median(rounds.iter().map(|it| it[side][figure])));
    let ratio = round_down(median(rounds.iter().map(|[ours, theirs]| theirs[2] / ours[2])));
    let [rate, busy, cpu] = [pair(medians(0), 0), pair(medians(1), 2), pair(medians(2), 0)];
    Ok([name.into(), rate, busy, cpu, format!("**{ratio:.2}×**")])
}

fn output_of(command: &mut Command) -> Result<String> {
    let failure = format!("cannot run {}", command.get_program().display());
    let output = command.output().context(failure.clone())?;
    ensure!(output.status.success(), "{failure}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
