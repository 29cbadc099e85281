//! Takes one lane's deletes from the journal to any one of its routers, or to this process.

use std::time::{Duration, Instant};
use std::{io, thread};

use super::context::RunContext;
use super::markers::clear_markers;
use super::origins::Origins;
use super::ranges::RangeDeletes;
use crate::base::time::uptime;
use crate::base::warnings::Warnings;
use crate::invalidation::journal::{JournalReader, Next, Segment, Sink};
use crate::invalidation::keys::{ARRIVAL, TIME, describe, widened};
use crate::invalidation::status::PipelineCounter;
use crate::net::blocking::BlockingConnection;
use crate::net::exchange::exchange;
use crate::protocol::upstream::Codec;
use crate::protocol::{Command, Invalidation, Reply, Request};
use crate::topology::Lane;

const RETRY_BACKOFF: Duration = Duration::from_millis(100);
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a sender checks whether a prefix or a flush may go, or has been purged.
const RANGE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// What TCP fits in an Ethernet frame.
const PACKET_BYTES: usize = 1448;

/// Reads the journal for one lane or one repeat, and sends each batch until it is acknowledged.
pub struct Sender<'a> {
    run: &'a RunContext,
    lane: &'a Lane,
    reader: JournalReader,
    /// The router to try, among the lane's.
    router_index: usize,
    /// The connection to that router. Each request's tag is the index of its invalidation.
    link: Option<(BlockingConnection, Codec<usize>)>,
    ranges: RangeDeletes,
    /// The journal's time where the last acknowledged batch ends. A restart does not know it.
    read_at: Option<u32>,
    warnings: Warnings,
}

/// What a stretch of the journal has for one lane, besides prefixes and flushes.
#[derive(Default)]
struct Batch {
    /// The keys, and then any ranges that are due.
    invalidations: Vec<Invalidation>,
    /// When each key came into the journal.
    key_times: Vec<Option<u32>>,
    /// The journal's time, as far as the stretch has been read.
    read_at: Option<u32>,
    arrivals: Vec<Vec<u8>>,
    /// Why the stretch cannot be read.
    loss: Option<String>,
}

impl<'a> Sender<'a> {
    pub fn new(run: &'a RunContext, lane: &'a Lane, reader: JournalReader) -> Self {
        let (ranges, warnings) = Default::default();
        Self { run, lane, reader, router_index: 0, link: None, ranges, read_at: None, warnings }
    }

    pub fn run(mut self) {
        let (state, mut sent_until) = (&self.run.state, None);
        loop {
            let mut batch = Batch { read_at: self.read_at, ..Batch::default() };
            let timeout = if self.ranges.is_empty() { IDLE_TIMEOUT } else { RANGE_POLL_INTERVAL };
            let end = match state.next(self.reader, timeout) {
                Next::Stopped => return,
                Next::Nothing => sent_until,
                Next::Overrun(end) => {
                    batch.loss = Some("it has fallen off the end of the journal".into());
                    Some(end)
                }
                Next::Read(segment, from) => Some(self.read(&segment, from, &mut batch)),
            };
            let Some(end) = end else { continue };
            if batch.loss.is_some() {
                batch.read_at = None;
            }
            // A marker that stays does no harm, but deleting one may.
            let loss = batch.loss.take().filter(|_| !self.lane.is_for_markers).map(|cause| {
                let mut key_ranges = self.run.plan.source.key_ranges(state.has_statement_keys());
                key_ranges.retain(|key_range| self.is_ours(key_range));
                key_ranges.iter().for_each(|it| self.enqueue(it.clone(), end - 1, &mut batch));
                format!("deleting {} in {}, because {cause}", describe(&key_ranges), self.lane.name)
            });
            let is_hurried = state.take_hurry(self.reader, end);
            batch.invalidations.extend(self.ranges.due(uptime(), is_hurried));
            let delivered = self.deliver(&batch);
            if let Err(error) = delivered.and_then(|()| self.deliver_arrivals(&batch.arrivals)) {
                self.fail_over(&error);
                continue;
            }
            match (loss, self.reader) {
                (Some(loss), JournalReader::Lane(_)) => {
                    self.run.status.add(PipelineCounter::Overruns, 1);
                    tracing::error!("{loss}");
                }
                (Some(loss), JournalReader::Repeat(_)) => {
                    self.warnings.warn(format!("in place of a repeat, {loss}"));
                }
                (None, _) => {}
            }
            (sent_until, self.read_at) = (Some(end), batch.read_at);
            state.acknowledge(self.reader, self.ranges.progress(end));
        }
    }

