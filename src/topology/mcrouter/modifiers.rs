//! The handles that change a request, or answer it themselves.

use super::Compiler;
use super::failover::fault;
use super::node::{Node, Result};
use crate::protocol::{Exptime, MAX_KEY_BYTES, is_separator};
use crate::topology::rewriting::Rewrite;
use crate::topology::roots::Cluster;
use crate::topology::route::{Fault, Route, RouteId};

impl<'j> Compiler<'j, '_> {
    pub(super) fn modify_exptime(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["target", "exptime", "action"])?;
        let only_shortens = match node.optional("action", Node::text)? {
            None | Some("set") => false,
            Some("min") => true,
            Some(_) => return Err(node.error("its action must be \"set\" or \"min\"")),
        };
        let (target, exptime) =
            (self.route(&node.require("target")?)?, exptime(&node.require("exptime")?)?);
        Ok(self.builder.add(Route::ModifyExptime { target, exptime, only_shortens }))
    }

    pub(super) fn modify_key(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(
            node,
            &[
                "target",
                "set_routing_prefix",
                "ensure_key_prefix",
                "replace_key_prefix",
                "modify_inplace",
                "set_key_suffix",
            ],
        )?;
        let rewrite = Box::new(Rewrite {
            routing_prefix: node.optional("set_routing_prefix", routing_prefix)?,
            prefix: node.optional("ensure_key_prefix", key_part)?.unwrap_or_default(),
            replaced: node.optional("replace_key_prefix", key_part)?,
            overwrites: node.optional("modify_inplace", Node::switch)?.unwrap_or(false),
            suffix: node.optional("set_key_suffix", key_part)?.unwrap_or_default(),
        });
        if rewrite.overwrites && rewrite.replaced.is_some() {
            return Err(node.error("it cannot have both replace_key_prefix and modify_inplace"));
        }
        let target = self.route(&node.require("target")?)?;
        let if_invalid = self.builder.error("the modified key is empty or too long");
        Ok(self.builder.add(Route::Rewriting { rewrite, target, if_invalid }))
    }

    pub(super) fn error_route(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["response", "result"])?;
        let response = node.optional("response", Node::text)?.unwrap_or("local error");
        let fault = node.optional("result", fault)?.unwrap_or(Some(Fault::Local));
        Ok(self.builder.error_with(response, fault))
    }
}

pub fn exptime(node: &Node) -> Result<Exptime> {
    node.integer(i32::MIN.into()..=i32::MAX.into()).map(Exptime::new)
}

fn key_part(node: &Node) -> Result<Vec<u8>> {
    let text = node.text()?;
    match text.len() <= MAX_KEY_BYTES && !text.bytes().any(is_separator) {
        true => Ok(text.into()),
        false => Err(node.error(format!("it must be one word of up to {MAX_KEY_BYTES} bytes"))),
    }
}

/// It may be empty, and it may have stars.
fn routing_prefix(node: &Node) -> Result<Vec<u8>> {
    let (text, bytes) = (node.text()?, key_part(node)?);
    if text.is_empty() {
        return Ok(bytes);
    }
    match text.replace('*', "x").parse::<Cluster>() {
        Ok(_) => Ok(format!("/{}/", text.trim_matches('/')).into()),
        Err(_) => Err(node.error("it must be empty, or /REGION/CLUSTER/")),
    }
}
