//! The pipeline's flags.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;

use super::values::{duration, megabytes};
use crate::invalidation::DatabaseTemplate;

const MIN_MAX_LAG: Duration = Duration::from_millis(20);
const DEFAULT_MAX_LAG: Duration = Duration::from_secs(30);
/// Each takes a thread and a connection for each lane.
const MAX_REPEATS: usize = 8;
const MAX_REPEAT_DELAY: Duration = Duration::from_secs(86_400);

/// The value of `--max-lag`.
#[derive(Clone, Copy)]
pub enum MaxLag {
    Off,
    Of(Duration),
}

/// The value of `--delete-again`, in order and with no delay twice.
#[derive(Clone)]
pub struct Delays(pub Vec<Duration>);

/// The flags for following a database. They are not `Debug`, and the URL is parsed later, so that
/// no error shows a password.
#[derive(Clone, Args)]
pub struct FollowOptions {
    /// Delete keys as this database commits: mysql://USER@HOST/NAME or postgres://USER@HOST/NAME; for several, name them, as in shop=URL
    #[arg(long, value_name = "URL")]
    pub follow: Vec<String>,

    /// Where to keep the checkpoint and the journal; with --config, this turns the pipeline on
    #[arg(long, value_name = "DIRECTORY")]
    pub state_dir: Option<PathBuf>,

    /// The key that a changed row gives, such as 'app.users=user:{id}', or 'shop:orders=order:{id}' in a named database; repeat it for several
    #[arg(long, value_name = "TABLE=KEY")]
    pub invalidate: Vec<DatabaseTemplate>,

    /// Statements name keys, so a gap or lag costs every key, not only those of the templates
    #[arg(long, conflicts_with = "templates_only")]
    pub statement_keys: bool,

    /// Ignore any keys that statements name
    #[arg(long)]
    pub templates_only: bool,

    /// The database's password, or as shop=FILE a named one's [default: that in LOOKASIDE_DATABASE_PASSWORD or in the URL]
    #[arg(long, value_name = "FILE")]
    pub password_file: Vec<OsString>,

    /// Answer misses while further behind the database than this, or off [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = max_lag)]
    pub max_lag: Option<MaxLag>,

    /// Repeat each delete after these times, to remove a fill that came late; or off
    #[arg(long, value_name = "TIMES", default_value = "1s,10s", value_parser = delays)]
    pub delete_again: Delays,

    /// A cluster that misses more deletes than this loses all its templates' keys instead
    #[arg(long, value_name = "MB", default_value = "256", value_parser = megabytes)]
    pub journal_limit: u64,

    /// Send the journal's deletes again from this time on: 10m for ago, or 2026-12-24T09:30:00Z
    #[arg(long, value_name = "TIME", value_parser = past_time)]
    pub replay_from: Option<u32>,

    /// Check on the servers that one delete in each such time takes effect; 0 for none
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    pub monitor_interval: Duration,

    /// Check the database, and print what would be deleted; serve nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl FollowOptions {
    pub fn is_wanted(&self) -> bool {
        !self.follow.is_empty()
            || self.state_dir.is_some()
            || !self.invalidate.is_empty()
            || self.replay_from.is_some()
    }

    /// Only a router can go by the lag of another process.
    pub fn is_wanted_in(&self, is_router: bool) -> bool {
        self.is_wanted() || (self.max_lag.is_some() && !is_router)
    }

    pub fn lag_limit(&self) -> Option<Duration> {
        match self.max_lag {
            None => Some(DEFAULT_MAX_LAG),
            Some(MaxLag::Of(limit)) => Some(limit),
            Some(MaxLag::Off) => None,
        }
    }
}

fn max_lag(text: &str) -> Result<MaxLag, &'static str> {
    match duration(text) {
        _ if text == "off" => Ok(MaxLag::Off),
        Ok(lag) if lag >= MIN_MAX_LAG => Ok(MaxLag::Of(lag)),
        _ => Err("it must be off, or a time of at least 20ms"),
    }
}

fn delays(text: &str) -> Result<Delays, &'static str> {
    const SHAPE: &str = "it must be off, or up to 8 times from 1ms to a day, such as 1s,10s";
    let is_allowed =
        |delay: &Duration| (Duration::from_millis(1)..=MAX_REPEAT_DELAY).contains(delay);
    let delays = text.split(',').filter(|_| text != "off");
    let delays = delays.map(|text| duration(text.trim()).ok().filter(is_allowed));
    let delays = delays.collect::<Option<BTreeSet<_>>>().filter(|it| it.len() <= MAX_REPEATS);
    Ok(Delays(delays.ok_or(SHAPE)?.into_iter().collect()))
}

fn past_time(text: &str) -> Result<u32, &'static str> {
    let ago = duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let time =
        humantime::parse_rfc3339_weak(text).ok().or(ago).filter(|&time| time <= SystemTime::now());
    let time = time.ok_or("it must be a past time in UTC, or how long ago")?;
    Ok(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as u32)
}
