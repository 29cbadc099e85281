//! Route handles: an object with a `type`, a name, or the short form `Type|argument`.

use std::ptr;

use super::Compiler;
use super::modifiers::exptime;
use super::node::{Node, Result};
use crate::topology::route::{Failover, ReplyPolicy, Route, RouteId};

const MAX_NESTING: usize = 64;
const MAX_CHILDREN: usize = 100_000;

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
                self.hash_pool(pool, None, place)?
            }
            Some(("ErrorRoute", message)) => self.builder.error(message),
            Some(("NullRoute", _)) => self.builder.add(Route::Null),
            Some(("DevNullRoute", _)) => self.builder.add(Route::DevNull),
            Some((kind, _)) if !kind.ends_with("Route") => {
                return Err(place.error(format!("the type {kind:?} is not supported")));
            }
            Some((kind, argument)) => {
                let children = self.nested(place, |this| this.short_form(argument, place))?;
                match (kind, &children[..]) {
                    ("OperationSelectorRoute" | "PrefixPolicyRoute", &[only]) => only,
                    _ => self.over_children(kind, children, place)?,
                }
            }
            None => match text {
                "" => return Ok(Vec::new()),
                "NullRoute" => self.builder.add(Route::Null),
                "DevNullRoute" => self.builder.add(Route::DevNull),
                "ErrorRoute" => self.builder.error("local error"),
                _ => return Err(place.error(format!("there is no handle named {text:?}"))),
            },
        }])
    }

    /// The first handle with a name stands for all others with that name.
    fn object(&mut self, node: &Node<'j>) -> Result<Vec<RouteId>> {
        let Some(name) = node.optional("name", Node::text)? else { return self.typed(node) };
        let first = self.handle_definitions.entry(name).or_insert_with(|| node.clone()).value;
        let is_first = ptr::eq(first, node.value);
        // A pool and the handle around it may have one name.
        if !is_first && node.get("type").is_some_and(|kind| kind.value == "Pool") {
            return self.typed(node);
        }
        if !is_first && first != node.value {
            self.warn(node, &format!("an earlier handle named {name:?} is used in its place"));
        }
        if !is_first || self.handles.contains_key(name) {
            return self.short_form(name, node);
        }
        let routes = self.typed(node)?;
        self.builder.spend(routes.len(), size_of::<RouteId>())?;
        self.handles.insert(name, routes.clone());
        Ok(routes)
    }

    /// Makes the names of the handles in `node` known, before anything uses them.
    pub(super) fn define_names_in(&mut self, node: &Node<'j>) {
        if let Some(name) = node.get("name").and_then(|name| name.value.as_str())
            && node.get("type").is_some()
        {
            self.handle_definitions.entry(name).or_insert_with(|| node.clone());
        }
        let fields = || node.entries().unwrap_or_default().into_iter().map(|(_, field)| field);
        for inner in node.items().unwrap_or_else(|_| fields().collect()) {
            if inner.value.is_object() || inner.value.is_array() {
                self.define_names_in(&inner);
            }
        }
    }

    fn typed(&mut self, node: &Node<'j>) -> Result<Vec<RouteId>> {
        Ok(vec![match node.require("type")?.text()? {
            "Pool" => return Ok(self.pool(node)?.servers.routes),
            "ShadowRoute" => return self.shadow_route(node),
            "PoolRoute" => self.pool_route(node)?,
            kind @ ("NullRoute" | "DevNullRoute") => {
                self.check_handle(node, &[])?;
                self.builder.add(if kind == "NullRoute" { Route::Null } else { Route::DevNull })
            }
            "ErrorRoute" => self.error_route(node)?,
            "PrefixSelectorRoute" => self.by_prefix(node)?,
            "OperationSelectorRoute" | "PrefixPolicyRoute" => self.by_operation(node)?,
            "MigrateRoute" => self.migrate(node)?,
            "ModifyExptimeRoute" => self.modify_exptime(node)?,
            "ModifyKeyRoute" => self.modify_key(node)?,
            "WarmUpRoute" => self.warm_up(node)?,
            "FailoverWithExptimeRoute" => self.gutter(node)?,
            kind => {
                let children = node.optional("children", |children| self.routes(children))?;
                if children.as_ref().is_none_or(Vec::is_empty) {
                    self.warn(node, "it has no children");
                }
                self.over_children(kind, children.unwrap_or_default(), node)?
            }
        }])
    }

    /// `node` has the other fields, unless it is a short form.
    fn over_children(
        &mut self,
        kind: &str,
        mut children: Vec<RouteId>,
        node: &Node<'j>,
    ) -> Result<RouteId> {
        if children.is_empty() && kind != "HashRoute" {
            children.push(self.builder.add(Route::Null));
        }
        let reply_policy = match kind {
            "AllSyncRoute" => ReplyPolicy::Worst,
            "AllAsyncRoute" => ReplyPolicy::Unheard,
            "AllInitialRoute" => ReplyPolicy::Initial,
            "AllFastestRoute" => ReplyPolicy::Fastest,
            "AllMajorityRoute" => ReplyPolicy::Majority,
            "RandomRoute" => {
                self.check_handle(node, &["children"])?;
                return Ok(self.builder.branch(children, Route::Random));
            }
            "MissFailoverRoute" => {
                self.check_handle(node, &["children", "return_best_on_error"])?;
                return Ok(self.until_hit(children));
            }
            "HashRoute" => return self.hash_route(children, node),
            "FailoverRoute" => return self.failover(Failover::new(children), node, &["children"]),
            "LatestRoute" => return self.latest(children, node.get("weights"), node),
            "HostIdRoute" => return self.host_id(children, node),
            "LoadBalancerRoute" => return self.load_balancer(children, node),
            _ => return Err(node.error(format!("the type {kind:?} is not supported"))),
        };
        self.check_handle(node, &["children"])?;
        Ok(self.builder.all(children, reply_policy))
    }

    fn warm_up(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["cold", "warm", "exptime"])?;
        let (warm, cold) =
            (self.route(&node.require("warm")?)?, self.route(&node.require("cold")?)?);
        let exptime = node.optional("exptime", exptime)?;
        Ok(self.builder.add(Route::WarmUp { cold, warm, exptime }))
    }
}
