//! The rows of plain `stats`. A number that is not a count of one core's events is added here.

use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use super::classes::class_total;
use super::sources::{Listening, StatSources};
use super::table::StatTable;
use super::{flash, pipeline, router};
use crate::base::counts::StatName;
use crate::base::time::UnixTime;
use crate::io::xdp::Xdp;
use crate::protocol::MEMCACHED_VERSION;
use crate::server::mailbox::Mailbox;
use crate::server::observe::counters::{ClassCounter, Counter};
use crate::server::observe::telemetry::Telemetry;
use crate::server::roles::Role;
use crate::store::{Class, Store};

impl StatSources {
    /// The counts are as if there had been no `stats reset`.
    pub fn table(&self, now: UnixTime) -> StatTable {
        let mut table = StatTable::default();
        self.add_process(now, &mut table);
        self.add_connections(&mut table);
        add_counters(self.telemetry, &mut table);
        self.listening.xdp.iter().for_each(|xdp| add_xdp(xdp, &mut table));
        match self.role {
            // A router learns from this row that the server gives leases for guarded fills.
            Role::Cache => {
                let templates = self.coverage.snapshot().template_count()
                    + self.pipeline.map_or(0, |host| host.pipelines.template_count());
                table.gauge(
                    "guarded_families",
                    self.settings.commands.guarded_prefixes.len() + templates,
                );
            }
            Role::Router(role) => router::add_rows(role, now, &mut table),
        }
        self.pipeline.inspect(|host| pipeline::add_rows(&host.pipelines, &mut table));
        add_store(self.store, &mut table);
        if self.store.has_flash() {
            flash::add_rows(self.store, &mut table);
        }
        table
    }

    fn add_process(&self, now: UnixTime, table: &mut StatTable) {
        table.gauge("pid", std::process::id());
        table.gauge(
            StatName::new("uptime").metric("uptime_seconds", "Time since the process started"),
            now.0 - self.clock.started().seconds().0,
        );
        table.gauge("time", now.0);
        table.text("version", MEMCACHED_VERSION);
        table.text("lookaside_version", env!("CARGO_PKG_VERSION"));
        // A router learns from this row that the server takes `why`, and the origin of a delete.
        table.gauge("explains", 1);
        table.gauge("started_warm", self.telemetry.has_started_warm.load(Relaxed));
        table.gauge("pointer_size", usize::BITS);
        if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
            table.text("rusage_user", seconds(usage.user_time()));
            table.text("rusage_system", seconds(usage.system_time()));
        }
        table.gauge("threads", self.settings.cores);
    }

    fn add_connections(&self, table: &mut StatTable) {
        let Listening { listeners, udp_ports, .. } = &self.listening;
        if !udp_ports.is_empty() {
            table.text("udp_ports", Vec::from_iter(udp_ports.iter().map(u16::to_string)).join(","));
        }
        let open = self.mailboxes.open_connections();
        table.gauge(
            StatName::new("max_connections").metric("connections_limit", "The limit of -c"),
            self.settings.worker.max_connections,
        );
        table.gauge(
            StatName::new("curr_connections").metric("connections", "Open connections of clients"),
            open,
        );
        table.gauge("connection_structures", open + listeners.len());
        let by_core = self.mailboxes.all().iter().map(Mailbox::open_connections);
        table.gauge("busiest_core_connections", by_core.max().unwrap_or(0));
        table.gauge("accepting_conns", self.telemetry.is_accepting.load(Relaxed));
        table.gauge("log_watchers", self.telemetry.watchers.count());
        if let Some(certificates) = self.certificates {
            table.gauge("time_since_server_cert_refresh", certificates.age().as_secs());
        }
    }
}

fn add_counters(telemetry: &Telemetry, table: &mut StatTable) {
    let total =
        |counter| telemetry.cores.iter().map(|core| core.counters.get(counter)).sum::<u64>();
    let of_classes =
        |counter| Class::all().map(|class| class_total(telemetry, class, counter)).sum::<u64>();
    table.counter("cmd_get", of_classes(ClassCounter::GetHits) + total(Counter::GetMisses));
    table.counter("cmd_touch", of_classes(ClassCounter::TouchHits) + total(Counter::TouchMisses));
    ClassCounter::ALL.iter().for_each(|&(counter, name)| table.counter(name, of_classes(counter)));
    Counter::ALL.iter().for_each(|&(counter, name)| table.counter(name, total(counter)));
}

fn add_xdp(xdp: &Xdp, table: &mut StatTable) {
    let frames = xdp.totals();
    table.text("xdp_mode", xdp.mode());
    table.counter(
        StatName::new("xdp_received_frames")
            .metric("xdp_received_frames_total", "Frames that were read from AF_XDP"),
        frames.received,
    );
    table.counter(
        StatName::new("xdp_sent_frames")
            .metric("xdp_sent_frames_total", "Frames that were given to AF_XDP to send"),
        frames.sent,
    );
    table.counter(
        StatName::new("xdp_dropped_frames")
            .metric("xdp_dropped_frames_total", "Frames that were damaged, or found no room"),
        frames.dropped,
    );
}

fn add_store(store: &Store, table: &mut StatTable) {
    let usage = store.usage();
    table.counter("hold_off_overflows", usage.hold_off_overflows);
    table.counter("slabs_moved", usage.pages_moved);
    table.counter(
        StatName::new("evictions")
            .metric("evictions_total", "Live items that were removed to make room"),
        usage.evictions,
    );
    table.counter(
        StatName::new("reclaimed").metric("expired_items_total", "Dead items that were freed"),
        usage.reclaimed,
    );
    table.counter("expired_unfetched", usage.reclaimed_unfetched);
    table.counter("evicted_unfetched", usage.evicted_unfetched);
    table.gauge(
        StatName::new("limit_maxbytes").metric("memory_limit_bytes", "The limit of -m"),
        store.limit_bytes(),
    );
    table.gauge(
        StatName::new("curr_items").metric("items", "Items in this process's own store"),
        usage.items,
    );
    table.gauge("shards", store.shard_ids().count());
    table.gauge("curr_stale_values", usage.deleted_values);
    table.gauge(
        StatName::new("bytes").metric("item_bytes", "The size of those items"),
        usage.item_bytes,
    );
    table.gauge(
        StatName::new("hash_bytes").metric("index_bytes", "The size of their index"),
        usage.index_bytes,
    );
}

pub fn seconds(time: TimeVal) -> String {
    format!("{}.{:06}", time.tv_sec(), time.tv_usec())
}
