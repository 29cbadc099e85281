//! A replication slot as a [`Source`]. One connection streams it, and a second asks what is
//! visible.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use bytes::Buf;
use postgres_protocol::escape::escape_identifier;

use super::changes::{Changes, Decoding};
use super::connection::Connection;
use super::inspector::PostgresInspector;
use super::log_end;
use super::lookup::{PostgresLookups, is_transient};
use super::slot::{self, lsn};
use crate::base::latest::{Latest, LatestCopy};
use crate::base::warnings::Warnings;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{
    Commit, Position, PostgresPosition, Source, Start, TransactionKeys,
};
use crate::io::Waker;

const WAL_PAGE_BYTES: u64 = 8192;
/// The error codes that mean a gap: the slot is lost, the publication was missing at some point in
/// the log, or a file of the log is gone.
const CANNOT_SEND_LOG: [&str; 3] = ["55000", "42704", "58P01"];

/// A commit's transaction id, and the LSN of its end. A keepalive has no id.
pub struct PostgresCommitPoint {
    transaction: Option<u32>,
    lsn: u64,
}

/// What readers can see: on a primary, the finished transactions, and on a standby, the log that
/// has been replayed.
pub struct PostgresSnapshot {
    lsn: u64,
    /// The first transaction that has not begun, and those under way. A standby does not list them.
    transactions: Option<(u64, Vec<u64>)>,
}

/// A stream of PostgreSQL's commits.
pub struct ReplicationSlot {
    config: SourceConfig,
    control: Connection,
    stream: Connection,
    /// The id of the server's process for the stream.
    sender: u32,
    changes: Changes,
    transaction: Option<u32>,
    /// The position after the last commit that has passed the barrier.
    position: PostgresPosition,
    /// The last two keepalives showed the same LSN.
    is_idle: bool,
    warnings: Warnings,
    catalog: Arc<Latest<Decoding>>,
    decoding: LatestCopy<Decoding>,
}

impl Source for ReplicationSlot {
    type CommitPoint = PostgresCommitPoint;
    type Snapshot = PostgresSnapshot;
    type Inspector = PostgresInspector;
    type LookupConnection = PostgresLookups;

    fn open(
        config: &SourceConfig,
        start: Start,
        catalog: Arc<Latest<Decoding>>,
    ) -> Result<Self, FollowError> {
        if let problems @ [_, ..] = &catalog.snapshot().server_problems[..] {
            return Err(FollowError::Unfit(problems.into()));
        }
        let mut control = Connection::open(&config.database, false)?;
        let mut stream = Connection::open(&config.database, true)?;
        let [sender] = stream.row("SELECT pg_backend_pid()")?.unwrap_or_default();
        let slot = match start {
            Start::Trial => {
                format!("lookaside_trial_{}", getrandom::u32().map_err(io::Error::from)?)
            }
            _ => config.database.slot.clone(),
        };
        let position = slot::find_position(&slot, start, &mut control, &mut stream)?;
        let publication = escape_identifier(&config.database.publication).replace('\'', "''");
        let options =
            format!("proto_version '1', publication_names '{publication}', messages 'true'");
        stream
            .query(&format!("START_REPLICATION SLOT {slot} LOGICAL {position} ({options})"))
            .map_err(gap_if_lost)?;
        Ok(Self {
            config: config.clone(),
            control,
            stream,
            sender: sender.parse().unwrap_or(0),
            changes: Changes::default(),
            transaction: None,
            position,
            is_idle: false,
            warnings: Warnings::default(),
            decoding: catalog.snapshot(),
            catalog,
        })
    }

