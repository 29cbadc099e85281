//! Writes requests in each protocol, and notes the replies that they call for.

use std::collections::VecDeque;

use crate::binary::{self, Header};
use crate::data::{Data, Id};
use crate::replies::Expected;
use crate::workload::Protocol;

/// The requests of one round trip.
pub struct Requests<'a> {
    pub protocol: Protocol,
    pub data: &'a Data,
    /// The server answers every get with [`Id::FIXED`].
    pub fixed_reply: bool,
    pub out: &'a mut Vec<u8>,
    pub expected: &'a mut VecDeque<Expected>,
}

impl Requests<'_> {
    #[inline]
    pub fn set(&mut self, id: Id) {
        match self.protocol {
            Protocol::Text => self.data.write_set(id, self.out),
            Protocol::Meta => {
                self.write_line(b"ms ", id, b" ");
                self.data.write_block(id, self.out);
            }
            Protocol::Binary => {
                let [head, tail] = self.data.value(&id);
                // The flags and the lifetime.
                self.write_packet(binary::SET, &[0; 8], id, head.len() + tail.len());
                self.out.extend_from_slice(head);
                self.out.extend_from_slice(tail);
            }
        }
        self.expected.push_back(Expected::Stored);
    }

    /// Only the text protocol has a multiget. The others send quiet gets and then a no-op.
    #[inline]
    pub fn get(&mut self, ids: impl ExactSizeIterator<Item = Id>) {
        let is_single = ids.len() == 1;
        match self.protocol {
            Protocol::Text => {
                self.out.extend_from_slice(b"get");
                for id in ids {
                    self.out.push(b' ');
                    self.data.write_key(id, self.out);
                    let answered = if self.fixed_reply { Id::FIXED } else { id };
                    self.expected.push_back(Expected::Value(answered));
                }
                self.out.extend_from_slice(b"\r\n");
            }
            Protocol::Meta | Protocol::Binary if is_single => {
                return ids.for_each(|id| self.single_get(id));
            }
            Protocol::Meta => {
                for id in ids {
                    self.write_line(b"mg ", id, b" v k q\r\n");
                    self.expected.push_back(Expected::Value(id));
                }
                self.out.extend_from_slice(b"mn\r\n");
            }
            Protocol::Binary => {
                for id in ids {
                    self.write_packet(binary::GETKQ, &[], id, 0);
                    self.expected.push_back(Expected::Value(id));
                }
                self.out.extend_from_slice(&Header::bare(binary::NOOP).request());
            }
        }
        self.expected.push_back(Expected::End);
    }

    #[inline]
    fn single_get(&mut self, id: Id) {
        match self.protocol {
            Protocol::Binary => self.write_packet(binary::GET, &[], id, 0),
            _ => self.write_line(b"mg ", id, b" v\r\n"),
        }
        self.expected.push_back(Expected::ValueOrMiss(id));
    }

    #[inline]
    fn write_line(&mut self, before: &[u8], id: Id, after: &[u8]) {
        self.out.extend_from_slice(before);
        self.data.write_key(id, self.out);
        self.out.extend_from_slice(after);
    }

    /// All but the value.
    #[inline]
    fn write_packet(&mut self, opcode: u8, extras: &[u8], id: Id, value_bytes: usize) {
        let (key_bytes, extras_bytes) = (self.data.key_bytes(), extras.len());
        let header = Header { opcode, status: 0, extras_bytes, key_bytes, value_bytes };
        self.out.extend_from_slice(&header.request());
        self.out.extend_from_slice(extras);
        self.data.write_key(id, self.out);
    }
}
