//! Checks a stream of replies, byte for byte, against what was asked.

use std::collections::VecDeque;

use anyhow::{Error, Result, anyhow};

use crate::data::{Data, Id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// This key's value, unless it is a miss.
    Value(Id),
    End,
    Stored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub sets: u64,
}

#[derive(Default)]
pub struct Replies {
    pub expected: VecDeque<Expected>,
    /// The start of a reply whose end has not arrived.
    partial: Vec<u8>,
}

impl Replies {
    pub fn forget(&mut self) {
        self.expected.clear();
        self.partial.clear();
    }

    #[inline]
    pub fn receive(&mut self, bytes: &[u8], data: &Data, counts: &mut Counts) -> Result<()> {
        if self.partial.is_empty() {
            let rest = check(&mut self.expected, bytes, data, counts)?;
            self.partial.extend_from_slice(rest);
        } else {
            self.partial.extend_from_slice(bytes);
            let left = check(&mut self.expected, &self.partial, data, counts)?.len();
            self.partial.drain(..self.partial.len() - left);
        }
        Ok(())
    }
}

/// Returns what is left after the whole replies.
#[inline]
fn check<'a>(
    expected: &mut VecDeque<Expected>,
    mut input: &'a [u8],
    data: &Data,
    counts: &mut Counts,
) -> Result<&'a [u8]> {
    while !input.is_empty() {
        let next = expected.front().copied();
        let matched = match next {
            Some(Expected::Value(id)) => match_value(input, id, data),
            Some(Expected::End) => match_parts(input, &[b"END\r\n"]),
            Some(Expected::Stored) => match_parts(input, &[b"STORED\r\n"]),
            None => Match::Wrong,
        };
        match (matched, next) {
            (Match::Whole(rest), _) => {
                input = rest;
                counts.hits += u64::from(matches!(next, Some(Expected::Value(_))));
                counts.sets += u64::from(next == Some(Expected::Stored));
            }
            (Match::Incomplete, _) => break,
            // If the reply is no later key's either, `End` will object.
            (Match::Wrong, Some(Expected::Value(_))) => counts.misses += 1,
            (Match::Wrong, _) => return Err(wrong_reply(input)),
        }
        expected.pop_front();
    }
    Ok(input)
}

enum Match<'a> {
    Whole(&'a [u8]),
    Incomplete,
    Wrong,
}

#[inline]
fn match_value<'a>(input: &'a [u8], id: Id, data: &Data) -> Match<'a> {
    let [head, tail] = data.value(&id);
    let mut digits = itoa::Buffer::new();
    let length = digits.format(head.len() + tail.len()).as_bytes();
    match match_parts(input, &[b"VALUE ", data.key_prefix(), &id.0, b" 0 ", length, b"\r\n"]) {
        // A large value is compared once, when all of it is here.
        Match::Whole(rest) if rest.len() < head.len() + tail.len() => Match::Incomplete,
        Match::Whole(rest) => match_parts(rest, &[head, tail, b"\r\n"]),
        other => other,
    }
}

#[inline(always)]
fn match_parts<'a, const N: usize>(mut input: &'a [u8], parts: &[&[u8]; N]) -> Match<'a> {
    for part in parts {
        match input.strip_prefix(*part) {
            Some(rest) => input = rest,
            None if part.starts_with(input) => return Match::Incomplete,
            None => return Match::Wrong,
        }
    }
    Match::Whole(input)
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
        let (mut replies, mut counts) = (Replies::default(), Counts::default());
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
