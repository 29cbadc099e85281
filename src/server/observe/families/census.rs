//! Counts items and bytes by family, in a walk over the index.
//!
//! The walk goes by the keys' hashes, so its first part is a random sample of the items. It ends
//! there in a large cache.

use super::table::{FamilyTable, Figure, Figures};
use crate::base::time::UnixTime;
use crate::store::{Scan, Store};

const MAX_ITEMS: usize = 20_000;
/// For an index that is mostly empty.
const MAX_STEPS: usize = 20_000;

/// A walk that is under way.
pub struct Census {
    table: FamilyTable,
    scan: Scan,
    items: usize,
    steps: usize,
}

impl Census {
    /// It adds to the figures that `table` has.
    pub fn new(table: FamilyTable) -> Self {
        Self { table, scan: Scan::default(), items: 0, steps: 0 }
    }

    /// Reads one bucket, and returns whether there is more to do. The thread must have a reader of
    /// the store that is awake.
    pub fn step(&mut self, store: &Store, now: UnixTime) -> bool {
        let Some(items) = self.scan.step(store, now) else { return false };
        for (key, item) in items {
            let figures = self.table.figures_of(key);
            figures[Figure::Items as usize] += 1;
            figures[Figure::Bytes as usize] += item.stored_bytes as u64;
            self.items += 1;
        }
        self.steps += 1;
        self.items < MAX_ITEMS && self.steps < MAX_STEPS
    }

    /// Each family's name and figures, the largest first.
    pub fn finish(self, store: &Store) -> Vec<(String, Figures)> {
        let (mut rows, seen) = (self.table.into_rows(), self.scan.progress(store));
        for (_, figures) in &mut rows {
            for figure in [Figure::Items, Figure::Bytes].map(|it| it as usize) {
                figures[figure] = (figures[figure] as f64 / seen).round() as u64;
            }
        }
        rows
    }
}
