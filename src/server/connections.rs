//! One core's TCP and unix connections: a session each, joined to the driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem};

use socket2::Socket;

use super::counters::Counter;
use super::crew::Clients;
use super::mail::Client;
use super::peers::Peer;
use super::security::options::Transport;
use super::session::{Context, Conversation, Pause, Session};
use super::watch;
use crate::base::time::Moment;
use crate::io::{Driver, StreamId};

const MAX_OUTPUT_BYTES: usize = 256 << 10;
/// Past this, a paused connection's input is left to TCP's flow control.
const MAX_PAUSED_INPUT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Connections {
    /// By stream.
    connections: Vec<Option<Connection>>,
    /// Those to look at when the turn ends.
    due: Vec<StreamId>,
    /// Swapped with `due`, to keep both allocations.
    advancing: Vec<StreamId>,
}

struct Connection {
    session: Session,
    peer: Arc<Peer>,
    /// Its place among the core's shared peers.
    peer_key: usize,
    last_input: Moment,
    is_due: bool,
    input_ended: bool,
    timed_out: bool,
}

impl Connections {
    /// The acceptor has already counted it as open.
    pub fn open(&mut self, socket: Socket, driver: &mut dyn Driver, context: &Context) {
        let security = &context.executor.shared.security;
        let attach = |socket, peer: &Peer| match security.begin_tls(peer.local_address)? {
            Some(tls) => driver.attach_tls(socket, tls.into()),
            None => driver.attach(socket),
        };
        let stream = self.attach(socket, attach, context);
        if let Some(Connection { peer, .. }) = stream.and_then(|id| self.connections[id.0].as_ref())
        {
            tracing::trace!("connection {} opened", peer.descriptor);
            watch::connection(context.executor.shared, peer, None);
        }
    }

    pub fn open_for_pipeline(
        &mut self,
        socket: Socket,
        driver: &mut dyn Driver,
        context: &Context,
    ) {
        let executor = &context.executor;
        executor.shared.cores[executor.id.0].open_connections.fetch_add(1, Relaxed);
        if let Some(stream) = self.attach(socket, |socket, _| driver.attach(socket), context) {
            self.update(stream, |connection| connection.session.serve_pipeline(context));
        }
    }

    pub fn inherit(
        &mut self,
        socket: Socket,
        mut conversation: Conversation,
        driver: &mut dyn Driver,
        context: &mut Context,
    ) {
        let executor = &context.executor;
        executor.shared.cores[executor.id.0].open_connections.fetch_add(1, Relaxed);
        if let Some(stream) = self.attach(socket, |socket, _| driver.attach(socket), context) {
            self.update(stream, |connection| {
                // It was plain, and its listener no longer is.
                if connection.needs_tls(context) {
                    conversation.finish();
                }
                connection.session.go_on_from(conversation, context);
            });
        }
    }

    /// Do not advance them after this.
    pub fn halt(&mut self, driver: &mut dyn Driver) {
        for (index, slot) in self.connections.iter_mut().enumerate() {
            if let Some(connection) = slot {
                connection.session.halt();
                driver.halt(StreamId(index));
            }
        }
    }

    /// They must be halted, every batch must be back, and the driver must be still.
    pub fn give_up(&mut self, driver: &mut dyn Driver, context: &mut Context) -> Clients {
        context.executor.shared.cores[context.executor.id.0].peers.lock().clear();
        let connections = mem::take(self).connections.into_iter().enumerate();
        let leave = |(index, connection): (usize, Option<Connection>)| {
            let needs_tls = connection.as_ref()?.needs_tls(context);
            let (socket, mut conversation);
            conversation = connection?.session.into_conversation(context);
            (socket, conversation.output) = driver.detach(StreamId(index), &conversation.output);
            // Its keys cannot move.
            if needs_tls {
                conversation.finish();
            }
            count_closed(context);
            Some((socket, Some(conversation)))
        };
        connections.filter_map(leave).collect()
    }

    fn attach(
        &mut self,
        socket: Socket,
        attach: impl FnOnce(Socket, &Peer) -> io::Result<StreamId>,
        context: &Context,
    ) -> Option<StreamId> {
        let executor = &context.executor;
        let peer = Arc::new(Peer::of(&socket, executor.now()));
        let stream = match attach(socket, &peer) {
            Ok(stream) => stream,
            Err(error) => {
                tracing::warn!("cannot serve a new connection: {error}");
                count_closed(context);
                return None;
            }
        };
        if self.connections.len() <= stream.0 {
            self.connections.resize_with(stream.0 + 1, || None);
        }
        self.connections[stream.0] = Some(Connection {
            session: Session::new(
                Client::Connection(stream),
                peer.address,
                MAX_OUTPUT_BYTES,
                context,
            )
            .on_descriptor(peer.descriptor),
            peer_key: executor.shared.cores[executor.id.0].peers.lock().insert(Arc::clone(&peer)),
            peer,
            last_input: executor.moment(),
            is_due: false,
            input_ended: false,
            timed_out: false,
        });
        Some(stream)
    }

