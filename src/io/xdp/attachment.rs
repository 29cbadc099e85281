//! A process's hold on an interface: its program, the link that attaches that, and its sockets.
//!
//! An interface has one program, and a queue has one socket. So in a takeover the successor inherits
//! the link, and binds its own sockets and swaps in its own program once the predecessor has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use socket2::Socket;

use super::bpf::{self, Program, SocketMap};
use super::cidr::Cidr;
use super::error::XdpError;
use super::frame::{IPV4_BYTES, IPV6_BYTES, UDP_BYTES};
use super::interface::Interface;
use super::program::{self, Filter};
use super::queue::{FrameCounts, XdpQueue};
use super::socket::{SocketHandle, XdpSocket};
use crate::io::driver::DATAGRAM_BYTES;

/// The kernel serves any further queues.
pub const MAX_QUEUES: u32 = 256;
/// The kernel frees a dead process's link and queues in the background.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
/// A predecessor keeps its queues until all its memory has been unmapped.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(600);
const BACKOFF: Duration = Duration::from_millis(10);

/// AF_XDP on one interface. Nothing of it outlasts the process, unless a successor has the link.
pub struct Xdp {
    name: String,
    interface: u32,
    program: Program,
    /// Not a socket, but it travels with them in a takeover.
    link: Socket,
    /// By queue.
    sockets: Vec<(Arc<SocketHandle>, Arc<CachePadded<FrameCounts>>)>,
    unclaimed: Mutex<Vec<XdpQueue>>,
    mode: OnceLock<XdpMode>,
}

/// How frames reach the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    ZeroCopy,
    Copy,
    /// The kernel's sockets serve until a predecessor has left the queues.
    Waiting,
    /// The kernel's sockets serve, because the queues could not be had after a takeover.
    Failed,
}

/// The frames of all queues, since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameTotals {
    pub received: u64,
    pub sent: u64,
    pub dropped: u64,
}

impl Xdp {
    /// Serves those of `addresses` that are on the interface, to `senders` or else to their own
    /// subnets. If it finds the interface's link in `inherited`, [`Self::succeed`] must follow.
    pub fn open(
        name: &str,
        addresses: &[SocketAddr],
        senders: &[Cidr],
        inherited: &mut Vec<Socket>,
    ) -> Result<Self, XdpError> {
        let interface = Interface::find(name)?;
        let filter = filter(&interface, addresses, senders)?;
        let queue_count = interface.queues.min(MAX_QUEUES);
        let map = Arc::new(SocketMap::new(queue_count).map_err(XdpError::system("make a map"))?);
        let instructions = program::compile(&filter, map.as_fd()).ok_or(XdpError::TooLong)?;
        let program = Program::load(&instructions).map_err(XdpError::system("load a program"))?;
        let (mut sockets, mut queues) = (Vec::new(), Vec::new());
        for number in 0..queue_count {
            let socket = XdpSocket::new().map_err(XdpError::system("make an AF_XDP socket"))?;
            let counts = Arc::default();
            sockets.push((Arc::clone(&socket.handle), Arc::clone(&counts)));
            queues.push(XdpQueue::new(number, socket, Arc::clone(&map), counts));
        }
        let is_link = |it: &Socket| bpf::interface_of_link(it.as_fd()) == Some(interface.index);
        let found = inherited.iter().position(is_link);
        let link = match found {
            Some(index) => inherited.remove(index),
            None => attach(&program, interface.index)?,
        };
        let xdp = Self {
            name: name.into(),
            interface: interface.index,
            program,
            link,
            sockets,
            unclaimed: Mutex::new(queues),
            mode: OnceLock::new(),
        };
        if found.is_none() {
            let mode = xdp.bind(RELEASE_TIMEOUT)?;
            xdp.mode.get_or_init(|| mode);
        }
        Ok(xdp)
    }

    /// Ends [`XdpMode::Waiting`]. It blocks until the predecessor has gone, and needs no privileges.
    pub fn succeed(&self) -> Result<(), XdpError> {
        let outcome = self.bind(PREDECESSOR_TIMEOUT).and_then(|mode| {
            let replaced = self.program.replace_in(self.link.as_fd());
            replaced.map(|()| mode).map_err(XdpError::system("replace the old process's program"))
        });
        self.mode.get_or_init(|| *outcome.as_ref().unwrap_or(&XdpMode::Failed));
        outcome.map(drop)
    }

