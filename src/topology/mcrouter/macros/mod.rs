//! mcrouter's preprocessor, which turns JSON with macros into the plain JSON that is compiled.
//!
//! It runs before [`crate::topology::Topology::compile`], so that a topology's recipe has the
//! expanded text and does not depend on files that have changed since.

mod budget;
mod builtins;
mod call;
mod definitions;
mod error;
mod expander;
mod hashing;
mod loops;
mod scope;
mod syntax;
mod values;

#[cfg(test)]
mod tests;

use std::io::{self, Cursor};
use std::net::IpAddr;

use serde_json_lenient::{Map, Value};

use super::parse;
use crate::topology::{ConfigError, Environment};
use expander::Expander;

/// The size of the largest file that is read.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// What macros may ask of the machine that they are expanded on.
pub trait MacroHost {
    /// The text of the file that `@import` names.
    fn import(&mut self, path: &str) -> Result<String, String>;

    fn is_local_ip(&mut self, ip: IpAddr) -> Result<bool, String>;
}

/// Gives the text to compile.
///
/// A file that uses no macro comes back as it is, so `%`, `@` and `\` in its strings need no
/// escapes. So does one that is not JSON, whose error the compiler gives.
pub fn expand_macros(
    text: &str,
    environment: &Environment,
    host: &mut dyn MacroHost,
) -> Result<String, ConfigError> {
    let Ok(file) = parse(text) else { return Ok(text.into()) };
    let constants = predefined_constants(environment);
    if file.get("macros").is_none() && !uses_macros(&file, &constants) {
        if text.contains(r"\\") {
            tracing::warn!(
                "backslashes are kept, since the file has no macros; to read them as escapes, \
                 as mcrouter does, add \"macros\": {{}}"
            );
        }
        return Ok(text.into());
    }
    let expanded = Expander::new(constants, environment.host_id, host).expand_file(file)?;
    let write = |output: &mut dyn io::Write| serde_json_lenient::to_writer(output, &expanded);
    written(MAX_OUTPUT_BYTES, write).ok_or_else(|| {
        let cause = format!("the macros expand to more than {} MB", MAX_OUTPUT_BYTES >> 20);
        ConfigError::new("the top level", cause)
    })
}

/// The JSON with sorted keys and no comments. `None` if it is invalid, or would be too long.
pub fn indented_json(text: &str, max_bytes: usize) -> Option<String> {
    let file = parse(text).ok()?;
    written(max_bytes, |output| serde_json_lenient::to_writer_pretty(output, &file))
}

fn predefined_constants(environment: &Environment) -> Map<String, Value> {
    let home = environment.home.as_ref();
    let (region, cluster) = home.map_or((".", "."), |home| (&home.region[..], &home.name[..]));
    let fixed: [(&str, Value); 6] = [
        ("default-route", format!("/{region}/{cluster}/").into()),
        ("default-region", region.into()),
        ("default-cluster", cluster.into()),
        ("hostid", (environment.host_id as u32).into()),
        ("service-router-capable", 0.into()),
        ("router-info-name", "Memcache".into()),
    ];
    let unnamed = ["router-name", "service-name"].map(|name| (name.into(), "unknown".into()));
    let given = environment.constants.iter().map(|(name, text)| (name.clone(), text[..].into()));
    let cores = [("num-proxies".into(), environment.cores.max(1).into())];
    let fixed = fixed.map(|(name, value)| (name.into(), value));
    unnamed.into_iter().chain(given).chain(cores).chain(fixed).collect()
}

/// For a file that defines none. A key is often a prefix of the application's keys, so it counts
/// only if it names a constant or a built-in.
fn uses_macros(value: &Value, constants: &Map<String, Value>) -> bool {
    let is_macro_key = |key: &String| {
        let call = key.strip_prefix('@').and_then(|call| call.split_once('('));
        call.is_some_and(|(name, _)| builtins::named(name).is_some())
            || key.split('%').skip(1).step_by(2).any(|name| constants.contains_key(name))
    };
    match value {
        Value::String(text) => {
            (text.starts_with('@') && text.contains('(')) || text.matches('%').count() >= 2
        }
        Value::Array(items) => items.iter().any(|item| uses_macros(item, constants)),
        Value::Object(fields) => {
            let is_built_in = |name| {
                loops::named(name).is_some()
                    || builtins::named(name).is_some_and(|it| fields.contains_key(it.parameters[0]))
            };
            fields.get("type").and_then(Value::as_str).is_some_and(is_built_in)
                || fields.keys().any(is_macro_key)
                || fields.values().any(|field| uses_macros(field, constants))
        }
        _ => false,
    }
}

fn written(
    max_bytes: usize,
    write: impl FnOnce(&mut dyn io::Write) -> serde_json_lenient::Result<()>,
) -> Option<String> {
    let mut buffer = vec![0; max_bytes];
    let mut output = Cursor::new(&mut buffer[..]);
    write(&mut output).ok()?;
    let length = output.position() as usize;
    str::from_utf8(&buffer[..length]).ok().map(String::from)
}
