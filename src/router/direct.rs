//! Most requests are plain gets that one server answers. Their cost is the memory that they
//! touch, so each is kept in a cache line or two, and gets tasks only if it fails.

use arrayvec::ArrayVec;

use crate::protocol::{Command, Form, Request};

const MAX_KEY_BYTES: usize = 80;

/// Names a direct get that is in flight.
#[derive(Clone, Copy, Debug)]
pub struct DirectId {
    index: u32,
    /// After a miss, the other replicas must be asked.
    pub is_for_replica: bool,
}

/// The direct gets in flight. Unlike a slab, it never moves an entry, and reads none to find a free
/// one.
pub struct DirectGets<T> {
    entries: Vec<Entry<T>>,
    free: Vec<usize>,
}

#[repr(C, align(64))]
struct Entry<T> {
    ticket: Option<T>,
    client: u64,
    form: Form,
    key: ArrayVec<u8, MAX_KEY_BYTES>,
}

#[inline]
pub fn suits(request: &Request) -> bool {
    request.command == Command::GET
        && request.meta_flags.is_empty()
        && request.key.len() <= MAX_KEY_BYTES
        && !request.key.starts_with(b"/")
}

impl<T> DirectGets<T> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }

    pub fn count(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    #[inline]
    pub fn next_id(&self, is_for_replica: bool) -> DirectId {
        let index = self.free.last().copied().unwrap_or(self.entries.len()) as u32;
        DirectId { index, is_for_replica }
    }

    /// The get must be one that [`suits`] accepts.
    #[inline]
    pub fn add(&mut self, ticket: T, client: u64, get: &Request) {
        let entry = match self.free.pop() {
            Some(index) => &mut self.entries[index],
            None => self.entries.push_mut(Entry {
                ticket: None,
                client,
                form: get.form,
                key: ArrayVec::new(),
            }),
        };
        (entry.ticket, entry.client, entry.form) = (Some(ticket), client, get.form);
        entry.key.clear();
        entry.key.try_extend_from_slice(get.key).expect("the get suits");
    }

    /// Returns what was added.
    #[inline]
    pub fn take(&mut self, id: DirectId) -> (T, u64, Request<'_>) {
        self.free.push(id.index as usize);
        let entry = &mut self.entries[id.index as usize];
        let ticket = entry.ticket.take().expect("a get is taken once");
        (ticket, entry.client, Request::keyed(Command::GET, &entry.key).in_form(entry.form))
    }
}
