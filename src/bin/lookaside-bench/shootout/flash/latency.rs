//! The latency of gets from memory while flash is busy.

use std::num::NonZeroU32;
use std::time::Duration;
use std::{panic, thread};

use anyhow::Result;
use indicatif::ProgressBar;

use super::MB;
use super::cache::Cache;
use super::race::Race;
use crate::load::{self, Target};
use crate::report::Report;
use crate::shootout::section::{Section, median, pair, verdict};
use crate::workload::Workload;

const HOT_GETS_PER_SECOND: u32 = 5000;
const BACKGROUND_BYTES_PER_SECOND: u32 = 40 << 20;
/// More would keep the server's CPU busy, and measure its queue.
const MAX_BACKGROUND_REQUESTS_PER_SECOND: u32 = 10_000;
const IN_MEMORY_BYTES: u32 = 1 << 20;
const HEAD_START: Duration = Duration::from_millis(30);

struct Round {
    /// When idle, with the load in memory, and with the load on flash.
    p99_us: [f64; 3],
    background_mb: f64,
    hot_misses: f64,
}

pub fn section() -> Section {
    Section::new(
        "Latency of gets from memory",
        "p99 of 5,000 gets a second of 1,000 values of 100 B, timed from when each was planned; medians of alternating rounds.\n\
         Another thread on the client's CPU sends a load of half gets and half sets, at 40 MB or 10,000 requests a second, whichever is less.\n\
         *Memory busy* aims that load at 1 MB of values, and *flash busy* at all of them, with memcached's file uncached.\n\
         The first shows what the load costs without flash.",
        &[
            "Value",
            "Load (MB/s)",
            "Idle (µs)",
            "Memory busy (µs)",
            "Flash busy (µs)",
            "Over idle",
            "Over memory busy",
            "Hot misses",
            "Target",
        ],
    )
}

pub fn measure(race: &mut Race, section: &mut Section) -> Result<()> {
    race.refill()?;
    let case = race.case;
    let rounds = race.take_turns(|cache| round(cache, case.options.seconds))?;
    let medians = |figure: fn(&Round) -> f64| {
        [0, 1].map(|side| median(rounds.iter().map(|round| figure(&round[side]))))
    };
    let over_idle = medians(|round| round.p99_us[2] / round.p99_us[0]);
    let over_memory = medians(|round| round.p99_us[2] / round.p99_us[1]);
    section.row(&[
        case.label(),
        pair(medians(|round| round.background_mb), 0),
        pair(medians(|round| round.p99_us[0]), 0),
        pair(medians(|round| round.p99_us[1]), 0),
        pair(medians(|round| round.p99_us[2]), 0),
        pair(over_idle, 2),
        pair(over_memory, 2),
        pair([0, 1].map(|side| rounds.iter().map(|round| round[side].hot_misses).sum()), 0),
        format!(
            "{}; {}",
            verdict("1.5 × idle", over_idle[0] <= 1.5),
            verdict("1.5 × memory busy", over_memory[0] <= 1.5)
        ),
    ]);
    Ok(())
}

fn round(cache: &mut Cache, duration: Duration) -> Result<Round> {
    let (target, value_bytes) = (cache.server.target(), cache.workload.value_bytes);
    let rate = (BACKGROUND_BYTES_PER_SECOND / value_bytes).min(MAX_BACKGROUND_REQUESTS_PER_SECOND);
    let on_flash =
        Workload { set_ratio: 0.5, rate: NonZeroU32::new(rate), ..cache.workload.clone() };
    // The length of a key keeps these sets of keys apart.
    let in_memory = Workload {
        keys: (IN_MEMORY_BYTES / value_bytes).try_into()?,
        key_bytes: 19,
        ..on_flash.clone()
    };
    let hot = Workload {
        connections: 4.try_into()?,
        rate: NonZeroU32::new(HOT_GETS_PER_SECOND),
        keys: 1000.try_into()?,
        key_bytes: 18,
        value_bytes: 100,
        ..cache.workload.clone()
    };
    for workload in [&hot, &in_memory] {
        load::preload(&target, workload, &ProgressBar::hidden())?;
    }
    // A round reads too little of the file for it to need dropping again.
    cache.file.uncache()?;

    let idle = load::measure(&target, &hot, duration)?;
    let (memory, _) = beside(&target, &hot, &in_memory, duration)?;
    let (flash, background) = beside(&target, &hot, &on_flash, duration)?;
    // So that the kernel does not write this server's pages during the other's turn.
    cache.file.sync()?;
    let reports = [idle, memory, flash];
    Ok(Round {
        p99_us: reports.each_ref().map(|report| report.latency_us.p99),
        background_mb: background.keys_per_second * f64::from(value_bytes) / MB,
        hot_misses: reports.iter().map(|report| report.misses as f64).sum(),
    })
}

/// The background load starts first and ends last, so that its connecting is not timed.
fn beside(
    target: &Target,
    hot: &Workload,
    background: &Workload,
    duration: Duration,
) -> Result<(Report, Report)> {
    thread::scope(|scope| {
        let loader = scope.spawn(|| load::measure(target, background, duration + 2 * HEAD_START));
        thread::sleep(HEAD_START);
        let report = load::measure(target, hot, duration)?;
        Ok((report, loader.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?))
    })
}
