//! Route handles: an object with a `type`, a name, or the short form `Type|argument`.

use super::Compiler;
use super::node::{Node, Result};
use super::pools::placement_spec;
use crate::protocol::Exptime;
use crate::topology::ConfigError;
use crate::topology::operation::Operation;
use crate::topology::placement::PlacementSpec;
use crate::topology::route::{PrefixTable, ReplyPolicy, Route, RouteId};

const MAX_NESTING: usize = 64;
const MAX_CHILDREN: usize = 100_000;
const DEFAULT_MIGRATION_SECONDS: u32 = 3600;

impl<'j> Compiler<'j, '_> {
    pub(super) fn route(&mut self, node: &Node<'j>) -> Result<RouteId> {
        match self.routes(node)?[..] {
            [route] => Ok(route),
            _ => Err(node.error("it must be one route, not a list; did you mean PoolRoute?")),
        }
    }

    /// Lists are flattened, and a pool is the list of its servers.
    pub(super) fn routes(&mut self, node: &Node<'j>) -> Result<Vec<RouteId>> {
        self.nested(node, |this| {
            if node.value.is_object() {
                return this.object(node);
            }
            if !node.value.is_array() {
                return this.short_form(node.text()?, node);
            }
            let mut routes = Vec::new();
            for item in node.items()? {
                routes.extend(this.routes(&item)?);
                if routes.len() > MAX_CHILDREN {
                    return Err(node.error(format!("it has more than {MAX_CHILDREN} routes")));
                }
            }
            Ok(routes)
        })
    }

    fn nested<T>(&mut self, place: &Node, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_NESTING {
            return Err(place.error(format!(
                "handles name each other in a circle, or lie over {MAX_NESTING} deep"
            )));
        }
        self.depth += 1;
        let built = build(self);
        self.depth -= 1;
        built
    }

    fn short_form(&mut self, text: &'j str, place: &Node<'j>) -> Result<Vec<RouteId>> {
        if let Some(routes) = self.handles.get(text) {
            self.builder.spend(routes.len(), size_of::<RouteId>())?;
            return Ok(routes.clone());
        }
        if let Some(definition) = self.handle_definitions.get(text).cloned() {
            let routes = self.routes(&definition)?;
            self.builder.spend(routes.len(), size_of::<RouteId>())?;
            self.handles.insert(text, routes.clone());
            return Ok(routes);
        }
        Ok(vec![match text.split_once('|') {
            Some(("Pool", name)) => return Ok(self.pool_named(name, place)?.servers.routes),
            Some(("PoolRoute", name)) => {
                let pool = self.pool_named(name, place)?;
                self.hash_pool(pool, PlacementSpec::default(), place)?
            }
            Some(("ErrorRoute", message)) => self.builder.error(message),
            Some((kind, argument)) => {
                let children = self.nested(place, |this| this.short_form(argument, place))?;
                self.over_children(kind, children, place)?
            }
            None if text == "NullRoute" => self.builder.add(Route::Null),
            None if text == "ErrorRoute" => self.builder.error("local error"),
            None => return Err(place.error(format!("there is no handle named {text:?}"))),
        }])
    }

    fn object(&mut self, node: &Node<'j>) -> Result<Vec<RouteId>> {
        let allow = |fields: &[&str]| node.allow(&[&["type", "name"], fields].concat());
        let route = match node.require("type")?.text()? {
            "Pool" => return Ok(self.pool(node)?.servers.routes),
            "PoolRoute" => self.pool_route(node)?,
            "NullRoute" => allow(&[]).map(|()| self.builder.add(Route::Null))?,
            "ErrorRoute" => {
                allow(&["response"])?;
                self.builder.error(node.optional("response", Node::text)?.unwrap_or("local error"))
            }
            "PrefixSelectorRoute" => {
                allow(&["policies", "wildcard"]).and_then(|()| self.by_prefix(node))?
            }
            "OperationSelectorRoute" | "PrefixPolicyRoute" => {
                allow(&["default_policy", "operation_policies"])
                    .and_then(|()| self.by_operation(node))?
            }
            "ModifyExptimeRoute" => {
                allow(&["target", "exptime", "action"]).and_then(|()| self.modify_exptime(node))?
            }
            "MigrateRoute" => allow(&["from", "to", "start_time", "interval"])
                .and_then(|()| self.migrate(node))?,
            "WarmUpRoute" => {
                allow(&["cold", "warm", "exptime"])?;
                let (cold, warm) =
                    (self.route(&node.require("cold")?)?, self.route(&node.require("warm")?)?);
                self.builder.add(Route::WarmUp {
                    cold,
                    warm,
                    exptime: node.optional("exptime", exptime)?,
                })
            }
            "FailoverWithExptimeRoute" => self.gutter(node)?,
            kind => {
                let children = node.optional("children", |children| self.routes(children))?;
                let route = self.over_children(kind, children.unwrap_or_default(), node)?;
                // Only now, so that a type that is not supported is refused as that.
                node.require("children").and(Ok(route))?
            }
        };
        if let Some(name) = node.optional("name", Node::text)? {
            self.handles.entry(name).or_insert_with(|| vec![route]);
        }
        Ok(vec![route])
    }

    /// `node` has the other fields, unless it is a short form.
    fn over_children(
        &mut self,
        kind: &str,
        children: Vec<RouteId>,
        node: &Node<'j>,
    ) -> Result<RouteId> {
        let allow = |fields: &[&str]| match node.value.is_object() {
            true => node.allow(&[&["type", "name", "children"], fields].concat()),
            false => Ok(()),
        };
        let reply_policy = match kind {
            "AllSyncRoute" => ReplyPolicy::Worst,
            "AllAsyncRoute" => ReplyPolicy::Unheard,
            "AllInitialRoute" => ReplyPolicy::Initial,
            "AllFastestRoute" => ReplyPolicy::Fastest,
            "AllMajorityRoute" => ReplyPolicy::Majority,
            "RandomRoute" => {
                return allow(&[]).map(|()| self.builder.branch(children, Route::Random));
            }
            "MissFailoverRoute" => {
                return allow(&["return_best_on_error"]).map(|()| self.until_hit(children));
            }
            "HashRoute" => {
                allow(&["hash_func", "salt", "weights"])?;
                return self.hash_children(children, placement_spec(node)?, node);
            }
            "FailoverRoute" => return self.failover(children, None, node, &["children"]),
            "LatestRoute" => return self.latest(children, node),
            _ => return Err(unsupported(kind, node)),
        };
        allow(&[]).map(|()| self.builder.all(children, reply_policy))
    }

    fn by_prefix(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let mut entries = Vec::new();
        for (prefix, policy) in node.optional("policies", Node::entries)?.unwrap_or_default() {
            entries.push((prefix.into(), self.route(&policy)?));
        }
        let wildcard = node.optional("wildcard", |wildcard| self.route(wildcard))?;
        let wildcard = wildcard.unwrap_or_else(|| self.builder.error("no route for this key"));
        Ok(self.builder.add(Route::ByPrefix(PrefixTable::new(entries, wildcard))))
    }

    fn by_operation(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let default = node.optional("default_policy", |policy| self.route(policy))?;
        let default = default.unwrap_or_else(|| self.builder.add(Route::Null));
        let mut policies = Operation::ALL.map(|_| default);
        for (name, policy) in
            node.optional("operation_policies", Node::entries)?.unwrap_or_default()
        {
            let operation =
                Operation::named(name).ok_or_else(|| policy.error("there is no such operation"))?;
            policies[operation as usize] = self.route(&policy)?;
        }
        Ok(self.builder.add(Route::ByOperation(Box::new(policies))))
    }

    fn modify_exptime(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let only_shortens = match node.optional("action", Node::text)? {
            None | Some("set") => false,
            Some("min") => true,
            Some(_) => return Err(node.error("its action must be \"set\" or \"min\"")),
        };
        let (target, exptime) =
            (self.route(&node.require("target")?)?, exptime(&node.require("exptime")?)?);
        Ok(self.builder.add(Route::ModifyExptime { target, exptime, only_shortens }))
    }

    /// Deletes go to both sides for an interval before the switch, and for one after it.
    fn migrate(&mut self, node: &Node<'j>) -> Result<RouteId> {
        let (from, to) = (self.route(&node.require("from")?)?, self.route(&node.require("to")?)?);
        let start = node.require("start_time")?.unsigned()?;
        let interval =
            node.optional("interval", Node::unsigned)?.unwrap_or(DEFAULT_MIGRATION_SECONDS);
        let both = self.builder.all(vec![from, to], ReplyPolicy::Worst);
        let [leaving, arriving] = [from, to].map(|side| {
            self.builder
                .by_operation(|operation| if operation == Operation::Delete { both } else { side })
        });
        Ok(self.builder.add(Route::ByTime {
            start,
            interval,
            phases: [from, leaving, arriving, to],
        }))
    }

    /// mcrouter stops a delete at the first hit, which leaves the key to be read from the next child.
    fn until_hit(&mut self, children: Vec<RouteId>) -> RouteId {
        let reads = self.builder.branch(children.clone(), Route::UntilHit);
        let first = children.first().copied().unwrap_or(reads);
        let deletes = self.builder.all(children, ReplyPolicy::Foremost);
        self.builder.by_operation(|operation| match operation {
            Operation::Delete => deletes,
            _ if operation.is_read() => reads,
            _ => first,
        })
    }
}

fn exptime(node: &Node) -> Result<Exptime> {
    node.integer(i32::MIN.into()..=i32::MAX.into()).map(Exptime::new)
}

fn unsupported(kind: &str, node: &Node) -> ConfigError {
    node.error(format!("the type {kind:?} is not supported"))
}
