//! One core's TCP and unix connections: a session each, joined to the driver.

mod admission;
mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, mem};

use socket2::Socket;

use crate::base::time::Moment;
use crate::io::{StreamDriver, StreamId};
use crate::net::tls_failure;
use crate::server::config::Transport;
use crate::server::engine::{Dispatch, Engine, Pause, Session, SessionSnapshot};
use crate::server::handoff::SavedConnections;
use crate::server::mailbox::{ClientId, ConnectionPermit, Mailbox, ReplyTo};
use crate::server::observe::{ConnectionInfo, CoreTelemetry, Counter};
use admission::{Admission, Waits};

const MAX_OUTPUT_BYTES: usize = 256 << 10;
/// While the share for replies is used up, the most that a connection whose socket has room is lent.
const MAX_LENT_BYTES: usize = 32 << 10;

/// The connections of one core's clients.
pub struct Connections<D: Dispatch> {
    /// By stream.
    connections: Vec<Option<Connection<D>>>,
    /// Those to look at when the turn ends.
    due: Vec<StreamId>,
    /// Swapped with `due`, to keep both allocations.
    advancing: Vec<StreamId>,
    admission: Admission,
    mailbox: &'static Mailbox,
    telemetry: &'static CoreTelemetry,
}

struct Connection<D: Dispatch> {
    session: Session<D>,
    info: Arc<ConnectionInfo>,
    /// The place of `info` in the core's telemetry.
    info_key: usize,
    _permit: ConnectionPermit,
    waits: Waits,
    last_input: Moment,
    is_due: bool,
    input_ended: bool,
    timed_out: bool,
}

/// Where a connection comes from.
pub enum ConnectionOrigin {
    Accepted(ConnectionPermit),
    /// This process's own pipeline.
    Pipeline,
    /// The process before this one, or this one before a takeover failed.
    Inherited(Box<SessionSnapshot>),
}

impl<D: Dispatch> Connections<D> {
    pub fn new(mailbox: &'static Mailbox, telemetry: &'static CoreTelemetry) -> Self {
        let (connections, due, advancing, admission) = Default::default();
        Self { connections, due, advancing, admission, mailbox, telemetry }
    }

    pub fn open(
        &mut self,
        socket: Socket,
        origin: ConnectionOrigin,
        driver: &mut dyn StreamDriver,
        dispatch: &D,
        engine: &mut Engine,
    ) {
        let info = Arc::new(ConnectionInfo::of(&socket, engine.executor.now()));
        let is_new = matches!(origin, ConnectionOrigin::Accepted(_));
        let tls = if is_new { engine.security.begin_tls(info.local_address) } else { Ok(None) };
        let attached = tls.and_then(|tls| match tls {
            Some(tls) => driver.attach_tls(socket, tls.into()),
            None => driver.attach(socket),
        });
        let stream = match attached {
            Ok(stream) => stream,
            Err(error) => return tracing::warn!("cannot serve a new connection: {error}"),
        };
        let client = ClientId::Connection(stream);
        let state = dispatch.new_state(client, info.address);
        let mut session = Session::new(ReplyTo::Client(client), state, MAX_OUTPUT_BYTES, engine)
            .on_descriptor(info.descriptor);
        let permit = match origin {
            ConnectionOrigin::Accepted(permit) => {
                tracing::trace!("connection {} opened", info.descriptor);
                engine.watchers.connection(&info, None);
                permit
            }
            ConnectionOrigin::Pipeline => {
                session.serve_pipeline(engine);
                self.mailbox.permit()
            }
            ConnectionOrigin::Inherited(mut snapshot) => {
                // The connection was plain, and its listener no longer is.
                if needs_tls(&info, engine) {
                    snapshot.finish();
                }
                session.restore(*snapshot, engine);
                self.mailbox.permit()
            }
        };
        if self.connections.len() <= stream.0 {
            self.connections.resize_with(stream.0 + 1, || None);
        }
        self.connections[stream.0] = Some(Connection {
            session,
            info_key: self.telemetry.connections.lock().insert(Arc::clone(&info)),
            info,
            _permit: permit,
            waits: Waits::default(),
            last_input: engine.executor.moment(),
            is_due: false,
            input_ended: false,
            timed_out: false,
        });
        self.update(stream, |_| {});
    }

