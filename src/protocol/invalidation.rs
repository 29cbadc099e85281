//! A delete that has yet to be made, and its record in a router's spool or the pipeline's journal.
//!
//! `docs/routing.md` has the format.

use std::io;

use super::command::Command;
use super::origin::BY_ROUTER;
use super::request::{MAX_KEY_BYTES, Request};

const FLUSH: u8 = 0;
const PREFIX: u8 = 1;
const KEY: u8 = 2;
const HEAD_BYTES: usize = 8;

/// A delete of one key, of a prefix, or of everything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invalidation {
    Flush,
    Prefix { prefix: Box<[u8]>, may_flush: bool },
    Key { key: Box<[u8]>, hold_off_seconds: u32 },
}

/// The stored form of an invalidation, or of another entry of the journal.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u8,
    pub number: u32,
    pub bytes: &'a [u8],
}

impl Invalidation {
    /// What makes up for a change that may or may not have been made.
    pub fn of(request: &Request, may_flush: bool) -> Self {
        let key = |hold_off_seconds| Self::Key { key: request.key.into(), hold_off_seconds };
        match request.command {
            Command::FlushAll(_) => Self::Flush,
            Command::DeletePrefix => Self::Prefix { prefix: request.value.into(), may_flush },
            Command::Delete(delete) => key(delete.hold_off_seconds),
            _ => key(0),
        }
    }

    /// Its origin is a router that makes up for a missed change.
    pub fn request(&self) -> Request<'_> {
        let request = match self {
            Self::Flush => Command::FlushAll(None).into(),
            Self::Prefix { prefix, .. } => {
                Request { value: prefix, ..Command::DeletePrefix.into() }
            }
            Self::Key { key, hold_off_seconds } => {
                Request::keyed(Command::delete(*hold_off_seconds), key)
            }
        };
        Request { meta_flags: BY_ROUTER, ..request }
    }

    pub fn records<'a>(invalidations: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        let mut records = Vec::new();
        invalidations
            .into_iter()
            .for_each(|invalidation| invalidation.record().write(&mut records));
        records
    }

    pub fn record(&self) -> Record<'_> {
        match self {
            Self::Flush => Record { kind: FLUSH, number: 0, bytes: &[] },
            Self::Prefix { prefix, may_flush } => {
                Record { kind: PREFIX, number: (*may_flush).into(), bytes: prefix }
            }
            Self::Key { key, hold_off_seconds } => {
                Record { number: *hold_off_seconds, ..Record::of_key(key) }
            }
        }
    }
}

impl<'a> Record<'a> {
    pub fn of_key(key: &'a [u8]) -> Self {
        Self { kind: KEY, number: 0, bytes: key }
    }

    /// The length comes twice, so that a damaged one is not taken for a torn record.
    pub fn write(self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0; HEAD_BYTES]);
        out.push(self.kind);
        out.extend(self.number.to_le_bytes());
        out.extend_from_slice(self.bytes);
        let (head, body) = out[start..].split_at_mut(HEAD_BYTES);
        let (length, checksum) = (body.len() as u16, u64::from(crc32fast::hash(body)));
        head.copy_from_slice(
            &(u64::from(length) | u64::from(!length) << 16 | checksum << 32).to_le_bytes(),
        );
    }

    /// `None` if the input ends before the record does.
    pub fn read(input: &mut &'a [u8]) -> io::Result<Option<Self>> {
        let Some((head, rest)) = input.split_first_chunk() else { return Ok(None) };
        let head = u64::from_le_bytes(*head);
        let (length, inverse, checksum) = (head as u16, (head >> 16) as u16, (head >> 32) as u32);
        if length != !inverse {
            return Err(damaged());
        }
        let Some((body, rest)) = rest.split_at_checked(length.into()) else { return Ok(None) };
        let (&[kind, number @ ..], bytes) = body
            .split_first_chunk::<5>()
            .filter(|_| crc32fast::hash(body) == checksum)
            .ok_or_else(damaged)?;
        *input = rest;
        Ok(Some(Self { kind, number: u32::from_le_bytes(number), bytes }))
    }

    pub fn invalidation(self) -> io::Result<Invalidation> {
        let Self { kind, number, bytes } = self;
        Ok(match (kind, bytes.len()) {
            (FLUSH, 0) => Invalidation::Flush,
            (PREFIX, 1..=MAX_KEY_BYTES) => {
                Invalidation::Prefix { prefix: bytes.into(), may_flush: number != 0 }
            }
            (KEY, 1..=MAX_KEY_BYTES) => {
                Invalidation::Key { key: bytes.into(), hold_off_seconds: number }
            }
            _ => return Err(damaged()),
        })
    }
}

fn damaged() -> io::Error {
    io::Error::other("a record is damaged")
}
