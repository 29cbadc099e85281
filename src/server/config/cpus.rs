//! How many cores there are, and the CPU of each.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::thread;

use core_affinity::CoreId;

/// As many as an affinity mask holds.
const MAX_CPUS: usize = 1024;

/// The value of `--cpus`: CPUs in the kernel's notation, in the order given.
#[derive(Clone, Debug)]
pub struct CpuList(Vec<usize>);

impl FromStr for CpuList {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
            let (first, last) = ends
                .filter(|&(first, last)| first <= last && last < MAX_CPUS)
                .ok_or("it must be numbers below 1024 and ranges of them, such as 2-5,8")?;
            if cpus.iter().any(|cpu| (first..=last).contains(cpu)) {
                return Err("it names a CPU twice");
            }
            cpus.extend(first..=last);
        }
        Ok(Self(cpus))
    }
}

impl CpuList {
    /// An isolated CPU is outside the process's own mask, so each is tried.
    pub fn take(&self, cores: Option<usize>) -> Result<Vec<usize>, String> {
        let cpus = self.0.get(..cores.unwrap_or(self.0.len()));
        let cpus = cpus.ok_or("-t asks for more cores than --cpus has CPUs")?.to_vec();
        let check =
            move || match cpus.iter().find(|&&id| !core_affinity::set_for_current(CoreId { id })) {
                Some(id) => Err(format!("--cpus: CPU {id} is absent, or outside this cpuset")),
                None => Ok(cpus),
            };
        thread::spawn(check).join().unwrap_or_else(|_| Err("--cpus cannot be tried".into()))
    }
}

pub fn usable() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

pub fn allowed() -> Vec<usize> {
    core_affinity::get_core_ids().into_iter().flatten().map(|cpu| cpu.id).collect()
}

/// The first of those that the process may use, if it has them to itself.
pub fn by_default(cores: usize) -> Option<Vec<usize>> {
    let allowed = allowed();
    // Under a CPU quota, the machine's other containers would pick the same CPUs.
    let has_them_all = usable() >= allowed.len();
    (has_them_all && cores <= allowed.len()).then(|| allowed[..cores].to_vec())
}
