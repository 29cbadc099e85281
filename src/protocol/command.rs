//! What a client can ask for, in any protocol.

use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

use super::catch_up::CatchUp;
use super::reply::Failure;
use super::tokens::number;

/// A longer hold-off is cut to this.
pub const MAX_HOLD_OFF_SECONDS: u32 = 3600;

/// What a request asks for, without its key and value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// One key of a get. A text multiget is several of these and an `EndOfGet`,
    /// so it can be paused between keys just like a pipeline.
    Get(Fetch),
    /// One key of a `lease-get`.
    LeaseGet,
    EndOfGet,
    /// A router asks for a lease for a client of its own that has missed the key.
    Guard {
        /// Even if the server does not guard the key itself.
        is_forced: bool,
        /// Within the router: it takes the route of `add`, not that of `set`.
        is_for_add: bool,
    },
    Store(StoreCommand),
    /// A store whose value is over the limit and is being skipped.
    StoreTooLarge {
        outdates: bool,
    },
    Delete(Delete),
    Arithmetic(Arithmetic),
    Touch(Exptime),
    /// Describe an item without using it.
    Inspect,
    /// The same, or else tell what became of the item.
    Explain,
    /// At once, or at this time.
    FlushAll(Option<Exptime>),
    /// The prefix is the request's value.
    DeletePrefix,
    /// For a router. The pool's name is the request's value.
    FlushPool,
    CatchUp(CatchUp),
    /// Free all expired items soon.
    Crawl,
    Stats(StatsGroup),
    Detail(Detail),
    Dump(Dump),
    Watch(Topics),
    Noop,
    Version,
    Verbosity(u32),
    MemoryLimit {
        megabytes: u32,
    },
    /// A well-formed knob of memcached's internals, which has no counterpart.
    Tune,
    TuneFlash(FlashSetting),
    /// Read the certificates again.
    RefreshCertificates,
    Shutdown,
    Quit,
    /// Answer with an error. The stream is still in step.
    Fail(Failure),
    /// The stream cannot be followed any further, for this reason.
    Abandon(&'static str),
}

impl Command {
    pub const GET: Self = Self::Get(Fetch::PLAIN);

    pub fn delete(hold_off_seconds: u32) -> Self {
        Self::Delete(Delete { hold_off_seconds, ..Delete::default() })
    }

    /// Whether a server that misses this command may be left with an outdated value.
    #[inline]
    pub fn is_change(&self) -> bool {
        match self {
            Self::Get(fetch) => fetch.touch.is_some(),
            Self::LeaseGet | Self::Guard { .. } | Self::Inspect | Self::Explain => false,
            _ => true,
        }
    }

    /// Replaces each time at which it would have an item expire.
    pub fn modify_exptime(&mut self, new: impl Fn(Exptime) -> Exptime) {
        match self {
            Self::Store(StoreCommand { exptime, .. }) | Self::Touch(exptime) => {
                *exptime = new(*exptime)
            }
            Self::Get(Fetch { touch, create, .. })
            | Self::Arithmetic(Arithmetic { touch, create, .. }) => {
                (*touch, *create) = (touch.map(&new), create.map(&new));
            }
            Self::Delete(Delete { exptime, .. }) => *exptime = exptime.map(new),
            _ => {}
        }
    }

    /// Whether it is a get, which any core may answer and a router may repeat. Its reply can be as
    /// large as an item.
    #[inline]
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Get(_) | Self::LeaseGet)
    }
}

/// A setting of the flash tier, from `-o ext_NAME=VALUE` or the command `extstore NAME VALUE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlashSetting {
    ItemSize(u32),
    ItemAge(u32),
    RecacheRate(u32),
    MaxFrag { percent: u8 },
}

impl FlashSetting {
    /// `None` for another name. The error says what the value should be.
    pub fn parse(name: &[u8], value: &[u8]) -> Option<Result<Self, &'static str>> {
        let whole = || number(value).ok_or("it needs a whole number");
        Some(match name {
            b"item_size" => whole().map(Self::ItemSize),
            b"item_age" => whole().map(Self::ItemAge),
            b"recache_rate" => whole().map(Self::RecacheRate),
            b"max_frag" => number(value)
                .filter(|share| (0.0..=1.0).contains(share))
                .map(|share: f64| Self::MaxFrag { percent: (100.0 * share).round() as u8 })
                .ok_or("it needs a number from 0 to 1"),
            _ => return None,
        })
    }
}

/// What a get does besides reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub touch: Option<Exptime>,
    /// On a miss, leave a placeholder until then, and tell the client to fill it.
    pub create: Option<Exptime>,
    /// Tell one client to refresh an item that expires sooner than this.
    pub recache: Option<Exptime>,
    pub recache_sees_touch: bool,
    pub counts_as_use: bool,
    /// Meta gets claim the right to refresh an outdated item. Others just read it.
    pub can_win: bool,
    /// The CAS value for the placeholder.
    pub new_cas: Option<NonZeroU64>,
}

impl Fetch {
    pub const PLAIN: Self = Self {
        touch: None,
        create: None,
        recache: None,
        recache_sees_touch: false,
        counts_as_use: true,
        can_win: false,
        new_cas: None,
    };

    pub const fn touching(exptime: Exptime) -> Self {
        Self { touch: Some(exptime), ..Self::PLAIN }
    }
}

