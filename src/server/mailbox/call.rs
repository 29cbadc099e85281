//! A request as it is handed to the core that executes it.

use crate::protocol::{Request, VOID_GUARD_TOKEN};
use crate::store::{Key, Token};

/// A request, with what its core needs to know about it.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub request: &'a Request<'a>,
    pub key: Key<'a>,
    pub caller: Caller,
}

/// The connection that a request came on.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The number by which logs and stats know the connection.
    pub descriptor: i32,
    pub guard: Guard,
}

/// A connection's state for a key whose fills are guarded.
///
/// A call carries the state from before the request. The executor returns the state to keep
/// afterwards, or `Off` to leave it as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The key is not guarded.
    Off,
    /// The key is guarded, and the connection has no unfilled miss of it. So a write is an ordinary
    /// write, and a miss takes a lease.
    Ready,
    /// The connection has missed and holds this lease, so its next set or add is checked as a fill.
    Holding(Token),
}

impl Guard {
    /// A lease that is already void, so that the fill is dropped.
    pub const VOID: Self = Self::Holding(Token(VOID_GUARD_TOKEN));
}

/// The call cannot finish now, and has had no effect. The shards must first make room for it, or its
/// value must be read from flash.
pub struct NotYet;
