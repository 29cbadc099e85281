//! Spreads the cache's memory over NUMA nodes. Any core reads any shard, so no node is the right one
//! for a page, and a cache that filled one node first would have only that node's bandwidth.

#![allow(unsafe_code)]

use std::path::Path;
use std::{fs, ptr};

use nix::errno::Errno;

const CPUS: &str = "/sys/devices/system/cpu";
const MASK_WORDS: usize = 16;

/// A set of nodes, as the kernel takes it.
#[derive(Clone, Copy, Default)]
pub struct Nodes(pub [libc::c_ulong; MASK_WORDS]);

impl Nodes {
    /// The nodes of these CPUs, if they are several and nobody has chosen a policy, as `numactl` does.
    pub fn to_spread_over(cpus: impl IntoIterator<Item = usize>) -> Option<Self> {
        let nodes = Self::of_cpus(Path::new(CPUS), cpus);
        (nodes.count() > 1 && thread_policy() == Ok(libc::MPOL_DEFAULT)).then_some(nodes)
    }

    fn of_cpus(directory: &Path, cpus: impl IntoIterator<Item = usize>) -> Self {
        let (mut nodes, bits) = (Self::default(), libc::c_ulong::BITS as usize);
        let entries =
            cpus.into_iter().flat_map(|cpu| fs::read_dir(directory.join(format!("cpu{cpu}"))));
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
        for node in entries.flatten().flatten().filter_map::<usize, _>(number) {
            nodes.0.get_mut(node / bits).into_iter().for_each(|word| *word |= 1 << (node % bits));
        }
        nodes
    }

    fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Interleaves the pages that this thread gets during `allocate`, such as those of a file on tmpfs.
    pub fn interleave_during<T>(&self, allocate: impl FnOnce() -> T) -> T {
        // A failure only costs speed.
        let _ = set_thread_policy(libc::MPOL_INTERLEAVE, &self.0);
        let result = allocate();
        let _ = set_thread_policy(libc::MPOL_DEFAULT, &[]);
        result
    }
}

fn thread_policy() -> nix::Result<libc::c_int> {
    let (mut policy, none) = (0, ptr::null_mut::<u8>());
    // SAFETY: the kernel writes only the one `int`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, 0, none, 0)
    })?;
    Ok(policy)
}

fn set_thread_policy(policy: libc::c_int, mask: &[libc::c_ulong]) -> nix::Result<()> {
    let bits = 8 * size_of_val(mask) + 1;
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, policy, mask.as_ptr(), bits) })
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_of_the_given_cpus_count() {
        let directory = tempfile::tempdir().unwrap();
        for path in ["cpu0/node0", "cpu0/cache", "cpu1/node0", "cpu2/node3", "cpu3/node99999"] {
            fs::create_dir_all(directory.path().join(path)).unwrap();
        }
        let mask = |cpus: &[usize]| Nodes::of_cpus(directory.path(), cpus.iter().copied()).0[0];
        assert_eq!([mask(&[0, 1]), mask(&[1, 2, 3, 4])], [0b1, 0b1001]);
    }

    #[test]
    fn a_thread_interleaves_only_while_it_allocates() {
        let (before, nodes) = (thread_policy(), Nodes::of_cpus(Path::new(CPUS), [0]));
        assert_eq!(before, Ok(libc::MPOL_DEFAULT), "this needs NUMA in the kernel, and no policy");
        assert_eq!(nodes.interleave_during(thread_policy), Ok(libc::MPOL_INTERLEAVE));
        assert_eq!(thread_policy(), before);
    }
}
