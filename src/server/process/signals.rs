//! The signals that stop the process or have it reload.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd;

use crate::server::error::StartError;

const STOP_SIGNALS: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1];

/// Any thread may call this.
pub fn request_stop() {
    let _ = kill(unistd::getpid(), Signal::SIGTERM);
}

/// Whether a signal to stop is waiting. It is left waiting.
pub fn is_told_to_stop() -> io::Result<bool> {
    Ok(is_readable(&SignalFd::new(&SigSet::from_iter(STOP_SIGNALS))?, PollTimeout::ZERO)?)
}

/// The source of the signals. They are blocked before any other thread exists, so that only the
/// main thread takes them.
pub struct Signals(SignalFd);

/// What a wait for a signal has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signalled {
    Nothing,
    Reload,
    Stop,
}

impl Signals {
    pub fn block() -> Result<Self, StartError> {
        let signals = SigSet::from_iter(STOP_SIGNALS) | Signal::SIGHUP;
        // A write past `ulimit -f` then fails like any other.
        let blocked = (signals | Signal::SIGXFSZ)
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC));
        blocked.map(Self).map_err(StartError::system("block signals"))
    }

    /// Lets a signal end the process at once during a step of the start that may take long.
    pub fn let_stop<T>(&self, step: impl FnOnce() -> T) -> T {
        let signals = SigSet::from_iter(STOP_SIGNALS);
        let _ = signals.thread_unblock();
        let outcome = step();
        let _ = signals.thread_block();
        outcome
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<Signalled, StartError> {
        let timeout =
            timeout.and_then(|timeout| timeout.try_into().ok()).unwrap_or(PollTimeout::NONE);
        let signal = is_readable(&self.0, timeout)
            .and_then(|has_one| if has_one { self.0.read_signal() } else { Ok(None) });
        match signal {
            Ok(None) | Err(Errno::EINTR) => Ok(Signalled::Nothing),
            Ok(Some(signal)) if signal.ssi_signo == Signal::SIGHUP as u32 => Ok(Signalled::Reload),
            Ok(Some(_)) => Ok(Signalled::Stop),
            Err(error) => Err(StartError::system("wait for a signal")(error)),
        }
    }
}

fn is_readable(signals: &SignalFd, timeout: PollTimeout) -> nix::Result<bool> {
    Ok(poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], timeout)? > 0)
}
