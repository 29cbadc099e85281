//! The process's limits on descriptors, locked memory and core dumps.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::io::xdp::MAX_QUEUES;
use crate::server::config::Settings;

/// Rings, wakers and UDP sockets.
const DESCRIPTORS_PER_CORE: usize = 16;
/// Listeners, standard streams, scrapers, and connections on their way to being refused.
const SPARE_DESCRIPTORS: usize = 96;
/// Room is made for so many connections at first, unless `-c` says how many to expect.
const USUAL_CONNECTIONS: usize = 16_384;

/// Falling short is no error: accepting then waits, or epoll takes over.
pub fn raise_limits(settings: &Settings) {
    raise_to_hard_limit(Resource::RLIMIT_MEMLOCK);
    if settings.process.enable_coredumps {
        raise_to_hard_limit(Resource::RLIMIT_CORE);
    }
    // Each core of a router also connects to each server, and a reload may add any number.
    if settings.router.config.is_some() {
        raise_to_hard_limit(Resource::RLIMIT_NOFILE);
    }
    let waiting = if settings.worker.refuses_excess_connections {
        0
    } else {
        settings.worker.backlog as usize
    };
    let wanted = (settings.worker.max_connections + waiting + overhead(settings)) as u64;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < wanted
        && setrlimit(Resource::RLIMIT_NOFILE, wanted, wanted.max(hard)).is_err()
    {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        tracing::warn!("-c needs {wanted} file descriptors, but the limit (ulimit -n) is {hard}");
    }
}

/// Once there are threads, each doubling of the table of descriptors waits for
/// all CPUs, which would add up to a long pause in a takeover.
pub fn make_room_for_descriptors(settings: &Settings) {
    let most = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as usize);
    let ceiling = if settings.worker.is_limit_derived { USUAL_CONNECTIONS } else { usize::MAX };
    let connections = settings.worker.max_connections.min(ceiling);
    let highest = (connections + overhead(settings)).min(most.saturating_sub(1));
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32);
}

fn overhead(settings: &Settings) -> usize {
    // Each AF_XDP socket has a second descriptor, by which a driver watches it.
    let of_xdp = if settings.xdp.interface.is_some() { 2 * MAX_QUEUES as usize } else { 0 };
    settings.cores * DESCRIPTORS_PER_CORE + of_xdp + SPARE_DESCRIPTORS
}

fn raise_to_hard_limit(resource: Resource) {
    if let Ok((_, hard)) = getrlimit(resource) {
        let _ = setrlimit(resource, hard, hard);
    }
}
