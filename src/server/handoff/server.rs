//! The running process's side of a takeover. It owns the memory file until a signal or a successor comes.

use std::io::{self, Read};
use std::time::Duration;
use std::{fs, mem, process, thread};

use nix::unistd;
use parking_lot::Mutex;
use rustix::net::sockopt::socket_peercred;
use socket2::Socket;

use super::channel::{HandoffChannel, Hello, Offer, Ready, VERSION, Welcome};
use super::late::LateConnections;
use super::memory_file::MemoryFile;
use super::process::{Process, own_id};
use super::quiesce::{SavedConnections, Workers};
use crate::server::observe::logging;
use crate::store::Owner;

/// For a successor to get ready, while the cores serve. A successor may be locking a large cache in memory.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// For its next message, while the cores are slowed for it.
const THROTTLE_TIMEOUT: Duration = Duration::from_secs(60);
/// For a successor to take the offer, while clients wait.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failure to accept, usually for lack of descriptors.
const BACKOFF: Duration = Duration::from_millis(100);
/// No process id has this bit.
const OFFER: u64 = 1 << 63;

/// Answers the handoff socket, and halts the cores for a successor.
pub struct HandoffServer {
    /// Locked for as long as the cores are halted.
    control: Mutex<Control>,
    process: &'static dyn Process,
    file: MemoryFile,
    handoff_socket: Option<Socket>,
}

struct Control {
    workers: Workers,
    /// How many successors hold the sockets and have not yet failed.
    successors: usize,
}

impl HandoffServer {
    pub(super) fn begin(
        workers: Workers,
        process: &'static dyn Process,
        file: MemoryFile,
        handoff_socket: Option<Socket>,
    ) -> &'static Self {
        let control = Mutex::new(Control { workers, successors: 0 });
        let handoff_server: &'static Self =
            Box::leak(Box::new(Self { control, process, file, handoff_socket }));
        if let Some(handoff_socket) = &handoff_server.handoff_socket {
            spawn(move || handoff_server.answer(handoff_socket));
        }
        handoff_server
    }

    /// No successor can win before `act` returns.
    pub fn hold(&self, act: impl FnOnce()) {
        let _control = self.control.lock();
        act();
    }

    /// Leaves the file for a later process. The cores stay halted.
    pub fn end(&self) {
        let control = self.control.lock();
        control.workers.stop();
        control.workers.store.set_owner(Owner::NOBODY);
        // A successor that is on its way starts with these.
        if control.successors == 0 {
            self.process.release_sockets();
            if self.handoff_socket.is_some() {
                let _ = self.file.socket_path().and_then(fs::remove_file);
            }
        }
        mem::forget(control);
    }

    /// Each successor gets a thread, so that one that hangs keeps no other waiting.
    fn answer(&'static self, handoff_socket: &'static Socket) {
        loop {
            match handoff_socket.accept() {
                Ok((socket, _)) => spawn(move || {
                    if let Err(error) = self.receive(socket, handoff_socket) {
                        tracing::warn!("a takeover failed, and this process goes on: {error}");
                    }
                }),
                Err(_) => thread::sleep(BACKOFF),
            }
        }
    }

    /// Ends the process if the successor wins.
    fn receive(&self, socket: Socket, handoff_socket: &Socket) -> io::Result<()> {
        let uid = socket_peercred(&socket)?.uid;
        if !uid.is_root() && uid.as_raw() != unistd::geteuid().as_raw() {
            return Err(io::Error::other(format!("user {} may not take over", uid.as_raw())));
        }
        let mut channel = HandoffChannel::new(socket.into(), READY_TIMEOUT);
        let (Hello { version, pid, takes_late }, _) = channel.receive()?;
        let welcome = Welcome { refusal: None, pid: process::id(), can_throttle: true };
        if version != VERSION {
            let cause = format!(
                "the old program speaks takeover version {VERSION}, and the new one {version}"
            );
            channel.send(&Welcome { refusal: Some(cause.clone()), ..welcome }, [])?;
            return Err(io::Error::other(cause));
        }
        // A successor may read the index to copy it, so no page of that may get another use.
        let reader = {
            let mut control = self.control.lock();
            control.successors += 1;
            control.workers.store.reader()
        };
        let ready = channel
            .send(&welcome, [handoff_socket].into_iter().chain(self.process.sockets()))
            .and_then(|()| self.await_ready(&mut channel));
        // A write may be waiting for those pages, and the cores halt only once it is done.
        drop(reader);
        let mut control = self.control.lock();
        control.successors -= 1;
        ready?;
        hand_over(&control.workers, &mut channel, takes_late)?;
        self.process.report_successor(pid);
        tracing::info!("handed over to process {pid}");
        logging::flush();
        // The files and sockets are the successor's now, so nothing may clean them up.
        process::exit(0)
    }

    fn await_ready(&self, channel: &mut HandoffChannel) -> io::Result<()> {
        let mut throttle = None;
        while channel.receive::<Ready>()?.0.is_behind {
            channel.allow(THROTTLE_TIMEOUT);
            throttle.get_or_insert_with(|| {
                tracing::info!("serving more slowly, until the new process's copy has caught up");
                self.control.lock().workers.throttle()
            });
        }
        Ok(())
    }
}

/// After an error, the cores are serving again.
fn hand_over(workers: &Workers, channel: &mut HandoffChannel, takes_late: bool) -> io::Result<()> {
    // The offer must differ from earlier offers, which a successor that hung may still hold.
    let (store, offered) = (workers.store, Owner(OFFER | getrandom::u64()?));
    workers.order_halt();
    let mut saved = workers.await_halt();
    let late = if takes_late { LateConnections::take_from(&mut saved) } else { Default::default() };
    let (sockets, by_core): (Vec<Vec<_>>, _) =
        saved.into_iter().map(|connections| connections.into_iter().unzip()).unzip();
    store.set_owner(offered);
    let offer = Offer { owner: offered.0, by_core, late: late.count() };
    channel.allow(COMMIT_TIMEOUT);
    let outcome =
        channel.send(&offer, sockets.iter().flatten()).and_then(|()| channel.read_exact(&mut [0]));
    if !store.change_owner(offered, own_id()) {
        // The successor may close these, which must not wait for this process to exit.
        drop(sockets);
        late.send(channel);
        return Ok(());
    }
    let pair_up = |(sockets, snapshots): (Vec<_>, Vec<_>)| -> SavedConnections {
        sockets.into_iter().zip(snapshots).collect()
    };
    let mut saved = Vec::from_iter(sockets.into_iter().zip(offer.by_core).map(pair_up));
    late.put_back(&mut saved);
    workers.resume(saved);
    outcome.and(Err(io::Error::other("the other process did not take the offer")))
}

fn spawn(run: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name("takeover".into()).spawn(run) {
        tracing::warn!("cannot start a thread for takeovers: {error}");
    }
}
