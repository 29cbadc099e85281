//! What a router adds to `stats` and `stats settings`, and `stats servers`.

use std::sync::atomic::Ordering::Relaxed;

use super::Lines;
use crate::base::time::UnixTime;
use crate::protocol::printable;
use crate::router::{Membership, RouterCounter, ServerStatus, Stage};
use crate::server::routing::Routing;

pub fn report_general(routing: &Routing, now: UnixTime, lines: &mut Lines) {
    for &(count, name) in RouterCounter::ALL {
        lines.count(name.stat, routing.stats.iter().map(|stats| stats.get(count)).sum());
    }
    lines.stat("router_window", routing.stats.iter().map(|stats| stats.window()).sum::<u64>());
    let snapshot = routing.shared_router.snapshot();
    let servers = snapshot.statuses();
    let spool_depth: usize = servers.iter().map(|server| server.report.spool_depth).sum();
    lines.stat("router_spool_depth", spool_depth);
    lines.stat("router_moving", u8::from(snapshot.stage() != Stage::Settled));
    lines.stat("router_unread_bytes", routing.unread_bytes.load(Relaxed));
    let members = || servers.iter().filter(|server| server.membership != Membership::Leaving);
    lines.stat("num_servers", members().count());
    lines.stat("num_servers_down", members().filter(|server| !server.report.is_up).count());
    lines.stat("config_age", u64::from(now.0).saturating_sub(snapshot.origin.read_at.as_secs()));
    lines.count("config_failures", routing.config_failures.load(Relaxed));
}

pub fn report_settings(routing: &Routing, lines: &mut Lines) {
    lines.stat("config_file", printable(routing.shared_router.snapshot().origin.file.as_bytes()));
    routing
        .shared_router
        .policy
        .options()
        .into_iter()
        .for_each(|(name, value)| lines.stat(name, value));
}

pub fn report_servers(routing: &Routing, lines: &mut Lines) {
    let snapshot = routing.shared_router.snapshot();
    for ServerStatus { name, membership, report, .. } in snapshot.statuses() {
        let role = match membership {
            Membership::Member => "member",
            Membership::Joining => "joining",
            Membership::Leaving => "leaving",
        };
        lines.stat(
            printable(name.to_string().as_bytes()),
            format_args!(
                "state:{} avg_latency_us:{} role:{role} move:{} spool_depth:{} replies:{} timeouts:{} outages:{}",
                if report.is_up { "up" } else { "down" },
                report.latency.as_micros(),
                snapshot.stage().name(),
                report.spool_depth,
                report.replies,
                report.timeouts,
                report.outages,
            ),
        );
    }
}
