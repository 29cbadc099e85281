//! The mapping, seen as a slice of atomic words.
//!
//! Readers race with writers by design. Every access is a 64-bit atomic, so a
//! race can give a stale word but never undefined behaviour.

#![allow(unsafe_code)]

use std::fs::File;
use std::marker::PhantomData;
use std::ops::{Add, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, ptr, slice};

use parking_lot::Mutex;

use super::page_sizes::PageSizes;

pub const WORD_BYTES: usize = 8;
pub const LINE_WORDS: usize = 8;

/// From here on, a string instruction is worth the time that it takes to start.
#[cfg(target_arch = "x86_64")]
const BULK_WORDS: usize = 128;

const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;
const MADV_COLLAPSE: libc::c_int = 25;

/// The little-endian bytes of one word.
pub type Word = [u8; WORD_BYTES];

/// A place in the mapping, counted in words. The header is at 0, so a stored
/// offset of 0 means "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offset(pub usize);

impl Offset {
    pub const BITS: u32 = 37;

    #[inline]
    pub fn from_stored(stored: u64) -> Option<Self> {
        (stored != 0).then_some(Self(stored as usize))
    }

    #[inline]
    pub fn stored(offset: Option<Self>) -> u64 {
        offset.map_or(0, |offset| offset.0 as u64)
    }
}

impl Add<usize> for Offset {
    type Output = Self;

    #[inline]
    fn add(self, words: usize) -> Self {
        Self(self.0 + words)
    }
}

/// Owns the memory, or this process's view of a file.
pub struct Mapping {
    reserved: *mut libc::c_void,
    reserved_bytes: usize,
    start: *const AtomicU64,
    words: usize,
    pub page_sizes: PageSizes,
    /// Held while a discard covers memory that its caller does not own.
    discarding: Mutex<()>,
}

