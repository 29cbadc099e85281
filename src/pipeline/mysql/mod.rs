//! The binary log of MySQL or MariaDB, resumed by GTID. A second connection asks what is visible.

mod checks;
mod columns;
mod connection;
mod dump;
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
use std::time::{Duration, Instant};

use bytes::Buf;
use flate2::read::ZlibDecoder;
use serde::{Deserialize, Serialize};

use super::source::{self, Commit, Source, Start, Subject};
use super::template::Template;
use super::trouble::{Findings, Trouble};
use connection::{Connection, MAX_PACKET_BYTES};
use dump::{gap_if_lost, new_server_id, own_server_id, request_file, request_log};
use events::Decoder;
use gtid::{Gtid, Gtids};
use rows::Tables;
use snapshot::{LogStatus, Snapshots};

const NO_PRIVILEGE: [&str; 2] = ["1227", "1045"];
/// MariaDB finds a GTID by reading its file from the start, and sends no heartbeat meanwhile.
const SEARCH_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    is_mariadb: bool,
    gtids: String,
    /// The records of prepared XA transactions, in hexadecimal.
    prepared: BTreeMap<String, String>,
    /// Of MariaDB: a server's id, and where this is in its files.
    place: Option<(u32, Place)>,
}

/// In one server's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
    subject: Subject,
    control: Connection,
    stream: Connection,
    decoder: Decoder,
    replica_id: u32,
    /// The server's own, if it is MariaDB.
    source_id: Option<u32>,
    /// Where the position was reached, until the first event shows where the server begins.
    resume_at: Option<Place>,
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
                let (gtids, prepared) = (end.to_string(), BTreeMap::new());
                Position { is_mariadb, gtids, prepared, place: None }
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
        let replica_id = server_id.map_or_else(own_server_id, Ok)?;
        let source_id = match is_mariadb {
            true => control.value("SELECT @@global.server_id", 0)?.parse().ok(),
            false => None,
        };
        let mut stream = Connection::open(&subject.database)?;
        let has_checksums = request_log(&mut stream, subject, replica_id, &gtids)?;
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
        let own_place = position.place.filter(|(id, _)| Some(*id) == source_id);
        Ok(Self {
            subject: subject.clone(),
            control,
            stream,
            decoder,
            replica_id,
            source_id,
            resume_at: own_place.map(|(_, place)| place),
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
            if let Some(place) = self.resume_at.take() {
                self.return_if_skipped(place)?;
            }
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
        self.position.place = self.source_id.map(|id| (id, place));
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

impl Binlog {
    /// MariaDB begins in the last file that has no new GTID before it, and so skips any incident
    /// or torn commit at the end of an earlier one. Then this asks again, by file and offset.
    fn return_if_skipped(&mut self, Place { file, offset }: Place) -> Result<(), Trouble> {
        // A request cannot name a larger offset.
        let (true, Ok(offset)) = (file < self.decoder.file(), u32::try_from(offset)) else {
            return Ok(());
        };
        let newest = LogStatus::ask(&mut self.control)?.file;
        let stem = newest.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let name = format!("{stem}{file:06}");
        self.stream = Connection::open(&self.subject.database)?;
        let has_checksums =
            request_file(&mut self.stream, &self.subject, self.replica_id, &name, offset)?;
        self.decoder.expect_checksums(has_checksums);
        Ok(())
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
