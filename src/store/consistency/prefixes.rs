//! Prefix deletes, which kill items and leases without visiting them.
//!
//! Each is an entry in a small hash table that readers consult: the prefix's
//! hash, and the shard's two clocks at that moment. Items need an entry until a
//! sweep has freed them, and leases as long as possible. There are two tables,
//! and the older is cleared when the newer is full. So one sweep serves a whole table, and each
//! delete pays for its share of that.

use std::array;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::lease;
use crate::base::time::{Moment, UnixTime};
use crate::store::Store;
use crate::store::format::layout::{PrefixField, PrivateField};
use crate::store::format::mapping::{Field, Record};
use crate::store::history::Source;
use crate::store::key::ShardId;
use crate::store::shard::Shard;
use crate::store::write::Refusal;

/// The prefix's hash, or 0; the next sequence number; and the lease clock.
type PrefixEntry = [AtomicU64; 3];
/// A bit for each length of prefix.
pub(super) type Lengths = [u64; 4];

/// One prefix delete, apart from any table.
#[derive(Clone, Copy)]
pub struct PrefixDelete {
    pub(super) name: u64,
    /// Has the prefix's length, and perhaps others.
    pub(super) lengths: Lengths,
    /// Items with a lower sequence number are dead. It is 0 once they have been freed.
    pub watermark: u64,
    pub stamp: u64,
}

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
        let mut unswept = self
            .tables
            .iter()
            .filter(|table| sequence < table.record.get(PrefixField::UnsweptBelow));
        unswept.any(|&table| {
            self.matching(table, key).any(|[_, watermark, _]| sequence < watermark.load(Relaxed))
        })
    }

    /// Leases on the key up to this stamp are void.
    pub fn lease_watermark(&self, key: &[u8]) -> u64 {
        let entries = self.tables.iter().flat_map(|&table| self.matching(table, key));
        entries.map(|[_, _, stamp]| stamp.load(Relaxed)).max().unwrap_or(0)
    }

    /// For the owner: says that all deletes so far are swept once so many passes have ended.
    pub fn expect_sweep(self, passes: u64) {
        self.tables.iter().for_each(|table| table.record.set(PrefixField::SweptAfterPass, passes));
    }

    /// Every delete up to this stamp is in [`Self::all`] from now on, unless it has been swept.
    pub fn last_stamp(self) -> u64 {
        let last = |table: DeleteTable| table.record.atomic(PrefixField::LastStamp).load(Acquire);
        last(self.tables[0]).max(last(self.tables[1]))
    }

    /// While the owner writes, it may also give deletes that never were.
    pub fn all(self) -> impl Iterator<Item = PrefixDelete> {
        self.tables.into_iter().flat_map(|table| {
            let lengths = table.lengths();
            let entries =
                table.entries.iter().map(|entry| entry.each_ref().map(|word| word.load(Relaxed)));
            entries.filter(|&[name, ..]| name != 0).map(move |[name, watermark, stamp]| {
                let watermark = if table.is_swept() { 0 } else { watermark };
                PrefixDelete { name, lengths, watermark, stamp }
            })
        })
    }

    fn matching(&self, table: DeleteTable<'m>, key: &[u8]) -> impl Iterator<Item = &PrefixEntry> {
        lengths_in(table.lengths()).map_while(|length| key.get(..length)).filter_map(
            move |prefix| {
                let name = self.name(prefix);
                table.entry_for(name).filter(|entry| entry[0].load(Acquire) == name)
            },
        )
    }

    #[inline]
    pub(super) fn name(&self, prefix: &[u8]) -> u64 {
        self.store.key(prefix).hash.bits().max(1)
    }
}

/// Shortest first.
#[inline]
pub(super) fn lengths_in(lengths: Lengths) -> impl Iterator<Item = usize> {
    lengths.into_iter().zip((0..).step_by(u64::BITS as usize)).flat_map(|(word, base)| {
        let nonzero = |bits: u64| Some(bits).filter(|&bits| bits != 0);
        let rests = std::iter::successors(nonzero(word), move |&bits| nonzero(bits & (bits - 1)));
        rests.map(move |bits| base + bits.trailing_zeros() as usize)
    })
}

impl<'m> DeleteTable<'m> {
    #[inline]
    fn lengths(self) -> Lengths {
        array::from_fn(|word| self.lengths[word].load(Relaxed))
    }

