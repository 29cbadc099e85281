//! From the events of a binary log to whole transactions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Read};
use std::mem;
use std::sync::Arc;

use bytes::Buf;
use uuid::Uuid;

use super::catalog::Decoding;
use super::commit::{MysqlCommitPoint, Xa};
use super::compression::inflate;
use super::connection::{MAX_PACKET_BYTES, counted, packed};
use super::files::FileTracker;
use super::gtid::{Gtid, Gtids};
use super::rows::{RowsEventKind, TableMaps};
use super::statement::{self, Statement};
use super::table::{Table, TableName};
use crate::base::warnings::Warnings;
use crate::invalidation::config::{SourceConfig, StatementKeys};
use crate::invalidation::error::{FollowError, take};
use crate::invalidation::keys::describe;
use crate::invalidation::source::{Commit, TransactionKeys};

const HEADER_BYTES: usize = 19;
const CHECKSUM_BYTES: usize = 4;
const IS_ARTIFICIAL: u16 = 0x20;
const MAY_BE_IGNORED: u16 = 0x80;
const STANDS_ALONE: u8 = 1;
const UNTIL_IS_REACHED: u32 = 1 << 28;
const LIST_COUNT_MASK: u32 = UNTIL_IS_REACHED - 1;

const QUERY: u8 = 2;
const STOP: u8 = 3;
const ROTATE: u8 = 4;
const FORMAT: u8 = 15;
const COMMIT: u8 = 16;
const LOAD_QUERY: u8 = 18;
const TABLE_MAP: u8 = 19;
const INCIDENT: u8 = 26;
const HEARTBEAT: u8 = 27;
const ROWS_QUERY: u8 = 29;
const GTID: u8 = 33;
const ANONYMOUS_GTID: u8 = 34;
const XA_PREPARE: u8 = 38;
const PAYLOAD: u8 = 40;
const TAGGED_GTID: u8 = 42;
const ANNOTATION: u8 = 160;
const MARIADB_GTID: u8 = 162;
const GTID_LIST: u8 = 163;
const COMPRESSED_QUERY: u8 = 165;
/// The events that change no row: variables and files of statements, and the log's own bookkeeping.
const CHANGE_NOTHING: [u8; 13] = [5, 9, 11, 13, 14, 17, 28, 35, 36, 37, 161, GTID_LIST, 164];

type Commits = VecDeque<Commit<MysqlCommitPoint>>;

pub fn in_packet(packet: &[u8]) -> io::Result<&[u8]> {
    packet.strip_prefix(&[0]).ok_or_else(|| io::Error::other("it has ended its log"))
}

pub fn is_heartbeat(event: &[u8]) -> bool {
    event.get(4) == Some(&HEARTBEAT)
}

/// Whether the event is MariaDB's list of the log so far, and that list has reached the
/// `@slave_until_gtid`.
pub fn says_is_reached(mut event: &[u8], until: &Gtids) -> Result<bool, FollowError> {
    if take(&mut event, HEADER_BYTES)?[4] != GTID_LIST {
        return Ok(false);
    }
    let count_and_flags = event.try_get_u32_le()?;
    let entries = (0..count_and_flags & LIST_COUNT_MASK).map(|_| {
        let (domain, server) = (event.try_get_u32_le()?, event.try_get_u32_le()?);
        Ok(Gtid::Mariadb { domain, server, number: event.try_get_u64_le()? })
    });
    let list = entries.collect::<Result<Vec<_>, FollowError>>()?;
    // The flag is never set after a write to a table without transactions, and the
    // list can fall short if numbers are out of order.
    Ok(count_and_flags & UNTIL_IS_REACHED != 0 || until.are_reached_by(&list))
}

/// Takes events one at a time, and yields a commit at the end of each transaction.
pub struct Decoder {
    config: SourceConfig,
    pub tables: TableMaps,
    decoding: Arc<Decoding>,
    /// The catalog's tables that the log has altered since they were inspected.
    altered: BTreeMap<TableName, Table>,
    /// This and `named_tables` are passed on to the inspector.
    pub has_statement_write: bool,
    pub named_tables: BTreeSet<TableName>,
    pub has_caught_up: bool,
    has_checksums: bool,
    pub files: FileTracker,
    /// The GTID of the transaction under way.
    gtid: Option<Gtid>,
    keys: TransactionKeys,
    /// The text of a statement has come.
    is_annotated: bool,
    /// The transaction goes on past its next statement.
    is_open: bool,
    /// Since the last commit, an incident or a crash has kept some changes out of the log.
    has_gap: bool,
    /// The records of prepared XA transactions, by their ids.
    prepared: BTreeMap<String, Vec<u8>>,
    warnings: Warnings,
}

