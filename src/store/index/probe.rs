//! The short path for small hits. A window of keys is looked up in stages, so that their cache misses
//! overlap, and each stage hands what it has found to the next.

use std::sync::atomic::AtomicU64;

use super::bucket::{Bucket, SlotWord};
use super::seqlock::{ReadVersion, SeqLock};
use crate::store::key::KeyHash;

/// One key's lookup, which has got as far as the slot that is probably its item's.
#[derive(Clone, Copy)]
pub struct Probe<'m> {
    pub hash: KeyHash,
    /// The line to look at next.
    line: Bucket<'m>,
    head: &'m AtomicU64,
    version: Option<ReadVersion>,
    found: Option<SlotWord<'m>>,
}

impl<'m> Probe<'m> {
    /// Starts loading the bucket.
    #[inline(always)]
    pub(super) fn new(hash: KeyHash, bucket: Bucket<'m>) -> Self {
        bucket.prefetch();
        Self { hash, line: bucket, head: bucket.seqlock().0, version: None, found: None }
    }

    /// Begins the read of the seqlock. Returns whether [`Self::search`] has another line to look at.
    #[inline(always)]
    pub(super) fn begin(&mut self) -> bool {
        self.version = SeqLock(self.head).begin_read();
        self.search()
    }

    /// Starts loading the item, or else the next line. Returns whether it was the line.
    #[inline(always)]
    pub(super) fn search(&mut self) -> bool {
        self.found = self.line.prefetch_match(self.hash);
        let Some(next) = self.found.is_none().then(|| self.line.overflow()).flatten() else {
            return false;
        };
        next.prefetch();
        self.line = next;
        true
    }

    #[inline(always)]
    pub(super) fn found(&self) -> Option<SlotWord<'m>> {
        self.found
    }

    /// Whether the bucket has stayed as it was, so that what was read of the item holds now.
    #[inline(always)]
    pub(super) fn validate(&self) -> bool {
        self.version.is_some_and(|version| SeqLock(self.head).validate(version))
    }
}
