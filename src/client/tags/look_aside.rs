//! Reads a tagged value, and loads it if it is missing or outdated.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::dependencies::Dependencies;
use super::format::{self, Generations};
use crate::client::commands::exptime;
use crate::client::error::Error;
use crate::client::handle::Client;
use crate::client::look_aside::{FIRST_BACKOFF, MAX_BACKOFF, Source};
use crate::client::queue::{Job, JobResult, LeaseGuard, check_key};
use crate::protocol::Command;

/// If the winner of a claim dies before its delete, others wait no longer than this.
const CLAIM_TTL: Duration = Duration::from_secs(2);

enum Lookup {
    Current(Generations, Vec<u8>),
    Miss(Option<LeaseGuard>),
}

impl Client {
    /// [`Self::get_or_load`] for a value that misses once any of its `tags` is deleted. A tag is an
    /// ordinary key, such as `tag:posts` or `tag:users:7`, which a template or a writer deletes.
    ///
    /// ```no_run
    /// # use lookaside::{Client, Error};
    /// # async fn read_name(_: u32) -> Result<Vec<u8>, Error> { Ok(Vec::new()) }
    /// # async fn render_posts(_: Vec<u8>) -> Result<Vec<u8>, Error> { Ok(Vec::new()) }
    /// # async fn page(cache: Client, ttl: std::time::Duration) -> Result<Vec<u8>, Error> {
    /// cache.get_or_load_tagged("page:7", &["tag:posts"], ttl, |_, page| async move {
    ///     // The page gets this value's tag too.
    ///     let name = page.get_or_load("name:7", &["tag:users:7"], ttl, |_, _| read_name(7)).await?;
    ///     render_posts(name).await
    /// }).await
    /// # }
    /// ```
    ///
    /// The value is returned but not stored if a tag cannot be read, if it has over 256 tags, or if
    /// a replica region had to read the master. Read the key only with this method: the others
    /// return the stored line of tags too, and do not check it.
    pub async fn get_or_load_tagged<Loading, E>(
        &self,
        key: &str,
        tags: &[&str],
        ttl: Duration,
        load: impl FnOnce(Source, Dependencies) -> Loading,
    ) -> Result<Vec<u8>, E>
    where
        Loading: Future<Output = Result<Vec<u8>, E>>,
        E: From<Error>,
    {
        Dependencies::new(self).get_or_load(key, tags, ttl, load).await
    }

    async fn look_up_tagged(&self, key: &str, tags: &[&str]) -> Result<Lookup, Error> {
        let (started, mut backoff) = (Instant::now(), FIRST_BACKOFF);
        loop {
            match self.0.queue.submit_one(Job::new(Command::LeaseGet, key)?).await {
                JobResult::Hit { value: data, flags, .. } => {
                    if let Some((generations, value)) = format::decode(flags, &data)
                        && tags.iter().all(|&tag| generations.contains_key(tag))
                        && self.are_current(&generations).await
                    {
                        return Ok(Lookup::Current(generations, value.into()));
                    }
                    match self.delete_outdated(key, flags, &data).await {
                        Ok(true) => continue,
                        Ok(false) => {}
                        Err(_) => return Ok(Lookup::Miss(None)),
                    }
                }
                JobResult::Leased(lease) => return Ok(Lookup::Miss(Some(lease))),
                JobResult::Hot { .. } => {}
                _ => return Ok(Lookup::Miss(None)),
            }
            if started.elapsed() >= self.0.hot_miss_timeout {
                return Ok(Lookup::Miss(None));
            }
            sleep(backoff).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    /// Returns whether this reader was the one to delete the item. If every reader did, each delete
    /// would void the lease of the reader before, and all of them would load.
    async fn delete_outdated(&self, key: &str, flags: u32, data: &[u8]) -> Result<bool, Error> {
        let has_won = self.add(&format::claim_key(key, flags, data), "", CLAIM_TTL).await?;
        if has_won {
            self.delete(key).await?;
        }
        Ok(has_won)
    }
}

impl Dependencies {
    /// [`Client::get_or_load_tagged`] for a part of the value. The value gets the part's tags,
    /// whether the part is a hit or is loaded.
    pub async fn get_or_load<Loading, E>(
        &self,
        key: &str,
        tags: &[&str],
        ttl: Duration,
        load: impl FnOnce(Source, Dependencies) -> Loading,
    ) -> Result<Vec<u8>, E>
    where
        Loading: Future<Output = Result<Vec<u8>, E>>,
        E: From<Error>,
    {
        tags.iter().try_for_each(|tag| check_key(tag))?;
        let lease = match self.client.look_up_tagged(key, tags).await? {
            Lookup::Current(generations, value) => {
                self.merge(Some(generations));
                return Ok(value);
            }
            Lookup::Miss(lease) => lease,
        };
        let part = Self::new(&self.client);
        let source = match part.add(tags).await? {
            Source::Replica => part.source_of(&[key]).await,
            Source::Master => Source::Master,
        };
        // Other readers should not wait for a value that will not be stored.
        let lease = lease.filter(|_| part.is_cacheable());
        self.client.0.queue.stats.lock().loads += 1;
        let loaded = load(source, part.clone()).await;
        // Even a failure is a fact about these tags, which the caller may put in its own value.
        let generations = part.generations();
        self.merge(generations.clone());
        let value = loaded?;
        if let Some((lease, generations)) = lease.zip(generations) {
            let (flags, data) = format::encode(&generations, &value);
            self.client.0.queue.submit_one(lease.fill(&data, flags, exptime(ttl))).await;
        }
        Ok(value)
    }
}
