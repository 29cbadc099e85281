//! The XDP program. It redirects a frame only if every check holds, and passes all others to the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use super::assembler::Operand::{self, Constant};
use super::assembler::Test::{Above, AtMost, Below, Differs};
use super::assembler::Width::{self, Bits8, Bits16, Bits32};
use super::assembler::{Assembler, Instruction, Label, Register};
use super::cidr::Cidr;
use super::frame::{
    ETHERNET_BYTES, ETHERTYPE_IPV4, ETHERTYPE_IPV6, FRAGMENT_BITS, IPV4_BYTES, IPV6_BYTES,
    PLAIN_IPV4, PROTOCOL_UDP, UDP_BYTES,
};
use super::socket::MAX_FRAME_BYTES;

const XDP_PASS: u32 = 2;
const HELPER_REDIRECT_MAP: u32 = 51;
const HELPER_XDP_GET_BUFF_LEN: u32 = 188;
/// Offsets in the kernel's `struct xdp_md`.
const CONTEXT_DATA: usize = 0;
const CONTEXT_DATA_END: usize = 4;
const CONTEXT_QUEUE: usize = 16;

const RESULT: Register = Register(0);
const ARGUMENTS: [Register; 3] = [Register(1), Register(2), Register(3)];
const SCRATCH: Register = Register(4);
/// A length or a port, which several instructions look at.
const NUMBER: Register = Register(5);
const CONTEXT: Register = Register(6);
const FRAME_BYTES: Register = Register(7);
const DATA: Register = Register(8);
const DATA_END: Register = Register(9);

/// The frames that are this process's.
pub struct Filter {
    pub mac: [u8; 6],
    /// The UDP ports of each address.
    pub ports: BTreeMap<IpAddr, BTreeSet<u16>>,
    /// It has a network of the family of each address.
    pub senders: Vec<Cidr>,
}

struct Writer<'a> {
    code: Assembler,
    filter: &'a Filter,
    pass: Label,
    redirect: Label,
}

/// `sockets` is the XSKMAP. Returns `None` if the filter is too long for a program.
pub fn compile(filter: &Filter, sockets: BorrowedFd) -> Option<Vec<Instruction>> {
    let mut code = Assembler::default();
    let (pass, redirect) = (code.label(), code.label());
    let mut writer = Writer { code, filter, pass, redirect };
    writer.check_ethernet();
    for is_ipv4 in [true, false] {
        if filter.ports.keys().any(|address| address.is_ipv4() == is_ipv4) {
            writer.check_family(is_ipv4);
        }
    }
    let mut code = writer.code;
    code.place(pass);
    code.set(RESULT, Constant(XDP_PASS));
    code.exit();

    code.place(redirect);
    let [map, key, action_without_socket] = ARGUMENTS;
    code.set_to_map(map, sockets);
    code.load(key, Bits32, CONTEXT, CONTEXT_QUEUE);
    code.set(action_without_socket, Constant(XDP_PASS));
    code.call(HELPER_REDIRECT_MAP);
    code.exit();
    code.finish()
}

