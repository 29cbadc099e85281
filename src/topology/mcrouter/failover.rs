//! The handles that try one child after another.

use super::Compiler;
use super::node::{Node, Result};
use crate::protocol::Exptime;
use crate::topology::operation::Operation;
use crate::topology::route::{Failover, FailoverLimit, Fault, ReplyPolicy, Route, RouteId};

/// Leases are always paired.
const FIELDS: &[&str] =
    &["failover_errors", "failover_limit", "failover_policy", "enable_lease_pairing", "same_cache"];
const DEFAULT_GUTTER_TTL_SECONDS: i64 = 60;
const MAX_GUTTER_TTL_SECONDS: i64 = Exptime::MAX_RELATIVE_SECONDS as i64;
const DEFAULT_BURST: f64 = 1000.0;
/// mcrouter's names for errors that no server or route gives here.
const OTHER_ERRORS: &[&str] = &[
    "aborted",
    "bad_cas_id",
    "bad_command",
    "bad_exptime",
    "bad_flags",
    "bad_key",
    "bad_lease_id",
    "bad_value",
    "client_error",
    "hot_key",
    "ooo",
    "overloaded",
    "permission_denied",
];

impl<'j> Compiler<'j, '_> {
    pub(super) fn gutter(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let mut children = vec![self.route(&node.require("normal")?)?];
        children
            .extend(node.optional("failover", |spares| self.routes(spares))?.unwrap_or_default());
        let seconds = node.optional("failover_exptime", |seconds| {
            seconds.integer(i32::MIN.into()..=MAX_GUTTER_TTL_SECONDS)
        })?;
        let seconds = u32::try_from(seconds.unwrap_or(DEFAULT_GUTTER_TTL_SECONDS)).ok();
        let failover =
            Failover { max_ttl_seconds: seconds.filter(|&it| it > 0), ..Failover::new(children) };
        self.failover(failover, node, &["normal", "failover", "failover_exptime"])
    }

    /// Adds the route, with the settings that all failovers share.
    pub(super) fn failover(
        &mut self,
        mut failover: Failover,
        node: &Node<'j>,
        own_fields: &[&str],
    ) -> Result<RouteId> {
        self.check_handle(node, &[FIELDS, own_fields].concat())?;
        failover.are_alike = self.are_alike(&failover.children, node)?;
        failover.limit = node.optional("failover_limit", |limit| self.failover_limit(limit))?;
        node.optional("failover_policy", |policy| self.set_policy(&mut failover, policy))?;
        node.optional("failover_errors", |errors| self.set_triggers(&mut failover, errors))?;
        let children = std::mem::take(&mut failover.children);
        Ok(self
            .builder
            .branch(children, |children| Route::Failover(Failover { children, ..failover })))
    }

    /// Whether the file says that the children are ways to one cache. Routers often are, and a
    /// delete through one would remove what a change has just stored through another.
    pub(super) fn are_alike(&mut self, children: &[RouteId], node: &Node) -> Result<bool> {
        let are_alike = node.optional("same_cache", Node::switch)?;
        let is_router = |&child: &RouteId| self.builder.keeps_routing_prefix(child);
        if are_alike.is_none() && children.len() > 1 && children.iter().all(is_router) {
            self.warn(
                node,
                "each change deletes its key in the other children; \
                 if they are routers to the same servers, give it \"same_cache\": true",
            );
        }
        Ok(are_alike.unwrap_or(false))
    }

    /// mcrouter stops a delete at the first hit, which leaves the key to be read from the next child.
    pub(super) fn until_hit(&mut self, children: Vec<RouteId>) -> RouteId {
        let reads = self.builder.branch(children.clone(), Route::UntilHit);
        let first = children.first().copied().unwrap_or(reads);
        let deletes = self.builder.all(children, ReplyPolicy::Foremost);
        self.builder.by_operation(|operation| match operation {
            Operation::Delete => deletes,
            _ if operation.is_read() => reads,
            _ => first,
        })
    }

    fn failover_limit(&mut self, node: &Node) -> Result<FailoverLimit> {
        self.check_fields(node, &["rate", "burst"])?;
        let burst = node.optional("burst", Node::number)?.unwrap_or(DEFAULT_BURST);
        Ok(FailoverLimit { rate: node.require("rate")?.number()?.min(1.0), burst: burst.max(1.0) })
    }

    fn set_policy(&mut self, failover: &mut Failover, policy: &Node) -> Result<()> {
        let count = |node: &Node| node.integer(1..=u32::MAX.into()).map(|count| count as usize);
        match policy.require("type")?.text()? {
            "InOrderPolicy" => {
                failover.max_errors = policy.optional("max_tries", count)?.unwrap_or(usize::MAX);
                failover.uncounted = policy.optional("exclude_errors", faults)?.unwrap_or_default();
                self.check_fields(policy, &["type", "max_tries", "exclude_errors"])
            }
            "LeastFailuresPolicy" => {
                failover.max_children =
                    count(&policy.require("max_tries")?)?.min(failover.max_children);
                failover.by_least_failures = true;
                self.check_fields(policy, &["type", "max_tries"])
            }
            other => Err(policy.error(format!(
                "{other:?} is not supported; use InOrderPolicy or LeastFailuresPolicy"
            ))),
        }
    }

    fn set_triggers(&mut self, failover: &mut Failover, errors: &Node) -> Result<()> {
        if !errors.value.is_object() {
            failover.triggers.fill(faults(errors)?);
            return Ok(());
        }
        let kinds = ["gets", "updates", "deletes"];
        for (kind, triggers) in kinds.into_iter().zip(&mut failover.triggers) {
            if let Some(list) = errors.get(kind) {
                *triggers = faults(&list)?;
            }
        }
        self.check_fields(errors, &kinds)
    }
}

fn faults(list: &Node) -> Result<Vec<Fault>> {
    let named = list.list_of(fault)?;
    Ok(Fault::ALL.into_iter().filter(|&fault| named.contains(&Some(fault))).collect())
}

/// `None` for an error that no route fails over on.
pub fn fault(node: &Node) -> Result<Option<Fault>> {
    Ok(Some(match node.text()?.trim_start_matches("mc_res_") {
        "tko" => Fault::Down,
        "connect_error" => Fault::ConnectError,
        "connect_timeout" => Fault::ConnectTimeout,
        "timeout" => Fault::Timeout,
        "remote_error" => Fault::Remote,
        "local_error" => Fault::Local,
        "busy" | "shutdown" | "try_again" | "deadline_exceeded" => Fault::Busy,
        name if OTHER_ERRORS.contains(&name) => return Ok(None),
        name => return Err(node.error(format!("{name:?} is not the name of an error"))),
    }))
}
