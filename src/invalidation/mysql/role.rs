//! Whether the followed server is a replica, whose log may lack a commit that has been made.

use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::invalidation::error::FollowError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const SYNTAX_ERROR: &str = "1064";
const NO_PRIVILEGE: &str = "1227";

/// The last answer to whether the server is a replica, and when it was asked.
#[derive(Default)]
pub struct ReplicaCheck(Option<(bool, Instant)>);

impl ReplicaCheck {
    pub fn is_replica(&mut self, control: &mut Connection) -> Result<bool, FollowError> {
        match self.0 {
            Some((is_replica, asked_at)) if asked_at.elapsed() < CHECK_INTERVAL => Ok(is_replica),
            _ => Ok(self.0.insert((ask(control)?, Instant::now())).0),
        }
    }
}

fn ask(control: &mut Connection) -> Result<bool, FollowError> {
    if !matches!(&control.value("SELECT @@global.read_only", 0)?[..], "0" | "OFF") {
        return Ok(true);
    }
    if control.is_mariadb {
        // SHOW REPLICA STATUS would need another privilege. A replica that is stopped, but not
        // promoted, has last logged a commit of its source.
        let is_copy = "SELECT @@gtid_slave_pos <> '' AND @@gtid_slave_pos = @@gtid_binlog_pos";
        return Ok(control.value("SHOW GLOBAL STATUS LIKE 'Slaves\\_running'", 1)? != "0"
            || control.value(is_copy, 0)? != "0");
    }
    let sources = match control.query("SHOW REPLICA STATUS") {
        Err(error) if error.code() == SYNTAX_ERROR => control.query("SHOW SLAVE STATUS"),
        outcome => outcome,
    };
    match sources {
        Err(error) if error.code() == NO_PRIVILEGE => Ok(false),
        outcome => Ok(!outcome?.is_empty()),
    }
}
