//! The seqlock on a bucket: one writer, and readers that store nothing.
//!
//! The version is odd during a write. A reader notes it, copies what it wants
//! with relaxed loads, and keeps the copy only if the version is unchanged.
//! `tests/loom.rs` checks this very file.

use crate::atomic::{AtomicU64, Ordering, fence};

/// The version is the low bits of a word. The others belong to the caller,
/// who may change them inside [`SeqLock::write`].
pub const VERSION_BITS: u32 = 30;
const VERSION_MASK: u64 = (1 << VERSION_BITS) - 1;

/// A seqlock whose version is the low bits of a word.
pub struct SeqLock<'a>(pub &'a AtomicU64);

/// The version that a reader saw before it began.
#[derive(Clone, Copy)]
pub struct ReadVersion(pub u64);

impl SeqLock<'_> {
    /// `None` while a write is under way.
    #[inline]
    pub fn begin_read(&self) -> Option<ReadVersion> {
        let word = self.0.load(Ordering::Acquire);
        (word & 1 == 0).then_some(ReadVersion(word))
    }

    /// Whether all that was loaded since `version` was read belongs to one moment.
    #[inline]
    pub fn validate(&self, version: ReadVersion) -> bool {
        fence(Ordering::Acquire);
        self.0.load(Ordering::Relaxed) == version.0
    }

    /// Runs `change`. Memory that it unlinks may be reused as soon as this returns: a reader that
    /// sees the reuse fails to validate.
    #[inline]
    pub fn write<T>(&self, change: impl FnOnce() -> T) -> T {
        self.step(Ordering::Relaxed);
        fence(Ordering::Release);
        let result = change();
        self.step(Ordering::Release);
        result
    }

    #[inline]
    fn step(&self, order: Ordering) {
        let word = self.0.load(Ordering::Relaxed);
        let next = (word & !VERSION_MASK) | (word.wrapping_add(1) & VERSION_MASK);
        self.0.store(next, order);
    }
}

/// Call this before reusing memory that another thread unlinked, after
/// acquiring it. It extends the promise of [`SeqLock::write`] to this thread.
#[inline]
pub fn adopt_unlinked_memory() {
    fence(Ordering::Release);
}
