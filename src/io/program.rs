//! Takes the code that only the start needs out of the process's resident memory.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use nix::unistd::{SysconfVar, sysconf};

/// Parsing flags and files touches megabytes of the program that serving never does. The pages stay in
/// the page cache, so those still in use come back with no I/O.
pub fn unmap_start_up_code() {
    // SAFETY: the callback has the signature that this asks for, and needs no data.
    unsafe { libc::dl_iterate_phdr(Some(unmap_read_only_segments), ptr::null_mut()) };
}

unsafe extern "C" fn unmap_read_only_segments(
    object: *mut libc::dl_phdr_info,
    _: usize,
    _: *mut c_void,
) -> c_int {
    /// The first object is the program itself, and the libraries are left alone.
    const STOP: c_int = 1;

    let Ok(Some(page_bytes @ 1..)) = sysconf(SysconfVar::PAGE_SIZE) else { return STOP };
    let page_bytes = page_bytes as usize;
    // SAFETY: the loader passes a valid description, which points to that many headers.
    let (base, headers) = unsafe {
        let object = &*object;
        (object.dlpi_addr, slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
    };
    for header in headers {
        let start = base.wrapping_add(header.p_vaddr) as usize;
        let end = (start + header.p_filesz as usize) / page_bytes * page_bytes;
        let start = start.next_multiple_of(page_bytes);
        if header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0 && start < end {
            // SAFETY: these whole pages are never written, so they come back from the file as they are.
            unsafe { libc::madvise(start as *mut c_void, end - start, libc::MADV_DONTNEED) };
        }
    }
    STOP
}
