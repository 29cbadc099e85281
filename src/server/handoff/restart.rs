//! The start of a process that has a memory file: whether its items can be kept, and whose they are.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{self, User};
use socket2::Socket;

use super::downtime;
use super::late::LateArrivals;
use super::memory_file::{FileLock, MemoryFile, PRIVATE, Staged};
use super::predecessor::Predecessor;
use super::process::{Process, own_id};
use super::quiesce::{SavedConnections, Start, Workers};
use super::replacement::{Copy, Replacement};
use super::server::HandoffServer;
use super::stored::{self, Downtime};
use crate::base::directory::{CacheFileId, give_to};
use crate::base::retry::retry_while_in_use;
use crate::base::time::{Clock, system_time};
use crate::net::unix;
use crate::server::config::RestartOptions;
use crate::server::engine::SessionSnapshot;
use crate::server::error::StartError;
use crate::store::{BootIdentity, Config, SavedHeader, Store};

const WAITING_SUCCESSORS: i32 = 16;

/// A mapped memory file that this process does not serve yet.
pub struct Restart {
    file: MemoryFile,
    /// By which the file's times are told.
    file_clock: Clock,
    boot_identity: BootIdentity,
    max_downtime: Duration,
    predecessor: Option<Predecessor>,
    /// The store in `file`, if the items are to be copied, and the file that they go to.
    copied: Option<(Store, Replacement)>,
    /// The socket to which successors connect.
    handoff_socket: Option<Socket>,
    /// Set if this process is root, and takes over from another user.
    next_user: Option<User>,
    /// The file had no cache that could be kept.
    pub is_new: bool,
}

/// What a successor has once it has won.
struct Inheritance {
    connections: Vec<SavedConnections>,
    late: LateArrivals,
    staged: Option<Staged>,
}

impl Restart {
    /// A predecessor's listeners and UDP sockets are added to `inherited`.
    pub fn prepare(
        path: &Path,
        options: &RestartOptions,
        (config, cores): (Config, usize),
        user: Option<&User>,
        inherited: &mut Vec<Socket>,
    ) -> Result<(Self, Store), StartError> {
        let mut restart = Self::open(path, options, user)?;
        let store = restart.map(config, cores, user)?;
        let user = user.filter(|_| restart.predecessor.is_none());
        let handoff_socket = restart.predecessor.as_mut().and_then(|it| it.take_sockets(inherited));
        match open_handoff_socket(&restart.file, handoff_socket, user) {
            Ok(socket) => restart.handoff_socket = Some(socket),
            Err(error) => tracing::warn!(
                "no process can take over, for lack of a socket beside {path:?}: {error}"
            ),
        }
        Ok((restart, store))
    }

    /// The clock by which this process will serve.
    pub fn clock(&self) -> Clock {
        self.copied.as_ref().map_or(self.file_clock, |(_, replacement)| replacement.clock)
    }

    pub fn cache_file(&self) -> CacheFileId {
        CacheFileId::new(self.boot_identity.lock_name)
    }

    fn open(
        path: &Path,
        options: &RestartOptions,
        user: Option<&User>,
    ) -> Result<Self, StartError> {
        let file = MemoryFile::open(path)?;
        let predecessor = claim(&file, options.takeover)?;
        if !file.is_in_place() {
            return Err(file.problem("has just been replaced by another process"));
        }
        let (metadata, file_clock) = (file.metadata()?, Clock::starting_at(system_time()));
        let trusted = [Some(unistd::geteuid()), user.map(|user| user.uid)];
        if predecessor.is_none() && !trusted.contains(&Some(metadata.uid().into())) {
            return Err(file.problem("belongs to another user"));
        }
        // Until it has won, the file stays the predecessor's. By then, only root can change that.
        let next_user =
            user.filter(|user| predecessor.is_some() && user.uid.as_raw() != metadata.uid());
        if next_user.is_some_and(|user| !user.uid.is_root()) {
            let cause = file.problem("belongs to another user than that of -u");
            return Err(StartError::Takeover(cause.to_string()));
        }
        Ok(Self {
            boot_identity: downtime::boot_identity(&file_clock, &metadata)?,
            file,
            file_clock,
            max_downtime: options.max_downtime,
            predecessor,
            copied: None,
            handoff_socket: None,
            next_user: next_user.cloned(),
            is_new: false,
        })
    }

