//! The time from a write until its key misses: by the pipeline in two regions, and by a TTL alone.

use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use crate::chart::{OFF, ON, OTHER, Panel, Scale};
use crate::harness::database::Database;
use crate::harness::{Deployment, PATIENCE, Server, wait_until};
use crate::report::{Report, verdict};
use crate::rig::{self, FOR_EVER, Pipeline, Rows, key_of};

const WRITES: usize = 60_000;
const WRITES_PER_SECOND: usize = 1500;
const POLL_PAUSE: Duration = Duration::from_millis(1);
const TTL_SECONDS: usize = 5;
const TTL_WRITES_PER_SECOND: usize = 200;
const TARGET_SHARE: f64 = 0.9999;
const TARGET_MS: f64 = 100.0;

/// A key, and when its UPDATE was about to be sent.
type Change = (String, Instant);

pub fn run() -> Report {
    let master = rig::database(WRITES);
    let expired = by_expiry(&master);
    let [near, far] = by_pipelines(&master);

    let mut panel = Panel::new("Keys still cached (%)", "ms since the write", [Scale::Log; 2]);
    let mut rows = Vec::new();
    for (name, colour, delays) in [
        ("TTL alone", OFF, &expired),
        ("pipeline, master region", ON, &near),
        ("pipeline, replica region", OTHER, &far),
    ] {
        panel.add(name, colour, tail(delays));
        let quantiles = [0.5, 0.99, TARGET_SHARE, 1.0]
            .map(|share| format!("{:.1}", rig::quantile(delays.clone(), share)));
        let late = delays.iter().filter(|&&delay| delay > TARGET_MS).count();
        rows.push(format!("{name} | {} | {} | {late}", delays.len(), quantiles.join(" | ")));
    }
    let [near, far] = [near, far].map(|delays| rig::quantile(delays, TARGET_SHARE));
    Report {
        summary: Some([
            format!("Half within {:.1} s, by a {TTL_SECONDS} s TTL", rig::median(expired) / 1e3),
            format!("99.99% within {near:.0} ms, and {far:.0} ms behind a replica"),
            format!(
                "{}; {} behind a replica",
                verdict(near <= TARGET_MS),
                verdict(far <= TARGET_MS)
            ),
        ]),
        panels: vec![panel],
        heading: "Removed by | Writes | p50 (ms) | p99 | p99.99 | Slowest | Over 100 ms",
        rows,
    }
}

/// The writes are spread evenly over the keys' lifetime.
fn by_expiry(master: &Database) -> Vec<f64> {
    let (cache, count) = (rig::cache(""), TTL_SECONDS * TTL_WRITES_PER_SECOND);
    fill(&cache, count, Duration::from_secs(TTL_SECONDS as u64));
    let [delays] = delays_ms(master, [&cache], count, TTL_WRITES_PER_SECOND);
    delays
}

fn by_pipelines(master: &Database) -> [Vec<f64>; 2] {
    let (replica, caches) = (master.replica(), [(); 2].map(|()| rig::cache("")));
    let _regions = [(master, &caches[0]), (&replica, &caches[1])].map(|(database, cache)| {
        let deployment = Deployment::of_one_pool(&[cache]);
        let router = rig::router(&deployment, "");
        let pipeline = Pipeline::start(database, &router, cache);
        fill(cache, WRITES, FOR_EVER);
        (pipeline, router, deployment)
    });
    let delays = delays_ms(master, caches.each_ref(), WRITES, WRITES_PER_SECOND);
    for cache in &caches {
        let deleted = || cache.connect().stat("delete_hits");
        wait_until("each miss is shown to be a delete's", || deleted() == WRITES as u64);
    }
    delays
}

fn fill(cache: &Server, count: usize, ttl: Duration) {
    rig::block_on(async {
        rig::store_all(&rig::client_of(cache).await, &rig::keys(count), 32, ttl).await;
    });
}

fn delays_ms<const CACHES: usize>(
    master: &Database,
    caches: [&Server; CACHES],
    count: usize,
    per_second: usize,
) -> [Vec<f64>; CACHES] {
    let watchers = caches.map(|cache| {
        let ((sender, changes), address) = (mpsc::channel(), cache.address().to_string());
        (sender, thread::spawn(move || rig::block_on(watch(address, changes))))
    });
    rig::block_on(async {
        let rows = Rows::of(master);
        // The first write should not pay for the connection.
        rows.version(0).await;
        for id in rig::paced(count, per_second) {
            let now = Instant::now();
            watchers.iter().for_each(|(sender, _)| sender.send((key_of(id), now)).unwrap());
            rows.change("", id, 1).await;
        }
    });
    watchers.map(|(_, watcher)| watcher).map(|watcher| watcher.join().unwrap())
}

async fn watch(cache: String, changes: Receiver<Change>) -> Vec<f64> {
    let client = rig::connect(lookaside::Builder::servers([cache])).await;
    let (mut pending, mut delays) = (Vec::<Change>::new(), Vec::new());
    loop {
        match changes.try_recv() {
            Ok(change) => pending.push(change),
            Err(TryRecvError::Disconnected) if pending.is_empty() => return delays,
            Err(_) => {
                let keys: Vec<_> = pending.iter().map(|(key, _)| key).collect();
                let mut values = client.get_many(&keys).await.unwrap().into_iter();
                let gone = pending.extract_if(.., |_| values.next().unwrap().is_none());
                delays.extend(gone.map(|(_, at)| rig::ms_since(at)));
                assert!(pending.first().is_none_or(|(_, at)| at.elapsed() < PATIENCE));
                thread::sleep(POLL_PAUSE);
            }
        }
    }
}

/// Each point has a delay, and the percentage that are at least that long.
fn tail(delays: &[f64]) -> Vec<(f64, f64)> {
    let mut slowest_first = delays.to_vec();
    slowest_first.sort_by(|first, second| second.total_cmp(first));
    let counts = std::iter::successors(Some(1), |count| Some(count + 1 + count / 16));
    let point = |count: usize| (slowest_first[count - 1], rig::percent(count, delays.len()));
    counts.take_while(|&count| count <= delays.len()).map(point).collect()
}
