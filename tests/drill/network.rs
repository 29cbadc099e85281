//! A relay from each process to each host, for TCP and UDP, which can be slowed or cut.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket as BlockingUdpSocket};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::sleep;

use crate::harness::private_address;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Clear,
    /// In each direction.
    Slow(Duration),
    /// Datagrams are lost, and streams stand still.
    Cut,
}

pub struct Network {
    runtime: Handle,
    /// By the names of their ends.
    links: Mutex<HashMap<(String, String), Link>>,
}

struct Link {
    entrance: SocketAddr,
    condition: Sender<Condition>,
}

impl Network {
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, links: Mutex::default() }
    }

    pub fn entrance(&self, from: &str, to: &str, server: SocketAddr) -> SocketAddr {
        let mut links = self.links.lock();
        links.entry((from.into(), to.into())).or_insert_with(|| self.open(server)).entrance
    }

    pub fn set(&self, condition: Condition, is_affected: impl Fn(&str, &str) -> bool) {
        for (_, link) in self.links.lock().iter().filter(|((from, to), _)| is_affected(from, to)) {
            link.condition.send_replace(condition);
        }
    }

    fn open(&self, server: SocketAddr) -> Link {
        let (entrance, condition) = (private_address(), Sender::new(Condition::Clear));
        let listener = TcpListener::bind(entrance).unwrap();
        self.runtime.spawn(accept(listener, server, condition.subscribe()));
        // A cache tells its clients its UDP ports, one for each core.
        for port in [server.port(), server.port() + 1] {
            let front = BlockingUdpSocket::bind((entrance.ip(), port)).unwrap();
            let server = (server.ip(), port).into();
            self.runtime.spawn(pass_datagrams(front, server, condition.subscribe()));
        }
        Link { entrance, condition }
    }
}

async fn accept(
    listener: TcpListener,
    server: SocketAddr,
    condition: Receiver<Condition>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        tokio::spawn(join(listener.accept().await?.0, server, condition.clone()));
    }
}

async fn join(
    mut client: TcpStream,
    server: SocketAddr,
    mut condition: Receiver<Condition>,
) -> io::Result<()> {
    cross(&mut condition).await;
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = pass_stream(from_client, to_server, condition.clone());
    tokio::try_join!(requests, pass_stream(from_server, to_client, condition)).map(drop)
}

async fn pass_stream(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut condition: Receiver<Condition>,
) -> io::Result<()> {
    let mut room = vec![0; 1 << 16];
    loop {
        let (count, was_cut) = (from.read(&mut room).await, *condition.borrow() == Condition::Cut);
        cross(&mut condition).await;
        // What a sender gave up during a partition is never sent again.
        if was_cut && let Some(reset) = from.as_ref().take_error()? {
            return Err(reset);
        }
        match count? {
            0 => return to.shutdown().await,
            count => to.write_all(&room[..count]).await?,
        }
    }
}

async fn cross(condition: &mut Receiver<Condition>) {
    let passable = condition.wait_for(|now| *now != Condition::Cut).await.map(|now| *now);
    if let Ok(Condition::Slow(delay)) = passable {
        sleep(delay).await;
    }
}

async fn pass_datagrams(
    front: BlockingUdpSocket,
    server: SocketAddr,
    condition: Receiver<Condition>,
) -> io::Result<()> {
    front.set_nonblocking(true)?;
    let (front, mut backs, mut room) =
        (Arc::new(UdpSocket::from_std(front)?), HashMap::new(), [0; 1500]);
    loop {
        let (count, client) = front.recv_from(&mut room).await?;
        if let Entry::Vacant(slot) = backs.entry(client) {
            let back = Arc::new(UdpSocket::bind((server.ip(), 0)).await?);
            let (from, to, condition) = (Arc::clone(&back), Arc::clone(&front), condition.clone());
            tokio::spawn(async move {
                let mut room = [0; 1500];
                while let Ok(count) = from.recv(&mut room).await {
                    send(&to, &room[..count], client, &condition).await;
                }
            });
            slot.insert(back);
        }
        send(&backs[&client], &room[..count], server, &condition).await;
    }
}

async fn send(from: &Arc<UdpSocket>, bytes: &[u8], to: SocketAddr, link: &Receiver<Condition>) {
    let condition = *link.borrow();
    match condition {
        Condition::Clear => drop(from.send_to(bytes, to).await),
        Condition::Slow(delay) => {
            let (from, bytes) = (Arc::clone(from), bytes.to_vec());
            tokio::spawn(async move {
                sleep(delay).await;
                from.send_to(&bytes, to).await
            });
        }
        Condition::Cut => {}
    }
}
