//! The tags that one load has collected.

use std::sync::Arc;

use parking_lot::Mutex;

use super::format::{Generations, MAX_TAGS};
use crate::client::error::Error;
use crate::client::handle::Client;
use crate::client::look_aside::Source;
use crate::client::queue::check_key;

/// What the value that a loader is making depends on. Clones share it.
///
/// A loader of [`Client::get_or_load_tagged`] uses it to add tags that it learns of on the way,
/// and to read other cached values, whose tags its own value then gets too.
#[derive(Clone, Debug)]
pub struct Dependencies {
    pub(super) client: Client,
    /// `None` once the value must not be cached.
    generations: Arc<Mutex<Option<Generations>>>,
}

impl Dependencies {
    pub(super) fn new(client: &Client) -> Self {
        Self { client: client.clone(), generations: Arc::new(Some(Generations::new()).into()) }
    }

    /// Adds tags to the value. Call it *before* reading the rows that they stand for, and read
    /// those from the database that it returns. It fails only for a tag that cannot be a key.
    pub async fn add(&self, tags: &[&str]) -> Result<Source, Error> {
        tags.iter().try_for_each(|tag| check_key(tag))?;
        if tags.len() <= MAX_TAGS && self.is_cacheable() {
            self.merge(self.client.generations(tags.into()).await);
        } else {
            self.merge(None);
        }
        Ok(self.source_of(tags).await)
    }

    /// The generations come before this lookup, so a write that marks a tag too late to be seen
    /// outdates the value.
    pub(super) async fn source_of(&self, keys: &[&str]) -> Source {
        if !self.client.0.reads_replica {
            return Source::Master;
        }
        if !self.client.are_marked(keys).await.contains(&true) {
            return Source::Replica;
        }
        // The master's value may be older than a delete that has come from the replica already.
        self.merge(None);
        Source::Master
    }

    /// Takes in the tags of a part of the value, or `None` for a part that cannot be cached.
    pub(super) fn merge(&self, part: Option<Generations>) {
        let mut own = self.generations.lock();
        *own = own.take().zip(part).and_then(|(mut all, part)| {
            // If a tag has had two generations, some part is outdated already.
            let agrees = part.into_iter().all(|(tag, it)| *all.entry(tag).or_insert(it) == it);
            (agrees && all.len() <= MAX_TAGS).then_some(all)
        });
    }

    pub(super) fn is_cacheable(&self) -> bool {
        self.generations.lock().is_some()
    }

    pub(super) fn generations(&self) -> Option<Generations> {
        self.generations.lock().clone()
    }
}
