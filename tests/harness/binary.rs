//! Packets of the binary protocol.

use super::Client;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    pub opcode: u8,
    pub status: u16,
    pub opaque: u32,
    pub cas: u64,
    pub extras: Vec<u8>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Packet {
    pub const GET: u8 = 0x00;
    pub const SET: u8 = 0x01;
    pub const NOOP: u8 = 0x0a;
    pub const STAT: u8 = 0x10;

    pub fn new(opcode: u8, key: &str) -> Self {
        Self { opcode, key: key.into(), ..Self::default() }
    }

    pub fn set(key: &str, value: &str) -> Self {
        Self { extras: vec![0; 8], value: value.into(), ..Self::new(Self::SET, key) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let body = [&self.extras[..], &self.key, &self.value].concat();
        let [key_high, key_low] = (self.key.len() as u16).to_be_bytes();
        let start = [0x80, self.opcode, key_high, key_low, self.extras.len() as u8, 0, 0, 0];
        let length = (body.len() as u32).to_be_bytes();
        [&start[..], &length, &self.opaque.to_be_bytes(), &self.cas.to_be_bytes(), &body].concat()
    }
}

impl Client {
    #[track_caller]
    pub fn packet(&mut self) -> Packet {
        let header = self.read_bytes(24);
        assert_eq!(header[0], 0x81);
        let number =
            |from, to| header[from..to].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (extras_bytes, key_bytes) = (number(4, 5) as usize, number(2, 4) as usize);
        Packet {
            opcode: header[1],
            status: number(6, 8) as u16,
            opaque: number(12, 16) as u32,
            cas: number(16, 24),
            extras: self.read_bytes(extras_bytes),
            key: self.read_bytes(key_bytes),
            value: self.read_bytes(number(8, 12) as usize - extras_bytes - key_bytes),
        }
    }

    #[track_caller]
    pub fn exchange(&mut self, packet: &Packet) -> Packet {
        self.send_bytes(&packet.bytes());
        self.packet()
    }
}
