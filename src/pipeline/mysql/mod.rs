//! The binary log of MySQL or MariaDB, resumed by GTID. A second connection asks what is visible.

mod checks;
mod columns;
mod connection;
mod events;
mod gtid;
mod log_end;
pub mod offline;
mod rows;
mod snapshot;
mod statement;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Display};
use std::io::{self, Read};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Buf;
use flate2::read::ZlibDecoder;
use mysql_common::packets::ComBinlogDumpGtid;
use serde::{Deserialize, Serialize};

use super::source::{self, Commit, Source, Start, Subject};
use super::template::Template;
use super::trouble::{Findings, Trouble};
use connection::{Connection, MAX_PACKET_BYTES, serialized};
use events::Decoder;
use gtid::{Gtid, Gtids};
use rows::Tables;
use snapshot::Snapshots;

const COM_BINLOG_DUMP: u8 = 0x12;
const SEND_ANNOTATIONS: u16 = 2;
const CANNOT_SEND_LOG: &str = "1236";
const NO_PRIVILEGE: [&str; 2] = ["1227", "1045"];
/// MariaDB finds a GTID by reading its file from the start, and sends no heartbeat meanwhile.
const SEARCH_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    is_mariadb: bool,
    gtids: String,
    /// The records of prepared XA transactions, in hexadecimal.
    prepared: BTreeMap<String, String>,
}

/// In one server's files.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    file: u64,
    offset: u64,
}

pub struct Mark {
    gtid: Option<Gtid>,
    place: Place,
    xa: Option<Xa>,
}

enum Xa {
    Prepared(String, Vec<u8>),
    Ended(String),
}

pub enum Horizon {
    Mariadb {
        visible: Place,
        end: Place,
        /// `visible` moves past the commit of an XA transaction while that is still among these.
        prepared: Option<Vec<String>>,
    },
    Mysql(Gtids),
}

pub struct Binlog {
    control: Connection,
    stream: Connection,
    decoder: Decoder,
    /// Of what has been passed.
    position: Position,
    gtids: Gtids,
    place: Place,
    snapshots: Snapshots,
    awaits_xa: bool,
    opened_at: Instant,
}

impl Source for Binlog {
    type Mark = Mark;
    type Horizon = Horizon;

    fn check(subject: &Subject) -> Result<Findings, Trouble> {
        let mut control = Connection::open(&subject.database)?;
        let mut findings =
            Findings { settings: checks::settings(&mut control, subject)?, ..Findings::default() };
        checks::templates(&mut control, subject, &mut findings)?;
        // Only asking for the log shows the privilege, whatever role gives it.
        let (server_id, end) = (new_server_id()?, logged(&mut control)?);
        match Connection::open(&subject.database).and_then(|mut stream| {
            request_log(&mut stream, subject, server_id, &end)?;
            stream.receive()
        }) {
            Err(trouble) if NO_PRIVILEGE.contains(&trouble.code()) => {
                let account = checks::account(&mut control)?;
                findings.settings.push(format!(
                    "the log is not readable: run GRANT REPLICATION SLAVE ON *.* TO {account};"
                ));
            }
            Err(trouble) if findings.settings.is_empty() => return Err(trouble),
            _ => {}
        }
        Ok(findings)
    }

