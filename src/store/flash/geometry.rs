//! How the flash files are divided into extents.

use rapidhash::v3::rapidhash_v3;

use crate::base::transfer::BLOCK_BYTES;
use crate::store::format::extents::FlashShape;
use crate::store::format::pointer::{ExtentId, MAX_EXTENT_BYTES, MAX_EXTENTS};

/// Even a host with many shards then has several for each.
const USUAL_EXTENTS: u64 = 1024;
const MIN_EXTENT_BYTES: u64 = 4 << 20;
/// The most that is evicted at once, unless there would be too many extents.
const USUAL_MAX_EXTENT_BYTES: u64 = 64 << 20;

/// Where each extent lies.
#[derive(Clone, Debug, Default)]
pub struct Geometry {
    extent_bytes: usize,
    /// The file of each extent, and its number there. The files take turns, so that every shard
    /// uses them all.
    places: Vec<(u32, u32)>,
    files: usize,
}

impl Geometry {
    /// The most that all files may have together.
    pub const MAX_BYTES: u64 = MAX_EXTENTS as u64 * MAX_EXTENT_BYTES as u64;

    /// It depends on nothing that a resize changes. The files must not exceed [`Self::MAX_BYTES`].
    pub fn new(file_bytes: &[u64], max_item_bytes: usize) -> Self {
        let total: u64 = file_bytes.iter().sum();
        let usual =
            1 << (total / USUAL_EXTENTS).clamp(MIN_EXTENT_BYTES, USUAL_MAX_EXTENT_BYTES).ilog2();
        let least = total.div_ceil(MAX_EXTENTS as u64).max((max_item_bytes + BLOCK_BYTES) as u64);
        let extent_bytes = least.next_power_of_two().max(usual).min(MAX_EXTENT_BYTES as u64);
        Self::with_extents_of(extent_bytes as usize, file_bytes)
    }

    pub fn with_extents_of(extent_bytes: usize, file_bytes: &[u64]) -> Self {
        let count = |file: u32| file_bytes[file as usize] / extent_bytes as u64;
        let of_file = |file| (0..count(file) as u32).map(move |number| (file, number));
        let mut places = Vec::from_iter((0..file_bytes.len() as u32).flat_map(of_file));
        places.sort_by_key(|&(file, number)| (u64::from(number) << u32::BITS) / count(file));
        Self { extent_bytes, places, files: file_bytes.len() }
    }

    /// `file_ids` tell these files from any that had their names before.
    pub fn shape(&self, file_ids: impl Iterator<Item = u64>) -> FlashShape {
        let places = self.places.iter().map(|&(file, _)| file.into());
        let words = file_ids.chain([self.extent_bytes as u64]).chain(places);
        let identity = rapidhash_v3(&Vec::from_iter(words.flat_map(u64::to_le_bytes)));
        FlashShape { identity: if self.files > 0 { identity } else { 0 }, extents: self.extents() }
    }

    pub fn extents(&self) -> usize {
        self.places.len()
    }

    pub fn extent_bytes(&self) -> usize {
        self.extent_bytes
    }

    pub(super) fn files(&self) -> usize {
        self.files
    }

    /// What an extent holds. Each leaves its first block alone, which in a file's first is the header.
    pub(super) fn room_bytes(&self) -> usize {
        self.extent_bytes.saturating_sub(BLOCK_BYTES)
    }

    pub(super) fn file_of(&self, extent: ExtentId) -> usize {
        self.places[extent.0].0 as usize
    }

    pub(super) fn start_of(&self, extent: ExtentId) -> u64 {
        u64::from(self.places[extent.0].1) * self.extent_bytes as u64 + BLOCK_BYTES as u64
    }
}
