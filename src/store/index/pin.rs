//! The pin by which a reader keeps a large item's pages from being reused.
//!
//! A reader pins, fences, and validates the bucket's seqlock. The owner unlinks the item under that
//! seqlock, fences, and looks at the pin. So the reader gives up, or the owner sees the pin.
//! `tests/loom.rs` checks this very file.

use crate::atomic::{AtomicU32, Ordering, fence};

/// Counts the pins on all items that hash to it.
#[derive(Default)]
pub struct PinCount(AtomicU32);

/// Lasts until it is dropped, on any thread.
pub struct Pin<'a>(&'a PinCount);

impl PinCount {
    /// For a reader that has found the item. `is_still_linked` validates its seqlock.
    pub fn pin(&self, is_still_linked: impl FnOnce() -> bool) -> Option<Pin<'_>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        let pin = Pin(self);
        fence(Ordering::SeqCst);
        is_still_linked().then_some(pin)
    }

    /// For the owner, once it has unlinked the item. If this is false, the pages may be reused.
    pub fn is_pinned(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Acquire) > 0
    }
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Release);
    }
}
