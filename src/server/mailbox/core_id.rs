//! How cores are numbered, and which of them own shards.

use crate::store::{KeyHash, ShardId, Store};

/// The number of a core. Each of the first cores owns the shard with its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoreId(pub usize);

impl CoreId {
    #[inline]
    pub fn owner_of(hash: KeyHash, store: &Store) -> Self {
        Self(store.shard_of(hash).0)
    }

    pub fn owners(store: &Store) -> impl Iterator<Item = Self> + use<> {
        store.shard_ids().map(|ShardId(number)| Self(number))
    }

    pub fn shard(self, store: &Store) -> Option<ShardId> {
        store.shard_ids().nth(self.0)
    }
}
