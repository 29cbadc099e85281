//! The commands that are about the server, not about a key.

use std::num::NonZeroU32;

use crate::protocol::catch_up::CatchUp;
use crate::protocol::command::{
    Command, Detail, Dump, Exptime, FlashSetting, Listing, McrouterGroup, StatsGroup, Topic, Topics,
};
use crate::protocol::reply::Failure;
use crate::protocol::request::Request;
use crate::protocol::tokens::{number, split_quiet};

const ALL_CLASSES: u64 = u64::MAX;

pub fn parse(name: &[u8], all_arguments: &[&[u8]]) -> Request<'static> {
    let (arguments, form) = split_quiet(all_arguments);
    let command = match (name, arguments) {
        (b"version", _) => return Command::Version.into(),
        (b"quit", _) => return Command::Quit.into(),
        (b"stats", _) => return stats(all_arguments).unwrap_or_else(Command::Fail).into(),
        (b"watch", _) => return watch(all_arguments).unwrap_or_else(Command::Fail).into(),
        // It has no `noreply`, since only its reply says whether the wait has succeeded.
        (b"catch_up", _) => {
            return CatchUp::parse(all_arguments)
                .map_or_else(Command::Fail, Command::CatchUp)
                .into();
        }
        (b"flush_all", []) => Ok(Command::FlushAll(None)),
        (b"flush_all", [delay, ..]) => number(delay)
            .map(|delay: i64| Command::FlushAll((delay > 0).then(|| Exptime::new(delay))))
            .ok_or(Failure::BadExptime),
        (b"verbosity", [level, ..]) => {
            number(level).map(Command::Verbosity).ok_or(Failure::BadFormat)
        }
        (b"verbosity", []) => Err(Failure::BadFormat),
        (b"cache_memlimit", [limit, ..]) => number(limit)
            .map(|megabytes| Command::MemoryLimit { megabytes })
            .ok_or(Failure::UnknownCommand),
        (b"refresh_certs", []) => Ok(Command::RefreshCertificates),
        (b"shutdown", [] | [b"graceful"]) => Ok(Command::Shutdown),
        (b"shutdown", _) => Err(Failure::BadShutdown),
        (b"lru_crawler", [b"crawl", list]) => classes(list).map(|_| Command::Crawl),
        (b"lru_crawler", [b"metadump", list]) => dump(Listing::Metadata, list),
        (b"lru_crawler", [b"mgdump", list]) => dump(Listing::Gets, list),
        (b"extstore", [name, value]) if let Some(setting) = FlashSetting::parse(name, value) => {
            setting.map(Command::TuneFlash).or(Err(Failure::UnknownCommand))
        }
        (b"slabs" | b"lru" | b"lru_crawler" | b"extstore", _) => tuning(name, arguments),
        // A browser was pointed here. Its body must not be run as commands.
        (_, [.., last]) if last.starts_with(b"HTTP/") => {
            Ok(Command::Abandon("the client speaks HTTP"))
        }
        _ => Err(Failure::UnknownCommand),
    };
    Request::from(command.unwrap_or_else(Command::Fail)).in_form(form)
}

