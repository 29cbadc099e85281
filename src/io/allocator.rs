//! Keeps the memory allocator from holding on to freed buffers.

/// Left to itself, glibc keeps freed buffers of any size that it has seen, in an arena for each
/// thread, so a burst of large values would hold memory outside `-m` for good. This has it keep about
/// `spare_bytes` in all. Call it before the cores start.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn limit_heap(spare_bytes: usize, threads: usize) -> std::io::Result<()> {
    use std::{thread, time::Duration};

    const TRIM_INTERVAL: Duration = Duration::from_secs(5);
    /// An arena's holes are of no use to the others, and come to about this much.
    const BYTES_PER_ARENA: usize = 1 << 20;
    const MAX_MMAP_THRESHOLD: usize = 1 << 20;
    const MAX_TRIM_THRESHOLD: usize = 2 << 20;

    let arenas = (spare_bytes / BYTES_PER_ARENA).clamp(1, 2 * threads + 8);
    // SAFETY: these only set the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, arenas as i32);
        libc::mallopt(libc::M_MMAP_THRESHOLD, spare_bytes.min(MAX_MMAP_THRESHOLD) as i32);
        // Small, because `malloc_trim` never shortens the heap of another thread than the main one.
        libc::mallopt(
            libc::M_TRIM_THRESHOLD,
            (spare_bytes / arenas).min(MAX_TRIM_THRESHOLD) as i32,
        );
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
