//! A load generator for any memcached-compatible server, a null server, and
//! the shootout that uses both.

mod binary;
mod client;
mod control;
mod data;
mod flows;
mod load;
mod matching;
mod null;
mod progress;
mod replay;
mod replies;
mod report;
mod requests;
mod shootout;
mod tls;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use load::Target;
use workload::Workload;

/// Measures memcached-compatible servers
#[derive(Parser)]
#[command(name = "lookaside-bench", version)]
enum Command {
    /// Put a load on a server, check its replies, and report
    Run(Run),
    /// Count the misses of a look-aside client on a trace or a profile
    Replay(replay::Options),
    /// Answer every request without storing anything, to show the kernel's floor
    Null(null::Options),
    /// Race lookaside, memcached and the null server in alternating rounds
    Shootout(shootout::Options),
}

#[derive(Args)]
struct Run {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    workload: Workload,
    /// How long to measure
    #[arg(long, default_value = "5", value_parser = workload::parse_seconds)]
    seconds: std::time::Duration,
    /// Do not store every key first
    #[arg(long)]
    no_preload: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(options) => run(&options),
        Command::Replay(options) => replay::run(&options),
        Command::Null(options) => null::serve(&options),
        Command::Shootout(options) => shootout::run(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lookaside-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Run) -> Result<()> {
    let Run { target, workload, seconds, .. } = options;
    workload.check()?;
    if !options.no_preload && !target.fixed_reply {
        let bar = progress::bar("storing keys", workload.keys.get().into());
        load::preload(target, workload, &bar)?;
    }
    let report =
        progress::timed("measuring", *seconds, || load::measure(target, workload, *seconds))?;
    if report.misses > 0 && !options.no_preload {
        eprintln!(
            "lookaside-bench: warning: the server did not keep every key; raise its -m or lower --keys"
        );
    }
    let text =
        if options.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}
