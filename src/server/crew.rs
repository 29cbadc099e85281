//! Starts the cores, and halts them with nothing under way.
//!
//! A halting core takes no more input, and is settled once the kernel and the
//! other cores owe it nothing. It goes on answering mail until all are settled.
//! Then it gives up its clients, and touches nothing until it is started again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};

use socket2::Socket;

use super::routing::Routing;
use super::session::Conversation;
use super::shared::{Shared, Start};

/// One core's connections. One that has yet to be admitted has no conversation.
pub type Clients = Vec<(Socket, Option<Conversation>)>;

#[derive(Default)]
pub struct Halt {
    is_ordered: AtomicBool,
    unsettled: AtomicUsize,
}

impl Halt {
    pub fn is_ordered(&self) -> bool {
        self.is_ordered.load(Acquire)
    }

    /// Returns whether this core was the last.
    pub fn settle(&self) -> bool {
        self.unsettled.fetch_sub(1, AcqRel) == 1
    }

    pub fn all_are_settled(&self) -> bool {
        self.unsettled.load(Acquire) == 0
    }
}

/// One end of the link between a core and the crew.
pub struct Link {
    sender: Sender<Clients>,
    receiver: Receiver<Clients>,
}

impl Link {
    pub fn pair() -> [Self; 2] {
        let [(to_core, from_crew), (to_crew, from_core)] = [mpsc::channel(), mpsc::channel()];
        [
            Self { sender: to_core, receiver: from_core },
            Self { sender: to_crew, receiver: from_crew },
        ]
    }

    pub fn give(&self, clients: Clients) {
        let _ = self.sender.send(clients);
    }

    /// The other end goes only when the process is about to end.
    pub fn take(&self) -> Clients {
        self.receiver.recv().unwrap_or_else(|_| {
            loop {
                std::thread::park();
            }
        })
    }
}

pub struct Crew {
    pub shared: &'static Shared,
    pub links: Vec<Link>,
}

impl Crew {
    /// The clients are by core, and may be fewer.
    pub fn start(&self, clients: Vec<Clients>) {
        let mut clients = clients.into_iter();
        self.shared.store.forget_wants();
        if let Some(routing) = &self.shared.routing {
            let is_takeover = self.shared.start.get() == Some(&Start::Takeover);
            routing.read_spools(&self.shared.settings.routing.environment(), is_takeover);
        }
        self.shared.following.iter().for_each(|following| following.start(self.shared));
        self.links.iter().for_each(|link| link.give(clients.next().unwrap_or_default()));
    }

    /// Halts them for good, and sends what replies it can without waiting.
    pub fn stop(&self) {
        for (socket, conversation) in self.halt().into_iter().flatten() {
            let last_replies = conversation.map(|conversation| conversation.output);
            let _ = socket.send_with_flags(
                &last_replies.unwrap_or_default(),
                libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            );
        }
    }

    pub fn halt(&self) -> Vec<Clients> {
        self.shared.following.iter().for_each(|following| following.pipeline.stop());
        let halt = &self.shared.halt;
        halt.unsettled.store(self.links.len(), Release);
        halt.is_ordered.store(true, Release);
        self.shared.nudge_all();
        let clients = self.links.iter().map(Link::take).collect();
        halt.is_ordered.store(false, Release);
        self.shared.routing.iter().for_each(Routing::finish_writing);
        clients
    }
}
