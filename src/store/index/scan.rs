//! A walk over all items, from any core, one bucket at a time.
//!
//! It goes through the hashes in bit-reversed order, in which a bucket is one
//! range, a split cuts a range in two, and a merge joins two. So an item that is there
//! throughout is seen exactly once, however the index changes meanwhile.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::bucket::MAX_LINES_READ;
use super::table::Table;
use crate::base::time::UnixTime;
use crate::store::Store;
use crate::store::consistency::watermarks::Watermarks;
use crate::store::format::item::{ItemHeader, Kind, Scratch, Summary};
use crate::store::key::{KeyHash, ShardId};

/// How far a scan has come, so that it can be resumed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ScanPosition {
    shard: usize,
    reversed_hash: u64,
}

/// A scan in progress, with the items of the last bucket that it read.
#[derive(Default)]
pub struct Scan {
    pub position: ScanPosition,
    scratch: Scratch,
    keys: Vec<u8>,
    found: Vec<(Range<usize>, Summary)>,
}

impl Scan {
    pub fn at(position: ScanPosition) -> Self {
        Self { position, ..Self::default() }
    }

    /// The part of all hashes that it has been through.
    pub fn progress(&self, store: &Store) -> f64 {
        let within_shard = self.position.reversed_hash as f64 / u64::MAX as f64;
        (self.position.shard as f64 + within_shard) / store.config.shards as f64
    }

    /// The keys and summaries of the next bucket's items, or `None` at the end.
    /// A bucket that is being written gives nothing, and is tried again.
    pub fn step(
        &mut self,
        store: &Store,
        now: UnixTime,
    ) -> Option<impl Iterator<Item = (&[u8], Summary)> + use<'_>> {
        let id = store.shard_ids().nth(self.position.shard)?;
        self.keys.clear();
        self.found.clear();
        match self.read_bucket(store, id, now) {
            Some(bits) => {
                let (next, is_past_end) =
                    (self.position.reversed_hash | u64::MAX >> bits).overflowing_add(1);
                self.position.reversed_hash = next;
                self.position.shard += usize::from(is_past_end);
            }
            None => self.found.clear(),
        }
        Some(self.found.iter().map(|(key, summary)| (&self.keys[key.clone()], *summary)))
    }

    /// Returns how many bits of a hash choose this bucket.
    fn read_bucket(&mut self, store: &Store, id: ShardId, now: UnixTime) -> Option<u32> {
        let (memory, table, watermarks) =
            (store.mapping.memory(), Table::new(store, id), Watermarks::new(store, id));
        let hash = KeyHash::from_index_bits(self.position.reversed_hash.reverse_bits());
        let (bits, bucket) = (table.bits_used(hash), table.bucket(hash));
        let version = bucket.seqlock().begin_read()?;
        // After a merge, the scan has been through the first part of the bucket's range.
        let position = self.position.reversed_hash;
        let was_seen = |key: &[u8]| {
            position << bits != 0 && store.key(key).hash.bits().reverse_bits() < position
        };
        let slots = || bucket.lines().take(MAX_LINES_READ).flat_map(|line| line.slots());
        slots().for_each(|slot| memory.prefetch(slot.item()));
        for slot in slots() {
            let header = ItemHeader::read(memory, slot.item())?;
            let start = self.keys.len();
            self.keys.extend_from_slice(self.scratch.load_key(memory, slot.item(), header)?);
            let cas = watermarks.cas_if_alive(header, || &self.keys[start..], now);
            let is_wanted = header.state().kind != Kind::Deleted
                && !store.extents().has_lost(header, slot.item())
                && !was_seen(&self.keys[start..]);
            if let Some(cas) = cas.filter(|_| is_wanted) {
                let summary = self.scratch.summary(header, cas, slot.recency());
                self.found.push((start..self.keys.len(), summary));
            }
        }
        let is_same =
            table.bits_used(hash) == bits && table.bucket(hash).offset() == bucket.offset();
        (is_same && bucket.seqlock().validate(version)).then_some(bits)
    }
}
