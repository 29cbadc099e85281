//! The binary log as a [`Source`]. One connection streams it, and a second asks what is visible.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::catalog::{Catalog, Decoding};
use super::columns;
use super::commit::{MysqlCommitPoint, Xa};
use super::connection::Connection;
use super::dump::{SEARCH_TIMEOUT, gap_if_lost, own_server_id, request_file, request_log};
use super::events::{self, Decoder};
use super::files::FileTracker;
use super::gtid::Gtids;
use super::inspector::MysqlInspector;
use super::log_end::logged;
use super::lookup::MysqlLookups;
use super::role::ReplicaCheck;
use super::rows::TableMaps;
use super::start::{check_none_purged, find_position, purged};
use super::visibility::VisibilityTracker;
use crate::base::latest::LatestCopy;
use crate::base::time::uptime;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{Commit, Coordinates, MysqlPosition, Position, Source, Start};
use crate::io::Waker;

const PURGE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A stream of MySQL's or MariaDB's commits.
pub struct Binlog {
    control: Connection,
    stream: Connection,
    decoder: Decoder,
    catalog: Arc<Catalog>,
    decoding: LatestCopy<Decoding>,
    /// The `server_id` of the server that is followed.
    source_id: u32,
    /// The position after the last commit that has passed the barrier.
    position: MysqlPosition,
    gtids: Gtids,
    coordinates: Coordinates,
    visibility: VisibilityTracker,
    replica_check: ReplicaCheck,
    awaits_xa: bool,
    /// When the log was requested by GTID, until the first commit or heartbeat comes.
    searching_since: Option<Instant>,
    /// MySQL's `gtid_purged`, and when that was read.
    purged: (Gtids, Instant),
}

/// What readers can see: MariaDB's log up to some coordinates, or MySQL's executed GTIDs.
pub enum MysqlSnapshot {
    Mariadb {
        visible: Coordinates,
        end: Coordinates,
        /// The prepared XA transactions. `visible` moves past the commit of one while it is still
        /// listed here.
        prepared: Option<Vec<String>>,
    },
    Mysql(Gtids),
}

impl Source for Binlog {
    type CommitPoint = MysqlCommitPoint;
    type Snapshot = MysqlSnapshot;
    type Inspector = MysqlInspector;
    type LookupConnection = MysqlLookups;

    fn open(
        config: &SourceConfig,
        start: Start,
        catalog: Arc<Catalog>,
    ) -> Result<Self, FollowError> {
        let decoding = catalog.decoding.snapshot();
        if !decoding.server_problems.is_empty() {
            return Err(FollowError::Unfit(decoding.server_problems.clone()));
        }
        let mut control = Connection::open(&config.database)?;
        let identity = "SELECT @@global.server_id, @@global.log_bin_basename";
        let row = control.query(identity)?.pop().and_then(|row| row.try_into().ok());
        let [source_id, log_path]: [String; 2] = row.unwrap_or_default();
        let source_id = source_id.parse().unwrap_or(0);
        let position = find_position(start, config, source_id, &mut control)?;
        let gtids = Gtids::parse(&position.gtids)?;

        // The URL's id may be that of a process which is still following.
        let is_brief = matches!(start, Start::First | Start::Trial);
        let replica_id = config.database.server_id.filter(|_| !is_brief);
        let replica_id = replica_id.map_or_else(|| own_server_id(config), Ok)?;
        let mut stream = Connection::open(&config.database)?;
        // Asked by GTID, a server skips to the last file that it can, past any incident or crash.
        // A request cannot name an offset of more than 32 bits.
        let coordinates = position.coordinates.filter(|&(id, _)| id == source_id);
        let coordinates =
            coordinates.and_then(|(_, it)| Some((it.file, it.offset.try_into().ok()?)));
        let has_checksums = match coordinates {
            Some((file, offset)) => {
                let name = format!(
                    "{}.{file:06}",
                    log_path.rsplit(['/', '\\']).next().unwrap_or_default()
                );
                request_file(&mut stream, config, replica_id, &name, offset)?
            }
            None => request_log(&mut stream, config, replica_id, &gtids)?,
        };

        let collations =
            control.query("SELECT id, character_set_name FROM information_schema.collations")?;
        let charsets = collations.iter().filter_map(|row| {
            Some((row.first()?.parse().ok()?, columns::encoding_named(row.get(1)?)?))
        });
        let prepared = position
            .prepared
            .iter()
            .filter_map(|(id, records)| Some((id.clone(), hex::decode(records).ok()?)));
        let tables = TableMaps::new(charsets.collect(), control.is_mariadb);
        let files = FileTracker::new(coordinates.and(position.file_time), position.is_volatile);
        let mut decoder =
            Decoder::new(config.clone(), (tables, files), has_checksums, prepared.collect());
        decoder.adopt(decoding.share())?;
        Ok(Self {
            control,
            stream,
            decoder,
            catalog,
            decoding,
            source_id,
            position,
            gtids,
            coordinates: Coordinates::default(),
            visibility: VisibilityTracker::default(),
            replica_check: ReplicaCheck::default(),
            awaits_xa: false,
            searching_since: coordinates.is_none().then(Instant::now),
            purged: (Gtids::default(), Instant::now()),
        })
    }

