//! One receive queue of the interface, as its core serves it: frames in, and replies out.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;

use super::bpf::SocketMap;
use super::frame::{Frame, guess_payload};
use super::socket::XdpSocket;
use crate::io::driver::{DATAGRAM_BYTES, Endpoint, Event, Ingress, Input, ReturnPath};

/// How soon a core looks again at a card that has no room.
const RETRY_INTERVAL: Duration = Duration::from_micros(200);
/// A card that sends nothing for this long is taken to be down.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

/// One queue's counts. Only its core adds to them.
#[derive(Default)]
pub struct FrameCounts {
    pub received: AtomicU64,
    pub sent: AtomicU64,
    pub dropped: AtomicU64,
}

/// A receive queue's socket, and the replies that wait for room in it.
pub struct XdpQueue {
    number: u32,
    socket: XdpSocket,
    map: Arc<SocketMap>,
    counts: Arc<CachePadded<FrameCounts>>,
    /// The driver's user bounds these, since it has not been told that they are sent.
    backlog: VecDeque<Reply>,
    /// The buffers of replies that have been framed or dropped.
    spent: Vec<Vec<u8>>,
    progress: Progress,
}

struct Reply {
    source: Endpoint,
    destination: Endpoint,
    buffer: Vec<u8>,
    framed_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Flowing,
    BlockedSince(Instant),
    /// Until the card sends again, nothing waits for it.
    Stalled,
}

impl XdpQueue {
    pub(super) fn new(
        number: u32,
        socket: XdpSocket,
        map: Arc<SocketMap>,
        counts: Arc<CachePadded<FrameCounts>>,
    ) -> Self {
        let (backlog, spent) = Default::default();
        Self { number, socket, map, counts, backlog, spent, progress: Progress::Flowing }
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.handle.as_fd()
    }

    /// While its socket is not in the map, the queue's frames go to the kernel.
    pub(super) fn set_redirecting(&self, redirecting: bool) -> io::Result<()> {
        if redirecting {
            self.map.insert(self.number, self.descriptor())
        } else {
            self.map.remove(self.number)
        }
    }

    pub(super) fn has_frames(&self) -> bool {
        self.socket.frames().len() > 0
    }

    pub(super) fn preview(&self, max_frames: usize, show: &mut dyn FnMut(Input)) {
        let payloads = self.socket.frames().take(max_frames).filter_map(guess_payload);
        payloads.map(Input::Datagram).for_each(show);
    }

    /// `index` is the queue's place in its driver.
    pub(super) fn receive(
        &mut self,
        index: usize,
        max_frames: usize,
        on_event: &mut dyn FnMut(Event),
    ) {
        let frames = self.socket.frames().take(max_frames);
        let count = frames.len();
        for bytes in frames {
            let Some(Frame { source, destination, payload }) = Frame::parse(bytes) else {
                add(&self.counts.dropped, 1);
                continue;
            };
            let path = ReturnPath { queue: index as u16, local: destination, peer_mac: source.mac };
            let ingress = Ingress::Queue(path);
            on_event(Event::Datagram { ingress, peer: source.address, bytes: payload });
        }
        if count > 0 {
            self.socket.release(count);
            add(&self.counts.received, count);
        }
    }

    #[inline]
    pub(super) fn send(&mut self, source: Endpoint, destination: Endpoint, buffer: Vec<u8>) {
        let mut reply = Reply { source, destination, buffer, framed_bytes: 0 };
        if self.backlog.is_empty() && reply.frame(&mut self.socket, &self.counts) {
            self.spent.push(reply.buffer);
        } else {
            self.backlog.push_back(reply);
        }
    }

    pub(super) fn report_sent(&mut self, on_event: &mut dyn FnMut(Event)) {
        self.spent.drain(..).for_each(|buffer| on_event(Event::DatagramSent { buffer }));
    }

    /// Gives the card what it will take, and returns how long the core may sleep.
    pub(super) fn flush(&mut self) -> Duration {
        self.socket.resume_receiving();
        while let Some(reply) = self.backlog.front_mut()
            && reply.frame(&mut self.socket, &self.counts)
        {
            self.spent.extend(self.backlog.pop_front().map(|reply| reply.buffer));
        }
        add(&self.counts.dropped, self.socket.transmit());
        let timeout = if self.socket.reclaim() > 0 {
            self.progress = Progress::Flowing;
            if self.has_unsent() { Duration::ZERO } else { Duration::MAX }
        } else if self.has_unsent() {
            self.on_blocked()
        } else {
            self.progress = Progress::Flowing;
            Duration::MAX
        };
        if self.spent.is_empty() { timeout } else { Duration::ZERO }
    }

    pub(super) fn is_still(&self) -> bool {
        self.spent.is_empty()
            && self.backlog.is_empty()
            && (self.progress == Progress::Stalled || !self.socket.has_unsent())
    }

    fn has_unsent(&self) -> bool {
        !self.backlog.is_empty() || self.socket.has_unsent()
    }

    /// Returns how long the core may sleep.
    #[cold]
    fn on_blocked(&mut self) -> Duration {
        match self.progress {
            Progress::Flowing => self.progress = Progress::BlockedSince(Instant::now()),
            Progress::BlockedSince(start) if start.elapsed() < STALL_TIMEOUT => {}
            Progress::BlockedSince(_) | Progress::Stalled => {
                for Reply { buffer, framed_bytes, .. } in self.backlog.drain(..) {
                    let frames = (buffer.len() - framed_bytes).div_ceil(DATAGRAM_BYTES);
                    add(&self.counts.dropped, frames);
                    self.spent.push(buffer);
                }
                self.progress = Progress::Stalled;
                return Duration::MAX;
            }
        }
        RETRY_INTERVAL
    }
}

impl Reply {
    /// Returns whether the socket had room for all its datagrams.
    #[inline]
    fn frame(&mut self, socket: &mut XdpSocket, counts: &FrameCounts) -> bool {
        for payload in self.buffer[self.framed_bytes..].chunks(DATAGRAM_BYTES) {
            if !socket.has_room() {
                return false;
            }
            let frame = Frame { source: self.source, destination: self.destination, payload };
            let is_queued = socket.push(|chunk| frame.write(chunk));
            add(if is_queued { &counts.sent } else { &counts.dropped }, 1);
            self.framed_bytes += payload.len();
        }
        true
    }
}

#[inline]
fn add(count: &AtomicU64, amount: usize) {
    count.store(count.load(Relaxed) + amount as u64, Relaxed);
}
