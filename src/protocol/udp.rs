//! The frame around each UDP datagram: request id, sequence number, number of
//! datagrams and a zero, each as 16 big-endian bits.

pub const HEADER_BYTES: usize = 8;
/// With the header, memcached's 1400 bytes.
pub const MAX_PAYLOAD_BYTES: usize = 1392;

/// The frame of one datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub request_id: u16,
    pub sequence: u16,
    pub total: u16,
}

impl Header {
    /// A datagram's header and its payload.
    #[inline]
    pub fn split(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, payload) = datagram.split_first_chunk::<HEADER_BYTES>()?;
        let field = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let header = Self { request_id: field(0), sequence: field(2), total: field(4) };
        Some((header, payload))
    }

    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        let fields = [self.request_id, self.sequence, self.total, 0].map(u16::to_be_bytes);
        out.extend_from_slice(fields.as_flattened());
    }
}

/// The datagrams of one message, which must need no more than 65,535.
pub fn datagrams(request_id: u16, message: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    let total = message.len().div_ceil(MAX_PAYLOAD_BYTES) as u16;
    let headers = (0..total).map(move |sequence| Header { request_id, sequence, total });
    headers.zip(message.chunks(MAX_PAYLOAD_BYTES))
}
