//! A server that stores nothing. It has lookaside's drivers, and answers each get with a value that
//! the load generator expects, so its cost is that of the kernel and the wire format alone.

mod responder;
mod service;

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::num::NonZeroUsize;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lookaside::io::xdp::Xdp;
use lookaside::io::{CoreSpec, DriverSizes, Waker, launch};
use socket2::Socket;

use crate::workload::Workload;
use responder::Responder;
use service::Null;

const MAX_FIXED_REPLY_BYTES: usize = 1 << 30;

#[derive(Args)]
pub struct Options {
    /// Where to listen, by TCP and UDP
    #[arg(short, long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:11211")]
    listen: SocketAddr,
    /// Serve UDP on this interface by AF_XDP, to its own subnet; needs root
    #[arg(long, value_name = "INTERFACE")]
    xdp: Option<String>,
    /// Length of the values to answer with
    #[arg(long, default_value = "32")]
    value_bytes: u32,
    /// Parse no gets, but answer each line with the same reply; for `run --fixed-reply`
    #[arg(long)]
    fixed_reply: bool,
    /// Length of the key in the fixed reply
    #[arg(long, default_value = "20", requires = "fixed_reply")]
    key_bytes: usize,
    /// Values in the fixed reply
    #[arg(long, default_value = "1", requires = "fixed_reply")]
    multiget: NonZeroUsize,
}

impl Options {
    fn responder(&self) -> Result<Responder> {
        let &Self { value_bytes, key_bytes, multiget, .. } = self;
        let workload = Workload { value_bytes, key_bytes, multiget, ..Workload::default() };
        workload.check()?;
        if !self.fixed_reply {
            return Ok(Responder::parsing(&workload));
        }
        let bytes = multiget.get().saturating_mul(key_bytes + value_bytes as usize);
        ensure!(bytes <= MAX_FIXED_REPLY_BYTES, "a fixed reply can be at most 1 GiB");
        Ok(Responder::fixed(&workload))
    }
}

pub fn serve(options: &Options) -> Result<()> {
    let (address, responder) = (options.listen, options.responder()?);
    let listener = Socket::from(
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?,
    );
    listener.set_tcp_nodelay(true)?;
    let port =
        UdpSocket::bind(address).with_context(|| format!("cannot listen on UDP {address}"))?;
    let open = |interface: &String| {
        Xdp::open(interface, &[port.local_addr()?], &[], &mut Vec::new())
            .with_context(|| format!("cannot use --xdp {interface}"))
    };
    let xdp = options.xdp.as_ref().map(open).transpose()?;
    let core = CoreSpec {
        xdp_queues: xdp.as_ref().map(|xdp| xdp.take_queues(0, 1)).unwrap_or_default(),
        may_use_tls: false,
        sizes: DriverSizes::FULL,
        cpu: None,
        waker: Waker::new()?,
        make_service: Box::new(move |driver| {
            driver.listen(listener)?;
            driver.attach_port(port.into())?;
            driver.set_redirecting(true);
            Ok(Box::new(Null::new(responder)))
        }),
    };
    let launched = launch(vec![core], None)?;
    let bypass = xdp.as_ref().map(|xdp| format!("; xdp: {xdp}")).unwrap_or_default();
    eprintln!("lookaside-bench: null server on {address}; driver: {}{bypass}", launched.driver);
    loop {
        thread::park();
    }
}
