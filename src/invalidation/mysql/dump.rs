//! Asks a server for its log, as a replica does.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use mysql_common::packets::ComBinlogDumpGtid;

use super::connection::{Connection, serialized};
use super::gtid::Gtids;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;

/// MariaDB finds a GTID by reading its file from the start, and sends no heartbeat meanwhile.
pub const SEARCH_TIMEOUT: Duration = Duration::from_secs(300);
const COM_BINLOG_DUMP: u8 = 0x12;
const SEND_ANNOTATIONS: u16 = 2;
const FIRST_OFFSET: u32 = 4;
pub const CANNOT_SEND_LOG: &str = "1236";
const NO_PRIVILEGE: [&str; 2] = ["1227", "1045"];

/// Asks for all transactions after `gtids`. Returns whether the first events have checksums.
pub fn request_log(
    stream: &mut Connection,
    config: &SourceConfig,
    server_id: u32,
    gtids: &Gtids,
) -> Result<bool, FollowError> {
    if stream.is_mariadb {
        stream.query(&format!("SET @slave_connect_state = '{gtids}'"))?;
        return request_file(stream, config, server_id, "", FIRST_OFFSET);
    }
    let has_checksums = configure_stream(stream, config)?;
    let request = ComBinlogDumpGtid::new(server_id).with_pos(FIRST_OFFSET.into());
    stream.command(&serialized(&request.with_sids(gtids.sids()?)))?;
    Ok(has_checksums)
}

/// Asks for the log from an offset in one file. Returns whether the first events have checksums.
pub fn request_file(
    stream: &mut Connection,
    config: &SourceConfig,
    server_id: u32,
    name: &str,
    offset: u32,
) -> Result<bool, FollowError> {
    let has_checksums = configure_stream(stream, config)?;
    stream.query("SET @mariadb_slave_capability = 4")?;
    // To MySQL that flag means another format of heartbeat.
    let flags = if stream.is_mariadb { SEND_ANNOTATIONS } else { 0 };
    let request = [
        &[COM_BINLOG_DUMP][..],
        &offset.to_le_bytes(),
        &flags.to_le_bytes(),
        &server_id.to_le_bytes(),
        name.as_bytes(),
    ];
    stream.command(&request.concat())?;
    Ok(has_checksums)
}

/// Only asking for the log shows the privilege, whatever role gives it. The server looks for the
/// file only after that check, so a file that does not exist costs it nothing.
pub fn may_read_log(config: &SourceConfig) -> Result<bool, FollowError> {
    let mut stream = Connection::open(&config.database)?;
    request_file(&mut stream, config, new_server_id()?, "lookaside-privilege-check", FIRST_OFFSET)?;
    match stream.receive() {
        Err(FollowError::Refused { code, .. }) => Ok(!NO_PRIVILEGE.contains(&&code[..])),
        outcome => outcome.map(|_| true),
    }
}

fn configure_stream(stream: &mut Connection, config: &SourceConfig) -> Result<bool, FollowError> {
    let (period, checksum) = (config.tick.as_nanos(), "@@global.binlog_checksum");
    let has_checksums = stream.value(&format!("SELECT {checksum}"), 0)? != "NONE";
    stream.query(&format!(
        "SET @master_binlog_checksum = {checksum}, @source_binlog_checksum = {checksum}, \
         @master_heartbeat_period = {period}, @source_heartbeat_period = {period}"
    ))?;
    Ok(has_checksums)
}

/// Turns a refusal to send the log into a gap. MySQL gives the same code to a replica whose id
/// another has taken, which is no gap.
pub fn gap_if_lost(error: FollowError) -> FollowError {
    match error {
        FollowError::Refused { code, message }
            if code == CANNOT_SEND_LOG && !message.contains("same server_") =>
        {
            FollowError::Gap(message)
        }
        other => other,
    }
}

/// A server lets only one replica with an id read its log. So a new stream ends any that
/// this process has left behind, and no id is saved, since files get copied. Each followed
/// database has its own id, because two of them may be on one server.
pub fn own_server_id(config: &SourceConfig) -> io::Result<u32> {
    static ID: OnceLock<u32> = OnceLock::new();
    let of_name = crc32fast::hash(config.name.to_string().as_bytes()) >> 1;
    new_server_id().map(|new| ID.get_or_init(|| new) ^ of_name)
}

/// A random id, far from the small numbers that people give their servers.
pub fn new_server_id() -> io::Result<u32> {
    Ok(getrandom::u32()? | 1 << 31)
}
