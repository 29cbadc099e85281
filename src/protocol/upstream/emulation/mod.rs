//! Leases and hold-offs on memcached, which takes their placeholders for items.
//!
//! A command whose result depends on the item goes out together with a look at the key. If the look
//! finds a placeholder, the command is answered as if the key were absent, and the placeholder's
//! lease is voided, as lookaside does for any write. A command that creates an item is sent again.
//!
//! The look is an `me`, which has no effect on an item. Only if that shows a placeholder's size does
//! an `mg` follow, for the flags. It may claim the right to refresh an outdated item, which is given back.

mod steps;

use super::meta::{MAX_ENCODABLE_BYTES, TOKEN_OFFSET};
use super::placeholder::{Kind, LEASE_SECONDS, Look, Placeholder};
use crate::protocol::command::{
    Arithmetic, Command, Delete, Exptime, Fetch, StoreCommand, StoreMode,
};
use crate::protocol::reply::{Failure, Hit, OwnedReply, Reply};
use crate::protocol::request::{Form, Request};
pub use steps::hold_off;

/// A request that takes several commands, and how far it has come.
pub struct Emulation {
    command: Command,
    form: Form,
    key: Box<[u8]>,
    meta_flags: Box<[u8]>,
    value: Box<[u8]>,
    step: Step,
    attempts: u8,
    /// While an `mg` checks what an `me` has shown: that, and the replies that came with it.
    suspicion: Option<(EarlierReplies, OwnedReply)>,
    /// The CAS value of an outdated item, if a look has claimed the right to refresh it.
    claimed: Option<u64>,
}

/// What was sent last.
#[derive(Clone, Copy)]
enum Step {
    /// The command alone, whose reply shows a placeholder by its value.
    Reading,
    /// An `add` of a lease's placeholder, and a read of the key.
    Claiming,
    LookThenCommand,
    CommandThenLook,
    /// The look alone, since the command would make an item of a placeholder.
    Looking,
    /// The command that followed such a look.
    Finishing,
    /// The voiding of a placeholder, after which the key is answered as absent.
    Voiding {
        has_appended: bool,
    },
}

/// The replies to those commands of a step that are not its last.
#[derive(Default)]
pub struct EarlierReplies {
    pub look: Look,
    pub other: Option<OwnedReply>,
}

/// Whether the request needs no emulation, whatever the key holds.
#[inline]
pub fn is_plain(command: &Command) -> bool {
    match command {
        Command::Get(fetch) => fetch.touch.is_none() && fetch.create.is_none(),
        Command::Store(store) => {
            let is_set = store.mode == StoreMode::Set && store.compare.is_none();
            (is_set && store.guard.is_none()) || store.mode == StoreMode::LeaseSet
        }
        _ => false,
    }
}

/// Whether a later step may change the item, so that a later request could overtake it.
pub fn takes_steps(command: Command) -> bool {
    !matches!(command, Command::Store(StoreCommand { guard: Some(_), .. }))
}

fn first_step(command: Command) -> Step {
    match command {
        Command::LeaseGet | Command::Get(Fetch { create: Some(_), .. }) => Step::Reading,
        Command::Guard { .. } => Step::Claiming,
        Command::Store(StoreCommand { mode: StoreMode::Replace, .. }) => Step::Looking,
        // After several appends, a placeholder could not be told by its size.
        _ if extends(command) => Step::Looking,
        Command::Store(_) | Command::Arithmetic(_) => Step::CommandThenLook,
        Command::Delete(Delete { invalidates, empties, compare, .. })
            if invalidates || empties.is_some() || compare.is_some() =>
        {
            Step::Looking
        }
        _ => Step::LookThenCommand,
    }
}

fn creates(command: Command) -> bool {
    match command {
        Command::Store(store) => store.mode == StoreMode::Add || store.creates,
        Command::Get(Fetch { create, .. }) | Command::Arithmetic(Arithmetic { create, .. }) => {
            create.is_some()
        }
        _ => false,
    }
}

