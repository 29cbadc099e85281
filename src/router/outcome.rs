//! What a route gives its parent.

use crate::protocol::{Command, OwnedReply, Reply};
use crate::topology::Fault;

/// The reply to a task, and the fault if no server gave it.
#[derive(Clone, Copy)]
pub struct Outcome<'a> {
    /// With a fault, this is an error, unless a spooled invalidation stands in for the request.
    pub reply: Reply<'a>,
    pub fault: Option<Fault>,
}

/// An [`Outcome`] that owns its bytes.
pub struct OwnedOutcome {
    reply: OwnedReply,
    fault: Option<Fault>,
}

impl OwnedOutcome {
    pub fn get(&self) -> Outcome<'_> {
        Outcome { reply: self.reply.get(), fault: self.fault }
    }
}

impl Outcome<'_> {
    pub const MISS: Self = Self { reply: Reply::Miss, fault: None };
    pub const RANKS: usize = 5;

    pub fn to_boxed(&self) -> Box<OwnedOutcome> {
        Box::new(OwnedOutcome { reply: OwnedReply::new(&self.reply), fault: self.fault })
    }

    /// Whether the request failed for lack of an answer, and not with an error of the server's own.
    pub fn is_unanswered(&self) -> bool {
        self.fault.is_some_and(|fault| {
            fault != Fault::Remote || self.reply == Reply::Error(line_of(fault))
        })
    }

    /// Higher is worse.
    pub fn rank(&self) -> usize {
        match self.reply {
            Reply::Failed(_) => 4,
            Reply::Error(_) => 3,
            _ if self.fault.is_some() => 2,
            Reply::Miss
            | Reply::LeaseMiss { .. }
            | Reply::NotFound
            | Reply::NotStored
            | Reply::Exists => 1,
            _ => 0,
        }
    }
}

/// What a cache that holds nothing, and never will, answers.
pub fn of_nothing(command: Command) -> Reply<'static> {
    match command {
        Command::Store(_) => Reply::NotStored,
        Command::FlushAll(_) | Command::DeletePrefix => Reply::Ok,
        _ if command.is_change() => Reply::NotFound,
        _ => Reply::Miss,
    }
}

/// The error line for a fault, in mcrouter's words.
pub fn line_of(fault: Fault) -> &'static [u8] {
    match fault {
        Fault::Down => b"SERVER_ERROR unavailable",
        Fault::ConnectError => b"SERVER_ERROR connection error",
        Fault::ConnectTimeout => b"SERVER_ERROR connection timeout",
        Fault::Timeout => b"SERVER_ERROR timeout",
        Fault::Remote => b"SERVER_ERROR remote error",
        Fault::Busy => b"SERVER_ERROR 307 busy",
        Fault::Local => b"SERVER_ERROR local error",
    }
}
