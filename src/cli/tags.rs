//! For `lookaside why`: whether the tags of a stored value still let it be a hit.

use serde::Serialize;

use super::connection::ServerOptions;
use crate::base::time::unix_time;
use crate::client::tag_format::{self, TAGGED_FLAG};
use crate::protocol::{Command, Explanation, Fetch, KeyState, Reply, Request};
use crate::server::StartError;

/// One tag of a value.
#[derive(Serialize)]
pub struct Tag {
    pub name: String,
    pub is_current: bool,
    /// What the servers know of the tag's key, if the tag is outdated.
    pub explanation: Option<Explanation>,
}

pub fn explain(server: &ServerOptions, key: &[u8]) -> Result<Explanation, StartError> {
    let reply = server.ask(&Request::keyed(Command::Explain, key))?;
    let mut explanation = Explanation::default();
    explanation.merge(Explanation::of_reply(&reply.get(), unix_time()), &server.server.to_string());
    Ok(explanation)
}

/// The tags of the value that a get finds. There are none if it finds no tagged value.
pub fn check(
    server: &ServerOptions,
    key: &[u8],
    explanation: &Explanation,
) -> Result<Vec<Tag>, StartError> {
    let Some(item) = explanation.findings.iter().find_map(|finding| match &finding.state {
        KeyState::Stored(item) => Some(item),
        _ => None,
    }) else {
        return Ok(Vec::new());
    };
    if item.is_outdated || item.flags.is_some_and(|flags| flags & TAGGED_FLAG == 0) {
        return Ok(Vec::new());
    }
    // Only a meta get can leave an item unused. But it would win the right to refresh a stale one,
    // and memcached, which gives no flags here, does not say which those are.
    let fetch = Fetch { counts_as_use: false, can_win: item.flags.is_some(), ..Fetch::PLAIN };
    let peek = |key: &[u8]| server.ask(&Request::keyed(Command::Get(fetch), key));
    let reply = peek(key)?;
    let Reply::Hit(hit) = reply.get() else { return Ok(Vec::new()) };
    let (generations, _) = tag_format::decode(hit.flags, hit.value).unwrap_or_default();
    let mut tags = Vec::new();
    for (name, generation) in generations {
        let reply = peek(name.as_bytes())?;
        let is_current = matches!(reply.get(), Reply::Hit(it) if it.value == generation.as_bytes());
        let explanation = (!is_current).then(|| explain(server, name.as_bytes())).transpose()?;
        tags.push(Tag { name, is_current, explanation });
    }
    Ok(tags)
}
