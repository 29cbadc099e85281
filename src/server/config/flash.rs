//! memcached's `-o ext_*` options, which set up the flash tier.

use std::path::PathBuf;

use super::extended::ExtendedOption;
use crate::protocol::FlashSetting;
use crate::store::{FlashTuning, Geometry};

/// After a file's size, memcached takes the kind of values that it is for.
const BUCKETS: [&str; 6] = ["default", "compact", "lowttl", "chunked", "coldcompact", "old"];

/// One is filled while another is emptied.
const MIN_SHARD_EXTENTS: usize = 2;

/// One `ext_path`.
#[derive(Clone, Debug)]
pub struct FlashPath {
    pub path: PathBuf,
    pub bytes: u64,
    /// It has no effect.
    pub bucket: Option<String>,
}

/// There is no flash tier unless there are files.
pub struct FlashSettings {
    pub files: Vec<FlashPath>,
    pub geometry: Geometry,
    pub tuning: FlashTuning,
}

impl FlashPath {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (text, bucket) = match text.rsplit_once(':') {
            Some((rest, bucket)) if BUCKETS.contains(&bucket) => (rest, Some(bucket.into())),
            _ => (text, None),
        };
        let sized = text.rsplit_once(':').filter(|(path, _)| !path.is_empty());
        let parsed = sized.and_then(|(path, size)| Some((path.into(), size_bytes(size)?)));
        let (path, bytes) =
            parsed.ok_or("it needs a file and a size in M, G or T, such as /data/flash:64G")?;
        Ok(Self { path, bytes, bucket })
    }
}

fn size_bytes(size: &str) -> Option<u64> {
    let size = size.to_ascii_lowercase();
    let mut units = [('m', 20), ('g', 30), ('t', 40), ('p', 50)].into_iter();
    let (digits, shift) =
        units.find_map(|(unit, shift)| Some((size.strip_suffix(unit)?, shift)))?;
    Some(digits.parse::<u64>().ok()?.saturating_mul(1 << shift))
}

impl FlashSettings {
    pub fn new(
        options: &[ExtendedOption],
        max_item_bytes: usize,
        shards: usize,
    ) -> Result<Self, String> {
        let (mut files, mut tuning) = (Vec::new(), FlashTuning::default());
        for option in options {
            match option {
                ExtendedOption::FlashPath(file) => files.push(file.clone()),
                &ExtendedOption::Flash(setting) => tuning = tuned(tuning, setting),
                _ => {}
            }
        }
        let sizes = Vec::from_iter(files.iter().map(|file| file.bytes));
        if sizes.iter().copied().fold(0, u64::saturating_add) > Geometry::MAX_BYTES {
            return Err(format!("ext_path can be at most {}T in all", Geometry::MAX_BYTES >> 40));
        }
        let geometry = Geometry::new(&sizes, max_item_bytes);
        if let Some(file) = files.iter().find(|file| file.bytes < geometry.extent_bytes() as u64) {
            let (path, megabytes) = (&file.path, geometry.extent_bytes() >> 20);
            return Err(format!("ext_path {path:?} is smaller than one extent of {megabytes} MB"));
        }
        if !files.is_empty() && geometry.extents() < MIN_SHARD_EXTENTS * shards {
            let megabytes = (MIN_SHARD_EXTENTS * shards * geometry.extent_bytes()) >> 20;
            return Err(format!("with this -m, -t and -I, ext_path needs at least {megabytes} MB"));
        }
        Ok(Self { files, geometry, tuning })
    }
}

pub fn tuned(mut tuning: FlashTuning, setting: FlashSetting) -> FlashTuning {
    match setting {
        FlashSetting::ItemSize(bytes) => tuning.item_size = bytes,
        FlashSetting::ItemAge(seconds) => tuning.item_age = (seconds < u32::MAX).then_some(seconds),
        FlashSetting::RecacheRate(rate) => tuning.recache_rate = rate,
        FlashSetting::MaxFrag { percent } => tuning.max_frag = f64::from(percent) / 100.0,
    }
    tuning
}
