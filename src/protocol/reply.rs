//! What the server can answer.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply<'a> {
    Hit(Hit<'a>),
    Miss,
    End,
    Stored,
    NotStored,
    Exists,
    NotFound,
    Deleted,
    Touched,
    Number(u64),
    Ok,
    Reset,
    Version,
    /// One line of several, which an `End` closes.
    Stat {
        name: &'a str,
        value: &'a str,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hit<'a> {
    pub value: &'a [u8],
    pub flags: u32,
    pub cas: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    UnknownCommand,
    BadFormat,
    BadDataChunk,
    BadDelete,
    BadDelta,
    BadExptime,
    NotANumber,
    TooLarge,
    OutOfMemory,
    ShutdownDisabled,
    LimitTooSmall,
    LimitOutOfBounds,
    TooManyConnections,
    TooLargeForUdp,
}

impl Failure {
    /// Clients match on these, so all that memcached has are word for word its own.
    pub fn line(self) -> &'static str {
        match self {
            Self::UnknownCommand => "ERROR",
            Self::BadFormat => "CLIENT_ERROR bad command line format",
            Self::BadDataChunk => "CLIENT_ERROR bad data chunk",
            Self::BadDelete => {
                "CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]"
            }
            Self::BadDelta => "CLIENT_ERROR invalid numeric delta argument",
            Self::BadExptime => "CLIENT_ERROR invalid exptime argument",
            Self::NotANumber => "CLIENT_ERROR cannot increment or decrement non-numeric value",
            Self::TooLarge => "SERVER_ERROR object too large for cache",
            Self::OutOfMemory => "SERVER_ERROR out of memory storing object",
            Self::ShutdownDisabled => "SERVER_ERROR: shutdown not enabled",
            Self::LimitTooSmall => "MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m",
            Self::LimitOutOfBounds => "MEMLIMIT_ADJUST_FAILED out of bounds or unable to adjust",
            Self::TooManyConnections => "ERROR Too many open connections",
            Self::TooLargeForUdp => "SERVER_ERROR reply too large for UDP",
        }
    }
}
