//! The free overflow lines of one shard's index.
//!
//! The list has links both ways, so that the lines of one page can leave it.

use crate::store::format::layout::PrivateField;
use crate::store::format::mapping::{Memory, Offset, Record};
use crate::store::index::bucket::{Bucket, SLOTS};

/// A free line's link back is in its last slot. Its first slot is empty, as no used line's is.
const PREVIOUS_AT: usize = SLOTS;

/// A view of the list.
#[derive(Clone, Copy)]
pub struct FreeLines<'m> {
    pub memory: Memory<'m>,
    pub private: Record<'m, PrivateField>,
}

impl<'m> FreeLines<'m> {
    #[inline]
    pub fn len(self) -> usize {
        self.private.get(PrivateField::FreeLineCount) as usize
    }

    pub fn first(self) -> Option<Bucket<'m>> {
        self.line(self.private.get(PrivateField::FreeLines))
    }

    pub fn push(self, line: Bucket<'m>) {
        line.clear();
        self.join(Some(line), self.first());
        self.join(None, Some(line));
        self.private.add(PrivateField::FreeLineCount, 1);
    }

    /// An empty line.
    pub fn pop(self) -> Option<Bucket<'m>> {
        self.first().inspect(|&line| self.remove(line))
    }

    pub fn remove(self, line: Bucket<'m>) {
        self.join(self.line(self.memory.load(line.offset() + PREVIOUS_AT)), line.overflow());
        line.clear();
        self.private.subtract(PrivateField::FreeLineCount, 1);
    }

    /// Whether the list lacks some free lines, which [`Self::adopt_singly_linked`] has yet to add.
    #[inline]
    pub fn is_incomplete(self) -> bool {
        self.private.get(PrivateField::SinglyLinkedLines) != 0
    }

    /// Adds one of the lines that format 1 left.
    pub fn adopt_singly_linked(self) {
        if let Some(line) = self.line(self.private.get(PrivateField::SinglyLinkedLines)) {
            self.private.set(PrivateField::SinglyLinkedLines, stored(line.overflow()));
            self.push(line);
        }
    }

    fn join(self, before: Option<Bucket<'m>>, after: Option<Bucket<'m>>) {
        match before {
            Some(before) => before.set_overflow(after),
            None => self.private.set(PrivateField::FreeLines, stored(after)),
        }
        after.inspect(|after| self.memory.store(after.offset() + PREVIOUS_AT, stored(before)));
    }

    fn line(self, stored: u64) -> Option<Bucket<'m>> {
        Some(Bucket::at(self.memory, Offset::from_stored(stored)?))
    }
}

fn stored(line: Option<Bucket>) -> u64 {
    Offset::stored(line.map(Bucket::offset))
}
