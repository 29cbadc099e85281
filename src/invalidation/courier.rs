//! Takes one lane's deletes from the journal to any one of its routers, or to this process.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::access::Access;
use super::books::{Books, Next, Reader};
use super::follower::Sink;
use super::journal::{Segment, TIME};
use super::keys::describe;
use super::markers::{self, ARRIVAL};
use super::plan::PipelinePlan;
use super::purge::Purger;
use super::status::{PipelineCounter, PipelineStatus};
use super::wide::WideDeletes;
use crate::base::time::uptime;
use crate::base::warnings::Warnings;
use crate::net::blocking::{BlockingConnection, PATIENCE};
use crate::protocol::upstream::Codec;
use crate::protocol::{Command, Invalidation, Reply, Request};
use crate::topology::Lane;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often it looks whether a prefix or a flush may go, or has been purged.
const WIDE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// What TCP fits in an Ethernet frame.
const PACKET_BYTES: usize = 1448;

/// What the threads of one run share.
pub struct Run {
    pub plan: Arc<PipelinePlan>,
    pub books: Arc<Books>,
    pub status: Arc<PipelineStatus>,
    pub access: Access,
    pub purger: Purger,
}

pub struct Courier<'a> {
    run: &'a Run,
    lane: &'a Lane,
    reader: Reader,
    /// The router to try, among the lane's.
    turn: usize,
    /// A tag is the index of a debt.
    link: Option<(BlockingConnection, Codec<usize>)>,
    wide: WideDeletes,
    warnings: Warnings,
}

/// What a stretch of the journal has for one lane, besides prefixes and flushes.
#[derive(Default)]
struct Batch {
    debts: Vec<Invalidation>,
    arrivals: Vec<Vec<u8>>,
    /// Why the stretch cannot be read.
    loss: Option<String>,
}

impl<'a> Courier<'a> {
    pub fn new(run: &'a Run, lane: &'a Lane, reader: Reader) -> Self {
        let (wide, warnings) = Default::default();
        Self { run, lane, reader, turn: 0, link: None, wide, warnings }
    }

    pub fn run(mut self) {
        let (books, mut sent_until) = (&self.run.books, None);
        loop {
            let mut batch = Batch::default();
            let timeout = if self.wide.is_empty() { IDLE_TIMEOUT } else { WIDE_POLL_INTERVAL };
            let end = match books.next(self.reader, timeout) {
                Next::Over => return,
                Next::Nothing => sent_until,
                Next::Overrun(end) => {
                    batch.loss = Some("it has fallen off the end of the journal".into());
                    Some(end)
                }
                Next::Read(segment, from) => Some(self.read(&segment, from, &mut batch)),
            };
            let Some(end) = end else { continue };
            // A marker that stays does no harm, and one that goes may.
            let loss = batch.loss.filter(|_| !self.lane.is_for_markers).map(|cause| {
                let mut extents = self.run.plan.subject.extents(books.has_statement_keys());
                extents.retain(|extent| self.is_ours(extent));
                extents.iter().for_each(|it| self.take(it.clone(), end - 1, &mut batch.debts));
                format!("deleting {} in {}, because {cause}", describe(&extents), self.lane.name)
            });
            batch.debts.extend(self.wide.due(uptime()));
            let delivered = self.deliver(&batch.debts);
            if let Err(error) = delivered.and_then(|()| self.clear_markers(&batch.arrivals)) {
                self.try_another(&error);
                continue;
            }
            match (loss, self.reader) {
                (Some(loss), Reader::Lane(_)) => {
                    self.run.status.add(PipelineCounter::Overruns, 1);
                    tracing::error!("{loss}");
                }
                (Some(loss), Reader::Repeat(_)) => {
                    self.warnings.warn(format!("in place of a repeat, {loss}"));
                }
                (None, _) => {}
            }
            sent_until = Some(end);
            books.acknowledge(self.reader, self.wide.progress(end));
        }
    }

    /// Returns the place that it has come to.
    fn read(&mut self, segment: &Segment, from: u64, batch: &mut Batch) -> u64 {
        let read = segment.read(from, |place, record| {
            match (record.kind, self.lane.is_for_markers) {
                (ARRIVAL, true) => batch.arrivals.push(record.bytes.to_vec()),
                (TIME | ARRIVAL, _) | (_, true) => {}
                _ => self.take(record.debt()?, place, &mut batch.debts),
            }
            Ok(())
        });
        batch.loss = read.as_ref().err().map(|error| format!("the journal is damaged: {error}"));
        read.unwrap_or(segment.end)
    }

    fn take(&mut self, debt: Invalidation, place: u64, keys: &mut Vec<Invalidation>) {
        match debt {
            _ if !self.is_ours(&debt) => {}
            Invalidation::Key { .. } => keys.push(debt),
            _ => self.wide.add(debt, place),
        }
    }

    fn is_ours(&self, debt: &Invalidation) -> bool {
        match debt {
            Invalidation::Flush => true,
            Invalidation::Prefix { prefix, .. } => self.lane.takes_some_with(prefix),
            Invalidation::Key { key, .. } => self.lane.takes(key),
        }
    }

