//! What the server can answer.

/// The answer to a request, before it is encoded for a protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply<'a> {
    Hit(Hit<'a>),
    Miss,
    /// With no token, another client is filling the key.
    LeaseMiss {
        token: Option<u64>,
        stale_value: &'a [u8],
        flags: u32,
    },
    End,
    Stored {
        cas: u64,
        value_bytes: usize,
    },
    NotStored,
    Exists,
    NotFound,
    Deleted,
    Touched(Hit<'a>),
    /// The hit's value is the number in digits.
    Number(u64, Hit<'a>),
    Ok,
    Reset,
    Version,
    /// One of several, which an `End` closes.
    Stat {
        name: &'a str,
        value: &'a str,
    },
    /// The whole of `stats detail dump`.
    Detail(&'a str),
    Listed(Listed<'a>),
    /// An [`Explanation`](super::Explanation), as JSON.
    Explained(&'a [u8]),
    Failed(Failure),
    /// The line of an error that came from behind a router, or from the way there.
    Error(&'a [u8]),
}

/// A reply about one key, which outlives the bytes that it came in.
#[derive(Clone, Debug)]
pub struct OwnedReply {
    outline: Reply<'static>,
    bytes: Vec<u8>,
}

impl OwnedReply {
    pub fn new(reply: &Reply) -> Self {
        let (outline, bytes) = reply.replace_bytes(&[]);
        Self { outline, bytes: bytes.to_vec() }
    }

    pub fn get(&self) -> Reply<'_> {
        self.outline.replace_bytes(&self.bytes).0
    }
}

impl<'a> Reply<'a> {
    /// The same reply about other bytes, and the bytes that it had.
    fn replace_bytes<'b>(&self, new: &'b [u8]) -> (Reply<'b>, &'a [u8]) {
        match *self {
            Self::Hit(hit) => (Reply::Hit(Hit { value: new, ..hit }), hit.value),
            Self::Touched(hit) => (Reply::Touched(Hit { value: new, ..hit }), hit.value),
            Self::Number(number, hit) => {
                (Reply::Number(number, Hit { value: new, ..hit }), hit.value)
            }
            Self::LeaseMiss { token, stale_value, flags } => {
                (Reply::LeaseMiss { token, stale_value: new, flags }, stale_value)
            }
            Self::Listed(item) => (Reply::Listed(Listed { key: new, ..item }), item.key),
            Self::Explained(json) => (Reply::Explained(new), json),
            Self::Error(line) => (Reply::Error(new), line),
            Self::Stored { cas, value_bytes } => (Reply::Stored { cas, value_bytes }, &[]),
            Self::Failed(failure) => (Reply::Failed(failure), &[]),
            Self::Miss => (Reply::Miss, &[]),
            Self::NotStored => (Reply::NotStored, &[]),
            Self::Exists => (Reply::Exists, &[]),
            Self::NotFound => (Reply::NotFound, &[]),
            Self::Deleted => (Reply::Deleted, &[]),
            Self::Ok
            | Self::End
            | Self::Reset
            | Self::Version
            | Self::Stat { .. }
            | Self::Detail(_) => (Reply::Ok, &[]),
        }
    }
}

/// An item that a request has found, with all that any protocol can show of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hit<'a> {
    pub value: &'a [u8],
    /// The value has so many more bytes at its start: see [`encode_around`](super::encode_around).
    pub omitted_bytes: usize,
    pub flags: u32,
    pub cas: u64,
    /// Seconds to live, after this request and before it.
    pub ttl: Option<u32>,
    pub earlier_ttl: Option<u32>,
    pub idle_seconds: u32,
    pub was_fetched: bool,
    pub is_new: bool,
    pub is_outdated: bool,
    /// Another client has been told to refresh it.
    pub was_won: bool,
    /// This client is to refresh it.
    pub wins: bool,
}

impl Hit<'_> {
    #[inline]
    pub fn value_bytes(&self) -> usize {
        self.omitted_bytes + self.value.len()
    }
}

/// An item as `me` and the dumps describe it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listed<'a> {
    pub key: &'a [u8],
    pub flags: u32,
    pub cas: u64,
    pub now: u32,
    pub expires: Option<u32>,
    pub idle_seconds: u32,
    pub was_fetched: bool,
    pub class: usize,
    pub value_bytes: usize,
    pub stored_bytes: usize,
}

macro_rules! failures {
    ($($failure:ident $line:literal,)+) => {
        /// An error that has a fixed line of text.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Failure { $(#[doc = $line] $failure,)+ }

        impl Failure {
            /// Clients match on these, so all that memcached has are word for word its own.
            pub fn line(self) -> &'static str {
                match self { $(Self::$failure => $line,)+ }
            }

            pub fn of_line(line: &[u8]) -> Option<Self> {
                [$(Self::$failure,)+].into_iter().find(|failure| failure.line().as_bytes() == line)
            }
        }
    };
}

