//! The binary protocol's header. It is apart from the server's, so that it can check that one.

pub const GET: u8 = 0x00;
pub const SET: u8 = 0x01;
pub const NOOP: u8 = 0x0a;
pub const GETKQ: u8 = 0x0d;
pub const NOT_FOUND: u8 = 0x01;
/// The CAS token ends the header.
pub const CAS_BYTES: usize = 8;

const HEADER_BYTES: usize = 24;
const BEFORE_CAS_BYTES: usize = HEADER_BYTES - CAS_BYTES;

#[derive(Clone, Copy)]
pub struct Header {
    pub opcode: u8,
    pub status: u8,
    pub extras_bytes: usize,
    pub key_bytes: usize,
    pub value_bytes: usize,
}

impl Header {
    #[inline]
    pub fn bare(opcode: u8) -> Self {
        Self { opcode, status: 0, extras_bytes: 0, key_bytes: 0, value_bytes: 0 }
    }

    #[inline]
    pub fn request(self) -> [u8; HEADER_BYTES] {
        self.encode(0x80)
    }

    /// Up to the CAS token, which the server chooses.
    #[inline]
    pub fn response(self) -> [u8; BEFORE_CAS_BYTES] {
        self.encode(0x81)
    }

    #[inline]
    fn encode<const BYTES: usize>(self, magic: u8) -> [u8; BYTES] {
        let body_bytes = self.extras_bytes + self.key_bytes + self.value_bytes;
        let mut header = [0; BYTES];
        header[..2].copy_from_slice(&[magic, self.opcode]);
        header[2..4].copy_from_slice(&(self.key_bytes as u16).to_be_bytes());
        header[4] = self.extras_bytes as u8;
        header[7] = self.status;
        header[8..12].copy_from_slice(&(body_bytes as u32).to_be_bytes());
        header
    }
}
