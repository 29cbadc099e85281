//! `why`, and the sources of deletes that the store keeps for it.

use super::owner::Owner;
use crate::base::time::UnixTime;
use crate::protocol::{
    Finding, KeyRemoval, KeyState, Origin, RemovalCause, Reply, Request, StoredItem, encode,
    escaped,
};
use crate::server::mailbox::Call;
use crate::store::{Cause, Fate, Kind, Removal, Source};

/// Roughly what a search of the removals costs, as bytes copied.
const SEARCH_COST_BYTES: usize = 1 << 20;

/// Who has asked for this delete or flush.
#[inline]
pub fn source_of<'a>(request: &Request<'a>) -> Source<'a> {
    match Origin::of(request) {
        Some(origin) => Source { label: Some(origin.label), time: origin.unix_time.map(UnixTime) },
        None => Source { label: Some(KeyRemoval::BY_CLIENT), time: None },
    }
}

impl Owner<'_> {
    #[cold]
    pub(super) fn explain(&mut self, call: &Call, out: &mut Vec<u8>) {
        if let Some(failure) = self.settings.allows.forbidden_by_flag(&call.request.command) {
            return encode(call.request, &Reply::Failed(failure), out);
        }
        let (key, now) = (call.key.bytes, self.now());
        let state = match self.shard.fate(call.key, now) {
            Fate::Stored(item, written) => KeyState::Stored(StoredItem {
                value_bytes: Some(item.value_bytes),
                flags: Some(item.flags),
                stored_bytes: item.stored_bytes,
                expires: (item.expires != UnixTime::NEVER).then_some(item.expires.0),
                written_from: written.from.map(|time| time.0),
                written_until: written.until.map(|time| time.0),
                idle_seconds: item.recency.idle_seconds(now),
                was_fetched: item.recency.was_fetched(),
                is_outdated: item.state.kind == Kind::Outdated,
                is_placeholder: item.state.kind == Kind::Placeholder,
                is_on_flash: item.is_on_flash,
            }),
            Fate::Removed(removal) => KeyState::Gone(described(removal, key)),
            Fate::Unknown { records_from, covered_by } => KeyState::Unknown {
                records_from: Some(records_from.0),
                covered_by: covered_by.map(|removal| described(removal, key)),
            },
        };
        let mut explanation = self.key_rules.explain(key);
        explanation.findings.push(Finding { server: None, now: now.0, state });
        encode(call.request, &Reply::Explained(&explanation.into_json()), out);
        self.charge(SEARCH_COST_BYTES);
    }
}

fn described(Removal { cause, at, source }: Removal, key: &[u8]) -> KeyRemoval {
    let prefix = match cause {
        Cause::PrefixDeleted { bytes } => key.get(..bytes.into()),
        _ => None,
    };
    KeyRemoval {
        cause: match cause {
            Cause::Expired => RemovalCause::Expired,
            Cause::Evicted { was_fetched: true } => RemovalCause::Evicted,
            Cause::Evicted { was_fetched: false } => RemovalCause::EvictedUnread,
            Cause::Deleted => RemovalCause::Deleted,
            Cause::PrefixDeleted { .. } => RemovalCause::PrefixDeleted,
            Cause::Flushed => RemovalCause::Flushed,
            Cause::Swept => RemovalCause::Swept,
            Cause::FailedSet => RemovalCause::FailedSet,
            Cause::DroppedFill => RemovalCause::DroppedFill,
            Cause::Unreadable => RemovalCause::Unreadable,
        },
        at: at.0,
        prefix: prefix.map(|prefix| escaped(prefix).to_string()),
        by: source.label.map(str::to_owned),
        read_at: source.time.map(|time| time.0),
    }
}
