//! A router's `stats all` and the groups like it, which have mcrouter's names and meanings.
//!
//! `cmd_get` is a rate here and a count in plain `stats`, so the two share no rows.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::{SysconfVar, getppid, sysconf};

use super::general::seconds;
use super::lines::Lines;
use super::sources::StatSources;
use crate::base::time::UnixTime;
use crate::protocol::McrouterGroup;
use crate::router::{Membership, RouterCounter, ServerReport};
use crate::server::roles::RouterRole;
use crate::server::roles::totals::{self, REPLIES, REPLY_TIME};

const VERSION: &str = concat!("lookaside ", env!("CARGO_PKG_VERSION"));

pub fn report(
    group: McrouterGroup,
    sources: &StatSources,
    role: &RouterRole,
    now: UnixTime,
    lines: &mut Lines,
) {
    match group {
        McrouterGroup::All => {
            report_process(sources, now, lines);
            report_config(role, now, lines);
            report_servers(role, lines);
            report_requests(role, |_| true, lines);
        }
        McrouterGroup::Counts => report_requests(role, |name| name.ends_with("_count"), lines),
        McrouterGroup::Errors => report_requests(role, |name| name.starts_with("result_"), lines),
        McrouterGroup::External => {}
        McrouterGroup::Version => lines.stat("mcrouter-version", VERSION),
    }
}

fn report_process(sources: &StatSources, now: UnixTime, lines: &mut Lines) {
    let start = sources.clock.started().seconds().0;
    lines.stat("version", VERSION);
    lines.stat("commandargs", &sources.settings.mcrouter_arguments);
    for name in ["pid", "child_pid"] {
        lines.stat(name, std::process::id());
    }
    lines.stat("parent_pid", getppid());
    lines.stat("time", now.0);
    lines.stat("start_time", start);
    lines.stat("uptime", now.0.saturating_sub(start));
    lines.stat("num_proxies", sources.settings.cores);
    for name in ["num_clients", "num_client_connections"] {
        lines.stat(name, sources.mailboxes.open_connections());
    }
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        lines.stat("rusage_user", seconds(usage.user_time()));
        lines.stat("rusage_system", seconds(usage.system_time()));
        lines.stat("ps_user_time_sec", seconds(usage.user_time()));
        lines.stat("ps_system_time_sec", seconds(usage.system_time()));
        lines.stat("ps_num_minor_faults", usage.minor_page_faults());
        lines.stat("ps_num_major_faults", usage.major_page_faults());
    }
    if let (Ok(sizes), Ok(Some(page_bytes))) =
        (fs::read_to_string("/proc/self/statm"), sysconf(SysconfVar::PAGE_SIZE))
    {
        let pages = sizes.split(' ').map_while(|pages| pages.parse::<u64>().ok());
        for (name, pages) in ["ps_vsize", "ps_rss"].into_iter().zip(pages) {
            lines.stat(name, pages * page_bytes as u64);
        }
    }
}

fn report_config(role: &RouterRole, now: UnixTime, lines: &mut Lines) {
    let read_at = role.shared_router.snapshot().origin.read_at.as_secs();
    lines.stat("config_age", u64::from(now.0).saturating_sub(read_at));
    lines.stat("config_last_attempt", read_at.max(role.config_failed_at.load(Relaxed)));
    lines.stat("config_last_success", read_at);
    lines.stat("config_failures", role.config_failures.load(Relaxed));
}

fn report_servers(role: &RouterRole, lines: &mut Lines) {
    let snapshot = role.shared_router.snapshot();
    let servers = snapshot.statuses();
    let members = || servers.iter().filter(|server| server.membership != Membership::Leaving);
    let count = |is_so: fn(&ServerReport) -> bool| members().filter(|it| is_so(&it.report)).count();
    lines.stat("num_servers", members().count());
    lines.stat("num_servers_new", count(|it| it.is_up && !it.was_reached));
    lines.stat("num_servers_up", count(|it| it.is_up && it.was_reached));
    lines.stat("num_servers_down", count(|it| !it.is_up));
    lines.stat("num_suspect_servers", count(|it| it.failures_in_a_row > 0));
    let loads = || servers.iter().map(|server| server.report.traffic.load);
    let pending: u64 = loads().map(|load| load.pending).sum();
    lines.stat("destination_pending_reqs", pending);
    lines.stat("destination_inflight_reqs", loads().map(|load| load.in_flight).sum::<u64>());
    lines.stat("proxy_reqs_processing", role.stats.iter().map(|it| it.in_flight()).sum::<u64>());
    let dropped = role.stats.iter().map(|it| it.get(RouterCounter::DevNullRequests));
    lines.stat("dev_null_requests", dropped.sum::<u64>());
}

fn report_requests(role: &RouterRole, is_wanted: fn(&str) -> bool, lines: &mut Lines) {
    let (names, counts): (Vec<_>, Vec<_>) =
        totals::read(&role.stats, &role.shared_router).into_iter().unzip();
    let rates = role.rates.lock().rates(Instant::now(), &counts);
    let mut stat = |name: &str, value: String| {
        if is_wanted(name) {
            lines.stat(name, value);
        }
    };
    let (mut reply_time_us, mut replies) = (0.0, 0.0);
    for ((name, count), rate) in names.iter().zip(counts).zip(rates) {
        let (rate_name, count_name) = match name.as_str() {
            REPLY_TIME => {
                reply_time_us = rate;
                continue;
            }
            REPLIES => {
                replies = rate;
                continue;
            }
            "asynclog_requests" | "asynclog_spool_success" => {
                (format!("{name}_rate"), name.clone())
            }
            _ => (name.clone(), format!("{name}_count")),
        };
        stat(&rate_name, format!("{rate:.3}"));
        stat(&count_name, count.to_string());
    }
    let duration_us = if replies > 0.0 { reply_time_us / replies } else { 0.0 };
    stat("duration_us", format!("{duration_us:.3}"));
}
