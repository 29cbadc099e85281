//! A herd of readers on a few keys that are written often.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lookaside::{Builder, Client, Error, Fill};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use crate::chart::{FIFTH, FOURTH, OFF, ON, OTHER, Panel, Scale};
use crate::harness::PATIENCE;
use crate::harness::database::Database;
use crate::report::{Report, verdict};
use crate::rig::{self, FOR_EVER, Rows, decode, encode, key_of};

const READERS: usize = 300;
const KEYS: usize = 2;
/// Each pause is between nothing and twice its mean.
const MEAN_READ_PAUSE: Duration = Duration::from_millis(30);
const MEAN_WRITE_PAUSE: Duration = Duration::from_millis(100);
const AUDIT_PAUSE: Duration = Duration::from_millis(2);
const SECONDS: usize = 4;
/// The summary has the middle one.
const QUERY_MS: [u32; 3] = [2, 10, 30];
const TARGET: f64 = 13.0;

#[derive(Clone, Copy)]
enum Mode {
    Plain,
    Leases,
    /// A key gets one token a second, and meanwhile its readers take the deleted value.
    IntervalAndStale,
    /// The same, but they wait for the next fill.
    IntervalAndWait,
    /// With the default patience, which ends sooner. They then load without a lease.
    IntervalAndGiveUp,
}

#[derive(Default)]
struct Counts {
    queries_by_second: [usize; SECONDS],
    read_times_ms: Vec<f64>,
    /// Of a version older than one whose delete had been answered before the read began.
    stale_reads: usize,
    writes: usize,
    /// Writes after whose delete the cache was seen to hold an older version.
    stale_sets: usize,
    latest: [u64; KEYS],
}

struct Herd {
    mode: Mode,
    query_ms: u32,
    rows: Rows,
    start: Instant,
    counts: RefCell<Counts>,
}

pub fn run() -> Report {
    let database = rig::database(KEYS);
    let modes = [
        (Mode::Plain, "get and set", OFF),
        (Mode::Leases, "leases", ON),
        (Mode::IntervalAndStale, "interval, accepting stale values", OTHER),
        (Mode::IntervalAndWait, "interval, waiting", FOURTH),
        (Mode::IntervalAndGiveUp, "interval, waiting 500 ms at most", FIFTH),
    ];
    let results =
        QUERY_MS.map(|ms| modes.map(|mode| rig::block_on(measure(&database, mode.0, ms))));

    let panel = |title, scale| Panel::new(title, "time of a query (ms)", [Scale::Linear, scale]);
    let mut peaks = panel("Peak database queries a second", Scale::Log);
    let mut staleness = panel("Stale reads (%)", Scale::Linear);
    let mut rows = Vec::new();
    for (index, (_, name, colour)) in modes.into_iter().enumerate() {
        let by_query = QUERY_MS.into_iter().zip(&results);
        let points = |y: fn(&Counts) -> f64| {
            by_query.clone().map(move |(ms, all)| (ms.into(), y(&all[index])))
        };
        peaks.add(name, colour, points(Counts::peak));
        staleness.add(name, colour, points(Counts::stale_percent));
        rows.extend(
            by_query.map(|(ms, all)| format!("{name} | {ms} | {}", all[index].cells(&all[0]))),
        );
    }
    Report {
        summary: Some(summary(&results[1])),
        panels: vec![peaks, staleness],
        heading: "Readers use | Query (ms) | Peak queries a second | Times lower | \
                  Stale sets / writes | Reads a second | Stale reads | p99 of a read (ms)",
        rows,
    }
}

fn summary([plain, leases, stale, wait, give_up]: &[Counts; 5]) -> [String; 3] {
    let gain = |counts: &Counts| plain.peak() / counts.peak();
    let judge = |counts: &Counts| verdict(gain(counts) >= TARGET && counts.stale_sets == 0);
    [
        format!("{} queries a second; {} stale sets", plain.peak(), plain.stale_sets),
        format!(
            "{:.0}× lower. With the interval, {:.0}× if readers accept stale values, \
             {:.0}× if they wait, and {:.1}× if they wait only the default time. {} stale sets",
            gain(leases),
            gain(stale),
            gain(wait),
            gain(give_up),
            leases.stale_sets + stale.stale_sets + wait.stale_sets + give_up.stale_sets
        ),
        format!(
            "{}; {} with stale values; {} when waiting; {} with the default wait",
            judge(leases),
            judge(stale),
            judge(wait),
            judge(give_up)
        ),
    ]
}