    #[inline]
    pub fn on_received(&mut self, stream: StreamId, bytes: &[u8], context: &mut Context) {
        self.update(stream, |connection| {
            let moment = context.executor.moment();
            if mem::replace(&mut connection.last_input, moment).seconds() != context.executor.now()
            {
                connection.peer.last_active.store(context.executor.now().0, Relaxed);
            }
            context.executor.counters.add(Counter::BytesRead, bytes.len());
            connection.session.receive(bytes, context);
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
        context: &Context,
    ) {
        tracing::debug!("closing a connection: TLS failed: {error}");
        let counter = if in_handshake { Counter::FailedHandshakes } else { Counter::TlsErrors };
        context.executor.counters.count(counter);
        self.on_ended(stream);
    }

    #[inline]
    pub fn on_sent(
        &mut self,
        stream: StreamId,
        buffer: Vec<u8>,
        delivered: bool,
        context: &mut Context,
    ) {
        self.update(stream, |connection| connection.session.output_was_sent(delivered));
        context.buffers.give_back(buffer);
    }

    /// For an answer that has come.
    #[inline]
    pub fn with_session(&mut self, stream: StreamId, act: impl FnOnce(&mut Session)) {
        self.update(stream, |connection| act(&mut connection.session));
    }

    /// Has those closed that have been silent for `-o idle_timeout`, and are owed nothing.
    pub fn end_idle(&mut self, context: &Context) {
        let executor = &context.executor;
        let Some(timeout) = executor.shared.settings.idle_timeout else { return };
        for stream in (0..self.connections.len()).map(StreamId) {
            let Some(Connection { session, last_input, .. }) = &self.connections[stream.0] else {
                continue;
            };
            let is_at_rest =
                session.pause().is_none() && !session.awaits_owner() && !session.is_sending();
            if is_at_rest && *last_input + timeout < executor.moment() {
                executor.counters.count(Counter::IdleKicks);
                self.update(stream, |connection| connection.timed_out = true);
            }
        }
    }

    /// A miss whose lease has ended still stops a late fill, so it is kept while there is room.
    pub fn shed_guards(&mut self, context: &mut Context) {
        if context.guard_budget.is_spent() {
            self.connections.iter_mut().flatten().for_each(|it| it.session.shed_guards(context));
        }
    }

    /// Ends a turn: resumes, sends and closes. Returns whether the core has
    /// reason not to sleep.
    pub fn advance(&mut self, driver: &mut dyn Driver, context: &mut Context) -> bool {
        let mut busy = false;
        mem::swap(&mut self.due, &mut self.advancing);
        for stream in self.advancing.drain(..) {
            let slot = &mut self.connections[stream.0];
            let Some(connection) = slot else { continue };
            let session = &mut connection.session;
            session.resume(context);
            if let Some(output) = session.take_output(context) {
                context.executor.counters.add(Counter::BytesWritten, output.len());
                driver.send(stream, output);
                busy = true;
            }
            // Every other pause ends with an event for this connection.
            connection.is_due = matches!(
                session.pause(),
                Some(
                    Pause::TurnUsed
                        | Pause::OutboxFull(_)
                        | Pause::AwaitingMemory
                        | Pause::AwaitingCertificates
                        | Pause::Watching
                )
            );
            busy |= session.pause() == Some(Pause::TurnUsed);
            driver.set_receiving(
                stream,
                session.pause().is_none()
                    || session.buffered_input_bytes() < MAX_PAUSED_INPUT_BYTES,
            );

            if let Some(connection) = slot.take_if(|connection| connection.is_over()) {
                // Before the client can see the close, so that it can connect again.
                connection.end(context);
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
    fn update(&mut self, stream: StreamId, change: impl FnOnce(&mut Connection)) {
        if let Some(Some(connection)) = self.connections.get_mut(stream.0) {
            change(connection);
            if !mem::replace(&mut connection.is_due, true) {
                self.due.push(stream);
            }
        }
    }
}

impl Connection {
    fn needs_tls(&self, context: &Context) -> bool {
        context.executor.shared.security.transport(self.peer.local_address) != Transport::Plain
    }

    /// A client that has shut down its sending side still gets every reply.
    fn is_over(&self) -> bool {
        let has_no_more = match self.session.pause() {
            None | Some(Pause::Watching) => self.input_ended || self.timed_out,
            Some(pause) => pause == Pause::Finished,
        };
        has_no_more && !self.session.awaits_owner() && !self.session.is_sending()
    }

    fn end(self, context: &mut Context) {
        let (shared, id) = (context.executor.shared, context.executor.id);
        tracing::trace!("connection {} closed", self.peer.descriptor);
        self.session.end(context);
        watch::connection(
            shared,
            &self.peer,
            Some(if self.timed_out { "idle_timeout" } else { "normal" }),
        );
        shared.cores[id.0].peers.lock().remove(self.peer_key);
        count_closed(context);
    }
}

fn count_closed(context: &Context) {
    let executor = &context.executor;
    executor.shared.cores[executor.id.0].open_connections.fetch_sub(1, Relaxed);
}
