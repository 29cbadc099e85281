//! AF_XDP, as a layer over either driver. Its user sees datagrams, wherever they came in.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::queue::XdpQueue;
use super::socket::RECEIVE_CHUNKS;
use crate::base::output::Output;
use crate::base::transfer::Transfer;
use crate::io::backlog::{Undelivered, Unread};
use crate::io::driver::{
    DatagramDriver, Driver, Endpoint, Event, Ingress, Input, PortId, StreamDriver, StreamId,
};

/// From each queue.
const FRAMES_PER_TURN: usize = 64;

/// A driver with some of an interface's receive queues. All else passes straight to the driver below.
pub struct XdpDriver {
    below: Box<dyn Driver>,
    queues: Vec<XdpQueue>,
    redirection: Redirection,
    is_receiving: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Redirection {
    Off,
    On,
    /// The next drain reports all that the rings hold, and is the last to read them.
    Ending,
}

impl XdpDriver {
    /// The queues get no frames until [`DatagramDriver::set_redirecting`].
    pub fn over(mut below: Box<dyn Driver>, queues: Vec<XdpQueue>) -> io::Result<Self> {
        for queue in &queues {
            below.watch(queue.descriptor().try_clone_to_owned()?)?;
        }
        Ok(Self { below, queues, redirection: Redirection::Off, is_receiving: true })
    }

    fn are_queues_still(&self) -> bool {
        self.redirection == Redirection::Off && self.queues.iter().all(XdpQueue::is_still)
    }

    /// How many frames the next drain may take from each queue.
    fn max_frames(&self) -> usize {
        match self.redirection {
            Redirection::On if self.is_receiving => FRAMES_PER_TURN,
            Redirection::Ending => RECEIVE_CHUNKS as usize,
            Redirection::On | Redirection::Off => 0,
        }
    }
}

impl StreamDriver for XdpDriver {
    fn listen(&mut self, listener: Socket) -> io::Result<()> {
        self.below.listen(listener)
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.below.set_accepting(accepting);
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        self.below.attach(socket)
    }

    fn set_receiving(&mut self, stream: StreamId, receiving: bool) {
        self.below.set_receiving(stream, receiving);
    }

    fn limit_reads(&mut self, stream: StreamId, max_bytes: Option<usize>) {
        self.below.limit_reads(stream, max_bytes);
    }

    fn unread(&self, stream: StreamId, wanted_bytes: usize) -> Unread {
        self.below.unread(stream, wanted_bytes)
    }

    fn undelivered(&self, stream: StreamId) -> Undelivered {
        self.below.undelivered(stream)
    }

    fn read_into(&mut self, stream: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        self.below.read_into(stream, buffer, max_bytes)
    }

    fn send(&mut self, stream: StreamId, output: Output) {
        self.below.send(stream, output);
    }

    fn close(&mut self, stream: StreamId) {
        self.below.close(stream);
    }

    fn halt(&mut self, stream: StreamId) {
        self.below.halt(stream);
    }

    fn detach(&mut self, stream: StreamId, last: Output) -> (Socket, Output) {
        self.below.detach(stream, last)
    }
}

impl DatagramDriver for XdpDriver {
    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId> {
        self.below.attach_port(socket)
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.is_receiving = receiving;
        self.below.set_receiving_datagrams(receiving);
    }

    fn set_redirecting(&mut self, redirecting: bool) {
        self.redirection = if redirecting { Redirection::On } else { Redirection::Ending };
        for queue in &self.queues {
            if let Err(error) = queue.set_redirecting(redirecting) {
                tracing::error!("cannot switch AF_XDP for queue {}: {error}", queue.number());
            }
        }
    }

    fn send_datagram(&mut self, ingress: Ingress, peer: SocketAddr, buffer: Vec<u8>) {
        let Ingress::Queue(path) = ingress else {
            return self.below.send_datagram(ingress, peer, buffer);
        };
        let destination = Endpoint { mac: path.peer_mac, address: peer };
        self.queues[usize::from(path.queue)].send(path.local, destination, buffer);
    }
}

impl Driver for XdpDriver {
    fn now(&self) -> Instant {
        self.below.now()
    }

    fn is_still(&self) -> bool {
        self.are_queues_still() && self.below.is_still()
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        let was_still = self.are_queues_still();
        let timeout = self.queues.iter_mut().map(XdpQueue::flush).fold(timeout, Duration::min);
        // The driver below wakes only for frames that come after this look.
        let has_input = self.redirection == Redirection::Ending
            || (self.max_frames() > 0 && self.queues.iter().any(XdpQueue::has_frames));
        // No event tells a halting core that the card has taken its last frames.
        let has_settled = !was_still && self.are_queues_still();
        self.below.wait(if has_input || has_settled { Duration::ZERO } else { timeout })
    }

    fn transfer(&mut self, file: &'static File, transfer: Transfer) {
        self.below.transfer(file, transfer);
    }

    fn preview(&mut self, show: &mut dyn FnMut(Input)) {
        self.below.preview(show);
        self.queues.iter().for_each(|queue| queue.preview(self.max_frames(), show));
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        self.below.drain(on_event);
        let max_frames = self.max_frames();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.report_sent(on_event);
            queue.receive(index, max_frames, on_event);
        }
        if self.redirection == Redirection::Ending {
            self.redirection = Redirection::Off;
        }
    }

    fn shed_buffers(&mut self) {
        self.below.shed_buffers();
    }
}
