//! The process's budget for requests and replies in transit, which lie outside the mapping.
//!
//! A connection may always hold a little. For more it draws on a *share*, one for input and one for
//! output, with no questions asked. A slow client may keep that for as long as it likes.
//!
//! Once a share is used up, bytes are left with the kernel, and the connection queues at a *gate* as
//! soon as it can finish without waiting for its client: when all of its value has arrived, or when
//! its socket has room for the reply. So clients that stall seldom hold up a gate, and cannot keep others
//! out. A gate admits a request of any size, so the largest value always has its turn.
//!
//! Whatever its holders do, no gate keeps a connection waiting for long: it then gets an *overdraft*.
//! A late answer can cost more than memory, since a router takes it for a failure.

mod gate;
mod share;

use std::time::{Duration, Instant};

use crate::io::StreamId;
use crate::protocol::MAX_GET_BYTES;
use crate::server::config::BufferSizes;
use crate::server::mailbox::Mailboxes;
use gate::{Gate, GateQueue};
pub use gate::{GateKind, Permit};
use share::{Credit, Share};

/// What all cores draw on.
pub struct Budget {
    pub sizes: BufferSizes,
    input: Share,
    output: Share,
    gates: [Gate; GateKind::ALL.len()],
}

/// One core's access to the [`Budget`].
pub struct CoreBudget {
    pub sizes: BufferSizes,
    pub input: Credit,
    pub output: Credit,
    queues: [GateQueue; GateKind::ALL.len()],
    overdrafts: Vec<(Permit, StreamId)>,
    /// Connections hold too much input, so each reads only what it has room for.
    pub is_input_short: bool,
}

impl Budget {
    pub fn new(sizes: BufferSizes, cores: usize) -> Self {
        let gate = |kind| match kind {
            GateKind::LongGets => Gate::new(sizes.share_bytes.max(MAX_GET_BYTES / 2), cores),
            _ => Gate::new(sizes.share_bytes, cores),
        };
        let share = || Share::new(sizes.share_bytes, cores);
        Self { sizes, input: share(), output: share(), gates: GateKind::ALL.map(gate) }
    }

    pub fn for_core(&'static self, core: usize) -> CoreBudget {
        CoreBudget {
            sizes: self.sizes,
            input: Credit::new(&self.input),
            output: Credit::new(&self.output),
            queues: GateKind::ALL
                .map(|kind| GateQueue::new(&self.gates[kind as usize], kind, core)),
            overdrafts: Vec::new(),
            is_input_short: false,
        }
    }
}

impl CoreBudget {
    /// Returns the [`Permit::place`] that [`Self::next_permit`] will give the stream.
    pub fn enqueue(&mut self, kind: GateKind, bytes: usize, stream: StreamId) -> u64 {
        // A reply leaves only as fast as the network, so no one reply may fill its gate.
        let most = if kind == GateKind::Replies { self.sizes.share_bytes / 2 } else { usize::MAX };
        self.queues[kind as usize].enqueue(bytes.min(most), stream)
    }

    /// Has [`Self::next_permit`] let the stream in ahead of its place, with all that it takes charged
    /// to the share.
    pub fn overdraw(&mut self, kind: GateKind, place: u64, stream: StreamId) {
        self.overdrafts.push((Permit { kind, place, bytes: 0 }, stream));
    }

    pub fn time_stuck(&mut self, kind: GateKind, now: Instant) -> Duration {
        self.queues[kind as usize].time_stuck(now)
    }

    /// A permit whose turn has come. Release it if the stream no longer wants it.
    #[inline]
    pub fn next_permit(&mut self) -> Option<(Permit, StreamId)> {
        self.queues.iter_mut().find_map(GateQueue::next_permit).or_else(|| self.overdrafts.pop())
    }

    pub fn release(&mut self, mut permit: Permit) {
        self.shrink(&mut permit, 0);
    }

    pub fn shrink(&mut self, permit: &mut Permit, bytes: usize) {
        self.queues[permit.kind as usize].shrink(permit, bytes);
    }

    /// Whether any connection of the process waits at this gate.
    pub fn is_contended(&self, kind: GateKind) -> bool {
        self.queues[kind as usize].is_contended()
    }

    /// Returns spare credit, and wakes the cores whose turn at a gate has come.
    #[inline]
    pub fn end_turn(&mut self, mailboxes: &Mailboxes) {
        self.input.return_spare();
        self.output.return_spare();
        self.queues.iter_mut().for_each(|queue| queue.wake(|core| mailboxes.all()[core].nudge()));
    }
}
