//! Where a commit is in the binary log.

use super::gtid::Gtid;
use crate::invalidation::source::Coordinates;

pub struct MysqlCommitPoint {
    pub gtid: Option<Gtid>,
    pub coordinates: Coordinates,
    pub file_time: u32,
    pub xa: Option<Xa>,
}

pub enum Xa {
    Prepared(String, Vec<u8>),
    Ended(String),
}
