//! `get __mcrouter__.NAME`: questions about the router, in the guise of keys.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::shared::{ConfigOrigin, ConfigSnapshot, SharedRouter};
use crate::protocol::Request;
use crate::topology::{Operation, Pool, Query, RouteId, Topology};

pub const QUESTION_PREFIX: &[u8] = b"__mcrouter__.";
/// Of a configuration. Each question copies it, and a client can ask many at once.
pub const MAX_SHOWN_BYTES: usize = 1 << 20;

/// What a router tells of its configuration's text. It tells none of a deployment file's, which
/// may have passwords.
#[derive(Debug, Default)]
pub struct ConfigSources {
    /// The JSON as it was given, if that was on the command line.
    pub inline_json: Option<String>,
    pub preprocessed_json: Option<String>,
    /// The MD5 digest of each imported file, by its path.
    pub imports: BTreeMap<String, String>,
}

#[inline]
pub fn question<'a>(request: &Request<'a>) -> Option<&'a [u8]> {
    request.key.strip_prefix(QUESTION_PREFIX).filter(|_| request.command.is_read())
}

#[cold]
pub fn answer(
    question: &[u8],
    shared_router: &SharedRouter,
    snapshot: &ConfigSnapshot,
    now: Duration,
) -> String {
    let (topology, origin, policy) = (snapshot.topology(), &snapshot.origin, &shared_router.policy);
    let call = |name: &[u8]| question.strip_prefix(name)?.strip_prefix(b"(")?.strip_suffix(b")");
    if let Some(arguments) = call(b"route") {
        return trace(topology, arguments, now, Topology::list_servers);
    }
    if let Some(arguments) = call(b"route_handles") {
        return trace(topology, arguments, now, Topology::list_routes);
    }
    if let Some(name) = call(b"options") {
        let found = shared_router.options().find(|(known, _)| known.as_bytes() == name);
        let unknown = || format!("ERROR: options: option {} not found", name.escape_ascii());
        return found.map_or_else(unknown, |(_, value)| value);
    }
    match question {
        b"version" => format!("lookaside {}", env!("CARGO_PKG_VERSION")),
        b"config_age" => now.saturating_sub(origin.read_at).as_secs().to_string(),
        b"config_file" => origin.file.clone(),
        b"config_md5_digest" => origin.md5_digest.clone(),
        b"config_sources_info" => format!("{:#}", sources_info(origin)),
        b"config" => origin.sources.inline_json.clone().unwrap_or_else(|| {
            "ERROR: the configuration is in a file; see config_file and preprocessed_config".into()
        }),
        b"preprocessed_config" => origin.sources.preprocessed_json.clone().unwrap_or_else(|| {
            format!("ERROR: only mcrouter's JSON is shown, up to {} MB", MAX_SHOWN_BYTES >> 20)
        }),
        b"hostid" => (policy.host_id as u32).to_string(),
        b"pools" => pools(topology).to_string(),
        b"options" => shared_router.options().map(|(name, it)| format!("{name} {it}\n")).collect(),
        _ => format!("ERROR: unknown command: {}", question.escape_ascii()),
    }
}

fn trace(
    topology: &Topology,
    arguments: &[u8],
    now: Duration,
    list: fn(&Topology, &[RouteId], &Query) -> String,
) -> String {
    let mut arguments = arguments.splitn(2, |&byte| byte == b',');
    let operation = arguments.next().and_then(|name| Operation::named(str::from_utf8(name).ok()?));
    let (Some(operation), Some(key)) = (operation, arguments.next()) else {
        return "ERROR: it needs an operation and a key, as in route(get,KEY)".into();
    };
    let (prefix_bytes, targets) = topology.targets(key);
    let query =
        Query { key: &key[prefix_bytes..], operation, unix_time: now.as_secs() as u32, serial: 0 };
    list(topology, targets.routes(), &query)
}

fn sources_info(origin: &ConfigOrigin) -> Value {
    let mut info = json!({"mcrouter_config": origin.md5_digest});
    if origin.sources.inline_json.is_none() {
        info["config_file"] = json!(origin.file);
    }
    if !origin.sources.imports.is_empty() {
        info["config_import"] = json!(origin.sources.imports);
    }
    info
}

fn pools(topology: &Topology) -> Value {
    let entry = |pool: &Pool| {
        let servers = topology.destinations[pool.destinations.clone()].iter();
        (pool.name.clone(), servers.map(|server| server.name.to_string()).collect())
    };
    Map::from_iter(topology.pools.iter().map(entry)).into()
}
