//! Read the cache, and on a miss the database: with leases, shared loads and markers.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::commands::exptime;
use super::error::Error;
use super::handle::Client;
use super::queue::{Job, JobResult, LeaseGuard};
use super::single_flight::Leader;
use crate::base::sabotage::Safeguard;
use crate::protocol::{Command, marker};

pub const FIRST_BACKOFF: Duration = Duration::from_millis(2);
pub const MAX_BACKOFF: Duration = Duration::from_millis(50);
/// A master can show a commit later than its replica does, as semi-synchronous replication makes
/// it. So in a replica region, a value from the master may be older than a delete that has come
/// already.
const MAX_REMOTE_TTL: Duration = Duration::from_secs(2);

/// How a loaded value is cached. A [`Duration`] converts to one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fill {
    ttl: Duration,
    accepts_stale: bool,
}

/// Which database a loader must read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The one that takes writes. It is always this outside a replica region. Inside one, its
    /// value is cached for 2 seconds at most.
    Master,
    /// This region's replica, which has every write that was made here of these keys.
    Replica,
}

/// A key that this caller is to load.
struct Load<'a> {
    index: usize,
    lease: Option<LeaseGuard>,
    leader: Leader<'a>,
}

impl Fill {
    /// The TTL is rounded up to seconds, and [`Duration::MAX`] is for ever.
    pub fn ttl(ttl: Duration) -> Self {
        Self { ttl, accepts_stale: false }
    }

    /// While another caller is loading a key that was just deleted, take its old value and do not
    /// wait.
    pub fn accept_stale(self) -> Self {
        Self { accepts_stale: true, ..self }
    }
}

impl From<Duration> for Fill {
    fn from(ttl: Duration) -> Self {
        Self::ttl(ttl)
    }
}

impl Client {
    /// The cached value, or else the loader's.
    ///
    /// Of all callers that miss together, in any process, one loads and the others wait for it. Its
    /// value is stored only if the key has not been deleted since the miss. If it fails or is
    /// cancelled, the next caller loads at once. If the cache does not answer, nothing is stored.
    ///
    /// Callers in this process wait up to 10 seconds for a loader, and then one of them loads.
    pub async fn get_or_load<Loading, E>(
        &self,
        key: &str,
        fill: impl Into<Fill>,
        load: impl FnOnce(Source) -> Loading,
    ) -> Result<Vec<u8>, E>
    where
        Loading: Future<Output = Result<Vec<u8>, E>>,
        E: From<Error>,
    {
        let mut load = Some(load);
        let load_one = |_, source| {
            let loading = load.take().expect("a key is loaded once")(source);
            async { loading.await.map(|value| vec![value]) }
        };
        Ok(self.get_or_load_many(&[key], fill, load_one).await?.remove(0))
    }

