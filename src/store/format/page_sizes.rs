//! The sizes of the kernel's pages, which differ among Arm kernels, and what follows from them.

use std::fs;
use std::ops::Range;

use nix::unistd::{SysconfVar, sysconf};

/// With 64 KiB pages, a huge page has 512 MiB. One write would make all of that resident, and stall
/// its core while the kernel clears it.
const MAX_HUGE_PAGE_BYTES: usize = 2 << 20;
/// Taking the size for too large is the safe mistake, since it only gives less memory back.
const MAX_BASE_PAGE_BYTES: usize = 64 << 10;
const HUGE_PAGE_SIZE_FILE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

/// The sizes of an ordinary page and of a transparent huge page.
#[derive(Clone, Copy, Debug)]
pub struct PageSizes {
    pub base_bytes: usize,
    pub huge_bytes: usize,
}

impl PageSizes {
    pub fn of_kernel() -> Self {
        let base_bytes = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
        let usual = Self::with_base(base_bytes.map_or(MAX_BASE_PAGE_BYTES, |bytes| bytes as usize));
        let stated = fs::read_to_string(HUGE_PAGE_SIZE_FILE).ok();
        let stated = stated.and_then(|text| text.trim().parse().ok());
        let stated = stated.filter(|&bytes: &usize| bytes.is_power_of_two());
        Self { huge_bytes: stated.unwrap_or(usual.huge_bytes), ..usual }
    }

    /// On x86-64 and Arm, a huge page is what one page of 8-byte entries maps.
    pub fn with_base(base_bytes: usize) -> Self {
        Self { base_bytes, huge_bytes: base_bytes * (base_bytes / size_of::<u64>()) }
    }

    pub fn uses_huge_pages(self) -> bool {
        self.huge_bytes <= MAX_HUGE_PAGE_BYTES
    }

    /// How much one page fault makes resident, which is also the mapping's alignment.
    pub fn fault_bytes(self) -> usize {
        if self.uses_huge_pages() { self.huge_bytes } else { self.base_bytes }
    }

    /// The whole base pages that hold these bytes.
    pub fn round_out(self, bytes: Range<usize>) -> Range<usize> {
        bytes.start - bytes.start % self.base_bytes..bytes.end.next_multiple_of(self.base_bytes)
    }
}
