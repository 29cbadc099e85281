//! The `bpf` system call. Only making a map and loading a program need privileges.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::assembler::Instruction;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const PROG_LOAD: u32 = 5;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const LINK_CREATE: u32 = 28;
const LINK_UPDATE: u32 = 29;

const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const LINK_TYPE_XDP: u32 = 6;
/// Without it, a driver refuses the program at an MTU of more than a page.
const XDP_HAS_FRAGS: u32 = 1 << 5;

/// An XSKMAP: the socket to which the program redirects each receive queue's frames.
pub struct SocketMap(OwnedFd);

/// A loaded XDP program.
pub struct Program(OwnedFd);

#[repr(C)]
struct ElementAttributes {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct ProgramAttributes {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_and_kernel_version: [u32; 5],
    flags: u32,
    name: [u8; 16],
    offload_interface: u32,
    attach_type: u32,
}

#[repr(C)]
struct InfoAttributes {
    object: u32,
    info_bytes: u32,
    info: u64,
}

impl SocketMap {
    pub fn new(queues: u32) -> io::Result<Self> {
        let (key_bytes, value_bytes) = (4, 4);
        // SAFETY: the attributes have no pointer, and the command makes a descriptor.
        unsafe { open(MAP_CREATE, [MAP_TYPE_XSKMAP, key_bytes, value_bytes, queues]) }.map(Self)
    }

    /// The socket need not be bound yet.
    pub fn insert(&self, queue: u32, socket: BorrowedFd) -> io::Result<()> {
        self.change(MAP_UPDATE_ELEM, &queue, Some(&number(socket)))
    }

    pub fn remove(&self, queue: u32) -> io::Result<()> {
        self.change(MAP_DELETE_ELEM, &queue, None)
    }

    fn change(&self, command: u32, key: &u32, value: Option<&u32>) -> io::Result<()> {
        let (key, value) = (address(key), value.map_or(0, |value| address(value)));
        let attributes = ElementAttributes { map: number(&self.0), padding: 0, key, value };
        // SAFETY: the kernel reads 4 bytes at each address, and both are borrowed for the call.
        unsafe { call(command, attributes) }.map(drop)
    }
}

impl AsFd for SocketMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Program {
    pub fn load(instructions: &[Instruction]) -> io::Result<Self> {
        let attributes = ProgramAttributes {
            kind: PROG_TYPE_XDP,
            instruction_count: instructions.len() as u32,
            instructions: address(instructions.as_ptr()),
            license: address(c"".as_ptr()),
            log_and_kernel_version: [0; 5],
            flags: XDP_HAS_FRAGS,
            name: *b"lookaside\0\0\0\0\0\0\0",
            offload_interface: 0,
            attach_type: ATTACH_TYPE_XDP,
        };
        // SAFETY: the kernel only reads the instructions and the string, and makes a descriptor.
        unsafe { open(PROG_LOAD, attributes) }.map(Self)
    }

    /// Returns a link, which keeps the program attached until its last descriptor is closed.
    /// It fails with `EBUSY` or `EEXIST` if the interface has a program.
    pub fn attach(&self, interface: u32) -> io::Result<OwnedFd> {
        // SAFETY: the attributes have no pointer, and the command makes a descriptor.
        unsafe { open(LINK_CREATE, [number(&self.0), interface, ATTACH_TYPE_XDP]) }
    }

    /// Takes the place of the link's program, with no gap between the two.
    pub fn replace_in(&self, link: BorrowedFd) -> io::Result<()> {
        // SAFETY: the attributes have no pointer.
        unsafe { call(LINK_UPDATE, [number(link), number(&self.0)]) }.map(drop)
    }
}

/// The index of the interface, if this descriptor is an XDP link.
pub fn interface_of_link(descriptor: BorrowedFd) -> Option<u32> {
    let mut info = [0_u32; 6];
    let attributes = InfoAttributes {
        object: number(descriptor),
        info_bytes: size_of_val(&info) as u32,
        info: address(info.as_mut_ptr()),
    };
    // SAFETY: the kernel writes no more than `info_bytes` to `info`. It follows no pointer in there,
    // since all are null.
    unsafe { call(OBJ_GET_INFO_BY_FD, attributes) }.ok()?;
    let [kind, _id, _program, _padding, interface, _] = info;
    (kind == LINK_TYPE_XDP).then_some(interface)
}

fn number(descriptor: impl AsFd) -> u32 {
    descriptor.as_fd().as_raw_fd() as u32
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// # Safety
/// `attributes` must be the start of the command's `union bpf_attr`, with valid pointers.
unsafe fn call<T>(command: u32, mut attributes: T) -> io::Result<RawFd> {
    // SAFETY: passed on to the caller. The kernel takes the fields that follow for zero.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
/// As for [`call`], and the command must return a new descriptor.
unsafe fn open<T>(command: u32, attributes: T) -> io::Result<OwnedFd> {
    // SAFETY: passed on to the caller.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)?)) }
}
