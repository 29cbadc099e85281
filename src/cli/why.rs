//! The text of `lookaside why`. It says only what the servers know, and says so where they do not.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::tags::Tag;
use crate::protocol::{
    Explanation, Finding, KeyRemoval, KeyState, Origin, OriginKind, RemovalCause, StoredItem,
    escaped,
};

pub fn json(explanation: &Explanation, tags: &[Tag]) -> String {
    #[derive(Serialize)]
    struct Output<'a> {
        #[serde(flatten)]
        explanation: &'a Explanation,
        tags: &'a [Tag],
    }
    serde_json::to_string(&Output { explanation, tags }).unwrap_or_default() + "\n"
}

pub fn text(key: &[u8], explanation: &Explanation, tags: &[Tag]) -> String {
    let (key, mut lines) = (escaped(key).to_string(), Vec::new());
    for Finding { server, now, state } in &explanation.findings {
        let server = server.as_deref().unwrap_or("the server");
        let (heading, details) = match state {
            KeyState::Stored(item) => (format!("{key} is on {server}"), of_item(item, *now)),
            KeyState::Gone(removal) => {
                (format!("{key} is not on {server}"), vec![("cause", of_removal(removal, *now))])
            }
            KeyState::Unknown { records_from, covered_by } => {
                (format!("{key} is not on {server}"), of_unknown(*records_from, covered_by, *now))
            }
            KeyState::Unanswered { error } => {
                (format!("{key} may be on {server}"), vec![("no answer", error.clone())])
            }
        };
        lines.push(heading);
        lines.extend(details.into_iter().map(|(name, text)| format!("  {name:10} {text}")));
    }
    if explanation.findings.is_empty() {
        lines.push(format!("{key} is routed to no server"));
    }
    if explanation.must_miss {
        lines.push(
            "Gets of it miss for now, because invalidation is behind or distrusts its table".into(),
        );
    }
    if !tags.is_empty() {
        lines.push(match tags.iter().all(|tag| tag.is_current) {
            true => "Its tags are current".into(),
            false => "Readers that check its tags miss it".into(),
        });
        lines.extend(tags.iter().map(|tag| format!("  {} {}", tag.name, of_tag(tag))));
    }
    lines.push(match explanation.templates.is_empty() {
        true => "No template that is known here can name it".into(),
        false => "Templates that can name it".into(),
    });
    lines.extend(explanation.templates.iter().map(|template| format!("  {template}")));
    lines.extend(explanation.is_cut_short.then(|| "Some servers or templates are left out".into()));
    // All of it has come from a server, and may go to a terminal.
    lines.iter().map(|line| line.replace(char::is_control, "?") + "\n").collect()
}

fn of_tag(tag: &Tag) -> String {
    let Some(explanation) = &tag.explanation else { return "is current".into() };
    if explanation.must_miss {
        return "misses for now, because invalidation is behind or distrusts its table".into();
    }
    let cause = explanation.findings.first().map(|Finding { now, state, .. }| match state {
        KeyState::Stored(item) => {
            let at = item.written_until.map(|time| format!(" by {}", when(time, *now)));
            format!(
                "it went and was made anew{}, so the cause is not known",
                at.unwrap_or_default()
            )
        }
        KeyState::Gone(removal) => of_removal(removal, *now),
        KeyState::Unknown { covered_by: Some(removal), .. } => of_removal(removal, *now),
        KeyState::Unknown { .. } => "it is absent, and no record says why".into(),
        KeyState::Unanswered { error } => format!("its server gives no answer: {error}"),
    });
    format!("is outdated: {}", cause.as_deref().unwrap_or("it is routed to no server"))
}

fn of_item(item: &StoredItem, now: u32) -> Vec<(&'static str, String)> {
    let stored = format!("{} with its key and header", bytes(item.stored_bytes));
    let size = match item.value_bytes.map(bytes) {
        Some(value) if item.is_on_flash => {
            format!("{value} on flash, and {} in memory", bytes(item.stored_bytes))
        }
        Some(value) => format!("{value}, or {stored}"),
        None => stored,
    };
    let ago = |time: u32| span(now.saturating_sub(time));
    let age = match (item.written_from, item.written_until) {
        (Some(from), Some(until)) if from == until => {
            format!("{}, written at {}", ago(from), date(from))
        }
        (Some(from), Some(until)) => format!("between {} and {}", ago(until), ago(from)),
        (_, Some(until)) => format!("at least {}: it was written before a restart", ago(until)),
        _ => "not known".into(),
    };
    let idle = span(item.idle_seconds);
    let mut details = vec![
        ("size", size),
        ("age", age),
        ("ttl", item.expires.map_or("none".into(), |time| span(time.saturating_sub(now)))),
        ("last read", if item.was_fetched { format!("about {idle} ago") } else { "never".into() }),
    ];
    details.extend(item.is_outdated.then(|| ("state", "marked as stale".into())));
    details.extend(item.is_placeholder.then(|| ("state", "a placeholder for a fill".into())));
    details
}

