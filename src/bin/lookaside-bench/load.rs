//! One measurement: client threads, and the server's CPU time around them.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU16;
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result};
use clap::Args;
use socket2::{Domain, Socket, Type};

use crate::client::{Client, RouterStats};
use crate::control::Control;
use crate::report::Report;
use crate::workload::Workload;

const UDP_BUFFER_BYTES: usize = 4 << 20;

#[derive(Args)]
pub struct Target {
    /// The server's TCP address
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:11211")]
    pub server: String,
    /// Its first UDP port [default: its TCP port]
    #[arg(long, value_name = "PORT")]
    pub udp_port: Option<u16>,
    /// How many consecutive UDP ports to use
    #[arg(long, value_name = "COUNT", default_value = "1")]
    pub udp_ports: NonZeroU16,
}

pub fn measure(target: &Target, workload: &Workload, duration: Duration) -> Result<Report> {
    let mut control = Control::connect(&target.server)?;
    let threads = workload.threads.get();
    let mut sockets: Vec<Vec<Socket>> = (0..threads).map(|_| Vec::new()).collect();
    for number in 0..workload.connections.get() {
        let socket = connect(target, workload.udp, number);
        sockets[number % threads]
            .push(socket.with_context(|| format!("cannot open connection {}", number + 1))?);
    }

    let cpu_before = control.cpu_seconds();
    let stats = thread::scope(|scope| {
        let spawn = |sockets| scope.spawn(move || Client::run(sockets, workload, duration));
        let clients: Vec<_> = sockets.into_iter().map(spawn).collect();
        clients.into_iter().try_fold(RouterStats::new(), |total, client| {
            total.merge(client.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?)
        })
    })?;
    let cpu_seconds = control.cpu_seconds().zip(cpu_before).map(|(after, before)| after - before);
    Report::new(&stats, cpu_seconds)
}

fn connect(target: &Target, udp: bool, number: usize) -> Result<Socket> {
    if !udp {
        let stream = std::net::TcpStream::connect(&target.server)?;
        stream.set_nodelay(true)?;
        return Ok(stream.into());
    }
    let tcp = target.server.to_socket_addrs()?.next().context("the name has no address")?;
    let step = (number % usize::from(target.udp_ports.get())) as u16;
    let port = target
        .udp_port
        .unwrap_or(tcp.port())
        .checked_add(step)
        .context("there is no such UDP port")?;
    let socket = Socket::new(Domain::for_address(tcp), Type::DGRAM, None)?;
    socket.set_recv_buffer_size(UDP_BUFFER_BYTES)?;
    socket.connect(&SocketAddr::new(tcp.ip(), port).into())?;
    Ok(socket)
}