impl Decoder {
    pub fn new(
        config: SourceConfig,
        (tables, files): (TableMaps, FileTracker),
        has_checksums: bool,
        prepared: BTreeMap<String, Vec<u8>>,
    ) -> Self {
        let (decoding, altered, keys, warnings) = Default::default();
        Self {
            config,
            tables,
            decoding,
            altered,
            has_statement_write: false,
            has_caught_up: false,
            named_tables: BTreeSet::new(),
            has_checksums,
            files,
            gtid: None,
            keys,
            is_annotated: false,
            is_open: false,
            has_gap: false,
            prepared,
            warnings,
        }
    }

    pub fn adopt(&mut self, decoding: Arc<Decoding>) -> Result<(), FollowError> {
        self.altered.clear();
        self.decoding = decoding;
        self.tables.adopt(&self.decoding, &self.config)
    }

    pub fn on_event(&mut self, mut event: &[u8], commits: &mut Commits) -> Result<(), FollowError> {
        // A format event always has room for a checksum, after the byte that says whether the file
        // has checksums.
        if event.get(4) == Some(&FORMAT) {
            self.has_checksums = event.iter().nth_back(CHECKSUM_BYTES) == Some(&1);
            return self.files.on_format(event.try_get_u32_le()?);
        }
        if self.has_checksums {
            let is_whole = |(rest, checksum): &(&[u8], &[u8; 4])| {
                crc32fast::hash(rest) == u32::from_le_bytes(**checksum)
            };
            (event, _) = event
                .split_last_chunk()
                .filter(is_whole)
                .ok_or_else(|| FollowError::unreadable("an event has a wrong checksum"))?;
        }
        self.act(event, commits)
    }

    fn act(&mut self, mut body: &[u8], commits: &mut Commits) -> Result<(), FollowError> {
        let mut header = take(&mut body, HEADER_BYTES)?;
        let (_time, kind, server, _length) =
            (header.get_u32_le(), header.get_u8(), header.get_u32_le(), header.get_u32_le());
        let (end, flags) = (header.get_u32_le(), header.get_u16_le());
        self.files.advance(end);
        match kind {
            ROTATE => {
                let name = String::from_utf8_lossy(body.get(8..).unwrap_or_default());
                self.has_gap |= self.files.on_rotate(&name, end != 0, self.decoding.is_durable);
                // A crash has cut off any transaction still under way, which the tables may keep.
                self.has_gap |= self.gtid.take().is_some();
            }
            STOP => self.files.on_stop(),
            HEARTBEAT if self.gtid.is_none() => self.finish(None, commits),
            MARIADB_GTID => {
                let (number, domain) = (body.try_get_u64_le()?, body.try_get_u32_le()?);
                self.begin(
                    Gtid::Mariadb { domain, server, number },
                    body.try_get_u8()? & STANDS_ALONE == 0,
                );
            }
            GTID => {
                let (_flags, id) = (body.try_get_u8()?, Uuid::from_u128(body.try_get_u128()?));
                self.begin(
                    Gtid::Mysql { source: (id, String::new()), number: body.try_get_u64_le()? },
                    false,
                );
            }
            TAGGED_GTID => self.begin(Gtid::tagged(body)?, false),
            ANONYMOUS_GTID => return Err(FollowError::Gap("a transaction has no GTID".into())),
            INCIDENT => self.on_incident(commits),
            // MariaDB has skipped to a GTID that it was asked for, so any incident so far is an old
            // one.
            GTID_LIST if flags & IS_ARTIFICIAL != 0 => self.has_gap = false,
            ANNOTATION | ROWS_QUERY => {
                self.is_annotated = true;
                self.note_comments(body.get(usize::from(kind == ROWS_QUERY)..).unwrap_or_default());
            }
            TABLE_MAP => self.tables.on_map(body, &self.config)?,
            QUERY | LOAD_QUERY | COMPRESSED_QUERY => self.on_query(kind, body, commits)?,
            COMMIT => self.finish(None, commits),
            XA_PREPARE => self.on_prepare(body, commits)?,
            PAYLOAD => self.on_payload(body, commits)?,
            _ if let Some(event_kind) = RowsEventKind::of(kind) => {
                self.check_annotation(body);
                self.tables.on_rows(event_kind, body, &self.config, &mut self.keys)?
            }
            _ if kind == HEARTBEAT
                || CHANGE_NOTHING.contains(&kind)
                || flags & MAY_BE_IGNORED != 0 => {}
            _ => {
                return Err(FollowError::unreadable(format!(
                    "an event has the unknown type {kind}"
                )));
            }
        }
        Ok(self.keys.spill_if_large(&self.config.scratch_directory)?)
    }

