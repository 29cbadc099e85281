//! One core's connections to servers: does what its router asks, and tells it what happens.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use crate::base::output::SharedBuffer;
use crate::io::{Event, Output, StreamDriver, StreamId};
use crate::net::tls_failure;
use crate::router::{Action, LinkId, Router};
use crate::server::engine::{Cache, Engine, Pause, Session};
use crate::server::mailbox::{Answer, ClientId, ReplyTo, Ticket};
use crate::server::roles::RouterRole;
use crate::topology::Address;

const MAX_LOCAL_OUTPUT_BYTES: usize = 1 << 20;
/// Enough for the line of the next reply, which tells whether that is large too.
const READ_AHEAD_BYTES: usize = 512;
/// For each link. Values that are sent on in the turn that reads them are still in the CPU's cache.
const DIRECT_BYTES_PER_TURN: usize = 256 << 10;
const LOST: &str = "the connection was refused or lost";

/// The sockets and local sessions behind a router's links.
#[derive(Default)]
pub struct Links {
    /// By link.
    ends: Vec<Option<End>>,
    by_stream: Vec<Option<LinkId>>,
    locals: Slab<Local>,
    /// The links that have received something in this turn, and are within a large reply.
    within_large_reply: Vec<(LinkId, StreamId)>,
}

#[derive(Clone, Copy)]
enum End {
    Stream(StreamId),
    Local(usize),
}

/// This process's own store, as a server with no socket.
struct Local {
    session: Session<Cache>,
    /// `None` once it is closed, and only waits for other cores.
    link: Option<LinkId>,
}