    /// Reads a stretch of the journal into `batch`, and returns the offset after it.
    fn read(&mut self, segment: &Segment, from: u64, batch: &mut Batch) -> u64 {
        let read = segment.read(from, |offset, record| {
            match (record.kind, self.lane.is_for_markers) {
                (ARRIVAL, true) => batch.arrivals.push(record.bytes.to_vec()),
                (TIME, _) => batch.read_at = Some(record.number),
                (ARRIVAL, _) | (_, true) => {}
                _ => self.enqueue(record.invalidation()?, offset, batch),
            }
            Ok(())
        });
        batch.loss = read.as_ref().err().map(|error| format!("the journal is damaged: {error}"));
        read.unwrap_or(segment.end)
    }

    fn enqueue(&mut self, invalidation: Invalidation, offset: u64, batch: &mut Batch) {
        match invalidation {
            _ if !self.is_ours(&invalidation) => {}
            Invalidation::Key { .. } => {
                batch.invalidations.push(invalidation);
                batch.key_times.push(batch.read_at);
            }
            // The wider range is not that commit's alone.
            _ if self.ranges.is_full() => {
                let wider = widened(invalidation, &self.run.plan.source.templates);
                self.ranges.add(wider, offset, None)
            }
            _ => self.ranges.add(invalidation, offset, batch.read_at),
        }
    }

    fn is_ours(&self, invalidation: &Invalidation) -> bool {
        match invalidation {
            Invalidation::Flush => true,
            Invalidation::Prefix { prefix, .. } => self.lane.takes_some_with(prefix),
            Invalidation::Key { key, .. } => self.lane.takes(key),
        }
    }

