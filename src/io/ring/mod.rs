//! The io_uring driver: multishot accept and receive into provided buffers,
//! with all of a turn's sends and its wait in one system call.

#![allow(unsafe_code)]

mod files;
mod ports;
mod provided;
mod queue;
mod sleep;
mod streams;

use std::fs::File;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use io_uring::opcode;
use io_uring::types::Fd;
use socket2::Socket;

use super::backlog::{Undelivered, Unread};
use super::driver::{
    DatagramDriver, Driver, DriverSizes, Event, Ingress, Input, PortId, StreamDriver, StreamId,
};
use super::waker::Waker;
use crate::base::output::Output;
use crate::base::transfer::Transfer;
use files::Files;
use ports::Ports;
use queue::{Completion, Kind, Queue};
use streams::Streams;

/// The driver on one io_uring.
pub struct Ring {
    queue: Queue,
    /// These two hold memory that the kernel uses: see `drop`.
    streams: ManuallyDrop<Streams>,
    ports: ManuallyDrop<Ports>,
    files: Files,
    listeners: Vec<Listener>,
    accepting: bool,
    waker: Waker,
    /// Those of [`Driver::watch`].
    watched: Vec<OwnedFd>,
    completions: Vec<Completion>,
}

struct Listener {
    socket: Socket,
    is_armed: bool,
}

impl Ring {
    /// Only the calling thread can use the result, which is not `Send`.
    pub fn new(waker: Waker, sizes: DriverSizes) -> io::Result<Self> {
        let queue = Queue::new(&waker)?;
        // SAFETY: nothing is under way yet, and later `drop` cancels everything first.
        let (streams, ports) = unsafe {
            (Streams::new(&queue, sizes.receive_bytes)?, Ports::new(&queue, sizes.receive_bytes)?)
        };
        let mut ring = Self {
            queue,
            streams: ManuallyDrop::new(streams),
            ports: ManuallyDrop::new(ports),
            files: Files::default(),
            listeners: Vec::new(),
            accepting: true,
            waker,
            watched: Vec::new(),
            completions: Vec::new(),
        };
        if !ring.queue.watches_waker() {
            ring.poll(0);
        }
        Ok(ring)
    }

    /// Index 0 is the waker, and the watched descriptors follow it.
    fn poll(&mut self, index: usize) {
        let watched = index.checked_sub(1).map(|index| self.watched[index].as_raw_fd());
        let fd = Fd(watched.unwrap_or(self.waker.as_raw_fd()));
        let poll = opcode::PollAdd::new(fd, libc::POLLIN as u32);
        // SAFETY: the descriptor lives as long as `self`.
        unsafe { self.queue.push(Kind::Wake, index, poll.multi(true).build()) };
    }

    fn accept(&mut self, index: usize) {
        if !self.accepting || mem::replace(&mut self.listeners[index].is_armed, true) {
            return;
        }
        let accept = opcode::AcceptMulti::new(Fd(self.listeners[index].socket.as_raw_fd()));
        // SAFETY: listeners live as long as `self`.
        unsafe { self.queue.push(Kind::Accept, index, accept.flags(libc::SOCK_CLOEXEC).build()) };
    }

    fn on_accept(&mut self, completion: &Completion, on_event: &mut dyn FnMut(Event)) {
        self.listeners[completion.index].is_armed = !completion.is_last();
        match completion.result() {
            // SAFETY: the kernel has just made this descriptor, for us alone.
            Ok(fd) => on_event(Event::Accepted(unsafe { Socket::from_raw_fd(fd as RawFd) })),
            Err(libc::ECANCELED) => {}
            Err(errno) => {
                return on_event(Event::AcceptFailed(io::Error::from_raw_os_error(errno)));
            }
        }
        self.accept(completion.index);
    }

    /// A cancellation misses a multishot operation that is between two shots, so it is repeated for
    /// all that are left once the earlier ones have completed.
    fn cancel_unwanted(&mut self) {
        for (index, listener) in self.listeners.iter().enumerate() {
            if listener.is_armed && !self.accepting {
                self.queue.cancel(Kind::Accept, index);
            }
        }
        self.ports.cancel_unwanted(&mut self.queue);
        self.streams.cancel_unwanted(&mut self.queue);
    }
}

