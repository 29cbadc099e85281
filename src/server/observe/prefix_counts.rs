//! `stats detail`: counts by key prefix, kept by each core while they are on.

use std::collections::BTreeMap;
use std::fmt::Write;

use parking_lot::Mutex;

use crate::protocol::printable;

/// On each core. Later prefixes are not counted.
const MAX_PREFIXES: usize = 4096;

/// What a request did with its key.
#[derive(Clone, Copy)]
pub enum KeyUse {
    Miss,
    Hit,
    Set,
    Delete,
}

/// By [`KeyUse`].
type Counts = [u64; 4];

/// One core's counts for `stats detail`.
#[derive(Default)]
pub struct PrefixCounts(Mutex<BTreeMap<Vec<u8>, Counts>>);

impl PrefixCounts {
    #[cold]
    pub fn count(&self, key: &[u8], delimiter: u8, what: KeyUse) {
        let Some(end) = memchr::memchr(delimiter, key) else { return };
        let mut prefixes = self.0.lock();
        if let Some(counts) = prefixes.get_mut(&key[..end]) {
            counts[what as usize] += 1;
        } else if prefixes.len() < MAX_PREFIXES {
            prefixes.entry(key[..end].to_vec()).or_default()[what as usize] = 1;
        }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

pub fn dump<'a>(cores: impl Iterator<Item = &'a PrefixCounts>) -> String {
    let mut totals = BTreeMap::<_, Counts>::new();
    for (prefix, counts) in cores.flat_map(|core| core.0.lock().clone()) {
        let total = totals.entry(prefix).or_default();
        total.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    let mut lines = String::new();
    for (prefix, [misses, hits, sets, deletes]) in totals {
        let (prefix, gets) = (printable(&prefix), misses + hits);
        let _ = write!(lines, "PREFIX {prefix} get {gets} hit {hits} set {sets} del {deletes}\r\n");
    }
    lines
}
