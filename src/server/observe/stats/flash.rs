//! The flash tier's stats, under the names of memcached's extstore.

use super::lines::Lines;
use super::table::StatTable;
use crate::base::counts::StatName;
use crate::store::{FlashCount, Store};

/// They count what never happens here. Exporters expect them.
const ALWAYS_ZERO: [&str; 5] = [
    "get_aborted_extstore",
    "get_oom_extstore",
    "extstore_compact_resc_cold",
    "extstore_compact_resc_old",
    "extstore_compact_lost",
];

pub fn add_rows(store: &Store, table: &mut StatTable) {
    let usage = store.flash_usage();
    FlashCount::ALL.iter().for_each(|&(count, name)| table.counter(name, store.flash_count(count)));
    ALWAYS_ZERO.into_iter().for_each(|name| table.counter(name, 0));
    table.gauge("extstore_pages_free", usage.free_extents);
    table.gauge("extstore_pages_used", usage.used_extents);
    table.gauge(
        StatName::new("extstore_objects_used").metric("flash_items", "Values on flash"),
        usage.items,
    );
    table.gauge(
        StatName::new("extstore_bytes_used").metric("flash_item_bytes", "The size of those values"),
        usage.item_bytes,
    );
    table.gauge(
        StatName::new("extstore_bytes_fragmented")
            .metric("flash_dead_bytes", "The room of dead values on flash"),
        usage.filled_bytes.saturating_sub(usage.item_bytes),
    );
    table.gauge(
        StatName::new("extstore_limit_maxbytes")
            .metric("flash_limit_bytes", "The room in the flash files"),
        usage.limit_bytes,
    );
    table.gauge(
        StatName::new("extstore_io_queue")
            .metric("flash_transfers", "Reads and writes of flash that are under way"),
        usage.transfers,
    );
    let memory = store.usage();
    let fixed_bytes = (memory.item_bytes + memory.index_bytes).saturating_sub(usage.movable_bytes);
    table.gauge(
        StatName::new("extstore_unmovable_bytes")
            .metric("flash_unmovable_bytes", "The memory that flash cannot free"),
        fixed_bytes,
    );
    let percent = 100.0 * fixed_bytes as f64 / store.limit_bytes() as f64;
    table.text("extstore_memory_pressure", format_args!("{percent:.2}"));
}

pub fn report_settings(store: &Store, lines: &mut Lines) {
    let tuning = store.flash_tuning();
    lines.stat("ext_item_size", tuning.item_size);
    lines.stat("ext_item_age", tuning.item_age.unwrap_or(u32::MAX));
    lines.stat("ext_recache_rate", tuning.recache_rate);
    lines.stat("ext_max_frag", format_args!("{:.2}", tuning.max_frag));
    lines.stat("ext_page_size", store.flash_usage().extent_bytes);
}

/// `stats extstore`
pub fn report_extents(store: &Store, lines: &mut Lines) {
    for (number, (generation, live_bytes)) in store.flash_extents().enumerate() {
        lines.stat(format!("{number}:version"), generation);
        lines.stat(format!("{number}:bytes"), live_bytes);
    }
}
