//! Positions in a database's log. The checkpoint stores these, so their serialized names are fixed.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// All that a database logged up to here has been dealt with.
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

/// The server that it was reached on goes on from its place, and any other from its GTIDs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MysqlPosition {
    pub is_mariadb: bool,
    pub gtids: String,
    /// The records of prepared XA transactions, in hexadecimal.
    pub prepared: BTreeMap<String, String>,
    /// A checksum of the templates that gave those.
    pub prepared_by: Option<u32>,
    /// A server's id, and where this is in its files.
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

/// In one server's files.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PostgresPosition {
    /// Of the server and its standbys.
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
