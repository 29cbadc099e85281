//! Where a commit is in the binary log.

use super::gtid::Gtid;
use crate::invalidation::source::Coordinates;

/// A commit's GTID and coordinates. A heartbeat has no GTID.
pub struct MysqlCommitPoint {
    pub gtid: Option<Gtid>,
    pub coordinates: Coordinates,
    pub file_time: u32,
    pub xa: Option<Xa>,
}

/// A step of an XA transaction, with its id. The prepare has the records of its keys.
pub enum Xa {
    Prepared(String, Vec<u8>),
    Ended(String),
}
