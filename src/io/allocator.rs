//! Keeps the memory allocator from holding on to freed buffers.

/// Left to itself, glibc keeps freed buffers of any size that it has seen, in an arena for each
/// thread, so a burst of large values would hold memory outside `-m` for good. This gives it only
/// as many arenas as `spare_bytes` allows. Call it before the cores start.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn limit_heap(spare_bytes: usize, threads: usize) -> std::io::Result<()> {
    use std::{thread, time::Duration};

    const TRIM_INTERVAL: Duration = Duration::from_secs(5);
    /// An arena's holes are of no use to the others, and come to about this much.
    const BYTES_PER_ARENA: usize = 1 << 20;
    /// A small cache's pools cannot keep the buffers of 1 MB values. The heap keeps a few for all cores,
    /// or each request would pay a page fault for every 4 KB.
    const REUSED_BYTES: i32 = 4 << 20;

    let arenas = (spare_bytes / BYTES_PER_ARENA).clamp(1, 2 * threads + 8);
    // SAFETY: these only set the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, arenas as i32);
        libc::mallopt(libc::M_MMAP_THRESHOLD, REUSED_BYTES / 2);
        // No larger, because `malloc_trim` never shortens the heap of another thread than the main one.
        libc::mallopt(libc::M_TRIM_THRESHOLD, REUSED_BYTES);
    }
    // They cover only the end of a heap, and not the holes between buffers in use.
    let trim_holes = || {
        loop {
            thread::sleep(TRIM_INTERVAL);
            // SAFETY: it discards only the pages of free chunks, under the allocator's locks.
            unsafe { libc::malloc_trim(0) };
        }
    };
    thread::Builder::new().name("trim".into()).spawn(trim_holes).map(drop)
}

#[cfg(not(target_env = "gnu"))]
pub fn limit_heap(_spare_bytes: usize, _threads: usize) -> std::io::Result<()> {
    Ok(())
}