pub fn stats(arguments: &[&[u8]]) -> Result<Command, Failure> {
    let mcrouter = |group| Command::Stats(StatsGroup::Mcrouter(group));
    Ok(match arguments {
        [] => Command::Stats(StatsGroup::General),
        [b"settings", ..] => Command::Stats(StatsGroup::Settings),
        [b"items", ..] => Command::Stats(StatsGroup::Items),
        [b"slabs", ..] => Command::Stats(StatsGroup::Slabs),
        [b"conns", ..] => Command::Stats(StatsGroup::Connections),
        [b"servers", ..] => Command::Stats(StatsGroup::Servers),
        [b"suspect_servers", ..] => Command::Stats(StatsGroup::SuspectServers),
        [b"all" | b"detailed" | b"ods", ..] => mcrouter(McrouterGroup::All),
        [b"count", ..] => mcrouter(McrouterGroup::Counts),
        [b"cmd-error", ..] => mcrouter(McrouterGroup::Errors),
        [b"external", ..] => mcrouter(McrouterGroup::External),
        [b"version", ..] => mcrouter(McrouterGroup::Version),
        [b"pipeline", ..] => Command::Stats(StatsGroup::Pipeline),
        [b"lag", ..] => Command::Stats(StatsGroup::Lag),
        [b"hotkeys", ..] => Command::Stats(StatsGroup::HotKeys),
        [b"families", ..] => Command::Stats(StatsGroup::Families),
        [b"mrc", ..] => Command::Stats(StatsGroup::Curve),
        [b"extstore", ..] => Command::Stats(StatsGroup::Flash),
        [b"reset", ..] => Command::Stats(StatsGroup::Reset),
        [b"sizes", ..] => dump(Listing::Sizes, b"all")?,
        [b"detail", b"on", ..] => Command::Detail(Detail::On),
        [b"detail", b"off", ..] => Command::Detail(Detail::Off),
        [b"detail", b"dump", ..] => Command::Detail(Detail::Dump),
        [b"detail", ..] => return Err(Failure::BadDetail),
        [b"cachedump", class, limit, ..] => {
            let (class, limit) = number(class).zip(number(limit)).ok_or(Failure::BadFormat)?;
            let classes = 1_u64.checked_shl(class).ok_or(Failure::BadSlab)?;
            Command::Dump(Dump { listing: Listing::Items, classes, limit: NonZeroU32::new(limit) })
        }
        [b"cachedump", ..] => return Err(Failure::BadCommandLine),
        _ => return Err(Failure::UnknownStats),
    })
}

fn dump(listing: Listing, list: &[u8]) -> Result<Command, Failure> {
    Ok(Command::Dump(Dump { listing, classes: classes(list)?, limit: None }))
}

fn classes(list: &[u8]) -> Result<u64, Failure> {
    if matches!(list, b"all" | b"hash") {
        return Ok(ALL_CLASSES);
    }
    list.split(|&byte| byte == b',').try_fold(0, |classes, word| match number::<u32>(word) {
        Some(class @ 1..u64::BITS) => Ok(classes | 1 << class),
        _ => Err(Failure::BadClass),
    })
}

fn watch(names: &[&[u8]]) -> Result<Command, Failure> {
    let names = if names.is_empty() { &[&b"fetchers"[..]] } else { names };
    let topics = names.iter().try_fold(Topics::default(), |topics, &name| match name {
        b"fetchers" => Ok(topics.with(Topic::Fetches)),
        b"mutations" => Ok(topics.with(Topic::Mutations)),
        b"deletions" => Ok(topics.with(Topic::Deletions)),
        b"evictions" => Ok(topics.with(Topic::Evictions)),
        b"connevents" => Ok(topics.with(Topic::Connections)),
        // Nothing here has such events.
        b"sysevents" | b"rawcmds" | b"proxyreqs" | b"proxyevents" | b"proxyuser" => Ok(topics),
        _ => Err(Failure::UnknownCommand),
    });
    topics.map(Command::Watch)
}

fn tuning(name: &[u8], arguments: &[&[u8]]) -> Result<Command, Failure> {
    let numbers: &[&[u8]] = match (name, arguments) {
        (b"lru", [b"mode", b"flat" | b"segmented"])
        | (b"lru_crawler", [b"enable" | b"disable"]) => &[],
        (b"slabs", [b"automove", b"ratio" | b"freeratio" | b"window", value])
        | (b"slabs", [b"automove", value])
        | (b"lru", [b"temp_ttl", value])
        | (
            b"extstore",
            [b"low_ttl" | b"compact_under" | b"drop_under" | b"drop_unread" | b"max_sleep", value],
        )
        | (b"extstore", [b"free_memchunks", _, value])
        | (b"lru_crawler", [b"sleep" | b"tocrawl", value]) => &[value],
        (b"slabs", [b"reassign", source, target]) => &[source, target],
        (b"lru", [b"tune", values @ ..]) if values.len() == 4 => values,
        _ => return Err(Failure::UnknownCommand),
    };
    let all_numeric = numbers.iter().all(|token| number::<f64>(token).is_some());
    all_numeric.then_some(Command::Tune).ok_or(Failure::BadFormat)
}
