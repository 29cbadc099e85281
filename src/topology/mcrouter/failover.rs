//! The handles that try one child after another.

use super::Compiler;
use super::node::{Node, Result};
use crate::protocol::Exptime;
use crate::topology::hash::{mix, stable_hash};
use crate::topology::route::{Failover, FailoverLimit, Fault, Route, RouteId};

const FIELDS: &[&str] = &[
    "type",
    "name",
    "failover_errors",
    "failover_limit",
    "failover_policy",
    "enable_lease_pairing",
];
const DEFAULT_GUTTER_TTL_SECONDS: i64 = 60;
const MAX_GUTTER_TTL_SECONDS: i64 = Exptime::MAX_RELATIVE_SECONDS as i64;
const DEFAULT_LATEST_COUNT: u32 = 5;
const DEFAULT_BURST: f64 = 1000.0;

impl<'j> Compiler<'j, '_> {
    pub(super) fn gutter(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let mut children = vec![self.route(&node.require("normal")?)?];
        children
            .extend(node.optional("failover", |spares| self.routes(spares))?.unwrap_or_default());
        let seconds = node
            .optional("failover_exptime", |seconds| seconds.integer(0..=MAX_GUTTER_TTL_SECONDS))?;
        let max_ttl_seconds = Some(seconds.unwrap_or(DEFAULT_GUTTER_TTL_SECONDS) as u32)
            .filter(|&seconds| seconds > 0);
        self.failover(children, max_ttl_seconds, node, &["normal", "failover", "failover_exptime"])
    }

    /// Each host draws its own order, in which a heavier child tends to come earlier.
    pub(super) fn latest(&mut self, children: Vec<RouteId>, node: &Node<'j>) -> Result<RouteId> {
        let weights =
            node.optional("weights", |weights| weights.list_of(Node::number))?.unwrap_or_default();
        let salt = node.optional("salt", Node::text)?.unwrap_or("");
        let seed = self.builder.environment.host_id ^ stable_hash(salt.as_bytes());
        let draw = |index: usize| {
            let chance = mix(seed ^ mix(index as u64)) as f64 / u64::MAX as f64;
            -chance.ln() / weights.get(index).unwrap_or(&1.0)
        };
        let mut order: Vec<_> = (0..children.len()).collect();
        order.sort_by(|&first, &second| draw(first).total_cmp(&draw(second)));
        order.truncate(
            node.optional("failover_count", Node::unsigned)?.unwrap_or(DEFAULT_LATEST_COUNT).max(1)
                as usize,
        );
        let children = order.into_iter().map(|index| children[index]).collect();
        self.failover(children, None, node, &["children", "failover_count", "salt", "weights"])
    }

    /// Leases are always paired.
    pub(super) fn failover(
        &mut self,
        children: Vec<RouteId>,
        max_ttl_seconds: Option<u32>,
        node: &Node<'j>,
        own_fields: &[&str],
    ) -> Result<RouteId> {
        if node.value.is_object() {
            node.allow(&[FIELDS, own_fields].concat())?;
        }
        if let Some(policy) = node.get("failover_policy")
            && policy.require("type")?.text()? != "InOrderPolicy"
        {
            return Err(policy.error("only InOrderPolicy is supported"));
        }
        let limit = node.optional("failover_limit", |limit| {
            limit.allow(&["rate", "burst"])?;
            let burst = limit.optional("burst", Node::number)?.unwrap_or(DEFAULT_BURST);
            Ok(FailoverLimit { rate: limit.require("rate")?.number()?, burst })
        })?;
        let mut failover = Failover { max_ttl_seconds, limit, ..Failover::new(Vec::new()) };
        if let Some(errors) = node.get("failover_errors") {
            let kinds = ["gets", "updates", "deletes"];
            if !errors.value.is_array() {
                errors.allow(&kinds)?;
            }
            for (kind, triggers) in kinds.into_iter().zip(&mut failover.triggers) {
                if let Some(list) =
                    if errors.value.is_array() { Some(errors.clone()) } else { errors.get(kind) }
                {
                    *triggers = list.list_of(fault)?.into_iter().flatten().collect();
                }
            }
        }
        Ok(self
            .builder
            .branch(children, |children| Route::Failover(Failover { children, ..failover })))
    }
}

/// `None` for a result that nothing here gives.
fn fault(node: &Node) -> Result<Option<Fault>> {
    Ok(Some(match node.text()?.trim_start_matches("mc_res_") {
        "tko" => Fault::Down,
        "connect_error" => Fault::ConnectError,
        "connect_timeout" => Fault::ConnectTimeout,
        "timeout" => Fault::Timeout,
        "remote_error" => Fault::Remote,
        "local_error" => Fault::Local,
        "busy" | "shutdown" | "try_again" | "deadline_exceeded" => return Ok(None),
        name => return Err(node.error(format!("a failover on {name:?} is not supported"))),
    }))
}
