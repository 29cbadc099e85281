//! The memory that an AF_XDP socket shares with the kernel. Each ring has one producer and one
//! consumer, and the kernel is one of the two.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, ptr};

/// Memory from `mmap`, all of it resident.
pub struct Mapping {
    pub start: *mut u8,
    pub bytes: usize,
}

// SAFETY: the mapping has one owner, and is tied to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps a socket's ring at that offset, or else new memory.
    pub fn new(bytes: usize, ring: Option<(BorrowedFd, u64)>) -> io::Result<Self> {
        let (flags, descriptor, offset) = match ring {
            Some((socket, offset)) => (libc::MAP_SHARED, socket.as_raw_fd(), offset as libc::off_t),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        };
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_POPULATE);
        // SAFETY: the kernel picks the address, so no memory that is in use changes.
        match unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, descriptor, offset) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), bytes }),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no borrow of it is left, and the kernel has its own references to the pages.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}

/// One end of a ring of `SIZE` entries, which is a power of two. The kernel sees this end move only
/// when it is published, so that a batch costs one write to the shared cache line.
pub struct Ring<T, const SIZE: u32> {
    mapping: Mapping,
    offsets: libc::xdp_ring_offset,
    /// The next entry that this end reads or writes.
    position: u32,
    entries: PhantomData<T>,
}

impl<T: Copy, const SIZE: u32> Ring<T, SIZE> {
    /// # Safety
    /// `page_offset` and `offsets` must be the kernel's for a new ring of `SIZE` entries of `T`.
    pub unsafe fn map(
        socket: BorrowedFd,
        page_offset: u64,
        offsets: libc::xdp_ring_offset,
    ) -> io::Result<Self> {
        let bytes = offsets.desc as usize + SIZE as usize * size_of::<T>();
        let mapping = Mapping::new(bytes, Some((socket, page_offset)))?;
        Ok(Self { mapping, offsets, position: 0, entries: PhantomData })
    }

    /// Whether the kernel looks at this ring only after a system call.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.word(self.offsets.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// For a consumer: the entries that it has not yet skipped.
    #[inline]
    pub fn entries(&self) -> impl ExactSizeIterator<Item = T> {
        let count = self.word(self.offsets.producer).load(Acquire).wrapping_sub(self.position);
        // SAFETY: the kernel has written these entries, and leaves them alone until they are skipped.
        (0..count).map(|index| unsafe { self.entry(self.position.wrapping_add(index)).read() })
    }

    /// For a consumer: gives so many entries back to the kernel.
    #[inline]
    pub fn skip(&mut self, count: usize) {
        self.position = self.position.wrapping_add(count as u32);
        self.word(self.offsets.consumer).store(self.position, Release);
    }

    /// For a producer, which must have no more than `SIZE` entries in circulation.
    #[inline]
    pub fn push(&mut self, entry: T) {
        // SAFETY: the entry is in the mapping, and the kernel reads it only once it is published.
        unsafe { self.entry(self.position).write(entry) };
        self.position = self.position.wrapping_add(1);
    }

    /// For a producer.
    #[inline]
    pub fn publish(&mut self) {
        self.word(self.offsets.producer).store(self.position, Release);
    }

    /// For a producer: how many entries the kernel has yet to take, at most.
    #[inline]
    pub fn untaken(&self) -> usize {
        self.position.wrapping_sub(self.word(self.offsets.consumer).load(Acquire)) as usize
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel has an aligned word at that offset, and uses it atomically too.
        unsafe { AtomicU32::from_ptr(self.mapping.start.add(offset as usize).cast()) }
    }

    #[inline]
    fn entry(&self, position: u32) -> *mut T {
        let entries = self.mapping.start.wrapping_add(self.offsets.desc as usize).cast::<T>();
        entries.wrapping_add((position % SIZE) as usize)
    }
}
