//! The process's user, limits and signals.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{self, User};

use super::error::StartError;
use super::settings::Settings;

/// Rings, wakers and UDP sockets.
const DESCRIPTORS_PER_CORE: usize = 16;
/// Listeners, standard streams, and connections on their way to being refused.
const SPARE_DESCRIPTORS: usize = 64;

/// As in memcached, `-u` means nothing unless the process is root.
pub fn user_to_become(name: Option<&str>) -> Result<Option<User>, StartError> {
    if !unistd::getuid().is_root() && !unistd::geteuid().is_root() {
        return Ok(None);
    }
    let name = name
        .ok_or_else(|| StartError::Usage("running as root needs -u, such as -u nobody".into()))?;
    let user = User::from_name(name).map_err(StartError::system("look up the user"))?;
    user.map(Some).ok_or_else(|| StartError::UnknownUser(name.into()))
}

pub fn become_user(user: &User) -> Result<(), StartError> {
    if user.uid.is_root() {
        return Ok(());
    }
    unistd::setgroups(&[])
        .and_then(|()| unistd::setgid(user.gid))
        .and_then(|()| unistd::setuid(user.uid))
        .map_err(StartError::system("switch user"))
}

/// Falling short is no error: accepting then waits, or epoll takes over.
pub fn raise_limits(settings: &Settings) {
    raise_to_hard_limit(Resource::RLIMIT_MEMLOCK);
    if settings.process.enable_coredumps {
        raise_to_hard_limit(Resource::RLIMIT_CORE);
    }
    let waiting = if settings.refuses_excess_connections { 0 } else { settings.backlog as usize };
    let wanted = (settings.max_connections + waiting + overhead(settings)) as u64;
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
    let highest = (settings.max_connections + overhead(settings)).min(most.saturating_sub(1));
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32);
}

fn overhead(settings: &Settings) -> usize {
    settings.cores * DESCRIPTORS_PER_CORE + SPARE_DESCRIPTORS
}

fn raise_to_hard_limit(resource: Resource) {
    if let Ok((_, hard)) = getrlimit(resource) {
        let _ = setrlimit(resource, hard, hard);
    }
}

/// For any thread.
pub fn request_stop() {
    let _ = kill(unistd::getpid(), Signal::SIGTERM);
}

/// Blocked before any other thread exists, so that only the main one takes them.
pub struct Signals(SigSet);

impl Signals {
    pub fn block() -> Result<Self, StartError> {
        let signals =
            SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGHUP]);
        signals.thread_block().map_err(StartError::system("block signals"))?;
        Ok(Self(signals))
    }

    pub fn wait_for_stop(&self) -> Result<(), StartError> {
        while self.0.wait().map_err(StartError::system("wait for a signal"))? == Signal::SIGHUP {}
        Ok(())
    }
}
