//! The commands that walk over all items, a bucket at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::executor::{Executor, listed};
use crate::protocol::{Dump, Listing, Reply, Request, encode};
use crate::store::{Class, Scan, ScanPosition};

const SIZE_STEP_BYTES: usize = 32;
/// Roughly what a bucket costs, as bytes copied.
const STEP_COST_BYTES: usize = 4 << 10;

pub struct Walk {
    scan: Scan,
    /// How many more it may list.
    room: usize,
    sizes: BTreeMap<usize, u64>,
}

/// What of a walk must move with its connection.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    position: ScanPosition,
    room: usize,
    sizes: BTreeMap<usize, u64>,
}

impl From<Progress> for Walk {
    fn from(Progress { position, room, sizes }: Progress) -> Self {
        Self { scan: Scan::at(position), room, sizes }
    }
}

impl Walk {
    pub fn into_progress(self) -> Progress {
        Progress { position: self.scan.position, room: self.room, sizes: self.sizes }
    }

    pub fn start(dump: Dump, request: &Request, executor: &Executor, out: &mut Vec<u8>) -> Self {
        if matches!(dump.listing, Listing::Metadata | Listing::Gets) {
            encode(request, &Reply::Ok, out);
        }
        // Tools ask for each class in turn, and most are empty.
        let mut classes = Class::all().filter(|&class| is_chosen(dump, class));
        let has_any = classes.any(|class| executor.shared.store.class_usage(class).items > 0);
        let limit = dump.limit.map_or(usize::MAX, |limit| limit.get() as usize);
        Self {
            scan: Scan::default(),
            room: if has_any { limit } else { 0 },
            sizes: BTreeMap::new(),
        }
    }

    /// Returns whether there is more to do.
    pub fn step(
        &mut self,
        dump: Dump,
        request: &Request,
        executor: &mut Executor,
        out: &mut Vec<u8>,
    ) -> bool {
        executor.charge(STEP_COST_BYTES);
        let (shared, now) = (executor.shared, executor.now());
        let Some(items) = self.scan.step(&shared.store, now).filter(|_| self.room > 0) else {
            for (bytes, count) in &self.sizes {
                encode(
                    request,
                    &Reply::Stat { name: &bytes.to_string(), value: &count.to_string() },
                    out,
                );
            }
            encode(request, &Reply::End, out);
            return false;
        };
        for (key, item) in items.filter(|(_, item)| is_chosen(dump, item.class())).take(self.room) {
            self.room -= 1;
            if dump.listing == Listing::Sizes {
                *self
                    .sizes
                    .entry(item.stored_bytes.next_multiple_of(SIZE_STEP_BYTES))
                    .or_default() += 1;
            } else {
                encode(request, &Reply::Listed(listed(key, &item, &shared.settings, now)), out);
            }
        }
        true
    }
}

fn is_chosen(dump: Dump, class: Class) -> bool {
    dump.classes >> class.number() & 1 != 0
}