impl Writer<'_> {
    fn check_ethernet(&mut self) {
        self.code.set(CONTEXT, Operand::Register(ARGUMENTS[0]));
        self.code.call(HELPER_XDP_GET_BUFF_LEN);
        self.code.set(FRAME_BYTES, Operand::Register(RESULT));
        self.code.jump_if(FRAME_BYTES, Above, Constant(MAX_FRAME_BYTES as u32), self.pass);
        self.code.load(DATA, Bits32, CONTEXT, CONTEXT_DATA);
        self.code.load(DATA_END, Bits32, CONTEXT, CONTEXT_DATA_END);
        self.require_bytes(ETHERNET_BYTES);
        let mac = self.filter.mac;
        for (index, &pair) in mac.as_chunks().0.iter().enumerate() {
            self.require(Bits16, 2 * index, !0, u16::from_be_bytes(pair).into(), self.pass);
        }
    }

    /// Goes on to the next instruction only with a frame of another EtherType.
    fn check_family(&mut self, is_ipv4: bool) {
        const IP: usize = ETHERNET_BYTES;
        let (other_family, pass) = (self.code.label(), self.pass);
        let (ethertype, udp, source, destination) = if is_ipv4 {
            (ETHERTYPE_IPV4, IP + IPV4_BYTES, IP + 12, IP + 16)
        } else {
            (ETHERTYPE_IPV6, IP + IPV6_BYTES, IP + 8, IP + 24)
        };
        self.require(Bits16, 12, !0, ethertype.into(), other_family);
        self.require_bytes(udp + UDP_BYTES);
        if is_ipv4 {
            self.require(Bits8, IP, !0, PLAIN_IPV4.into(), pass);
            self.require(Bits16, IP + 6, FRAGMENT_BITS.into(), 0, pass);
            self.require(Bits8, IP + 9, !0, PROTOCOL_UDP.into(), pass);
            self.check_lengths(udp, IP + 2, IP);
        } else {
            self.require(Bits8, IP, 0xf0, 6 << 4, pass);
            self.require(Bits8, IP + 6, !0, PROTOCOL_UDP.into(), pass);
            self.check_lengths(udp, IP + 4, udp);
        }
        self.check_sender(is_ipv4, source);
        self.check_destination(is_ipv4, destination, udp + 2);
        self.code.place(other_family);
    }

    /// UDP and IP must agree on where the datagram ends, and that must be within the frame.
    fn check_lengths(&mut self, udp: usize, ip_length: usize, ip_length_counts_from: usize) {
        self.code.load_number(NUMBER, Bits16, DATA, udp + 4);
        self.code.jump_if(NUMBER, Below, Constant(UDP_BYTES as u32), self.pass);
        self.code.add(NUMBER, udp);
        self.code.jump_if(NUMBER, Above, Operand::Register(FRAME_BYTES), self.pass);
        self.code.load_number(SCRATCH, Bits16, DATA, ip_length);
        self.code.add(SCRATCH, ip_length_counts_from);
        self.code.jump_if(NUMBER, Differs, Operand::Register(SCRATCH), self.pass);
    }

    fn check_sender(&mut self, is_ipv4: bool, source: usize) {
        let (allowed, senders) = (self.code.label(), &self.filter.senders);
        for &network in senders.iter().filter(|network| network.address.is_ipv4() == is_ipv4) {
            let next = self.code.label();
            self.require_network(source, network, next);
            self.code.jump(allowed);
            self.code.place(next);
        }
        self.code.jump(self.pass);
        self.code.place(allowed);
    }

    fn check_destination(&mut self, is_ipv4: bool, destination: usize, port: usize) {
        self.code.load_number(NUMBER, Bits16, DATA, port);
        let addresses = self.filter.ports.iter();
        for (&address, ports) in addresses.filter(|(address, _)| address.is_ipv4() == is_ipv4) {
            let next = self.code.label();
            self.require_network(destination, Cidr::host(address), next);
            // The runs of ports are in ascending order.
            let ports = Vec::from_iter(ports.iter().map(|&port| u32::from(port)));
            for run in ports.chunk_by(|port, following| port + 1 == *following) {
                self.code.jump_if(NUMBER, Below, Constant(run[0]), self.pass);
                self.code.jump_if(NUMBER, AtMost, Constant(run[run.len() - 1]), self.redirect);
            }
            self.code.place(next);
        }
        self.code.jump(self.pass);
    }

    /// The verifier allows no load from the frame before this check.
    fn require_bytes(&mut self, count: usize) {
        self.code.set(SCRATCH, Operand::Register(DATA));
        self.code.add(SCRATCH, count);
        self.code.jump_if(SCRATCH, Above, Operand::Register(DATA_END), self.pass);
    }

    /// Even a word with an empty mask is tested, because the verifier refuses code that no jump reaches.
    fn require_network(&mut self, offset: usize, network: Cidr, otherwise: Label) {
        for (index, (mask, value)) in network.words().enumerate() {
            self.require(Bits32, offset + 4 * index, mask, value, otherwise);
        }
    }

    fn require(&mut self, width: Width, offset: usize, mask: u32, value: u32, otherwise: Label) {
        self.code.load_number(SCRATCH, width, DATA, offset);
        if mask != !0 {
            self.code.mask(SCRATCH, mask);
        }
        self.code.jump_if(SCRATCH, Differs, Constant(value), otherwise);
    }
}
