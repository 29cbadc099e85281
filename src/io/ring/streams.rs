//! Connected sockets: one multishot receive and at most one send each.
//!
//! A multishot receive takes all that there are buffers for. So a stream whose reads are limited has
//! a poll in its place, and is read by system calls. So is one that carries large values.

use std::collections::VecDeque;
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsRawFd;

use io_uring::opcode;
use io_uring::types::Fd;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use slab::Slab;
use socket2::Socket;

use super::provided::ProvidedBuffers;
use super::queue::{Completion, Kind, Queue};
use crate::base::output::Output;
use crate::io::backlog::{self, Undelivered, Unread};
use crate::io::direct::{self, LargeReads};
use crate::io::driver::{Event, StreamId, hang_up, unsent};

const GROUP: u16 = 0;
/// All of them together are the most that a paused stream can still receive.
const MAX_BUFFERS: usize = 256;
const MIN_BUFFERS: usize = 8;
/// A 4 KiB value fits with its command line. An odd number of cache lines
/// keeps the starts of the buffers out of each other's cache sets.
const BUFFER_BYTES: usize = 69 * 64;
/// Where memory is short. Small requests from many clients need many buffers more than large ones.
const SMALL_BUFFER_BYTES: usize = 31 * 64;
const LIMITED_READ_BYTES: usize = 16 << 10;
const MAX_SEND_BYTES: usize = 1 << 30;

/// The ring's connected sockets.
pub struct Streams {
    /// A stream stays here, with its socket open, until its operations are over.
    streams: Slab<Stream>,
    buffers: ProvidedBuffers,
    /// Streams that are new, or whose receive stopped, usually for lack of a buffer, oldest first.
    interrupted: VecDeque<StreamId>,
    /// Streams that may still have an operation which they no longer want, oldest first.
    cancelling: Vec<StreamId>,
}

struct Stream {
    socket: Socket,
    receive: Receive,
    wants_input: bool,
    max_read_bytes: Option<usize>,
    large_reads: LargeReads,
    closed: bool,
    is_halted: bool,
    sending: Option<(Output, usize)>,
    /// What `sending` held when a halt ended the send.
    cut_short: Option<(Output, usize)>,
}

impl Stream {
    fn is_at_rest(&self) -> bool {
        matches!(self.receive, Receive::Idle | Receive::Ended) && self.sending.is_none()
    }

    fn read_limit(&self) -> Option<usize> {
        self.large_reads.limit(self.max_read_bytes)
    }

    fn has_unwanted_receive(&self) -> bool {
        match self.receive {
            Receive::Armed => !self.wants_input || self.read_limit().is_some(),
            Receive::Polling => !self.wants_input,
            Receive::Idle | Receive::Ended => false,
        }
    }