    /// [`Self::get_or_load`] for many keys, whose values come in their order. The loader gets the
    /// keys that missed, and gives a value for each, in that order. It is called again for keys of
    /// another source, or that others failed to load.
    pub async fn get_or_load_many<Loading, E>(
        &self,
        keys: &[impl AsRef<str>],
        fill: impl Into<Fill>,
        mut load: impl FnMut(Vec<String>, Source) -> Loading,
    ) -> Result<Vec<Vec<u8>>, E>
    where
        Loading: Future<Output = Result<Vec<Vec<u8>>, E>>,
        E: From<Error>,
    {
        let (fill, single_flight) = (fill.into(), &self.0.single_flight);
        let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
        let (mut values, mut backoff) = (vec![None; keys.len()], FIRST_BACKOFF);
        let (begun, started) = (single_flight.begun(), Instant::now());
        loop {
            let wanted: Vec<_> = (0..keys.len()).filter(|&index| values[index].is_none()).collect();
            if wanted.is_empty() {
                return Ok(values.into_iter().flatten().collect());
            }
            let jobs = wanted
                .iter()
                .map(|&index| Job::new(Command::LeaseGet, keys[index]))
                .collect::<Result<_, _>>()?;
            let (mut own, mut shared, mut is_waiting) = (Vec::new(), Vec::new(), false);
            for (index, result) in wanted.into_iter().zip(self.0.queue.submit(jobs).await) {
                let key = keys[index];
                match result {
                    JobResult::Hit { value, .. } => values[index] = Some(value),
                    JobResult::Leased(lease) => own.push(Load {
                        index,
                        lease: Some(lease),
                        leader: single_flight.lead(key),
                    }),
                    JobResult::Hot { stale_value }
                        if fill.accepts_stale && !stale_value.is_empty() =>
                    {
                        values[index] = Some(stale_value)
                    }
                    JobResult::Hot { .. } if started.elapsed() < self.0.hot_miss_timeout => {
                        match single_flight.find(key) {
                            Some(shared_load) => shared.push((index, shared_load)),
                            None => is_waiting = true,
                        }
                    }
                    _ => match single_flight.lead_or_find(key) {
                        Ok(leader) => own.push(Load { index, lease: None, leader }),
                        Err(shared_load) => shared.push((index, shared_load)),
                    },
                }
            }
            // A caller loads its own keys first, or two callers could wait for each other.
            for (source, loads) in self.by_source(own, &keys).await {
                let loaded =
                    load(loads.iter().map(|load| keys[load.index].into()).collect(), source)
                        .await?;
                let is_remote = self.0.reads_replica && source == Source::Master;
                let ttl = if is_remote { fill.ttl.min(MAX_REMOTE_TTL) } else { fill.ttl };
                self.fill(loads, loaded, ttl, &mut values).await?;
            }
            for (index, shared_load) in shared {
                values[index] = shared_load.value_if_after(begun).await;
            }
            if is_waiting {
                sleep(backoff).await;
                backoff = MAX_BACKOFF.min(2 * backoff);
            }
        }
    }

    /// Splits the loads between the replica and the master, by their markers. The lease comes
    /// before this lookup, so a write that marks its key too late to be seen voids the lease.
    async fn by_source<'a>(
        &self,
        loads: Vec<Load<'a>>,
        keys: &[&str],
    ) -> Vec<(Source, Vec<Load<'a>>)> {
        if loads.is_empty() {
            return Vec::new();
        }
        self.0.queue.stats.lock().loads += loads.len() as u64;
        if !self.0.reads_replica {
            return vec![(Source::Master, loads)];
        }
        let loaded_keys: Vec<_> = loads.iter().map(|load| keys[load.index]).collect();
        let (mut marked, mut unmarked) = (Vec::new(), Vec::new());
        for (load, is_marked) in loads.into_iter().zip(self.are_marked(&loaded_keys).await) {
            if is_marked { marked.push(load) } else { unmarked.push(load) }
        }
        self.0.queue.stats.lock().marked_loads += marked.len() as u64;
        [(Source::Replica, unmarked), (Source::Master, marked)]
            .into_iter()
            .filter(|(_, loads)| !loads.is_empty())
            .collect()
    }

    /// For each key, whether this region's replica may lack a write of it.
    pub(super) async fn are_marked(&self, keys: &[&str]) -> Vec<bool> {
        let look_up =
            |key: &&str| Job::unchecked(Command::GET, marker::key_of(key.as_bytes()).into());
        let is_marked = |result| match result {
            JobResult::Miss => false,
            JobResult::Hit { value, .. } => !marker::pending(&value).is_empty(),
            _ => true,
        };
        let results = self.0.queue.submit(keys.iter().map(look_up).collect()).await;
        results.into_iter().map(|it| is_marked(it) && !Safeguard::Markers.is_off()).collect()
    }

    async fn fill(
        &self,
        mut loads: Vec<Load<'_>>,
        loaded: Vec<Vec<u8>>,
        ttl: Duration,
        values: &mut [Option<Vec<u8>>],
    ) -> Result<(), Error> {
        if loaded.len() != loads.len() {
            return Err(Error::WrongCount { keys: loads.len(), values: loaded.len() });
        }
        let jobs = loads
            .iter_mut()
            .zip(&loaded)
            .filter_map(|(load, value)| Some(load.lease.take()?.fill(value, 0, exptime(ttl))));
        self.0.queue.submit(jobs.collect()).await;
        for (load, value) in loads.into_iter().zip(loaded) {
            load.leader.share(&value);
            values[load.index] = Some(value);
        }
        Ok(())
    }
}
