//! One thread of the load generator. It uses the server's own drivers, so that
//! one core of it can keep one core of a server busy.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use hdrhistogram::Histogram;
use lookaside::io::{self, BufferPool, Driver, DriverSizes, Event, StreamId, TlsDriver};
use lookaside::protocol::udp::Header;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use rustls::ClientConnection;
use socket2::Socket;

use crate::data::{Data, Id};
use crate::flows::Flows;
use crate::replies::{Counts, Replies};
use crate::requests::Requests;
use crate::workload::Workload;

const UDP_TIMEOUT: Duration = Duration::from_millis(250);
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT_CHECKS: Duration = Duration::from_millis(50);

pub struct RouterStats {
    pub counts: Counts,
    pub latency_ns: Histogram<u64>,
    /// UDP round trips whose reply was late, incomplete or out of order.
    pub lost: u64,
    /// Round trips that the fixed rate called for and that never started.
    pub unsent: u64,
    pub elapsed: Duration,
}

impl RouterStats {
    pub fn new() -> Self {
        let latency_ns = Histogram::new(3).expect("three digits are a valid precision");
        Self { counts: Counts::default(), latency_ns, lost: 0, unsent: 0, elapsed: Duration::ZERO }
    }

    pub fn merge(mut self, other: Self) -> Result<Self> {
        self.counts.hits += other.counts.hits;
        self.counts.misses += other.counts.misses;
        self.counts.sets += other.counts.sets;
        self.latency_ns.add(other.latency_ns)?;
        self.lost += other.lost;
        self.unsent += other.unsent;
        self.elapsed = self.elapsed.max(other.elapsed);
        Ok(self)
    }
}

/// A connected socket, with its TLS session if it has one.
pub struct Link {
    pub socket: Socket,
    pub tls: Option<ClientConnection>,
}

struct Connection {
    replies: Replies,
    trip: Option<Trip>,
    is_sending: bool,
    request_id: u16,
    next_sequence: u16,
}

impl Connection {
    fn new(workload: &Workload) -> Self {
        let replies = Replies::new(workload.protocol);
        Self { replies, trip: None, is_sending: false, request_id: 0, next_sequence: 0 }
    }
}

#[derive(Clone, Copy)]
struct Trip {
    planned: Instant,
    started: Instant,
}

pub struct Client<'w> {
    workload: &'w Workload,
    fixed_reply: bool,
    data: Data,
    random: SmallRng,
    zipf: Option<Zipf<f64>>,
    buffers: BufferPool,
    /// Under `--xdp`.
    flows: Option<Flows>,
    /// By stream.
    connections: Vec<Connection>,
    idle: VecDeque<StreamId>,
    stats: RouterStats,
}

impl<'w> Client<'w> {
    pub fn run(
        links: Vec<Link>,
        workload: &'w Workload,
        fixed_reply: bool,
        xdp_interface: Option<&str>,
        duration: Duration,
    ) -> Result<RouterStats> {
        let count = links.len();
        let (flows, mut driver) = match xdp_interface {
            Some(interface) => {
                let sockets = links.into_iter().map(|link| link.socket).collect();
                Flows::open(interface, sockets).map(|(flows, driver)| (Some(flows), driver))?
            }
            None => (None, attach(links, workload.tls)?),
        };
        let mut client = Self {
            workload,
            fixed_reply,
            data: workload.data(),
            random: SmallRng::seed_from_u64(getrandom::u64()?),
            zipf: workload
                .zipf
                .map(|exponent| Zipf::new(workload.keys.get().into(), exponent))
                .transpose()?,
            buffers: BufferPool::default(),
            flows,
            connections: (0..count).map(|_| Connection::new(workload)).collect(),
            idle: (0..count).map(StreamId).collect(),
            stats: RouterStats::new(),
        };
        client.drive(&mut *driver, duration)?;
        client.flows.as_ref().map(Flows::check).transpose()?;
        Ok(client.stats)
    }

    fn drive(&mut self, driver: &mut dyn Driver, duration: Duration) -> Result<()> {
        let threads = self.workload.threads.get() as f64;
        let interval =
            self.workload.rate.map(|rate| Duration::from_secs_f64(threads / f64::from(rate.get())));
        let start = Instant::now();
        let (end, mut now, mut next_planned, mut next_check) =
            (start + duration, start, start, start);
        while now < end || self.idle.len() < self.connections.len() {
            // A late round trip keeps its planned time, so a stall counts in full.
            while now < end
                && next_planned <= now
                && let Some(stream) = self.idle.pop_front()
            {
                let planned = if interval.is_some() { next_planned } else { now };
                next_planned += interval.unwrap_or_default();
                self.start_trip(stream, Trip { planned, started: now }, driver)?;
            }
            let can_start = now < end && !self.idle.is_empty();
            let deadline = if can_start { next_planned.min(next_check) } else { next_check };
            driver.wait(deadline.duration_since(now))?;
            now = Instant::now();

            let mut result = Ok(());
            driver.drain(&mut |event| {
                if result.is_ok() {
                    result = self.on_event(event, now);
                }
            });
            result?;
            if next_check <= now {
                next_check = now + TIMEOUT_CHECKS;
                self.check_timeouts(now)?;
            }
        }
        self.stats.elapsed = now - start;
        if let Some(interval) = interval {
            self.stats.unsent = end.duration_since(next_planned).div_duration_f64(interval) as u64;
        }
        Ok(())
    }