    /// Returns the store to serve: the file's own, an empty one in its place, or one to copy it into.
    fn map(
        &mut self,
        config: Config,
        cores: usize,
        user: Option<&User>,
    ) -> Result<Store, StartError> {
        let (file, saved) = (&self.file, self.file.header()?);
        let inspect = |saved| stored::inspect(saved, file, config, self.boot_identity);
        let verdict = saved.as_ref().map(inspect).transpose()?;
        if let (Some(Err(flaw)), Some(_)) = (&verdict, &self.predecessor) {
            return Err(StartError::Takeover(file.problem(flaw).to_string()));
        }
        file.make_private(user.filter(|_| self.predecessor.is_none()))?;
        if !file.is_in_memory {
            let path = &file.path;
            tracing::warn!(
                "{path:?} is not on tmpfs or hugetlbfs, so the kernel will keep writing it to disk"
            );
        }
        // They would only take room.
        let _ = file.remove_abandoned_copies();
        let first_cas = saved.as_ref().map_or(0, SavedHeader::unused_cas);
        let flaw = match saved.zip(verdict) {
            Some((saved, Ok(found))) if self.predecessor.is_some() || saved.alive_at().0 > 0 => {
                let store = self.attach(&saved, found)?;
                match self.adapt(store, config, cores, user) {
                    Ok(store) => return Ok(store),
                    Err(error) if self.predecessor.is_none() => Some(error),
                    Err(error) => return Err(StartError::Takeover(error.to_string())),
                }
            }
            Some((_, Err(flaw))) => Some(file.problem(flaw)),
            _ => None,
        };
        self.file.clear(config.memory_bytes)?;
        flaw.inspect(|flaw| tracing::warn!("starting cold: {flaw}"));
        self.set_clock(Clock::starting_at(system_time()))?;
        self.is_new = true;
        Ok(Store::create_in(&self.file.file, Config { first_cas, ..config })?)
    }

    fn attach(&mut self, saved: &SavedHeader, config: Config) -> Result<Store, StartError> {
        if self.file.has_holes()? {
            self.file.allocate(config.memory_bytes)?;
        }
        self.set_clock(downtime::start_clock(saved, self.boot_identity))?;
        let lock_name = saved.boot_identity().lock_name;
        if self.predecessor.is_some() && lock_name != [0; 2] {
            self.boot_identity.lock_name = lock_name;
        }
        Ok(Store::attach(&self.file.file, config)?)
    }

    fn set_clock(&mut self, clock: Clock) -> Result<(), StartError> {
        self.boot_identity = downtime::boot_identity(&clock, &self.file.metadata()?)?;
        self.file_clock = clock;
        Ok(())
    }

    /// Returns the file's store if it suits this process, and otherwise one to copy it into.
    fn adapt(
        &mut self,
        store: Store,
        wanted: Config,
        cores: usize,
        user: Option<&User>,
    ) -> Result<Store, StartError> {
        let (found, clock_error) = (store.config(), downtime::clock_error(&self.file_clock));
        // Format 1 had a shard for each core, however small.
        let fits = found.memory_bytes == wanted.memory_bytes
            && found.flash == wanted.flash
            && [wanted.shards, cores].contains(&found.shards);
        if !clock_error.is_zero() {
            tracing::warn!("the cache's clock is {clock_error:?} ahead of the system's");
        } else if fits {
            return Ok(store);
        }
        let config = Config { seed: found.seed, ..wanted };
        tracing::info!("allocating a new file of {} MB for the items", config.memory_bytes >> 20);
        match Replacement::create(&self.file, config, (self.file_clock, clock_error), user) {
            Ok((replacement, new_store)) => {
                self.copied = Some((store, replacement));
                Ok(new_store)
            }
            Err(error) if fits && self.predecessor.is_some() => {
                tracing::warn!("the clock stays as it is: {error}");
                Ok(store)
            }
            Err(error) => Err(error),
        }
    }

