//! Where to begin at the end of MariaDB's log.
//!
//! `gtid_binlog_pos` alone will not do: it has a commit that is still being synced.
//! The stream would skip that one, and the fence would not come to it.

use std::io;
use std::time::Instant;

use super::connection::Connection;
use super::dump::{CANNOT_SEND_LOG, new_server_id, request_log};
use super::files::Place;
use super::gtid::Gtids;
use super::snapshot::LogStatus;
use super::{SEARCH_PATIENCE, events, logged};
use crate::base::warnings::Warnings;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::SourceConfig;

/// Also gives the place in the server's files, if that is the one to begin at.
pub fn find(
    control: &mut Connection,
    subject: &SourceConfig,
) -> Result<(Gtids, Option<Place>), FollowError> {
    let LogStatus { file, offset, .. } = LogStatus::ask(control)?;
    let (place, file) = (Place::new(&file, offset), hex::encode(file));
    let statement = format!("SELECT IFNULL(BINLOG_GTID_POS(X'{file}', {offset}), 'unknown')");
    let at_snapshot = control.within(SEARCH_PATIENCE, |control| control.value(&statement, 0))?;
    if at_snapshot != "unknown" {
        return Ok((Gtids::parse(&at_snapshot)?, Some(place)));
    }
    // The file has an event past `max_allowed_packet`, is longer than 4 GB, is damaged, or has
    // just been purged.
    let end = logged(control)?;
    let place = match await_sync(control, subject, &end) {
        // No search by GTID gets past damage, but a request by place starts beyond it.
        Err(trouble) if trouble.code() == CANNOT_SEND_LOG => Some(place),
        outcome => outcome.map(|()| None)?,
    };
    // One that has asked for the log takes no more statements.
    *control = Connection::open(&subject.database)?;
    Ok((end, place))
}

/// Asks for the log from `end` until `end`. The server reads only what is synced, and lists what it has passed.
fn await_sync(
    stream: &mut Connection,
    subject: &SourceConfig,
    end: &Gtids,
) -> Result<(), FollowError> {
    stream.query(&format!("SET @slave_until_gtid = '{end}'"))?;
    request_log(stream, subject, new_server_id()?, end)?;
    let (began, mut warnings) = (Instant::now(), Warnings::default());
    while began.elapsed() < SEARCH_PATIENCE {
        let packet = stream.within(SEARCH_PATIENCE, Connection::receive)?;
        let event = events::in_packet(&packet)?;
        if events::says_is_reached(event, end)? {
            return Ok(());
        }
        if events::is_heartbeat(event) {
            warnings.warn(format!("waiting for {} to sync its log", subject.database));
        }
    }
    Err(io::Error::other(format!("it has not synced its log up to {end}")).into())
}
