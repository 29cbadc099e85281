//! `catch_up`, which waits until the deletes of every earlier commit have been made.

use std::time::Duration;

use super::reply::Failure;
use super::tokens::number;

const DEFAULT_TIMEOUT_MS: u32 = 1000;
const MAX_TIMEOUT_MS: u32 = 60_000;

/// The answer to a `catch_up`.
pub type CatchUpOutcome = Result<(), Failure>;

/// The arguments of a `catch_up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CatchUp {
    pub timeout_ms: u32,
    pub scope: CatchUpScope,
}

/// Whose deletes a `catch_up` waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CatchUpScope {
    /// Those of the keys that this process serves. A router that follows no database asks others.
    Served,
    /// Those that this process's own pipeline makes in its cluster. A router asks its peers this,
    /// so that they do not ask it in turn.
    Cluster,
    /// The same for all clusters of the region.
    Region,
}

impl CatchUp {
    pub(super) fn parse(arguments: &[&[u8]]) -> Result<Self, Failure> {
        let (timeout_ms, scope) = match arguments {
            [] => (Some(DEFAULT_TIMEOUT_MS), CatchUpScope::Served),
            [timeout] => (number(timeout), CatchUpScope::Served),
            [timeout, b"cluster"] => (number(timeout), CatchUpScope::Cluster),
            [timeout, b"region"] => (number(timeout), CatchUpScope::Region),
            _ => return Err(Failure::BadCatchUp),
        };
        let timeout_ms = timeout_ms.filter(|&timeout_ms| timeout_ms <= MAX_TIMEOUT_MS);
        Ok(Self { timeout_ms: timeout_ms.ok_or(Failure::BadCatchUp)?, scope })
    }

    pub fn timeout(self) -> Duration {
        Duration::from_millis(self.timeout_ms.into())
    }

    /// The command, as it is sent to a server.
    pub fn line(self) -> String {
        let scope = match self.scope {
            CatchUpScope::Served => "",
            CatchUpScope::Cluster => " cluster",
            CatchUpScope::Region => " region",
        };
        format!("catch_up {}{scope}\r\n", self.timeout_ms)
    }

    /// `None` if the line, which has no ending, is none of the command's answers.
    pub fn outcome_of(line: &[u8]) -> Option<CatchUpOutcome> {
        match Failure::of_line(line) {
            Some(
                failure @ (Failure::CatchUpTimeout
                | Failure::NotFollowing
                | Failure::FollowsReplica
                | Failure::LogIncomplete
                | Failure::AsynchronousRoute
                | Failure::Unconfirmed),
            ) => Some(Err(failure)),
            _ => (line == b"OK").then_some(Ok(())),
        }
    }
}
