//! Keeps the values on flash of a shard that a crash has torn.
//!
//! Such a shard's slabs and lists cannot be trusted, so it is emptied. But its buckets are at every
//! moment fit for a reader, who skips one that is being written. So its stubs are read first, as a
//! get would, and are stored again afterwards.

use arrayvec::ArrayVec;

use crate::base::time::UnixTime;
use crate::store::Store;
use crate::store::format::item::{Attributes, Composed, Kept, MAX_KEY_BYTES, Scratch};
use crate::store::format::layout::PrivateField;
use crate::store::format::mapping::{WORD_BYTES, Word};
use crate::store::index::Table;
use crate::store::key::ShardId;
use crate::store::migration::Listing;
use crate::store::shard::Shard;

/// The most memory that one start uses for the stubs.
pub const MAX_SALVAGED_BYTES: usize = 512 << 20;

/// The stubs of one shard, one after another.
pub struct Salvage {
    id: ShardId,
    words: Vec<Word>,
}

impl Salvage {
    /// All get the shard's next sequence number, and keep their CAS values apart.
    pub fn read(
        (store, id): (&Store, ShardId),
        max_bytes: usize,
        has_time: impl Fn() -> bool,
        now: UnixTime,
    ) -> Self {
        let private = store.layout.private(store.mapping.memory(), id);
        let (mut words, mut scratch) = (Vec::new(), Scratch::default());
        for number in (0..Table::new(store, id).len_in_bounds()).take_while(|_| has_time()) {
            let Some(listing) = Listing::read((store, id), number, &mut scratch, now) else {
                continue;
            };
            for item in &listing.items {
                let (Some(pointer), summary) = (item.pointer, item.summary) else { continue };
                let (flags, expires, state) = (summary.flags, summary.expires, summary.state);
                let stub = scratch.compose_with_pointer(
                    listing.key(item).bytes,
                    (Kept::Length(summary.value_bytes), pointer),
                    Attributes { flags, expires, state, cas: Some(summary.cas) },
                    private.get(PrivateField::NextSequence),
                );
                words.extend_from_slice(scratch.words(stub)[0]);
            }
            if words.len() * WORD_BYTES >= max_bytes {
                break;
            }
        }
        Self { id, words }
    }

    /// The shard must have been emptied since, and had no write.
    pub fn restore(self, store: &Store, now: UnixTime) {
        let (mut shard, mut rest) = (Shard::new(store, self.id), &self.words[..]);
        let sequence = shard.take_sequence(now);
        while let Some(header) = shard.incoming.take_first(&mut rest) {
            let Ok(key) = ArrayVec::<_, MAX_KEY_BYTES>::try_from(shard.incoming.key(header)) else {
                continue;
            };
            let (key, stub) = (store.key(&key), Composed { header, body: &[] });
            if store.shard_of(key.hash) == self.id {
                // One that finds no memory is a miss.
                let _ = shard.install(key, stub, sequence, None, now);
            }
        }
    }
}