impl Links {
    /// Gives back an event that is not a link's.
    #[inline]
    pub fn on_event<'a>(
        &mut self,
        event: Event<'a>,
        router: &mut Router<Ticket<ClientId>>,
    ) -> Option<Event<'a>> {
        let link = event.stream().and_then(|stream| *self.by_stream.get(stream.0)?);
        let Some(link) = link else { return Some(event) };
        match event {
            Event::Received { stream, bytes } => {
                router.on_received(link, bytes);
                if router.large_reply(link).is_some()
                    && !self.within_large_reply.contains(&(link, stream))
                {
                    self.within_large_reply.push((link, stream));
                }
            }
            Event::Sent { buffer, delivered: true, .. } => router.on_sent(link, buffer),
            Event::TlsFailed { error, .. } => {
                router.on_ended(link, &format!("TLS failed: {}", tls_failure::describe(error)))
            }
            _ => router.on_ended(link, LOST),
        }
        None
    }

    /// Reads large replies straight into buffers of their own, from which their values are sent on.
    pub fn read_large_replies(
        &mut self,
        router: &mut Router<Ticket<ClientId>>,
        driver: &mut dyn StreamDriver,
        engine: &mut Engine,
    ) {
        let pool = &mut engine.input_buffers;
        for (link, stream) in self.within_large_reply.drain(..) {
            let mut turn_bytes = 0;
            while turn_bytes < DIRECT_BYTES_PER_TURN
                && let Some((input, reply_bytes)) = router.large_reply(link)
            {
                let wanted_bytes = reply_bytes + READ_AHEAD_BYTES;
                if input.capacity() < wanted_bytes {
                    let mut buffer = pool.take_fitting(wanted_bytes);
                    buffer.extend_from_slice(input);
                    *input = buffer;
                }
                let count = driver.read_into(stream, input, wanted_bytes - input.len());
                if input.len() < reply_bytes {
                    router.note_direct_read(link, count);
                    break;
                }
                let (room, shared) = (input.capacity(), Bytes::from(mem::take(input)));
                router.share_from(SharedBuffer(Some(shared.clone())));
                router.on_received(link, &shared);
                router.share_from(SharedBuffer::default());
                pool.give_back_shared(shared, room);
                turn_bytes += count;
            }
        }
    }

    pub fn on_answer(&mut self, index: usize, answer: &Answer, engine: &mut Engine) {
        self.locals[index].session.take_answer(answer, engine);
    }

    /// Ends a turn. Returns whether the core has reason not to sleep.
    pub fn advance(
        &mut self,
        router: &mut Router<Ticket<ClientId>>,
        driver: &mut dyn StreamDriver,
        role: &RouterRole,
        engine: &mut Engine,
    ) -> bool {
        let mut busy = false;
        while let Some(action) = router.poll_action() {
            busy = true;
            self.act(action, router, driver, role, engine);
        }
        self.locals.retain(|_, local| {
            busy |= local.advance(router, engine);
            local.link.is_some() || local.session.awaits_owner()
        });
        busy || router.has_answers()
    }

    fn act(
        &mut self,
        action: Action,
        router: &mut Router<Ticket<ClientId>>,
        driver: &mut dyn StreamDriver,
        role: &RouterRole,
        engine: &mut Engine,
    ) {
        match action {
            Action::Connect(link, address) => {
                match self.open(link, &address, driver, role, engine) {
                    Ok(end) => *slot(&mut self.ends, link.0) = Some(end),
                    Err(error) => router.on_ended(link, &error.to_string()),
                }
            }
            Action::Send(link, output) => match *slot(&mut self.ends, link.0) {
                Some(End::Stream(stream)) => driver.send(stream, output),
                Some(End::Local(index)) => {
                    let bytes = output.into_vec();
                    self.locals[index].session.receive(&bytes, &mut Cache, engine);
                    router.on_sent(link, bytes);
                }
                None => {}
            },
            Action::Exchange { link, .. } => router.on_ended(link, "only a client sends datagrams"),
            Action::Close(link) => match mem::take(slot(&mut self.ends, link.0)) {
                Some(End::Stream(stream)) => {
                    self.by_stream[stream.0] = None;
                    driver.close(stream);
                }
                Some(End::Local(index)) => self.locals[index].link = None,
                None => {}
            },
        }
    }

    fn open(
        &mut self,
        link: LinkId,
        address: &Address,
        driver: &mut dyn StreamDriver,
        role: &RouterRole,
        engine: &Engine,
    ) -> io::Result<End> {
        let tls = role.begin_tls(address)?;
        let address = match address {
            Address::Tcp { host, port } => {
                let ip = host.parse().map_err(|_| io::Error::other("its name has no address"))?;
                SocketAddr::new(ip, *port).into()
            }
            Address::Unix(path) => SockAddr::unix(path)?,
            Address::Local => {
                let reply_to = ReplyTo::Local(self.locals.vacant_key());
                let session = Session::new(reply_to, (), MAX_LOCAL_OUTPUT_BYTES, engine);
                return Ok(End::Local(self.locals.insert(Local { session, link: Some(link) })));
            }
        };
        let socket = start_connecting(&address, role.keepalive.as_ref())?;
        let stream = match tls {
            Some(tls) => driver.attach_tls(socket, tls.into())?,
            None => driver.attach(socket)?,
        };
        *slot(&mut self.by_stream, stream.0) = Some(link);
        Ok(End::Stream(stream))
    }
}

impl Local {
    /// Returns whether it or the router has more to do at once.
    fn advance(&mut self, router: &mut Router<Ticket<ClientId>>, engine: &mut Engine) -> bool {
        let (Some(link), session) = (self.link, &mut self.session) else { return false };
        session.resume(&mut Cache, engine);
        if let Some(output) = session.take_output(engine).map(Output::into_vec) {
            session.output_was_sent(true);
            router.on_received(link, &output);
            engine.buffers.give_back(output);
            return true;
        }
        let has_quit = session.pause() == Some(Pause::Finished) && !session.awaits_owner();
        if has_quit {
            router.on_ended(link, LOST);
        }
        has_quit || session.pause() == Some(Pause::TurnUsed)
    }
}

fn start_connecting(address: &SockAddr, keepalive: Option<&TcpKeepalive>) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
        keepalive.map_or(Ok(()), |keepalive| socket.set_tcp_keepalive(keepalive))?;
        // After a close, even by kill -9, the kernel must not go on delivering old writes.
        socket.set_linger(Some(Duration::ZERO))?;
    }
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn slot<T>(slots: &mut Vec<Option<T>>, index: usize) -> &mut Option<T> {
    if slots.len() <= index {
        slots.resize_with(index + 1, || None);
    }
    &mut slots[index]
}