// SAFETY: the memory belongs to no thread and is reached only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn anonymous(bytes: usize, page_sizes: PageSizes) -> io::Result<Self> {
        let mapping = Self::reserve(bytes, page_sizes.fault_bytes(), READ_WRITE, page_sizes)?;
        mapping.choose_page_size();
        Ok(mapping)
    }

    /// The file's blocks must be allocated, and stay so. Otherwise an access ends the process.
    pub fn of_file(file: &File, bytes: usize, page_sizes: PageSizes) -> io::Result<Self> {
        // On hugetlbfs, a block is a huge page, and only whole ones can be mapped.
        let block_bytes = file.metadata()?.blksize() as usize;
        let mapped_bytes = bytes.next_multiple_of(block_bytes);
        let alignment = block_bytes.max(page_sizes.fault_bytes());
        let mut mapping = Self::reserve(mapped_bytes, alignment, libc::PROT_NONE, page_sizes)?;
        mapping.words = bytes / WORD_BYTES;
        let (start, flags) = (mapping.start.cast_mut().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces only a part of the new reservation, which nothing has borrowed.
        let mapped =
            unsafe { libc::mmap(start, mapped_bytes, READ_WRITE, flags, file.as_raw_fd(), 0) };
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        mapping.choose_page_size();
        Ok(mapping)
    }

    fn reserve(
        bytes: usize,
        alignment: usize,
        protection: libc::c_int,
        page_sizes: PageSizes,
    ) -> io::Result<Self> {
        let (reserved_bytes, flags) = (bytes + alignment, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let reserved =
            unsafe { libc::mmap(ptr::null_mut(), reserved_bytes, protection, flags, -1, 0) };
        if reserved == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let start = reserved.map_addr(|address| address.next_multiple_of(alignment));
        Ok(Self {
            reserved,
            reserved_bytes,
            start: start.cast(),
            words: bytes / WORD_BYTES,
            page_sizes,
            discarding: Mutex::new(()),
        })
    }

    fn choose_page_size(&self) {
        let is_huge = self.page_sizes.uses_huge_pages();
        let advice = if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // It fails where huge pages are off, which only costs speed.
        let _ = self.advise(0..self.bytes(), advice);
    }

    pub fn bytes(&self) -> usize {
        self.words * WORD_BYTES
    }

    /// Maps a part of a file ahead of its use, as a huge page if the kernel can
    /// make one. That works even on a tmpfs that was mounted without them.
    pub fn map_ahead(&self, bytes: Range<usize>) {
        let is_huge =
            self.page_sizes.uses_huge_pages() && bytes.len() >= self.page_sizes.huge_bytes;
        if !is_huge || self.advise(bytes.clone(), MADV_COLLAPSE).is_err() {
            let _ = self.advise(bytes, libc::MADV_POPULATE_READ);
        }
    }

    fn advise(&self, bytes: Range<usize>, advice: libc::c_int) -> nix::Result<()> {
        let start = self.start.cast_mut().wrapping_byte_add(bytes.start).cast();
        // SAFETY: no advice given here changes any contents.
        nix::errno::Errno::result(unsafe { libc::madvise(start, bytes.len(), advice) }).map(drop)
    }

    /// Has the kernel back this byte. It changes nothing, even if the byte is in use.
    pub fn touch(&self, byte: usize) {
        let word = &self.memory().0[byte / WORD_BYTES];
        // The compiler would turn a write that it knows to be idle into a load.
        word.fetch_or(std::hint::black_box(0), Relaxed);
    }

    /// Lets the kernel take back an aligned block of the caller's, which may then read as zero. If a
    /// kernel page holds several such blocks, it goes only when `is_free` says so of them all.
    ///
    /// Whoever takes a free block must first make `is_free` false, and then call [`Self::await_discard`].
    pub fn discard(&self, block: Offset, block_words: usize, is_free: impl Fn(Offset) -> bool) {
        let bytes =
            self.page_sizes.round_out(block.0 * WORD_BYTES..(block.0 + block_words) * WORD_BYTES);
        let (start, count) = (Offset(bytes.start / WORD_BYTES), bytes.len() / WORD_BYTES);
        let Some(words) = self.memory().try_words(start, count) else { return };
        let _discarding = (count > block_words).then(|| self.discarding.lock());
        if (0..count).step_by(block_words).all(|offset| is_free(start + offset)) {
            // SAFETY: exactly these words are zeroed, and atomics may change at any time.
            unsafe {
                libc::madvise(words.as_ptr().cast_mut().cast(), bytes.len(), libc::MADV_DONTNEED)
            };
        }
    }

    /// Waits for any discard that still took the caller's new block for free.
    #[inline]
    pub fn await_discard(&self, block_words: usize) {
        if self.page_sizes.base_bytes > block_words * WORD_BYTES {
            drop(self.discarding.lock());
        }
    }

    /// Has new pages come from the NUMA nodes of this mask in turn.
    pub fn interleave(&self, mask: &[libc::c_ulong]) -> io::Result<()> {
        let (policy, bits) = (libc::MPOL_INTERLEAVE, 8 * size_of_val(mask) + 1);
        // SAFETY: a policy changes no contents. The kernel reads one bit fewer than it is told.
        let result = unsafe {
            libc::syscall(libc::SYS_mbind, self.start, self.bytes(), policy, mask.as_ptr(), bits, 0)
        };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    }

    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping, and locking changes no contents.
        let result = unsafe { libc::mlock(self.start.cast(), self.bytes()) };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    }

    #[inline]
    pub fn memory(&self) -> Memory<'_> {
        // SAFETY: the range is aligned, initialised, and mapped until `self` drops.
        Memory(unsafe { slice::from_raw_parts(self.start, self.words) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` gave, and every borrow of it has ended.
        unsafe { libc::munmap(self.reserved, self.reserved_bytes) };
    }
}

/// A view of the whole mapping.
#[derive(Clone, Copy)]
pub struct Memory<'m>(&'m [AtomicU64]);

impl<'m> Memory<'m> {
    /// `None` if out of bounds, as an offset that was read in a race may be.
    #[inline]
    pub fn try_words(self, at: Offset, count: usize) -> Option<&'m [AtomicU64]> {
        self.0.get(at.0..)?.get(..count)
    }

    /// Panics if out of bounds, so the offset must not come from a racy read.
    #[inline]
    pub fn words(self, at: Offset, count: usize) -> &'m [AtomicU64] {
        &self.0[at.0..][..count]
    }

    #[inline]
    pub fn load(self, at: Offset) -> u64 {
        self.0[at.0].load(Relaxed)
    }

    #[inline]
    pub fn store(self, at: Offset, word: u64) {
        self.0[at.0].store(word, Relaxed);
    }

    #[inline]
    pub fn record<F: Field>(self, at: Offset) -> Record<'m, F> {
        Record(self.words(at, F::WORDS), PhantomData)
    }

    /// Starts loading a cache line. Any offset is allowed.
    #[inline]
    pub fn prefetch(self, at: Offset) {
        let address = self.0.as_ptr().wrapping_add(at.0);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
        }
    }
}

/// Fills `out` from `source`, as far as both go.
#[inline]
pub fn load_words(source: &[AtomicU64], out: &mut [Word]) {
    #[cfg(target_arch = "x86_64")]
    if let count @ BULK_WORDS.. = source.len().min(out.len()) {
        // SAFETY: both have that many words, and `out` is ours alone.
        return unsafe { move_words(source.as_ptr().cast(), out.as_mut_ptr(), count) };
    }
    for (word, source) in out.iter_mut().zip(source) {
        *word = source.load(Relaxed).to_le_bytes();
    }
}

/// Fills `target` from `words`, as far as both go.
#[inline]
pub fn store_words(target: &[AtomicU64], words: &[Word]) {
    #[cfg(target_arch = "x86_64")]
    if let count @ BULK_WORDS.. = target.len().min(words.len()) {
        // SAFETY: both have that many words, and atomics may change behind a shared borrow.
        return unsafe { move_words(words.as_ptr(), target.as_ptr().cast_mut().cast(), count) };
    }
    for (target, word) in target.iter().zip(words) {
        target.store(u64::from_le_bytes(*word), Relaxed);
    }
}

/// The compiler moves atomics one at a time. A string instruction moves whole cache lines, and
/// still tears no aligned word, so it does what relaxed loads and stores would.
///
/// # Safety
///
/// `count` words must be readable at `from` and writable at `to`, and must not overlap.
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn move_words(from: *const Word, to: *mut Word, count: usize) {
    // SAFETY: it touches just those words, since Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsq",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") count => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Names the words of a [`Record`].
pub trait Field: Copy {
    const WORDS: usize;

    fn index(self) -> usize;
}

/// A struct of words in the mapping.
#[derive(Clone, Copy)]
pub struct Record<'m, F>(&'m [AtomicU64], PhantomData<F>);

impl<'m, F: Field> Record<'m, F> {
    #[inline]
    pub fn atomic(self, field: F) -> &'m AtomicU64 {
        &self.0[field.index()]
    }

    #[inline]
    pub fn get(self, field: F) -> u64 {
        self.atomic(field).load(Relaxed)
    }

    #[inline]
    pub fn set(self, field: F, value: u64) {
        self.atomic(field).store(value, Relaxed);
    }

    pub fn clear_all_but(self, kept: &[F]) {
        let cleared =
            (0..F::WORDS).filter(|&index| kept.iter().all(|field| field.index() != index));
        cleared.for_each(|index| self.0[index].store(0, Relaxed));
    }

    /// Not one atomic step: the field must have a single writer.
    #[inline]
    pub fn add(self, field: F, amount: usize) {
        self.set(field, self.get(field) + amount as u64);
    }

    /// Not one atomic step: the field must have a single writer.
    #[inline]
    pub fn subtract(self, field: F, amount: usize) {
        self.set(field, self.get(field) - amount as u64);
    }
}
