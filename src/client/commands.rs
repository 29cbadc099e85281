//! memcached's own commands.

use std::time::Duration;

use super::error::Error;
use super::handle::Client;
use super::queue::{Job, JobResult};
use crate::base::time::unix_time;
use crate::protocol::{Arithmetic, Command, Direction, Exptime, Form, StoreCommand, StoreMode};

/// An item as it was read, for [`Client::compare_and_set`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(u64);

/// A `ttl` is rounded up to seconds, and [`Duration::MAX`] is for ever.
impl Client {
    /// `None` for a miss, and if the cache does not answer.
    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.get_many(&[key]).await?.remove(0))
    }

    /// The values, in the order of the keys.
    pub async fn get_many(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Option<Vec<u8>>>, Error> {
        let jobs = keys
            .iter()
            .map(|key| Job::new(Command::GET, key.as_ref()))
            .collect::<Result<_, _>>()?;
        Ok(self.0.queue.submit(jobs).await.into_iter().map(|result| Some(hit(result)?.0)).collect())
    }

    /// memcached's `gets`.
    pub async fn get_with_version(&self, key: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        let job = Job {
            form: Form::Text { quiet: false, with_cas: true },
            ..Job::new(Command::GET, key)?
        };
        Ok(hit(self.0.queue.submit_one(job).await))
    }

    /// To cache what a database has, use [`Self::get_or_load`], which cannot store an outdated
    /// value.
    pub async fn set(
        &self,
        key: &str,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<(), Error> {
        self.store(StoreMode::Set, key, value.as_ref(), ttl, None).await.map(drop)
    }

    /// Stores only if the key is absent, and returns whether it did.
    pub async fn add(
        &self,
        key: &str,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<bool, Error> {
        self.store(StoreMode::Add, key, value.as_ref(), ttl, None).await
    }

    /// Stores only if the key is present, and returns whether it did.
    pub async fn replace(
        &self,
        key: &str,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<bool, Error> {
        self.store(StoreMode::Replace, key, value.as_ref(), ttl, None).await
    }

    /// Stores only if the item is still that version, and returns whether it did.
    pub async fn compare_and_set(
        &self,
        key: &str,
        version: Version,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<bool, Error> {
        self.store(StoreMode::Set, key, value.as_ref(), ttl, Some(version.0)).await
    }

    /// Returns whether the key was present.
    pub async fn append(&self, key: &str, value: impl AsRef<[u8]>) -> Result<bool, Error> {
        self.store(StoreMode::Append, key, value.as_ref(), Duration::MAX, None).await
    }

    /// Returns whether the key was present.
    pub async fn prepend(&self, key: &str, value: impl AsRef<[u8]>) -> Result<bool, Error> {
        self.store(StoreMode::Prepend, key, value.as_ref(), Duration::MAX, None).await
    }

    /// Returns whether the key was known to be present. A delete that a router has spooled gives
    /// `false`.
    pub async fn delete(&self, key: &str) -> Result<bool, Error> {
        done(self.0.queue.submit_one(Job::new(Command::delete(0), key)?).await)
    }

    /// Returns whether the key was present.
    pub async fn touch(&self, key: &str, ttl: Duration) -> Result<bool, Error> {
        done(self.0.queue.submit_one(Job::new(Command::Touch(exptime(ttl)), key)?).await)
    }

    /// Returns the new number, or `None` if the key is absent. It wraps at 64 bits.
    pub async fn increment(&self, key: &str, amount: u64) -> Result<Option<u64>, Error> {
        self.arithmetic(key, Arithmetic::new(Direction::Increment, amount)).await
    }

    /// Returns the new number, or `None` if the key is absent. It stops at 0.
    pub async fn decrement(&self, key: &str, amount: u64) -> Result<Option<u64>, Error> {
        self.arithmetic(key, Arithmetic::new(Direction::Decrement, amount)).await
    }

    async fn store(
        &self,
        mode: StoreMode,
        key: &str,
        value: &[u8],
        ttl: Duration,
        compare: Option<u64>,
    ) -> Result<bool, Error> {
        let command = Command::Store(StoreCommand::new(mode, 0, exptime(ttl), compare));
        done(self.0.queue.submit_one(Job::new(command, key)?.with_value(value)).await)
    }

    async fn arithmetic(&self, key: &str, arithmetic: Arithmetic) -> Result<Option<u64>, Error> {
        match self.0.queue.submit_one(Job::new(Command::Arithmetic(arithmetic), key)?).await {
            JobResult::Number(number) => Ok(Some(number)),
            result => done(result).map(|_| None),
        }
    }
}

fn hit(result: JobResult) -> Option<(Vec<u8>, Version)> {
    match result {
        JobResult::Hit { value, cas, .. } => Some((value, Version(cas))),
        _ => None,
    }
}

pub fn done(result: JobResult) -> Result<bool, Error> {
    match result {
        JobResult::Failed(error) => Err(error),
        result => Ok(matches!(result, JobResult::Done(true))),
    }
}

/// The protocol's form of a TTL. To memcached, 0 means for ever, and over 30 days means a date.
pub fn exptime(ttl: Duration) -> Exptime {
    let (seconds, now) = (ttl.as_nanos().div_ceil(1_000_000_000), unix_time());
    match seconds {
        0 => Exptime::new(-1),
        _ if seconds > u128::from(u32::MAX / 2) => Exptime::NEVER,
        _ => Exptime::after(seconds as u32, now),
    }
}