/// A `set`, or any other command that stores the request's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreCommand {
    pub mode: StoreMode,
    pub flags: u32,
    pub exptime: Exptime,
    /// The CAS value that the item must have, or the token of a lease.
    pub compare: Option<u64>,
    pub new_cas: Option<NonZeroU64>,
    /// If it cannot be stored, the old value is removed, since the client knows better.
    pub outdates: bool,
    /// With a CAS value that is too old, store the value as outdated.
    pub accepts_outdated: bool,
    /// An append or prepend to nothing stores the value.
    pub creates: bool,
    /// It is a fill, with the token that a router got by [`Command::Guard`].
    pub guard: Option<NonZeroU64>,
}

impl StoreCommand {
    #[inline]
    pub fn new(mode: StoreMode, flags: u32, exptime: Exptime, compare: Option<u64>) -> Self {
        Self {
            mode,
            flags,
            exptime,
            compare,
            new_cas: None,
            outdates: mode == StoreMode::Set && compare.is_none(),
            accepts_outdated: false,
            creates: false,
            guard: None,
        }
    }

    /// Whether it is a fill, if it follows its connection's miss of a guarded key.
    #[inline]
    pub fn may_be_fill(&self) -> bool {
        matches!((self.mode, self.compare), (StoreMode::Set, None) | (StoreMode::Add, _))
    }
}

/// How a store treats the item that is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreMode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    LeaseSet,
}

/// A delete, or one of the meta delete's ways to keep the item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delete {
    pub hold_off_seconds: u32,
    pub compare: Option<u64>,
    /// Keep the item, marked as outdated.
    pub invalidates: bool,
    /// Keep the item, with an empty value and these client flags.
    pub empties: Option<u32>,
    /// The new expiry time of an item that is kept.
    pub exptime: Option<Exptime>,
    pub new_cas: Option<NonZeroU64>,
}

/// An increment or a decrement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub direction: Direction,
    pub delta: u64,
    pub compare: Option<NonZeroU64>,
    pub new_cas: Option<NonZeroU64>,
    pub touch: Option<Exptime>,
    /// On a miss, store `initial` until then.
    pub create: Option<Exptime>,
    pub initial: u64,
}

impl Arithmetic {
    pub fn new(direction: Direction, delta: u64) -> Self {
        Self {
            direction,
            delta,
            compare: None,
            new_cas: None,
            touch: None,
            create: None,
            initial: 0,
        }
    }
}

/// Whether arithmetic adds or subtracts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Increment,
    Decrement,
}

/// The argument of `stats`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatsGroup {
    General,
    Settings,
    Items,
    Slabs,
    Connections,
    /// The servers behind a router.
    Servers,
    /// Those of them that have failed since their last reply.
    SuspectServers,
    Mcrouter(McrouterGroup),
    Pipeline,
    /// What a router that does not follow needs to know of one that does.
    Lag,
    HotKeys,
    Families,
    /// The miss-ratio curve.
    Curve,
    Flash,
    Reset,
}

/// A group of a router's stats that has mcrouter's names and meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum McrouterGroup {
    All,
    Counts,
    Errors,
    /// The stats of mcrouter's plug-ins, of which there are none here.
    External,
    Version,
}

/// The argument of `stats detail`, which counts by key prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    On,
    Off,
    Dump,
}

/// A walk over the items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dump {
    pub listing: Listing,
    /// Bit `n` chooses the size class numbered `n`.
    pub classes: u64,
    pub limit: Option<NonZeroU32>,
}

/// The form in which a dump shows the items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// `stats sizes`
    Sizes,
    /// `stats cachedump`
    Items,
    /// `lru_crawler metadump`
    Metadata,
    /// `lru_crawler mgdump`
    Gets,
}

/// A kind of event that `watch` can follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Fetches,
    Mutations,
    Deletions,
    Evictions,
    Connections,
}

/// A set of [`Topic`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Topics(pub u8);

impl Topics {
    pub fn with(self, topic: Topic) -> Self {
        Self(self.0 | 1 << topic as u8)
    }

    #[inline]
    pub fn has(self, topic: Topic) -> bool {
        self.0 & 1 << topic as u8 != 0
    }
}

/// An expiry time: seconds from now up to 30 days, and a unix time beyond that. The last second
/// that it can name, in the year 2106, means never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exptime(NonZeroU32);

impl Exptime {
    pub const NEVER: Self = Self(NonZeroU32::MAX);
    pub const MAX_RELATIVE_SECONDS: u32 = 30 * 24 * 60 * 60;

    /// As a client sends it: 0 is never, and a negative time is long past.
    #[inline]
    pub fn new(time: i64) -> Self {
        let time = if time < 0 { i64::from(Self::MAX_RELATIVE_SECONDS) + 1 } else { time };
        u32::try_from(time).ok().and_then(NonZeroU32::new).map_or(Self::NEVER, Self)
    }

    /// This many seconds after `now`, however many they are.
    pub fn after(seconds: u32, now: u32) -> Self {
        match seconds {
            0 => Self::new(-1),
            1..=Self::MAX_RELATIVE_SECONDS => Self::new(seconds.into()),
            _ => Self::new(now.saturating_add(seconds).into()),
        }
    }

    /// As a server is sent it. memcached reads no more than 31 bits.
    pub fn number(self) -> u32 {
        if self == Self::NEVER { 0 } else { self.0.get().min(i32::MAX as u32) }
    }

    pub fn earlier(self, other: Self, now: u32) -> Self {
        if other.deadline(now) < self.deadline(now) { other } else { self }
    }

    /// The unix time meant.
    #[inline]
    pub fn deadline(self, now: u32) -> u32 {
        match self.0.get() {
            seconds @ ..=Self::MAX_RELATIVE_SECONDS => now.saturating_add(seconds),
            unix_time => unix_time,
        }
    }
}
