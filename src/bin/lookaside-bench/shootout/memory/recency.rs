//! Misses on loads that favour memcached's LRU.

use std::collections::HashMap;

use anyhow::Result;

use super::{Arena, Section, pair, verdict};
use crate::replay::{Access, Generator, Misses, Pattern, Shapes};

const MEMORY_MB: usize = 16;
/// How many times the new keys of a load would fill memcached.
const ROOMS: f64 = 5.0;
const ZIPF_READS: u32 = 2;
/// About this part of the Zipf reads miss, and so take room.
const ZIPF_MISS_RATIO: f64 = 0.3;
const TARGET_RATIO: f64 = 1.05;
/// A ratio means little where next to nothing misses.
const TOLERATED_PERCENT: f64 = 0.1;

/// What else the cache is used for.
#[derive(Clone, Copy)]
enum Background {
    Nothing,
    EarlierLoad,
    /// With the size of its values.
    Zipf(usize),
}

/// Each with the size of its values.
const LOADS: &[(Pattern, usize, Background)] = {
    use Background::{EarlierLoad, Nothing, Zipf};
    use Pattern::{Fills, Latest, Loop, Sessions, Shifts, Tokens, Window};
    &[
        (Tokens { lag: 0.2, reads: 1 }, 1000, Nothing),
        (Tokens { lag: 0.9, reads: 1 }, 1000, Nothing),
        (Tokens { lag: 0.9, reads: 1 }, 32, Nothing),
        (Tokens { lag: 0.8, reads: 1 }, 10_000, Nothing),
        (Tokens { lag: 0.5, reads: 1 }, 1000, EarlierLoad),
        (Tokens { lag: 0.1, reads: 2 }, 1000, Nothing),
        (Tokens { lag: 0.5, reads: 1 }, 1000, Zipf(1000)),
        (Tokens { lag: 0.5, reads: 1 }, 50, Zipf(4000)),
        (Tokens { lag: 0.5, reads: 1 }, 4000, Zipf(50)),
        (Fills { lag: 0.5, reads: 1 }, 1000, EarlierLoad),
        (Fills { lag: 0.2, reads: 2 }, 1000, Nothing),
        (Fills { lag: 0.1, reads: 3 }, 1000, Nothing),
        (Fills { lag: 0.5, reads: 1 }, 1000, Zipf(1000)),
        (Sessions { lag: 0.9 }, 1000, Nothing),
        (Sessions { lag: 0.6 }, 1000, Zipf(1000)),
        (Window { width: 0.6, reads: 3 }, 1000, Nothing),
        (Window { width: 0.9, reads: 4 }, 1000, Zipf(1000)),
        (Shifts { width: 0.6, reads: 10 }, 1000, Nothing),
        (Latest, 1000, Nothing),
        (Loop { width: 0.9 }, 1000, EarlierLoad),
        (Loop { width: 1.2 }, 1000, Zipf(1000)),
    ]
};

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "Recency",
        "One client, with `-m 16 -t 2`. A percentage in a load's name is of the items that memcached holds,\n\
         and each load runs until its new keys would have filled memcached five times. An earlier load is a\n\
         full cache of keys that were read a few times. Zipf 0.99 adds two reads for each new key.\n\
         The target allows a further 0.1% of the reads.",
        &["Load", "Value", "Beside", "Misses (%)", "Target"],
    );
    let mut capacities = HashMap::new();
    let mut capacity = |value_bytes| -> Result<f64> {
        if let Some(&items) = capacities.get(&value_bytes) {
            return Ok(items);
        }
        let items = memcached_capacity(arena, value_bytes)?;
        capacities.insert(value_bytes, items);
        Ok(items)
    };
    for &(pattern, value_bytes, background) in LOADS {
        let (beside, zipf_reads, zipf_bytes) = match background {
            Background::Nothing => (String::new(), 0, value_bytes),
            Background::EarlierLoad => ("an earlier load".into(), 0, value_bytes),
            Background::Zipf(bytes) => (format!("Zipf, {bytes} B"), ZIPF_READS, bytes),
        };
        let zipf_part = f64::from(zipf_reads) * ZIPF_MISS_RATIO / capacity(zipf_bytes)?;
        let room = 1.0 / (1.0 / capacity(value_bytes)? + zipf_part);
        let mut generator = Generator::new(room as usize);
        let earlier = match background {
            Background::EarlierLoad => generator.earlier_load(),
            _ => Vec::new(),
        };
        let accesses = generator.load(pattern, zipf_reads, ROOMS);
        let percents = arena.both(MEMORY_MB, 2, |_, client| {
            client.shapes = Shapes::Mixed(value_bytes, zipf_bytes);
            client.run(earlier.iter().copied())?;
            client.counts = Misses::default();
            client.run(accesses.iter().copied())?;
            Ok(client.counts.percent())
        })?;
        let is_met = percents[0] <= TARGET_RATIO * percents[1] + TOLERATED_PERCENT;
        section.row(&[
            pattern.to_string(),
            format!("{value_bytes} B"),
            beside,
            pair(percents, 2),
            verdict("1.05×", is_met),
        ]);
    }
    Ok(section)
}

fn memcached_capacity(arena: &Arena, value_bytes: usize) -> Result<f64> {
    let [_, items] = arena.both(MEMORY_MB, 2, |_, client| {
        client.shapes = Shapes::lasting(value_bytes);
        let more_than_fit = (MEMORY_MB << 20) / (value_bytes + 50);
        client.run((0..more_than_fit as u32).map(Access::Write))?;
        client.control.stat("curr_items")
    })?;
    Ok(items)
}
