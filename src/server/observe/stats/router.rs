//! What a router adds to `stats` and `stats settings`, and its reports on each server.

use std::sync::atomic::Ordering::Relaxed;

use super::lines::Lines;
use super::table::StatTable;
use crate::base::counts::StatName;
use crate::base::time::UnixTime;
use crate::protocol::printable;
use crate::router::{Membership, RouterCounter, ServerReport, ServerResult, ServerStatus, Stage};
use crate::server::roles::RouterRole;

/// The router's counts replace those of the same name, so that `stats` shows what clients ask, and not
/// what reaches the own store.
pub fn add_rows(role: &RouterRole, now: UnixTime, table: &mut StatTable) {
    for &(counter, name) in RouterCounter::ALL {
        table.counter(name, role.stats.iter().map(|stats| stats.get(counter)).sum());
    }
    table.gauge(
        StatName::new("router_window")
            .metric("router_window_requests", "How many requests the cores may have in flight"),
        role.stats.iter().map(|stats| stats.window()).sum::<u64>(),
    );
    let snapshot = role.shared_router.snapshot();
    let servers = snapshot.statuses();
    let spool_depth: usize = servers.iter().map(|server| server.report.spool_depth).sum();
    table.gauge("router_spool_depth", spool_depth);
    table.gauge(
        StatName::new("router_moving")
            .metric("router_moving", "1 while keys are moving between servers"),
        snapshot.stage() != Stage::Settled,
    );
    table.gauge(
        StatName::new("router_unread_bytes").metric(
            "router_unread_bytes",
            "Replies that wait for slow clients, beyond 256 KB for each",
        ),
        role.unread_bytes.load(Relaxed),
    );
    let members = || servers.iter().filter(|server| server.membership != Membership::Leaving);
    table.gauge("num_servers", members().count());
    table.gauge("num_servers_down", members().filter(|server| !server.report.is_up).count());
    table.gauge(
        StatName::new("config_age")
            .metric("router_config_age_seconds", "Time since the file in use was read"),
        u64::from(now.0).saturating_sub(snapshot.origin.read_at.as_secs()),
    );
    table.counter(
        StatName::new("config_failures")
            .metric("router_config_failures_total", "Reloads that were refused"),
        role.config_failures.load(Relaxed),
    );
}

pub fn report_settings(role: &RouterRole, lines: &mut Lines) {
    lines.stat("config_file", printable(role.shared_router.snapshot().origin.file.as_bytes()));
    role.shared_router
        .policy
        .options()
        .into_iter()
        .for_each(|(name, value)| lines.stat(name, value));
}

pub fn report_servers(role: &RouterRole, lines: &mut Lines) {
    let snapshot = role.shared_router.snapshot();
    for ServerStatus { name, membership, report, .. } in snapshot.statuses() {
        let role = match membership {
            Membership::Member => "member",
            Membership::Joining => "joining",
            Membership::Leaving => "leaving",
        };
        lines.stat(
            printable(name.to_string().as_bytes()),
            format_args!(
                "state:{} avg_latency_us:{} role:{role} move:{} spool_depth:{} replies:{} timeouts:{} outages:{} {}",
                if report.is_up { "up" } else { "down" },
                report.latency.as_micros(),
                if report.awaits_refill && snapshot.stage() == Stage::Settled { "refilling" } else { snapshot.stage().name() },
                report.spool_depth,
                report.replies,
                report.timeouts,
                report.outages,
                mcrouter_fields(&report),
            ),
        );
    }
}

/// As in mcrouter, the results follow a semicolon, and those that have not occurred are left out.
fn mcrouter_fields(report: &ServerReport) -> String {
    let load = report.traffic.load;
    let tko = match (report.is_up, report.is_unreachable) {
        (true, _) => "",
        (false, true) => " hard_tko",
        (false, false) => " soft_tko",
    };
    let results: String = (ServerResult::ALL.iter().zip(report.traffic.results))
        .filter(|(_, count)| *count > 0)
        .map(|((_, name), count)| format!(" {}:{count}", name.stat))
        .collect();
    format!(
        "pending_reqs:{} inflight_reqs:{}{tko} up:{}{}{results}",
        load.pending,
        load.in_flight,
        load.connections,
        if results.is_empty() { "" } else { ";" },
    )
}

pub fn report_suspects(role: &RouterRole, lines: &mut Lines) {
    for ServerStatus { name, report, .. } in role.shared_router.snapshot().statuses() {
        if let failures @ 1.. = report.failures_in_a_row {
            // mcrouter's word for a server that has failed, and is still sent requests, is "down".
            let status = if report.is_up { "down" } else { "tko" };
            lines.stat(
                printable(name.to_string().as_bytes()),
                format_args!("status:{status} num_failures:{failures}"),
            );
        }
    }
}
