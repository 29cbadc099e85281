//! The load generator's UDP sockets, served by AF_XDP.
//!
//! A socket's first request goes through the kernel, which finds the next hop. Its reply comes by
//! AF_XDP, and shows the way for the later requests.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lookaside::io::xdp::{Cidr, Xdp, XdpDriver};
use lookaside::io::{self, DATAGRAM_BYTES, Driver, Ingress, StreamId};
use socket2::{SockAddr, Socket};

/// Stands in for the streams of connected UDP sockets, which it numbers in their order.
pub struct Flows {
    /// The program stays attached for as long as this lives.
    xdp: Xdp,
    flows: Vec<Flow>,
    /// Each socket's place in `flows`, by its own port.
    by_port: Vec<u16>,
}

struct Flow {
    way: Ingress,
    server: SocketAddr,
}

impl Flows {
    /// Also returns the calling thread's driver, which has all the interface's queues.
    pub fn open(interface: &str, sockets: Vec<Socket>) -> Result<(Self, Box<dyn Driver>)> {
        let (mut below, mut by_port) = (io::open_driver()?, vec![0; 1 << u16::BITS]);
        let (mut flows, mut own_addresses, mut servers) = (Vec::new(), Vec::new(), Vec::new());
        let of_ip = |address: SockAddr| address.as_socket().context("a socket has no IP address");
        for socket in sockets {
            let (own, server) = (of_ip(socket.local_addr()?)?, of_ip(socket.peer_addr()?)?);
            by_port[usize::from(own.port())] = flows.len() as u16;
            flows.push(Flow { way: Ingress::Port(below.attach_port(socket)?), server });
            own_addresses.push(own);
            servers.push(Cidr::host(server.ip()));
        }
        servers.dedup();
        let xdp = Xdp::open(interface, &own_addresses, &servers, &mut Vec::new())
            .with_context(|| format!("cannot use --xdp {interface}"))?;
        let mut driver: Box<dyn Driver> = Box::new(XdpDriver::over(below, xdp.take_queues(0, 1))?);
        driver.set_redirecting(true);
        Ok((Self { xdp, flows, by_port }, driver))
    }

    #[inline]
    pub fn send(&self, stream: StreamId, request: Vec<u8>, driver: &mut dyn Driver) -> Result<()> {
        ensure!(
            request.len() <= DATAGRAM_BYTES,
            "with --xdp, a round trip's requests must fit in {DATAGRAM_BYTES} bytes"
        );
        let flow = &self.flows[stream.0];
        driver.send_datagram(flow.way, flow.server, request);
        Ok(())
    }

    /// Returns the socket that a reply is for, whose requests take the same way from now on.
    #[inline]
    pub fn on_reply(&mut self, ingress: Ingress) -> StreamId {
        let index = match ingress {
            Ingress::Port(port) => port.0,
            Ingress::Queue(path) => self.by_port[usize::from(path.local.address.port())].into(),
        };
        self.flows[index].way = ingress;
        StreamId(index)
    }

    /// Fails if the run has measured only the kernel's sockets.
    pub fn check(&self) -> Result<()> {
        ensure!(self.xdp.totals().received > 0, "no reply came by AF_XDP");
        Ok(())
    }
}
