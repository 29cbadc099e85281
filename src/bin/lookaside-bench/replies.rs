//! Checks a stream of replies, byte for byte, against what was asked.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Error, Result, anyhow};

use crate::data::{Data, Id};
use crate::matching::{self, Match, Mismatch};
use crate::workload::Protocol;

/// More than any reply has before its value.
const MAX_HEADER_BYTES: usize = 320;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// This key and its value, or nothing if it is a miss.
    Value(Id),
    /// This key's value, or a reply that says that it is a miss.
    ValueOrMiss(Id),
    End,
    Stored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub sets: u64,
}

pub struct Replies {
    pub expected: VecDeque<Expected>,
    protocol: Protocol,
    /// The start of a header whose end has not arrived.
    partial: Vec<u8>,
    /// A value whose end has not arrived, and how many of its bytes have been checked. Values are
    /// compared as they arrive and never copied.
    unfinished: Option<(Id, usize)>,
}

impl Replies {
    pub fn new(protocol: Protocol) -> Self {
        Self { expected: VecDeque::new(), protocol, partial: Vec::new(), unfinished: None }
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.protocol);
    }

    #[inline]
    pub fn receive(&mut self, mut bytes: &[u8], data: &Data, counts: &mut Counts) -> Result<()> {
        if !self.partial.is_empty() {
            let (mut joined, taken) =
                (mem::take(&mut self.partial), bytes.len().min(MAX_HEADER_BYTES));
            joined.extend_from_slice(&bytes[..taken]);
            let left = self.check(&joined, data, counts)?.len();
            // What is left is checked again where it lies, unless it still starts in the old bytes.
            let (kept, resume_at) = taken.checked_sub(left).map_or((left, taken), |at| (0, at));
            joined.drain(..joined.len() - kept);
            (self.partial, bytes) = (joined, &bytes[resume_at..]);
        }
        let rest = self.check(bytes, data, counts)?;
        self.partial.extend_from_slice(rest);
        Ok(())
    }

    /// Returns the start of a header, if the input ends in one.
    fn check<'a>(&mut self, input: &'a [u8], data: &Data, counts: &mut Counts) -> Result<&'a [u8]> {
        // Each protocol gets a loop of its own, with no test of the protocol inside.
        match self.protocol {
            Protocol::Text => self.check_in(Protocol::Text, input, data, counts),
            Protocol::Meta => self.check_in(Protocol::Meta, input, data, counts),
            Protocol::Binary => self.check_in(Protocol::Binary, input, data, counts),
        }
    }

    #[inline(always)]
    fn check_in<'a>(
        &mut self,
        protocol: Protocol,
        mut input: &'a [u8],
        data: &Data,
        counts: &mut Counts,
    ) -> Result<&'a [u8]> {
        while !input.is_empty() {
            match self.match_next(protocol, input, data, counts) {
                Ok(rest) => input = rest,
                Err(Mismatch::Incomplete) if self.unfinished.is_some() => return Ok(&[]),
                Err(Mismatch::Incomplete) => break,
                Err(Mismatch::Wrong) => return Err(wrong_reply(input)),
            }
            self.expected.pop_front();
        }
        Ok(input)
    }

    /// Counts the first expected reply if the input completes it.
    #[inline(always)]
    fn match_next<'a>(
        &mut self,
        protocol: Protocol,
        input: &'a [u8],
        data: &Data,
        counts: &mut Counts,
    ) -> Match<'a> {
        if let Some((id, checked)) = self.unfinished {
            return self.resume_value(input, id, checked, data).inspect(|_| counts.hits += 1);
        }
        let (id, is_keyed) = match *self.expected.front().ok_or(Mismatch::Wrong)? {
            Expected::End => return matching::end(protocol, input),
            Expected::Stored => {
                return matching::stored(protocol, input).inspect(|_| counts.sets += 1);
            }
            Expected::Value(id) => (id, true),
            Expected::ValueOrMiss(id) => (id, false),
        };
        let [head, tail] = data.value(&id);
        let header = if is_keyed {
            matching::keyed_hit(protocol, input, id, head.len() + tail.len(), data)
        } else {
            matching::hit(protocol, input, head.len() + tail.len())
        };
        if header == Err(Mismatch::Wrong) {
            // If a keyed reply is no later key's either, `End` will object.
            let rest = if is_keyed { Ok(input) } else { matching::miss(protocol, input) };
            return rest.inspect(|_| counts.misses += 1);
        }
        let value = header?;
        let rest = matching::parts(value, [head, tail, matching::trailer(protocol)]);
        if rest == Err(Mismatch::Incomplete) {
            self.unfinished = Some((id, value.len()));
        }
        rest.inspect(|_| counts.hits += 1)
    }

    fn resume_value<'a>(
        &mut self,
        input: &'a [u8],
        id: Id,
        checked: usize,
        data: &Data,
    ) -> Match<'a> {
        let ([head, tail], mut to_skip) = (data.value(&id), checked);
        let unchecked = [head, tail, matching::trailer(self.protocol)].map(|part| {
            let skipped = to_skip.min(part.len());
            to_skip -= skipped;
            &part[skipped..]
        });
        let rest = matching::parts(input, unchecked);
        self.unfinished = rest.is_err().then_some((id, checked + input.len()));
        rest
    }
}