async fn measure(database: &Database, mode: Mode, query_ms: u32) -> Counts {
    let cache = rig::cache(match mode {
        Mode::Plain | Mode::Leases => "",
        _ => "--lease-interval-seconds 1",
    });
    let mut builder = Builder::servers([cache.address().to_string()]);
    if let Mode::IntervalAndWait = mode {
        builder = builder.hot_miss_patience(PATIENCE);
    }
    let clients = join_all((0..READERS + KEYS).map(|_| rig::connect(builder.clone()))).await;
    let rows = Rows::of(database);
    // The run begins with its connections made and its keys cached.
    join_all((0..READERS).map(|_| rows.query("SELECT SLEEP(0.02)".into()))).await;
    for (number, client) in clients.iter().enumerate() {
        let id = number % KEYS;
        client.set(&key_of(id), encode(rows.version(id).await), FOR_EVER).await.unwrap();
    }
    let herd = Herd { mode, query_ms, rows, start: Instant::now(), counts: RefCell::default() };
    let act = async |(number, client)| {
        let random = SmallRng::seed_from_u64(number as u64);
        match number < KEYS {
            true => herd.keep_writing(client, number, random).await,
            false => herd.keep_reading(client, number % KEYS, random).await,
        }
    };
    join_all(clients.iter().enumerate().map(act)).await;
    herd.counts.into_inner()
}

impl Herd {
    fn second(&self) -> Option<usize> {
        Some(self.start.elapsed().as_secs() as usize).filter(|&second| second < SECONDS)
    }

    async fn keep_reading(&self, client: &Client, id: usize, mut random: SmallRng) {
        while self.second().is_some() {
            sleep(MEAN_READ_PAUSE.mul_f64(random.random_range(0.0..2.0))).await;
            let (latest, start) = (self.counts.borrow().latest[id], Instant::now());
            let version = decode(self.read(client, id).await.unwrap());
            let mut counts = self.counts.borrow_mut();
            counts.read_times_ms.push(rig::ms_since(start));
            counts.stale_reads += usize::from(version < latest);
        }
    }

    async fn read(&self, client: &Client, id: usize) -> Result<Vec<u8>, Error> {
        let (key, fill) = (key_of(id), Fill::ttl(FOR_EVER));
        match self.mode {
            Mode::Leases | Mode::IntervalAndWait | Mode::IntervalAndGiveUp => {
                client.get_or_load(&key, fill, |_| self.load(id)).await
            }
            Mode::IntervalAndStale => {
                client.get_or_load(&key, fill.accept_stale(), |_| self.load(id)).await
            }
            Mode::Plain => match client.get(&key).await? {
                Some(value) => Ok(value),
                None => {
                    let value = self.load(id).await?;
                    client.set(&key, &value, FOR_EVER).await.map(|()| value)
                }
            },
        }
    }

    async fn load(&self, id: usize) -> Result<Vec<u8>, Error> {
        if let Some(second) = self.second() {
            self.counts.borrow_mut().queries_by_second[second] += 1;
        }
        let seconds = f64::from(self.query_ms) / 1e3;
        let query = format!("SELECT version + SLEEP({seconds}) FROM items WHERE id = {id}");
        Ok(encode(self.rows.query(query).await[0]))
    }

    /// Between its writes, it looks for stale sets with plain gets, which take no lease.
    async fn keep_writing(&self, client: &Client, id: usize, mut random: SmallRng) {
        let (key, mut version) = (key_of(id), self.rows.version(id).await);
        while self.second().is_some() {
            self.rows.change("", id, 1).await;
            client.delete(&key).await.unwrap();
            version += 1;
            self.counts.borrow_mut().latest[id] = version;
            let next = Instant::now() + MEAN_WRITE_PAUSE.mul_f64(random.random_range(0.0..2.0));
            let mut was_stale = false;
            while Instant::now() < next {
                sleep(AUDIT_PAUSE).await;
                let cached = client.get(&key).await.unwrap();
                was_stale |= cached.is_some_and(|value| decode(value) < version);
            }
            let mut counts = self.counts.borrow_mut();
            counts.writes += 1;
            counts.stale_sets += usize::from(was_stale);
        }
    }
}

impl Counts {
    fn peak(&self) -> f64 {
        self.queries_by_second.into_iter().max().unwrap() as f64
    }

    fn stale_percent(&self) -> f64 {
        rig::percent(self.stale_reads, self.read_times_ms.len())
    }

    fn cells(&self, plain: &Self) -> String {
        format!(
            "{} | {:.1} | {} / {} | {} | {} ({:.0}%) | {:.0}",
            self.peak(),
            plain.peak() / self.peak(),
            self.stale_sets,
            self.writes,
            self.read_times_ms.len() / SECONDS,
            self.stale_reads,
            self.stale_percent(),
            rig::quantile(self.read_times_ms.iter().copied(), 0.99)
        )
    }
}