    /// The queues are dealt to the cores in turn, so a core may get several or none.
    pub fn take_queues(&self, core: usize, cores: usize) -> Vec<XdpQueue> {
        let is_its_own = |queue: &mut XdpQueue| queue.number() as usize % cores == core;
        self.unclaimed.lock().extract_if(.., is_its_own).collect()
    }

    /// For a successor.
    pub fn link(&self) -> &Socket {
        &self.link
    }

    pub fn mode(&self) -> XdpMode {
        self.mode.get().copied().unwrap_or(XdpMode::Waiting)
    }

    pub fn totals(&self) -> FrameTotals {
        let mut totals = FrameTotals::default();
        for (socket, counts) in &self.sockets {
            totals.received += counts.received.load(Relaxed);
            totals.sent += counts.sent.load(Relaxed);
            totals.dropped += counts.dropped.load(Relaxed) + socket.overflows();
        }
        totals
    }

    fn bind(&self, timeout: Duration) -> Result<XdpMode, XdpError> {
        let mut mode = XdpMode::ZeroCopy;
        for (queue, (socket, _)) in (0..).zip(&self.sockets) {
            match retry_while_busy(timeout, || socket.bind(self.interface, queue)) {
                Ok(true) => {}
                Ok(false) => mode = XdpMode::Copy,
                Err(error) if is_busy(&error) => return Err(XdpError::OtherSocket(queue)),
                Err(error) => return Err(XdpError::system("bind an AF_XDP socket")(error)),
            }
        }
        Ok(mode)
    }
}

impl fmt::Display for Xdp {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (name, queues) = (&self.name, self.sockets.len());
        let plural = if queues == 1 { "" } else { "s" };
        write!(formatter, "{name}, {queues} queue{plural}, {}", self.mode())
    }
}

impl fmt::Display for XdpMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
            Self::Waiting => "waiting",
            Self::Failed => "failed",
        })
    }
}

fn filter(
    interface: &Interface,
    addresses: &[SocketAddr],
    senders: &[Cidr],
) -> Result<Filter, XdpError> {
    let (mut ports, mut subnets) = (BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
    for subnet in &interface.addresses {
        let covers = |ip: IpAddr| {
            ip == subnet.address
                || (ip.is_unspecified() && ip.is_ipv4() == subnet.address.is_ipv4())
        };
        let served = addresses.iter().filter(|address| covers(address.ip()));
        let served = BTreeSet::from_iter(served.map(SocketAddr::port));
        if !served.is_empty() {
            ports.insert(subnet.address, served);
            subnets.push(*subnet);
        }
    }
    if ports.is_empty() {
        return Err(XdpError::NoAddress);
    }
    let senders = if senders.is_empty() { subnets } else { senders.into() };
    ports.retain(|ip, _| senders.iter().any(|network| network.address.is_ipv4() == ip.is_ipv4()));
    let ip_bytes = ports.keys().map(|ip| if ip.is_ipv4() { IPV4_BYTES } else { IPV6_BYTES }).max();
    let needed = ip_bytes.ok_or(XdpError::NoSenders)? + UDP_BYTES + DATAGRAM_BYTES;
    if interface.mtu < needed {
        return Err(XdpError::SmallMtu { mtu: interface.mtu, needed });
    }
    Ok(Filter { mac: interface.mac, ports, senders })
}

fn attach(program: &Program, interface: u32) -> Result<Socket, XdpError> {
    match retry_while_busy(RELEASE_TIMEOUT, || program.attach(interface)) {
        Ok(link) => Ok(link.into()),
        Err(error) if is_busy(&error) => Err(XdpError::OtherProgram),
        Err(error) => Err(XdpError::system("attach a program")(error)),
    }
}

fn retry_while_busy<T>(timeout: Duration, take: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match take() {
            Err(error) if is_busy(&error) && start.elapsed() < timeout => thread::sleep(BACKOFF),
            result => return result,
        }
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}
