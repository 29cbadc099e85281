//! The handshake by which a core sleeps without missing mail, and is woken
//! only if it sleeps.
//!
//! Each side stores, fences, and loads what the other stores, so at least one
//! sees the other. `tests/loom.rs` checks this very file.

use crate::atomic::{AtomicBool, Ordering, fence};

/// Says whether a core sleeps, or is about to.
#[derive(Default)]
pub struct Doorbell {
    asleep: AtomicBool,
}

impl Doorbell {
    /// For the owner. If this is true, any later mail will ring.
    pub fn may_sleep(&self, has_mail: impl FnOnce() -> bool) -> bool {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        !has_mail()
    }

    /// For the owner, after [`Self::may_sleep`], whether or not it slept.
    pub fn awake(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }

    /// For a sender, after it has posted. True for only one sender a sleep.
    pub fn must_ring(&self) -> bool {
        fence(Ordering::SeqCst);
        self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed)
    }
}
