//! What a router adds to `stats` and `stats settings`, and `stats servers`.

use std::sync::atomic::Ordering::Relaxed;

use super::Lines;
use crate::protocol::printable;
use crate::router::{Count, Membership, ServerStatus, Stage};
use crate::server::routing::Routing;
use crate::store::UnixTime;

pub fn report_general(routing: &Routing, now: UnixTime, lines: &mut Lines) {
    for &(count, name) in Count::ALL {
        lines.count(name, routing.tallies.iter().map(|tally| tally.get(count)).sum());
    }
    lines.stat("router_window", routing.tallies.iter().map(|tally| tally.window()).sum::<u64>());
    let edition = routing.fleet.edition();
    let servers = edition.statuses();
    let spool_depth: usize = servers.iter().map(|server| server.report.spool_depth).sum();
    lines.stat("router_spool_depth", spool_depth);
    lines.stat("router_moving", u8::from(edition.stage() != Stage::Settled));
    lines.stat("router_unread_bytes", routing.unread_bytes.load(Relaxed));
    let members = || servers.iter().filter(|server| server.membership != Membership::Leaving);
    lines.stat("num_servers", members().count());
    lines.stat("num_servers_down", members().filter(|server| !server.report.is_up).count());
    lines.stat("config_age", u64::from(now.0).saturating_sub(edition.origin.read_at.as_secs()));
    lines.count("config_failures", routing.config_failures.load(Relaxed));
}

pub fn report_settings(routing: &Routing, lines: &mut Lines) {
    lines.stat("config_file", printable(routing.fleet.edition().origin.file.as_bytes()));
    routing.fleet.policy.options().into_iter().for_each(|(name, value)| lines.stat(name, value));
}

pub fn report_servers(routing: &Routing, lines: &mut Lines) {
    let edition = routing.fleet.edition();
    for ServerStatus { name, membership, report, .. } in edition.statuses() {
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
                edition.stage().name(),
                report.spool_depth,
                report.replies,
                report.timeouts,
                report.outages,
            ),
        );
    }
}