    fn begin(&mut self, gtid: Gtid, is_open: bool) {
        (self.gtid, self.is_open, self.is_annotated) = (Some(gtid), is_open, false);
        self.tables.trim();
    }

    /// Reconnecting would not get past an incident: MariaDB gives it no GTID, and sends it to all
    /// who begin in its file. The next commit or heartbeat carries the deletes.
    fn on_incident(&mut self, commits: &mut Commits) {
        self.has_gap = true;
        // In MySQL an incident is a transaction of its own.
        if self.gtid.is_some() {
            self.finish(None, commits);
        }
    }

    fn finish(&mut self, xa: Option<Xa>, commits: &mut Commits) {
        if mem::take(&mut self.has_gap) {
            let database = &self.config.database;
            tracing::error!(
                "a gap in the log of {database}: it failed to log some changes, or crashed without \
                 sync_binlog=1 and innodb_flush_log_at_trx_commit=1"
            );
            self.keys.add_gap();
            self.tables.have_changed.fill(true);
        }
        let point = MysqlCommitPoint {
            gtid: self.gtid.take(),
            coordinates: self.files.coordinates,
            file_time: self.files.time,
            xa,
        };
        commits.push_back(Commit {
            keys: mem::take(&mut self.keys),
            is_transaction: point.gtid.is_some(),
            point,
        });
    }

    fn note_comments(&mut self, statement: &[u8]) {
        for list in statement::lists("invalidate:", statement) {
            self.keys.add_list(list, &self.config, &mut self.warnings);
        }
        statement::lists("unmark:", statement).for_each(|list| self.keys.add_arrivals(list));
    }

    /// Notes rows that come without their statement. Each session has its own setting for that, so
    /// no inspection can vouch for it.
    fn check_annotation(&mut self, rows: &[u8]) {
        let is_needed = self.config.statement_keys != StatementKeys::Ignored;
        if is_needed && !self.is_annotated && self.tables.is_of_application(rows) {
            (self.keys.lacks_statement, self.is_annotated) = (true, true);
            self.warnings.warn(
                "rows are logged without their statement, so any keys that it named are lost, and if \
                 statements name keys, each such commit flushes the cache. Turn on \
                 binlog_rows_query_log_events (in MariaDB, binlog_annotate_row_events) on the source \
                 and each replica, and reconnect the application; or give --templates-only"
                    .into(),
            );
        }
    }

    fn on_query(
        &mut self,
        kind: u8,
        mut body: &[u8],
        commits: &mut Commits,
    ) -> Result<(), FollowError> {
        let (_thread_and_time, schema_bytes) = (body.try_get_u64()?, body.try_get_u8()?);
        let (_error, variable_bytes) = (body.try_get_u16()?, usize::from(body.try_get_u16_le()?));
        take(&mut body, variable_bytes + if kind == LOAD_QUERY { 13 } else { 0 })?;
        let (schema, _) = (take(&mut body, schema_bytes.into())?, take(&mut body, 1)?);
        let inflated = (kind == COMPRESSED_QUERY).then(|| inflate(body)).transpose()?;
        let text = inflated.as_deref().unwrap_or(body);
        let xid_after = |start: &[u8]| {
            text.strip_prefix(start).map(|id| String::from_utf8_lossy(id).to_lowercase())
        };
        match text {
            _ if text == b"BEGIN" || text.starts_with(b"XA START") => self.is_open = true,
            // A rollback is logged only if it cannot undo everything.
            b"COMMIT" | b"ROLLBACK" => self.finish(None, commits),
            _ if text.starts_with(b"XA END") => {}
            _ if let Some(id) = xid_after(b"XA COMMIT ") => {
                match self.prepared.remove(&id) {
                    Some(records) => self.keys = TransactionKeys::from_records(records),
                    None => {
                        tracing::warn!("an XA transaction commits whose keys are not known");
                        self.keys.covers_everything = true;
                    }
                }
                self.tables.have_changed.fill(true);
                self.finish(Some(Xa::Ended(id)), commits);
            }
            _ if let Some(id) = xid_after(b"XA ROLLBACK ") => {
                self.prepared.remove(&id);
                self.finish(Some(Xa::Ended(id)), commits);
            }
            _ => {
                self.on_statement(text, schema);
                if !self.is_open {
                    self.finish(None, commits);
                }
            }
        }
        Ok(())
    }

