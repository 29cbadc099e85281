//! An Ethernet frame that carries one UDP datagram, with no IP options or extension headers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::checksum::Sum;
use crate::io::driver::Endpoint;

pub const ETHERNET_BYTES: usize = 14;
pub const IPV4_BYTES: usize = 20;
pub const IPV6_BYTES: usize = 40;
pub const UDP_BYTES: usize = 8;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const PROTOCOL_UDP: u8 = 17;
/// Version 4, and a header of five words.
pub const PLAIN_IPV4: u8 = 0x45;
/// The flag for more fragments, and the offset.
pub const FRAGMENT_BITS: u16 = 0x3fff;
const DONT_FRAGMENT: u16 = 0x4000;
const HOP_LIMIT: u8 = 64;

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub payload: &'a [u8],
}

/// The IP layer of a frame.
struct Packet<'a> {
    source: IpAddr,
    destination: IpAddr,
    /// Both, as the pseudo-header has them.
    addresses: &'a [u8],
    datagram: &'a [u8],
}

impl<'a> Frame<'a> {
    /// `None` if it is malformed or damaged, or if a reply would not go to a single other host.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (ethernet, rest) = bytes.split_first_chunk::<ETHERNET_BYTES>()?;
        let packet = match number(ethernet, 12) {
            ETHERTYPE_IPV4 => parse_ipv4(rest)?,
            ETHERTYPE_IPV6 => parse_ipv6(rest)?,
            _ => return None,
        };
        let (udp, payload) = packet.datagram.split_first_chunk::<UDP_BYTES>()?;
        let endpoint = |mac_at, ip, port_at| Endpoint {
            mac: field(ethernet, mac_at),
            address: SocketAddr::new(ip, number(udp, port_at)),
        };
        let (source, destination) =
            (endpoint(6, packet.source, 0), endpoint(0, packet.destination, 2));
        let is_sound = usize::from(number(udp, 4)) == packet.datagram.len()
            && is_intact(&packet, field(udp, 6))
            && can_be_answered(&source)
            && packet.source != packet.destination;
        is_sound.then_some(Self { source, destination, payload })
    }

    /// Returns its length, or `None` if it does not fit or its addresses are of two families.
    #[inline]
    pub fn write(&self, out: &mut [u8]) -> Option<usize> {
        let (source, destination) = (self.source.address, self.destination.address);
        let udp_bytes = u16::try_from(UDP_BYTES + self.payload.len()).ok()?;
        let (ethernet, rest) = out.split_first_chunk_mut::<ETHERNET_BYTES>()?;
        let (ethertype, ip_bytes, addresses) = match (source.ip(), destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (ETHERTYPE_IPV4, IPV4_BYTES, write_ipv4(rest, from, to, udp_bytes)?)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                (ETHERTYPE_IPV6, IPV6_BYTES, write_ipv6(rest, from, to, udp_bytes)?)
            }
            _ => return None,
        };
        let pseudo_header = pseudo_header(addresses, udp_bytes);
        ethernet[..6].copy_from_slice(&self.destination.mac);
        ethernet[6..12].copy_from_slice(&self.source.mac);
        ethernet[12..].copy_from_slice(&ethertype.to_be_bytes());

        let datagram = rest.get_mut(ip_bytes..ip_bytes + usize::from(udp_bytes))?;
        let mut udp = [source.port(), destination.port(), udp_bytes, 0].map(u16::to_be_bytes);
        udp[3] = match pseudo_header.with(udp.as_flattened()).with(self.payload).checksum() {
            // Zero would mean that there is no checksum.
            [0, 0] => [0xff; 2],
            checksum => checksum,
        };
        datagram[..UDP_BYTES].copy_from_slice(udp.as_flattened());
        datagram[UDP_BYTES..].copy_from_slice(self.payload);
        Some(ETHERNET_BYTES + ip_bytes + datagram.len())
    }
}

/// The payload and any padding of a frame that has not been checked, which is good enough to prefetch by.
#[inline]
pub fn guess_payload(bytes: &[u8]) -> Option<&[u8]> {
    let is_ipv4 = number(bytes.first_chunk::<ETHERNET_BYTES>()?, 12) == ETHERTYPE_IPV4;
    bytes.get(ETHERNET_BYTES + if is_ipv4 { IPV4_BYTES } else { IPV6_BYTES } + UDP_BYTES..)
}

