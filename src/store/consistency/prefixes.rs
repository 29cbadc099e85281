//! Prefix deletes, which kill items and leases without visiting them.
//!
//! Each is an entry in a small hash table that readers consult: the prefix's
//! hash, and the shard's two clocks at that moment. Items need an entry until a
//! sweep has freed them, and leases as long as possible. There are two tables,
//! and the older is cleared when the newer is full.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::lease;
use crate::base::time::Moment;
use crate::store::Store;
use crate::store::format::layout::{PrefixField, PrivateField};
use crate::store::format::mapping::{Field, Record};
use crate::store::key::ShardId;
use crate::store::shard::Shard;
use crate::store::write::Refusal;

/// The prefix's hash, or 0; the next sequence number; and the lease clock.
type PrefixEntry = [AtomicU64; 3];

#[derive(Clone, Copy)]
struct DeleteTable<'m> {
    record: Record<'m, PrefixField>,
    /// A bit for each length of prefix in use.
    lengths: &'m [AtomicU64],
    /// Never more than half full.
    entries: &'m [PrefixEntry],
}

/// One shard's two tables of prefix deletes.
#[derive(Clone, Copy)]
pub struct PrefixDeletes<'m> {
    store: &'m Store,
    tables: [DeleteTable<'m>; 2],
}

impl<'m> PrefixDeletes<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        let tables = store.layout.prefix_tables(id).map(|(at, words)| {
            let (lengths, entries) = memory.words(at, words)[PrefixField::WORDS..].split_at(4);
            DeleteTable { record: memory.record(at), lengths, entries: entries.as_chunks().0 }
        });
        Self { store, tables }
    }

    /// Whether an item is old enough that [`Self::kill`] has to be asked.
    #[inline]
    pub fn may_kill(&self, sequence: u64) -> bool {
        self.tables.iter().any(|table| sequence < table.record.get(PrefixField::UnsweptBelow))
    }

    /// A reader must ask before it validates its bucket's seqlock: an entry is cleared only after
    /// its items are unlinked.
    pub fn kill(&self, key: &[u8], sequence: u64) -> bool {
        self.matching(key).any(|[_, watermark, _]| sequence < watermark.load(Relaxed))
    }

    /// Leases on the key up to this stamp are void.
    pub fn lease_watermark(&self, key: &[u8]) -> u64 {
        self.matching(key).map(|[_, _, stamp]| stamp.load(Relaxed)).max().unwrap_or(0)
    }

    fn matching(&self, key: &[u8]) -> impl Iterator<Item = &PrefixEntry> {
        self.tables.iter().flat_map(move |table| {
            table.lengths().map_while(|length| key.get(..length)).filter_map(|prefix| {
                let name = self.name(prefix);
                table.entry_for(name).filter(|entry| entry[0].load(Acquire) == name)
            })
        })
    }

    fn name(&self, prefix: &[u8]) -> u64 {
        self.store.key(prefix).hash.bits().max(1)
    }
}

impl<'m> DeleteTable<'m> {
    fn lengths(self) -> impl Iterator<Item = usize> {
        self.lengths.iter().zip((0..).step_by(u64::BITS as usize)).flat_map(|(word, base)| {
            let nonzero = |bits: u64| Some(bits).filter(|&bits| bits != 0);
            let rests = std::iter::successors(nonzero(word.load(Relaxed)), move |&bits| {
                nonzero(bits & (bits - 1))
            });
            rests.map(move |bits| base + bits.trailing_zeros() as usize)
        })
    }

    /// The prefix's entry, or the empty one that it would get.
    fn entry_for(self, name: u64) -> Option<&'m PrefixEntry> {
        let (before, from) = self.entries.split_at(name as usize % self.entries.len());
        from.iter().chain(before).find(|entry| [0, name].contains(&entry[0].load(Relaxed)))
    }

    fn has_room(self) -> bool {
        (self.record.get(PrefixField::Count) as usize) < self.entries.len() / 2
    }

    fn is_swept(self) -> bool {
        self.record.get(PrefixField::UnsweptBelow) == 0
    }
}

impl Shard<'_> {
    /// Kills all items and leases whose keys start with `prefix`, of 1 to 250
    /// bytes. If too many are waiting for the sweep, it has to be tried again.
    pub fn delete_prefix(&mut self, prefix: &[u8], now: Moment) -> Result<(), Refusal> {
        self.changing(|shard| shard.add_prefix(prefix, now))
    }

    fn add_prefix(&mut self, prefix: &[u8], now: Moment) -> Result<(), Refusal> {
        let prefixes = self.watermarks.prefixes;
        let current = self.private.get(PrivateField::PrefixTable) as usize;
        let mut table = prefixes.tables[current];
        if !table.has_room() {
            table = prefixes.tables[1 - current];
            if !table.is_swept() {
                return Err(Refusal::NotYet);
            }
            self.clear_prefixes(table);
            self.private.set(PrivateField::PrefixTable, 1 - current as u64);
        }
        let name = prefixes.name(prefix);
        let bits = u64::BITS as usize;
        let place = table.entry_for(name).zip(table.lengths.get(prefix.len() / bits));
        let ([entry_name, watermark, stamp], lengths) = place.ok_or(Refusal::BadLength)?;
        let lease_clock = lease::tick(self.published(), now);
        table.record.add(PrefixField::Count, usize::from(entry_name.load(Relaxed) == 0));
        watermark.store(self.sequence(), Relaxed);
        stamp.store(lease_clock, Relaxed);
        entry_name.store(name, Release);
        lengths.fetch_or(1 << (prefix.len() % bits), Release);
        table.record.set(PrefixField::UnsweptBelow, self.sequence());
        table.record.set(PrefixField::LastStamp, lease_clock);
        table.record.set(PrefixField::SweptAfterPass, self.start_sweep());
        Ok(())
    }

    /// Lets readers skip the tables whose items are gone.
    pub(in crate::store) fn note_swept_prefixes(&mut self) {
        let passes = self.private.get(PrivateField::CrawlerPasses);
        for table in self.watermarks.prefixes.tables {
            if !table.is_swept() && table.record.get(PrefixField::SweptAfterPass) <= passes {
                table.record.set(PrefixField::UnsweptBelow, 0);
            }
        }
    }

    /// Empties the table, and voids every lease from before its last entry, whatever the key.
    fn clear_prefixes(&mut self, table: DeleteTable) {
        lease::void_up_to(self.published(), table.record.get(PrefixField::LastStamp));
        table
            .lengths
            .iter()
            .chain(table.entries.as_flattened())
            .for_each(|word| word.store(0, Release));
        table.record.set(PrefixField::Count, 0);
    }
}
