//! Pools, and the handles that hash over them.

use std::time::Duration;

use super::Compiler;
use super::node::{Node, Result};
use crate::topology::address::Address;
use crate::topology::builder::{PoolMembers, PoolServers};
use crate::topology::encryption::TlsUse;
use crate::topology::placement::PlacementSpec;
use crate::topology::route::{Route, RouteId, Shadow};
use crate::topology::{MAX_TIMEOUT, ServerOptions};

const POOL_FIELDS: &[&str] = &[
    "type",
    "name",
    "inherit",
    "servers",
    "dns",
    "weights",
    "tags",
    "server_timeout",
    "connect_timeout",
    "protocol",
    "keep_routing_prefix",
    "flush_for_prefix",
    "region",
    "cluster",
    "use_ssl",
    "security_mech",
    "tko_tracker",
    "qos",
];
const MAX_INHERITANCE: usize = 16;
const MAX_TIMEOUT_MS: i64 = MAX_TIMEOUT.as_millis() as i64;

/// A pool whose servers have been added to the tree.
#[derive(Clone)]
pub struct CompiledPool {
    pub servers: PoolServers,
    weights: Option<Vec<f64>>,
    tags: Option<Vec<String>>,
}

impl<'j> Compiler<'j, '_> {
    /// `node` is a pool's name, or a pool.
    pub(super) fn pool(&mut self, node: &Node<'j>) -> Result<CompiledPool> {
        if !node.value.is_object() {
            return self.pool_named(node.text()?, node);
        }
        let name = node.require("name")?.text()?;
        self.pool_definitions.entry(name).or_insert_with(|| node.clone());
        self.pool_named(name, node)
    }

    pub(super) fn pool_named(&mut self, name: &'j str, user: &Node) -> Result<CompiledPool> {
        if let Some(pool) = self.pools.get(name) {
            let weights = pool.weights.as_ref().map_or(0, Vec::len);
            self.builder.spend(pool.servers.routes.len() + weights, size_of::<RouteId>())?;
            return Ok(pool.clone());
        }
        let chain = self.inheritance_chain(name, user)?;
        let get = |field| chain.iter().find_map(|node| node.get(field));
        let text = |field| get(field).map(|node| node.text()).transpose();
        let switch = |field| get(field).map_or(Ok(false), |node| node.switch());
        let time = |field| get(field).map(|node| node.integer(1..=MAX_TIMEOUT_MS)).transpose();
        let address =
            |node: &Node| node.text()?.parse::<Address>().map_err(|cause| node.error(cause));

        for (field, known) in [("protocol", &["ascii"][..]), ("security_mech", &["plain", "tls"])] {
            if let Some((node, _)) =
                get(field).zip(text(field)?).filter(|(_, name)| !known.contains(name))
            {
                return Err(node.error(format!("only \"{}\" is supported", known.join("\" or \""))));
            }
        }
        let tls = TlsUse::Switch(switch("use_ssl")? || text("security_mech")? == Some("tls"));
        self.builder
            .ignored
            .extend(["tko_tracker", "qos"].into_iter().filter_map(get).map(|node| node.path));
        let membership = match (get("servers"), get("dns")) {
            (Some(servers), None) => PoolMembers::Listed(servers.list_of(address)?),
            (None, Some(dns)) => PoolMembers::Dns(address(&dns)?),
            _ => return Err(chain[0].error("it needs either \"servers\" or \"dns\"")),
        };
        let milliseconds = |count: i64| Duration::from_millis(count as u64);
        let default = self.builder.timeout(Some(&self.home), text("region")?, text("cluster")?);
        let timeout = time("server_timeout")?.map_or(default, milliseconds);
        let options = ServerOptions {
            timeout,
            connect_timeout: time("connect_timeout")?.map_or(timeout, milliseconds),
            keeps_routing_prefix: switch("keep_routing_prefix")?,
            is_router: false,
            flushes_for_prefix: switch("flush_for_prefix")?,
        };
        let weights = get("weights").map(|node| node.list_of(Node::number)).transpose()?;
        self.builder.spend(weights.as_ref().map_or(0, Vec::len), size_of::<f64>())?;
        let pool = CompiledPool {
            servers: self.builder.pool(name, membership, options, Some(&tls))?,
            weights,
            tags: get("tags").as_ref().map(texts).transpose()?,
        };
        self.pools.insert(name, pool.clone());
        Ok(pool)
    }

    /// A pool's definition, and those that it inherits from.
    fn inheritance_chain(&self, name: &str, user: &Node) -> Result<Vec<Node<'j>>> {
        let (mut chain, mut next) = (Vec::new(), Some(name));
        while let Some(name) = next {
            let node = self
                .pool_definitions
                .get(name)
                .ok_or_else(|| user.error(format!("there is no pool {name:?}")))?;
            if chain.len() == MAX_INHERITANCE {
                return Err(node
                    .error(format!("pools inherit in a circle, or over {MAX_INHERITANCE} deep")));
            }
            node.allow(POOL_FIELDS)?;
            next = node.optional("inherit", Node::text)?;
            chain.push(node.clone());
        }
        Ok(chain)
    }

    pub(super) fn pool_route(&mut self, node: &Node<'j>) -> Result<RouteId> {
        node.allow(&["type", "name", "pool", "hash", "shadows", "asynclog", "max_outstanding"])?;
        // Every delete is spooled, and the window bounds what is outstanding.
        let ignored =
            ["asynclog", "max_outstanding"].into_iter().filter_map(|field| node.get(field));
        self.builder.ignored.extend(ignored.map(|node| node.path));
        let mut pool = self.pool(&node.require("pool")?)?;
        if let Some(shadows) = node.get("shadows") {
            self.add_shadows(&mut pool.servers.routes, &shadows)?;
        }
        let spec = match node.get("hash") {
            Some(hash) if hash.value.is_object() => {
                hash.allow(&["hash_func", "salt", "weights", "tags", "names", "hash_tag"])?;
                placement_spec(&hash)?
            }
            _ => PlacementSpec {
                function: node.optional("hash", Node::text)?,
                ..PlacementSpec::default()
            },
        };
        self.hash_pool(pool, spec, node)
    }

    pub(super) fn hash_pool(
        &mut self,
        pool: CompiledPool,
        mut spec: PlacementSpec,
        place: &Node,
    ) -> Result<RouteId> {
        let PoolServers { routes, addresses, is_dns } = pool.servers;
        spec.weights = spec.weights.or(pool.weights);
        spec.tags = spec.tags.or(pool.tags);
        self.builder.spend(routes.len(), spec.bytes_per_server())?;
        let placement =
            spec.place(routes.len(), &addresses, is_dns).map_err(|cause| place.error(cause))?;
        Ok(self.builder.hash(placement, routes))
    }

    pub(super) fn hash_children(
        &mut self,
        routes: Vec<RouteId>,
        spec: PlacementSpec,
        place: &Node,
    ) -> Result<RouteId> {
        let servers = PoolServers { routes, addresses: Vec::new(), is_dns: false };
        self.hash_pool(CompiledPool { servers, weights: None, tags: None }, spec, place)
    }

    fn add_shadows(&mut self, servers: &mut [RouteId], list: &Node<'j>) -> Result<()> {
        let mut all = Vec::new();
        for node in list.items()? {
            node.allow(&["target", "index_range", "key_fraction_range"])?;
            let indices = node.optional("index_range", |range| range.pair(Node::unsigned))?;
            let fractions =
                node.optional("key_fraction_range", |range| range.pair(Node::number))?;
            let target = self.route(&node.require("target")?)?;
            all.push((indices.unwrap_or(0..=u32::MAX), fractions.unwrap_or(0.0..=1.0), target));
        }
        self.builder.spend(servers.len(), size_of::<Route>() + all.len() * size_of::<Shadow>())?;
        for (index, server) in (0..).zip(servers) {
            let own = all.iter().filter(|(indices, ..)| indices.contains(&index));
            let shadows: Vec<_> = own
                .map(|(_, fractions, target)| Shadow {
                    target: *target,
                    key_fractions: fractions.clone(),
                })
                .collect();
            if !shadows.is_empty() {
                *server = self.builder.add(Route::Shadowed { normal: *server, shadows });
            }
        }
        Ok(())
    }
}

pub fn placement_spec<'j>(node: &Node<'j>) -> Result<PlacementSpec<'j>> {
    Ok(PlacementSpec {
        function: node.optional("hash_func", Node::text)?,
        salt: node.optional("salt", Node::text)?,
        weights: node.optional("weights", |weights| weights.list_of(Node::number))?,
        tags: node.optional("tags", texts)?,
        names: node.optional("names", texts)?,
        hash_tag: node.optional("hash_tag", Node::text)?,
    })
}

fn texts(list: &Node) -> Result<Vec<String>> {
    list.list_of(|item| item.text().map(String::from))
}
