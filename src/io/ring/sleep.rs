//! How a core sleeps without counting as iowait, which makes an idle host look as if its disks were
//! overloaded. The kernel counts a wait in the ring so while any operation is pending, and a
//! multishot receive always is.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::LazyLock;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::base::sabotage::Safeguard;
use crate::io::waker::Waker;

/// One try could be fooled, if the thread lost its CPU for as long as the kernel delays the signal.
static IS_EVENTFD_PROMPT: LazyLock<bool> =
    LazyLock::new(|| (0..3).all(|_| signals_eventfd_at_once().unwrap_or(false)));

/// Where a core sleeps.
pub enum Sleep {
    /// With `IORING_ENTER_NO_IOWAIT` (Linux 6.15), or with no flag if there is no better way.
    InRing(EnterFlags),
    /// The waker is the ring's registered eventfd. A poll of it by the ring would not do, because
    /// the kernel delays a signal that another eventfd has caused.
    InPoll(Waker),
}

impl Sleep {
    pub fn choose(ring: &mut IoUring, waker: &Waker) -> io::Result<Self> {
        if ring.params().is_feature_no_iowait() && !Safeguard::NoIowait.is_off() {
            return Ok(Self::InRing(EnterFlags::NO_IOWAIT));
        }
        if !Safeguard::EventfdProbe.is_off() && !*IS_EVENTFD_PROMPT {
            return Ok(Self::InRing(EnterFlags::empty()));
        }
        ring.completion().disable_eventfd();
        ring.submitter().register_eventfd(waker.as_raw_fd())?;
        Ok(Self::InPoll(waker.clone()))
    }

    /// Submits, and waits for a completion. A core that has work makes one system call either way.
    #[inline]
    pub fn submit_and_wait(&self, ring: &mut IoUring, timeout: Duration) -> io::Result<usize> {
        match self {
            Self::InRing(flags) => {
                let timeout = Timespec::from(timeout);
                let arguments = SubmitArgs::new().timespec(&timeout);
                ring.submitter().submit_with_args_and_flags(1, &arguments, *flags)
            }
            Self::InPoll(eventfd) => submit_and_poll(ring, eventfd, timeout),
        }
    }
}

/// The ring's descriptor shows the deferred work that is there already, but not every kernel wakes a
/// poll of it for new work. All of them signal the eventfd, which is on only during the sleep.
fn submit_and_poll(ring: &mut IoUring, eventfd: &Waker, timeout: Duration) -> io::Result<usize> {
    let submissions = ring.submission();
    let has_work = !submissions.is_empty() || submissions.taskrun();
    drop(submissions);
    let submitted = if has_work { ring.submit()? } else { 0 };
    if !ring.completion().is_empty() {
        return Ok(submitted);
    }
    ring.completion().enable_eventfd();
    // Either the kernel sees that the eventfd is on, or the poll sees the kernel's work.
    fence(SeqCst);
    // SAFETY: the ring is borrowed, and so stays open, until this function returns.
    let ring_fd = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) };
    let mut watched = [ring_fd, eventfd.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let polled = ppoll(&mut watched, Some(timeout.into()), None);
    ring.completion().disable_eventfd();
    if watched[1].any() == Some(true) {
        eventfd.take_wakes();
    }
    if polled? == 0 { Ok(submitted) } else { ring.submit() }
}

/// Since a fix of August 2026, which older kernels have been given too, the signal waits for an RCU
/// grace period. That would add milliseconds to each request that finds its core asleep.
fn signals_eventfd_at_once() -> io::Result<bool> {
    let (eventfd, (reader, mut writer)) = (Waker::new()?, io::pipe()?);
    let mut ring: IoUring =
        IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(1)?;
    ring.submitter().register_eventfd(eventfd.as_raw_fd())?;
    let poll = opcode::PollAdd::new(Fd(reader.as_raw_fd()), libc::POLLIN as u32).build();
    // SAFETY: a poll names no memory, and the pipe outlives the ring.
    unsafe { ring.submission().push(&poll) }.map_err(io::Error::other)?;
    ring.submit()?;
    eventfd.take_wakes();
    writer.write_all(&[0])?;
    Ok(eventfd.take_wakes())
}
