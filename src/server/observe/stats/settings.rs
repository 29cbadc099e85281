//! `stats settings`

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::lines::Lines;
use super::sources::StatSources;
use crate::protocol::{Protocols, printable};
use crate::server::config::{Settings, TlsSettings, Transport};
use crate::server::observe::logging;

pub fn report(sources: &StatSources, lines: &mut Lines) {
    let settings @ Settings { commands, worker, .. } = sources.settings;
    let yes_or_no = |yes: bool| if yes { "yes" } else { "no" };
    lines.stat("maxbytes", sources.store.limit_bytes());
    lines.stat("maxconns", worker.max_connections);
    lines.stat("tcpport", sources.listening.tcp_port);
    lines.stat("udpport", sources.listening.udp_ports.first().unwrap_or(&0));
    let hosts: Vec<_> = settings.hosts.iter().map(|(host, _)| &host[..]).collect();
    lines.stat("inter", printable(hosts.join(",").as_bytes()));
    lines.stat("domain_socket", shown(settings.unix_socket.as_ref()));
    lines.stat("umask", format!("{:o}", settings.unix_mode));
    lines.stat("verbosity", logging::verbosity());
    lines.stat("evictions", if settings.evicts { "on" } else { "off" });
    lines.stat("num_threads", settings.cores);
    lines.stat("stat_key_prefix", printable(&[commands.prefix_delimiter]));
    lines.stat("detail_enabled", yes_or_no(sources.telemetry.counts_detail.load(Relaxed)));
    lines.stat("cas_enabled", yes_or_no(commands.uses_cas));
    lines.stat("tcp_backlog", worker.backlog);
    let protocol = match commands.protocols {
        Protocols::Any => "auto-negotiate",
        Protocols::Text => "ascii",
        Protocols::Binary => "binary",
    };
    lines.stat("binding_protocol", protocol);
    lines.stat("item_size_max", commands.item_limit.bytes);
    lines.stat("maxconns_fast", yes_or_no(worker.refuses_excess_connections));
    lines.stat("idle_timeout", worker.idle_timeout.map_or(0, |timeout| timeout.as_secs()));
    lines.stat("shutdown_command", yes_or_no(commands.allows.shutdown));
    lines.stat("flush_enabled", yes_or_no(commands.allows.flush));
    lines.stat("dump_enabled", yes_or_no(commands.allows.dumps));
    lines.stat("watch_enabled", yes_or_no(commands.allows.watch));
    lines.stat("client_flags_size", size_of::<u32>());
    lines.stat("memory_file", shown(settings.restart.memory_file.as_ref()));
    let security = &settings.security;
    lines.stat("auth_enabled_sasl", yes_or_no(security.allows_sasl));
    lines.stat("auth_enabled_ascii", yes_or_no(security.accounts_file.is_some()));
    lines.stat("ssl_enabled", yes_or_no(security.tls.is_some()));
    if let Some(tls @ TlsSettings { transport: Transport::Tls(check), .. }) = &security.tls {
        lines.stat("ssl_chain_cert", shown(Some(&tls.chain)));
        lines.stat("ssl_key", shown(Some(&tls.key)));
        lines.stat("ssl_verify_mode", *check as u8);
        lines.stat("ssl_keyformat", if tls.key_is_der { 2 } else { 1 });
        lines.stat("ssl_ciphers", tls.ciphers.as_deref().unwrap_or("NULL"));
        lines.stat("ssl_ca_cert", shown(tls.roots.as_ref()));
        lines.stat("ssl_session_cache", yes_or_no(tls.resumes_sessions));
        lines.stat("ssl_min_version", if tls.needs_tls13 { "tlsv1.3" } else { "tlsv1.2" });
    }

    lines.stat("max_downtime", settings.restart.max_downtime.as_secs_f64());
    if let Some(driver) = sources.driver.get() {
        lines.stat("driver", driver);
    }
    lines.stat("pinned", yes_or_no(settings.pinned_cpus.is_some()));
    lines.stat("busy_poll_us", worker.busy_poll.unwrap_or_default().as_micros());
    lines.stat("lease_seconds", settings.lease_terms.lifetime.as_secs_f64());
    lines.stat("lease_interval_seconds", settings.lease_terms.interval.as_secs_f64());
    lines.stat("stale_seconds", settings.keep_deleted_seconds);
    lines.stat("guarded_prefixes", commands.guarded_prefixes.len());
    if sources.store.has_flash() {
        super::flash::report_settings(sources.store, lines);
    }
    sources.role.router().inspect(|role| super::router::report_settings(role, lines));
}

fn shown(path: Option<&PathBuf>) -> Cow<'_, str> {
    printable(path.map_or(b"NULL", |path| path.as_os_str().as_encoded_bytes()))
}