    fn read(
        &mut self,
        timeout: Duration,
        commits: &mut VecDeque<Commit<PostgresCommitPoint>>,
    ) -> Result<(), FollowError> {
        match self.stream.poll_input(timeout) {
            // The server is silent while it decodes a huge transaction of other tables, and a new
            // stream would make it start that again.
            Err(error) if error.kind() == io::ErrorKind::TimedOut && self.has_sender()? => {}
            outcome => outcome?,
        }
        // An inspection publishes before it deletes, so no later commit is decoded in the old way.
        self.decoding.refresh(&self.catalog);
        while let Some((kind, message)) =
            self.stream.next_message().map_err(classify_stream_error)?
        {
            match (kind, &message[..]) {
                (b'd', [b'w', rest @ ..]) => {
                    self.on_change(rest.get(24..).unwrap_or_default(), commits)?
                }
                (b'd', [b'k', rest @ ..]) if self.transaction.is_none() => {
                    let lsn = (&mut &*rest).try_get_u64()?;
                    self.is_idle = lsn == self.position.lsn;
                    commits.push_back(Commit {
                        keys: TransactionKeys::default(),
                        point: PostgresCommitPoint { transaction: None, lsn },
                        is_transaction: false,
                    });
                }
                (b'c' | b'C', _) => return Err(io::Error::other("it has ended its log").into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn take_snapshot(&mut self) -> Result<PostgresSnapshot, FollowError> {
        let query = "SELECT pg_current_snapshot(), pg_is_in_recovery(),
            CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";
        let [snapshot, is_standby, end] = self.control.row(query)?.unwrap_or_default();
        let mut ids = snapshot.split([':', ',']).skip(1).filter_map(|id| id.parse().ok());
        let transactions = (is_standby != "t").then(|| (ids.next().unwrap_or(0), ids.collect()));
        Ok(PostgresSnapshot { lsn: lsn(&end)?, transactions })
    }

    /// The LSN is never at the end of a page, so `has_reached` makes no allowance for it.
    fn find_end(&mut self) -> Result<Option<PostgresSnapshot>, FollowError> {
        let end = log_end::find(&mut self.control, &mut self.warnings)?;
        Ok(end.map(|lsn| PostgresSnapshot { lsn, transactions: None }))
    }

    fn interrupt_by(&mut self, waker: Waker) {
        self.stream.transport.interrupt = Some(waker);
    }

    fn is_visible(point: &PostgresCommitPoint, snapshot: &PostgresSnapshot) -> bool {
        let (Some(short), Some((next, under_way))) = (point.transaction, &snapshot.transactions)
        else {
            return point.transaction.is_none() || point.lsn <= snapshot.lsn;
        };
        // The log has only the low half of an id.
        let id = next.wrapping_add_signed((short.wrapping_sub(*next as u32) as i32).into());
        id < *next && !under_way.contains(&id)
    }

    fn advance_past(&mut self, point: PostgresCommitPoint) {
        self.position.lsn = self.position.lsn.max(point.lsn);
    }

    /// A log that is flushed to the end of a page may end in a part of a record, which is not sent.
    fn has_reached(&self, snapshot: &PostgresSnapshot) -> bool {
        snapshot.lsn <= self.position.lsn
            || (self.is_idle && snapshot.lsn.is_multiple_of(WAL_PAGE_BYTES))
    }

    fn position(&self) -> Position {
        Position::Postgres(self.position.clone())
    }

    /// Lets the server drop its log up to the checkpoint, and asks for a keepalive.
    fn tick(&mut self, durable: &Position, _: bool) -> Result<(), FollowError> {
        let lsn = match durable {
            Position::Postgres(durable) if durable.lsn <= self.position.lsn => durable.lsn,
            _ => 0,
        };
        let (lsns, no_time) = ([lsn; 3].map(u64::to_be_bytes), [0; 8]);
        self.stream.send_in_stream(&[b"r", lsns.as_flattened(), &no_time, &[1]].concat())
    }
}

impl ReplicationSlot {
    /// Whether the server still has a process for the stream. It ends one that is cut off, after
    /// `wal_sender_timeout`.
    fn has_sender(&mut self) -> Result<bool, FollowError> {
        let query = format!("SELECT FROM pg_replication_slots WHERE active_pid = {}", self.sender);
        Ok(!self.control.query(&query)?.is_empty())
    }

    fn on_change(
        &mut self,
        mut message: &[u8],
        commits: &mut VecDeque<Commit<PostgresCommitPoint>>,
    ) -> Result<(), FollowError> {
        self.is_idle = false;
        match message.try_get_u8()? {
            b'B' => self.transaction = Some(message.get(16..).unwrap_or_default().try_get_u32()?),
            b'C' => {
                let lsn = message.get(9..).unwrap_or_default().try_get_u64()?;
                let point = PostgresCommitPoint { transaction: self.transaction.take(), lsn };
                commits.push_back(Commit {
                    keys: mem::take(&mut self.changes.keys),
                    point,
                    is_transaction: true,
                });
            }
            kind => self.changes.on_message(kind, message, &self.config, &self.decoding)?,
        }
        Ok(())
    }
}

fn gap_if_lost(error: FollowError) -> FollowError {
    if CANNOT_SEND_LOG.contains(&error.code()) {
        FollowError::Gap(error.to_string())
    } else {
        error
    }
}

/// In the stream, an error may come back with the same row for ever: its text is invalid,
/// say, or a publication's filter fails on it.
fn classify_stream_error(error: FollowError) -> FollowError {
    let is_transient = is_transient(error.code());
    match gap_if_lost(error) {
        error @ FollowError::Refused { .. } if !is_transient => FollowError::unreadable(error),
        other => other,
    }
}
