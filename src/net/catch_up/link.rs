//! One connection that carries only `catch_up`. All callers that are waiting share the next one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

use crate::base::warnings::Warnings;
use crate::protocol::{CatchUp, CatchUpOutcome, Failure, printable};
use crate::router::{CatchUpTarget, SharedRouter};
use crate::topology::Address;

/// How long the other side is told to wait.
const TIMEOUT_MS: u32 = 1000;
/// How long it may take, with the time to connect and to log in.
const MAX_SILENCE: Duration = Duration::from_secs(3);
const MAX_LINE_BYTES: u64 = 1024;

/// Where a link gives its answer.
pub type AnswerSender = UnboundedSender<(CatchUpTarget, CatchUpOutcome)>;
type Connection = BufReader<Box<dyn Stream>>;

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

/// The handle on a link's task, which ends once this is dropped.
pub struct Link(UnboundedSender<AnswerSender>);

struct Task<T> {
    target: CatchUpTarget,
    shared_router: Arc<SharedRouter>,
    tls: T,
    /// With the name that TLS has checked, if any.
    idle: Option<(Connection, Option<String>)>,
}

impl Link {
    pub fn spawn(
        target: &CatchUpTarget,
        shared_router: &Arc<SharedRouter>,
        tls: impl StartTls,
    ) -> Self {
        let (target, shared_router) = (target.clone(), Arc::clone(shared_router));
        let (sender, callers) = mpsc::unbounded_channel();
        tokio::spawn(Task { target, shared_router, tls, idle: None }.run(callers));
        Self(sender)
    }

    /// Returns false if the task has gone with its runtime.
    pub fn ask(&self, answers: &AnswerSender) -> bool {
        self.0.send(answers.clone()).is_ok()
    }
}

impl<T: StartTls> Task<T> {
    async fn run(mut self, mut callers: UnboundedReceiver<AnswerSender>) {
        let (mut waiting, mut warnings) = (Vec::new(), Warnings::default());
        while callers.recv_many(&mut waiting, usize::MAX).await > 0 {
            waiting.retain(|caller| !caller.is_closed());
            if waiting.is_empty() {
                continue;
            }
            let outcome = timeout(MAX_SILENCE, self.ask()).await;
            let outcome = outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
            let outcome = outcome.unwrap_or_else(|error| {
                warnings.warn(format!("cannot ask {} to catch up: {error}", self.target.0));
                Err(Failure::Unconfirmed)
            });
            for caller in waiting.drain(..) {
                let _ = caller.send((self.target.clone(), outcome));
            }
        }
    }

    async fn ask(&mut self) -> io::Result<CatchUpOutcome> {
        let name = self.shared_router.snapshot().tls_name(&self.target.0).map(str::to_owned);
        // The other side may have closed an idle connection.
        if let Some((connection, _)) = self.idle.take().filter(|(_, checked)| *checked == name)
            && let Ok(outcome) = self.ask_on(connection, name.clone()).await
        {
            return Ok(outcome);
        }
        let connection = self.connect(name.as_deref()).await?;
        self.ask_on(connection, name).await
    }

    async fn ask_on(
        &mut self,
        mut connection: Connection,
        name: Option<String>,
    ) -> io::Result<CatchUpOutcome> {
        let request = CatchUp { timeout_ms: TIMEOUT_MS, scope: self.target.1 }.line();
        let line = exchange(&mut connection, request.as_bytes()).await?;
        // An older lookaside says ERROR, and may well follow a database.
        let outcome = CatchUp::outcome_of(&line)
            .ok_or_else(|| io::Error::other(format!("it answers {}", printable(&line))))?;
        self.idle = Some((connection, name));
        Ok(outcome)
    }

    /// The login is given only if the other side asks for one.
    async fn connect(&mut self, name: Option<&str>) -> io::Result<Connection> {
        let mut connection: Connection = BufReader::new(match &self.target.0 {
            Address::Tcp { host, port } => {
                let stream = TcpStream::connect((&host[..], *port)).await?;
                stream.set_nodelay(true)?;
                match name {
                    Some(name) => self.tls.clone().start_tls(name, stream).await?,
                    None => Box::new(stream),
                }
            }
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Local => return Err(io::ErrorKind::Unsupported.into()),
        });
        let login = self.shared_router.login.lock().clone();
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
}

/// Sends a request, and returns the line of its reply without the ending.
async fn exchange(connection: &mut Connection, request: &[u8]) -> io::Result<Vec<u8>> {
    connection.write_all(request).await?;
    connection.flush().await?;
    let mut line = Vec::new();
    connection.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
    let line = line.strip_suffix(b"\r\n").map(Vec::from);
    line.ok_or_else(|| io::Error::other("it closed the connection, or its reply has no end"))
}
