//! Incast: the replies of many servers meet at one slow port with a shallow buffer.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lookaside::{Builder, Client};
use tokio::time::sleep;

use crate::chart::{OFF, ON, Panel, Scale};
use crate::harness::run_tool;
use crate::report::{Report, verdict};
use crate::rig::{self, FOR_EVER};

const SERVERS: usize = 8;
const CALLERS: usize = 2;
const KEYS_IN_A_PAGE: usize = 521;
const VALUE_BYTES: usize = 500;
const TIMEOUT: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(1);
const FIXED_SIZES: [usize; 8] = [1, 4, 16, 32, 64, 128, 256, 1024];
const ROUNDS: usize = 3;
/// Not measured, so that the adaptive window has left its first size.
const SETTLING_TIME: Duration = Duration::from_millis(400);
const ROUND_TIME: Duration = Duration::from_millis(1200);
/// How much slower than the best fixed window still counts as near it.
const NEAR: f64 = 1.25;

/// Only what the servers send goes through it.
const BOTTLENECK: [&str; 4] = [
    "qdisc add dev lo root handle 1: htb",
    "class add dev lo parent 1: classid 1:1 htb rate 200mbit burst 16k cburst 16k quantum 1514",
    "qdisc add dev lo parent 1:1 bfifo limit 64k",
    "filter add dev lo parent 1: protocol ip u32 match ip src 127.1.0.0/24 flowid 1:1",
];

#[derive(Clone, Copy)]
struct Figures {
    mean_ms: f64,
    p95_ms: f64,
    lost_percent: f64,
}

pub fn run() -> Report {
    let caches: Vec<_> =
        (1..=SERVERS).map(|host| rig::cache(&format!("-l 127.1.0.{host} -U -1"))).collect();
    let builder = Builder::servers(caches.iter().map(|cache| cache.address().to_string()));
    let keys = rig::keys(CALLERS * KEYS_IN_A_PAGE);
    rig::block_on(async {
        rig::store_all(&rig::connect(builder.clone()).await, &keys, VALUE_BYTES, FOR_EVER).await;
    });
    let mut builders = FIXED_SIZES.map(|size| builder.clone().fixed_window(size)).to_vec();
    builders.push(builder);

    BOTTLENECK.into_iter().for_each(tc);
    let round = |_| builders.iter().map(|builder| rig::block_on(measure(builder, &keys))).collect();
    let rounds: Vec<Vec<_>> = (0..ROUNDS).map(round).collect();
    tc("qdisc del dev lo root");

    let medians = |index: usize| Figures::median(rounds.iter().map(|round| round[index]));
    report(std::array::from_fn(medians), medians(FIXED_SIZES.len()))
}

fn tc(words: &str) {
    run_tool(Command::new("tc").args(words.split(' ')));
}

async fn measure(builder: &Builder, keys: &[String]) -> Figures {
    let client = builder.clone().timeout(TIMEOUT).build().await.unwrap();
    let load_for = async |time| {
        let callers = keys.chunks(KEYS_IN_A_PAGE).map(|page| page_times_ms(&client, page, time));
        join_all(callers).await.concat()
    };
    load_for(SETTLING_TIME).await;
    let before = client.stats();
    let times = load_for(ROUND_TIME).await;
    let (hits, misses) = (client.stats().hits - before.hits, client.stats().misses - before.misses);
    Figures {
        mean_ms: times.iter().sum::<f64>() / times.len() as f64,
        p95_ms: rig::quantile(times, 0.95),
        lost_percent: rig::percent(misses as usize, (hits + misses) as usize),
    }
}

/// Every key is cached, so one that misses was lost, and is asked for again.
async fn page_times_ms(client: &Client, page: &[String], time: Duration) -> Vec<f64> {
    let (end, mut times) = (Instant::now() + time, Vec::new());
    while Instant::now() < end {
        let (start, mut wanted) = (Instant::now(), Vec::from_iter(page));
        loop {
            let mut values = client.get_many(&wanted).await.unwrap().into_iter();
            wanted.retain(|_| values.next().unwrap().is_none());
            if wanted.is_empty() {
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
        times.push(rig::ms_since(start));
    }
    times
}

fn report(fixed: [Figures; FIXED_SIZES.len()], adaptive: Figures) -> Report {
    let sized = || FIXED_SIZES.into_iter().zip(fixed);
    let panel = |title, figure: fn(Figures) -> f64| {
        let mut panel = Panel::new(title, "keys in flight", [Scale::Log, Scale::Linear]);
        panel.add("fixed window", OFF, sized().map(|(size, all)| (size as f64, figure(all))));
        let ends = [FIXED_SIZES[0], FIXED_SIZES[FIXED_SIZES.len() - 1]];
        panel.add("adaptive window", ON, ends.map(|size| (size as f64, figure(adaptive))));
        panel
    };
    let (best_size, best) = sized().min_by(|a, b| a.1.mean_ms.total_cmp(&b.1.mean_ms)).unwrap();
    let (smallest, largest) = (fixed[0].mean_ms, fixed[fixed.len() - 1].mean_ms);
    let has_a_middle = smallest.min(largest) > NEAR * best.mean_ms;
    let rows = sized().map(|(size, figures)| figures.row(&size.to_string()));
    Report {
        summary: Some([
            format!(
                "A page takes {smallest:.0} ms at the smallest size, {:.0} at {best_size}, \
                 {largest:.0} at the largest",
                best.mean_ms
            ),
            format!("{:.0} ms, {:.2}× the best", adaptive.mean_ms, adaptive.mean_ms / best.mean_ms),
            verdict(has_a_middle && adaptive.mean_ms <= NEAR * best.mean_ms).into(),
        ]),
        panels: vec![
            panel("Mean time of a page (ms)", |figures| figures.mean_ms),
            panel("Gets lost (%)", |figures| figures.lost_percent),
        ],
        heading: "Window | Mean time of a page (ms) | p95 (ms) | Gets lost",
        rows: rows.chain([adaptive.row("adaptive")]).collect(),
    }
}

impl Figures {
    fn median(rounds: impl Iterator<Item = Self> + Clone) -> Self {
        let median = |figure: fn(Self) -> f64| rig::median(rounds.clone().map(figure));
        Self {
            mean_ms: median(|round| round.mean_ms),
            p95_ms: median(|round| round.p95_ms),
            lost_percent: median(|round| round.lost_percent),
        }
    }

    fn row(self, name: &str) -> String {
        format!("{name} | {:.1} | {:.1} | {:.2}%", self.mean_ms, self.p95_ms, self.lost_percent)
    }
}