/// Whether no later look could find what the key held.
fn removes(command: Command) -> bool {
    match command {
        Command::Touch(exptime) | Command::Get(Fetch { touch: Some(exptime), .. }) => {
            // Such a number is a date, which may be past.
            exptime.number() > Exptime::MAX_RELATIVE_SECONDS
        }
        command => matches!(command, Command::Delete(_)),
    }
}

fn extends(command: Command) -> bool {
    matches!(
        command,
        Command::Store(StoreCommand { mode: StoreMode::Append | StoreMode::Prepend, .. })
    )
}

/// The reply to a command that finds no item and makes none.
fn absent(command: Command) -> Reply<'static> {
    match command {
        Command::Store(StoreCommand {
            mode: StoreMode::Set | StoreMode::Replace,
            compare: Some(_),
            ..
        }) => Reply::NotFound,
        Command::Store(_) => Reply::NotStored,
        Command::Get(_) | Command::Inspect => Reply::Miss,
        Command::LeaseGet => lease(Some(0)),
        _ => Reply::NotFound,
    }
}

fn lease(token: Option<u64>) -> Reply<'static> {
    Reply::LeaseMiss { token, stale_value: &[], flags: 0 }
}

/// What a reply leads to.
enum Next<'a> {
    Answer(Reply<'a>),
    Take(Step),
    Void(Placeholder),
}

