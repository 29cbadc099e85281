//! Makes the lookups of commits that have passed the visibility barrier.
//!
//! A lookup never fails the follower. Whatever goes wrong, its template's key range is deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::time::uptime;
use crate::base::warnings::Warnings;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::{KeyFormat, Query, Value, describe};
use crate::invalidation::source::{
    Binding, Found, LOOKUP_TIMEOUT, LookupConnection, PendingLookup, Source, TransactionKeys,
};
use crate::invalidation::status::{PipelineCounter, PipelineStatus};

const BINDINGS_IN_STATEMENT: usize = 100;
/// The most rows that one template may find for one batch.
const MAX_FOUND_ROWS: usize = 10_000;
/// After a failure, a template's query is left alone for this many times as long as it took, so
/// that it cannot hold up the other deletes for most of the time.
const BACKOFF_FACTOR: u32 = 5;
const MIN_BACKOFF: Duration = Duration::from_secs(1);

/// The lookups of one stream of the log, with their connection.
pub struct Lookups<S: Source> {
    connection: Option<S::LookupConnection>,
    /// By template, the uptime before which it is not tried again.
    retry_at: BTreeMap<usize, Duration>,
    /// How many statements have been sent.
    pub statements: u64,
    warnings: Warnings,
}

/// Why a template's key range is deleted in place of single keys.
enum Fallback {
    Overflow(&'static str),
    Failure(FollowError),
}

impl<S: Source> Lookups<S> {
    pub fn new() -> Self {
        let (retry_at, warnings) = Default::default();
        Self { connection: None, retry_at, statements: 0, warnings }
    }

    /// The keys of one template's dependent rows.
    pub fn run(
        &mut self,
        (index, PendingLookup { key_range, bindings }): (usize, PendingLookup),
        config: &SourceConfig,
        status: &PipelineStatus,
    ) -> TransactionKeys {
        let (template, began) = (&config.templates[index], uptime());
        let is_due = self.retry_at.get(&index).is_none_or(|&time| time <= began);
        if let Some(query) = template.query.as_ref().filter(|_| is_due) {
            let cause = match self.find((&template.key, query), bindings, config, status) {
                Ok(keys) => return keys,
                Err(Fallback::Overflow(cause)) => cause.into(),
                Err(Fallback::Failure(error)) => {
                    let backoff = MIN_BACKOFF.max(BACKOFF_FACTOR * (uptime() - began));
                    self.retry_at.insert(index, uptime() + backoff);
                    format!("has failed: {error}")
                }
            };
            let keys = describe([&key_range]);
            self.warnings
                .warn(format!("deleting {keys}, because the lookup of {template} {cause}"));
        }
        status.add(PipelineCounter::LookupFallbacks, 1);
        let mut keys = TransactionKeys::default();
        keys.add_key_range(key_range);
        keys
    }

    fn find(
        &mut self,
        (key, query): (&KeyFormat, &Query),
        bindings: Option<BTreeSet<Binding>>,
        config: &SourceConfig,
        status: &PipelineStatus,
    ) -> Result<TransactionKeys, Fallback> {
        let bindings = bindings.ok_or(Fallback::Overflow("is needed for too many rows at once"))?;
        let (deadline, mut room) = (uptime() + LOOKUP_TIMEOUT, MAX_FOUND_ROWS);
        let (mut keys, mut rendered) = (TransactionKeys::default(), Vec::new());
        for chunk in Vec::from_iter(bindings).chunks(BINDINGS_IN_STATEMENT) {
            if uptime() > deadline {
                return Err(Fallback::Failure(FollowError::unfit("it takes too long")));
            }
            status.add(PipelineCounter::Lookups, 1);
            let found = self.ask((key, query), chunk, room + 1, config);
            let Found { syntaxes, rows, .. } = found.map_err(Fallback::Failure)?;
            room = room.checked_sub(rows.len()).ok_or(Fallback::Overflow("finds too many rows"))?;
            for row in BTreeSet::from_iter(rows) {
                let value = |field: usize| row[field].as_deref().map_or(Value::Null, Value::Text);
                rendered.clear();
                if !key.render(&syntaxes, value, &mut rendered) {
                    return Err(Fallback::Overflow("finds a value that the key cannot spell"));
                }
                keys.add_rendered(key, &rendered);
            }
        }
        Ok(keys)
    }

    fn ask(
        &mut self,
        lookup: (&KeyFormat, &Query),
        bindings: &[Binding],
        limit: usize,
        config: &SourceConfig,
    ) -> Result<Found, FollowError> {
        let (kept, began) = (self.connection.take(), uptime());
        let was_kept = kept.is_some();
        let mut connection = kept.map_or_else(|| S::LookupConnection::open(config), Ok)?;
        self.statements += 1;
        match connection.run(lookup, bindings, limit) {
            // The server may have closed the connection while it was idle.
            Err(_) if was_kept && uptime() - began < LOOKUP_TIMEOUT / 2 => {
                self.ask(lookup, bindings, limit, config)
            }
            found => found.inspect(|_| self.connection = Some(connection)),
        }
    }
}
