//! The process's user, limits and signals.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, User};

use super::error::StartError;
use super::settings::Settings;

const STOP_SIGNALS: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1];
/// Rings, wakers and UDP sockets.
const DESCRIPTORS_PER_CORE: usize = 16;
/// Listeners, standard streams, scrapers, and connections on their way to being refused.
const SPARE_DESCRIPTORS: usize = 96;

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

/// Those that are missing, while the process may still be root.
pub fn make_directories(settings: &Settings, user: Option<&User>) -> Result<(), StartError> {
    let wanted = [
        ("--async-dir", settings.routing.spool_directory()),
        ("--state-dir", settings.following.state_dir.as_ref()),
    ];
    for (flag, path) in wanted {
        let Some(path) = path.filter(|path| !path.exists()) else { continue };
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| DirBuilder::new().mode(0o700).create(path))
            .and_then(|()| give_to(user, path))
            .map_err(StartError::directory(flag, path))?;
    }
    Ok(())
}

/// With no user, its owner stays. A link is not followed.
pub fn give_to(user: Option<&User>, path: &Path) -> io::Result<()> {
    let (uid, gid) = user.map(|user| (user.uid.as_raw(), user.gid.as_raw())).unzip();
    lchown(path, uid, gid)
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
    // Each core of a router also connects to each server, and a reload may add any number.
    if settings.routing.config.is_some() {
        raise_to_hard_limit(Resource::RLIMIT_NOFILE);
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

/// Whether such a signal is waiting. It stays there.
pub fn is_told_to_stop() -> io::Result<bool> {
    Ok(is_readable(&SignalFd::new(&SigSet::from_iter(STOP_SIGNALS))?, PollTimeout::ZERO)?)
}

/// Blocked before any other thread exists, so that only the main one takes them.
pub struct Signals(SignalFd);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Told {
    Nothing,
    Reload,
    Stop,
}

impl Signals {
    pub fn block() -> Result<Self, StartError> {
        let signals = SigSet::from_iter(STOP_SIGNALS) | Signal::SIGHUP;
        let blocked = signals
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC));
        blocked.map(Self).map_err(StartError::system("block signals"))
    }

    /// For a step of the start that may take long, before there are other threads.
    pub fn let_stop<T>(&self, step: impl FnOnce() -> T) -> T {
        let signals = SigSet::from_iter(STOP_SIGNALS);
        let _ = signals.thread_unblock();
        let outcome = step();
        let _ = signals.thread_block();
        outcome
    }

    pub fn wait(&self, patience: Option<Duration>) -> Result<Told, StartError> {
        let timeout =
            patience.and_then(|patience| patience.try_into().ok()).unwrap_or(PollTimeout::NONE);
        let signal = is_readable(&self.0, timeout)
            .and_then(|has_one| if has_one { self.0.read_signal() } else { Ok(None) });
        match signal {
            Ok(None) | Err(Errno::EINTR) => Ok(Told::Nothing),
            Ok(Some(signal)) if signal.ssi_signo == Signal::SIGHUP as u32 => Ok(Told::Reload),
            Ok(Some(_)) => Ok(Told::Stop),
            Err(error) => Err(StartError::system("wait for a signal")(error)),
        }
    }
}

fn is_readable(signals: &SignalFd, timeout: PollTimeout) -> nix::Result<bool> {
    Ok(poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], timeout)? > 0)
}