    /// Moves on to the lane's next router. But a router may only have closed an idle connection, so
    /// one that had answered gets a second try.
    fn fail_over(&mut self, error: &io::Error) {
        if self.link.take().is_some_and(|(_, codec)| codec.dialect().is_some())
            && !matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused)
        {
            return thread::sleep(RETRY_BACKOFF / 100);
        }
        let (name, router) = (&self.lane.name, &self.lane.routers[self.router_index]);
        if let JournalReader::Lane(_) = self.reader {
            self.warnings.warn(format!("the deletes for {name} cannot go to {router}: {error}"));
        }
        self.router_index = (self.router_index + 1) % self.lane.routers.len();
        if self.router_index == 0 {
            thread::sleep(RETRY_BACKOFF);
        }
    }

    fn greeted_link(&mut self) -> io::Result<&mut (BlockingConnection, Codec<usize>)> {
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert((
                (self.run.access.connect)(&self.lane.routers[self.router_index])?,
                Codec::default(),
            )),
        };
        exchange(&mut link.0, &mut link.1, &mut |_, _| {})?;
        Ok(link)
    }

    fn deliver_arrivals(&mut self, arrivals: &[Vec<u8>]) -> io::Result<()> {
        if arrivals.is_empty() {
            return Ok(());
        }
        let (connection, codec) = self.greeted_link()?;
        clear_markers(arrivals, connection, codec)
    }

    /// Sends the invalidations in one write, and waits for all replies.
    fn deliver(&mut self, Batch { invalidations, key_times, .. }: &Batch) -> io::Result<()> {
        if invalidations.is_empty() {
            return Ok(());
        }
        let range_times = invalidations[key_times.len()..].iter().map(|it| self.ranges.read_at(it));
        let times = Vec::from_iter(key_times.iter().copied().chain(range_times));
        let origins = Origins {
            templates: &self.run.plan.source.templates,
            coverage: &self.run.status.coverage.snapshot(),
            has_statement_keys: self.run.state.has_statement_keys(),
            is_repeat: matches!(self.reader, JournalReader::Repeat(_)),
        };
        let (lane, (connection, codec)) = (self.lane, self.greeted_link()?);
        for (index, invalidation) in invalidations.iter().enumerate() {
            let origin = origins.word(invalidation, times[index]);
            let mut push = |request: Request| {
                let request = Request { meta_flags: origin.as_bytes(), ..request };
                codec.push(&request, index).map_err(|failure| io::Error::other(failure.line()))
            };
            match (invalidation, &lane.pools[..]) {
                (Invalidation::Flush, pools @ [_, ..]) => {
                    pools.iter().try_for_each(|pool| {
                        push(Request { value: pool.as_bytes(), ..Command::FlushPool.into() })
                    })?;
                }
                _ => push(invalidation.request())?,
            }
        }
        let (mut are_hits, mut refusals) =
            (vec![false; invalidations.len()], vec![None; invalidations.len()]);
        let sent_at = Instant::now();
        let sent_bytes = exchange(connection, codec, &mut |index, reply| match reply {
            Reply::Deleted => are_hits[index] = true,
            Reply::Error(line) => refusals[index] = Some(line.escape_ascii().to_string()),
            Reply::Failed(failure) => refusals[index] = Some(failure.line().into()),
            _ => {}
        })?;
        let (status, count) = (&self.run.status, invalidations.len() as u64);
        let hits = are_hits.iter().filter(|&&is_hit| is_hit).count() as u64;
        if let JournalReader::Lane(_) = self.reader {
            status.deliveries.record(sent_at.elapsed(), count);
            status.count_by_template(
                &self.run.plan.source.templates,
                invalidations.iter().zip(are_hits),
            );
            status.add(PipelineCounter::Hits, hits);
            status.add(PipelineCounter::Packets, sent_bytes.div_ceil(PACKET_BYTES) as u64);
            status.add(PipelineCounter::Deletes, count);
        } else {
            status.add(PipelineCounter::RepeatHits, hits);
            status.add(PipelineCounter::Repeats, count);
        }
        invalidations
            .iter()
            .zip(refusals)
            .for_each(|(invalidation, refusal)| self.handle_reply(invalidation, refusal));
        Ok(())
    }

    fn handle_reply(&mut self, invalidation: &Invalidation, refusal: Option<String>) {
        let refused = match (invalidation, &refusal) {
            (Invalidation::Key { .. }, None) => return,
            (_, None) => return self.ranges.note_sent(invalidation, None, uptime()),
            (Invalidation::Prefix { prefix, .. }, Some(_)) => {
                if matches!(self.reader, JournalReader::Lane(_))
                    && self.ranges.is_purging_twice(invalidation)
                {
                    self.warnings.warn(format!(
                        "{} are deleted faster than a memcached lists its keys, so they miss most of \
                         the time: keep them on lookaside, or have changes name single keys",
                        describe([invalidation])
                    ));
                }
                let purge = self.run.purger.request(prefix, &self.lane.pools);
                return self.ranges.note_sent(invalidation, Some(purge), uptime());
            }
            (Invalidation::Flush, Some(line)) => {
                self.ranges.note_refused(invalidation, uptime());
                format!("a flush, which will be tried again: {line}")
            }
            // A router spools a key that it cannot deliver, so no server can hold this one.
            (Invalidation::Key { .. }, Some(line)) => format!("to delete a key: {line}"),
        };
        if let JournalReader::Lane(_) = self.reader {
            self.run.status.add(PipelineCounter::Refusals, 1);
            self.warnings.warn(format!("{} refuses {refused}", self.lane.name));
        }
    }
}
