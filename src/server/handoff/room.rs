//! How much more memory a file on tmpfs can take.
//!
//! A tmpfs may be larger than that. Filling it would have the kernel kill a process, perhaps the one
//! that is serving.

use std::fs;
use std::path::Path;

/// The least of what the machine has available, and of what each enclosing cgroup allows.
pub fn free_memory_bytes() -> Option<u64> {
    let machine = number_after(Path::new("/proc/meminfo"), "MemAvailable:").map(|kb| kb << 10);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
    let groups = own.into_iter().flat_map(|own| Path::new(own).ancestors());
    groups
        .filter_map(|group| room_in(&Path::new("/sys/fs/cgroup").join(group)))
        .chain(machine)
        .min()
}

/// `None` if it has no limit. The kernel can drop the pages of files on disk.
fn room_in(group: &Path) -> Option<u64> {
    let limit = number_after(&group.join("memory.max"), "")?;
    let used = number_after(&group.join("memory.current"), "")?;
    let cached = ["active_file ", "inactive_file "]
        .map(|name| number_after(&group.join("memory.stat"), name).unwrap_or(0));
    Some((limit + cached.iter().sum::<u64>()).saturating_sub(used))
}

fn number_after(path: &Path, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_room_up_to_its_limit_and_for_its_cached_files() {
        let group = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(group.path().join(name), text).unwrap();
        write("memory.current", "900\n");
        write("memory.stat", "shmem 800\ninactive_file 20\nactive_file 3\n");
        write("memory.max", "max\n");
        assert_eq!(room_in(group.path()), None);
        write("memory.max", "1000\n");
        assert_eq!(room_in(group.path()), Some(123));
    }
}