    fn open(subject: &Subject, start: Start) -> Result<Self, Trouble> {
        let mut control = Connection::open(&subject.database)?;
        if let problems @ [_, ..] = &checks::settings(&mut control, subject)?[..] {
            return Err(Trouble::Unfit(problems.into()));
        }
        let is_mariadb = control.is_mariadb;
        let position = match start {
            Start::From(source::Position::Mysql(position)) if position.is_mariadb == is_mariadb => {
                position.clone()
            }
            Start::From(_) => {
                return Err(Trouble::Gap("the checkpoint is of another kind of database".into()));
            }
            _ => {
                let end = if is_mariadb {
                    log_end::find(&mut control, subject)?
                } else {
                    logged(&mut control)?
                };
                Position { is_mariadb, gtids: end.to_string(), prepared: BTreeMap::new() }
            }
        };
        let (gtids, logged) = (Gtids::parse(&position.gtids)?, logged(&mut control)?);
        if !logged.has_all(&gtids) {
            return Err(Trouble::Gap(format!(
                "the server has gone back, or is another: its log ends at {logged}"
            )));
        }
        // The URL's id may be that of a process which is still following.
        let is_brief = matches!(start, Start::First | Start::Trial);
        let server_id = subject.database.server_id.filter(|_| !is_brief);
        let mut stream = Connection::open(&subject.database)?;
        let has_checksums =
            request_log(&mut stream, subject, server_id.map_or_else(own_server_id, Ok)?, &gtids)?;
        let collations =
            control.query("SELECT id, character_set_name FROM information_schema.collations")?;
        let charsets = collations.iter().filter_map(|row| {
            Some((row.first()?.parse().ok()?, columns::encoding_named(row.get(1)?)?))
        });
        let prepared = position
            .prepared
            .iter()
            .filter_map(|(id, records)| Some((id.clone(), hex::decode(records).ok()?)));
        let tables = Tables::new(charsets.collect(), is_mariadb);
        let decoder = Decoder::new(subject.clone(), tables, has_checksums, prepared.collect());
        Ok(Self {
            control,
            stream,
            decoder,
            position,
            gtids,
            place: Place::default(),
            snapshots: Snapshots::default(),
            awaits_xa: false,
            opened_at: Instant::now(),
        })
    }

    fn read(
        &mut self,
        patience: Duration,
        commits: &mut VecDeque<Commit<Mark>>,
    ) -> Result<(), Trouble> {
        let may_be_searching =
            self.place == Place::default() && self.opened_at.elapsed() < SEARCH_PATIENCE;
        match self.stream.poll_input(patience) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut && may_be_searching => {}
            outcome => outcome?,
        }
        while let Some(packet) = self.stream.next_packet().map_err(gap_if_lost)? {
            self.decoder.on_event(events::in_packet(&packet)?, commits)?;
        }
        let transactions = commits.iter().filter(|commit| commit.is_transaction);
        self.snapshots.commit_ends = transactions.map(|commit| commit.mark.place).collect();
        self.awaits_xa = commits.iter().any(|commit| matches!(commit.mark.xa, Some(Xa::Ended(_))));
        Ok(())
    }

    fn horizon(&mut self) -> Result<Horizon, Trouble> {
        if !self.control.is_mariadb {
            return logged(&mut self.control).map(Horizon::Mysql);
        }
        let end = self.snapshots.take(&mut self.control)?;
        let prepared =
            self.awaits_xa.then(|| self.control.query("XA RECOVER FORMAT='RAW'")).transpose()?;
        let prepared =
            prepared.map(|rows| rows.into_iter().filter_map(|mut row| row.pop()).collect());
        Ok(Horizon::Mariadb { visible: self.snapshots.visible, end, prepared })
    }

    fn is_visible(mark: &Mark, horizon: &Horizon) -> bool {
        match (horizon, &mark.xa) {
            (Horizon::Mysql(executed), _) => {
                mark.gtid.as_ref().is_none_or(|gtid| executed.has(gtid))
            }
            (Horizon::Mariadb { visible, prepared, .. }, Some(Xa::Ended(id))) => {
                let bytes = id
                    .split('\'')
                    .skip(1)
                    .step_by(2)
                    .flat_map(|part| hex::decode(part).unwrap_or_default());
                let data = String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned();
                mark.place <= *visible
                    && prepared.as_ref().is_some_and(|prepared| !prepared.contains(&data))
            }
            (Horizon::Mariadb { visible, .. }, _) => mark.place <= *visible,
        }
    }

    fn pass(&mut self, Mark { gtid, place, xa }: Mark) {
        gtid.into_iter().for_each(|gtid| self.gtids.add(gtid));
        self.place = place;
        match xa {
            Some(Xa::Prepared(id, records)) => {
                drop(self.position.prepared.insert(id, hex::encode(records)))
            }
            Some(Xa::Ended(id)) => drop(self.position.prepared.remove(&id)),
            None => {}
        }
    }

    fn has_reached(&self, horizon: &Horizon) -> bool {
        match horizon {
            Horizon::Mariadb { end, .. } => *end <= self.place,
            Horizon::Mysql(executed) => self.gtids.has_all(executed),
        }
    }

    fn may_begin_ahead(&self) -> bool {
        self.control.is_mariadb
    }

    fn position(&self) -> source::Position {
        source::Position::Mysql(Position { gtids: self.gtids.to_string(), ..self.position.clone() })
    }
}