#[inline]
fn parse_ipv4(bytes: &[u8]) -> Option<Packet<'_>> {
    let header = bytes.first_chunk::<IPV4_BYTES>()?;
    let is_plain_udp = header[0] == PLAIN_IPV4
        && number(header, 6) & FRAGMENT_BITS == 0
        && header[9] == PROTOCOL_UDP;
    (is_plain_udp && Sum::default().with(header).is_right()).then_some(Packet {
        source: field::<4>(header, 12).into(),
        destination: field::<4>(header, 16).into(),
        addresses: &header[12..],
        datagram: bytes.get(IPV4_BYTES..usize::from(number(header, 2)))?,
    })
}

#[inline]
fn parse_ipv6(bytes: &[u8]) -> Option<Packet<'_>> {
    let (header, rest) = bytes.split_first_chunk::<IPV6_BYTES>()?;
    (header[0] >> 4 == 6 && header[6] == PROTOCOL_UDP).then_some(Packet {
        source: field::<16>(header, 8).into(),
        destination: field::<16>(header, 24).into(),
        addresses: &header[8..],
        datagram: rest.get(..usize::from(number(header, 4)))?,
    })
}

/// Returns the header's two addresses.
#[inline]
fn write_ipv4(out: &mut [u8], from: Ipv4Addr, to: Ipv4Addr, udp_bytes: u16) -> Option<&[u8]> {
    let mut header = [0; IPV4_BYTES];
    (header[0], header[8], header[9]) = (PLAIN_IPV4, HOP_LIMIT, PROTOCOL_UDP);
    header[2..4].copy_from_slice(&udp_bytes.checked_add(IPV4_BYTES as u16)?.to_be_bytes());
    // A packet that is never fragmented needs no id.
    header[6..8].copy_from_slice(&DONT_FRAGMENT.to_be_bytes());
    header[12..16].copy_from_slice(&from.octets());
    header[16..].copy_from_slice(&to.octets());
    [header[10], header[11]] = Sum::default().with(&header).checksum();
    *out.first_chunk_mut()? = header;
    out.get(12..IPV4_BYTES)
}

/// Returns the header's two addresses.
#[inline]
fn write_ipv6(out: &mut [u8], from: Ipv6Addr, to: Ipv6Addr, udp_bytes: u16) -> Option<&[u8]> {
    let header = out.first_chunk_mut::<IPV6_BYTES>()?;
    let [high, low] = udp_bytes.to_be_bytes();
    header[..8].copy_from_slice(&[6 << 4, 0, 0, 0, high, low, PROTOCOL_UDP, HOP_LIMIT]);
    header[8..24].copy_from_slice(&from.octets());
    header[24..].copy_from_slice(&to.octets());
    Some(&header[8..])
}

#[inline]
fn is_intact(packet: &Packet, checksum: [u8; 2]) -> bool {
    if checksum == [0; 2] {
        return packet.source.is_ipv4();
    }
    let pseudo_header = pseudo_header(packet.addresses, packet.datagram.len() as u16);
    // A sender on this host leaves the rest of the sum to its card, and veth and virtio never add it.
    checksum == pseudo_header.folded() || pseudo_header.with(packet.datagram).is_right()
}

#[inline]
fn pseudo_header(addresses: &[u8], udp_bytes: u16) -> Sum {
    let [high, low] = udp_bytes.to_be_bytes();
    Sum::default().with(addresses).with(&[0, PROTOCOL_UDP, high, low])
}

#[inline]
fn can_be_answered(source: &Endpoint) -> bool {
    let (ip, is_group_mac) = (source.address.ip(), source.mac[0] & 1 == 1);
    let is_martian =
        ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST;
    !is_group_mac && !is_martian && source.address.port() != 0
}

/// `header` has a fixed size, and `at` is a constant within it.
#[inline]
fn field<const BYTES: usize>(header: &[u8], at: usize) -> [u8; BYTES] {
    std::array::from_fn(|index| header[at + index])
}

#[inline]
fn number(header: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}
