//! Tells the operator, scripts and systemd that the process serves.

use super::daemon::{self, PidFile};
use super::sockets::Sockets;
use crate::io::Launched;
use crate::server::config::Settings;
use crate::server::error::StartError;
use crate::server::observe::logging;

/// Keep the result until the process ends.
pub fn announce(
    settings: &Settings,
    sockets: &Sockets,
    launched: Launched,
) -> Result<Option<PidFile>, StartError> {
    let pid_file = write_files(settings, sockets);
    log_start(settings, sockets, launched);
    logging::flush();
    if settings.process.daemon {
        let keeps_log = settings.process.verbose > 0;
        daemon::detach(keeps_log).map_err(StartError::system("go into the background"))?;
    }
    daemon::report_ready();
    Ok(pid_file)
}

/// As in memcached, serving matters more than these files.
fn write_files(settings: &Settings, sockets: &Sockets) -> Option<PidFile> {
    let pid_file = settings.process.pidfile.as_deref().and_then(|path| {
        let written = PidFile::write(path);
        written.inspect_err(|error| tracing::warn!("cannot write {path:?}: {error}")).ok()
    });
    let tcp: Vec<_> = sockets.tcp_addresses.iter().map(|&(address, _)| address).collect();
    if let Err(error) = daemon::write_port_file(&tcp, &sockets.udp_addresses) {
        tracing::warn!("cannot write the port file: {error}");
    }
    pid_file
}

fn log_start(settings: &Settings, sockets: &Sockets, launched: Launched) {
    if let Some(cause) = launched.fallback_cause {
        tracing::warn!("using epoll, which is slower, because {cause}");
    }
    settings.security.warn_of_unused_roots(&sockets.tcp_addresses);
    let xdp = sockets.xdp.as_ref().map(|xdp| format!("; xdp: {xdp}")).unwrap_or_default();
    let flash = match settings.flash.files.iter().map(|file| file.bytes >> 20).sum::<u64>() {
        0 => String::new(),
        megabytes => format!("; flash: {megabytes} MB"),
    };
    tracing::info!(
        "version {} on {sockets}; cores: {} {}; memory: {} MB{flash}; driver: {}{xdp}",
        env!("CARGO_PKG_VERSION"),
        settings.cores,
        if settings.pinned_cpus.is_some() { "pinned" } else { "unpinned" },
        settings.memory_bytes >> 20,
        launched.driver,
    );
}
