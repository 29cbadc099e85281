//! The start of a process that has a memory file: whether its items can be kept, and whose they are.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{self, User};
use socket2::Socket;

use super::downtime;
use super::late::LateArrivals;
use super::memory_file::{FileLock, MemoryFile, PRIVATE};
use super::predecessor::Predecessor;
use super::process::{Process, own_id};
use super::quiesce::{SavedConnections, Start, Workers};
use super::server::HandoffServer;
use crate::base::directory::{CacheFileId, give_to};
use crate::base::retry::retry_while_in_use;
use crate::base::time::Clock;
use crate::net::unix;
use crate::server::config::RestartOptions;
use crate::server::error::StartError;
use crate::store::{BootIdentity, Config, Owner, SavedHeader, Store};

const WAITING_SUCCESSORS: i32 = 16;

/// A mapped memory file that this process does not serve yet.
pub struct Restart {
    pub clock: Clock,
    pub cache_file: CacheFileId,
    file: MemoryFile,
    boot_identity: BootIdentity,
    max_downtime: Duration,
    predecessor: Option<Predecessor>,
    /// The socket to which successors connect.
    handoff_socket: Option<Socket>,
    /// Set if this process is root, and takes over from another user.
    next_user: Option<User>,
    /// The file had no cache that could be kept.
    pub is_new: bool,
}

impl Restart {
    /// A predecessor's listeners and UDP sockets are added to `inherited`.
    pub fn prepare(
        path: &Path,
        options: &RestartOptions,
        config: Config,
        user: Option<&User>,
        inherited: &mut Vec<Socket>,
    ) -> Result<(Self, Store), StartError> {
        let file = MemoryFile::open(path)?;
        let mut predecessor = claim(&file, options.takeover)?;
        let (saved, metadata) = (file.header()?, file.metadata()?);
        let trusted = [Some(unistd::geteuid()), user.map(|user| user.uid)];
        if predecessor.is_none() && !trusted.contains(&Some(metadata.uid().into())) {
            return Err(file.problem("belongs to another user"));
        }
        let (_, here) = downtime::start_clock(None, &metadata)?;
        let flaw =
            saved.as_ref().map(|saved| flaw(saved, &file, &config, here)).transpose()?.flatten();
        if let (Some(flaw), Some(_)) = (&flaw, &predecessor) {
            return Err(StartError::Takeover(file.problem(flaw).to_string()));
        }
        // Until it has won, the file stays the predecessor's. By then, only root can change that.
        let next_user =
            user.filter(|user| predecessor.is_some() && user.uid.as_raw() != metadata.uid());
        if next_user.is_some_and(|user| !user.uid.is_root()) {
            let cause = file.problem("belongs to another user than that of -u");
            return Err(StartError::Takeover(cause.to_string()));
        }
        let user = user.filter(|_| predecessor.is_none());
        file.make_private(user)?;
        if !file.is_in_memory {
            tracing::warn!(
                "{path:?} is not on tmpfs or hugetlbfs, so the kernel will keep writing it to disk"
            );
        }

        let first_cas = saved.as_ref().map_or(0, SavedHeader::unused_cas);
        let usable = saved
            .filter(|saved| flaw.is_none() && (predecessor.is_some() || saved.alive_at().0 > 0));
        let store = if usable.is_some() {
            if file.has_holes()? {
                file.allocate(config.memory_bytes)?;
            }
            Store::attach(&file.file, config)?
        } else {
            file.clear(config.memory_bytes)?;
            flaw.inspect(|flaw| tracing::warn!("starting cold: {}", file.problem(flaw)));
            Store::create_in(&file.file, Config { first_cas, ..config })?
        };
        let (clock, boot_identity) = downtime::start_clock(usable.as_ref(), &metadata)?;
        let handoff_socket =
            predecessor.as_mut().map(|predecessor| predecessor.take_sockets(inherited));
        let handoff_socket = open_handoff_socket(&file, handoff_socket.flatten(), user)
            .inspect_err(|error| {
                tracing::warn!(
                    "no process can take over, for lack of a socket beside {path:?}: {error}"
                );
            });
        let (max_downtime, is_new) = (options.max_downtime, usable.is_none());
        let (handoff_socket, next_user) = (handoff_socket.ok(), next_user.cloned());
        let restart = Self {
            clock,
            cache_file: CacheFileId::of(&metadata),
            file,
            boot_identity,
            max_downtime,
            predecessor,
            handoff_socket,
            next_user,
            is_new,
        };
        Ok((restart, store))
    }

