//! `-e` and `--takeover`: how a cache outlives its process.
//!
//! [`Restart::prepare`] maps the file, and meets any process that is using it.
//! Once all else that can fail is done, [`Restart::take_charge`] starts the
//! cores. From then on `tenure.rs` waits for a successor or for the end.

mod channel;
mod file;
mod gap;
mod predecessor;
mod tenure;

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{self, User};
use socket2::Socket;

use super::crew::{Clients, Crew};
use super::error::StartError;
use super::options::RestartOptions;
use super::prefault;
use super::process::give_to;
use super::shared::Start;
use super::sockets::{self, Sockets, patiently};
use crate::base::directory::CacheFileId;
use crate::base::time::Clock;
use crate::store::{BootIdentity, Config, Owner, SavedHeader, Store};
use file::{Lock, MemoryFile, PRIVATE};
use predecessor::Predecessor;
pub use tenure::Tenure;

const WAITING_SUCCESSORS: i32 = 16;

pub struct Restart {
    pub clock: Clock,
    pub cache_file: CacheFileId,
    file: MemoryFile,
    boot_identity: BootIdentity,
    max_downtime: Duration,
    predecessor: Option<Predecessor>,
    /// Where successors knock.
    door: Option<Socket>,
    /// Root, if it takes over from another user.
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
        let (_, here) = gap::start_clock(None, &metadata)?;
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
        let (clock, boot_identity) = gap::start_clock(usable.as_ref(), &metadata)?;
        let door = predecessor.as_mut().map(|predecessor| predecessor.take_sockets(inherited));
        let door = open_door(&file, door.flatten(), user).inspect_err(|error| {
            tracing::warn!(
                "no process can take over, for lack of a socket beside {path:?}: {error}"
            );
        });
        let (max_downtime, is_new) = (options.max_downtime, usable.is_none());
        let (door, next_user) = (door.ok(), next_user.cloned());
        let restart = Self {
            clock,
            cache_file: CacheFileId::of(&metadata),
            file,
            boot_identity,
            max_downtime,
            predecessor,
            door,
            next_user,
            is_new,
        };
        Ok((restart, store))
    }

    pub fn take_charge(
        mut self,
        crew: Crew,
        sockets: &'static Sockets,
    ) -> Result<&'static Tenure, StartError> {
        let store = &crew.shared.store;
        let clients = match self.predecessor.take() {
            Some(predecessor) => {
                let clients = self.succeed(predecessor, store)?;
                if let Err(error) = sockets.adopt(&crew.shared.settings) {
                    tracing::warn!("cannot apply -a and -b to the inherited sockets: {error}");
                }
                clients
            }
            None => None,
        };
        if clients.is_some() {
            crew.shared.start.get_or_init(|| Start::Takeover);
        } else {
            if !self.is_new && self.bridge_gap(store)? {
                crew.shared.start.get_or_init(|| Start::Restart);
            }
            store.set_owner(own_id());
            self.file.lock(Lock::Shared).map_err(self.file.failed_to("locked"))?;
        }
        store.record(self.boot_identity);
        crew.start(clients.unwrap_or_default());
        // The cores are serving, which matters more than the rest.
        if let Some(user) = &self.next_user {
            let _ = self.file.make_private(Some(user));
            let _ = self.file.socket_path().and_then(|path| give_to(Some(user), &path));
        }
        let _ = prefault::spawn_for_file(store);
        Ok(Tenure::begin(crew, sockets, self.file, self.door))
    }

    /// Returns `None` if the predecessor ended first, and this process is now alone.
    fn succeed(
        &self,
        predecessor: Predecessor,
        store: &Store,
    ) -> Result<Option<Vec<Clients>>, StartError> {
        let pid = predecessor.pid;
        match predecessor.take_over(store) {
            Ok(clients) => {
                let count: usize = clients.iter().map(Vec::len).sum();
                tracing::info!("took over from process {pid}, with {count} connections");
                Ok(Some(clients))
            }
            Err(_) if patiently(|| self.file.lock(Lock::Alone)).is_ok() => {
                tracing::warn!("process {pid} ended before it handed over");
                Ok(None)
            }
            Err(error) => Err(StartError::Takeover(error.to_string())),
        }
    }

    /// Returns whether all items are kept.
    fn bridge_gap(&self, store: &Store) -> Result<bool, StartError> {
        let (path, Some(saved)) = (&self.file.path, self.file.header()?) else {
            return Err(self.file.problem("was emptied by another program"));
        };
        // If this process dies in what follows, the stop must not look clean.
        store.set_owner(own_id());
        let downtime = gap::downtime(&saved, &self.clock, self.boot_identity);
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

fn own_id() -> Owner {
    Owner(std::process::id().into())
}

/// Gets the file alone, or else meets the process that has it.
fn claim(file: &MemoryFile, takes_over: bool) -> Result<Option<Predecessor>, StartError> {
    let mut failure = None;
    // That process may be just starting or ending.
    let claimed = patiently(|| match file.lock(Lock::Alone) {
        Err(error) if takes_over && error.kind() == ErrorKind::AddrInUse => {
            file.lock(Lock::Shared)?;
            Predecessor::meet(file).map(Some).or_else(|cause| {
                file.lock(Lock::None)?;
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

/// Why the contents cannot be trusted, if they cannot.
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

fn open_door(
    file: &MemoryFile,
    inherited: Option<Socket>,
    user: Option<&User>,
) -> io::Result<Socket> {
    let path = file.socket_path()?;
    let door = inherited
        .map_or_else(|| patiently(|| sockets::bind_path(&path, PRIVATE, WAITING_SUCCESSORS)), Ok)?;
    give_to(user, &path)?;
    Ok(door)
}
