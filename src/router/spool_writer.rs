//! The queue between the cores and the spools, so that no core waits for a disk.
//!
//! A core queues a write and gets its number. A thread that may block calls [`SpoolWriter::write`],
//! and the core answers its client once that number has been written.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::{Condvar, Mutex};

use super::spool::{Spool, SpoolDirectory};
use crate::protocol::Invalidation;
use crate::topology::Address;

/// The queue of spool writes. Until it has a directory, it writes nothing, and nothing waits for
/// it.
#[derive(Default)]
pub struct SpoolWriter {
    queue: Mutex<Queue>,
    has_work: Condvar,
    written: AtomicU64,
    failures: AtomicU64,
    /// Held during all writing.
    files: Mutex<Option<Files>>,
}

#[derive(Default)]
struct Queue {
    is_attached: bool,
    /// `None` removes the server's spool.
    writes: Vec<(Address, Option<Invalidation>)>,
    /// Writes are numbered from 1.
    last_number: u64,
}

struct Files {
    directory: SpoolDirectory,
    spools: HashMap<Address, Spool>,
}

impl SpoolWriter {
    pub(super) fn attach(&self, directory: SpoolDirectory) {
        *self.files.lock() = Some(Files { directory, spools: HashMap::new() });
        self.queue.lock().is_attached = true;
    }

    /// Loads the server's spool. It blocks.
    pub(super) fn read(&self, server: &Address) -> Vec<Invalidation> {
        self.files.lock().as_mut().map(|files| files.spool(server).load()).unwrap_or_default()
    }

    /// Forgets the spool and leaves its file, unless a later [`Self::read`] would miss some of the
    /// server's backlog. Returns whether it has. It blocks.
    pub(super) fn try_close(&self, server: &Address, has_backlog: bool) -> bool {
        let Some(files) = &mut *self.files.lock() else { return !has_backlog };
        let is_queued = self.queue.lock().writes.iter().any(|(address, _)| address == server);
        if is_queued || (has_backlog && !files.spool(server).is_intact()) {
            return false;
        }
        files.spools.remove(server);
        true
    }

    /// Returns the number of the write.
    pub(super) fn append(&self, server: &Address, invalidation: Invalidation) -> u64 {
        self.enqueue(server, Some(invalidation))
    }

    pub(super) fn remove(&self, server: &Address) {
        self.enqueue(server, None);
    }

    #[inline]
    pub(super) fn has_written(&self, number: u64) -> bool {
        self.written.load(Acquire) >= number
    }

    /// How many deletes could not be written.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Blocks until there is something to write.
    pub fn await_work(&self) {
        self.has_work.wait_while(&mut self.queue.lock(), |queue| queue.writes.is_empty());
    }

    /// Writes all that is queued. It blocks.
    pub fn write(&self) {
        let Some(files) = &mut *self.files.lock() else { return };
        let mut queue = self.queue.lock();
        let (writes, number) = (mem::take(&mut queue.writes), queue.last_number);
        drop(queue);
        for (server, invalidation) in writes {
            match invalidation {
                Some(invalidation) => {
                    let is_on_disk = files.spool(&server).append(&invalidation);
                    self.failures.fetch_add((!is_on_disk).into(), Relaxed);
                }
                None => files.spool(&server).remove(),
            }
        }
        self.written.store(number, Release);
    }

    fn enqueue(&self, server: &Address, invalidation: Option<Invalidation>) -> u64 {
        let mut queue = self.queue.lock();
        if queue.is_attached {
            queue.writes.push((server.clone(), invalidation));
            queue.last_number += 1;
            self.has_work.notify_one();
        }
        queue.last_number
    }
}

impl Files {
    fn spool(&mut self, server: &Address) -> &mut Spool {
        self.spools.entry(server.clone()).or_insert_with(|| self.directory.spool_of(server))
    }
}