    /// The prefix's entry, or the empty one that it would get.
    fn entry_for(self, name: u64) -> Option<&'m PrefixEntry> {
        let (before, from) = self.entries.split_at(name as usize % self.entries.len());
        from.iter().chain(before).find(|entry| [0, name].contains(&entry[0].load(Relaxed)))
    }

    fn has_room(self) -> bool {
        (self.record.get(PrefixField::Count) as usize) < self.capacity()
    }

    fn capacity(self) -> usize {
        self.entries.len() / 2
    }

    fn is_swept(self) -> bool {
        self.record.get(PrefixField::UnsweptBelow) == 0
    }
}

impl<'m> Shard<'m> {
    /// Kills all items and leases whose keys start with `prefix`, of 1 to 250
    /// bytes. If too many are waiting for the sweep, it has to be tried again.
    pub fn delete_prefix(
        &mut self,
        prefix: &[u8],
        source: Source,
        now: Moment,
    ) -> Result<(), Refusal> {
        let (mut lengths, bits) = (Lengths::default(), u64::BITS as usize);
        *lengths.get_mut(prefix.len() / bits).ok_or(Refusal::BadLength)? =
            1 << (prefix.len() % bits);
        self.add_prefix_delete(PrefixDelete {
            name: self.watermarks.prefixes.name(prefix),
            lengths,
            watermark: self.sequence(),
            stamp: lease::tick(self.published(), now),
        })?;
        self.removals.add_range(prefix, self.sequence(), source, now.seconds());
        Ok(())
    }

    /// Stamps must not go back.
    pub(in crate::store) fn add_prefix_delete(
        &mut self,
        delete: PrefixDelete,
    ) -> Result<(), Refusal> {
        self.changing(|shard| {
            let table = shard.table_with_room()?;
            let [name, watermark, stamp] = table.entry_for(delete.name).ok_or(Refusal::NotYet)?;
            table.record.add(PrefixField::Count, usize::from(name.load(Relaxed) == 0));
            watermark.fetch_max(delete.watermark, Relaxed);
            stamp.store(delete.stamp, Relaxed);
            name.store(delete.name, Release);
            for (word, bits) in table.lengths.iter().zip(delete.lengths) {
                word.fetch_or(bits, Release);
            }
            table.record.atomic(PrefixField::UnsweptBelow).fetch_max(delete.watermark, Relaxed);
            table.record.atomic(PrefixField::LastStamp).store(delete.stamp, Release);
            table.record.set(PrefixField::SweptAfterPass, shard.start_paced_sweep());
            shard.prefix_filter.iter_mut().for_each(|filter| filter.add(delete));
            shard.owe_crawl(shard.index.table.len().div_ceil(table.capacity()));
            Ok(())
        })
    }

    fn table_with_room(&mut self) -> Result<DeleteTable<'m>, Refusal> {
        let current = self.private.get(PrivateField::PrefixTable) as usize;
        let [newer, older] = [current, 1 - current].map(|it| self.watermarks.prefixes.tables[it]);
        if newer.has_room() {
            return Ok(newer);
        }
        if !older.is_swept() {
            self.owe_crawl(self.index.table.len() / newer.capacity() + 1);
            return Err(Refusal::NotYet);
        }
        self.clear_prefixes(older);
        self.private.set(PrivateField::PrefixTable, 1 - current as u64);
        // The full table gets one whole pass, while the other fills.
        newer.record.set(PrefixField::SweptAfterPass, self.restart_pass());
        Ok(older)
    }

    /// Frees all that the prefix deletes so far have killed, in one long step, and forgets them.
    pub(in crate::store) fn settle_prefix_deletes(&mut self, now: UnixTime) {
        self.sweep_whole(now);
        self.watermarks.prefixes.tables.into_iter().for_each(|table| self.clear_prefixes(table));
    }

    /// Lets readers skip the tables whose items are gone.
    pub(in crate::store) fn note_swept_prefixes(&mut self) {
        let passes = self.private.get(PrivateField::CrawlerPasses);
        for table in self.watermarks.prefixes.tables {
            if !table.is_swept() && table.record.get(PrefixField::SweptAfterPass) <= passes {
                table.record.set(PrefixField::UnsweptBelow, 0);
                self.prefix_filter = None;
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
