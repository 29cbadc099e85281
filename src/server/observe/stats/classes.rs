//! `stats items` and `stats slabs`: each size class, over all shards.

use super::lines::Lines;
use crate::server::observe::counters::ClassCounter;
use crate::server::observe::telemetry::Telemetry;
use crate::store::{Class, ClassUsage, PAGE_BYTES, Store};

pub fn class_total(telemetry: &Telemetry, class: Class, counter: ClassCounter) -> u64 {
    telemetry.cores.iter().map(|core| core.counters.get_in(class, counter)).sum()
}

pub fn report_items(store: &Store, lines: &mut Lines) {
    for (class, usage) in classes(store, lines, |usage| usage.items > 0) {
        let name = |field: &str| format!("items:{}:{field}", class.number());
        lines.stat(name("number"), usage.items);
        lines.stat(name("age"), usage.longest_idle_seconds);
        lines.stat(name("mem_requested"), usage.item_bytes);
        lines.count(name("evicted"), usage.evictions);
        lines.stat(name("evicted_time"), usage.evicted_idle_seconds);
        lines.count(name("outofmemory"), usage.out_of_memory);
        lines.count(name("reclaimed"), usage.reclaimed);
        lines.count(name("expired_unfetched"), usage.reclaimed_unfetched);
        lines.count(name("evicted_unfetched"), usage.evicted_unfetched);
    }
}

pub fn report_slabs(store: &Store, telemetry: &Telemetry, lines: &mut Lines) {
    let classes = classes(store, lines, |usage| usage.pages > 0);
    for (class, usage) in &classes {
        let name = |field: &str| format!("{}:{field}", class.number());
        let chunks = usage.pages * class.chunks_per_page() as u64;
        lines.stat(name("chunk_size"), class.chunk_bytes());
        lines.stat(name("chunks_per_page"), class.chunks_per_page());
        lines.stat(name("total_pages"), usage.pages);
        lines.stat(name("total_chunks"), chunks);
        lines.stat(name("used_chunks"), chunks.saturating_sub(usage.free_chunks));
        lines.stat(name("free_chunks"), usage.free_chunks);
        for &(counter, field) in ClassCounter::ALL {
            lines.count(name(field.stat), class_total(telemetry, *class, counter));
        }
    }
    lines.stat("active_slabs", classes.len());
    let pages: u64 = classes.iter().map(|(_, usage)| usage.pages).sum();
    lines.stat("total_malloced", pages * PAGE_BYTES as u64);
}

/// A reset covers the classes that are not shown too.
fn classes(
    store: &Store,
    lines: &Lines,
    is_shown: fn(&ClassUsage) -> bool,
) -> Vec<(Class, ClassUsage)> {
    let all = Class::all().map(|class| (class, store.class_usage(class)));
    all.filter(|(_, usage)| is_shown(usage) || matches!(lines, Lines::Resetting(_))).collect()
}