    fn on_statement(&mut self, text: &[u8], schema: &[u8]) {
        self.note_comments(text);
        // The rows of CREATE ... SELECT follow it.
        self.is_annotated |= text.starts_with(b"CREATE");
        let statement = Statement::new(text, schema);
        if statement.is_write() {
            self.has_statement_write = true;
            self.warnings.warn(
                "a session's binlog_format is not ROW, so its writes delete all keys of the tables \
                 that they may have changed"
                    .into(),
            );
        }
        let (mut changed, targets) = (BTreeSet::new(), &self.tables.targets);
        let names = Vec::from_iter(targets.iter().map(|target| &target.name));
        for name in BTreeSet::from_iter(names.iter().copied().filter(|name| statement.names(name)))
        {
            if let (false, Some(table)) =
                (self.altered.contains_key(name), self.decoding.tables.get(name))
            {
                self.altered.insert(name.clone(), table.clone());
            }
            let may_change = statement.may_change(name, self.altered.get_mut(name));
            for index in (0..names.len()).filter(|&index| names[index] == name) {
                self.tables.have_changed[index] = true;
                changed.extend(may_change.then_some(index));
            }
        }
        changed.extend((0..targets.len()).filter(|&index| {
            targets[index].cascades.iter().any(|it| statement.may_cascade_from(&it.table))
        }));
        // A write may change any table through a view, a trigger or a function. Only the time of an
        // InnoDB table shows that, and only while the inspector looks on.
        let is_watched = |name| {
            self.has_caught_up
                && self.decoding.tables.get(name).is_some_and(|it| it.engine == "InnoDB")
        };
        if statement.is_write() {
            changed.extend((0..names.len()).filter(|&index| !is_watched(names[index])));
        }
        let key_ranges: Vec<_> =
            changed.iter().map(|&index| targets[index].template.key_range()).collect();
        if !statement.is_write() {
            self.named_tables
                .extend(self.decoding.tables.keys().filter(|it| statement.names(it)).cloned());
            if !key_ranges.is_empty() {
                let keys = describe(&key_ranges);
                let cause = format!(
                    "deleting {keys}, because a statement has emptied, renamed or altered their table"
                );
                self.warnings.warn(cause);
            }
        }
        key_ranges.into_iter().for_each(|key_range| self.keys.add_key_range(key_range));
    }

    /// An XA transaction's rows are logged when it is prepared, and its commit or rollback later.
    fn on_prepare(&mut self, mut body: &[u8], commits: &mut Commits) -> Result<(), FollowError> {
        let (is_commit, format) = (body.try_get_u8()? != 0, body.try_get_u32_le()?);
        let lengths = [body.try_get_u32_le()?, body.try_get_u32_le()?];
        let [global, branch] =
            lengths.map(|length| take(&mut body, length as usize).map(hex::encode));
        let id = format!("x'{}',x'{}',{format}", global?, branch?);
        let mut xa = None;
        if !is_commit {
            let keys = mem::take(&mut self.keys);
            self.keys.has_statement_keys = keys.has_statement_keys;
            // If the keys cannot be kept, the commit will be that of an unknown transaction.
            xa = keys.into_records().map(|records| {
                self.prepared.insert(id.clone(), records.clone());
                Xa::Prepared(id, records)
            });
        }
        self.finish(xa, commits);
        Ok(())
    }

    /// MySQL's compressed transaction, which is unpacked an event at a time.
    fn on_payload(&mut self, mut body: &[u8], commits: &mut Commits) -> Result<(), FollowError> {
        let mut is_compressed = true;
        while let field @ 1.. = packed(&mut body)? {
            let value = counted(&mut body)?;
            is_compressed &= field != 2 || value == [0];
        }
        let mut events: Box<dyn Read> = match is_compressed {
            true => Box::new(
                ruzstd::decoding::StreamingDecoder::new(body).map_err(FollowError::unreadable)?,
            ),
            false => Box::new(body),
        };
        let mut read = |count: u32, event: &mut Vec<u8>| {
            io::copy(&mut events.by_ref().take(count.into()), event)
                .map_err(FollowError::unreadable)
        };
        let (mut event, earlier_commits) = (Vec::new(), commits.len());
        while read(HEADER_BYTES as u32, &mut event)? > 0 {
            let length = event.get(9..).unwrap_or_default().try_get_u32_le()?;
            // A few bytes could otherwise unpack to millions of commits.
            if event[4] == PAYLOAD || commits.len() > earlier_commits {
                return Err(FollowError::unreadable("a compressed transaction has another in it"));
            }
            if length > MAX_PACKET_BYTES {
                return Err(FollowError::unreadable("an event is larger than 1 GB"));
            }
            read(length.saturating_sub(HEADER_BYTES as u32), &mut event)?;
            if event.len() != length as usize {
                return Err(FollowError::unreadable("a compressed event has a wrong length"));
            }
            self.act(&event, commits)?;
            event.clear();
        }
        Ok(())
    }
}
