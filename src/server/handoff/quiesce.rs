//! Starts the cores, and halts them with nothing under way.
//!
//! A halting core takes no more input, and is settled once it awaits nothing from the kernel or from
//! other cores. It goes on answering mail until all cores are settled. Then it gives up its
//! connections and is parked: it touches nothing until it is started again.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use socket2::Socket;

use crate::server::engine::{EngineParts, SessionSnapshot};
use crate::server::mailbox::Mailboxes;
use crate::server::observe::Telemetry;
use crate::server::roles::{PipelineHost, Role};
use crate::store::Store;

const THROTTLE_FACTOR: u32 = 15;
const MAX_THROTTLE_SLEEP: Duration = Duration::from_millis(15);

/// One core's connections. One that has yet to be admitted has no snapshot.
pub type SavedConnections = Vec<(Socket, Option<SessionSnapshot>)>;

/// How a process came by its items.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Cold,
    Restart,
    Takeover,
}

/// The handle by which another thread starts and halts all cores.
pub struct Workers {
    pub store: &'static Store,
    mailboxes: &'static Mailboxes,
    telemetry: &'static Telemetry,
    role: Role,
    pipeline: Option<&'static PipelineHost>,
    channels: Vec<ControlChannel>,
    halt: Arc<Halt>,
}

/// One end of the channel between a core and [`Workers`]. Connections pass through it both ways.
pub struct ControlChannel {
    sender: Sender<SavedConnections>,
    receiver: Receiver<SavedConnections>,
    halt: Arc<Halt>,
}

#[derive(Default)]
struct Halt {
    is_ordered: AtomicBool,
    unsettled: AtomicUsize,
    /// How many [`Throttle`]s there are.
    throttles: AtomicUsize,
}

/// Slows the cores for as long as it exists.
pub struct Throttle(Arc<Halt>);

impl Drop for Throttle {
    fn drop(&mut self) {
        self.0.throttles.fetch_sub(1, Relaxed);
    }
}

impl ControlChannel {
    fn pair(halt: &Arc<Halt>) -> (Self, Self) {
        let [(to_core, from_workers), (to_workers, from_core)] = [mpsc::channel(), mpsc::channel()];
        (
            Self { sender: to_core, receiver: from_core, halt: Arc::clone(halt) },
            Self { sender: to_workers, receiver: from_workers, halt: Arc::clone(halt) },
        )
    }

    pub fn is_halt_ordered(&self) -> bool {
        self.halt.is_ordered.load(Acquire)
    }

    /// Under a [`Throttle`], blocks for several times as long as the turn has taken.
    #[inline]
    pub fn obey_throttle(&self, turn_time: impl FnOnce() -> Duration) {
        if self.halt.throttles.load(Relaxed) > 0 {
            std::thread::sleep(MAX_THROTTLE_SLEEP.min(THROTTLE_FACTOR * turn_time()));
        }
    }

    /// Says that this core awaits nothing. Returns whether it was the last.
    pub fn settle(&self) -> bool {
        self.halt.unsettled.fetch_sub(1, AcqRel) == 1
    }

    pub fn are_all_settled(&self) -> bool {
        self.halt.unsettled.load(Acquire) == 0
    }

    pub fn send(&self, connections: SavedConnections) {
        let _ = self.sender.send(connections);
    }

    /// Connections that follow the start of a core.
    pub fn try_receive(&self) -> Option<SavedConnections> {
        self.receiver.try_recv().ok()
    }

    /// Blocks. The other end goes only when the process is about to end.
    pub fn receive(&self) -> SavedConnections {
        self.receiver.recv().unwrap_or_else(|_| {
            loop {
                std::thread::park();
            }
        })
    }
}

impl Workers {
    /// Also returns each core's end of its channel.
    pub fn new(parts: &EngineParts, role: Role) -> (Self, Vec<ControlChannel>) {
        let (&EngineParts { store, mailboxes, telemetry, pipeline, .. }, halt) =
            (parts, Arc::default());
        let (channels, of_cores) =
            mailboxes.all().iter().map(|_| ControlChannel::pair(&halt)).unzip();
        (Self { store, mailboxes, telemetry, role, pipeline, channels, halt }, of_cores)
    }

    /// Starts the cores for the first time. Any predecessor must have stopped.
    pub fn start(&self, start: Start, connections: Vec<SavedConnections>) {
        self.telemetry.has_started_warm.store(start != Start::Cold, Relaxed);
        self.role.router().inspect(|router| router.read_spools(start == Start::Takeover));
        self.resume(connections);
    }

    /// The connections are by core. If they are for another number of cores, they are dealt anew.
    pub fn resume(&self, mut connections: Vec<SavedConnections>) {
        let cores = self.channels.len();
        if connections.len() != cores {
            let all = mem::replace(&mut connections, (0..cores).map(|_| Vec::new()).collect());
            all.into_iter()
                .flatten()
                .enumerate()
                .for_each(|(at, it)| connections[at % cores].push(it));
        }
        self.store.forget_wants();
        self.pipeline.inspect(|host| host.start());
        self.channels.iter().zip(connections).for_each(|(channel, its_own)| channel.send(its_own));
    }

    /// Gives more connections to the cores, which must be serving.
    pub fn add(&self, core: usize, connections: SavedConnections) {
        let core = core % self.channels.len();
        self.channels[core].send(connections);
        self.mailboxes.all()[core].nudge();
    }

    /// Halts the cores for good, and sends what replies it can without waiting.
    pub fn stop(&self) {
        self.order_halt();
        for (socket, snapshot) in self.await_halt().into_iter().flatten() {
            let last_replies = snapshot.map(|snapshot| snapshot.output).unwrap_or_default();
            let _ = socket
                .send_with_flags(&last_replies.into_vec(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        }
    }

    pub fn throttle(&self) -> Throttle {
        self.halt.throttles.fetch_add(1, Relaxed);
        Throttle(Arc::clone(&self.halt))
    }

    pub fn order_halt(&self) {
        self.pipeline.inspect(|host| host.pipelines.stop());
        self.halt.unsettled.store(self.channels.len(), Release);
        self.halt.is_ordered.store(true, Release);
        self.mailboxes.nudge_all();
    }

    /// Blocks until every core is parked, and returns their connections.
    pub fn await_halt(&self) -> Vec<SavedConnections> {
        let connections = self.channels.iter().map(ControlChannel::receive).collect();
        self.halt.is_ordered.store(false, Release);
        self.role.router().inspect(|router| router.finish_writing());
        connections
    }
}
