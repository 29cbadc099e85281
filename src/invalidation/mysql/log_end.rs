//! Where to begin at the end of MariaDB's log.
//!
//! `gtid_binlog_pos` alone will not do: it includes a commit that is still being synced. The stream
//! would skip that commit, and the visibility barrier would never wait for it.

use std::io;
use std::time::Instant;

use super::connection::Connection;
use super::dump::{CANNOT_SEND_LOG, SEARCH_TIMEOUT, new_server_id, request_log};
use super::events;
use super::gtid::Gtids;
use super::visibility::LogStatus;
use crate::base::warnings::Warnings;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::Coordinates;

/// The GTIDs at the end of the log, and the coordinates too, if the stream is to begin at those.
pub fn find(
    control: &mut Connection,
    config: &SourceConfig,
) -> Result<(Gtids, Option<Coordinates>), FollowError> {
    let LogStatus { file, offset, .. } = LogStatus::ask(control)?;
    let (coordinates, file) = (Coordinates::new(&file, offset), hex::encode(file));
    let statement = format!("SELECT IFNULL(BINLOG_GTID_POS(X'{file}', {offset}), 'unknown')");
    let at_snapshot = control.within(SEARCH_TIMEOUT, |control| control.value(&statement, 0))?;
    if at_snapshot != "unknown" {
        return Ok((Gtids::parse(&at_snapshot)?, Some(coordinates)));
    }
    // The file has an event past `max_allowed_packet`, is longer than 4 GB, is damaged, or has
    // just been purged.
    let end = logged(control)?;
    let coordinates = match await_sync(control, config, &end) {
        // No search by GTID gets past damage, but a request by coordinates starts beyond it.
        Err(error) if error.code() == CANNOT_SEND_LOG => Some(coordinates),
        outcome => outcome.map(|()| None)?,
    };
    // A connection that has asked for the log takes no more statements.
    *control = Connection::open(&config.database)?;
    Ok((end, coordinates))
}

/// Asks for the log from `end` until `end`. The server reads only what is synced, and lists what it
/// has passed.
fn await_sync(
    stream: &mut Connection,
    config: &SourceConfig,
    end: &Gtids,
) -> Result<(), FollowError> {
    stream.query(&format!("SET @slave_until_gtid = '{end}'"))?;
    request_log(stream, config, new_server_id()?, end)?;
    let (began, mut warnings) = (Instant::now(), Warnings::default());
    while began.elapsed() < SEARCH_TIMEOUT {
        let packet = stream.within(SEARCH_TIMEOUT, Connection::receive)?;
        let event = events::in_packet(&packet)?;
        if events::says_is_reached(event, end)? {
            return Ok(());
        }
        if events::is_heartbeat(event) {
            warnings.warn(format!("waiting for {} to sync its log", config.database));
        }
    }
    Err(io::Error::other(format!("it has not synced its log up to {end}")).into())
}

pub fn logged(connection: &mut Connection) -> Result<Gtids, FollowError> {
    let variable = if connection.is_mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    Gtids::parse(&connection.value(&format!("SELECT @@global.{variable}"), 0)?)
}
