//! Wide gets of a small family, whose keys are split over a pool's servers or held by each.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lookaside::{Builder, Client};

use crate::chart::{OFF, ON, Panel, Scale};
use crate::harness::{Deployment, Server};
use crate::report::Report;
use crate::rig::{self, FOR_EVER};

/// The summary has the last.
const POOL_SIZES: [usize; 4] = [1, 2, 4, 8];
const CLIENTS: usize = 32;
const KEYS: usize = 10_000;
const KEYS_IN_A_GET: usize = 100;
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(400);

/// In thousands of multigets a second.
#[derive(Clone, Copy)]
struct Rates {
    seen: f64,
    /// If each server had a CPU to itself and an equal share, going by the CPU time that they used.
    possible: f64,
}

pub fn run() -> Report {
    let results = POOL_SIZES.map(|size| rig::block_on(measure(size)));
    let panel = |title, rate: fn(Rates) -> f64| {
        let mut panel = Panel::new(title, "servers", [Scale::Linear; 2]);
        for (side, (name, colour)) in [("split", OFF), ("replicated", ON)].into_iter().enumerate() {
            let sized = POOL_SIZES.into_iter().zip(results);
            panel.add(name, colour, sized.map(|(size, pair)| (size as f64, rate(pair[side]))));
        }
        panel
    };
    let row = |(size, [split, whole]): (usize, [Rates; 2])| {
        let cell = |off: f64, on: f64| format!("{off:.1} / {on:.1} | {:.2}×", on / off);
        let (seen, possible) = (cell(split.seen, whole.seen), cell(split.possible, whole.possible));
        format!("{size} | {seen} | {possible}")
    };
    let [.., [split, whole]] = results;
    Report {
        summary: Some([
            format!("{:.1}k multigets a second, in the largest pool", split.seen),
            format!(
                "{:.1}k, each for {:.1}× less server CPU",
                whole.seen,
                whole.possible / split.possible
            ),
            "measured".into(),
        ]),
        panels: vec![
            panel("Thousands of multigets a second", |rates| rates.seen),
            panel("Projected, with a CPU for each server", |rates| rates.possible),
        ],
        heading: "Servers | Thousands of multigets a second, split / replicated | Gain | \
                  Projected | Gain",
        rows: POOL_SIZES.into_iter().zip(results).map(row).collect(),
    }
}

/// Split, and replicated.
async fn measure(size: usize) -> [Rates; 2] {
    let (caches, keys): (Vec<_>, _) =
        ((0..size).map(|_| rig::cache("")).collect(), rig::keys(KEYS));
    let servers: Vec<_> = caches.iter().map(|cache| cache.address().to_string()).collect();
    let deployments = [false, true].map(|is_replicated| {
        let pool = format!("{{ servers = {servers:?}, replicated = {is_replicated} }}");
        Deployment::new(&format!("pool.default = {pool}"), &[])
    });
    let mut sides = Vec::new();
    for deployment in &deployments {
        let connect = |_| rig::connect(Builder::deployment(&deployment.file, ""));
        let clients = join_all((0..CLIENTS).map(connect)).await;
        rig::store_all(&clients[0], &keys, 32, FOR_EVER).await;
        sides.push((clients, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (clients, rounds) in &mut sides {
            rounds.push(round(&caches, clients, &keys).await);
        }
    }
    [0, 1].map(|side| Rates {
        seen: rig::median(sides[side].1.iter().map(|rates| rates.seen)),
        possible: rig::median(sides[side].1.iter().map(|rates| rates.possible)),
    })
}

async fn round(caches: &[Server], clients: &[Client], keys: &[String]) -> Rates {
    let (cpu_before, start) = (cpu_seconds(caches), Instant::now());
    let keep_getting = async |client: &Client| {
        let mut count = 0;
        let gets = keys.chunks(KEYS_IN_A_GET).cycle();
        for keys in gets.take_while(|_| start.elapsed() < ROUND_TIME) {
            assert!(client.get_many(keys).await.unwrap().iter().all(Option::is_some));
            count += 1;
        }
        f64::from(count) / 1e3
    };
    let thousands: f64 = join_all(clients.iter().map(keep_getting)).await.iter().sum();
    Rates {
        seen: thousands / start.elapsed().as_secs_f64(),
        possible: thousands * caches.len() as f64 / (cpu_seconds(caches) - cpu_before),
    }
}

fn cpu_seconds(caches: &[Server]) -> f64 {
    let of_one = |cache: &Server| {
        let stats = cache.connect().stats("");
        ["rusage_user", "rusage_system"].map(|name| stats[name].parse::<f64>().unwrap())
    };
    caches.iter().flat_map(of_one).sum()
}
