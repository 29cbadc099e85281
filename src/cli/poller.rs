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
    let (mut earlier, mut earlier_at) = (HashMap::new(), Instant::now());
    loop {
        let now = Instant::now();
        let (levels, hot_keys) = match ask_both(&mut wire) {
            Ok(answers) => answers,
            Err(error) => return error,
        };
        let rate = |(name, level): (&String, &f64)| {
            let rise: f64 = level - earlier.get(name)?;
            Some((name.clone(), rise.max(0.0) / (now - earlier_at).as_secs_f64()))
        };
        let rates = levels.iter().filter_map(rate).collect();
        (earlier, earlier_at) = (levels.clone(), now);
        *slot.lock() = Ok(Figures { levels, rates, hot_keys });
        thread::sleep(interval.saturating_sub(now.elapsed()));
    }
}

/// memcached has no hot keys, and `-X` hides them.
fn ask_both(
    wire: &mut BlockingConnection,
) -> io::Result<(HashMap<String, f64>, HashMap<String, f64>)> {
    let levels = ask(wire, b"stats\r\n")?.map_err(io::Error::other)?;
    Ok((levels, ask(wire, b"stats hotkeys\r\n")?.unwrap_or_default()))
}

/// The stats that are numbers, or else the server's refusal.
fn ask(
    wire: &mut BlockingConnection,
    request: &[u8],
) -> io::Result<Result<HashMap<String, f64>, String>> {
    wire.send(request)?;
    let mut numbers = HashMap::new();
    for _ in 0..MAX_STATS {
        let line = wire.line(IO_TIMEOUT)?;
        match String::from_utf8_lossy(&line).splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["END"] => return Ok(Ok(numbers)),
            ["STAT", name, value] => {
                // A server that is not ours may have escaped nothing.
                let name: Vec<_> = percent_decode(name.as_bytes()).collect();
                numbers.extend(value.parse().ok().map(|it| (escaped(&name).to_string(), it)));
            }
            ["STAT", _] => {}
            ref words => return Ok(Err(words.join(" "))),
        }
    }
    Err(io::Error::other("its stats have no end"))
}
