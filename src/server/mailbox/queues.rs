//! The queues through which other threads reach a core.

use std::ops::Index;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;
use socket2::Socket;

use super::batch::Batch;
use super::core_id::CoreId;
use super::doorbell::Doorbell;
use crate::io::Waker;

/// How many batches one core may have out with another.
pub const CREDITS: usize = 2;

/// The mailbox of each core.
pub struct Mailboxes(Box<[Mailbox]>);

/// What is posted to one core, and the doorbell that wakes it.
pub struct Mailbox {
    batches: ArrayQueue<Box<Batch>>,
    /// Bounded by what this core's sessions may have pending.
    late_batches: SegQueue<Box<Batch>>,
    /// Bounded by the limit on connections.
    connections: SegQueue<(Socket, ConnectionPermit)>,
    /// From this process's pipeline. They stay here while the core is halted.
    pipeline_connections: SegQueue<Socket>,
    open_connections: CachePadded<AtomicUsize>,
    is_nudged: AtomicBool,
    pub doorbell: CachePadded<Doorbell>,
    waker: Waker,
}

/// Counts a connection as open on one core, until it is dropped.
pub struct ConnectionPermit(&'static AtomicUsize);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Mailboxes {
    /// With one waker for each core.
    pub fn new(wakers: &[Waker]) -> Self {
        let mailbox = |waker: &Waker| Mailbox {
            batches: ArrayQueue::new(2 * CREDITS * wakers.len()),
            late_batches: SegQueue::new(),
            connections: SegQueue::new(),
            pipeline_connections: SegQueue::new(),
            open_connections: CachePadded::default(),
            is_nudged: false.into(),
            doorbell: CachePadded::default(),
            waker: waker.clone(),
        };
        Self(wakers.iter().map(mailbox).collect())
    }

    pub fn all(&self) -> &[Mailbox] {
        &self.0
    }

    pub fn nudge_all(&self) {
        self.0.iter().for_each(Mailbox::nudge);
    }

    pub fn open_connections(&self) -> usize {
        self.0.iter().map(Mailbox::open_connections).sum()
    }
}

impl Index<CoreId> for Mailboxes {
    type Output = Mailbox;

    #[inline]
    fn index(&self, core: CoreId) -> &Mailbox {
        &self.0[core.0]
    }
}

impl Mailbox {
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    pub fn permit(&'static self) -> ConnectionPermit {
        self.open_connections.fetch_add(1, Ordering::Relaxed);
        ConnectionPermit(&self.open_connections)
    }

    pub fn open_connections(&self) -> usize {
        self.open_connections.load(Ordering::Relaxed)
    }

    pub fn post_batch(&self, batch: Box<Batch>) {
        if batch.is_late {
            self.late_batches.push(batch);
        } else {
            let posted = self.batches.push(batch).is_ok();
            assert!(posted, "there is room for every core's credits, in both directions");
        }
        self.ring();
    }

    pub fn post_connection(&'static self, socket: Socket) {
        self.connections.push((socket, self.permit()));
        self.ring();
    }

    pub fn post_pipeline_connection(&self, socket: Socket) {
        self.pipeline_connections.push(socket);
        self.nudge();
    }

    /// Makes the core take a turn, and see what was done before this call.
    pub fn nudge(&self) {
        self.is_nudged.swap(true, Ordering::Release);
        self.ring();
    }

    pub fn clear_nudge(&self) {
        self.is_nudged.swap(false, Ordering::Acquire);
    }

    pub fn has_mail(&self) -> bool {
        !(self.batches.is_empty() && self.late_batches.is_empty() && self.connections.is_empty())
            || self.is_nudged.load(Ordering::Relaxed)
    }

    /// The batches that are here now, so that a busy sender cannot prolong a turn.
    pub fn batches(&self) -> impl Iterator<Item = Box<Batch>> {
        let late = (0..self.late_batches.len()).map_while(|_| self.late_batches.pop());
        late.chain((0..self.batches.len()).map_while(|_| self.batches.pop()))
    }

    pub fn connections(&self) -> impl Iterator<Item = (Socket, ConnectionPermit)> {
        (0..self.connections.len()).map_while(|_| self.connections.pop())
    }

    pub fn pipeline_connections(&self) -> impl Iterator<Item = Socket> {
        std::iter::from_fn(|| self.pipeline_connections.pop())
    }

    fn ring(&self) {
        if self.doorbell.must_ring() {
            self.waker.wake();
        }
    }
}
