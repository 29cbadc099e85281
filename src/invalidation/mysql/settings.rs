//! Whether the server logs all that is needed, and what to run if it does not.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use super::connection::Connection;
use super::dump::may_read_log;
use super::tokens::quoted;
use crate::invalidation::config::{Scope, SourceConfig, StatementKeys};
use crate::invalidation::error::FollowError;
use crate::invalidation::source::Inspection;

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('binlog_annotate_row_events',
    'binlog_format', 'binlog_row_image', 'binlog_row_metadata', 'binlog_rows_query_log_events',
    'binlog_storage_engine', 'enforce_gtid_consistency', 'gtid_mode', 'gtid_slave_pos',
    'innodb_flush_log_at_trx_commit', 'innodb_native_foreign_keys', 'log_bin', 'log_replica_updates',
    'log_slave_updates', 'replicate_annotate_row_events', 'sync_binlog', 'system_time_zone', 'time_zone')";
const FILTERS_TIMEOUT: Duration = Duration::from_secs(2);
const NO_PRIVILEGE: &str = "1227";

/// The server's global variables that decide what its log shows.
pub struct Settings {
    variables: BTreeMap<String, String>,
    is_mariadb: bool,
    /// In doubt, the server is taken for a replica.
    is_replica: bool,
}

/// What the user may do and see. Once that is in order, it cannot change while a connection lasts.
pub struct Privileges {
    /// As a GRANT names it.
    pub account: String,
    may_read_log: bool,
    filters: Filters,
}

/// `binlog_do_db` and `binlog_ignore_db`.
#[derive(PartialEq, Eq)]
enum Filters {
    Unset,
    Set,
    Hidden,
    /// The server answers only between syncs of its log.
    Unanswered,
}

impl Settings {
    /// Also finds which of the variables this server has, for [`Self::refresh`].
    pub fn read(connection: &mut Connection) -> Result<Self, FollowError> {
        let rows = connection.query(VARIABLES)?.into_iter();
        let pairs = rows.filter_map(|row| <[String; 2]>::try_from(row).ok());
        let variables = pairs.map(|[name, value]| (name, value)).collect();
        Ok(Self { variables, is_mariadb: connection.is_mariadb, is_replica: true })
    }

    /// Selects the variables, because a SHOW would cost the server five times as much.
    pub fn refresh(&mut self, connection: &mut Connection) -> Result<(), FollowError> {
        let list = Vec::from_iter(self.variables.keys().map(|name| format!("@@global.{name}")));
        let row =
            connection.query(&format!("SELECT {}", list.join(", ")))?.pop().unwrap_or_default();
        for (value, new) in self.variables.values_mut().zip(row) {
            *value = match (&value[..], &new[..]) {
                ("ON" | "OFF", "1") => "ON".into(),
                ("ON" | "OFF", "0") => "OFF".into(),
                _ => new,
            };
        }
        let would_be_fit = ["log_slave_updates", "replicate_annotate_row_events"]
            .map(|it| self.get(it))
            == ["ON"; 2];
        self.is_replica = !self.is_mariadb
            || would_be_fit
            || !self.get("gtid_slave_pos").is_empty()
            || connection.value("SHOW GLOBAL STATUS LIKE 'Slave_running'", 1)? != "OFF";
        Ok(())
    }

    /// Whether a crash leaves the log and the tables with the same commits, and all that were
    /// visible.
    pub fn is_durable(&self) -> bool {
        self.get("sync_binlog") == "1"
            && matches!(self.get("innodb_flush_log_at_trx_commit"), "1" | "3")
    }

    pub fn logs_cascades(&self) -> bool {
        self.get("innodb_native_foreign_keys") == "OFF"
    }

    pub fn is_in_utc(&self) -> bool {
        let is_system = self.get("time_zone") == "SYSTEM";
        let zone = self.get(if is_system { "system_time_zone" } else { "time_zone" });
        matches!(zone, "UTC" | "Etc/UTC" | "+00:00")
    }

    pub fn check(&self, config: &SourceConfig, inspection: &mut Inspection) {
        let Self { is_mariadb, is_replica, .. } = *self;
        let has_new_name = self.variables.contains_key("log_replica_updates");
        let updates = if has_new_name { "log_replica_updates" } else { "log_slave_updates" };
        for (is_needed, name, wanted) in [
            (true, "log_bin", "ON"),
            (!is_mariadb, "enforce_gtid_consistency", "ON"),
            (!is_mariadb, "gtid_mode", "ON"),
            (is_replica, updates, "ON"),
            (true, "binlog_format", "ROW"),
        ] {
            if let Some(problem) = self.problem(name, wanted).filter(|_| is_needed) {
                inspection.add_problem(Scope::Server, problem);
            }
        }
        if !self.variables.get("binlog_storage_engine").is_none_or(String::is_empty) {
            let cause =
                "binlog_storage_engine is set, and only a log in files of its own can be followed";
            inspection.add_problem(Scope::Server, cause);
        }
        for problem in
            ["binlog_row_image", "binlog_row_metadata"].map(|it| self.problem(it, "FULL"))
        {
            for index in 0..config.templates.len() {
                problem.iter().for_each(|it| inspection.add_problem(Scope::Template(index), it));
            }
        }
        let annotations: &[_] = match (config.statement_keys, is_mariadb, is_replica) {
            (StatementKeys::Ignored, ..) => &[],
            (_, false, _) => &["binlog_rows_query_log_events"],
            (_, true, false) => &["binlog_annotate_row_events"],
            (_, true, true) => &["binlog_annotate_row_events", "replicate_annotate_row_events"],
        };
        for problem in annotations.iter().filter_map(|name| self.problem(name, "ON")) {
            inspection.add_problem(Scope::Statements, problem + " (or give --templates-only)");
        }
    }

