//! Where PostgreSQL's log ends, counting the commits that it has not flushed.
//!
//! The server streams only what is flushed. With `synchronous_commit = off`, a commit returns
//! before that. And a log that ends in the records of an open transaction may stay unflushed for
//! seconds, which looks the same from outside.

use super::connection::Connection;
use super::slot::lsn;
use crate::base::warnings::Warnings;
use crate::invalidation::error::FollowError;

const QUERY: &str = "SELECT pg_current_wal_insert_lsn(), pg_current_wal_flush_lsn()
    WHERE NOT pg_is_in_recovery()";
/// A commit flushes the log only if its transaction has logged something, and a message is the
/// least that it can log. `local` keeps it from waiting for a standby.
const FLUSH: &str = "SELECT set_config('synchronous_commit', 'local', true),
    pg_logical_emit_message(true, 'lookaside', '')";

/// An LSN that is past every commit so far, and that the stream will reach without further writes.
/// `None` on a standby.
pub fn find(control: &mut Connection, warnings: &mut Warnings) -> Result<Option<u64>, FollowError> {
    let Some([inserted, flushed]) = control.row(QUERY)? else { return Ok(None) };
    let inserted = lsn(&inserted)?;
    if inserted > lsn(&flushed)? {
        match control.query(FLUSH) {
            Err(error @ FollowError::Refused { .. }) => warnings.warn(format!(
                "catch_up has to wait until the database flushes its log by itself: {error}"
            )),
            outcome => drop(outcome?),
        }
    }
    Ok(Some(inserted))
}
