//! The command line: a subcommand, a check that serves nothing, or the server.

mod connection;
mod keys;
mod poller;
mod table;
mod tags;
mod tools;
mod top;
mod why;

use clap::Args;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::{FromArgMatches, Subcommand};

use crate::server::observe::logging;
use crate::server::process::daemon;
use crate::server::{
    McrouterFlags, Options, Planner, RouterFiles, Security, Settings, StartError, dry_run,
    load_topology, serve,
};
use tools::Tool;

const ABOUT: &str = "A thread-per-core, io_uring, memcached-compatible cache";

/// The whole program.
pub fn main() -> ExitCode {
    let (tool, options) = match parse() {
        Ok(parsed) => parsed,
        Err(error) => {
            let _ = error.print();
            return match error.use_stderr() {
                // For these, 1 says that the key is not there.
                true if is_about_a_key() => StartError::Usage(String::new()).exit_code(),
                is_error => ExitCode::from(u8::from(is_error)),
            };
        }
    };
    logging::start(options.process.verbose.into(), options.process.log_format);
    let code = run(tool, options).unwrap_or_else(|error| {
        tracing::error!("{error}");
        error.exit_code()
    });
    logging::flush();
    code
}

fn run(tool: Option<Tool>, options: Options) -> Result<ExitCode, StartError> {
    let settings = |options| Settings::new(options).map_err(StartError::Usage);
    if let Some(tool) = tool {
        return tool.run(command());
    } else if options.router.is_only_checking() {
        check_config(&settings(options)?)?;
    } else if options.pipeline.dry_run {
        let (_, topology) = load_topology(&options.router, 1)?.unzip();
        dry_run(Planner::with_first_plans(&options.pipeline, topology.as_ref())?.1)?;
    } else if options.process.daemon && !daemon::is_daemon() {
        return daemon::spawn().map_err(StartError::system("start the daemon"));
    } else {
        serve(settings(options)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn is_about_a_key() -> bool {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    first.to_str().is_some_and(keys::KeyTool::has_subcommand)
}

fn check_config(settings: &Settings) -> Result<(), StartError> {
    Security::read(&settings.security)?;
    if let Some(RouterFiles { reloader, topology, .. }) = RouterFiles::read(settings)? {
        let (file, pools) = (&reloader.origin().file, topology.pools.len());
        tracing::info!("{file} is valid; pools: {pools}");
    }
    Ok(())
}

fn command() -> clap::Command {
    Options::augment_args(Tool::augment_subcommands(clap::Command::new("lookaside")))
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .long_about(None)
        .args_override_self(true)
        .infer_long_args(true)
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
}

fn parse() -> Result<(Option<Tool>, Options), clap::Error> {
    let mut arguments = std::env::args_os();
    let program = arguments.next();
    let (arguments, mcrouter) = McrouterFlags::translate(arguments.flat_map(separate).collect());
    let matches = command().try_get_matches_from(program.into_iter().chain(arguments))?;
    let tool = matches.subcommand().map(|_| Tool::from_arg_matches(&matches)).transpose()?;
    Ok((tool, Options { mcrouter, ..Options::from_matches(&matches)? }))
}

/// Helm charts pass a flag, a space and its value as one argument.
fn separate(argument: OsString) -> Vec<OsString> {
    match argument.as_bytes() {
        [b'-', letter, b' ', value @ ..] if letter.is_ascii_alphabetic() => {
            vec![
                OsStr::from_bytes(&[b'-', *letter]).into(),
                OsStr::from_bytes(value.trim_ascii()).into(),
            ]
        }
        _ => vec![argument],
    }
}