impl Emulation {
    fn request(&self) -> Request<'_> {
        let Self { command, form, key, meta_flags, value, .. } = self;
        Request { command: *command, form: *form, key, meta_flags, value }
    }

    /// Whether the command may have met a placeholder. `reply` is its own, if that came before the look.
    fn is_in_doubt(&self, look: &Look, reply: Option<&OwnedReply>) -> bool {
        let appended_bytes = match reply.map(OwnedReply::get) {
            Some(Reply::Stored { .. }) if extends(self.command) => self.value.len(),
            Some(Reply::Stored { .. } | Reply::Number(..) | Reply::NotFound) => return false,
            _ => 0,
        };
        look.is_suspect(self.key.len().min(MAX_ENCODABLE_BYTES) + appended_bytes)
    }

    /// `last` answers the last command of the step, and `earlier` the one before it.
    fn judge<'a>(&self, look: &Look, earlier: Option<Reply<'a>>, last: Reply<'a>) -> Next<'a> {
        match (self.step, last) {
            // The lease was filled first. An append has voided it already.
            (Step::Voiding { has_appended: false }, Reply::Exists) => {
                Next::Take(first_step(self.command))
            }
            (Step::Voiding { .. }, _) => Next::Answer(absent(self.command)),
            (_, Reply::Error(_) | Reply::Failed(_)) => Next::Answer(last),
            (Step::Reading | Step::Claiming, _) => self.judge_read(earlier, last),
            (Step::CommandThenLook, _) => self.judge_write(look, earlier.unwrap_or(last)),
            (Step::Looking, _) => match (look.placeholder(0), look.item) {
                (Some(placeholder), _) => Next::Void(placeholder),
                (None, None) if !creates(self.command) => Next::Answer(absent(self.command)),
                _ if extends(self.command) => Next::Take(Step::CommandThenLook),
                _ => Next::Take(Step::Finishing),
            },
            (Step::Finishing, Reply::Exists | Reply::NotFound) if self.is_plain_replace() => {
                Next::Take(Step::Looking)
            }
            (Step::Finishing, _) => Next::Answer(last),
            (Step::LookThenCommand, _) => self.judge_after_look(look, last),
        }
    }

    fn judge_read<'a>(&self, claim: Option<Reply<'a>>, read: Reply<'a>) -> Next<'a> {
        let hit = match (read, claim) {
            (Reply::Hit(hit), _) => hit,
            (_, Some(refusal @ (Reply::Error(_) | Reply::Failed(_)))) => {
                return Next::Answer(refusal);
            }
            _ if matches!(self.command, Command::Get(_)) => return Next::Answer(read),
            _ => return Next::Take(Step::Claiming),
        };
        let token = hit.cas.saturating_add(TOKEN_OFFSET);
        let is_own = matches!(claim, Some(Reply::Stored { cas, .. }) if cas == hit.cas);
        Next::Answer(match (self.command, Placeholder::in_hit(&hit)) {
            (Command::Get(_), Some(placeholder)) => return Next::Void(placeholder),
            (Command::Get(_), None) => read,
            (Command::Guard { .. }, Some(it)) if it.kind != Kind::HoldOff => {
                Reply::Number(token, Hit::default())
            }
            (Command::Guard { .. }, _) => Reply::NotFound,
            (_, Some(Placeholder { kind: Kind::Lease, ttl: Some(..=LEASE_SECONDS), .. })) => {
                lease(Some(token).filter(|_| is_own))
            }
            // The first to fill it changes the CAS value, and so does a later hold-off.
            (_, Some(_)) => lease(Some(token)),
            // The application's own meta commands have left it.
            _ if hit.is_outdated || ((hit.wins || hit.was_won) && hit.value.is_empty()) => {
                let token = Some(token).filter(|_| hit.wins);
                Reply::LeaseMiss { token, stale_value: hit.value, flags: hit.flags }
            }
            _ => read,
        })
    }

    fn judge_write<'a>(&self, look: &Look, reply: Reply<'a>) -> Next<'a> {
        let mode = if let Command::Store(store) = self.command { Some(store.mode) } else { None };
        let extends = extends(self.command);
        let appended_bytes = match reply {
            Reply::Stored { .. } if extends => self.value.len(),
            Reply::NotStored if mode == Some(StoreMode::Add) => 0,
            Reply::Exists | Reply::Failed(Failure::NotANumber) => 0,
            _ => return Next::Answer(reply),
        };
        match look.placeholder(appended_bytes) {
            Some(it) if it.kind == Kind::HoldOff && mode == Some(StoreMode::Add) => {
                Next::Answer(reply)
            }
            Some(placeholder) => Next::Void(placeholder),
            // What stood in its way has gone since, and may have been a placeholder.
            None if look.item.is_none() && !extends && creates(self.command) => {
                Next::Take(Step::CommandThenLook)
            }
            None if look.item.is_none() && !extends => Next::Answer(absent(self.command)),
            None => Next::Answer(reply),
        }
    }

    fn judge_after_look<'a>(&self, look: &Look, reply: Reply<'a>) -> Next<'a> {
        match (self.command, look.placeholder(0), reply) {
            // The placeholder of the hold-off has taken the place of any item.
            (Command::Delete(Delete { hold_off_seconds: 1.., .. }), placeholder, _) => {
                let had_item = look.item.is_some() && placeholder.is_none();
                Next::Answer(if had_item { Reply::Deleted } else { Reply::NotFound })
            }
            (Command::Delete(_), Some(it), _) if it.kind == Kind::HoldOff => Next::Void(it),
            (Command::Delete(_) | Command::Inspect, Some(_), _) => {
                Next::Answer(absent(self.command))
            }
            (_, Some(placeholder), _) => Next::Void(placeholder),
            (Command::Get(Fetch { can_win: true, .. }), None, Reply::Hit(hit))
                if self.claimed.is_some() =>
            {
                Next::Answer(Reply::Hit(Hit { wins: true, was_won: false, ..hit }))
            }
            _ => Next::Answer(reply),
        }
    }

    fn has_appended(&self) -> bool {
        extends(self.command) && matches!(self.step, Step::CommandThenLook)
    }

    fn is_plain_replace(&self) -> bool {
        matches!(self.command, Command::Store(StoreCommand { compare: None, .. }))
    }
}