    fn problem(&self, name: &str, wanted: &str) -> Option<String> {
        let value = Some(self.get(name)).filter(|&value| value != wanted)?;
        let line = if name == "log_bin" { name.into() } else { format!("{name}={wanted}") };
        let in_file = format!("put {line} under [mysqld] in my.cnf");
        let fix = match name {
            "log_bin"
            | "log_slave_updates"
            | "log_replica_updates"
            | "replicate_annotate_row_events" => {
                format!("{in_file}, and restart the server")
            }
            // This setting makes the server refuse some writes.
            "enforce_gtid_consistency" => format!(
                "set it to WARN first, and once the error log shows no write that it would refuse, \
                 run SET PERSIST {line};"
            ),
            // A replica refuses the log of a source that is two steps ahead.
            "gtid_mode" => {
                let steps = ["OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"].into_iter();
                let steps = steps.skip_while(|&step| step != value).skip(1);
                let steps: String =
                    steps.map(|step| format!(" SET GLOBAL gtid_mode={step};")).collect();
                format!(
                    "taking each step on the source and all replicas before the next, run{steps} and {in_file}"
                )
            }
            "binlog_row_metadata" if self.is_mariadb => {
                format!("run SET GLOBAL {line}; and {in_file}")
            }
            "binlog_row_metadata" => format!("run SET PERSIST {line};"),
            // Each session keeps the value that it began with.
            _ if self.is_mariadb => {
                format!("run SET GLOBAL {line}; and {in_file}, and then reconnect the application")
            }
            _ => format!("run SET PERSIST {line}; and then reconnect the application"),
        };
        Some(format!("{name} is {value}: {fix}"))
    }

    fn get(&self, name: &str) -> &str {
        self.variables.get(name).map_or("unknown to this server", String::as_str)
    }
}

impl Privileges {
    pub fn read(connection: &mut Connection, config: &SourceConfig) -> Result<Self, FollowError> {
        let account = connection.value("SELECT CURRENT_USER()", 0)?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let account = format!("{}@{}", quoted(user), quoted(host));
        Ok(Self { account, may_read_log: may_read_log(config)?, filters: Filters::read(config)? })
    }

    pub fn may_have_filters(&self) -> bool {
        self.filters != Filters::Unset
    }

    /// A global privilege holds only for connections that are made after it is granted.
    pub fn need_new_connection(&self) -> bool {
        !self.may_read_log || self.filters == Filters::Unanswered
    }

    pub fn check(&self, inspection: &mut Inspection) {
        let account = &self.account;
        if !self.may_read_log {
            let fix = format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account};");
            inspection.add_problem(Scope::Server, format!("the log is not readable: run {fix}"));
        }
        match self.filters {
            Filters::Unset | Filters::Unanswered => {}
            // A TRUNCATE or ALTER is filtered by its session's database, not by its table's.
            Filters::Set => inspection.add_problem(
                Scope::Server,
                "binlog_do_db or binlog_ignore_db keeps changes out of the log, even some to the \
                 databases that it lets in: take it out of my.cnf, and restart the server",
            ),
            Filters::Hidden => inspection.warnings.extend(self.may_read_log.then(|| {
                format!(
                    "this user cannot see whether binlog_do_db or binlog_ignore_db keeps changes out of \
                     the log, so that is noticed only once a table changes: \
                     GRANT REPLICATION CLIENT ON *.* TO {account};"
                )
            })),
        }
    }
}

impl Filters {
    /// Asks on a connection of its own, because a late answer would put a connection out of step.
    fn read(config: &SourceConfig) -> Result<Self, FollowError> {
        let status = Connection::open(&config.database)?.within(FILTERS_TIMEOUT, |connection| {
            match connection.query("SHOW MASTER STATUS") {
                // MySQL 8.4 has renamed it.
                Err(FollowError::Refused { code, .. }) if code != NO_PRIVILEGE => {
                    connection.query("SHOW BINARY LOG STATUS")
                }
                status => status,
            }
        });
        let has_filter = |row: &Vec<String>| row.iter().skip(2).take(2).any(|it| !it.is_empty());
        match status {
            Ok(rows) => Ok(if rows.iter().any(has_filter) { Self::Set } else { Self::Unset }),
            Err(FollowError::Refused { .. }) => Ok(Self::Hidden),
            Err(FollowError::Broken(error)) if error.kind() == ErrorKind::TimedOut => {
                Ok(Self::Unanswered)
            }
            Err(error) => Err(error),
        }
    }
}
