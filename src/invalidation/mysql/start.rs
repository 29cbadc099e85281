//! Where to resume in the binary log, and whether the server's log still reaches there.

use super::connection::Connection;
use super::gtid::Gtids;
use super::log_end::{self, logged};
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{MysqlPosition, Position, Start};

/// The position to resume from, or a gap if the server's log does not reach it.
pub fn find_position(
    start: Start,
    config: &SourceConfig,
    source_id: u32,
    control: &mut Connection,
) -> Result<MysqlPosition, FollowError> {
    let is_mariadb = control.is_mariadb;
    let mut position = match start {
        Start::From(Position::Mysql(position)) if position.is_mariadb == is_mariadb => {
            position.clone()
        }
        Start::From(_) => {
            return Err(FollowError::Gap("the checkpoint is of another kind of database".into()));
        }
        _ => {
            let (end, coordinates) =
                if is_mariadb { log_end::find(control, config)? } else { (logged(control)?, None) };
            let coordinates = coordinates.map(|coordinates| (source_id, coordinates));
            MysqlPosition {
                is_mariadb,
                gtids: end.to_string(),
                coordinates,
                ..MysqlPosition::default()
            }
        }
    };
    let (gtids, logged) = (Gtids::parse(&position.gtids)?, logged(control)?);
    if !logged.has_all(&gtids) {
        let cause = format!("the server has gone back, or is another: its log ends at {logged}");
        return Err(FollowError::Gap(cause));
    }
    if !is_mariadb {
        check_none_purged(&gtids, &purged(control)?)?;
    }
    let templates: String = config.templates.iter().map(|it| format!("{it}\n")).collect();
    let checksum = crc32fast::hash(templates.as_bytes());
    if position.prepared_by.replace(checksum).is_some_and(|earlier| earlier != checksum) {
        position.prepared.clear();
    }
    Ok(position)
}

pub fn purged(connection: &mut Connection) -> Result<Gtids, FollowError> {
    Gtids::parse(&connection.value("SELECT @@global.gtid_purged", 0)?)
}

/// A dump that is loaded adds to `gtid_purged` transactions that no file ever had.
pub fn check_none_purged(passed: &Gtids, purged: &Gtids) -> Result<(), FollowError> {
    let cause = || {
        format!("it has transactions that are not in its log, among {purged}: was a dump loaded?")
    };
    if passed.has_all(purged) { Ok(()) } else { Err(FollowError::Gap(cause())) }
}
