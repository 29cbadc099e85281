//! The running process, as its successor sees it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::channel::{HandoffChannel, Hello, Offer, Ready, VERSION, Welcome};
use super::late::LateArrivals;
use super::memory_file::MemoryFile;
use super::process::{Process, own_id};
use super::quiesce::SavedConnections;
use crate::store::{Owner, Store};

const WELCOME_TIMEOUT: Duration = Duration::from_secs(5);
/// The predecessor's cores may have to finish a sweep for a write that is waiting.
const OFFER_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection to the process that this one is about to replace.
pub struct Predecessor {
    pub pid: u32,
    channel: HandoffChannel,
    sockets: Vec<Socket>,
    can_throttle: bool,
}

impl Predecessor {
    pub fn meet(file: &MemoryFile) -> io::Result<Self> {
        let path = file.socket_path()?;
        let naming = |error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
        // In a shared directory, anyone could have put a socket there.
        if fs::symlink_metadata(&path).map_err(naming)?.uid() != file.file.metadata()?.uid() {
            return Err(naming(io::Error::new(
                ErrorKind::PermissionDenied,
                "it belongs to another user",
            )));
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(WELCOME_TIMEOUT))?;
        socket.connect(&SockAddr::unix(&path)?).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => naming(ErrorKind::TimedOut.into()),
            _ => naming(error),
        })?;
        let mut channel = HandoffChannel::new(socket.into(), WELCOME_TIMEOUT);
        channel.send(&Hello { version: VERSION, pid: std::process::id(), takes_late: true }, [])?;
        match channel.receive()? {
            (Welcome { refusal: None, pid, can_throttle }, sockets) => {
                Ok(Self { pid, channel, sockets, can_throttle })
            }
            (Welcome { refusal: Some(cause), .. }, _) => {
                Err(io::Error::new(ErrorKind::PermissionDenied, cause))
            }
        }
    }

    /// Returns the handoff socket.
    pub fn take_sockets(&mut self, others: &mut Vec<Socket>) -> Option<Socket> {
        let mut sockets = self.sockets.drain(..);
        let handoff_socket = sockets.next();
        others.extend(sockets);
        handoff_socket
    }

    /// Has it serve more slowly for a while. A failure shows in [`Self::take_over`].
    pub fn throttle(&mut self) {
        if self.can_throttle {
            self.channel.allow(WELCOME_TIMEOUT);
            let _ = self.channel.send(&Ready { is_behind: true }, []);
        }
    }

    /// Calls `while_halted` just before it takes the offer. After an error, the mapping and the
    /// sockets are as this process found them.
    pub fn take_over(
        mut self,
        store: &Store,
        process: &dyn Process,
        while_halted: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<(Vec<SavedConnections>, LateArrivals)> {
        self.channel.allow(OFFER_TIMEOUT);
        self.channel.send(&Ready { is_behind: false }, [])?;
        let (Offer { owner, by_core, late }, sockets) = self.channel.receive()?;
        if sockets.len() != by_core.iter().map(Vec::len).sum::<usize>() {
            return Err(io::Error::other("its offer is malformed"));
        }
        let mut sockets = sockets.into_iter();
        let pair_up = |snapshots: Vec<_>| {
            snapshots.into_iter().zip(&mut sockets).map(|(state, socket)| (socket, state)).collect()
        };
        let connections = by_core.into_iter().map(pair_up).collect();
        while_halted()?;
        // This process would stop as soon as it had won, and neither process would be left.
        if process.is_told_to_stop()? {
            return Err(io::Error::other("this process was told to stop"));
        }
        if store.change_owner(Owner(owner), own_id()) {
            Ok((connections, LateArrivals { channel: self.channel, count: late }))
        } else {
            Err(io::Error::other("it gave up waiting for this process"))
        }
    }
}
