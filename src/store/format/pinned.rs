//! The part of a large value that lies in pages of its own, as plain bytes.
//!
//! Those bytes are written once, before the item is linked. Such a page is never compacted, and a pin
//! keeps it from being reused (`alloc/slabs.rs`). So nothing writes them while they are pinned.

#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use super::item::ItemHeader;
use super::layout::Page;
use super::mapping::{Memory, Offset, WORD_BYTES};
use crate::store::alloc::chunk::{self, ChunkPlan};
use crate::store::index::pin::{Pin, PinCount};

/// Items share the counts, so a pin may also keep the pages of another item that has gone.
const COUNTS: usize = 4096;

/// The pins of one process's readers.
pub struct Pins(Box<[PinCount]>);

/// The bytes of a value that lie in one page. They stay as they are for as long as this exists.
pub struct PinnedRun<'m> {
    bytes: &'m [u8],
    _pin: Arc<Pin<'m>>,
}

/// The start of a value, and where the rest of its item is.
pub struct PinnedPages<'m> {
    pub runs: Vec<PinnedRun<'m>>,
    /// The first chunk that is not a whole page. It may move, so it is copied under the seqlock.
    pub rest: Option<Offset>,
    pub rest_bytes: usize,
}

impl Default for Pins {
    fn default() -> Self {
        Self((0..COUNTS).map(|_| PinCount::default()).collect())
    }
}

impl Pins {
    /// The count of the item that starts in this chunk.
    #[inline]
    pub fn of(&self, first_chunk: Offset) -> &PinCount {
        &self.0[Page::containing(first_chunk).0 % COUNTS]
    }

    /// Pins an item longer than a page, which a reader has found with this header in a read of the
    /// seqlock that `is_still_linked` validates.
    pub(in crate::store) fn pin<'m>(
        &'m self,
        memory: Memory<'m>,
        (first_chunk, header): (Offset, ItemHeader),
        is_still_linked: impl FnOnce() -> bool,
    ) -> Option<PinnedPages<'m>> {
        let pin = Arc::new(self.of(first_chunk).pin(is_still_linked)?);
        let (mut rest, mut skipped_bytes) = (Some(first_chunk), header.value_at());
        let mut rest_bytes = header.value_bytes();
        let (_, pages) = ChunkPlan::new(header.words()).runs()[0];
        let mut runs = Vec::with_capacity(pages);
        while runs.len() < pages {
            let words;
            (words, rest) = chunk::page_piece(memory, rest?)?;
            let count = (words.len() * WORD_BYTES - skipped_bytes).min(rest_bytes);
            let start = words.as_ptr().cast::<u8>().wrapping_add(skipped_bytes);
            // SAFETY: the bytes are within `words`. The item was linked after the pin was taken, so by
            // the rule above nothing writes them until the pin goes, and the run holds the pin.
            let bytes = unsafe { slice::from_raw_parts(start, count) };
            runs.push(PinnedRun { bytes, _pin: Arc::clone(&pin) });
            (skipped_bytes, rest_bytes) = (0, rest_bytes - count);
        }
        Some(PinnedPages { runs, rest, rest_bytes })
    }
}

impl AsRef<[u8]> for PinnedRun<'_> {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}
