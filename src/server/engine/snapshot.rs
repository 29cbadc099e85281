//! A session between two requests, as plain data that another process can go on from.

use std::mem;

use serde::{Deserialize, Serialize};

use super::dump::DumpProgress;
use super::guards::Guards;
use crate::io::Output;
use crate::protocol::ParserState;
use crate::router::Leases;
use crate::store::Token;

/// Whether a client has logged in.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AuthState {
    /// No login is asked for.
    #[default]
    Anonymous,
    Outside {
        steps: u8,
    },
    LoggedIn,
}

/// All of a session that must move with its connection. Programs of different versions exchange this,
/// so a field keeps its serialized name and its meaning.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionSnapshot {
    #[serde(rename = "standing")]
    pub(super) auth: AuthState,
    #[serde(rename = "bookmark")]
    pub(super) parser: ParserState,
    #[serde(with = "serde_bytes")]
    pub(super) input: Vec<u8>,
    #[serde(with = "as_bytes")]
    pub output: Output,
    pub(super) is_finished: bool,
    #[serde(rename = "is_unheard")]
    pub(super) is_peer_gone: bool,
    pub(super) guards: Option<Box<Guards<Token>>>,
    pub(super) routed_guards: Option<Box<Guards<Leases>>>,
    /// The client is a router, which guards its own clients, or the pipeline.
    pub(super) is_shared: bool,
    #[serde(rename = "walk")]
    pub(super) dump: Option<Box<DumpProgress>>,
    pub(super) watches: Option<u8>,
}

/// An output is serialized as one string of bytes.
mod as_bytes {
    use serde::{Deserializer, Serializer};

    use crate::io::Output;

    pub fn serialize<S: Serializer>(output: &Output, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&Vec::from_iter(output.slices()).concat())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Output, D::Error> {
        serde_bytes::deserialize::<Vec<u8>, _>(deserializer).map(Output::from)
    }
}

impl SessionSnapshot {
    /// For a store with other shards, where the dump's position would mean other keys.
    pub fn restart_dump(&mut self) {
        self.dump.iter_mut().for_each(|dump| dump.restart());
    }

    /// Of its unread input and its unsent replies.
    pub fn buffered_bytes(&self) -> usize {
        self.input.len() + self.output.len()
    }

    /// Has the connection closed once the output is sent.
    pub fn finish(&mut self) {
        *self = Self { output: mem::take(&mut self.output), is_finished: true, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_first_version_sends_is_still_understood() {
        let sent = serde_json::json!({
            "bookmark": { "InGet": { "leases": false, "with_cas": true, "touch": 60 } },
            "input": [1], "output": [2], "is_finished": true, "is_unheard": true, "watches": 3,
            "guards": { "newer": { "4": 5 }, "older": {}, "older_until": 6, "in_doubt_until": 7 },
            "walk": { "position": { "shard": 1, "reversed_hash": 8 }, "room": 9, "sizes": { "32": 1 } },
        });
        let snapshot: SessionSnapshot = serde_json::from_value(sent.clone()).unwrap();
        let mut resent = serde_json::to_value(snapshot).unwrap();
        resent["guards"].as_object_mut().unwrap().remove("newer_until");
        sent.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&resent[name], value));
    }
}