    pub fn start_serving(
        mut self,
        workers: Workers,
        process: &'static dyn Process,
    ) -> Result<&'static HandoffServer, StartError> {
        let (store, predecessor) = (workers.store, self.predecessor.take());
        let in_file = self.copied.as_ref().map_or(store, |(source, _)| source);
        let begin_copy = || self.copied.as_ref().map(|(source, it)| it.begin_copy(source, store));
        let mut copy = predecessor.as_ref().and_then(|_| begin_copy());
        let inherited = predecessor.map(|it| self.succeed(it, in_file, copy.as_mut(), process));
        let (start, mut connections, late, staged) = match inherited.transpose()?.flatten() {
            Some(Inheritance { connections, late, staged }) => {
                (Start::Takeover, connections, Some(late), staged)
            }
            None => {
                let (start, staged) =
                    self.start_alone(in_file, || copy.take().or_else(begin_copy))?;
                (start, Vec::new(), None, staged)
            }
        };
        drop(copy);
        store.upgrade_format();
        store.set_owner(own_id());
        let is_copy = staged.is_some();
        let adapt = |snapshot: &mut SessionSnapshot| {
            if is_copy {
                snapshot.restart_dump();
            }
        };
        connections.iter_mut().flatten().filter_map(|(_, it)| it.as_mut()).for_each(adapt);
        let old_store = match self.copied.take().zip(staged) {
            Some(((old_store, replacement), staged)) => {
                Some(self.replace_file(old_store, replacement, (store, staged)))
            }
            None => {
                store.record(self.boot_identity);
                None
            }
        };
        workers.start(start, connections);
        late.into_iter().for_each(|late| late.give_to(&workers, adapt));
        // This frees the old file's memory, which takes too long to do while clients wait.
        drop(old_store);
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
        mut predecessor: Predecessor,
        store: &Store,
        mut copy: Option<&mut Copy>,
        process: &dyn Process,
    ) -> Result<Option<Inheritance>, StartError> {
        let (pid, mut staged, mut may_go_on) = (predecessor.pid, None, true);
        let caught_up =
            copy.as_deref_mut().map_or(Ok(()), |copy| copy.catch_up(|| predecessor.throttle()));
        caught_up.map_err(|error| StartError::Takeover(error.to_string()))?;
        let finish_copy = || {
            may_go_on = copy.is_none();
            staged = copy.map(Copy::finish).transpose().map_err(io::Error::other)?;
            Ok(())
        };
        let is_alone = || {
            retry_while_in_use(|| self.file.lock(FileLock::Alone)).is_ok()
                && self.file.is_in_place()
        };
        let inheritance = match predecessor.take_over(store, process, finish_copy) {
            Ok((connections, late)) => {
                let count = late.count + connections.iter().map(Vec::len).sum::<usize>();
                tracing::info!("took over from process {pid}, with {count} connections");
                Some(Inheritance { connections, late, staged })
            }
            Err(_) if may_go_on && is_alone() => {
                tracing::warn!("process {pid} ended before it handed over");
                None
            }
            Err(error) => return Err(StartError::Takeover(error.to_string())),
        };
        if let Err(error) = process.adopt_sockets() {
            tracing::warn!("cannot apply -a and -b to the inherited sockets: {error}");
        }
        Ok(inheritance)
    }

    fn start_alone<'a>(
        &self,
        store: &Store,
        copy: impl FnOnce() -> Option<Copy<'a>>,
    ) -> Result<(Start, Option<Staged>), StartError> {
        let (file, clock, here) = (&self.file, self.file_clock, self.boot_identity);
        let downtime = Downtime { file, clock, here, limit: self.max_downtime };
        let (mut is_warm, mut staged) = (!self.is_new && downtime.recover(store)?, None);
        if let Some(mut copy) = copy() {
            copy.catch_up(|| {})?;
            // Nobody is served during this copy either.
            is_warm &= store.usage().items == 0 || downtime.enforce_limit(store)?.is_some();
            staged = Some(copy.finish()?);
        }
        store.set_owner(own_id());
        file.lock(FileLock::Shared).map_err(file.failed_to("locked"))?;
        Ok((if is_warm { Start::Restart } else { Start::Cold }, staged))
    }

    /// Returns the old store, and with it the old file's memory.
    fn replace_file(
        &mut self,
        old_store: Store,
        Replacement { file, boot_identity, .. }: Replacement,
        (store, staged): (&Store, Staged),
    ) -> Store {
        store.record(BootIdentity { lock_name: self.boot_identity.lock_name, ..boot_identity });
        self.file = file;
        if let Err(error) = staged.put_in_place() {
            // It would miss the deletes from now on.
            old_store.condemn();
            tracing::error!(
                "the next start will be cold: {}",
                self.file.failed_to("replaced")(error)
            );
        }
        let (kept, items) = (store.usage().items, old_store.usage().items);
        let megabytes = store.config().memory_bytes >> 20;
        tracing::info!("copied {kept} of {items} items into a new file of {megabytes} MB");
        if old_store.has_flash() && old_store.config().flash != store.config().flash {
            tracing::warn!(
                "the values on flash are lost: ext_path has other files or sizes, or -I needs other extents"
            );
        }
        old_store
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
