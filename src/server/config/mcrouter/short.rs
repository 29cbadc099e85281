//! mcrouter's short flags, most of which are memcached's too, with other meanings.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::{McrouterFlags, is_flag, long_flag};
use crate::server::config::cpus;

/// More threads than this, and than there are CPUs, are more likely a timeout.
const MAX_PLAUSIBLE_THREADS: usize = 16;

/// An argument, or a short flag that mcrouter has together with its value.
struct Group {
    arguments: Vec<OsString>,
    short: Option<(u8, OsString)>,
}

/// Gives a router's short flags their long names, where they have mcrouter's meanings.
pub fn expand(arguments: Vec<OsString>, flags: &mut McrouterFlags) -> Vec<OsString> {
    let groups = group(arguments);
    let shorts = || groups.iter().filter_map(|group| group.short.as_ref());
    // memcached's -f takes a number, so this command line was written for mcrouter.
    let is_mcrouters = shorts().any(|(letter, value)| *letter == b'f' && !is_number(value));
    let has_keepalive = shorts().any(|(letter, _)| *letter == b'K');
    let config = config_argument(&groups);
    let (is_router, is_json) = (
        is_mcrouters || config.is_some(),
        config.is_some_and(|config| !config.as_bytes().ends_with(b".toml")),
    );
    let mut expanded = Vec::new();
    for Group { arguments, short } in groups {
        let Some((letter, value)) = short.filter(|_| is_router) else {
            expanded.extend(arguments);
            continue;
        };
        let name = match (letter, is_number(&value)) {
            (b'f', false) => "config-file",
            (b'R', false) => "route-prefix",
            (b'a', false) => "async-dir",
            (b'L', _) => "log-path",
            (b'p', _) => "port",
            (b'K', _) => "keepalive-count",
            (b'i', _) => "keepalive-interval",
            (b'r', true) => "probe-timeout-initial",
            (b'v', true) => "verbosity",
            (b'n', true) if is_mcrouters => "connection-limit",
            (b't', true) if is_mcrouters => "server-timeout",
            (b'I', true) if is_mcrouters || has_keepalive => "keepalive-idle",
            (_, is_number) => {
                if is_number {
                    note_doubt(letter, &value.to_string_lossy(), is_json, flags);
                }
                expanded.extend(arguments);
                continue;
            }
        };
        expanded.push([OsStr::new(&format!("--{name}=")), &value].into_iter().collect());
    }
    expanded
}

/// For a flag that keeps memcached's meaning, though it would suit mcrouter too.
fn note_doubt(letter: u8, value: &str, is_json: bool, flags: &mut McrouterFlags) {
    let advice = match letter {
        b't' => {
            "is the number of threads here, and a timeout in mcrouter: write --num-proxies or \
                 --server-timeout"
        }
        b'I' => {
            "is the largest item here, and a time in mcrouter: write --max-item-size or \
                 --keepalive-idle"
        }
        _ => return,
    };
    let message = format!("-{} {value} {advice}", char::from(letter));
    let is_too_many = |threads: usize| threads > MAX_PLAUSIBLE_THREADS.max(cpus::usable());
    match (is_json, letter == b't' && value.parse().is_ok_and(is_too_many)) {
        (true, true) => flags.refusals.push(message),
        (true, false) | (false, true) => flags.warnings.push(message),
        (false, false) => {}
    }
}

fn group(arguments: Vec<OsString>) -> Vec<Group> {
    let (mut groups, mut rest) = (Vec::new(), arguments.into_iter().peekable());
    while let Some(argument) = rest.next() {
        let mut arguments = vec![argument.clone()];
        let short = match argument.as_bytes() {
            // memcached's -L takes no value, so other short flags may follow it in one argument.
            [b'-', b'L', next, ..] if next.is_ascii_alphabetic() => None,
            [b'-', letter, attached @ ..] if b"afiIKLnprRtv".contains(letter) => {
                let value = if attached.is_empty() {
                    rest.next_if(|next| !is_flag(next)).inspect(|it| arguments.push(it.clone()))
                } else {
                    Some(OsStr::from_bytes(attached.strip_prefix(b"=").unwrap_or(attached)).into())
                };
                value.map(|value| (*letter, value))
            }
            _ => None,
        };
        groups.push(Group { arguments, short });
    }
    groups
}

fn config_argument(groups: &[Group]) -> Option<&OsStr> {
    groups.iter().enumerate().find_map(|(index, group)| match long_flag(&group.arguments[0])? {
        ("config" | "config-file" | "config-str", value) => {
            value.or_else(|| Some(groups.get(index + 1)?.arguments[0].as_os_str()))
        }
        _ => None,
    })
}

fn is_number(value: &OsStr) -> bool {
    value.to_str().is_some_and(|text| text.parse::<f64>().is_ok_and(f64::is_finite))
}