impl Place {
    fn new(file_name: &str, offset: u64) -> Self {
        Self {
            file: file_name.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0),
            offset,
        }
    }
}

impl Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if self.gtids.is_empty() { "none" } else { &self.gtids })
    }
}

fn logged(connection: &mut Connection) -> Result<Gtids, Trouble> {
    let variable = if connection.is_mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    Gtids::parse(&connection.value(&format!("SELECT @@global.{variable}"), 0)?)
}

/// Asks for all after `gtids`. Returns whether the first events have checksums.
fn request_log(
    stream: &mut Connection,
    subject: &Subject,
    server_id: u32,
    gtids: &Gtids,
) -> Result<bool, Trouble> {
    let (period, checksum) = (subject.tick.as_nanos(), "@@global.binlog_checksum");
    let has_checksums = stream.value(&format!("SELECT {checksum}"), 0)? != "NONE";
    stream.query(&format!(
        "SET @master_binlog_checksum = {checksum}, @source_binlog_checksum = {checksum}, \
         @master_heartbeat_period = {period}, @source_heartbeat_period = {period}"
    ))?;
    let request = if stream.is_mariadb {
        stream.query(&format!(
            "SET @mariadb_slave_capability = 4, @slave_connect_state = '{gtids}'"
        ))?;
        [
            &[COM_BINLOG_DUMP][..],
            &4_u32.to_le_bytes(),
            &SEND_ANNOTATIONS.to_le_bytes(),
            &server_id.to_le_bytes(),
        ]
        .concat()
    } else {
        serialized(&ComBinlogDumpGtid::new(server_id).with_pos(4).with_sids(gtids.sids()?))
    };
    stream.command(&request)?;
    Ok(has_checksums)
}

/// MySQL gives the same code to a replica whose id another has taken.
fn gap_if_lost(trouble: Trouble) -> Trouble {
    match trouble {
        Trouble::Refused { code, message }
            if code == CANNOT_SEND_LOG && !message.contains("same server_") =>
        {
            Trouble::Gap(message)
        }
        other => other,
    }
}

/// A server lets only one replica with an id read its log. So a new stream ends any that
/// this process has left behind, and no id is saved, since files get copied.
fn own_server_id() -> io::Result<u32> {
    static ID: OnceLock<u32> = OnceLock::new();
    new_server_id().map(|new| *ID.get_or_init(|| new))
}

/// Far from the small numbers that people give their servers.
fn new_server_id() -> io::Result<u32> {
    Ok(getrandom::u32()? | 1 << 31)
}

fn schema_of<'a>(template: &'a Template, subject: &'a Subject) -> &'a str {
    template.schema.as_ref().unwrap_or(&subject.database.name)
}

/// MariaDB's compression: a byte with the length of a length, that, and zlib.
fn inflate(mut bytes: &[u8]) -> Result<Vec<u8>, Trouble> {
    let length_bytes = bytes.try_get_u8()? & 7;
    let length = bytes.try_get_uint(length_bytes.into())?;
    if length > MAX_PACKET_BYTES.into() {
        return Err(Trouble::unreadable("an event is larger than 1 GB"));
    }
    let mut inflated = Vec::new();
    ZlibDecoder::new(bytes)
        .take(length + 1)
        .read_to_end(&mut inflated)
        .map_err(Trouble::unreadable)?;
    if inflated.len() as u64 != length {
        return Err(Trouble::unreadable("a compressed event has a wrong length"));
    }
    Ok(inflated)
}
