//! The server's settings, and what to run if they do not let its log be followed.

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::connection::Connection;
use super::schema::records;
use crate::invalidation::config::Scope;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::Inspection;

const QUERY: &str = "
    SELECT current_setting('server_version_num')::int / 10000 AS version,
        current_setting('wal_level') AS wal_level,
        pg_is_in_recovery() AS is_standby,
        current_setting('hot_standby_feedback')::bool AS gives_feedback,
        current_setting('max_slot_wal_keep_size') = '-1' AS keeps_log_without_limit,
        current_setting('synchronous_standby_names') LIKE '%*%' AS waits_for_any_standby,
        current_user AS role,
        rolreplication OR rolsuper AS may_replicate,
        (SELECT pg_has_role(oid, 'member') FROM pg_roles WHERE rolname = 'rds_replication') AS has_rds_role,
        (SELECT stats_reset FROM pg_stat_archiver) AS recovered_at
    FROM pg_roles WHERE rolname = current_user";

/// The server's settings, and the role's privileges, that logical replication depends on.
#[derive(Deserialize)]
pub struct Settings {
    pub version: u32,
    wal_level: String,
    is_standby: bool,
    gives_feedback: bool,
    keeps_log_without_limit: bool,
    waits_for_any_standby: bool,
    role: String,
    may_replicate: bool,
    /// `None` unless this is Amazon RDS, where that role stands for the privilege.
    has_rds_role: Option<bool>,
    /// Recovery resets the statistics, so this tells of a crash, or of another server.
    pub recovered_at: Option<String>,
}

impl Settings {
    pub fn read(connection: &mut Connection) -> Result<Self, FollowError> {
        records(connection, QUERY)?
            .pop()
            .ok_or_else(|| FollowError::unfit("its user has been dropped"))
    }

    pub fn check(&self, inspection: &mut Inspection) {
        let (role, is_rds) = (escape_identifier(&self.role), self.has_rds_role.is_some());
        let mut problem = |holds: bool, cause: &str| {
            if holds {
                inspection.add_problem(Scope::Server, cause);
            }
        };
        problem(self.is_standby && self.version < 16, "a standby needs PostgreSQL 16 or later");
        let fix = match is_rds {
            true => "set rds.logical_replication to 1 in the parameter group, and reboot",
            false => "run ALTER SYSTEM SET wal_level = logical; and restart the server",
        };
        problem(self.wal_level != "logical", &format!("wal_level is {}: {fix}", self.wal_level));
        problem(
            self.is_standby && !self.gives_feedback,
            "hot_standby_feedback is off: run ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();",
        );
        let fix = match is_rds {
            true => format!("GRANT rds_replication TO {role};"),
            false => format!("ALTER ROLE {role} REPLICATION;"),
        };
        let may_replicate = self.may_replicate || self.has_rds_role == Some(true);
        problem(!may_replicate, &format!("the log is not readable: run {fix}"));

        inspection.warnings.extend(self.keeps_log_without_limit.then(|| {
            "while this process is down, the database keeps its log without limit: \
             ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';"
                .into()
        }));
        inspection.warnings.extend(self.waits_for_any_standby.then(|| {
            "synchronous_standby_names has a *, so commits may wait for this process".into()
        }));
    }
}