    pub fn start_serving(
        mut self,
        workers: Workers,
        process: &'static dyn Process,
    ) -> Result<&'static HandoffServer, StartError> {
        let store = workers.store;
        let connections = match self.predecessor.take() {
            Some(predecessor) => {
                let connections = self.succeed(predecessor, store, process)?;
                if let Err(error) = process.adopt_sockets() {
                    tracing::warn!("cannot apply -a and -b to the inherited sockets: {error}");
                }
                connections
            }
            None => None,
        };
        let mut start = Start::Takeover;
        if connections.is_none() {
            start = if !self.is_new && self.recover_items(store)? {
                Start::Restart
            } else {
                Start::Cold
            };
            store.set_owner(own_id());
            self.file.lock(FileLock::Shared).map_err(self.file.failed_to("locked"))?;
        }
        store.record(self.boot_identity);
        let (connections, late) = connections.unzip();
        workers.start(start, connections.unwrap_or_default());
        late.into_iter().for_each(|late| late.give_to(&workers));
        // The cores are serving, which matters more than the rest.
        if let Some(user) = &self.next_user {
            let _ = self.file.make_private(Some(user));
            let _ = self.file.socket_path().and_then(|path| give_to(Some(user), &path));
        }
        Ok(HandoffServer::begin(workers, process, self.file, self.handoff_socket))
    }

    /// Returns `None` if the predecessor ended first, and this process is now alone.
    fn succeed(
        &self,
        predecessor: Predecessor,
        store: &Store,
        process: &dyn Process,
    ) -> Result<Option<(Vec<SavedConnections>, LateArrivals)>, StartError> {
        let pid = predecessor.pid;
        match predecessor.take_over(store, process) {
            Ok((connections, late)) => {
                let count = late.count + connections.iter().map(Vec::len).sum::<usize>();
                tracing::info!("took over from process {pid}, with {count} connections");
                Ok(Some((connections, late)))
            }
            Err(_) if retry_while_in_use(|| self.file.lock(FileLock::Alone)).is_ok() => {
                tracing::warn!("process {pid} ended before it handed over");
                Ok(None)
            }
            Err(error) => Err(StartError::Takeover(error.to_string())),
        }
    }

    /// Returns whether all items are kept.
    fn recover_items(&self, store: &Store) -> Result<bool, StartError> {
        let (path, Some(saved)) = (&self.file.path, self.file.header()?) else {
            return Err(self.file.problem("was emptied by another program"));
        };
        // If this process dies in what follows, the stop must not look clean.
        store.set_owner(own_id());
        let downtime = downtime::downtime(&saved, &self.clock, self.boot_identity);
        let Some(downtime) = downtime.filter(|&downtime| downtime <= self.max_downtime) else {
            store.condemn();
            store.recover(self.clock.now());
            let time = downtime.map_or("an unknown time".into(), |time| format!("{time:.1?}"));
            let limit = self.max_downtime;
            tracing::warn!(
                "starting cold: {path:?} was not served for {time}, and --max-downtime is {limit:?}"
            );
            return Ok(false);
        };
        let emptied = store.recover(self.clock.now());
        if saved.owner() != Owner::NOBODY {
            let shards = store.shard_ids().count();
            tracing::warn!(
                "the last process did not stop cleanly; {emptied} of {shards} shards were in mid-write, and start empty"
            );
        }
        tracing::info!(
            "attached {path:?} with {} items, after {downtime:.1?}",
            store.usage().items
        );
        Ok(emptied == 0)
    }
}

/// Gets the file alone, or else meets the process that has it.
fn claim(file: &MemoryFile, takes_over: bool) -> Result<Option<Predecessor>, StartError> {
    let mut failure = None;
    // That process may be just starting or ending.
    let claimed = retry_while_in_use(|| match file.lock(FileLock::Alone) {
        Err(error) if takes_over && error.kind() == ErrorKind::AddrInUse => {
            file.lock(FileLock::Shared)?;
            Predecessor::meet(file).map(Some).or_else(|cause| {
                file.lock(FileLock::None)?;
                let is_final =
                    matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::PermissionDenied);
                failure = Some(cause);
                Err(if is_final { ErrorKind::Other.into() } else { error })
            })
        }
        result => result.map(|()| None),
    });
    claimed.map_err(|error| match failure {
        Some(cause) => StartError::Takeover(cause.to_string()),
        None if error.kind() == ErrorKind::AddrInUse => {
            file.problem("is in use by another process; --takeover replaces that")
        }
        None => file.failed_to("locked")(error),
    })
}

/// Why the file's contents cannot be trusted, if they cannot.
fn flaw(
    saved: &SavedHeader,
    file: &MemoryFile,
    config: &Config,
    here: BootIdentity,
) -> Result<Option<String>, StartError> {
    let earlier = saved.boot_identity();
    let is_same = (earlier.boot, earlier.inode) == (here.boot, here.inode);
    Ok(Some(match saved.check(config, file.metadata()?.len()) {
        Err(mismatch) => mismatch.to_string(),
        Ok(()) if is_same && file.is_in_memory && file.has_holes()? => {
            "was truncated, and has holes".into()
        }
        Ok(()) if !is_same && saved.owner() != Owner::NOBODY => {
            "was copied, or the machine went down, while it was in use".into()
        }
        Ok(()) if earlier.boot != here.boot && !file.is_in_memory => {
            "was last used before the machine booted, and may not all have reached the disk".into()
        }
        Ok(()) => return Ok(None),
    }))
}

fn open_handoff_socket(
    file: &MemoryFile,
    inherited: Option<Socket>,
    user: Option<&User>,
) -> io::Result<Socket> {
    let path = file.socket_path()?;
    let handoff_socket = inherited.map_or_else(
        || retry_while_in_use(|| unix::listen(&path, PRIVATE, WAITING_SUCCESSORS)),
        Ok,
    )?;
    give_to(user, &path)?;
    Ok(handoff_socket)
}
