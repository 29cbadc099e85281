//! Checks that a sample of the deletes take effect, on the servers themselves.
//!
//! Before a sampled delete leaves, every server that may have the key is asked for its CAS value.
//! Each such request is a look. An item with that value at a later look is the same copy, and so is
//! older than the delete. No look passes through a router, which would hide the deletes in its
//! backlog.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;

use crate::invalidation::access::Access;
use crate::invalidation::status::{PipelineCounter, PipelineStatus};
use crate::net::blocking::BlockingConnection;
use crate::protocol::{Invalidation, Record, printable};
use crate::topology::Address;

/// The seconds after a delete, and the counts of the copies that are gone and left then.
pub const DEADLINES: [(u64, PipelineCounter, PipelineCounter); 3] = [
    (1, PipelineCounter::GoneAfter1s, PipelineCounter::LeftAfter1s),
    (10, PipelineCounter::GoneAfter10s, PipelineCounter::LeftAfter10s),
    (60, PipelineCounter::GoneAfter60s, PipelineCounter::LeftAfter60s),
];
/// The delete waits this long at most for the first looks. A later answer could show a newer value.
const FIRST_LOOK_TIME: Duration = Duration::from_millis(10);
/// A slower answer says nothing of the moment at which it was asked for.
const LATER_LOOK_TIME: Duration = Duration::from_millis(500);
/// Each probe has a thread until its copy is gone. No sample is taken while there are more probes.
const MAX_PROBES: usize = 256;

/// Picks a delete now and then, and starts a probe for each server that may have its key.
pub struct Monitor {
    /// The time between samples, or zero for none.
    interval: Duration,
    sampled_at: Option<Instant>,
    random: SmallRng,
    /// Each probe holds a clone, so the count of references bounds the probes.
    context: Arc<MonitorContext>,
}

struct MonitorContext {
    access: Access,
    status: Arc<PipelineStatus>,
    /// Connections that are kept open, so that a first look takes one round trip.
    idle: Mutex<HashMap<Address, BlockingConnection>>,
}

/// Watches one key on one server.
struct Probe {
    key: Box<[u8]>,
    server: Address,
    began: Instant,
    context: Arc<MonitorContext>,
}

impl Monitor {
    pub fn new(interval: Duration, access: Access, status: Arc<PipelineStatus>) -> Self {
        let context = Arc::new(MonitorContext { access, status, idle: Mutex::default() });
        Self { interval, sampled_at: None, random: SmallRng::seed_from_u64(0), context }
    }

    /// Call this just before the records go to the journal.
    pub fn sample(&mut self, mut records: &[u8]) {
        if self.interval.is_zero()
            || self.sampled_at.is_some_and(|time| time.elapsed() < self.interval)
            || Arc::strong_count(&self.context) > MAX_PROBES
        {
            return;
        }
        let records = std::iter::from_fn(|| Record::read(&mut records).ok().flatten());
        let keys = records.filter_map(|record| match record.invalidation() {
            Ok(Invalidation::Key { key, .. }) if !key.starts_with(b"/") => Some(key),
            _ => None,
        });
        if let Some(key) = keys.choose(&mut self.random) {
            self.watch(&key);
        }
    }

    fn watch(&mut self, key: &[u8]) {
        let (MonitorContext { access, status, .. }, began) =
            (&*self.context, *self.sampled_at.insert(Instant::now()));
        status.add(PipelineCounter::Samples, 1);
        let (first_look, first_looks) = mpsc::channel::<()>();
        for (server, key) in access.holders_of(key) {
            let watch =
                Probe { key: key.into(), server, began, context: Arc::clone(&self.context) };
            status.add(PipelineCounter::Looks, 1);
            let first_look = first_look.clone();
            let thread = thread::Builder::new().name("monitor".into());
            if thread.spawn(move || watch.run(first_look)).is_err() {
                status.add(PipelineCounter::Unanswered, 1);
            }
        }
        drop(first_look);
        // The wait ends early once every probe has dropped its sender.
        let _ = first_looks.recv_timeout(FIRST_LOOK_TIME);
    }
}

impl Probe {
    fn run(self, first_look: mpsc::Sender<()>) {
        let (status, first) = (&self.context.status, self.look(self.began + FIRST_LOOK_TIME));
        drop(first_look);
        let cas = match first {
            Ok(None) => return,
            Ok(Some(cas @ 1..)) => cas,
            // A server with `-C` shows the same value for all copies.
            Ok(Some(0)) | Err(_) => return status.add(PipelineCounter::Unanswered, 1),
        };
        status.add(PipelineCounter::Copies, 1);
        for (index, (seconds, _, left)) in DEADLINES.into_iter().enumerate() {
            let time = self.began + Duration::from_secs(seconds);
            thread::sleep(time.saturating_duration_since(Instant::now()));
            // A server that does not answer may yet come back with the copy.
            if self.look(time + LATER_LOOK_TIME).is_ok_and(|found| found != Some(cas)) {
                return DEADLINES[index..].iter().for_each(|&(_, gone, _)| status.add(gone, 1));
            }
            status.add(left, 1);
        }
        let key = printable(&self.key);
        tracing::warn!("{} may still have {key}, a minute after its delete", self.server);
    }

    /// The CAS value of the item, if there is one. Unlike a get, this does not keep it warm.
    fn look(&self, deadline: Instant) -> io::Result<Option<u64>> {
        let MonitorContext { access, idle, .. } = &*self.context;
        let request = [b"me ", &self.key[..], b"\r\n"].concat();
        let ask = |mut connection: BlockingConnection| {
            io::Result::Ok((connection.ask(&request, LATER_LOOK_TIME)?, connection))
        };
        let kept = idle.lock().remove(&self.server);
        // The server may have closed the kept connection.
        let (line, connection) = match kept.map(ask) {
            Some(Ok(answered)) => answered,
            _ => ask((access.connect)(&self.server)?)?,
        };
        idle.lock().insert(self.server.clone(), connection);
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace().skip(2);
        match fields.find_map(|field| field.strip_prefix("cas=")?.parse().ok()) {
            _ if Instant::now() > deadline => Err(io::ErrorKind::TimedOut.into()),
            None if line != "EN" => Err(io::ErrorKind::InvalidData.into()),
            cas => Ok(cas),
        }
    }
}
