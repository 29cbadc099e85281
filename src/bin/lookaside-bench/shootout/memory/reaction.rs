//! How soon memory follows a change: a new size of value, and mass expiry.

use std::iter;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{Arena, Section, verdict};
use crate::replay::{Access, BATCH, LookAside, Shape, Shapes};

pub const SMALL_ITEMS: u32 = 2_000_000;
const IO_TIMEOUT: Duration = Duration::from_secs(15);
const SHORT_TTL_SECONDS: u32 = 3;

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "Reaction",
        "With `-m 128 -t 2`. The shift is from a cache full of 32 B values, each read once, to 30,000 keys of\n\
         2.5 KB. The expiry is of 200,000 items with a 3 s TTL among as many without, which nobody asks for.",
        &["Seconds until", "lookaside / memcached", "Target"],
    );
    let shown = |times: [Option<Duration>; 2]| {
        let one = |time: Option<Duration>| {
            time.map_or(format!("over {}", IO_TIMEOUT.as_secs()), |time| {
                format!("{:.1}", time.as_secs_f64())
            })
        };
        times.map(one).join(" / ")
    };
    for (name, measure, target_seconds) in [
        ("under 5% of reads miss after the shift", shift as fn(&mut LookAside) -> _, 5),
        ("all are freed, after the last TTL ends", expiry, 2),
    ] {
        let times = arena.both(128, 2, |_, client| measure(client))?;
        let is_met = times[0].is_some_and(|time| time.as_secs() < target_seconds);
        section.row(&[name.into(), shown(times), verdict(&format!("{target_seconds} s"), is_met)]);
    }
    Ok(section)
}

/// Reads of new keys with larger values.
pub fn shifted_load(client: &mut LookAside) -> impl Iterator<Item = Access> + use<> {
    client.shapes = Shapes::lasting(2500);
    let mut random = SmallRng::seed_from_u64(1);
    iter::repeat_with(move || Access::Read(SMALL_ITEMS + random.random_range(0..30_000)))
}

/// That many, mixed with as many that last.
pub fn store_short_lived(client: &mut LookAside, count: u32) -> Result<()> {
    for first in (0..2 * count).step_by(200) {
        for (half, ttl_seconds) in [(0, 0), (100, SHORT_TTL_SECONDS)] {
            client.shapes = Shapes::Same(Shape { key_bytes: 20, value_bytes: 32, ttl_seconds });
            client.run((first + half..first + half + 100).map(Access::Write))?;
        }
    }
    client.shapes = Shapes::lasting(32);
    Ok(())
}

fn shift(client: &mut LookAside) -> Result<Option<Duration>> {
    let batches = (0..SMALL_ITEMS).step_by(BATCH).map(|first| first..first + BATCH as u32);
    client.run(
        batches.flat_map(|keys| keys.clone().map(Access::Write).chain(keys.map(Access::Read))),
    )?;
    let mut load = shifted_load(client);
    time_until(|| {
        client.counts = Default::default();
        client.run(load.by_ref().take(5000))?;
        Ok(client.counts.percent() < 5.0)
    })
}

fn expiry(client: &mut LookAside) -> Result<Option<Duration>> {
    store_short_lived(client, 200_000)?;
    thread::sleep(Duration::from_secs(SHORT_TTL_SECONDS.into()));
    time_until(|| {
        let is_done = client.control.stat("curr_items")? <= 200_000.0;
        thread::sleep(Duration::from_millis(if is_done { 0 } else { 50 }));
        Ok(is_done)
    })
}

fn time_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<Option<Duration>> {
    let start = Instant::now();
    while start.elapsed() < IO_TIMEOUT {
        if is_done()? {
            return Ok(Some(start.elapsed()));
        }
    }
    Ok(None)
}
