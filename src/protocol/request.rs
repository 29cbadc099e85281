//! What a client can ask for.

use super::Failure;

pub const MAX_KEY_BYTES: usize = 250;

/// One step of a conversation, borrowed from the bytes that it came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub command: Command,
    /// Empty unless the command is about one key.
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// The client wants no reply, not even an error.
    pub quiet: bool,
}

impl<'a> Request<'a> {
    #[inline]
    pub fn keyed(command: Command, key: &'a [u8]) -> Self {
        Self { command, key, value: &[], quiet: false }
    }
}

impl From<Command> for Request<'_> {
    #[inline]
    fn from(command: Command) -> Self {
        Self::keyed(command, &[])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// One key of a get. A multiget is several of these and an `EndOfGet`, so
    /// it can be paused between keys just like a pipeline.
    Get {
        with_cas: bool,
        touch: Option<Exptime>,
    },
    EndOfGet,
    Store {
        mode: StoreMode,
        flags: u32,
        exptime: Exptime,
    },
    /// A store whose value is over the limit and is being skipped.
    StoreTooLarge(StoreMode),
    Delete,
    Adjust {
        direction: Direction,
        delta: u64,
    },
    Touch(Exptime),
    FlushAll(Exptime),
    /// Free all expired items soon.
    Crawl,
    Stats(StatsGroup),
    Version,
    Verbosity(u32),
    MemoryLimit {
        megabytes: u32,
    },
    /// A well-formed knob of memcached's internals, which has no counterpart.
    Tune,
    Shutdown,
    Quit,
    /// Answer with an error. The stream is still in step.
    Fail(Failure),
    /// The stream cannot be followed any further, for this reason.
    Abandon(&'static str),
}

impl Command {
    /// Whether the reply can be as large as an item.
    #[inline]
    pub fn returns_value(self) -> bool {
        matches!(self, Self::Get { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreMode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Increment,
    Decrement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatsGroup {
    General,
    Settings,
    Reset,
}

/// A time as a client sends it: 0 for never, negative for the past, seconds
/// from now up to 30 days, and a unix time beyond that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exptime(pub i64);

impl Exptime {
    const MAX_RELATIVE_SECONDS: i64 = 30 * 24 * 60 * 60;

    /// The unix time meant, or `None` for 0. It saturates in the year 2106.
    #[inline]
    pub fn deadline(self, now: u32) -> Option<u32> {
        let absolute = match self.0 {
            0 => return None,
            ..0 => 0,
            1..=Self::MAX_RELATIVE_SECONDS => i64::from(now) + self.0,
            unix_time => unix_time,
        };
        Some(u32::try_from(absolute).unwrap_or(u32::MAX))
    }
}

/// The `-I` limit. It counts the key and memcached's own overhead, so that
/// exactly the same values fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ItemLimit {
    pub bytes: u32,
}

impl ItemLimit {
    const OVERHEAD_BYTES: u32 = 59;
    const FLAGS_BYTES: u32 = 4;

    #[inline]
    pub fn max_value_bytes(self, key: &[u8], flags: u32) -> u32 {
        let flags_bytes = if flags == 0 { 0 } else { Self::FLAGS_BYTES };
        self.bytes.saturating_sub(Self::OVERHEAD_BYTES + flags_bytes + key.len() as u32)
    }
}
