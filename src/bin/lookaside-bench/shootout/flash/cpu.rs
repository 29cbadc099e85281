//! The server's CPU time for a get from flash.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::cache::Cache;
use super::race::Race;
use crate::load;
use crate::shootout::section::{Section, median, pair, round_down, verdict};
use crate::shootout::servers::Contender;
use crate::workload::Workload;

/// With larger values, the device sets the pace of a multiget.
const MAX_MULTIGET_VALUE_BYTES: usize = 1 << 10;

struct Round {
    cpu_us: f64,
    gets_per_second: f64,
    flash_percent: f64,
    miss_percent: f64,
    device_kb: f64,
}

pub fn section() -> Section {
    Section::new(
        "CPU for a get from flash",
        "Uniform gets on 32 connections, once dropped keys have been set again. CPU is that of all the server's threads,\n\
         over `get_extstore`, and so are the bytes read from the device. Figures are medians of alternating rounds.\n\
         memcached reads through the page cache, outside `-m`. *Uncached* stands for a file larger than memory:\n\
         the client drops the file's pages every 10 ms, so memcached does not pay to free them. *Cached* has the whole file in memory.",
        &[
            "Value",
            "Keys a get",
            "memcached's file",
            "CPU (µs)",
            "Less CPU",
            "Keys a second",
            "From flash (%)",
            "Misses (%)",
            "Read (KB)",
            "Target",
        ],
    )
}

pub fn measure(race: &mut Race, section: &mut Section) -> Result<()> {
    race.refill()?;
    let case = race.case;
    let multigets = if case.value_bytes <= MAX_MULTIGET_VALUE_BYTES { &[1, 10][..] } else { &[1] };
    for is_cached in [false, true] {
        if is_cached {
            race.caches[1].file.cache()?;
        }
        for &multiget in multigets {
            let rounds =
                race.take_turns(|cache| round(cache, multiget, is_cached, case.options.seconds))?;
            let medians = |figure: fn(&Round) -> f64| {
                [0, 1].map(|side| median(rounds.iter().map(|round| figure(&round[side]))))
            };
            let ratio = median(rounds.iter().map(|[ours, theirs]| theirs.cpu_us / ours.cpu_us));
            section.row(&[
                case.label(),
                multiget.to_string(),
                if is_cached { "cached" } else { "uncached" }.into(),
                pair(medians(|round| round.cpu_us), 1),
                format!("**{:.2}×**", round_down(ratio)),
                pair(medians(|round| round.gets_per_second), 0),
                pair(medians(|round| round.flash_percent), 1),
                pair(medians(|round| round.miss_percent), 1),
                pair(medians(|round| round.device_kb), 1),
                if is_cached { "none".into() } else { verdict("1.5×", ratio >= 1.5) },
            ]);
        }
    }
    Ok(())
}

fn round(cache: &mut Cache, multiget: usize, is_cached: bool, duration: Duration) -> Result<Round> {
    let workload = Workload { multiget: multiget.try_into()?, ..cache.workload.clone() };
    let flash_before = cache.stat("get_extstore")?;
    let server = &cache.server;
    let work = || {
        let (cpu, read) = (server.cpu_seconds()?, server.io_bytes("read_bytes")?);
        let report = load::measure(&server.target(), &workload, duration)?;
        Ok((report, server.cpu_seconds()? - cpu, server.io_bytes("read_bytes")? - read))
    };
    let is_uncached = !is_cached && server.contender == Contender::Memcached;
    let (report, cpu_seconds, read_bytes) =
        if is_uncached { cache.file.uncached(work) } else { work() }?;
    let from_flash = cache.stat("get_extstore")? - flash_before;
    ensure!(from_flash > 0.0, "no get came from flash");
    let gets = (report.hits + report.misses) as f64;
    Ok(Round {
        cpu_us: cpu_seconds * 1e6 / from_flash,
        gets_per_second: report.keys_per_second,
        flash_percent: 100.0 * from_flash / gets,
        miss_percent: 100.0 * report.misses as f64 / gets,
        device_kb: read_bytes / 1024.0 / from_flash,
    })
}
