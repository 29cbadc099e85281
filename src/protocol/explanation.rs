//! The reply to `why`: one line of JSON, which a router merges from those of its servers.

use serde::{Deserialize, Serialize};

use super::reply::Reply;

/// The longest line that a router or a tool reads is a little longer.
const MAX_BYTES: usize = 8000;

/// All that is known about one key. Its times are Unix times.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// One for each server that may have the key, in the order in which a get tries them.
    pub findings: Vec<Finding>,
    /// The templates that can name the key.
    pub templates: Vec<String>,
    /// Gets miss whatever is stored, because invalidation lags or distrusts the key's table.
    pub must_miss: bool,
    /// Some findings or templates did not fit.
    pub is_cut_short: bool,
}

/// What one server knows of the key.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// `None` for the server that answers.
    pub server: Option<String>,
    /// By that server's clock.
    pub now: u32,
    #[serde(flatten)]
    pub state: KeyState,
}

/// Whether a server has the key, and if not, why.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum KeyState {
    Stored(StoredItem),
    Gone(KeyRemoval),
    /// No record says what became of the key, if it was ever stored.
    Unknown {
        /// Every removal after this time is on record. `None` if the server keeps no record.
        records_from: Option<u32>,
        /// The latest flush or prefix delete that would have removed the key.
        covered_by: Option<KeyRemoval>,
    },
    Unanswered {
        error: String,
    },
}

/// An item that a server has. Only lookaside tells the fields that are optional.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredItem {
    pub value_bytes: Option<usize>,
    pub flags: Option<u32>,
    pub stored_bytes: usize,
    /// `None` is never.
    pub expires: Option<u32>,
    /// The value was last written between these two times.
    pub written_from: Option<u32>,
    pub written_until: Option<u32>,
    pub idle_seconds: u32,
    pub was_fetched: bool,
    pub is_outdated: bool,
    pub is_placeholder: bool,
    pub is_on_flash: bool,
}

/// The end of an item.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRemoval {
    pub cause: RemovalCause,
    pub at: u32,
    /// Of a prefix delete, percent-encoded.
    pub prefix: Option<String>,
    /// For a delete of any kind: `client`, or an [`Origin`](super::Origin)'s label. `None` if that
    /// is not known.
    pub by: Option<String>,
    /// The origin's time.
    pub read_at: Option<u32>,
}

impl KeyRemoval {
    pub const BY_CLIENT: &str = "client";
}

/// What ended an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalCause {
    Expired,
    Evicted,
    EvictedUnread,
    Deleted,
    PrefixDeleted,
    Flushed,
    /// By a flush or a prefix delete that is no longer on record. Its time is when the item was freed.
    Swept,
    /// A set failed, and took the old value with it.
    FailedSet,
    /// A guarded fill came after a change of the key.
    DroppedFill,
    /// Its value on flash was damaged, or could not be read.
    Unreadable,
}

impl Explanation {
    /// From any reply to `why`, or to the `me` that stands in for it.
    pub fn of_reply(reply: &Reply, now: u32) -> Self {
        let unanswered =
            |line: &[u8]| KeyState::Unanswered { error: line.escape_ascii().to_string() };
        let state = match *reply {
            Reply::Explained(json) => match serde_json::from_slice(json) {
                Ok(explanation) => return explanation,
                Err(_) => unanswered(b"its answer cannot be read"),
            },
            Reply::Listed(item) => KeyState::Stored(StoredItem {
                stored_bytes: item.stored_bytes,
                expires: item.expires.map(|it| now.saturating_add(it.saturating_sub(item.now))),
                idle_seconds: item.idle_seconds,
                was_fetched: item.was_fetched,
                ..StoredItem::default()
            }),
            Reply::Miss => KeyState::Unknown { records_from: None, covered_by: None },
            Reply::Failed(failure) => unanswered(failure.line().as_bytes()),
            Reply::Error(line) => unanswered(line),
            _ => unanswered(b"its answer does not suit the question"),
        };
        Self { findings: vec![Finding { server: None, now, state }], ..Self::default() }
    }

    /// Adds what `server` has said.
    pub fn merge(&mut self, other: Self, server: &str) {
        for finding in other.findings {
            let server = finding.server.or_else(|| Some(server.into()));
            self.findings.push(Finding { server, ..finding });
        }
        for template in other.templates {
            if !self.templates.contains(&template) {
                self.templates.push(template);
            }
        }
        self.must_miss |= other.must_miss;
        self.is_cut_short |= other.is_cut_short;
    }

    /// The bytes of [`Reply::Explained`].
    pub fn into_json(mut self) -> Vec<u8> {
        loop {
            let json = serde_json::to_vec(&self).unwrap_or_default();
            if json.len() <= MAX_BYTES {
                return json;
            }
            self.is_cut_short = true;
            match self.templates.len() {
                0 => drop(self.findings.pop()),
                count => self.templates.truncate(count / 2),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_explanation_loses_templates_before_findings_and_says_so() {
        let mut explanation = Explanation::of_reply(&Reply::Miss, 1);
        explanation.templates = vec!["t=\r\n".repeat(50); 100];
        let json = explanation.into_json();
        assert!(json.len() <= MAX_BYTES && !json.contains(&b'\n'));
        let read = Explanation::of_reply(&Reply::Explained(&json), 2);
        assert_eq!(read.findings, Explanation::of_reply(&Reply::Miss, 1).findings);
        assert!(read.is_cut_short && !read.templates.is_empty());
    }
}
