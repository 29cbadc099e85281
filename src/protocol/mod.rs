//! Bytes to requests, and replies to bytes. The text, meta and binary
//! protocols share one [`Request`] and one [`Reply`]. Nothing here knows the store.

mod binary;
mod catch_up;
mod command;
mod explanation;
mod invalidation;
pub mod login;
pub mod marker;
mod meta;
mod origin;
mod parser;
mod parser_state;
mod reply;
mod request;
mod run;
mod text;
mod tokens;
pub mod udp;
pub mod upstream;

#[cfg(test)]
mod tests;

pub use catch_up::{CatchUp, CatchUpOutcome, CatchUpScope};
pub use command::{
    Arithmetic, Command, Delete, Detail, Direction, Dump, Exptime, Fetch, FlashSetting, Listing,
    MAX_HOLD_OFF_SECONDS, McrouterGroup, StatsGroup, StoreCommand, StoreMode, Topic, Topics,
};
pub use explanation::{Explanation, Finding, KeyRemoval, KeyState, RemovalCause, StoredItem};
pub use invalidation::{Invalidation, Record};
pub use origin::{Origin, OriginKind};
pub use parser::{Parser, Protocols, guess_key};
pub use parser_state::ParserState;
pub use reply::{Failure, Hit, Listed, OwnedReply, Reply};
pub use request::{Form, ItemLimit, MAX_KEY_BYTES, Request, is_separator};
pub use run::{RunEncoder, Staging};
pub use text::{MAX_GET_BYTES, escaped, printable, url_encoded};

/// What `version` answers. Clients parse it, and some reject any other form.
pub const MEMCACHED_VERSION: &str = "1.6.45";

/// Tells a client that another holds the lease. A token of 0 is no lease at all.
pub const HOT_MISS_TOKEN: u64 = 1;

/// No lease has this token, so a guarded fill with it is dropped.
pub const VOID_GUARD_TOKEN: u64 = 1;

/// Appends the reply to `request`, in the form that the request came in.
#[inline]
pub fn encode(request: &Request, reply: &Reply, out: &mut Vec<u8>) {
    match request.form {
        Form::Text { quiet: true, .. } => {}
        Form::Text { with_cas, .. } => text::encode(request, with_cas, reply, out),
        Form::Meta { quiet, .. } => meta::encode(request, quiet, reply, out),
        Form::Binary { opcode, opaque } => binary::encode(request, opcode, opaque, reply, out),
    }
}

/// The same for a hit with omitted bytes. Returns where in `out` they belong, unless the reply does
/// not show the value.
pub fn encode_around(request: &Request, hit: Hit, out: &mut Vec<u8>) -> Option<usize> {
    encode(request, &Reply::Hit(hit), out);
    let line_end_bytes = match request.form {
        Form::Text { quiet, .. } => (!quiet).then_some(tokens::LINE_END.len())?,
        Form::Meta { .. } => {
            meta::shows_value(request, &hit, true).then_some(tokens::LINE_END.len())?
        }
        Form::Binary { .. } => 0,
    };
    Some(out.len() - line_end_bytes - hit.value.len())
}

/// Whether a hit's reply to this get could have the value in it.
pub fn may_show_value(request: &Request) -> bool {
    !matches!(request.form, Form::Meta { .. })
        || tokens::words(request.meta_flags).any(|word| word[0] == b'v')
}

/// Replaces a run of replies by one error, in the same protocol.
pub fn replace_by_failure(replies: &mut Vec<u8>, failure: Failure) {
    let form = binary::form_of_reply(replies).unwrap_or(Form::TEXT);
    replies.clear();
    encode(&Request::from(Command::Fail(failure)).in_form(form), &Reply::Failed(failure), replies);
}
