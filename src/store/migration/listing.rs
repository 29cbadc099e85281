//! One bucket of the source, read while its owner may be writing.

use std::ops::Range;

use crate::base::time::UnixTime;
use crate::store::Store;
use crate::store::consistency::watermarks::Watermarks;
use crate::store::format::item::{ItemHeader, Kind, Scratch, Summary};
use crate::store::format::mapping::{LINE_WORDS, Offset};
use crate::store::format::pointer::Pointer;
use crate::store::index::seqlock::{ReadVersion, VERSION_BITS};
use crate::store::index::{Bucket, MAX_LINES_READ, Table};
use crate::store::key::{Key, KeyHash, ShardId};

/// A bucket's place and version. While it is the same, so are the bucket's range and its items.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark(u64);

impl Mark {
    /// `None` during a write.
    #[inline]
    pub fn of(bucket: Bucket) -> Option<Self> {
        let ReadVersion(head) = bucket.seqlock().begin_read()?;
        let line = (bucket.offset().0 / LINE_WORDS) as u64;
        Some(Self(line << VERSION_BITS | head & ((1 << VERSION_BITS) - 1)))
    }
}

/// A live item of the bucket.
pub struct Listed {
    key: Range<usize>,
    hash: KeyHash,
    first_chunk: Offset,
    pub header: ItemHeader,
    pub summary: Summary,
    /// Unless it is void.
    pub pointer: Option<Pointer>,
    /// The store's own CAS value, which tells this write from any other.
    pub serial: u64,
}

/// The live items of one bucket, as they were at one moment.
pub struct Listing<'m> {
    source: &'m Store,
    bucket: Bucket<'m>,
    version: ReadVersion,
    /// How many of a hash's lowest bits choose the bucket.
    pub bits: u32,
    pub items: Vec<Listed>,
    keys: Vec<u8>,
}

impl<'m> Listing<'m> {
    /// `None` if the bucket is being written, or is gone.
    pub fn read(
        (source, id): (&'m Store, ShardId),
        number: usize,
        scratch: &mut Scratch,
        now: UnixTime,
    ) -> Option<Self> {
        let (memory, table) = (source.mapping.memory(), Table::new(source, id));
        let (watermarks, own_hash) =
            (Watermarks::new(source, id), KeyHash::from_index_bits(number as u64));
        let bucket = table.numbered(number);
        let version = bucket.seqlock().begin_read()?;
        let (bits, mut items, mut keys) = (table.bits_used(own_hash), Vec::new(), Vec::new());
        let slots = || bucket.lines().take(MAX_LINES_READ).flat_map(|line| line.slots());
        slots().for_each(|slot| memory.prefetch(slot.item()));
        for slot in slots() {
            let header = ItemHeader::read(memory, slot.item())?;
            let key = scratch.load_key(memory, slot.item(), header)?;
            let serial = watermarks.cas_if_alive(header, || key, now);
            if let Some(serial) = serial.filter(|_| header.state().kind != Kind::Deleted) {
                keys.extend_from_slice(key);
                items.push(Listed {
                    key: keys.len() - key.len()..keys.len(),
                    hash: source.key(key).hash,
                    first_chunk: slot.item(),
                    header,
                    summary: scratch.summary(header, serial, slot.recency()),
                    pointer: source.extents().pointer_of(header, slot.item()),
                    serial,
                });
            }
        }
        let is_there = number < table.len() && table.numbered(number).offset() == bucket.offset();
        (is_there && bucket.seqlock().validate(version)).then_some(Self {
            source,
            bucket,
            version,
            bits,
            items,
            keys,
        })
    }

    pub fn key(&self, item: &Listed) -> Key<'_> {
        Key { bytes: &self.keys[item.key.clone()], hash: item.hash }
    }

    /// `None` if the bucket has been written since it was read.
    pub fn value<'s>(&self, item: &Listed, scratch: &'s mut Scratch) -> Option<&'s [u8]> {
        scratch.load(self.source.mapping.memory(), item.first_chunk, item.header)?;
        self.bucket.seqlock().validate(self.version).then(|| scratch.value(item.header))
    }
}
