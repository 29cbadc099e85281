//! The commands that walk over all items, a bucket at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::executor::{Executor, listed};
use crate::protocol::{Dump, Listing, Reply, Request, encode};
use crate::server::config::CommandSettings;
use crate::store::{Class, Scan, ScanPosition, Store};

const SIZE_STEP_BYTES: usize = 32;
/// Roughly what a bucket costs, as bytes copied.
const STEP_COST_BYTES: usize = 4 << 10;

/// How far one dump has come.
pub struct DumpCursor {
    scan: Scan,
    /// How many more it may list.
    room: usize,
    sizes: BTreeMap<usize, u64>,
}

/// What of a [`DumpCursor`] must move with its connection in a takeover.
#[derive(Serialize, Deserialize)]
pub struct DumpProgress {
    position: ScanPosition,
    room: usize,
    sizes: BTreeMap<usize, u64>,
}

impl DumpProgress {
    /// It may then list a key twice, but leaves none out.
    pub fn restart(&mut self) {
        (self.position, self.sizes) = Default::default();
    }
}

impl From<DumpProgress> for DumpCursor {
    fn from(DumpProgress { position, room, sizes }: DumpProgress) -> Self {
        Self { scan: Scan::at(position), room, sizes }
    }
}

impl DumpCursor {
    pub fn into_progress(self) -> DumpProgress {
        DumpProgress { position: self.scan.position, room: self.room, sizes: self.sizes }
    }

    pub fn start(dump: Dump, request: &Request, store: &Store, out: &mut Vec<u8>) -> Self {
        if matches!(dump.listing, Listing::Metadata | Listing::Gets) {
            encode(request, &Reply::Ok, out);
        }
        // Tools ask for each class in turn, and most are empty.
        let mut classes = Class::all().filter(|&class| is_chosen(dump, class));
        let has_any = classes.any(|class| store.class_usage(class).items > 0);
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
        (store, settings): (&Store, &CommandSettings),
        out: &mut Vec<u8>,
    ) -> bool {
        executor.charge(STEP_COST_BYTES);
        let now = executor.now();
        let Some(items) = self.scan.step(store, now).filter(|_| self.room > 0) else {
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
                encode(request, &Reply::Listed(listed(key, &item, settings, now)), out);
            }
        }
        true
    }
}

fn is_chosen(dump: Dump, class: Class) -> bool {
    dump.classes >> class.number() & 1 != 0
}
