//! Copies a store into one of another size, while another process may go on serving it.
//!
//! The source is only read, as a get reads it, so its process need not take part. A *pass* copies
//! each bucket whose seqlock has changed since the last pass, and removes from the target what has
//! left that bucket. Passes get shorter, and the last runs while the source is at rest. Flushes,
//! prefix deletes, leases and hold-offs change no bucket, and are carried over apart.
//!
//! Both stores have one secret, so a key has the same hash in both. Values on flash stay where they
//! are if both have the same flash, and are otherwise left out.

mod cutoff;
mod listing;
mod part;

use std::time::Duration;
use std::{io, thread};

use super::Store;
use super::format::layout::HeaderField;
use crate::base::time::Moment;
pub(super) use listing::Listing;
use part::Part;

/// Far more CAS values than the source can give while it is copied.
const CAS_HEADROOM: u64 = 1 << 36;

/// A copy in progress. Call [`Self::pass`] until few buckets change, and then [`Self::finish`].
/// They fail only if a thread cannot run.
pub struct Migration<'m> {
    source: &'m Store,
    target: &'m Store,
    /// One for each shard of the target.
    parts: Vec<Part<'m>>,
}

impl<'m> Migration<'m> {
    /// The target must be new, with the source's seed, and none of its shards may be in use until the
    /// end. Its clock is `clock_error` behind the source's. All times given here are the target's.
    pub fn new(source: &'m Store, target: &'m Store, clock_error: Duration, now: Moment) -> Self {
        assert_eq!(source.config.seed, target.config.seed);
        let first_own = source.header().get(HeaderField::CasCeiling) % (1 << 62) + CAS_HEADROOM;
        let part = |id| Part::new(source, (target, id), first_own, clock_error, now);
        Self { source, target, parts: target.shard_ids().map(part).collect() }
    }

    /// Returns how many buckets had changed.
    pub fn pass(&mut self, now: Moment) -> io::Result<usize> {
        Ok(self.in_parallel(|part| part.pass(now))?.into_iter().sum())
    }

    /// The source must be at rest. The target is then ready to be served.
    pub fn finish(&mut self, now: Moment) -> io::Result<()> {
        self.in_parallel(|part| part.finish(now)).map(drop)
    }

    fn in_parallel<T: Send>(&mut self, work: impl Fn(&mut Part) -> T + Sync) -> io::Result<Vec<T>> {
        if self.source.config.flash == self.target.config.flash {
            self.target.extents().copy_from(self.source.extents());
        }
        thread::scope(|scope| {
            let spawn = |part| {
                thread::Builder::new().name("copy".into()).spawn_scoped(scope, || work(part))
            };
            let threads = self.parts.iter_mut().map(spawn).collect::<io::Result<Vec<_>>>()?;
            let failed = |_| io::Error::other("it has failed");
            threads.into_iter().map(|thread| thread.join().map_err(failed)).collect()
        })
    }
}