impl StreamDriver for Ring {
    fn listen(&mut self, socket: Socket) -> io::Result<()> {
        self.listeners.push(Listener { socket, is_armed: false });
        self.accept(self.listeners.len() - 1);
        Ok(())
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.accepting = accepting;
        (0..self.listeners.len()).for_each(|index| self.accept(index));
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        Ok(self.streams.attach(socket))
    }

    fn set_receiving(&mut self, stream: StreamId, receiving: bool) {
        self.streams.set_receiving(stream, receiving, &mut self.queue);
    }

    fn limit_reads(&mut self, stream: StreamId, max_bytes: Option<usize>) {
        self.streams.limit_reads(stream, max_bytes);
    }

    fn unread(&self, stream: StreamId, wanted_bytes: usize) -> Unread {
        self.streams.unread(stream, wanted_bytes)
    }

    fn undelivered(&self, stream: StreamId) -> Undelivered {
        self.streams.undelivered(stream)
    }

    fn read_into(&mut self, stream: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        self.streams.read_into(stream, buffer, max_bytes)
    }

    fn send(&mut self, stream: StreamId, output: Output) {
        self.streams.send(stream, output, &mut self.queue);
    }

    fn close(&mut self, stream: StreamId) {
        self.streams.close(stream, &mut self.queue);
    }

    fn halt(&mut self, stream: StreamId) {
        self.streams.halt(stream);
    }

    fn detach(&mut self, stream: StreamId, last: Output) -> (Socket, Output) {
        self.streams.detach(stream, last)
    }
}

impl DatagramDriver for Ring {
    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId> {
        Ok(self.ports.attach(socket))
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.ports.set_receiving(receiving, &mut self.queue);
    }

    fn send_datagram(&mut self, ingress: Ingress, peer: SocketAddr, buffer: Vec<u8>) {
        self.ports.send(ingress.port(), peer, buffer, &mut self.queue);
    }
}

impl Driver for Ring {
    fn is_still(&self) -> bool {
        !self.queue.is_cancelling()
            && self.listeners.iter().all(|listener| !listener.is_armed)
            && self.ports.are_still()
            && self.streams.are_still()
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        if !self.queue.is_cancelling() {
            self.cancel_unwanted();
        }
        self.ports.restart_receives(&mut self.queue);
        let more_to_restart = self.streams.restart_receives(&mut self.queue);
        self.queue.enter(if more_to_restart { Duration::ZERO } else { timeout })
    }

    fn watch(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        self.watched.push(descriptor);
        self.poll(self.watched.len());
        Ok(())
    }

    fn transfer(&mut self, file: &'static File, transfer: Transfer) {
        self.files.start(file, transfer, &mut self.queue);
    }

    fn preview(&mut self, show: &mut dyn FnMut(Input)) {
        self.queue.collect(&mut self.completions);
        for completion in &self.completions {
            // SAFETY: these completions stay unconsumed until `drain`.
            let input = unsafe {
                match completion.kind {
                    Kind::Receive => self.streams.peek(completion).map(Input::Stream),
                    Kind::ReceiveDatagram => self.ports.peek(completion).map(Input::Datagram),
                    _ => None,
                }
            };
            input.into_iter().for_each(&mut *show);
        }
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        let mut completions = mem::take(&mut self.completions);
        self.queue.collect(&mut completions);
        for completion in completions.drain(..) {
            match completion.kind {
                Kind::Receive => self.streams.on_receive(&completion, on_event),
                Kind::Send => self.streams.on_send(&completion, &mut self.queue, on_event),
                Kind::ReceiveDatagram => self.ports.on_receive(&completion, on_event),
                Kind::SendDatagram => self.ports.on_send(&completion, &mut self.queue, on_event),
                Kind::Transfer => self.files.on_completion(&completion, on_event),
                Kind::Accept => self.on_accept(&completion, on_event),
                Kind::Wake if completion.is_last() => self.poll(completion.index),
                Kind::Wake => {}
                Kind::Cancel => self.queue.on_cancel(),
            }
        }
        self.completions = completions;
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // If the kernel might still use the memory, it has to leak.
        if self.queue.cancel_all().is_ok() {
            // SAFETY: nothing is under way, and neither field is used again.
            unsafe {
                ManuallyDrop::drop(&mut self.streams);
                ManuallyDrop::drop(&mut self.ports);
            }
        }
    }
}