    /// Follows a poll. Returns whether more may come.
    #[inline(never)]
    fn read_to_limit(&mut self, stream: StreamId, on_event: &mut dyn FnMut(Event)) -> bool {
        let mut buffer = [MaybeUninit::<u8>::uninit(); LIMITED_READ_BYTES];
        let mut left = self.read_limit().filter(|_| self.wants_input).unwrap_or(0);
        while left > 0 {
            let room = &mut buffer[..left.min(LIMITED_READ_BYTES)];
            match recv(&self.socket, room, RecvFlags::DONTWAIT) {
                Ok(((bytes, spare), 1..)) => {
                    left = if spare.is_empty() { left - bytes.len() } else { 0 };
                    self.large_reads.count(bytes.len());
                    on_event(Event::Received { stream, bytes });
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                _ => return false,
            }
        }
        true
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receive {
    Idle,
    Armed,
    Polling,
    Ended,
}

impl Streams {
    /// # Safety
    /// The result must not be dropped while `queue` has operations under way.
    pub unsafe fn new(queue: &Queue, receive_bytes: usize) -> io::Result<Self> {
        let is_ample = receive_bytes >= MAX_BUFFERS * BUFFER_BYTES;
        let buffer_bytes = if is_ample { BUFFER_BYTES } else { SMALL_BUFFER_BYTES };
        let count = 1 << (receive_bytes / buffer_bytes).clamp(MIN_BUFFERS, MAX_BUFFERS).ilog2();
        Ok(Self {
            streams: Slab::new(),
            // SAFETY: passed on to the caller.
            buffers: unsafe { ProvidedBuffers::register(&queue.ring, GROUP, count, buffer_bytes)? },
            interrupted: VecDeque::new(),
            cancelling: Vec::new(),
        })
    }

    /// Its receive starts with the next wait, so a limit that is set before then holds from the first byte.
    pub fn attach(&mut self, socket: Socket) -> StreamId {
        let id = StreamId(self.streams.insert(Stream {
            socket,
            receive: Receive::Idle,
            wants_input: true,
            max_read_bytes: None,
            large_reads: LargeReads::default(),
            closed: false,
            is_halted: false,
            sending: None,
            cut_short: None,
        }));
        self.interrupted.push_back(id);
        id
    }

    pub fn set_receiving(&mut self, id: StreamId, receiving: bool, queue: &mut Queue) {
        let stream = &mut self.streams[id.0];
        if mem::replace(&mut stream.wants_input, receiving) == receiving {
            return;
        }
        if stream.has_unwanted_receive() {
            queue.cancel(Kind::Receive, id.0);
            self.cancelling.push(id);
        }
        self.arm(id, queue);
    }

    #[inline]
    pub fn limit_reads(&mut self, id: StreamId, max_bytes: Option<usize>) {
        let stream = &mut self.streams[id.0];
        let earlier = mem::replace(&mut stream.max_read_bytes, max_bytes);
        if earlier.is_none() && max_bytes.is_some() && stream.receive == Receive::Armed {
            self.cancelling.push(id);
        }
    }

    pub fn unread(&self, id: StreamId, wanted_bytes: usize) -> Unread {
        backlog::unread(&self.streams[id.0].socket, wanted_bytes)
    }

    pub fn undelivered(&self, id: StreamId) -> Undelivered {
        let stream = &self.streams[id.0];
        backlog::undelivered(&stream.socket, &stream.sending)
    }

    pub fn read_into(&mut self, id: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        let stream = &mut self.streams[id.0];
        if stream.receive == Receive::Armed && !stream.has_unwanted_receive() {
            self.cancelling.push(id);
        }
        stream.large_reads.expect();
        match stream.receive {
            Receive::Idle | Receive::Polling => {
                direct::read_into(&stream.socket, buffer, max_bytes)
            }
            // An armed receive may already hold earlier bytes.
            Receive::Armed | Receive::Ended => 0,
        }
    }

    #[inline]
    pub fn send(&mut self, id: StreamId, output: Output, queue: &mut Queue) {
        // Replacing the output would free it under the kernel.
        assert!(self.streams[id.0].sending.is_none(), "one send at a time");
        self.send_from(id, output, 0, queue);
    }

    pub fn close(&mut self, id: StreamId, queue: &mut Queue) {
        self.set_receiving(id, false, queue);
        let stream = &mut self.streams[id.0];
        stream.closed = true;
        if stream.sending.is_some() {
            queue.cancel(Kind::Send, id.0);
            self.cancelling.push(id);
        }
        self.release_if_done(id);
    }

    pub fn halt(&mut self, id: StreamId) {
        let stream = &mut self.streams[id.0];
        (stream.is_halted, stream.wants_input) = (true, false);
        self.cancelling.push(id);
    }

    /// Newest first, which is how the kernel finds them soonest.
    pub fn cancel_unwanted(&mut self, queue: &mut Queue) {
        let unwanted = |id: StreamId| {
            let stream = self.streams.get(id.0);
            let receives = stream.is_some_and(Stream::has_unwanted_receive);
            let sends =
                stream.is_some_and(|it| (it.is_halted || it.closed) && it.sending.is_some());
            [receives.then_some(Kind::Receive), sends.then_some(Kind::Send)].into_iter().flatten()
        };
        self.cancelling.retain(|&id| unwanted(id).next().is_some());
        for &id in self.cancelling.iter().rev() {
            unwanted(id).for_each(|kind| queue.cancel(kind, id.0));
        }
    }

    pub fn are_still(&self) -> bool {
        self.streams.iter().all(|(_, stream)| !stream.is_halted || stream.is_at_rest())
    }

    pub fn detach(&mut self, id: StreamId, last: Output) -> (Socket, Output) {
        // Otherwise the kernel could still use its buffer.
        assert!(self.streams[id.0].is_at_rest(), "the driver is still");
        let stream = self.streams.remove(id.0);
        (stream.socket, unsent(stream.cut_short, last))
    }

    /// Restarts no more receives than there can be buffers for, or thousands of
    /// busy streams would each be retried in every turn. Returns whether any remain.
    pub fn restart_receives(&mut self, queue: &mut Queue) -> bool {
        for _ in 0..MAX_BUFFERS {
            let Some(id) = self.interrupted.pop_front() else {
                return false;
            };
            self.arm(id, queue);
        }
        !self.interrupted.is_empty()
    }

    /// # Safety
    /// `completion` must be of a receive here, and not yet given to [`Self::on_receive`].
    #[inline]
    pub unsafe fn peek(&self, completion: &Completion) -> Option<&[u8]> {
        // SAFETY: passed on to the caller.
        Some(unsafe { self.buffers.peek(completion.buffer()?, completion.result().ok()?) })
    }

    #[inline]
    pub fn on_receive(&mut self, completion: &Completion, on_event: &mut dyn FnMut(Event)) {
        let id = StreamId(completion.index);
        let stream = &mut self.streams[id.0];
        if let Some(buffer) = completion.buffer() {
            let deliver = |bytes: &[u8]| {
                if !stream.closed && !bytes.is_empty() {
                    on_event(Event::Received { stream: id, bytes });
                }
            };
            // SAFETY: this is the completion that reported them.
            unsafe { self.buffers.consume(buffer, completion.result().unwrap_or(0), deliver) };
        }
        if !completion.is_last() {
            return;
        }
        let goes_on = match completion.result() {
            Ok(_) if stream.receive == Receive::Polling => stream.read_to_limit(id, on_event),
            result => matches!(result, Ok(1..) | Err(libc::ENOBUFS | libc::ECANCELED)),
        };
        if goes_on {
            stream.receive = Receive::Idle;
            if stream.wants_input {
                self.interrupted.push_back(id);
            }
        } else {
            stream.receive = Receive::Ended;
            if !stream.closed {
                on_event(Event::Ended { stream: id });
            }
        }
        self.release_if_done(id);
    }

    #[inline]
    pub fn on_send(
        &mut self,
        completion: &Completion,
        queue: &mut Queue,
        on_event: &mut dyn FnMut(Event),
    ) {
        let id = StreamId(completion.index);
        let stream = &mut self.streams[id.0];
        let Some((output, sent)) = stream.sending.take() else {
            return;
        };
        match completion.result() {
            _ if stream.closed => self.release_if_done(id),
            // The next to send on a broken stream will learn that it is.
            result if stream.is_halted => {
                stream.cut_short = Some((output, sent + result.unwrap_or(0)));
            }
            Ok(count) if sent + count < output.len() => {
                self.send_from(id, output, sent + count, queue)
            }
            result => on_event(Event::Sent {
                stream: id,
                buffer: output.buffer,
                delivered: result.is_ok(),
            }),
        }
    }

    /// Does nothing unless the stream exists, wants input and has no receive.
    fn arm(&mut self, id: StreamId, queue: &mut Queue) {
        if let Some(stream) = self.streams.get_mut(id.0)
            && stream.wants_input
            && stream.receive == Receive::Idle
        {
            let fd = Fd(stream.socket.as_raw_fd());
            let entry = if stream.read_limit().is_some() {
                stream.receive = Receive::Polling;
                opcode::PollAdd::new(fd, libc::POLLIN as u32).build()
            } else {
                stream.receive = Receive::Armed;
                opcode::RecvMulti::new(fd, GROUP).build()
            };
            // SAFETY: the socket stays open while its receive is armed.
            unsafe { queue.push(Kind::Receive, id.0, entry) };
        }
    }

    #[inline]
    fn send_from(&mut self, id: StreamId, output: Output, sent: usize, queue: &mut Queue) {
        let stream = &mut self.streams[id.0];
        let (output, sent) = stream.sending.insert(match output.has_segments() {
            true => direct::send_segments(&stream.socket, output, sent),
            false => (output, sent),
        });
        let rest = output.slice_at(*sent);
        let send = match rest.len().min(MAX_SEND_BYTES) as u32 {
            // All has gone already, and only the event is still to come.
            0 => opcode::Nop::new().build(),
            bytes => opcode::Send::new(Fd(stream.socket.as_raw_fd()), rest.as_ptr(), bytes)
                .flags(libc::MSG_NOSIGNAL)
                .build(),
        };
        // SAFETY: the stream holds socket and output until the completion, and
        // the output's bytes do not move when the stream does.
        unsafe { queue.push(Kind::Send, id.0, send) };
    }

    fn release_if_done(&mut self, id: StreamId) {
        let stream = &self.streams[id.0];
        if stream.closed && stream.is_at_rest() {
            hang_up(&self.streams.remove(id.0).socket);
        }
    }
}
