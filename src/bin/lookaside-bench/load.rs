//! One measurement: client threads, and the server's CPU time around them.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use socket2::{Domain, Socket, Type};

use crate::client::{Client, Link, RouterStats};
use crate::control::{self, Control};
use crate::report::Report;
use crate::tls::Connector;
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
    /// With --udp and one thread, send and receive on this interface by AF_XDP; needs root
    #[arg(long, value_name = "INTERFACE", requires = "udp")]
    pub xdp: Option<String>,
    /// With --tls, trust the certificates in this PEM file [default: the system's]
    #[arg(long, value_name = "FILE", requires = "tls")]
    pub tls_ca: Option<PathBuf>,
    /// Expect the replies of `null --fixed-reply`, which all have the same key
    #[arg(long)]
    pub fixed_reply: bool,
}

impl Target {
    /// Also refuses a workload that this server cannot answer.
    fn connector(&self, workload: &Workload) -> Result<Option<Connector>> {
        ensure!(
            !self.fixed_reply || workload.suits_fixed_reply(),
            "--fixed-reply needs only text gets, of values of one size, without TLS"
        );
        // A reply may come by any of the interface's queues.
        ensure!(self.xdp.is_none() || workload.threads.get() == 1, "--xdp needs one thread");
        workload.tls.then(|| Connector::new(&self.server, self.tls_ca.as_deref())).transpose()
    }
}

/// Stores every key of the workload.
pub fn preload(target: &Target, workload: &Workload, progress: &ProgressBar) -> Result<()> {
    let tls = target.connector(workload)?;
    Control::connect_with(&target.server, tls.as_ref())?.preload(workload, progress)
}

pub fn measure(target: &Target, workload: &Workload, duration: Duration) -> Result<Report> {
    let tls = target.connector(workload)?;
    let mut control = Control::connect_with(&target.server, tls.as_ref())?;
    let threads = workload.threads.get();
    let mut links: Vec<Vec<Link>> = (0..threads).map(|_| Vec::new()).collect();
    for number in 0..workload.connections.get() {
        let link =
            if workload.udp { connect_udp(target, number) } else { connect(target, tls.as_ref()) };
        links[number % threads]
            .push(link.with_context(|| format!("cannot open connection {}", number + 1))?);
    }

    let cpu_before = control.cpu_seconds();
    let stats = thread::scope(|scope| {
        let spawn = |links| {
            scope.spawn(move || {
                Client::run(links, workload, target.fixed_reply, target.xdp.as_deref(), duration)
            })
        };
        let clients: Vec<_> = links.into_iter().map(spawn).collect();
        clients.into_iter().try_fold(RouterStats::new(), |total, client| {
            total.merge(client.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?)
        })
    })?;
    let cpu_seconds = control.cpu_seconds().zip(cpu_before).map(|(after, before)| after - before);
    Report::new(&stats, cpu_seconds)
}

fn connect(target: &Target, tls: Option<&Connector>) -> Result<Link> {
    let mut stream = control::connect_tcp(&target.server)?;
    let tls = tls.map(|tls| tls.handshake(&mut stream)).transpose()?;
    Ok(Link { socket: stream.into(), tls })
}

fn connect_udp(target: &Target, number: usize) -> Result<Link> {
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
    Ok(Link { socket, tls: None })
}
