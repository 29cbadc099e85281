//! The ring itself, and the names that tie completions to their operations.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use io_uring::types::CancelBuilder;
use io_uring::{IoUring, cqueue, opcode, squeue};

use super::sleep::Sleep;
use crate::io::waker::Waker;

/// Small, because rings count against the memlock limit. Neither is a limit on
/// work: submissions wait in a backlog, and the kernel keeps excess completions.
const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 2048;

/// The kind of an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Receive,
    Send,
    ReceiveDatagram,
    SendDatagram,
    Accept,
    Wake,
    Cancel,
    Transfer,
}

const KINDS: [Kind; 8] = [
    Kind::Receive,
    Kind::Send,
    Kind::ReceiveDatagram,
    Kind::SendDatagram,
    Kind::Accept,
    Kind::Wake,
    Kind::Cancel,
    Kind::Transfer,
];
const KIND_BITS: u32 = 8;

/// One result of an operation.
pub struct Completion {
    pub kind: Kind,
    /// Which stream, port, datagram, listener or transfer.
    pub index: usize,
    result: i32,
    flags: u32,
}

impl Completion {
    /// A count or a descriptor, or else an errno.
    #[inline]
    pub fn result(&self) -> Result<usize, i32> {
        usize::try_from(self.result).map_err(|_| -self.result)
    }

    /// Whether the operation is over.
    #[inline]
    pub fn is_last(&self) -> bool {
        !cqueue::more(self.flags)
    }

    #[inline]
    pub fn buffer(&self) -> Option<u16> {
        cqueue::buffer_select(self.flags)
    }
}

/// A ring, with the submissions that wait for room in it.
pub struct Queue {
    pub ring: IoUring,
    backlog: VecDeque<squeue::Entry>,
    cancellations: usize,
    sleep: Sleep,
}

impl Queue {
    /// Deferred task work (Linux 6.1) is the newest feature that the driver
    /// uses, so a kernel that accepts this has all the others.
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let mut ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETION_ENTRIES)
            .build(SUBMISSION_ENTRIES)?;
        // A seccomp filter may allow the setup and still deny this.
        ring.submit()?;
        let sleep = Sleep::choose(&mut ring, waker)?;
        Ok(Self { ring, backlog: VecDeque::new(), cancellations: 0, sleep })
    }

    /// Whether the waker ends a wait with no operation that polls it.
    pub fn watches_waker(&self) -> bool {
        matches!(self.sleep, Sleep::InPoll(_))
    }

    /// # Safety
    /// The descriptor and memory that `entry` names must stay valid until its
    /// last completion, or until [`Self::cancel_all`] has succeeded.
    #[inline]
    pub unsafe fn push(&mut self, kind: Kind, index: usize, entry: squeue::Entry) {
        self.backlog.push_back(entry.user_data(name(kind, index)));
    }

    /// The operation still gets a last completion.
    pub fn cancel(&mut self, kind: Kind, index: usize) {
        // SAFETY: a cancellation names no descriptor and no memory.
        unsafe { self.push(Kind::Cancel, 0, opcode::AsyncCancel::new(name(kind, index)).build()) };
        self.cancellations += 1;
    }

    pub fn on_cancel(&mut self) {
        self.cancellations -= 1;
    }

    pub fn is_cancelling(&self) -> bool {
        self.cancellations > 0
    }

    /// Afterwards the kernel uses no memory of any operation, as long as the
    /// ring is not entered again.
    pub fn cancel_all(&mut self) -> io::Result<()> {
        match self.ring.submitter().register_sync_cancel(None, CancelBuilder::any()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Submits everything, and waits for a completion. That is one system
    /// call unless the backlog exceeds the submission queue.
    pub fn enter(&mut self, timeout: Duration) -> io::Result<()> {
        let result = self.submit_backlog().and_then(|()| {
            if timeout.is_zero() {
                return self.ring.submit();
            }
            self.sleep.submit_and_wait(&mut self.ring, timeout)
        });
        match result.as_ref().map_err(io::Error::raw_os_error) {
            // Out of time, interrupted, or asked to collect completions first.
            Ok(_) | Err(Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN)) => Ok(()),
            Err(_) => result.map(drop),
        }
    }

    fn submit_backlog(&mut self) -> io::Result<()> {
        loop {
            let mut submissions = self.ring.submission();
            let room = submissions.capacity() - submissions.len();
            for entry in self.backlog.drain(..room.min(self.backlog.len())) {
                // SAFETY: `push`'s caller vouched for the entry.
                unsafe { submissions.push(&entry) }.map_err(io::Error::other)?;
            }
            drop(submissions);
            if self.backlog.is_empty() {
                return Ok(());
            }
            self.ring.submit()?;
        }
    }

    pub fn collect(&mut self, into: &mut Vec<Completion>) {
        into.extend(self.ring.completion().map(|entry| Completion {
            kind: KINDS[usize::from(entry.user_data() as u8)],
            index: (entry.user_data() >> KIND_BITS) as usize,
            result: entry.result(),
            flags: entry.flags(),
        }));
    }
}

#[inline]
fn name(kind: Kind, index: usize) -> u64 {
    (index as u64) << KIND_BITS | kind as u64
}
