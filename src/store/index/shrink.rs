//! How an index gives up the pages that it no longer needs.

use std::sync::atomic::Ordering::Relaxed;

use super::{BUCKETS_PER_PAGE, Index, Slot};
use crate::store::format::layout::{Page, PrivateField};
use crate::store::format::mapping::Offset;
use crate::store::key::KeyHash;

/// With fewer items in the mean bucket, buckets are merged.
const MIN_LOAD: usize = 4;
/// After a page of overflow lines has left, half a page of them is still free.
const SURPLUS_LINES: usize = BUCKETS_PER_PAGE * 3 / 2;

impl Index<'_> {
    /// Whether [`Self::merge`] is due. It may need one overflow line.
    #[inline]
    pub fn is_sparse(&self) -> bool {
        let buckets = self.table.len();
        (self.private.get(PrivateField::UsedSlots) as usize) < buckets * MIN_LOAD
            && buckets > BUCKETS_PER_PAGE
            && !self.lacks_overflow_line()
    }

    /// Undoes the last split. Returns a page that is left with no bucket.
    pub fn merge(&mut self) -> Option<Page> {
        let count = self.table.len() - 1;
        let (last, number) = (self.table.numbered(count), count - (1 << count.ilog2()));
        self.moving.extend(last.all_slots().map(|slot| (slot, number)));
        self.redistribute(last, self.table.numbered(number), count);
        let pages = count.div_ceil(BUCKETS_PER_PAGE);
        (pages < self.private.get(PrivateField::DirectoryPages) as usize).then(|| {
            self.private.set(PrivateField::DirectoryPages, pages as u64);
            // The entry stays, for a reader that has not seen the new length.
            Page::containing(Offset(self.table.directory[pages].load(Relaxed) as usize))
        })
    }

    /// Whether [`Self::compact_lines`] is due.
    #[inline]
    pub fn has_surplus_lines(&self) -> bool {
        self.free_lines.len() >= SURPLUS_LINES || self.free_lines.is_incomplete()
    }

    /// Moves the used lines of one page of overflow lines to other pages, and returns that page.
    pub fn compact_lines(&mut self, mut hash_of: impl FnMut(Offset) -> KeyHash) -> Option<Page> {
        let free_lines = self.free_lines;
        if free_lines.is_incomplete() {
            (0..BUCKETS_PER_PAGE).for_each(|_| free_lines.adopt_singly_linked());
            return None;
        }
        let page = Page::containing(free_lines.first()?.offset());
        let (free, used): (Vec<_>, Vec<_>) =
            self.lines_of(page).partition(|line| line.slot(0) == Slot::EMPTY);
        free.into_iter().for_each(|line| free_lines.remove(line));
        for line in used {
            let bucket = self.table.bucket(hash_of(line.slot(0).item()));
            let before = bucket.lines().take_while(|it| it.offset() != line.offset()).last();
            let (before, new) = before.zip(free_lines.pop()).expect("there is a surplus of lines");
            bucket.seqlock().write(|| {
                line.slots().enumerate().for_each(|(index, slot)| new.set_slot(index, slot));
                new.set_overflow(line.overflow());
                before.set_overflow(Some(new));
            });
        }
        Some(page)
    }
}
