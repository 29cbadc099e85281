//! A blocking connection, in the clear or in TLS, on which every wait has an end.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use rustls::{ClientConnection, Stream};
use socket2::Socket;

use super::database::Database;
use super::tls::Mode;
use super::trouble::Trouble;

/// A peer that owes something and is silent for this long is given up.
pub const PATIENCE: Duration = Duration::from_secs(5);
const GATHERING: Duration = Duration::from_micros(500);
const GATHERED_BYTES: u64 = 16 << 10;
const READ_BYTES: usize = 128 << 10;

pub struct Wire {
    socket: Socket,
    tls: Option<ClientConnection>,
    pub input: BytesMut,
    room: Box<[u8]>,
    /// As the socket is set.
    timeout: Option<Duration>,
    heard_at: Instant,
}

impl Wire {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_write_timeout(Some(PATIENCE))?;
        let (input, room) = (BytesMut::new(), vec![0; READ_BYTES].into());
        Ok(Self { socket, tls: None, input, room, timeout: None, heard_at: Instant::now() })
    }

    pub fn to_host(host: &str, port: u16) -> io::Result<Self> {
        let mut outcome = Err(ErrorKind::NotFound.into());
        for address in (host, port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
        }
        let stream = outcome?;
        stream.set_nodelay(true)?;
        Self::new(stream.into())
    }

    pub fn to_path(path: &Path) -> io::Result<Self> {
        Self::new(UnixStream::connect(path)?.into())
    }

    pub fn to_database(database: &Database) -> io::Result<Self> {
        database
            .socket
            .as_deref()
            .map_or_else(|| Self::to_host(&database.host, database.port), Self::to_path)
    }

    /// Whether TLS is to be used with a server that does or does not offer it.
    pub fn wants_tls(database: &Database, is_offered: bool) -> Result<bool, Trouble> {
        match database.tls.mode {
            Mode::Disable => Ok(false),
            Mode::Prefer => Ok(is_offered && database.socket.is_none()),
            _ if is_offered => Ok(true),
            _ => Err(Trouble::unfit("sslmode asks for TLS, which the server does not offer")),
        }
    }

    pub fn start_tls(&mut self, database: &Database) -> Result<(), Trouble> {
        let unfit = |cause: &dyn ToString| {
            Trouble::unfit(format!("TLS failed (see sslmode): {}", cause.to_string()))
        };
        // Someone on the way could have added it, to be taken for the server's.
        if !self.input.is_empty() {
            return Err(unfit(&"there is more input in the clear"));
        }
        let name = database.host.clone().try_into().map_err(|error| unfit(&error))?;
        let config = database.tls.config().map_err(|error| unfit(&error))?;
        let mut tls = ClientConnection::new(config, name).map_err(|error| unfit(&error))?;
        self.set_timeout(PATIENCE)?;
        while tls.is_handshaking() {
            match tls.complete_io(&mut self.socket) {
                Err(error) if error.kind() == ErrorKind::InvalidData => return Err(unfit(&error)),
                outcome => outcome?,
            };
        }
        self.tls = Some(tls);
        Ok(())
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.timeout == Some(Duration::ZERO) {
            self.set_timeout(PATIENCE)?;
        }
        let Some(tls) = &mut self.tls else { return self.socket.write_all(bytes) };
        let mut stream = Stream::new(tls, &mut self.socket);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }

    /// Adds to `input`.
    pub fn await_input(&mut self, patience: Duration) -> io::Result<()> {
        if self.read(patience)? { Ok(()) } else { Err(silence(patience)) }
    }

    /// The same for a stream with heartbeats, which may have nothing within `patience`.
    pub fn poll_input(&mut self, patience: Duration) -> io::Result<()> {
        // A database sends each message alone, and pays for waking a reader that waits on the socket.
        let rest = GATHERING.saturating_sub(self.heard_at.elapsed()).min(patience);
        if !rest.is_zero() && rustix::io::ioctl_fionread(&self.socket)? < GATHERED_BYTES {
            std::thread::sleep(rest);
        }
        if self.read(patience)? || self.heard_at.elapsed() < PATIENCE {
            Ok(())
        } else {
            Err(silence(PATIENCE))
        }
    }

    fn read(&mut self, patience: Duration) -> io::Result<bool> {
        self.set_timeout(patience)?;
        let outcome = match &mut self.tls {
            Some(tls) => Stream::new(tls, &mut self.socket).read(&mut self.room),
            None => self.socket.read(&mut self.room),
        };
        match outcome.map_err(|error| (error.kind(), error)) {
            Ok(0) | Err((ErrorKind::UnexpectedEof, _)) => {
                Err(io::Error::other("it closed the connection"))
            }
            Ok(count) => {
                self.input.extend_from_slice(&self.room[..count]);
                self.heard_at = Instant::now();
                Ok(true)
            }
            Err((ErrorKind::WouldBlock, _)) => Ok(false),
            Err((ErrorKind::Interrupted, _)) => self.read(patience),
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

fn silence(time: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("it has been silent for {time:?}"))
}