    fn read(
        &mut self,
        timeout: Duration,
        commits: &mut VecDeque<Commit<MysqlCommitPoint>>,
    ) -> Result<(), FollowError> {
        let may_be_searching = self.searching_since.is_some_and(|it| it.elapsed() < SEARCH_TIMEOUT);
        match self.stream.poll_input(timeout) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut && may_be_searching => {}
            outcome => outcome?,
        }
        // An inspection publishes before it deletes, so no later commit is decoded in the old way.
        if self.decoding.refresh(&self.catalog.decoding) {
            self.decoder.adopt(self.decoding.share())?;
        }
        while let Some(packet) = self.stream.next_packet().map_err(gap_if_lost)? {
            self.decoder.on_event(events::in_packet(&packet)?, commits)?;
        }
        let transactions = commits.iter().filter(|commit| commit.is_transaction);
        self.visibility.commit_ends = transactions.map(|commit| commit.point.coordinates).collect();
        self.awaits_xa = commits.iter().any(|commit| matches!(commit.point.xa, Some(Xa::Ended(_))));
        Ok(())
    }

    fn take_snapshot(&mut self) -> Result<MysqlSnapshot, FollowError> {
        if !self.control.is_mariadb {
            return logged(&mut self.control).map(MysqlSnapshot::Mysql);
        }
        let end = self.visibility.take(&mut self.control)?;
        let prepared =
            self.awaits_xa.then(|| self.control.query("XA RECOVER FORMAT='RAW'")).transpose()?;
        let prepared =
            prepared.map(|rows| rows.into_iter().filter_map(|mut row| row.pop()).collect());
        Ok(MysqlSnapshot::Mariadb { visible: self.visibility.visible, end, prepared })
    }

    /// A commit is in the snapshot before it returns to its client.
    fn find_end(&mut self) -> Result<Option<MysqlSnapshot>, FollowError> {
        let is_replica = self.replica_check.is_replica(&mut self.control)?;
        (!is_replica).then(|| self.take_snapshot()).transpose()
    }

    fn interrupt_by(&mut self, waker: Waker) {
        self.stream.transport.interrupt = Some(waker);
    }

    fn is_visible(point: &MysqlCommitPoint, snapshot: &MysqlSnapshot) -> bool {
        match (snapshot, &point.xa) {
            (MysqlSnapshot::Mysql(executed), _) => {
                point.gtid.as_ref().is_none_or(|gtid| executed.has(gtid))
            }
            (MysqlSnapshot::Mariadb { visible, prepared, .. }, Some(Xa::Ended(id))) => {
                let bytes = id
                    .split('\'')
                    .skip(1)
                    .step_by(2)
                    .flat_map(|part| hex::decode(part).unwrap_or_default());
                let data = String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned();
                point.coordinates <= *visible
                    && prepared.as_ref().is_some_and(|prepared| !prepared.contains(&data))
            }
            (MysqlSnapshot::Mariadb { visible, .. }, _) => point.coordinates <= *visible,
        }
    }

    fn advance_past(
        &mut self,
        MysqlCommitPoint { gtid, coordinates, file_time, xa }: MysqlCommitPoint,
    ) {
        gtid.into_iter().for_each(|gtid| self.gtids.add(gtid));
        (self.coordinates, self.searching_since) = (coordinates, None);
        self.position.coordinates = Some((self.source_id, coordinates));
        self.position.file_time = Some(file_time);
        self.position.is_volatile = !self.decoding.is_durable;
        match xa {
            Some(Xa::Prepared(id, records)) => {
                drop(self.position.prepared.insert(id, hex::encode(records)))
            }
            Some(Xa::Ended(id)) => drop(self.position.prepared.remove(&id)),
            None => {}
        }
    }

    fn has_reached(&self, snapshot: &MysqlSnapshot) -> bool {
        match snapshot {
            MysqlSnapshot::Mariadb { end, .. } => *end <= self.coordinates,
            MysqlSnapshot::Mysql(executed) => self.gtids.has_all(executed),
        }
    }

    fn may_begin_ahead(&self) -> bool {
        self.control.is_mariadb
    }

    fn position(&self) -> Position {
        Position::Mysql(MysqlPosition { gtids: self.gtids.to_string(), ..self.position.clone() })
    }

    fn tick(&mut self, _durable: &Position, is_commit_held: bool) -> Result<(), FollowError> {
        self.report_observations(is_commit_held);
        if self.control.is_mariadb
            || is_commit_held
            || self.purged.1.elapsed() < PURGE_CHECK_INTERVAL
        {
            return Ok(());
        }
        // The last reading is used, since what a fresh one has may still be on its way here.
        let (earlier, _) =
            mem::replace(&mut self.purged, (purged(&mut self.control)?, Instant::now()));
        check_none_purged(&self.gtids, &earlier)
    }

    fn note_current(&mut self, uptime: Duration) {
        self.report_observations(false);
        self.decoder.has_caught_up = true;
        self.catalog.observations.lock().current_at = uptime;
    }
}

impl Binlog {
    fn report_observations(&mut self, is_commit_held: bool) {
        let (mut observations, now) = (self.catalog.observations.lock(), uptime());
        let decoder = &mut self.decoder;
        observations.note_changes(decoder.tables.take_changed(), is_commit_held, now);
        if mem::take(&mut decoder.has_statement_write) {
            observations.statement_write_at = now;
        }
        self.catalog.altered.lock().append(&mut decoder.named_tables);
    }
}
