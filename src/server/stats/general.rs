//! `stats`

use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use super::Lines;
use super::classes::class_total;
use crate::base::time::UnixTime;
use crate::protocol::MEMCACHED_VERSION;
use crate::router::RouterCounter;
use crate::server::counters::{ClassCounter, Counter};
use crate::server::shared::Shared;
use crate::store::Class;

pub fn report(shared: &Shared, now: UnixTime, lines: &mut Lines) {
    lines.stat("pid", std::process::id());
    lines.stat("uptime", now.0 - shared.clock.started().seconds().0);
    lines.stat("time", now.0);
    lines.stat("version", MEMCACHED_VERSION);
    lines.stat("lookaside_version", env!("CARGO_PKG_VERSION"));
    lines.stat("started_warm", u8::from(shared.start.get().is_some()));
    lines.stat("pointer_size", usize::BITS);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        lines.stat("rusage_user", seconds(usage.user_time()));
        lines.stat("rusage_system", seconds(usage.system_time()));
    }
    lines.stat("threads", shared.cores.len());
    if !shared.udp_ports.is_empty() {
        lines.stat(
            "udp_ports",
            Vec::from_iter(shared.udp_ports.iter().map(u16::to_string)).join(","),
        );
    }
    lines.stat("max_connections", shared.settings.max_connections);
    lines.stat("curr_connections", shared.open_connections());
    lines.stat("connection_structures", shared.open_connections() + shared.listeners.len());
    let by_core = shared.cores.iter().map(|core| core.open_connections.load(Relaxed));
    lines.stat("busiest_core_connections", by_core.max().unwrap_or(0));
    lines.stat("accepting_conns", u8::from(shared.accepting.load(Relaxed)));
    // A router learns from it that the server gives leases for guarded fills.
    if shared.routing.is_none() {
        let templates = shared.coverage.snapshot().template_count();
        lines.stat("guarded_families", shared.settings.guarded_prefixes.len() + templates);
    }
    lines.stat("log_watchers", shared.watchers.count());
    if let Some(certificates) = &shared.security.certificates {
        lines.stat("time_since_server_cert_refresh", certificates.age().as_secs());
    }

    let total = |counter| shared.cores.iter().map(|core| core.counters.get(counter)).sum::<u64>();
    let of_classes =
        |counter| Class::all().map(|class| class_total(shared, class, counter)).sum::<u64>();
    let sums = [
        ("cmd_get", of_classes(ClassCounter::GetHits) + total(Counter::GetMisses)),
        ("cmd_touch", of_classes(ClassCounter::TouchHits) + total(Counter::TouchMisses)),
    ];
    let by_class =
        ClassCounter::ALL.iter().map(|&(counter, name)| (name.stat, of_classes(counter)));
    let plain = Counter::ALL.iter().map(|&(counter, name)| (name.stat, total(counter)));
    // A router counts what its clients ask, not what reaches its own store.
    let routed = if shared.routing.is_some() { RouterCounter::ALL } else { &[] };
    for (name, count) in sums.into_iter().chain(by_class).chain(plain) {
        if !routed.iter().any(|&(_, routed)| routed.stat == name) {
            lines.count(name, count);
        }
    }
    shared.routing.iter().for_each(|routing| super::routing::report_general(routing, now, lines));
    shared
        .following
        .iter()
        .for_each(|following| super::pipeline::report_general(&following.pipeline, lines));

    let usage = shared.store.usage();
    lines.count("hold_off_overflows", usage.hold_off_overflows);
    lines.count("slabs_moved", usage.pages_moved);
    lines.count("evictions", usage.evictions);
    lines.count("reclaimed", usage.reclaimed);
    lines.stat("limit_maxbytes", shared.store.limit_bytes());
    lines.stat("curr_items", usage.items);
    lines.stat("curr_stale_values", usage.deleted_values);
    lines.stat("bytes", usage.item_bytes);
    lines.stat("hash_bytes", usage.index_bytes);
}

fn seconds(time: TimeVal) -> String {
    format!("{}.{:06}", time.tv_sec(), time.tv_usec())
}
