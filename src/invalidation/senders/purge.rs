//! Deletes a prefix on the servers themselves, when a router cannot.
//!
//! Stock memcached has no prefix delete, so its keys are listed, and those with the prefix are
//! deleted one by one. Each server has a thread for as long as it has such work, so that one that
//! is large or down delays neither the other servers nor the deletes of single keys.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{mem, thread};

use parking_lot::Mutex;

use crate::base::warnings::Warnings;
use crate::invalidation::access::Access;
use crate::invalidation::listing::list_keys;
use crate::invalidation::threads;
use crate::net::blocking::{BlockingConnection, IO_TIMEOUT};
use crate::protocol::is_separator;
use crate::topology::Address;

const RETRY_BACKOFF: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 32 << 10;

/// The queue of prefix deletes for each server. Their threads end once this is dropped.
pub struct Purger {
    access: Access,
    queues: Mutex<BTreeMap<Address, Arc<Mutex<Queue>>>>,
}

/// One server's work.
#[derive(Default)]
struct Queue {
    /// The prefixes as the pipeline names them, with any routing prefix.
    prefixes: BTreeSet<Box<[u8]>>,
    /// Requests are numbered from 1.
    requested: u64,
    finished: u64,
    has_thread: bool,
}

/// A handle on one requested prefix delete, with its number in each server's queue.
pub struct Purge {
    access: Access,
    parts: Vec<(Address, Weak<Mutex<Queue>>, u64)>,
}

/// How far a [`Purge`] has come. Its state is the greatest of its servers' states.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PurgeState {
    Finished,
    /// All that is left is on servers that the router has marked down.
    AwaitingServers,
    Running,
}

impl Purger {
    pub fn new(access: Access) -> Self {
        Self { access, queues: Mutex::default() }
    }

    /// Starts to delete a prefix on the servers of these pools, or on all servers if no pool is
    /// given.
    pub fn request(&self, prefix: &[u8], pools: &[String]) -> Purge {
        let mut queues = self.queues.lock();
        let enqueue = |server: Address| {
            let shared = queues.entry(server.clone()).or_default();
            let mut queue = shared.lock();
            queue.prefixes.insert(prefix.into());
            queue.requested += 1;
            if !mem::replace(&mut queue.has_thread, true) {
                let (server, access, queue) =
                    (server.clone(), self.access.clone(), Arc::downgrade(shared));
                threads::spawn("purge", move || work(&server, &access, &queue));
            }
            (server, Arc::downgrade(shared), queue.requested)
        };
        let holders = self.access.holders_of_prefix(prefix, pools);
        let servers = BTreeSet::from_iter(holders.into_iter().map(|(server, _)| server));
        Purge { access: self.access.clone(), parts: servers.into_iter().map(enqueue).collect() }
    }
}

impl Purge {
    pub fn state(&self) -> PurgeState {
        let state = |(server, queue, number): &(Address, Weak<Mutex<Queue>>, u64)| match () {
            _ if queue.upgrade().is_some_and(|it| it.lock().finished >= *number) => {
                PurgeState::Finished
            }
            _ if (self.access.is_down)(server) => PurgeState::AwaitingServers,
            _ => PurgeState::Running,
        };
        self.parts.iter().map(state).max().unwrap_or(PurgeState::Finished)
    }
}

fn work(server: &Address, access: &Access, queue: &Weak<Mutex<Queue>>) {
    let mut warnings = Warnings::default();
    while let Some(shared) = queue.upgrade() {
        let (prefixes, number) = {
            let mut queue = shared.lock();
            if queue.prefixes.is_empty() {
                return queue.has_thread = false;
            }
            (mem::take(&mut queue.prefixes), queue.requested)
        };
        // A reload may have taken the server away.
        let holders = prefixes.iter().flat_map(|prefix| access.holders_of_prefix(prefix, &[]));
        let own: Vec<_> = holders.filter(|it| it.0 == *server).map(|it| it.1).collect();
        let outcome = purge(server, access, &own);
        let mut queue = shared.lock();
        let Err(error) = outcome else {
            queue.finished = number;
            continue;
        };
        queue.prefixes.extend(prefixes);
        drop(queue);
        drop(shared);
        if error.kind() != ErrorKind::ResourceBusy {
            warnings.warn(format!(
                "cannot delete a prefix on {server}, and will keep trying: {error}; \
                 flush_for_prefix would let a router flush it instead"
            ));
        }
        thread::sleep(RETRY_BACKOFF);
    }
}

fn purge(server: &Address, access: &Access, prefixes: &[Vec<u8>]) -> io::Result<()> {
    if prefixes.is_empty() {
        return Ok(());
    }
    let (mut connection, mut refused) = ((access.connect)(server)?, Vec::new());
    for prefix in prefixes {
        if connection.ask(&[b"delete-prefix ", &prefix[..], b"\r\n"].concat(), IO_TIMEOUT)? != b"OK"
        {
            refused.push(prefix);
        }
    }
    if refused.is_empty() {
        return Ok(());
    }
    // A router does not list the keys of its servers.
    if connection.ask(b"stats servers\r\n", IO_TIMEOUT)? != b"ERROR" {
        return Err(io::Error::other("it is a router, and refuses the prefix"));
    }
    let mut batch = Vec::new();
    list_keys((access.connect)(server)?, |key| {
        let is_word = !key.iter().any(|&byte| is_separator(byte));
        if is_word && refused.iter().any(|prefix| key.starts_with(prefix)) {
            batch.extend([b"delete ", key, b" noreply\r\n"].concat());
        }
        if batch.len() >= BATCH_BYTES {
            send_quiet_deletes(&mut connection, &mem::take(&mut batch))?;
        }
        Ok(ControlFlow::Continue(()))
    })?;
    send_quiet_deletes(&mut connection, &batch)
}

/// The reply to a later command shows that the quiet deletes have been made.
fn send_quiet_deletes(connection: &mut BlockingConnection, deletes: &[u8]) -> io::Result<()> {
    match connection.ask(&[deletes, b"version\r\n"].concat(), IO_TIMEOUT)? {
        line if line.starts_with(b"VERSION ") => Ok(()),
        line => Err(io::Error::other(format!("it answers a delete with {}", line.escape_ascii()))),
    }
}
