//! The handles that pick a child by the key's prefix, the operation or the time.

use super::Compiler;
use super::node::{Node, Result};
use crate::topology::operation::Operation;
use crate::topology::route::{PrefixTable, ReplyPolicy, Route, RouteId};

const DEFAULT_MIGRATION_SECONDS: u32 = 3600;

impl<'j> Compiler<'j, '_> {
    pub(super) fn by_prefix(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["policies", "wildcard"])?;
        node.require_either("policies", "wildcard")?;
        let mut entries = Vec::new();
        for (prefix, policy) in node.optional("policies", Node::entries)?.unwrap_or_default() {
            entries.push((prefix.into(), self.route(&policy)?));
        }
        let wildcard = node.optional("wildcard", |wildcard| self.route(wildcard))?;
        let wildcard = wildcard.unwrap_or_else(|| self.builder.error("no route for this key"));
        Ok(self.builder.add(Route::ByPrefix(PrefixTable::new(entries, wildcard))))
    }

    pub(super) fn by_operation(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["default_policy", "operation_policies"])?;
        node.require_either("default_policy", "operation_policies")?;
        let default = node.optional("default_policy", |policy| self.route(policy))?;
        let mut policies = Operation::ALL.map(|_| default);
        for (name, policy) in
            node.optional("operation_policies", Node::entries)?.unwrap_or_default()
        {
            match Operation::named(name) {
                Some(operation) => policies[operation as usize] = Some(self.route(&policy)?),
                // A flush passes no route, in mcrouter too.
                None if matches!(name, "flush_all" | "flushre") => self.ignore(&policy),
                None => return Err(policy.error("there is no such operation")),
            }
        }
        let unrouted = Operation::ALL.into_iter().filter(|&it| policies[it as usize].is_none());
        let unrouted = Vec::from_iter(unrouted.map(Operation::name));
        if !unrouted.is_empty() {
            self.warn(node, &format!("it has no default_policy, so {} fail", unrouted.join(", ")));
        }
        let default =
            default.unwrap_or_else(|| self.builder.error_with("no route for this operation", None));
        Ok(self.builder.by_operation(|operation| policies[operation as usize].unwrap_or(default)))
    }

    /// Each key switches at its own time in the second interval. A change always deletes its key on
    /// the idle side, which is read again if the migration is postponed or undone.
    pub(super) fn migrate(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["from", "to", "start_time", "interval", "same_cache"])?;
        let (from, to) = (self.route(&node.require("from")?)?, self.route(&node.require("to")?)?);
        let start = node.require("start_time")?.unsigned()?;
        let interval =
            node.optional("interval", Node::unsigned)?.unwrap_or(DEFAULT_MIGRATION_SECONDS);
        let both = self.builder.all(vec![from, to], ReplyPolicy::Worst);
        let sides = [from, to];
        let are_alike = self.are_alike(&sides, node)?;
        let [from, to] = [0, 1].map(|side| self.only(sides.to_vec(), side, are_alike));
        let [leaving, arriving] = [from, to].map(|side| {
            self.builder
                .by_operation(|operation| if operation == Operation::Delete { both } else { side })
        });
        let phases = [from, leaving, arriving, to];
        Ok(self.builder.add(Route::ByTime { start, interval, phases, sides }))
    }
}