fn of_unknown(
    records_from: Option<u32>,
    covered_by: &Option<KeyRemoval>,
    now: u32,
) -> Vec<(&'static str, String)> {
    let cause = match records_from {
        Some(time) => {
            format!("not known: it was never stored here, or went by {}", when(time, now))
        }
        None => "not known: this server keeps no record".into(),
    };
    let note = |removal| ("note", format!("any item that it had was {}", of_removal(removal, now)));
    [("cause", cause)].into_iter().chain(covered_by.as_ref().map(note)).collect()
}

fn of_removal(removal: &KeyRemoval, now: u32) -> String {
    let (at, by) = (when(removal.at, now), of_source(removal));
    match removal.cause {
        RemovalCause::Expired => format!("expired at {at}"),
        RemovalCause::Evicted => format!("evicted at {at}"),
        RemovalCause::EvictedUnread => format!("evicted at {at}, without ever being read"),
        RemovalCause::Deleted => format!("deleted at {at} {by}"),
        RemovalCause::PrefixDeleted => {
            let prefix = removal.prefix.as_deref().unwrap_or_default();
            format!("deleted with the prefix {prefix} at {at} {by}")
        }
        RemovalCause::Flushed => format!("flushed at {at} {by}"),
        RemovalCause::Swept => {
            format!("removed by {at}, by a flush or a prefix delete that is no longer on record")
        }
        RemovalCause::FailedSet => {
            format!("a set failed at {at}, for the size of its value or for lack of memory")
        }
        RemovalCause::Unreadable => format!("lost at {at}, when it could not be read from flash"),
        RemovalCause::DroppedFill => {
            format!("a fill was dropped at {at}, because the key may have changed since its miss")
        }
    }
}

fn of_source(removal: &KeyRemoval) -> String {
    let Some(label) = &removal.by else { return "by someone who is not on record".into() };
    let origin = Origin { label, unix_time: removal.read_at };
    let mut candidates = Vec::from_iter(origin.tables().iter().map(|table| format!("to {table}")));
    if origin.may_be_statement() {
        candidates.push("whose statement named the key".into());
    }
    let which =
        if candidates.is_empty() { String::new() } else { format!(" {}", candidates.join(" or ")) };
    let read = origin.unix_time.map(|time| format!(", read from the log at {}", date(time)));
    let read = read.unwrap_or_default();
    match origin.kind() {
        Some(OriginKind::Commit) => format!("by a commit{which}{read}"),
        Some(OriginKind::Repeat) => format!("by --delete-again, after a commit{which}{read}"),
        Some(OriginKind::Pipeline) => {
            format!("by invalidation, for a change{which} or a gap in the log{read}")
        }
        Some(OriginKind::Router) => "by a router, for a change that the server had missed".into(),
        None if label == KeyRemoval::BY_CLIENT => "by a client".into(),
        None => format!("by a client that calls itself {label}"),
    }
}

fn when(time: u32, now: u32) -> String {
    format!("{} ({} ago)", date(time), span(now.saturating_sub(time)))
}

fn date(time: u32) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.into())).to_string()
}

fn bytes(count: usize) -> String {
    format!("{count} {}", if count == 1 { "byte" } else { "bytes" })
}

/// Its largest unit is the day, since months and years differ in length.
fn span(seconds: u32) -> String {
    const DAY: u32 = 24 * 3600;
    let rest = humantime::format_duration(Duration::from_secs((seconds % DAY).into()));
    match (seconds / DAY, seconds % DAY) {
        (0, _) => rest.to_string(),
        (days, 0) => format!("{days}d"),
        (days, _) => format!("{days}d {rest}"),
    }
}
