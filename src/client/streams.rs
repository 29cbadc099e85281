//! A client's TCP and unix connections, each with a task of its own.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::AbortHandle;

use super::encryption::TlsFiles;
use super::events::{Event, EventSender, StreamEvent, StreamId};
use crate::router::{LinkId, SharedRouter};
use crate::topology::Address;

const READ_BYTES: usize = 64 << 10;

/// The router's open connections, by link.
pub struct Streams {
    by_link: HashMap<usize, Stream>,
    opened: u64,
    shared_router: Arc<SharedRouter>,
    tls_files: TlsFiles,
    events: EventSender,
}

struct Stream {
    serial: u64,
    host: Option<IpAddr>,
    output: UnboundedSender<Vec<u8>>,
    task: AbortHandle,
}

impl Streams {
    pub fn new(shared_router: Arc<SharedRouter>, tls_files: TlsFiles, events: EventSender) -> Self {
        Self { by_link: HashMap::new(), opened: 0, shared_router, tls_files, events }
    }

    pub fn open(&mut self, link: LinkId, address: Address) {
        self.opened += 1;
        let (id, events, (output, unsent)) = (
            StreamId { link, serial: self.opened },
            self.events.clone(),
            mpsc::unbounded_channel(),
        );
        let name = self.shared_router.snapshot().tls_name(&address).map(str::to_owned);
        let tls = name.map(|name| (name, self.tls_files.clone()));
        let task = tokio::spawn(async move {
            let report = |event| drop(events.send(Event::Stream(id, event)));
            let outcome = serve(address, tls, unsent, &report).await;
            report(StreamEvent::Ended(
                outcome
                    .map_or_else(|error| error.to_string(), |()| "it closed the connection".into()),
            ));
        });
        self.by_link.insert(
            link.0,
            Stream { serial: id.serial, host: None, output, task: task.abort_handle() },
        );
    }

    pub fn is_open(&self, id: StreamId) -> bool {
        self.by_link.get(&id.link.0).is_some_and(|stream| stream.serial == id.serial)
    }

    pub fn note_host(&mut self, link: LinkId, ip: IpAddr) {
        self.by_link.entry(link.0).and_modify(|stream| stream.host = Some(ip));
    }

    pub fn host(&self, link: LinkId) -> Option<IpAddr> {
        self.by_link.get(&link.0)?.host
    }

    pub fn send(&mut self, link: LinkId, bytes: Vec<u8>) {
        let _ = self.by_link.get(&link.0).map(|stream| stream.output.send(bytes));
    }

    pub fn close(&mut self, link: LinkId) {
        self.by_link.remove(&link.0);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(
    address: Address,
    tls: Option<(String, TlsFiles)>,
    unsent: UnboundedReceiver<Vec<u8>>,
    report: &impl Fn(StreamEvent),
) -> io::Result<()> {
    match address {
        Address::Tcp { host, port } => {
            let ip: IpAddr =
                host.parse().map_err(|_| io::Error::other("its name has no address"))?;
            let mut stream = TcpStream::connect((ip, port)).await?;
            stream.set_nodelay(true)?;
            // After a close, the kernel must not go on delivering old writes.
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            report(StreamEvent::Connected(stream.peer_addr()?.ip()));
            match tls {
                Some((name, files)) => {
                    pump(tokio::io::split(files.connect(&name, stream).await?), unsent, report)
                        .await
                }
                None => pump(stream.split(), unsent, report).await,
            }
        }
        Address::Unix(path) => pump(UnixStream::connect(path).await?.split(), unsent, report).await,
        Address::Local => Err(io::ErrorKind::Unsupported.into()),
    }
}

async fn pump(
    (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    mut unsent: UnboundedReceiver<Vec<u8>>,
    report: &impl Fn(StreamEvent),
) -> io::Result<()> {
    let read = async {
        let mut buffer = vec![0; READ_BYTES];
        while let count @ 1.. = reader.read(&mut buffer).await? {
            report(StreamEvent::Received(buffer[..count].into()));
        }
        Ok(())
    };
    let write = async {
        while let Some(bytes) = unsent.recv().await {
            writer.write_all(&bytes).await?;
            writer.flush().await?;
            report(StreamEvent::Sent(bytes));
        }
        Ok(())
    };
    tokio::select! {
        outcome = read => outcome,
        outcome = write => outcome,
    }
}
