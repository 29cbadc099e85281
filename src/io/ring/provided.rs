//! Buffers lent to the kernel, from which it picks one for each receive.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::{io, slice};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

/// Covers every page size of Linux.
const PAGE_ALIGNMENT: usize = 64 << 10;

/// A ring of buffers from which the kernel takes one for each receive.
pub struct ProvidedBuffers {
    /// The ring of entries, and then the buffers.
    memory: NonNull<u8>,
    layout: Layout,
    count: u16,
    buffer_bytes: usize,
    tail: u16,
}

impl ProvidedBuffers {
    /// `count` must be a power of two.
    ///
    /// # Safety
    /// The result must not be dropped while a receive on `ring` can use it.
    pub unsafe fn register(
        ring: &IoUring,
        group: u16,
        count: u16,
        buffer_bytes: usize,
    ) -> io::Result<Self> {
        let entries_bytes = usize::from(count) * size_of::<BufRingEntry>();
        let layout = Layout::from_size_align(
            entries_bytes + usize::from(count) * buffer_bytes,
            PAGE_ALIGNMENT,
        )
        .map_err(io::Error::other)?;
        // SAFETY: the layout is not empty. The buffers stay untouched, and so
        // not resident, until the kernel fills them.
        let memory =
            NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the entries lie at the start of the new allocation.
        unsafe { memory.write_bytes(0, entries_bytes) };
        let mut buffers = Self { memory, layout, count, buffer_bytes, tail: 0 };
        let address = memory.as_ptr() as u64;
        // SAFETY: the entries are page-aligned, and the caller keeps them alive.
        unsafe { ring.submitter().register_buf_ring_with_flags(address, count, group, 0)? };
        (0..count).for_each(|id| buffers.lend(id));
        Ok(buffers)
    }

    /// Shows `read` a filled buffer, and then lends it to the kernel again.
    ///
    /// # Safety
    /// A completion must have reported `bytes` in buffer `id` of this group,
    /// and this must be the only call for that completion.
    #[inline]
    pub unsafe fn consume(&mut self, id: u16, bytes: usize, read: impl FnOnce(&[u8])) {
        // SAFETY: passed on to the caller.
        read(unsafe { self.peek(id, bytes) });
        self.lend(id);
    }

    /// # Safety
    /// As for [`Self::consume`], which must not have been called yet.
    #[inline]
    pub unsafe fn peek(&self, id: u16, bytes: usize) -> &[u8] {
        // SAFETY: the kernel wrote these bytes, and leaves them alone until `lend`.
        unsafe { slice::from_raw_parts(self.buffer(id), bytes) }
    }

    #[inline]
    fn lend(&mut self, id: u16) {
        let entries = self.memory.cast::<BufRingEntry>().as_ptr();
        // SAFETY: the index is within the ring. There are only as many buffers
        // as entries, so the kernel has finished with this entry.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % self.count)) };
        entry.set_addr(self.buffer(id) as u64);
        entry.set_len(self.buffer_bytes as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `entries` is the start of the ring.
        unsafe { BufRingEntry::publish_tail(entries, self.tail) };
    }

    #[inline]
    fn buffer(&self, id: u16) -> *mut u8 {
        let entries_bytes = usize::from(self.count) * size_of::<BufRingEntry>();
        self.memory.as_ptr().wrapping_add(entries_bytes + usize::from(id) * self.buffer_bytes)
    }
}

impl Drop for ProvidedBuffers {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and `register`'s caller has
        // promised that the kernel is done with it.
        unsafe { alloc::dealloc(self.memory.as_ptr(), self.layout) };
    }
}
