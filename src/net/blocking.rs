//! A blocking connection, in the clear or in TLS, on which every wait has an end.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use rustls::{ClientConnection, Stream};
use socket2::Socket;

use crate::io::Waker;
use crate::protocol::login::Login;
use crate::protocol::{Failure, printable};
use crate::topology::Address;

/// The timeout for a peer that is expected to answer.
pub const IO_TIMEOUT: Duration = Duration::from_secs(5);
const COALESCE_TIME: Duration = Duration::from_micros(500);
const COALESCE_BYTES: u64 = 16 << 10;
const READ_BYTES: usize = 128 << 10;
const MAX_LINE_BYTES: usize = 8 << 10;

/// A socket, any TLS session on it, and the input that has yet to be parsed.
pub struct BlockingConnection {
    socket: Socket,
    tls: Option<ClientConnection>,
    pub input: BytesMut,
    buffer: Box<[u8]>,
    /// The read timeout that the socket has now.
    timeout: Option<Duration>,
    last_read_at: Instant,
    /// Lets another thread end a wait in [`Self::poll_input`].
    pub interrupt: Option<Waker>,
}

impl BlockingConnection {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_write_timeout(Some(IO_TIMEOUT))?;
        let (input, buffer) = (BytesMut::new(), vec![0; READ_BYTES].into());
        let last_read_at = Instant::now();
        Ok(Self { socket, tls: None, input, buffer, timeout: None, last_read_at, interrupt: None })
    }

    pub fn to_host(host: &str, port: u16) -> io::Result<Self> {
        let mut outcome = Err(ErrorKind::NotFound.into());
        for address in (host, port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, IO_TIMEOUT));
        }
        let stream = outcome?;
        stream.set_nodelay(true)?;
        Self::new(stream.into())
    }

    pub fn to_path(path: &Path) -> io::Result<Self> {
        Self::new(UnixStream::connect(path)?.into())
    }

    /// Connects to a cache or a router. The login is given only if the peer asks for one.
    pub fn to_server(
        address: &Address,
        tls: Option<ClientConnection>,
        login: Option<&Login>,
    ) -> io::Result<Self> {
        let mut connection = match address {
            Address::Tcp { host, port } => Self::to_host(host, *port)?,
            Address::Unix(path) => Self::to_path(path.as_ref())?,
            Address::Local => return Err(io::Error::other("only its own router reaches it")),
        };
        if let Some(tls) = tls {
            connection.start_tls(tls)?;
        }
        if let Some(login) = login
            && connection.ask(b"version\r\n", IO_TIMEOUT)?
                == Failure::Unauthenticated.line().as_bytes()
            && connection.ask(&login.request(), IO_TIMEOUT)? != b"STORED"
        {
            let cause = format!("it refuses the login of {}", printable(login.user()));
            return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
        }
        Ok(connection)
    }

    /// The error is `InvalidData` if the fault is with TLS, and not the network.
    pub fn start_tls(&mut self, mut tls: ClientConnection) -> io::Result<()> {
        // An attacker could have injected that input, to be taken for the server's.
        if !self.input.is_empty() {
            return Err(io::Error::new(ErrorKind::InvalidData, "there is more input in the clear"));
        }
        self.set_timeout(IO_TIMEOUT)?;
        while tls.is_handshaking() {
            tls.complete_io(&mut self.socket)?;
        }
        self.tls = Some(tls);
        Ok(())
    }

    /// Sends a request, and returns the first line of the reply.
    pub fn ask(&mut self, request: &[u8], timeout: Duration) -> io::Result<Vec<u8>> {
        self.send(request).and_then(|()| self.line(timeout))
    }

    /// Reads a line, and returns it without its line ending.
    pub fn line(&mut self, timeout: Duration) -> io::Result<Vec<u8>> {
        let deadline = Instant::now() + timeout;
        loop {
            match memchr::memchr(b'\n', &self.input) {
                Some(end) => return Ok(self.input.split_to(end + 1).trim_ascii_end().into()),
                None if self.input.len() > MAX_LINE_BYTES => {
                    return Err(io::Error::new(ErrorKind::InvalidData, "its reply has no end"));
                }
                None => self.await_input(deadline.saturating_duration_since(Instant::now()))?,
            }
        }
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn peer_certificate(&self) -> Option<&rustls::pki_types::CertificateDer<'static>> {
        self.tls.as_ref()?.peer_certificates()?.first()
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.timeout == Some(Duration::ZERO) {
            self.set_timeout(IO_TIMEOUT)?;
        }
        let Some(tls) = &mut self.tls else { return self.socket.write_all(bytes) };
        let mut stream = Stream::new(tls, &mut self.socket);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }

    /// Adds to `input`, or fails if nothing comes within `timeout`.
    pub fn await_input(&mut self, timeout: Duration) -> io::Result<()> {
        if self.read(timeout)? { Ok(()) } else { Err(timed_out(timeout)) }
    }

    /// Adds to `input` what comes within `timeout`. This is for a stream with heartbeats, so it
    /// fails only after [`IO_TIMEOUT`] of silence.
    pub fn poll_input(&mut self, timeout: Duration) -> io::Result<()> {
        // A database sends each message alone, and waking a reader costs it time. So a short sleep
        // lets several messages gather.
        let delay = COALESCE_TIME.saturating_sub(self.last_read_at.elapsed()).min(timeout);
        if !delay.is_zero() && rustix::io::ioctl_fionread(&self.socket)? < COALESCE_BYTES {
            std::thread::sleep(delay);
        }
        let timeout = self.await_input_or_interrupt(timeout)?;
        if self.read(timeout)? || self.last_read_at.elapsed() < IO_TIMEOUT {
            Ok(())
        } else {
            Err(timed_out(IO_TIMEOUT))
        }
    }

    /// Does the waiting if it can be interrupted. Returns how long the read may still wait.
    fn await_input_or_interrupt(&self, timeout: Duration) -> io::Result<Duration> {
        let has_decrypted_input = self.tls.as_ref().is_some_and(|tls| !tls.wants_read());
        let Some(waker) = self.interrupt.as_ref().filter(|_| !timeout.is_zero()) else {
            return Ok(timeout);
        };
        if !has_decrypted_input {
            let mut awaited =
                [waker.as_fd(), self.socket.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
            match ppoll(&mut awaited, Some(timeout.into()), None) {
                Ok(_) if awaited[0].any() == Some(true) => drop(waker.take_wakes()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Duration::ZERO)
    }

    fn read(&mut self, timeout: Duration) -> io::Result<bool> {
        self.set_timeout(timeout)?;
        let outcome = match &mut self.tls {
            Some(tls) => Stream::new(tls, &mut self.socket).read(&mut self.buffer),
            None => self.socket.read(&mut self.buffer),
        };
        match outcome.map_err(|error| (error.kind(), error)) {
            Ok(0) | Err((ErrorKind::UnexpectedEof, _)) => {
                Err(io::Error::other("it closed the connection"))
            }
            Ok(count) => {
                self.input.extend_from_slice(&self.buffer[..count]);
                self.last_read_at = Instant::now();
                Ok(true)
            }
            Err((ErrorKind::WouldBlock, _)) => Ok(false),
            Err((ErrorKind::Interrupted, _)) => self.read(timeout),
            Err((_, error)) => Err(error),
        }
    }

    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        if self.timeout.replace(timeout) != Some(timeout) {
            self.socket.set_nonblocking(timeout.is_zero())?;
            self.socket.set_read_timeout(Some(timeout))?;
        }
        Ok(())
    }
}

fn timed_out(time: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("it has been silent for {time:?}"))
}