    fn start_trip(&mut self, stream: StreamId, trip: Trip, driver: &mut dyn Driver) -> Result<()> {
        let mut out = self.buffers.take();
        let connection = &mut self.connections[stream.0];
        connection.trip = Some(trip);
        // A datagram need not wait for the one before it.
        connection.is_sending = self.flows.is_none();
        if self.workload.udp {
            connection.request_id = connection.request_id.wrapping_add(1);
            connection.next_sequence = 0;
            Header { request_id: connection.request_id, sequence: 0, total: 1 }.write(&mut out);
        }
        let mut requests = Requests {
            protocol: self.workload.protocol,
            data: &self.data,
            fixed_reply: self.fixed_reply,
            out: &mut out,
            expected: &mut connection.replies.expected,
        };
        let next_id = |random: &mut SmallRng| match &self.zipf {
            Some(zipf) => Id::new(random.sample(zipf) as u32 - 1),
            None => Id::new(random.random_range(0..self.workload.keys.get())),
        };
        for _ in 0..self.workload.pipeline.get() {
            if self.random.random::<f64>() < self.workload.set_ratio {
                requests.set(next_id(&mut self.random));
            } else {
                requests.get((0..self.workload.multiget.get()).map(|_| next_id(&mut self.random)));
            }
        }
        match &self.flows {
            Some(flows) => flows.send(stream, out, driver)?,
            None => driver.send(stream, out.into()),
        }
        Ok(())
    }

    #[inline]
    fn on_event(&mut self, event: Event, now: Instant) -> Result<()> {
        match event {
            Event::Received { stream, bytes } => self.on_received(stream, bytes, now)?,
            Event::Sent { stream, buffer, delivered: true } => {
                self.buffers.give_back(buffer);
                self.connections[stream.0].is_sending = false;
                self.rest_if_done(stream);
            }
            Event::Datagram { ingress, bytes, .. } if let Some(flows) = &mut self.flows => {
                let stream = flows.on_reply(ingress);
                self.on_received(stream, bytes, now)?;
            }
            Event::DatagramSent { buffer } => self.buffers.give_back(buffer),
            Event::TlsFailed { error, .. } => bail!("TLS failed: {error}"),
            _ if self.workload.udp => bail!("nothing listens on that UDP port"),
            _ => bail!("the server closed a connection"),
        }
        Ok(())
    }

    #[inline]
    fn on_received(&mut self, stream: StreamId, mut bytes: &[u8], now: Instant) -> Result<()> {
        let connection = &mut self.connections[stream.0];
        if self.workload.udp {
            let Some((header, payload)) = Header::split(bytes) else {
                bail!("the server sent a datagram without a header");
            };
            // Anything else is left to time out. memcached sends each hit as a message of its own.
            let is_next = header.request_id == connection.request_id
                && header.sequence == connection.next_sequence;
            if !is_next || connection.trip.is_none() {
                return Ok(());
            }
            connection.next_sequence =
                header.sequence.checked_add(1).filter(|&next| next < header.total).unwrap_or(0);
            bytes = payload;
        }
        connection.replies.receive(bytes, &self.data, &mut self.stats.counts)?;
        if let Some(trip) = connection.trip.take_if(|_| connection.replies.expected.is_empty()) {
            self.stats.latency_ns.record((now - trip.planned).as_nanos() as u64)?;
            self.rest_if_done(stream);
        }
        Ok(())
    }

    fn check_timeouts(&mut self, now: Instant) -> Result<()> {
        let timeout = if self.workload.udp { UDP_TIMEOUT } else { TCP_TIMEOUT };
        for index in 0..self.connections.len() {
            let connection = &mut self.connections[index];
            if connection.trip.take_if(|trip| now - trip.started > timeout).is_some() {
                if !self.workload.udp {
                    bail!("the server did not answer within {timeout:?}");
                }
                connection.replies.forget();
                self.stats.lost += 1;
                self.rest_if_done(StreamId(index));
            }
        }
        Ok(())
    }

    #[inline]
    fn rest_if_done(&mut self, stream: StreamId) {
        let connection = &self.connections[stream.0];
        if connection.trip.is_none() && !connection.is_sending {
            self.idle.push_back(stream);
        }
    }
}

/// A new driver numbers its streams in the order of the links.
fn attach(links: Vec<Link>, uses_tls: bool) -> Result<Box<dyn Driver>> {
    let mut driver = io::open_driver()?;
    if uses_tls {
        driver = Box::new(TlsDriver::over(driver, DriverSizes::FULL));
    }
    for Link { socket, tls } in links {
        match tls {
            Some(tls) => driver.attach_tls(socket, tls.into())?,
            None => driver.attach(socket)?,
        };
    }
    Ok(driver)
}
