//! A connection to a router or a server, beside those that carry requests.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};

use crate::protocol::{Failure, printable};
use crate::router::SharedRouter;
use crate::topology::Address;

/// How long an answer may take, with the time to connect and to log in.
pub const MAX_SILENCE: Duration = Duration::from_secs(3);
const MAX_LINE_BYTES: u64 = 64 << 10;

pub type Connection = BufReader<Box<dyn Stream>>;

/// A connection, in the clear or in TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// The TLS settings of a router or a client.
pub trait StartTls: Clone + Send + Sync + 'static {
    /// The other side's certificate must have this name.
    fn start_tls(
        self,
        name: &str,
        stream: TcpStream,
    ) -> impl Future<Output = io::Result<Box<dyn Stream>>> + Send;
}

/// `name` is for TLS. The login is given only if the other side asks for one.
pub async fn connect(
    address: &Address,
    name: Option<&str>,
    shared_router: &SharedRouter,
    tls: impl StartTls,
) -> io::Result<Connection> {
    let mut connection: Connection = BufReader::new(match address {
        Address::Tcp { host, port } => {
            let stream = TcpStream::connect((&host[..], *port)).await?;
            stream.set_nodelay(true)?;
            match name {
                Some(name) => tls.start_tls(name, stream).await?,
                None => Box::new(stream),
            }
        }
        Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
        Address::Local => return Err(io::ErrorKind::Unsupported.into()),
    });
    let login = shared_router.login.lock().clone();
    if let Some(login) = login
        && exchange(&mut connection, b"version\r\n").await?
            == Failure::Unauthenticated.line().as_bytes()
        && exchange(&mut connection, &login.request()).await? != b"STORED"
    {
        let cause = format!("it refuses the login of {}", printable(login.user()));
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
    }
    Ok(connection)
}

/// Sends a request, and returns the first line of its reply.
pub async fn exchange(connection: &mut Connection, request: &[u8]) -> io::Result<Vec<u8>> {
    connection.write_all(request).await?;
    connection.flush().await?;
    read_line(connection).await
}

/// Returns the line without its ending.
pub async fn read_line(connection: &mut Connection) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    connection.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
    let line = line.strip_suffix(b"\r\n").map(Vec::from);
    line.ok_or_else(|| io::Error::other("it closed the connection, or its reply has no end"))
}
