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

/// Where a connection stands with a key whose fills are guarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The key is not guarded. As an outcome: nothing has changed.
    Off,
    /// A miss takes a lease, and a write is no fill.
    Ready,
    /// It has missed, so its next set or add is a fill.
    Holding(Token),
}

impl Guard {
    /// Its fill is dropped.
    pub const VOID: Self = Self::Holding(Token(VOID_GUARD_TOKEN));
}

/// The call cannot finish now, and has had no effect. The shards must first make room for it.
pub struct NotYet;
