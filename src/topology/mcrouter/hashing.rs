//! `PoolRoute` and `HashRoute`, which pick a child by the key's hash.

use super::Compiler;
use super::node::{Node, Result};
use super::pools::{CompiledPool, Definition};
use crate::topology::builder::PoolServers;
use crate::topology::placement::PlacementSpec;
use crate::topology::route::{Route, RouteId};

const HASH_FIELDS: &[&str] =
    &["children", "hash_func", "salt", "weights", "tags", "names", "hash_tag", "error_on_empty"];

impl<'j> Compiler<'j, '_> {
    pub(super) fn pool_route(&mut self, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["pool", "hash", "slow_warmup", "shadows", "rates"])?;
        let mut pool = self.pool(&node.require("pool")?)?;
        if let Some(settings) = node.get("slow_warmup") {
            self.add_slow_warm_up(&mut pool.servers.routes, &settings)?;
        }
        if let Some(shadows) = node.get("shadows") {
            self.add_shadows(&mut pool.servers.routes, &shadows)?;
        }
        let route = self.hash_pool(pool, node.get("hash").as_ref(), node)?;
        Ok(node.optional("rates", |rates| self.limit_rates(route, rates))?.unwrap_or(route))
    }

    /// `node` has the hash's fields, unless it is a short form.
    pub(super) fn hash_route(&mut self, routes: Vec<RouteId>, node: &Node<'j>) -> Result<RouteId> {
        let servers = PoolServers { routes, addresses: Vec::new(), is_dns: false };
        let pool = CompiledPool { servers, definition: Definition::default() };
        self.hash_pool(pool, Some(node).filter(|node| node.value.is_object()), node)
    }

    /// `hash` is a function's name, or an object whose fields win over the pool's.
    pub(super) fn hash_pool(
        &mut self,
        pool: CompiledPool<'j>,
        hash: Option<&Node<'j>>,
        place: &Node<'j>,
    ) -> Result<RouteId> {
        let CompiledPool { servers: PoolServers { routes, addresses, is_dns }, definition } = pool;
        let own = |field| hash.and_then(|hash| hash.get(field));
        let get = |field| own(field).or_else(|| definition.get(field));
        let function = hash.filter(|hash| !hash.value.is_object()).cloned().or(own("hash_func"));
        let function = match function {
            Some(name) => Some(name.text()?),
            None => definition.get("weights").map(|_| "WeightedCh3"),
        };
        let is_error_if_empty = get("error_on_empty").map_or(Ok(true), |node| node.switch())?;
        if routes.is_empty() && !is_error_if_empty {
            return Ok(self.builder.add(Route::Null));
        }
        match (function, hash) {
            (Some("Latest"), Some(hash)) => return self.latest(routes, get("weights"), hash),
            (Some("LoadBalancer"), Some(hash)) => return self.load_balancer(routes, hash),
            (_, Some(hash)) => self.check_handle(hash, HASH_FIELDS)?,
            (_, None) => {}
        }
        let mut weights = get("weights");
        let is_unweighted =
            matches!(function, Some("Ch3" | "Crc32")) || (function.is_none() && !is_dns);
        if let Some(unused) = weights.take_if(|_| is_unweighted) {
            self.warn(
                &unused,
                "this hash ignores weights; to use them, set hash_func to \"WeightedCh3\"",
            );
        }
        let spec = PlacementSpec {
            function,
            salt: own("salt").map(|salt| salt.text()).transpose()?,
            weights: weights.map(|list| self.weights(&list, routes.len())).transpose()?,
            names: own("names").map(|list| self.texts(&list)).transpose()?,
            tags: get("tags").map(|list| self.texts(&list)).transpose()?,
            hash_tag: own("hash_tag").map(|tag| tag.text()).transpose()?,
        };
        self.builder.spend(routes.len(), spec.bytes_per_server())?;
        let placement =
            spec.place(routes.len(), &addresses, is_dns).map_err(|cause| place.error(cause))?;
        Ok(self.builder.hash(placement, routes))
    }

    fn texts(&mut self, list: &Node) -> Result<Vec<String>> {
        let texts = list.list_of(|item| item.text().map(String::from))?;
        self.builder.spend(1, texts.iter().map(|text| size_of::<Node>() + text.len()).sum())?;
        Ok(texts)
    }

    /// Weights past the last child are not read.
    pub(super) fn weights(&mut self, list: &Node, children: usize) -> Result<Vec<f64>> {
        let items = list.items()?;
        self.builder.spend(items.len(), size_of::<Node>())?;
        if items.len() != children {
            self.warn(list, &format!("it has {} weights for {children} servers", items.len()));
        }
        items.iter().take(children).map(Node::number).collect()
    }
}
