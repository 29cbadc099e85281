//! Waits for the logs to drain, and compares every cache with the database.

use std::thread;
use std::time::{Duration, Instant};

use crate::harness::site::{PIPELINES, Site, is_router};
use crate::harness::wait_until;
use crate::rows::{self, Way};

pub const GUTTER_TTL: Duration = Duration::from_secs(2);
/// For gutters to expire, and for clients to pay what they owe. Nothing else can end a value.
const GRACE: Duration = Duration::from_secs(6);

/// How many values are cached, or else those that are wrong. Nobody may be writing.
pub fn run(site: &Site) -> Result<usize, Vec<String>> {
    let (versions, drained_at) = (drain(site), Instant::now());
    loop {
        let outcome = compare(site, &versions);
        if outcome.is_ok() || drained_at.elapsed() > GRACE {
            return outcome;
        }
        thread::sleep(GUTTER_TTL / 8);
    }
}

/// Returns each row's version.
fn drain(site: &Site) -> Vec<u64> {
    site.await_replica();
    let applied_at = Instant::now();
    for name in PIPELINES {
        wait_until(&format!("the pipeline of {name} has caught up"), || {
            applied_at.elapsed() > Duration::from_millis(site.connect(name).stat("pipeline_lag_ms"))
                && site.connect(name).stat("pipeline_connected") == 1
        });
    }
    for name in site.names().filter(|name| is_router(name)) {
        let mut router = site.connect(name);
        wait_until(&format!("{name} owes nothing"), || router.stat("num_servers_down") == 0);
    }
    let versions = site.databases[0].lock().sql("SELECT version FROM counters ORDER BY id");
    versions.lines().map(|version| version.parse().unwrap()).collect()
}

fn compare(site: &Site, versions: &[u64]) -> Result<usize, Vec<String>> {
    let both_ways = |id| [Way::Direct, Way::Routed].map(|way| way.key(id));
    let keys: Vec<_> = (0..rows::COUNT).flat_map(both_ways).collect();
    let (mut cached, mut wrong) = (0, Vec::new());
    for name in site.names().filter(|name| !is_router(name)) {
        let mut cache = site.connect(name);
        cache.send(&format!("get {}|", keys.join(" ")));
        while let Some(line) = Some(cache.line()).filter(|line| line != "END") {
            let ["VALUE", key, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{name} cannot be compared: {line}");
            };
            let id: usize = key.rsplit(':').next().unwrap().parse().unwrap();
            let (found, right) = (rows::version_in(cache.line().as_bytes(), id), versions[id]);
            cached += 1;
            if found != Some(right) {
                wrong.push(format!("{name} keeps {key}: stale for good at {found:?}, not {right}"));
            }
        }
    }
    if wrong.is_empty() { Ok(cached) } else { Err(wrong) }
}
