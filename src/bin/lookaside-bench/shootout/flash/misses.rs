//! Misses of a look-aside client, by the size of the file.

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use super::race::Race;
use crate::replay::Access;
use crate::shootout::section::{Section, pair, verdict};

/// Few keys still need enough reads for a steady figure.
const MIN_READS: usize = 10_000;

pub fn section() -> Section {
    Section::new(
        "Misses",
        "After a paced fill, a paced client gets keys by Zipf 0.99 and sets those that miss. Both servers get the same requests:\n\
         as many as there are keys (at least 10,000) to warm up, and as many again that count.\n\
         memcached frees its file in pages of 64 MB, so the smaller file has only five.",
        &["Value", "File (MB)", "Misses (%)", "Target"],
    )
}

pub fn measure(race: &mut Race, section: &mut Section) -> Result<()> {
    let zipf = Zipf::new(f64::from(race.case.keys), 0.99)?;
    let count = MIN_READS.max(race.case.keys as usize);
    let percents = race.at_once(|cache| {
        let mut random = SmallRng::seed_from_u64(1);
        let mut read = |_| Access::Read(random.sample(zipf) as u32 - 1);
        cache.paced((0..count).map(&mut read))?;
        Ok(cache.paced((0..count).map(&mut read))?.percent())
    })?;
    section.row(&[
        race.case.label(),
        race.file_mb.to_string(),
        pair(percents, 2),
        verdict("no more", percents[0] <= percents[1]),
    ]);
    Ok(())
}
