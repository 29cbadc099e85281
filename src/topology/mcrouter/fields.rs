//! What becomes of a field that the compiler does not read.
//!
//! mcrouter passes over any field that it does not know, so files have many. Those are noted for
//! the log. A field that mcrouter would act on is refused, since keys would go elsewhere without it.

use serde_json_lenient::Value;

use super::Compiler;
use super::node::{Node, Result};

const NEEDS_SHARDS: &str = "keys are not split by shard or bucket";
const NEEDS_SERVICE: &str = "it needs a service that only Meta has";
const NEEDS_DATACENTERS: &str = "a server's datacenter is not known; set it for the whole pool";
const NEEDS_RANGES: &str = "a shadow's keys are chosen only by index_range and key_fraction_range";

/// Each with the reason.
const REFUSED: &[(&str, &str)] = &[
    ("additional_fanout", "each core has one connection to a server"),
    ("axonlog", NEEDS_SERVICE),
    ("bucketize", NEEDS_SHARDS),
    ("distribution_enabled", NEEDS_SERVICE),
    ("keys_to_shadow", NEEDS_RANGES),
    ("port_override_cross_dc", NEEDS_DATACENTERS),
    ("port_override_within_dc", NEEDS_DATACENTERS),
    ("requests_fraction", NEEDS_RANGES),
    ("routing_options", NEEDS_SERVICE),
    ("security_mech_cross_dc", NEEDS_DATACENTERS),
    ("security_mech_within_dc", NEEDS_DATACENTERS),
    ("service_id_override", "name the certificate with tls_name"),
    ("shard_splits", NEEDS_SHARDS),
    ("tls", "in JSON, give use_ssl and tls_name"),
    ("useBucketHashSelector", NEEDS_SHARDS),
];
/// They all go in one log line.
const MAX_NOTES: usize = 100;
/// Pools that inherit a long list of unknown fields would otherwise take quadratic time.
const BYTES_PER_UNKNOWN_FIELD: usize = 256;

impl Compiler<'_, '_> {
    /// Deals with each field of `node` that is not in `read`. A short form has none.
    pub(super) fn check_fields(&mut self, node: &Node, read: &[&str]) -> Result<()> {
        if node.value.is_string() {
            return Ok(());
        }
        for (field, value) in node.entries()? {
            if read.contains(&field) {
                continue;
            }
            match REFUSED.iter().find(|(refused, _)| *refused == field) {
                Some((_, reason)) if !is_off(value.value) => {
                    return Err(value.error(format!("it is not supported: {reason}")));
                }
                _ => self.ignore(&value),
            }
            self.builder.spend(1, BYTES_PER_UNKNOWN_FIELD)?;
        }
        Ok(())
    }

    /// The same for a route handle.
    pub(super) fn check_handle(&mut self, node: &Node, read: &[&str]) -> Result<()> {
        self.check_fields(node, &[&["type", "name"], read].concat())
    }

    pub(super) fn ignore(&mut self, node: &Node) {
        note(&mut self.builder.ignored, node.path.clone());
    }

    pub(super) fn warn(&mut self, node: &Node, warning: &str) {
        note(&mut self.builder.warnings, node.error(warning).to_string());
    }
}

fn note(notes: &mut Vec<String>, text: String) {
    if notes.len() <= MAX_NOTES && !notes.contains(&text) {
        notes.push(if notes.len() < MAX_NOTES { text } else { "and more".into() });
    }
}

fn is_off(value: &Value) -> bool {
    value.as_bool() == Some(false)
        || value.as_u64() == Some(0)
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|fields| fields.is_empty())
}
