//! The `stats` command. Fields that memcached has keep its names and meanings.

use std::fmt::Display;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use super::counters::Counter;
use super::logging;
use super::shared::Shared;
use crate::protocol::{MEMCACHED_VERSION, Reply, StatsGroup};
use crate::store::{UnixTime, Usage};

struct Lines<'a>(&'a mut dyn FnMut(Reply));

impl Lines<'_> {
    fn stat(&mut self, name: &str, value: impl Display) {
        self.0(Reply::Stat { name, value: &value.to_string() });
    }
}

pub fn report(shared: &Shared, group: StatsGroup, now: UnixTime, reply: &mut dyn FnMut(Reply)) {
    match group {
        StatsGroup::General => general(shared, now, &mut Lines(reply)),
        StatsGroup::Settings => settings(shared, &mut Lines(reply)),
        StatsGroup::Reset => {
            let mut baseline = shared.stats_baseline.lock().unwrap_or_else(PoisonError::into_inner);
            *baseline = totals(shared, &shared.store.usage()).map(|(_, total)| total).collect();
            return reply(Reply::Reset);
        }
    }
    reply(Reply::End);
}

fn general(shared: &Shared, now: UnixTime, lines: &mut Lines) {
    lines.stat("pid", std::process::id());
    lines.stat("uptime", now.0 - shared.clock.started().0);
    lines.stat("time", now.0);
    lines.stat("version", MEMCACHED_VERSION);
    lines.stat("lookaside_version", env!("CARGO_PKG_VERSION"));
    lines.stat("pointer_size", usize::BITS);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        lines.stat("rusage_user", seconds(usage.user_time()));
        lines.stat("rusage_system", seconds(usage.system_time()));
    }
    lines.stat("threads", shared.cores.len());
    lines.stat("max_connections", shared.settings.max_connections);
    lines.stat("curr_connections", shared.open_connections());
    let by_core = shared.cores.iter().map(|core| core.open_connections.load(Relaxed));
    lines.stat("busiest_core_connections", by_core.max().unwrap_or(0));
    lines.stat("accepting_conns", u8::from(shared.accepting.load(Relaxed)));

    let baseline = shared.stats_baseline.lock().unwrap_or_else(PoisonError::into_inner);
    let usage = shared.store.usage();
    for (index, (name, total)) in totals(shared, &usage).enumerate() {
        lines.stat(name, total.saturating_sub(baseline.get(index).copied().unwrap_or(0)));
    }
    lines.stat("limit_maxbytes", shared.store.limit_bytes());
    lines.stat("curr_items", usage.items);
    lines.stat("bytes", usage.item_bytes);
    lines.stat("hash_bytes", usage.index_bytes);
    lines.stat("total_malloced", usage.page_bytes);
}

/// The counts that `stats reset` starts again.
fn totals(shared: &Shared, usage: &Usage) -> impl Iterator<Item = (&'static str, u64)> {
    let total = |counter| shared.cores.iter().map(|core| core.counters.get(counter)).sum::<u64>();
    let derived = [
        ("cmd_get", total(Counter::GetHits) + total(Counter::GetMisses)),
        ("cmd_touch", total(Counter::TouchHits) + total(Counter::TouchMisses)),
        ("evictions", usage.evictions),
        ("reclaimed", usage.reclaimed),
    ];
    derived
        .into_iter()
        .chain(Counter::ALL.iter().map(move |&(counter, name)| (name, total(counter))))
}

fn settings(shared: &Shared, lines: &mut Lines) {
    let settings = &shared.settings;
    lines.stat("maxbytes", shared.store.limit_bytes());
    lines.stat("maxconns", settings.max_connections);
    lines.stat("tcpport", shared.tcp_port);
    lines.stat("udpport", shared.udp_port);
    lines.stat("inter", settings.hosts.join(",").escape_debug());
    match &settings.unix_socket {
        Some(path) => lines.stat("domain_socket", path.to_string_lossy().escape_debug()),
        None => lines.stat("domain_socket", "NULL"),
    }
    lines.stat("verbosity", logging::verbosity());
    lines.stat("evictions", "on");
    lines.stat("num_threads", settings.cores);
    lines.stat("cas_enabled", "yes");
    lines.stat("item_size_max", settings.item_limit.bytes);
    if let Some(driver) = shared.driver.get() {
        lines.stat("driver", driver);
    }
    lines.stat("pinned", if settings.pinned_cpus.is_some() { "yes" } else { "no" });
}

fn seconds(time: TimeVal) -> String {
    format!("{}.{:06}", time.tv_sec(), time.tv_usec())
}
