//! Positions in a database's log. The checkpoint stores these, so their serialized names are fixed.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// How far a database's log has been turned into deletes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Lost,
    Mysql(MysqlPosition),
    Postgres(PostgresPosition),
}

impl Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Lost => out.write_str("lost"),
            Self::Mysql(position) => position.fmt(out),
            Self::Postgres(position) => position.fmt(out),
        }
    }
}

/// A position in a binary log. The server on which it was reached resumes from its coordinates, and
/// any other server from its GTIDs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MysqlPosition {
    pub is_mariadb: bool,
    pub gtids: String,
    /// The records of prepared XA transactions, in hexadecimal.
    pub prepared: BTreeMap<String, String>,
    /// A checksum of the templates that gave those records.
    pub prepared_by: Option<u32>,
    /// A server's id, and the coordinates in that server's files.
    #[serde(rename = "place")]
    pub coordinates: Option<(u32, Coordinates)>,
    /// When that file was begun.
    pub file_time: Option<u32>,
    /// The server did not sync each commit.
    pub is_volatile: bool,
}

impl Display for MysqlPosition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if self.gtids.is_empty() { "none" } else { &self.gtids })
    }
}

/// The number of a binary log file, and an offset in it. They mean nothing on another server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Coordinates {
    pub file: u64,
    pub offset: u64,
}

impl Coordinates {
    pub fn new(file_name: &str, offset: u64) -> Self {
        let number = file_name.rsplit('.').next().and_then(|number| number.parse().ok());
        Self { file: number.unwrap_or(0), offset }
    }
}

/// A position in PostgreSQL's write-ahead log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PostgresPosition {
    /// The system identifier, which a server shares with its standbys.
    pub system: String,
    /// A checkpoint of version 1 has none.
    pub timeline: Option<u32>,
    pub lsn: u64,
}

impl Display for PostgresPosition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:X}/{:X}", self.lsn >> 32, self.lsn as u32)
    }
}
