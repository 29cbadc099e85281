//! Several cores in one thread and in virtual time, on simulated drivers, against a model.
//!
//! A seed decides which core or client takes each step, how input and output are cut, when clients
//! close, when a takeover begins, and what a disk does. `FIRST_SEED` and `SEEDS` choose other seeds.

mod client;
mod model;
mod node;
mod sessions;

use std::panic;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::base::sabotage;
use crate::io::simulated::Network;
use crate::store::FlashCount;
use client::TestClient;
use model::Model;
use node::{CORES, Node};

const CLIENTS: usize = 6;
const STEPS: usize = 12_000;
/// Once clients stop sending, all replies must come within this many steps.
const MAX_DRAIN_STEPS: usize = 400_000;
const STEP_TIME: Duration = Duration::from_micros(100);

/// How often the runs have met each hard case, which shows that they test it.
#[derive(Debug, Default)]
struct Met {
    hits: usize,
    refused_fills: usize,
    takeovers: usize,
    closes: usize,
    full_batches: usize,
    deferred_writes: usize,
    evictions: u64,
    /// The most that one process has had of each of [`FLASH_COUNTS`].
    flash: [u64; FLASH_COUNTS.len()],
}

const FLASH_COUNTS: [FlashCount; 6] = [
    FlashCount::Hits,
    FlashCount::Recached,
    FlashCount::BadChecksums,
    FlashCount::ReadErrors,
    FlashCount::WriteErrors,
    FlashCount::ExtentsEvicted,
];

fn run(seed: u64, met: &mut Met) {
    let (mut random, network) = (SmallRng::seed_from_u64(seed), Network::new(seed));
    let is_memory_short = seed % 2 == 1;
    let mut node = Node::new(&network, seed, is_memory_short);
    let mut model = Model::new(seed, is_memory_short);
    let mut clients =
        Vec::from_iter((0..CLIENTS).map(|_| TestClient::new(network.connect(), &mut model)));
    let mut slow_core = 0;
    for step in 0.. {
        let is_sending = step < STEPS;
        if !is_sending && clients.iter().all(TestClient::is_answered) {
            break;
        }
        assert!(step < STEPS + MAX_DRAIN_STEPS, "seed {seed}: a client is never answered");
        network.pass(STEP_TIME);
        let (core, client) =
            (random.random_range(0..CORES), &mut clients[random.random_range(0..CLIENTS)]);
        match random.random_range(0..3000) {
            0..2 if is_sending => node.begin_takeover(random.random_bool(0.8)),
            2..5 if is_sending => {
                *client = TestClient::new(network.connect(), &mut model);
                met.closes += 1;
            }
            // A core that seldom runs lets the batches to it fill up.
            5..20 => slow_core = core,
            20..1500 if core != slow_core || random.random_ratio(1, 10) => {
                let [is_full, has_deferred] = node.step(core, random.random_bool(0.3));
                met.full_batches += usize::from(is_full);
                met.deferred_writes += usize::from(has_deferred);
            }
            1500.. => client.step(is_sending, &mut model, &mut random),
            _ => {}
        }
        for (most, count) in met.flash.iter_mut().zip(FLASH_COUNTS) {
            *most = node.flash_count(count).max(*most);
        }
        met.takeovers += usize::from(node.finish_takeover());
    }
    met.hits += model.hits;
    met.refused_fills += model.refused_fills;
    met.evictions += node.evictions();
}

#[test]
fn replies_keep_their_order_and_show_every_acknowledged_write() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, mut met) = (number("FIRST_SEED", 0), Met::default());
    (first..first + number("SEEDS", 12)).for_each(|seed| run(seed, &mut met));
    let Met {
        hits,
        refused_fills,
        takeovers,
        closes,
        full_batches,
        deferred_writes,
        evictions,
        flash,
    } = met;
    let counts =
        [hits, refused_fills, takeovers, closes, full_batches, deferred_writes, evictions as usize];
    assert!(!counts.contains(&0) && !flash.contains(&0), "{met:?}");
}

/// Plants a bug by switching a safeguard off, and returns what the model first complains of.
fn complaint_without(safeguard: &str) -> String {
    sabotage::list_on_this_thread(safeguard);
    let complaint =
        (0..12).find_map(|seed| panic::catch_unwind(|| run(seed, &mut Met::default())).err());
    *complaint.expect("the bug goes unnoticed").downcast().unwrap()
}

#[test]
fn it_catches_a_reply_that_overtakes_another() {
    assert!(complaint_without("replyorder").contains("out of order"));
}

#[test]
fn it_catches_a_read_that_overtakes_its_connections_write() {
    assert!(complaint_without("readyourwrites").contains("misses its own write"));
}

#[test]
fn it_catches_a_fill_under_a_void_lease() {
    assert!(complaint_without("leases").contains("stale"));
}
