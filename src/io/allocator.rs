//! Keeps the memory allocator from holding on to freed buffers.

/// Left to itself, glibc keeps freed buffers of any size that it has seen, so
/// a burst of large values would hold memory outside `-m` for good.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn return_large_buffers_to_kernel() -> std::io::Result<()> {
    use std::{thread, time::Duration};

    const TRIM_INTERVAL: Duration = Duration::from_secs(5);

    // SAFETY: these only set two of the allocator's thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        // Small, because `malloc_trim` never shortens the heap of another thread than the main one.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10);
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
pub fn return_large_buffers_to_kernel() -> std::io::Result<()> {
    Ok(())
}
