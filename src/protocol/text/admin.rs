//! The commands that are about the server, not about a key.

use super::line::split_quiet;
use super::tokens::{exptime, number};
use crate::protocol::{Command, Exptime, Failure, Request, StatsGroup};

pub fn parse(name: &[u8], all_arguments: &[&[u8]]) -> Request<'static> {
    let (arguments, quiet) = split_quiet(all_arguments);
    let command = match (name, arguments) {
        (b"version", _) => return Command::Version.into(),
        (b"quit", _) => return Command::Quit.into(),
        (b"stats", _) => return stats(all_arguments).into(),
        (b"flush_all", []) => Ok(Command::FlushAll(Exptime(0))),
        (b"flush_all", [delay, ..]) => {
            exptime(delay).map(Command::FlushAll).ok_or(Failure::BadExptime)
        }
        (b"verbosity", [level, ..]) => {
            number(level).map(Command::Verbosity).ok_or(Failure::BadFormat)
        }
        (b"verbosity", []) => Err(Failure::BadFormat),
        (b"cache_memlimit", [limit, ..]) => number(limit)
            .map(|megabytes| Command::MemoryLimit { megabytes })
            .ok_or(Failure::UnknownCommand),
        (b"shutdown", _) => Ok(Command::Shutdown),
        (b"lru_crawler", [b"crawl", _]) => Ok(Command::Crawl),
        (b"slabs" | b"lru" | b"lru_crawler", _) => tuning(name, arguments),
        // A browser was pointed here. Its body must not be run as commands.
        (_, [.., last]) if last.starts_with(b"HTTP/") => {
            Ok(Command::Abandon("the client speaks HTTP"))
        }
        _ => Err(Failure::UnknownCommand),
    };
    Request { quiet, ..command.unwrap_or_else(Command::Fail).into() }
}

fn stats(arguments: &[&[u8]]) -> Command {
    match arguments {
        [] => Command::Stats(StatsGroup::General),
        [b"settings", ..] => Command::Stats(StatsGroup::Settings),
        [b"reset", ..] => Command::Stats(StatsGroup::Reset),
        _ => Command::Fail(Failure::UnknownCommand),
    }
}

fn tuning(name: &[u8], arguments: &[&[u8]]) -> Result<Command, Failure> {
    let numbers: &[&[u8]] = match (name, arguments) {
        (b"lru", [b"mode", b"flat" | b"segmented"])
        | (b"lru_crawler", [b"enable" | b"disable"]) => &[],
        (b"slabs", [b"automove", b"ratio" | b"freeratio" | b"window", value])
        | (b"slabs", [b"automove", value])
        | (b"lru", [b"temp_ttl", value])
        | (b"lru_crawler", [b"sleep" | b"tocrawl", value]) => &[value],
        (b"slabs", [b"reassign", source, target]) => &[source, target],
        (b"lru", [b"tune", values @ ..]) if values.len() == 4 => values,
        _ => return Err(Failure::UnknownCommand),
    };
    let all_numeric = numbers.iter().all(|token| number::<f64>(token).is_some());
    all_numeric.then_some(Command::Tune).ok_or(Failure::BadFormat)
}