failures! {
    UnknownCommand "ERROR",
    UnknownStats "ERROR",
    BadFormat "CLIENT_ERROR bad command line format",
    BadCommandLine "CLIENT_ERROR bad command line",
    BadDataChunk "CLIENT_ERROR bad data chunk",
    BadDelete "CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]",
    BadDelta "CLIENT_ERROR invalid numeric delta argument",
    BadExptime "CLIENT_ERROR invalid exptime argument",
    NotANumber "CLIENT_ERROR cannot increment or decrement non-numeric value",
    BadFlag "CLIENT_ERROR invalid flag",
    BadFlagValue "CLIENT_ERROR bad token in command line format",
    BadArithmeticFlag "CLIENT_ERROR invalid or duplicate flag",
    BadArithmeticMode "CLIENT_ERROR invalid mode for ma M token",
    BadStoreMode "CLIENT_ERROR invalid mode for ms M token",
    BadInitialFlag "CLIENT_ERROR invalid numeric initial value",
    BadDeltaFlag "CLIENT_ERROR invalid numeric delta value",
    BadKeyEncoding "CLIENT_ERROR error decoding key",
    DuplicateFlag "CLIENT_ERROR duplicate flag",
    TooManyFlags "CLIENT_ERROR options flags are too long",
    OpaqueTooLong "CLIENT_ERROR opaque token too long",
    BadDetail "CLIENT_ERROR usage: stats detail on|off|dump",
    BadCatchUp "CLIENT_ERROR usage: catch_up [milliseconds, at most 60000]",
    BadShutdown "CLIENT_ERROR invalid shutdown mode",
    BadSlab "CLIENT_ERROR Illegal slab id",
    BadClass "BADCLASS invalid class id",
    GetTooLong "CLIENT_ERROR get line longer than 32 MB",
    TooLarge "SERVER_ERROR object too large for cache",
    OutOfMemory "SERVER_ERROR out of memory storing object",
    ShutdownDisabled "SERVER_ERROR: shutdown not enabled",
    FlushDisabled "CLIENT_ERROR flush_all not allowed",
    DeletePrefixDisabled "CLIENT_ERROR delete-prefix not allowed",
    WatchDisabled "CLIENT_ERROR watch commands not allowed",
    DetailDisabled "CLIENT_ERROR stats detail not allowed",
    CachedumpDisabled "CLIENT_ERROR stats cachedump not allowed",
    MetadumpDisabled "ERROR metadump not allowed",
    KeyDumpDisabled "ERROR key dump not allowed",
    HotKeysDisabled "CLIENT_ERROR stats hotkeys not allowed",
    FamiliesDisabled "CLIENT_ERROR stats families not allowed",
    CurveDisabled "CLIENT_ERROR stats mrc not allowed",
    WhyDisabled "CLIENT_ERROR why not allowed",
    Unauthenticated "CLIENT_ERROR unauthenticated",
    LoginFailed "CLIENT_ERROR authentication failure",
    LoginTooLong "CLIENT_ERROR auth token too long",
    BadLogin "CLIENT_ERROR bad authentication token format",
    TooManyWatchers "WATCHER_TOO_MANY log watcher limit reached",
    LimitTooSmall "MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m",
    LimitOutOfBounds "MEMLIMIT_ADJUST_FAILED out of bounds or unable to adjust",
    TooManyConnections "ERROR Too many open connections",
    TooLargeForUdp "SERVER_ERROR reply too large for UDP",
    FlushNotRouted "SERVER_ERROR Command disabled",
    NoSuchPool "SERVER_ERROR there is no such pool",
    DatagramLost "SERVER_ERROR a datagram was lost",
    CatchUpTimeout "TIMEOUT",
    NotFollowing "SERVER_ERROR nothing here follows a database",
    FollowsReplica "SERVER_ERROR the followed database is a replica, which may lack the commit",
    LogIncomplete "SERVER_ERROR the database's log may leave changes out",
    AsynchronousRoute "SERVER_ERROR a route answers before all its servers have deleted",
    Unconfirmed "SERVER_ERROR a server or router is unreachable or cannot catch up",
    NoRoute "SERVER_ERROR no route for this key",
    PrefixNeedsFlush "SERVER_ERROR memcached cannot delete a prefix, and the pool forbids a flush",
    NeedsMeta "SERVER_ERROR the server has no meta commands",
    KeyNotDescribed "SERVER_ERROR memcached cannot describe a key that needs base64",
    FlushUnsupported "SERVER_ERROR twemproxy has no flush_all",
    CurveWithFlash "SERVER_ERROR a cache with flash has no miss-ratio curve",
    KeysNotListed "SERVER_ERROR a router does not list items; ask each of its servers",
}
