//! The items that stand for leases and hold-offs on a server that has neither.
//!
//! A placeholder has special client flags and a special value, so an application's item with the
//! same flags is not taken for one. Its length gives its kind, which a look can read without the value.

use std::ops::RangeInclusive;

use memchr::memmem;

use crate::protocol::command::{Command, Exptime, MAX_HOLD_OFF_SECONDS, StoreCommand, StoreMode};
use crate::protocol::reply::Hit;
use crate::protocol::request::Request;

const FLAGS: u32 = 0xffff_dead;
const SIGNATURE: &[u8] = b"lookaside placeholder 6f1c9b52e07d4a8";
const LONGEST_VALUE: &[u8] = b"lookaside placeholder 6f1c9b52e07d4a8..";
/// What memcached adds to an item's key and value. It is 63 in 1.6, and 55 with `-C`.
const ITEM_OVERHEAD_BYTES: RangeInclusive<usize> = 40..=80;
/// The same as lookaside's own leases.
pub const LEASE_SECONDS: u32 = 10;

/// What a placeholder stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Anyone may fill it. A router takes one before it copies an item from another server.
    SharedLease,
    /// One client is loading the key, and others wait.
    Lease,
    /// It refuses `add`.
    HoldOff,
}

/// A placeholder that was found on a server.
#[derive(Clone, Copy, Debug)]
pub struct Placeholder {
    pub kind: Kind,
    pub cas: u64,
    /// `None` if a touch has made it last for ever.
    pub ttl: Option<u32>,
}

/// What a server has under a key, as far as a `mg` without the value shows, or an `me`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    /// `None` for a miss.
    pub item: Option<Hit<'static>>,
    /// From an `me`, this is the size of the whole item, and the flags are unknown.
    pub bytes: usize,
    pub is_from_me: bool,
}

impl Kind {
    fn of_length(bytes: usize) -> Option<Self> {
        let kinds = [Self::SharedLease, Self::Lease, Self::HoldOff];
        kinds.get(bytes.checked_sub(SIGNATURE.len())?).copied()
    }

    /// The request that stores one.
    pub fn request(
        self,
        key: &[u8],
        mode: StoreMode,
        seconds: u32,
        cas: Option<u64>,
    ) -> Request<'_> {
        let store = StoreCommand::new(mode, FLAGS, Exptime::new(seconds.max(1).into()), cas);
        let value = &LONGEST_VALUE[..SIGNATURE.len() + self as usize];
        Request { value, ..Request::keyed(Command::Store(store), key) }
    }
}

impl Placeholder {
    /// An append may have added to it, and has then voided its lease.
    #[inline]
    pub fn in_hit(hit: &Hit) -> Option<Self> {
        (hit.flags == FLAGS && memmem::find(hit.value, SIGNATURE).is_some()).then(|| Self {
            kind: Kind::of_length(hit.value.len()).unwrap_or(Kind::SharedLease),
            cas: hit.cas,
            ttl: hit.ttl,
        })
    }
}

impl Look {
    pub fn cas(&self) -> Option<u64> {
        self.item.map(|item| item.cas)
    }

    /// Whether an `me` has shown an item with a placeholder's size and time. `other_bytes` are those
    /// of its key, and any that were appended.
    pub fn is_suspect(&self, other_bytes: usize) -> bool {
        let is_brief = |item: Hit| item.ttl.is_some_and(|ttl| ttl <= MAX_HOLD_OFF_SECONDS + 1);
        let overhead = self.bytes.saturating_sub(other_bytes + SIGNATURE.len());
        self.is_from_me
            && self.item.is_some_and(is_brief)
            && ITEM_OVERHEAD_BYTES.contains(&overhead)
    }

    /// `appended_bytes` were added to the item just before the look.
    pub fn placeholder(&self, appended_bytes: usize) -> Option<Placeholder> {
        let item = self.item.filter(|item| item.flags == FLAGS)?;
        let kind = Kind::of_length(self.bytes.checked_sub(appended_bytes)?)?;
        Some(Placeholder { kind, cas: item.cas, ttl: item.ttl })
    }
}
