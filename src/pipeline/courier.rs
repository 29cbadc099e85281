//! Takes one lane's deletes from the journal to any one of its routers, or to this process.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::Access;
use super::books::{Books, Next};
use super::journal::TIME;
use super::markers::{self, ARRIVAL};
use super::status::{Count, Status};
use super::trouble::Warnings;
use crate::debt::Debt;
use crate::protocol::upstream::Pipeline;
use crate::protocol::{Command, Reply, Request};
use crate::topology::Lane;
use crate::wire::{PATIENCE, Wire};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// What TCP fits in an Ethernet frame.
const PACKET_BYTES: usize = 1448;

pub struct Courier<'a> {
    lane: &'a Lane,
    access: &'a Access,
    status: &'a Status,
    /// The router to try, among the lane's.
    turn: usize,
    /// A tag is the index of a debt.
    link: Option<(Wire, Pipeline<usize>)>,
    /// Prefixes and flushes that were refused, each with its first place in the journal.
    unpaid: BTreeMap<Debt, u64>,
    retried_at: Instant,
    warnings: Warnings,
}

impl<'a> Courier<'a> {
    pub fn new(lane: &'a Lane, access: &'a Access, status: &'a Status) -> Self {
        let (unpaid, warnings) = Default::default();
        Self {
            lane,
            access,
            status,
            turn: 0,
            link: None,
            unpaid,
            retried_at: Instant::now(),
            warnings,
        }
    }

    pub fn run(mut self, books: &Books, index: usize) {
        let mut cursor = None;
        loop {
            let (mut debts, mut arrivals, mut loss) = (Vec::new(), Vec::new(), None);
            let end = match books.next(index, REFUSAL_PAUSE) {
                Next::Over => return,
                Next::Nothing => cursor,
                Next::Overrun(end) => {
                    loss = Some("it has fallen off the end of the journal".into());
                    Some(end)
                }
                Next::Read(segment, from) => {
                    let read = segment.read(from, |place, record| {
                        match (record.kind, self.lane.is_for_markers) {
                            (ARRIVAL, true) => arrivals.push(record.bytes.to_vec()),
                            (TIME | ARRIVAL, _) | (_, true) => {}
                            _ => debts.extend(
                                Some((record.debt()?, place))
                                    .filter(|(debt, _)| self.is_ours(debt)),
                            ),
                        }
                        Ok(())
                    });
                    loss =
                        read.as_ref().err().map(|error| format!("the journal is damaged: {error}"));
                    Some(read.unwrap_or(segment.end))
                }
            };
            let Some(end) = end else { continue };
            // A marker that stays does no harm, and one that goes may.
            let loss = loss.filter(|_| !self.lane.is_for_markers);
            if loss.is_some() {
                debts = vec![(Debt::Flush, end - 1)];
            } else if self.retried_at.elapsed() >= REFUSAL_PAUSE {
                self.retried_at = Instant::now();
                debts.extend(self.unpaid.clone());
            }
            if let Err(error) = self.deliver(&debts).and_then(|()| self.clear_markers(&arrivals)) {
                self.try_another(&error);
                continue;
            }
            if let Some(cause) = loss {
                self.status.add(Count::Overruns, 1);
                tracing::error!("flushed {}, because {cause}", self.lane.name);
            }
            cursor = Some(end);
            books.acknowledge(index, end, self.unpaid.values().copied().min());
        }
    }

    fn is_ours(&self, debt: &Debt) -> bool {
        match debt {
            Debt::Flush => true,
            Debt::Prefix { prefix, .. } => self.lane.takes_some_with(prefix),
            Debt::Key { key, .. } => self.lane.takes(key),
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
        self.warnings.warn(format!("the deletes for {name} cannot go to {router}: {error}"));
        self.turn = (self.turn + 1) % self.lane.routers.len();
        if self.turn == 0 {
            thread::sleep(RETRY_PAUSE);
        }
    }

    fn greeted_link(&mut self) -> io::Result<&mut (Wire, Pipeline<usize>)> {
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert((
                (self.access.connect)(&self.lane.routers[self.turn])?,
                Pipeline::default(),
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
    fn deliver(&mut self, debts: &[(Debt, u64)]) -> io::Result<()> {
        if debts.is_empty() {
            return Ok(());
        }
        let (lane, (wire, pipeline)) = (self.lane, self.greeted_link()?);
        for (index, (debt, _)) in debts.iter().enumerate() {
            let mut push = |request: Request| {
                pipeline.push(&request, index).map_err(|failure| io::Error::other(failure.line()))
            };
            match (debt, &lane.pools[..]) {
                (Debt::Flush, pools @ [_, ..]) => {
                    pools.iter().try_for_each(|pool| {
                        push(Request { value: pool.as_bytes(), ..Command::FlushPool.into() })
                    })?;
                }
                _ => push(debt.request())?,
            }
        }
        let (mut hits, mut refusals, sent_at) = (0, Vec::new(), Instant::now());
        let sent_bytes = exchange(wire, pipeline, &mut |index, reply| match reply {
            Reply::Deleted => hits += 1,
            Reply::Error(line) => refusals.push((index, line.escape_ascii().to_string())),
            Reply::Failed(failure) => refusals.push((index, failure.line().into())),
            _ => {}
        })?;
        self.status.deliveries.record(sent_at.elapsed(), debts.len() as u64);
        self.status.add(Count::Deletes, debts.len() as u64);
        self.status.add(Count::Hits, hits);
        self.status.add(Count::Packets, sent_bytes.div_ceil(PACKET_BYTES) as u64);
        self.settle(debts, refusals);
        Ok(())
    }

    /// A router spools a key that it cannot deliver, so it refuses only one that no server can hold.
    fn settle(&mut self, debts: &[(Debt, u64)], refusals: Vec<(usize, String)>) {
        let is_wide = |debt: &Debt| !matches!(debt, Debt::Key { .. });
        let mut earlier = std::mem::take(&mut self.unpaid);
        for (index, line) in refusals {
            let (debt, place) = &debts[index];
            self.status.add(Count::Refusals, 1);
            let sequel = if is_wide(debt) {
                "a prefix or a flush, which will be tried again"
            } else {
                "a key"
            };
            self.warnings.warn(format!("{} refuses to delete {sequel}: {line}", self.lane.name));
            if is_wide(debt) {
                self.unpaid.insert(
                    debt.clone(),
                    *earlier.get(debt).filter(|_| *debt != Debt::Flush).unwrap_or(place),
                );
            }
        }
        let has_flushed = debts.iter().any(|(debt, _)| *debt == Debt::Flush);
        earlier.retain(|unpaid, _| !has_flushed && debts.iter().all(|(debt, _)| debt != unpaid));
        self.unpaid.append(&mut earlier);
    }
}

/// Sends what there is, and waits for all replies. Returns how many bytes it sent.
pub fn exchange(
    wire: &mut Wire,
    pipeline: &mut Pipeline<usize>,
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
