//! The header, and what its opcode means.

pub const HEADER_BYTES: usize = 24;
pub const REQUEST_MAGIC: u8 = 0x80;
pub const REPLY_MAGIC: u8 = 0x81;
/// The one ordinary opcode that needs no login.
pub const VERSION: u8 = 0x0b;
/// SASL's opcodes, which are known only before a login.
pub const LIST_MECHANISMS: u8 = 0x20;
pub const AUTHENTICATE: u8 = 0x21;

/// The fixed start of every binary request and reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub magic: u8,
    pub opcode: u8,
    pub key_bytes: u16,
    pub extras_bytes: u8,
    pub status: u16,
    pub body_bytes: u32,
    pub opaque: u32,
    pub cas: u64,
}

impl Header {
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; HEADER_BYTES] = bytes.first_chunk()?;
        Some(Self {
            magic: bytes[0],
            opcode: bytes[1],
            key_bytes: u16::from_be_bytes(field(bytes, 2)?),
            extras_bytes: bytes[4],
            status: u16::from_be_bytes(field(bytes, 6)?),
            body_bytes: u32::from_be_bytes(field(bytes, 8)?),
            opaque: u32::from_be_bytes(field(bytes, 12)?),
            cas: u64::from_be_bytes(field(bytes, 16)?),
        })
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&[self.magic, self.opcode]);
        out.extend_from_slice(&self.key_bytes.to_be_bytes());
        out.extend_from_slice(&[self.extras_bytes, 0]);
        out.extend_from_slice(&self.status.to_be_bytes());
        out.extend_from_slice(&self.body_bytes.to_be_bytes());
        out.extend_from_slice(&self.opaque.to_be_bytes());
        out.extend_from_slice(&self.cas.to_be_bytes());
    }
}

#[inline]
pub fn key_of(packet: &[u8]) -> Option<&[u8]> {
    let header = Header::read(packet).filter(|header| header.magic == REQUEST_MAGIC)?;
    packet.get(HEADER_BYTES + usize::from(header.extras_bytes)..)?.get(..header.key_bytes.into())
}

#[inline]
pub fn field<const BYTES: usize>(bytes: &[u8], at: usize) -> Option<[u8; BYTES]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// What an opcode asks for, whether or not it is quiet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Get {
        with_key: bool,
        touches: bool,
    },
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Delete,
    Increment,
    Decrement,
    Touch,
    Flush,
    Quit,
    Noop,
    Version,
    Stat,
    /// Includes the SASL opcodes. Clients take that to mean "no login needed".
    Unknown,
}

impl Operation {
    #[inline]
    pub fn of(opcode: u8) -> Self {
        match opcode {
            0x00 | 0x09 => Self::Get { with_key: false, touches: false },
            0x0c | 0x0d => Self::Get { with_key: true, touches: false },
            0x1d | 0x1e => Self::Get { with_key: false, touches: true },
            0x23 | 0x24 => Self::Get { with_key: true, touches: true },
            0x01 | 0x11 => Self::Set,
            0x02 | 0x12 => Self::Add,
            0x03 | 0x13 => Self::Replace,
            0x04 | 0x14 => Self::Delete,
            0x05 | 0x15 => Self::Increment,
            0x06 | 0x16 => Self::Decrement,
            0x07 | 0x17 => Self::Quit,
            0x08 | 0x18 => Self::Flush,
            0x0e | 0x19 => Self::Append,
            0x0f | 0x1a => Self::Prepend,
            0x0a => Self::Noop,
            VERSION => Self::Version,
            0x10 => Self::Stat,
            0x1c => Self::Touch,
            _ => Self::Unknown,
        }
    }
}

/// A quiet get has no reply to a miss. Any other has none to a success.
#[inline]
pub fn is_quiet(opcode: u8) -> bool {
    matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24)
}
