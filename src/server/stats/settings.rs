//! `stats settings`

use super::Lines;
use crate::protocol::{Protocols, printable};
use crate::server::logging;
use crate::server::shared::Shared;

pub fn report(shared: &Shared, lines: &mut Lines) {
    let settings = &shared.settings;
    let yes_or_no = |yes: bool| if yes { "yes" } else { "no" };
    lines.stat("maxbytes", shared.store.limit_bytes());
    lines.stat("maxconns", settings.max_connections);
    lines.stat("tcpport", shared.tcp_port);
    lines.stat("udpport", shared.udp_ports.first().unwrap_or(&0));
    lines.stat("inter", printable(settings.hosts.join(",").as_bytes()));
    let path = settings.unix_socket.as_ref().map(|path| path.as_os_str().as_encoded_bytes());
    lines.stat("domain_socket", printable(path.unwrap_or(b"NULL")));
    lines.stat("umask", format!("{:o}", settings.unix_mode));
    lines.stat("verbosity", logging::verbosity());
    lines.stat("evictions", if settings.evicts { "on" } else { "off" });
    lines.stat("num_threads", settings.cores);
    lines.stat("stat_key_prefix", printable(&[settings.prefix_delimiter]));
    lines.stat("detail_enabled", yes_or_no(shared.counts_detail()));
    lines.stat("cas_enabled", yes_or_no(settings.uses_cas));
    lines.stat("tcp_backlog", settings.backlog);
    let protocol = match settings.protocols {
        Protocols::Any => "auto-negotiate",
        Protocols::Text => "ascii",
        Protocols::Binary => "binary",
    };
    lines.stat("binding_protocol", protocol);
    lines.stat("item_size_max", settings.item_limit.bytes);
    lines.stat("maxconns_fast", yes_or_no(settings.refuses_excess_connections));
    lines.stat("idle_timeout", settings.idle_timeout.map_or(0, |timeout| timeout.as_secs()));
    lines.stat("shutdown_command", yes_or_no(settings.allows.shutdown));
    lines.stat("flush_enabled", yes_or_no(settings.allows.flush));
    lines.stat("dump_enabled", yes_or_no(settings.allows.dumps));
    lines.stat("watch_enabled", yes_or_no(settings.allows.watch));
    lines.stat("client_flags_size", size_of::<u32>());
    let path =
        settings.restart.memory_file.as_ref().map(|path| path.as_os_str().as_encoded_bytes());
    lines.stat("memory_file", printable(path.unwrap_or(b"NULL")));

    lines.stat("max_downtime", settings.restart.max_downtime.as_secs_f64());
    if let Some(driver) = shared.driver.get() {
        lines.stat("driver", driver);
    }
    lines.stat("pinned", yes_or_no(settings.pinned_cpus.is_some()));
    lines.stat("lease_seconds", settings.lease_terms.lifetime.as_secs_f64());
    lines.stat("lease_interval_seconds", settings.lease_terms.interval.as_secs_f64());
    lines.stat("stale_seconds", settings.keep_deleted_seconds);
    lines.stat("guarded_prefixes", settings.guarded_prefixes.len());
    shared.routing.iter().for_each(|routing| super::routing::report_settings(routing, lines));
}
