//! Asks one server for its stats again and again, on a thread, so that none holds up the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use percent_encoding::percent_decode;

use crate::net::blocking::{BlockingConnection, IO_TIMEOUT};
use crate::protocol::escaped;
use crate::server::BackendCredentials;
use crate::topology::Address;

const MAX_STATS: usize = 10_000;

/// Asks one server for its stats, again and again.
pub struct Poller {
    name: String,
    latest: Arc<Mutex<Result<Figures, String>>>,
}

/// A server's name, and its figures or why there are none. All its text is safe to show.
pub type View = (String, Result<Figures, String>);

/// What one server has reported, as rates and totals.
#[derive(Clone, Default)]
pub struct Figures {
    /// These two by stat. The rates are for a second.
    pub levels: HashMap<String, f64>,
    pub rates: HashMap<String, f64>,
    pub hot_keys: HashMap<String, f64>,
    pub families: HashMap<String, Figures>,
    /// How many of `curve_reads` would miss, by sizes such as `0.5x`.
    pub curve_misses: HashMap<String, f64>,
    pub curve_reads: f64,
}

impl Poller {
    pub fn spawn(
        address: Address,
        tls_name: Option<String>,
        credentials: BackendCredentials,
        interval: Duration,
    ) -> io::Result<Self> {
        let (name, latest) =
            (address.to_string(), Arc::new(Mutex::new(Err("no answer yet".into()))));
        let slot = Arc::clone(&latest);
        thread::Builder::new().spawn(move || {
            loop {
                let wire = credentials.begin_tls(tls_name.as_deref()).and_then(|tls| {
                    BlockingConnection::to_server(&address, tls, credentials.login.as_ref())
                });
                let error = wire.map_or_else(|error| error, |wire| follow(wire, interval, &slot));
                *slot.lock() = Err(error.to_string().escape_debug().to_string());
                thread::sleep(interval);
            }
        })?;
        Ok(Self { name, latest })
    }

    pub fn view(&self) -> View {
        (self.name.clone(), self.latest.lock().clone())
    }
}

/// Until the connection fails.
fn follow(
    mut wire: BlockingConnection,
    interval: Duration,
    slot: &Mutex<Result<Figures, String>>,
) -> io::Error {
    let (mut earlier, mut earlier_at) = (Figures::default(), Instant::now());
    loop {
        let now = Instant::now();
        let mut figures = match ask_all(&mut wire) {
            Ok(figures) => figures,
            Err(error) => return error,
        };
        figures.set_rates(&earlier, now - earlier_at);
        (earlier, earlier_at) = (figures.clone(), now);
        *slot.lock() = Ok(figures);
        thread::sleep(interval.saturating_sub(now.elapsed()));
    }
}

impl Figures {
    fn set_rates(&mut self, earlier: &Self, elapsed: Duration) {
        let rate = |(name, level): (&String, &f64)| {
            let rise: f64 = level - earlier.levels.get(name)?;
            Some((name.clone(), rise.max(0.0) / elapsed.as_secs_f64()))
        };
        self.rates = self.levels.iter().filter_map(rate).collect();
        for (name, family) in &mut self.families {
            earlier.families.get(name).inspect(|earlier| family.set_rates(earlier, elapsed));
        }
    }
}

/// Only lookaside has more than plain `stats`, and `-X` hides the rest.
fn ask_all(wire: &mut BlockingConnection) -> io::Result<Figures> {
    let levels = numbers(ask(wire, b"stats\r\n")?.map_err(io::Error::other)?);
    let mut group = |request| io::Result::Ok(ask(wire, request)?.unwrap_or_default());
    let hot_keys = numbers(group(b"stats hotkeys\r\n")?);
    let family = |(name, value): (String, String)| {
        let fields = value.split(' ').filter_map(|field| field.split_once(':'));
        let levels =
            fields.filter_map(|(name, it)| Some((name.into(), it.parse().ok()?))).collect();
        (name, Figures { levels, ..Figures::default() })
    };
    let families = group(b"stats families\r\n")?.into_iter().map(family).collect();
    let curve = numbers(group(b"stats mrc\r\n")?);
    let reads = curve.get("reads").copied().unwrap_or(0.0);
    let of_size = |(name, ratio): (&String, &f64)| {
        Some((name.strip_prefix("miss_ratio_")?.to_owned(), ratio * reads))
    };
    let curve_misses = curve.iter().filter_map(of_size).collect();
    Ok(Figures {
        levels,
        hot_keys,
        families,
        curve_misses,
        curve_reads: reads,
        ..Figures::default()
    })
}

fn numbers(stats: Vec<(String, String)>) -> HashMap<String, f64> {
    stats.into_iter().filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect()
}

/// The stats' names and values, or else the server's refusal.
fn ask(
    wire: &mut BlockingConnection,
    request: &[u8],
) -> io::Result<Result<Vec<(String, String)>, String>> {
    wire.send(request)?;
    let mut stats = Vec::new();
    for _ in 0..MAX_STATS {
        let line = wire.line(IO_TIMEOUT)?;
        match String::from_utf8_lossy(&line).splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["END"] => return Ok(Ok(stats)),
            ["STAT", name, value] => {
                // A server that is not ours may have escaped nothing.
                let name: Vec<_> = percent_decode(name.as_bytes()).collect();
                stats.push((escaped(&name).to_string(), value.into()));
            }
            ["STAT", _] => {}
            ref words => return Ok(Err(words.join(" "))),
        }
    }
    Err(io::Error::other("its stats have no end"))
}
