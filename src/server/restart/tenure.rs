//! The time for which this process owns the file. It ends with a signal or a successor.

use std::io::{self, Read};
use std::time::Duration;
use std::{fs, mem, process, thread};

use nix::unistd;
use parking_lot::Mutex;
use rustix::net::sockopt::socket_peercred;
use socket2::Socket;

use super::channel::{Channel, Hello, Offer, Ready, VERSION, Welcome};
use super::file::MemoryFile;
use super::own_id;
use crate::server::crew::{Clients, Crew};
use crate::server::sockets::Sockets;
use crate::server::{daemon, logging};
use crate::store::Owner;

/// The cores serve meanwhile. A successor may be locking a large cache in memory.
const READY_PATIENCE: Duration = Duration::from_secs(600);
/// Clients wait meanwhile.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);
/// After a failure to accept, usually for lack of descriptors.
const REST: Duration = Duration::from_millis(100);
/// No process id has this bit.
const OFFER: u64 = 1 << 63;

pub struct Tenure {
    /// Locked for as long as the cores are halted.
    helm: Mutex<Helm>,
    sockets: &'static Sockets,
    file: MemoryFile,
    door: Option<Socket>,
}

struct Helm {
    crew: Crew,
    /// How many successors hold the sockets and have not yet failed.
    successors: usize,
}

impl Tenure {
    pub(super) fn begin(
        crew: Crew,
        sockets: &'static Sockets,
        file: MemoryFile,
        door: Option<Socket>,
    ) -> &'static Self {
        let helm = Mutex::new(Helm { crew, successors: 0 });
        let tenure: &'static Self = Box::leak(Box::new(Self { helm, sockets, file, door }));
        if let Some(door) = &tenure.door {
            spawn(move || tenure.answer(door));
        }
        tenure
    }

    /// No successor can win before `act` returns.
    pub fn hold(&self, act: impl FnOnce()) {
        let _helm = self.helm.lock();
        act();
    }

    /// Leaves the file for a later process. The cores stay halted.
    pub fn end(&self) {
        let helm = self.helm.lock();
        helm.crew.stop();
        helm.crew.shared.store.set_owner(Owner::NOBODY);
        // A successor that is on its way starts with these.
        if helm.successors == 0 {
            self.sockets.release();
            if self.door.is_some() {
                let _ = self.file.socket_path().and_then(fs::remove_file);
            }
        }
        mem::forget(helm);
    }

    /// Each successor gets a thread, so that one that hangs keeps no other waiting.
    fn answer(&'static self, door: &'static Socket) {
        loop {
            match door.accept() {
                Ok((socket, _)) => spawn(move || {
                    if let Err(error) = self.receive(socket, door) {
                        tracing::warn!("a takeover failed, and this process goes on: {error}");
                    }
                }),
                Err(_) => thread::sleep(REST),
            }
        }
    }

    /// Ends the process if the successor wins.
    fn receive(&self, socket: Socket, door: &Socket) -> io::Result<()> {
        let uid = socket_peercred(&socket)?.uid;
        if !uid.is_root() && uid.as_raw() != unistd::geteuid().as_raw() {
            return Err(io::Error::other(format!("user {} may not take over", uid.as_raw())));
        }
        let mut channel = Channel::new(socket.into(), READY_PATIENCE);
        let (Hello { version, pid }, _) = channel.receive()?;
        if version != VERSION {
            let cause = format!(
                "the old program speaks takeover version {VERSION}, and the new one {version}"
            );
            channel.send(&Welcome { refusal: Some(cause.clone()), pid: process::id() }, [])?;
            return Err(io::Error::other(cause));
        }
        self.helm.lock().successors += 1;
        let welcome = Welcome { refusal: None, pid: process::id() };
        let ready = channel
            .send(&welcome, [door].into_iter().chain(self.sockets.all()))
            .and_then(|()| channel.receive::<Ready>());
        let mut helm = self.helm.lock();
        helm.successors -= 1;
        ready?;
        hand_over(&helm.crew, &mut channel)?;
        daemon::report_successor(pid);
        tracing::info!("handed over to process {pid}");
        logging::flush();
        // The files and sockets are the successor's now, so nothing may clean them up.
        process::exit(0)
    }
}

/// After an error, the cores are serving again.
fn hand_over(crew: &Crew, channel: &mut Channel) -> io::Result<()> {
    // It must differ from earlier offers, which a successor that hung may still hold.
    let (store, offered) = (&crew.shared.store, Owner(OFFER | getrandom::u64()?));
    let (sockets, by_core): (Vec<Vec<_>>, _) =
        crew.halt().into_iter().map(|clients| clients.into_iter().unzip()).unzip();
    store.set_owner(offered);
    let offer = Offer { owner: offered.0, by_core };
    channel.allow(COMMIT_PATIENCE);
    let outcome =
        channel.send(&offer, sockets.iter().flatten()).and_then(|()| channel.read_exact(&mut [0]));
    if !store.change_owner(offered, own_id()) {
        return Ok(());
    }
    let pair_up = |(sockets, conversations): (Vec<_>, Vec<_>)| -> Clients {
        sockets.into_iter().zip(conversations).collect()
    };
    crew.start(sockets.into_iter().zip(offer.by_core).map(pair_up).collect());
    outcome.and(Err(io::Error::other("the other process did not take the offer")))
}

fn spawn(run: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name("takeover".into()).spawn(run) {
        tracing::warn!("cannot start a thread for takeovers: {error}");
    }
}
