//! What the kernel says about a network interface.

#![allow(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::{io, mem};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use socket2::{Domain, Socket, Type};

use super::cidr::Cidr;
use super::error::XdpError;

const ETHTOOL_GET_CHANNELS: u32 = 0x3c;

/// An Ethernet interface, as it was when it was looked up.
pub struct Interface {
    pub index: u32,
    pub mac: [u8; 6],
    pub mtu: usize,
    /// How many queues both receive and send. An AF_XDP socket sends on the queue that it receives from.
    pub queues: u32,
    /// Each with the prefix of its subnet.
    pub addresses: Vec<Cidr>,
}

/// The kernel's `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    limits: [u32; 4],
    receiving: u32,
    sending: u32,
    other: u32,
    combined: u32,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self, XdpError> {
        let all = getifaddrs().map_err(XdpError::system("list the interfaces"))?;
        // An address may have a label, such as `eth0:1`.
        let entries = Vec::from_iter(
            all.filter(|entry| entry.interface_name.split(':').next() == Some(name)),
        );
        if entries.is_empty() {
            return Err(XdpError::NoInterface);
        }
        let link = entries.iter().find_map(|entry| entry.address.as_ref()?.as_link_addr());
        let link = link.filter(|link| link.hatype() == libc::ARPHRD_ETHER);
        let link = link.ok_or(XdpError::NotEthernet)?;
        Ok(Self {
            index: link.ifindex() as u32,
            mac: link.addr().ok_or(XdpError::NotEthernet)?,
            mtu: mtu(name).map_err(XdpError::system("read its MTU"))?,
            queues: queues(name).map_err(XdpError::system("count its queues"))?,
            addresses: entries.iter().filter_map(subnet).collect(),
        })
    }
}

fn subnet(entry: &InterfaceAddress) -> Option<Cidr> {
    let (address, mask) = (entry.address?, entry.netmask?);
    let (address, prefix_bits): (IpAddr, _) = match address.as_sockaddr_in() {
        Some(ipv4) => (ipv4.ip().into(), mask.as_sockaddr_in()?.ip().to_bits().count_ones()),
        None => (
            address.as_sockaddr_in6()?.ip().into(),
            mask.as_sockaddr_in6()?.ip().to_bits().count_ones(),
        ),
    };
    Some(Cidr { address, prefix_bits })
}

fn mtu(name: &str) -> io::Result<usize> {
    // SAFETY: this request follows no pointer, and sets that field of the union.
    unsafe { Ok(ask(name, libc::SIOCGIFMTU, std::ptr::null_mut())?.ifr_ifru.ifru_mtu as usize) }
}

fn queues(name: &str) -> io::Result<u32> {
    let mut channels = Channels { command: ETHTOOL_GET_CHANNELS, ..Channels::default() };
    // SAFETY: this command fills in a `struct ethtool_channels`.
    match unsafe { ask(name, libc::SIOCETHTOOL, (&raw mut channels).cast()) } {
        Ok(_) => Ok((channels.combined + channels.receiving.min(channels.sending)).max(1)),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(1),
        Err(error) => Err(error),
    }
}

/// # Safety
/// `data` must point to what the request reads and writes, if it has any.
unsafe fn ask(
    name: &str,
    request: libc::c_ulong,
    data: *mut libc::c_char,
) -> io::Result<libc::ifreq> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: it is plain integers and raw pointers.
    let mut question: libc::ifreq = unsafe { mem::zeroed() };
    for (slot, byte) in question.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    question.ifr_ifru.ifru_data = data;
    // SAFETY: the request takes a `struct ifreq`, and the caller vouches for `data`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw mut question) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(question),
    }
}