#[cold]
fn wrong_reply(input: &[u8]) -> Error {
    anyhow!("the server sent a wrong reply: \"{}\"", input[..input.len().min(120)].escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Sizes;

    fn check_get_of_1_and_2(reply: &[u8]) -> Result<Counts> {
        let data = Data::new(9, Sizes { least: 10, most: 10 });
        let (mut replies, mut counts) = (Replies::new(Protocol::Text), Counts::default());
        replies.expected.extend([
            Expected::Value(Id::new(1)),
            Expected::Value(Id::new(2)),
            Expected::End,
        ]);
        reply.chunks(1).try_for_each(|byte| replies.receive(byte, &data, &mut counts))?;
        assert!(replies.expected.is_empty());
        Ok(counts)
    }

    #[test]
    fn a_skipped_key_is_a_miss() {
        let counts = check_get_of_1_and_2(b"VALUE b00000002 0 10\r\n00000002IJ\r\nEND\r\n");
        assert_eq!(counts.unwrap(), Counts { hits: 1, misses: 1, sets: 0 });
    }

    #[test]
    fn every_byte_is_checked_however_the_replies_are_split() {
        let data = Data::new(9, Sizes { least: 400, most: 400 });
        let mut reply = b"EN\r\n".to_vec();
        for number in [2, 3] {
            reply.extend_from_slice(b"VA ");
            data.write_block(Id::new(number), &mut reply);
        }
        let check = |reply: &[u8], chunk_bytes| {
            let (mut replies, mut counts) = (Replies::new(Protocol::Meta), Counts::default());
            replies.expected.extend([1, 2, 3].map(Id::new).map(Expected::ValueOrMiss));
            let mut chunks = reply.chunks(chunk_bytes);
            chunks.try_for_each(|chunk| replies.receive(chunk, &data, &mut counts)).map(|()| counts)
        };
        for chunk_bytes in 1..=reply.len() {
            assert_eq!(check(&reply, chunk_bytes).unwrap(), Counts { hits: 2, misses: 1, sets: 0 });
            for position in 0..reply.len() {
                reply[position] ^= 1;
                assert!(check(&reply, chunk_bytes).is_err(), "{position} in {chunk_bytes}s");
                reply[position] ^= 1;
            }
        }
    }

    #[test]
    fn a_wrong_reply_is_an_error() {
        for reply in [
            "VALUE b00000002 0 10\r\n00000001IJ\r\nEND\r\n",
            "VALUE b00000002 0 10\r\n00000002IK\r\nEND\r\n",
            "VALUE b00000003 0 10\r\n00000003IJ\r\nEND\r\n",
            "SERVER_ERROR out of memory\r\n",
            "END\r\nEND\r\n",
        ] {
            assert!(check_get_of_1_and_2(reply.as_bytes()).is_err(), "{reply:?}");
        }
    }
}
