//! A server as mcrouter writes it: `HOST:PORT` or `unix:PATH`, then `:PROTOCOL:SECURITY:COMPRESSION`.

use super::node::{Node, Result};
use crate::topology::address::Address;

const PROTOCOLS: [&str; 4] = ["ascii", "caret", "thrift", "xdp"];

/// One entry of a pool's `servers`.
pub struct ListedServer {
    pub address: Address,
    /// `None` leaves it to the pool.
    pub uses_tls: Option<bool>,
}

/// `port_override` takes the place of the port, which may then be left out.
pub fn server(node: &Node, port_override: Option<i64>) -> Result<ListedServer> {
    let (address, suffix) = split(node.text()?.trim(), port_override);
    let address: Address = address.parse().map_err(|cause| node.error(cause))?;
    let mut uses_tls = None;
    for word in suffix.split(':') {
        match word {
            // Only caret compresses.
            "" | "compressed" | "notcompressed" => {}
            _ if PROTOCOLS.contains(&word) => check_protocol(word, node)?,
            _ => uses_tls = Some(is_tls(word, node)?),
        }
    }
    if uses_tls == Some(true) && !matches!(address, Address::Tcp { .. }) {
        return Err(node.error("a unix socket cannot use TLS"));
    }
    Ok(ListedServer { address, uses_tls })
}

/// mcrouter takes such an address for a server that never answers.
pub fn has_port_0(node: &Node) -> bool {
    let address = node.value.as_str().map(|text| split(text.trim(), None).0);
    address.is_some_and(|address| address.ends_with(":0") && !address.starts_with("unix:"))
}

/// The address in this crate's syntax, and the words that follow it.
fn split(text: &str, port_override: Option<i64>) -> (String, &str) {
    if let Some(rest) = text.strip_prefix("unix:") {
        let is_suffix = |suffix: &str| {
            suffix.split(':').next().is_some_and(|it| it.is_empty() || PROTOCOLS.contains(&it))
        };
        let (path, suffix) =
            rest.split_once(':').filter(|(_, suffix)| is_suffix(suffix)).unwrap_or((rest, ""));
        return (format!("unix:{path}"), suffix);
    }
    let (host, rest) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, "")) => (host, ""),
        Some((host, rest)) if let Some(rest) = rest.strip_prefix(':') => (host, rest),
        Some(_) => return (text.into(), ""),
        None if text == "local" => return (text.into(), ""),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    let (port, suffix) = rest.split_once(':').unwrap_or((rest, ""));
    let port = port_override.map_or(port.into(), |port| port.to_string());
    let address = match (host.contains(':'), port.is_empty()) {
        (_, true) => text.into(),
        (true, _) => format!("[{host}]:{port}"),
        (false, _) => format!("{host}:{port}"),
    };
    (address, suffix)
}

pub fn check_protocol(name: &str, place: &Node) -> Result<()> {
    match name.eq_ignore_ascii_case("ascii") {
        true => Ok(()),
        false => Err(place.error(format!("the protocol {name:?} is not supported; use \"ascii\""))),
    }
}

/// Whether a security mechanism is TLS.
pub fn is_tls(mechanism: &str, place: &Node) -> Result<bool> {
    match mechanism {
        "plain" => Ok(false),
        "ssl" | "tls" => Ok(true),
        _ => Err(place.error(format!("{mechanism:?} is not supported; use \"plain\" or \"ssl\""))),
    }
}