    /// The router may only have closed an idle connection, so that gets a second try.
    fn try_another(&mut self, error: &io::Error) {
        if self.link.take().is_some_and(|(_, pipeline)| pipeline.dialect().is_some())
            && !matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused)
        {
            return thread::sleep(RETRY_PAUSE / 100);
        }
        let (name, router) = (&self.lane.name, &self.lane.routers[self.turn]);
        if let Reader::Lane(_) = self.reader {
            self.warnings.warn(format!("the deletes for {name} cannot go to {router}: {error}"));
        }
        self.turn = (self.turn + 1) % self.lane.routers.len();
        if self.turn == 0 {
            thread::sleep(RETRY_PAUSE);
        }
    }

    fn greeted_link(&mut self) -> io::Result<&mut (BlockingConnection, Codec<usize>)> {
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert((
                (self.run.access.connect)(&self.lane.routers[self.turn])?,
                Codec::default(),
            )),
        };
        exchange(&mut link.0, &mut link.1, &mut |_, _| {})?;
        Ok(link)
    }

    fn clear_markers(&mut self, arrivals: &[Vec<u8>]) -> io::Result<()> {
        if arrivals.is_empty() {
            return Ok(());
        }
        let (wire, pipeline) = self.greeted_link()?;
        markers::clear(arrivals, wire, pipeline)
    }

    /// All leave in one write.
    fn deliver(&mut self, debts: &[Invalidation]) -> io::Result<()> {
        if debts.is_empty() {
            return Ok(());
        }
        let (lane, (wire, pipeline)) = (self.lane, self.greeted_link()?);
        for (index, debt) in debts.iter().enumerate() {
            let mut push = |request: Request| {
                pipeline.push(&request, index).map_err(|failure| io::Error::other(failure.line()))
            };
            match (debt, &lane.pools[..]) {
                (Invalidation::Flush, pools @ [_, ..]) => {
                    pools.iter().try_for_each(|pool| {
                        push(Request { value: pool.as_bytes(), ..Command::FlushPool.into() })
                    })?;
                }
                _ => push(debt.request())?,
            }
        }
        let (mut are_hits, mut refusals) = (vec![false; debts.len()], vec![None; debts.len()]);
        let sent_at = Instant::now();
        let sent_bytes = exchange(wire, pipeline, &mut |index, reply| match reply {
            Reply::Deleted => are_hits[index] = true,
            Reply::Error(line) => refusals[index] = Some(line.escape_ascii().to_string()),
            Reply::Failed(failure) => refusals[index] = Some(failure.line().into()),
            _ => {}
        })?;
        let (status, count) = (&self.run.status, debts.len() as u64);
        let hits = are_hits.iter().filter(|&&is_hit| is_hit).count() as u64;
        if let Reader::Lane(_) = self.reader {
            status.deliveries.record(sent_at.elapsed(), count);
            status.count_by_template(&self.run.plan.subject.templates, debts.iter().zip(are_hits));
            status.add(PipelineCounter::Hits, hits);
            status.add(PipelineCounter::Packets, sent_bytes.div_ceil(PACKET_BYTES) as u64);
            status.add(PipelineCounter::Deletes, count);
        } else {
            status.add(PipelineCounter::RepeatHits, hits);
            status.add(PipelineCounter::Repeats, count);
        }
        debts.iter().zip(refusals).for_each(|(debt, refusal)| self.settle(debt, refusal));
        Ok(())
    }

    fn settle(&mut self, debt: &Invalidation, refusal: Option<String>) {
        let sequel = match (debt, &refusal) {
            (Invalidation::Key { .. }, None) => return,
            (_, None) => return self.wide.note_sent(debt, None, uptime()),
            (Invalidation::Prefix { prefix, .. }, Some(_)) => {
                if matches!(self.reader, Reader::Lane(_)) && self.wide.is_purging_twice(debt) {
                    self.warnings.warn(format!(
                        "{} are deleted faster than a memcached lists its keys, so they miss most of \
                         the time: keep them on lookaside, or have changes name single keys",
                        describe([debt])
                    ));
                }
                let purge = self.run.purger.request(prefix, &self.lane.pools);
                return self.wide.note_sent(debt, Some(purge), uptime());
            }
            (Invalidation::Flush, Some(line)) => {
                self.wide.note_refused(debt, uptime());
                format!("a flush, which will be tried again: {line}")
            }
            // A router spools a key that it cannot deliver, so no server can hold this one.
            (Invalidation::Key { .. }, Some(line)) => format!("to delete a key: {line}"),
        };
        if let Reader::Lane(_) = self.reader {
            self.run.status.add(PipelineCounter::Refusals, 1);
            self.warnings.warn(format!("{} refuses {sequel}", self.lane.name));
        }
    }
}

/// Sends what there is, and waits for all replies. Returns how many bytes it sent.
pub fn exchange(
    wire: &mut BlockingConnection,
    pipeline: &mut Codec<usize>,
    take: &mut dyn FnMut(usize, &Reply),
) -> io::Result<usize> {
    let output = pipeline.take_output(Vec::new());
    wire.send(&output)?;
    while pipeline.dialect().is_none() || pipeline.tags().next().is_some() {
        wire.await_input(PATIENCE)?;
        pipeline.receive(&wire.input, take).map_err(io::Error::other)?;
        wire.input.clear();
    }
    Ok(output.len())
}
