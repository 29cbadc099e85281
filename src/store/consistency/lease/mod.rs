//! Leases: the right to fill a key that missed, which any write of it voids.
//!
//! Any core may record one. Only the key's owner accepts or voids one, in the
//! same step as its write. The table has a fixed size, and a lease that is
//! pushed out of it is refused like a voided one.
//!
//! Each lease has a stamp from its shard's lease clock, which follows real
//! time and never repeats. The stamp gives its age, makes its token unique,
//! and orders it against flushes and prefix deletes.

mod import;
mod line;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::store::Store;
use crate::store::format::layout::PublishedField;
use crate::store::format::mapping::{LINE_WORDS, Record};
use crate::store::key::KeyHash;
use line::{Claim, LeaseEntry, LeaseLine, NAME_BITS, STAMP_BITS, Status};

/// Set in every token, so that none is 0 or 1 and all fit a signed number.
const TOKEN_BASE: u64 = 1 << 62;

/// The times that govern all leases of a store.
#[derive(Clone, Copy, Debug)]
pub struct LeaseTerms {
    /// How long an unused lease keeps others from getting one.
    pub lifetime: Duration,
    /// The least time between two leases on a key, whatever became of the first.
    pub interval: Duration,
}

/// How many clients may hold a lease at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holders {
    /// One client fills, and the others wait.
    One,
    /// All that miss share the lease, and all may fill.
    Many,
}

/// What a client shows with its fill, to prove that it holds the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token(pub u64);

/// The answer to a request for a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    New(Token),
    /// Another client had it first, and shares it.
    Shared(Token),
    /// Another client has it alone.
    Refused,
}

impl Grant {
    pub fn token(self) -> Option<Token> {
        match self {
            Self::New(token) | Self::Shared(token) => Some(token),
            Self::Refused => None,
        }
    }
}

/// The leases on one key.
#[derive(Clone, Copy)]
pub(in crate::store) struct Leases<'m> {
    store: &'m Store,
    published: Record<'m, PublishedField>,
    line: LeaseLine<'m, LINE_WORDS>,
    hash: KeyHash,
}

impl<'m> Leases<'m> {
    #[inline]
    pub fn of(store: &'m Store, hash: KeyHash) -> Self {
        let (memory, id) = (store.mapping.memory(), store.shard_of(hash));
        let published = store.layout.published(memory, id);
        let lines = store.layout.lease_lines(memory, id);
        let slots = &lines[hash.side_line(lines.len())];
        let line = LeaseLine { slots, in_use: published.atomic(PublishedField::HasLeases) };
        Self { store, published, line, hash }
    }

    /// Any core may claim a lease. Unless that core is the owner, it must then look at the key
    /// again. Prefix deletes have voided this key's leases up to `key_watermark`.
    pub fn claim(self, holders: Holders, key_watermark: u64, now: Moment) -> Grant {
        let (terms, name) = (self.store.config.lease_terms, self.name(holders));
        let in_force = |entry: LeaseEntry| {
            let given = Moment(self.stamp(entry));
            let is_current =
                self.is_above(entry, if entry.name() == name { key_watermark } else { 0 });
            let spaces_tokens = entry.name() & 1 == Holders::One as u64;
            (entry.status() == Status::Open && is_current && now < given + terms.lifetime)
                || (spaces_tokens
                    && entry.status() != Status::Empty
                    && !terms.interval.is_zero()
                    && now < given + terms.interval)
        };
        let new = || LeaseEntry::new(name, tick(self.published, now));
        match self.line.claim(new, |entry| entry.name() == name && in_force(entry), in_force) {
            Claim::Won(entry) => Grant::New(self.token(entry)),
            Claim::Taken(_) if holders == Holders::One => Grant::Refused,
            Claim::Taken(entry) => Grant::Shared(self.token(entry)),
            // This token's fill will fail, but nobody is left waiting for a holder that does not
            // exist.
            Claim::Crowded => Grant::New(self.token(new())),
        }
    }

    /// Takes back a lease that no client has seen.
    pub fn withdraw(self, token: Token) {
        self.line.change(Status::Empty, |entry| self.is_named_by(entry, Holders::One, token));
    }

    pub fn accepts(self, holders: Holders, token: Token, key_watermark: u64) -> bool {
        let entries = self.line.entries();
        entries.iter().any(|&entry| {
            entry.is_valid()
                && self.is_named_by(entry, holders, token)
                && self.is_above(entry, key_watermark)
                && !is_superseded(self.published, entry, &entries)
        })
    }

    #[inline]
    pub fn void_all(self) {
        let fingerprint = self.name(Holders::One) >> 1;
        self.line.void(|entry| entry.name() >> 1 == fingerprint);
    }

    pub fn void_sole(self) {
        self.line.void(|entry| entry.name() == self.name(Holders::One));
    }

    /// After a fill by one of many holders, which leaves the others their right.
    pub fn mark_filled(self) {
        self.void_sole();
        self.line.change(Status::Filled, |entry| entry.name() == self.name(Holders::Many));
    }

    #[inline]
    fn name(self, holders: Holders) -> u64 {
        self.hash.fingerprint(NAME_BITS - 1) << 1 | holders as u64
    }

    /// The mask ties a token to its key and to this store's secret.
    fn token(self, entry: LeaseEntry) -> Token {
        let mask = self.hash.rehash(&self.store.secrets);
        Token(TOKEN_BASE | (entry.stamp() ^ mask) & (TOKEN_BASE - 1))
    }

    fn is_named_by(self, entry: LeaseEntry, holders: Holders, token: Token) -> bool {
        entry.name() == self.name(holders) && self.token(entry) == token
    }

    fn is_above(self, entry: LeaseEntry, key_watermark: u64) -> bool {
        self.stamp(entry)
            > key_watermark.max(self.published.atomic(PublishedField::LeaseWatermark).load(Acquire))
    }

    fn stamp(self, entry: LeaseEntry) -> u64 {
        stamp(self.published, entry)
    }
}

/// Whether a lease that one client holds has been followed by another on its key.
fn is_superseded(
    published: Record<PublishedField>,
    entry: LeaseEntry,
    line: &[LeaseEntry],
) -> bool {
    entry.name() & 1 == Holders::One as u64
        && line.iter().any(|&newer| {
            newer.name() == entry.name()
                && newer.status() != Status::Empty
                && stamp(published, newer) > stamp(published, entry)
        })
}

/// An entry keeps the low bits of its stamp, which last for 200 days.
fn stamp(published: Record<PublishedField>, entry: LeaseEntry) -> u64 {
    let clock = published.atomic(PublishedField::LeaseClock).load(Acquire);
    clock.saturating_sub(clock.wrapping_sub(entry.stamp()) & ((1 << STAMP_BITS) - 1))
}

pub(in crate::store) fn void_up_to(published: Record<PublishedField>, stamp: u64) {
    published.atomic(PublishedField::LeaseWatermark).fetch_max(stamp, Release);
}

/// A stamp above all that the shard has given.
pub(in crate::store) fn tick(published: Record<PublishedField>, now: Moment) -> u64 {
    let next = |last: u64| now.0.max(last + 1);
    next(published.atomic(PublishedField::LeaseClock).update(AcqRel, Acquire, next))
}
