//! Latency at a fixed rate while the server has background work.

use std::hint;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

use super::reaction::{SMALL_ITEMS, shifted_load, store_short_lived};
use super::{Arena, Pair, Section, median, pair, verdict};
use crate::replay::{Access, LookAside};

const TRIPS_PER_SECOND: u32 = 2000;
const GROWN_ITEMS: u32 = 20_000_000;
const SHORT_ROUNDS: usize = 3;

type Scenario = fn(&mut LookAside) -> Result<Histogram<u64>>;

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "Latency during background work",
        "One server core, and 2,000 round trips a second from the other, timed from when each was planned.\n\
         A server that falls behind the rate builds a queue. The last two rows are medians of 3 alternating rounds.",
        &["While", "p99 (µs)", "p99.9 (µs)", "Target"],
    );
    for (name, memory_mb, rounds, scenario) in [
        ("the index grows to 20M items, by 125 sets a trip", 3072, 1, growth as Scenario),
        ("pages move after the shift, at 10 reads a trip", 128, SHORT_ROUNDS, shift),
        ("500,000 items expire, at one read a trip", 256, SHORT_ROUNDS, expiry),
    ] {
        let rounds = (0..rounds).map(|_| arena.both(memory_mb, 1, |_, client| scenario(client)));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        let at = |quantile: f64| -> Pair {
            [0, 1].map(|side| {
                median(rounds.iter().map(|round| round[side].value_at_quantile(quantile) as f64))
            })
        };
        let tail = at(0.999);
        section.row(&[
            name.into(),
            pair(at(0.99), 0),
            pair(tail, 0),
            verdict("no worse", tail[0] <= tail[1]),
        ]);
    }
    Ok(section)
}

fn growth(client: &mut LookAside) -> Result<Histogram<u64>> {
    paced(client, (0..GROWN_ITEMS).map(Access::Write), 125, GROWN_ITEMS / 125)
}

fn shift(client: &mut LookAside) -> Result<Histogram<u64>> {
    client.run((0..SMALL_ITEMS).map(Access::Write))?;
    let load = shifted_load(client);
    paced(client, load, 10, 4 * TRIPS_PER_SECOND)
}

fn expiry(client: &mut LookAside) -> Result<Histogram<u64>> {
    store_short_lived(client, 500_000)?;
    paced(client, (0..100).cycle().map(Access::Read), 1, 4 * TRIPS_PER_SECOND)
}

/// In microseconds.
fn paced(
    client: &mut LookAside,
    mut accesses: impl Iterator<Item = Access>,
    per_trip: usize,
    trips: u32,
) -> Result<Histogram<u64>> {
    let (mut latencies, start) = (Histogram::new(3)?, Instant::now());
    for trip in 0..trips {
        let planned = start + Duration::from_secs(trip.into()) / TRIPS_PER_SECOND;
        while Instant::now() < planned {
            hint::spin_loop();
        }
        client.run(accesses.by_ref().take(per_trip))?;
        latencies.record(planned.elapsed().as_micros() as u64)?;
    }
    Ok(latencies)
}