    /// Do not advance the connections after this.
    pub fn halt(&mut self, driver: &mut dyn StreamDriver) {
        for (index, slot) in self.connections.iter_mut().enumerate() {
            if let Some(connection) = slot {
                connection.session.halt();
                driver.halt(StreamId(index));
            }
        }
    }

    /// The connections must be halted, every batch must be back, and the driver must be still.
    pub fn give_up(
        &mut self,
        driver: &mut dyn StreamDriver,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> SavedConnections {
        self.telemetry.connections.lock().clear();
        self.due.clear();
        (self.admission, engine.budget.is_input_short) = Default::default();
        let save = |(index, connection): (usize, Option<Connection<D>>)| {
            let Connection { session, info, .. } = connection?;
            let (socket, mut snapshot);
            snapshot = session.into_snapshot(dispatch, engine);
            (socket, snapshot.output) = driver.detach(StreamId(index), snapshot.output);
            // TLS session keys cannot be passed to the new process, so a TLS connection sends its
            // remaining replies and is closed.
            if needs_tls(&info, engine) {
                snapshot.finish();
            }
            Some((socket, Some(snapshot)))
        };
        self.connections.drain(..).enumerate().filter_map(save).collect()
    }

    #[inline]
    pub fn on_received(
        &mut self,
        stream: StreamId,
        bytes: &[u8],
        dispatch: &mut D,
        engine: &mut Engine,
    ) {
        self.update(stream, |connection| {
            connection.note_input(bytes.len(), engine);
            connection.session.receive(bytes, dispatch, engine);
        });
    }

    pub fn on_ended(&mut self, stream: StreamId) {
        self.update(stream, |connection| connection.input_ended = true);
    }

    #[cold]
    pub fn on_tls_failure(
        &mut self,
        stream: StreamId,
        error: &io::Error,
        in_handshake: bool,
        engine: &Engine,
    ) {
        tracing::debug!("closing a connection: TLS failed: {}", tls_failure::describe(error));
        let counter = if in_handshake { Counter::FailedHandshakes } else { Counter::TlsErrors };
        engine.counters.count(counter);
        self.on_ended(stream);
    }

    #[inline]
    pub fn on_sent(
        &mut self,
        stream: StreamId,
        buffer: Vec<u8>,
        delivered: bool,
        engine: &mut Engine,
    ) {
        self.update(stream, |connection| connection.session.output_was_sent(delivered));
        engine.buffers.give_back(buffer);
    }

    /// Gives a session an answer that has come, and has it looked at when the turn ends.
    #[inline]
    pub fn with_session(&mut self, stream: StreamId, act: impl FnOnce(&mut Session<D>)) {
        self.update(stream, |connection| act(&mut connection.session));
    }

    /// Has the connections closed that have been silent for this long, and await no reply.
    pub fn end_idle(&mut self, timeout: Duration, engine: &Engine) {
        let executor = &engine.executor;
        for stream in (0..self.connections.len()).map(StreamId) {
            let Some(Connection { session, last_input, waits, .. }) =
                &mut self.connections[stream.0]
            else {
                continue;
            };
            if waits.take_movement() {
                *last_input = executor.moment();
            }
            let is_at_rest =
                session.pause().is_none() && !session.awaits_owner() && !session.is_sending();
            if is_at_rest && !waits.is_queued() && *last_input + timeout < executor.moment() {
                engine.counters.count(Counter::IdleKicks);
                self.update(stream, |connection| connection.timed_out = true);
            }
        }
    }

    /// A miss whose lease has ended still stops a late fill, so it is kept while there is room.
    pub fn shed_guards(&mut self, engine: &mut Engine) {
        if engine.guard_budget.is_spent() {
            self.connections.iter_mut().flatten().for_each(|it| it.session.shed_guards(engine));
        }
    }

    /// Ends a turn: resumes, sends and closes. Returns whether the core has
    /// reason not to sleep.
    pub fn advance(
        &mut self,
        now: Instant,
        driver: &mut dyn StreamDriver,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> bool {
        self.admit(now, driver, engine);
        let (mut busy, mut lendable_bytes) = (false, engine.budget.sizes.pool_bytes);
        let count = self.mailbox.open_connections();
        mem::swap(&mut self.due, &mut self.advancing);
        for stream in self.advancing.drain(..) {
            let slot = &mut self.connections[stream.0];
            let Some(connection) = slot else { continue };
            let session = &mut connection.session;
            // What the kernel takes at once is held only for this turn.
            if session.is_short_of_output() && lendable_bytes > 0 {
                let bytes = driver.undelivered(stream).room.min(MAX_LENT_BYTES).min(lendable_bytes);
                session.lend_output(bytes);
                lendable_bytes -= bytes;
            }
            if connection.waits.has_stalled {
                session.abandon();
            }
            session.resume(dispatch, engine);
            let read = |buffer: &mut _, max_bytes| driver.read_into(stream, buffer, max_bytes);
            if let bytes @ 1.. = session.receive_large_value(read, dispatch, engine) {
                connection.note_input(bytes, engine);
            }
            let session = &mut connection.session;
            if let Some(output) = session.take_output(engine) {
                engine.counters.add(Counter::BytesWritten, output.len());
                connection.waits.moved_bytes += output.len() as u64;
                driver.send(stream, output);
                busy = true;
            }
            session.settle(engine);
            // Every other pause ends with an event for this connection.
            connection.is_due = matches!(
                session.pause(),
                Some(
                    Pause::TurnUsed
                        | Pause::OutboxFull(_)
                        | Pause::AwaitingMemory
                        | Pause::AwaitingCertificates
                        | Pause::CatchingUp
                        | Pause::Watching
                )
            );
            busy |= session.pause() == Some(Pause::TurnUsed);
            driver.limit_reads(stream, session.read_limit(count, engine));
            driver.set_receiving(stream, session.wants_input(engine));
            self.admission.note_needs(connection, stream, now, driver, engine);

            if let Some(connection) = slot.take_if(|connection| connection.is_over()) {
                self.admission.forget(&connection.waits, stream);
                // Its permit goes before the client can see the close, so that the client can connect again.
                connection.end(self.telemetry, dispatch, engine);
                driver.close(stream);
            } else if slot.as_ref().is_some_and(|connection| connection.is_due) {
                self.due.push(stream);
            }
        }
        // The first in line may take all the room in a batch.
        if self.due.len() > 1 {
            self.due.rotate_left(1);
        }
        busy
    }

    #[inline]
    fn update(&mut self, stream: StreamId, change: impl FnOnce(&mut Connection<D>)) {
        if let Some(Some(connection)) = self.connections.get_mut(stream.0) {
            change(connection);
            if !mem::replace(&mut connection.is_due, true) {
                self.due.push(stream);
            }
        }
    }
}

impl<D: Dispatch> Connection<D> {
    #[inline]
    fn note_input(&mut self, bytes: usize, engine: &Engine) {
        let executor = &engine.executor;
        if mem::replace(&mut self.last_input, executor.moment()).seconds() != executor.now() {
            self.info.last_active.store(executor.now().0, Relaxed);
        }
        engine.counters.add(Counter::BytesRead, bytes);
        self.waits.moved_bytes += bytes as u64;
    }

    /// A client that has shut down its sending side still gets every reply.
    fn is_over(&self) -> bool {
        let has_no_more = match self.session.pause() {
            None | Some(Pause::Watching) => self.input_ended || self.timed_out,
            Some(pause) => pause == Pause::Finished,
        };
        let is_done = has_no_more && !self.session.is_sending();
        (is_done || self.waits.has_stalled) && !self.session.awaits_owner()
    }

    fn end(self, telemetry: &CoreTelemetry, dispatch: &mut D, engine: &mut Engine) {
        tracing::trace!("connection {} closed", self.info.descriptor);
        self.session.end(dispatch, engine);
        engine
            .watchers
            .connection(&self.info, Some(if self.timed_out { "idle_timeout" } else { "normal" }));
        telemetry.connections.lock().remove(self.info_key);
    }
}

fn needs_tls(info: &ConnectionInfo, engine: &Engine) -> bool {
    engine.security.transport(info.local_address) != Transport::Plain
}
