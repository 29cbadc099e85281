//! `lookaside top`: which servers to watch, and when to draw them.

use std::ffi::OsString;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use clap::Args;
use console::Term;

use super::connection::tls_name;
use super::poller::Poller;
use super::table;
use crate::net::{ConfigSource, Resolver};
use crate::server::{BackendCredentials, CredentialOptions, StartError, duration};
use crate::topology::{Address, Environment, Topology};

const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// A frame is drawn this long after the servers are asked.
const ANSWER_TIME: Duration = Duration::from_millis(200);
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

/// The flags of `lookaside top`.
#[derive(Args)]
pub struct TopOptions {
    /// Caches or routers, as HOST:PORT or unix:PATH
    #[arg(default_value = "127.0.0.1:11211", conflicts_with = "config")]
    servers: Vec<Address>,

    /// Show the servers of a router's file
    #[arg(long, value_name = "FILE")]
    config: Option<OsString>,

    /// Only those of this pool, such as east/a/default
    #[arg(long, value_name = "NAME", requires = "config")]
    pool: Option<String>,

    /// Reach the servers by TLS; their certificates must have this name, or else each one's host
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true, conflicts_with = "config")]
    tls: Option<Option<String>>,

    /// The time between frames
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    interval: Duration,

    /// Stop after this many frames
    #[arg(short = 'n', long, value_name = "COUNT")]
    frames: Option<u64>,

    #[command(flatten)]
    credentials: CredentialOptions,
}

/// The running view of `lookaside top`.
pub struct Top {
    pollers: Vec<Poller>,
    interval: Duration,
    frames: u64,
}

impl Top {
    pub fn start(options: TopOptions) -> Result<Self, StartError> {
        let credentials =
            BackendCredentials::read(&options.credentials).map_err(StartError::Usage)?;
        let interval = options.interval.max(MIN_INTERVAL);
        let pollers = options.targets().map_err(StartError::Config)?.into_iter();
        let pollers = pollers
            .map(|(address, tls_name)| {
                Poller::spawn(address, tls_name, credentials.clone(), interval)
            })
            .collect::<io::Result<_>>()
            .map_err(StartError::system("start a thread"))?;
        Ok(Self { pollers, interval, frames: options.frames.unwrap_or(u64::MAX) })
    }

    /// On a terminal each frame replaces the last, and is cut to fit.
    pub fn run(self) -> io::Result<()> {
        let terminal = Term::stdout();
        thread::sleep(ANSWER_TIME);
        for _ in 0..self.frames {
            thread::sleep(self.interval);
            let views: Vec<_> = self.pollers.iter().map(Poller::view).collect();
            let frame = match terminal.size_checked() {
                Some((rows, columns)) => {
                    let lines = table::lines(&views, usize::from(rows).saturating_sub(1));
                    let cut =
                        |line| console::truncate_str(line, columns.saturating_sub(1).into(), "");
                    let lines = lines.iter().map(|line| format!("{}{CLEAR_LINE}\n", cut(line)));
                    format!("{HOME}{}{CLEAR_BELOW}", lines.collect::<String>())
                }
                None => table::lines(&views, usize::MAX).join("\n") + "\n\n",
            };
            (&terminal).write_all(frame.as_bytes())?;
        }
        Ok(())
    }
}

impl TopOptions {
    /// Each with the name in its certificate, if it is reached by TLS.
    fn targets(&self) -> Result<Vec<(Address, Option<String>)>, String> {
        let Some(source) = self.config.as_deref().map(ConfigSource::new) else {
            return Ok(self
                .servers
                .iter()
                .map(|it| (it.clone(), tls_name(&self.tls, it)))
                .collect());
        };
        let in_file = |cause: &dyn ToString| format!("{}: {}", source.name(), cause.to_string());
        let (any_cluster, mut names) =
            (Environment { is_only_checking: true, ..Environment::default() }, Resolver::default());
        let document = source.read(&any_cluster, ".".as_ref()).0?;
        let members = &mut |name: &Address| names.resolve(name);
        let Topology { pools, destinations, encryption, .. } =
            Topology::compile(&document.text, document.format, &any_cluster, members)
                .map_err(|error| in_file(&error))?;
        let chosen =
            pools.iter().filter(|pool| self.pool.as_ref().is_none_or(|it| *it == pool.name));
        let mut targets: Vec<_> = chosen
            .flat_map(|pool| &destinations[pool.destinations.clone()])
            .map(|it| (it.name.clone(), encryption.name_for(&it.address).map(str::to_owned)))
            .collect();
        targets.sort();
        targets.dedup();
        if targets.is_empty() {
            let names: Vec<_> = pools.iter().map(|pool| &pool.name).collect();
            return Err(in_file(&format!("there is no server to show; its pools are {names:?}")));
        }
        Ok(targets)
    }
}
