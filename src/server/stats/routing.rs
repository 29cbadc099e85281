//! What a router adds to `stats` and `stats settings`, and `stats servers`.

use std::sync::atomic::Ordering::Relaxed;

use super::Lines;
use crate::protocol::printable;
use crate::router::Count;
use crate::server::routing::Routing;
use crate::store::UnixTime;

pub fn report_general(routing: &Routing, now: UnixTime, lines: &mut Lines) {
    for &(count, name) in Count::ALL {
        lines.count(name, routing.tallies.iter().map(|tally| tally.get(count)).sum());
    }
    lines.stat("router_window", routing.tallies.iter().map(|tally| tally.window()).sum::<u64>());
    let edition = routing.fleet.edition();
    let servers: Vec<_> = edition.distinct_servers().map(|server| server.report()).collect();
    lines
        .stat("router_spool_depth", servers.iter().map(|server| server.spool_depth).sum::<usize>());
    lines.stat("num_servers", servers.len());
    lines.stat("num_servers_down", servers.iter().filter(|server| !server.is_up).count());
    lines.stat("config_age", u64::from(now.0).saturating_sub(edition.origin.read_at.as_secs()));
    lines.count("config_failures", routing.config_failures.load(Relaxed));
}

pub fn report_settings(routing: &Routing, lines: &mut Lines) {
    lines.stat("config_file", printable(routing.fleet.edition().origin.file.as_bytes()));
    routing.fleet.policy.options().into_iter().for_each(|(name, value)| lines.stat(name, value));
}

pub fn report_servers(routing: &Routing, lines: &mut Lines) {
    for server in routing.fleet.edition().distinct_servers() {
        let report = server.report();
        lines.stat(
            printable(server.address.to_string().as_bytes()),
            format_args!(
                "state:{} avg_latency_us:{} spool_depth:{} replies:{} timeouts:{} outages:{}",
                if report.is_up { "up" } else { "down" },
                report.latency.as_micros(),
                report.spool_depth,
                report.replies,
                report.timeouts,
                report.outages,
            ),
        );
    }
}
