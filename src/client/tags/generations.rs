//! Reads the generations of tags, and creates those that are missing.

use super::format::{Generation, Generations};
use crate::client::handle::Client;
use crate::client::queue::{Job, JobResult};
use crate::protocol::{Command, Exptime, StoreCommand, StoreMode};

/// An `add` can lose to another reader's, or be dropped by the fill guard after a delete.
const ATTEMPTS: usize = 3;

impl Client {
    /// Whether every tag still has its generation. A miss for any cause is a no.
    pub(super) async fn are_current(&self, generations: &Generations) -> bool {
        let results = self.0.queue.submit(generations.keys().map(|tag| get(tag)).collect()).await;
        generations.values().zip(results).all(|(generation, result)| {
            matches!(result, JobResult::Hit { value, .. } if value == generation.as_bytes())
        })
    }

    /// `None` if some tag has no generation and cannot be given one, as while invalidation lags.
    pub(super) async fn generations(&self, mut tags: Vec<&str>) -> Option<Generations> {
        let mut generations = Generations::new();
        for _ in 0..ATTEMPTS {
            let results = self.0.queue.submit(tags.iter().map(|tag| get(tag)).collect()).await;
            let mut drafts = Vec::new();
            for (tag, result) in tags.drain(..).zip(results) {
                match result {
                    JobResult::Hit { value, .. } => {
                        generations.insert(tag.into(), Generation::parse(&value)?);
                    }
                    // Each attempt has its own, since an earlier one may have been stored after all.
                    JobResult::Miss => drafts.push((tag, Generation::random()?)),
                    _ => return None,
                }
            }
            let jobs = drafts.iter().map(|(tag, generation)| add(tag, generation)).collect();
            for ((tag, generation), result) in
                drafts.into_iter().zip(self.0.queue.submit(jobs).await)
            {
                match result {
                    JobResult::Done(true) => drop(generations.insert(tag.into(), generation)),
                    JobResult::Done(false) => tags.push(tag),
                    _ => return None,
                }
            }
            if tags.is_empty() {
                return Some(generations);
            }
        }
        None
    }
}

fn get(tag: &str) -> Job {
    Job::unchecked(Command::GET, tag.into())
}

fn add(tag: &str, generation: &Generation) -> Job {
    let add = StoreCommand::new(StoreMode::Add, 0, Exptime::NEVER, None);
    Job::unchecked(Command::Store(add), tag.into()).with_value(generation.as_bytes())
}
