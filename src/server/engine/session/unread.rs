//! The account of the replies that a router holds for clients that do not read.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::protocol::{Command, Form, Request};
use crate::server::engine::context::Engine;
use crate::store::KeyHash;

/// Past this many, the changes that have been answered are forgotten.
const MAX_CHANGES: usize = 32_768;

/// One session's part of the unread replies.
#[derive(Default)]
pub struct Unread {
    /// Its part of the process's total.
    pub charged_bytes: usize,
    /// By the numbers of their pending replies.
    pub shed: BTreeMap<u64, ShedGet>,
    /// The number of each key's latest change that was sent while reads were in flight.
    pub changes: HashMap<KeyHash, u64>,
}

/// A get whose reply was dropped, with the size of that reply.
pub struct ShedGet {
    pub command: Command,
    pub form: Form,
    pub key: Box<[u8]>,
    pub meta_flags: Box<[u8]>,
    pub reply_bytes: usize,
}

impl ShedGet {
    pub fn request(&self) -> Request<'_> {
        let Self { command, form, key, meta_flags, .. } = self;
        Request { command: *command, form: *form, key, meta_flags, value: &[] }
    }
}

/// How much more the clients of the process may have unread, beyond what the budget has given them.
#[inline]
pub fn total_room(unread_bytes: &AtomicUsize, engine: &Engine) -> usize {
    engine.budget.sizes.unread_bytes.saturating_sub(unread_bytes.load(Relaxed))
}

impl Unread {
    #[inline]
    pub fn has_shed(&self) -> bool {
        !self.shed.is_empty()
    }

    /// An earlier get of the key cannot be asked for again, since it would see the change.
    pub fn note_change(&mut self, key: KeyHash, number: u64, first_unanswered: u64) {
        if self.changes.len() > MAX_CHANGES {
            self.changes.retain(|_, number| *number >= first_unanswered);
        }
        self.changes.insert(key, number);
    }

    /// Makes its part of the process's total this large.
    pub fn charge(&mut self, bytes: usize, total: &AtomicUsize) {
        let earlier = mem::replace(&mut self.charged_bytes, bytes);
        if earlier != bytes {
            total.fetch_add(bytes.wrapping_sub(earlier), Relaxed);
        }
    }
}
