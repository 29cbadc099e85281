//! Pools: their servers, and how those are reached.

use std::time::Duration;

use super::Compiler;
use super::node::{Node, Result};
use super::servers::{self, ListedServer};
use crate::topology::builder::{PoolMembers, PoolServers};
use crate::topology::encryption::TlsUse;
use crate::topology::route::{Fault, RouteId};
use crate::topology::{MAX_TIMEOUT, ServerOptions};

const POOL_FIELDS: &[&str] = &[
    "type",
    "name",
    "inherit",
    "servers",
    "dns",
    "port_override",
    "weights",
    "tags",
    "error_on_empty",
    "server_timeout",
    "connect_timeout",
    "protocol",
    "keep_routing_prefix",
    "flush_for_prefix",
    "region",
    "cluster",
    "use_ssl",
    "security_mech",
    "tls_name",
];
const MAX_INHERITANCE: usize = 16;
const MAX_TIMEOUT_MS: i64 = MAX_TIMEOUT.as_millis() as i64;

/// A pool whose servers have been added to the tree.
#[derive(Clone)]
pub struct CompiledPool<'j> {
    pub servers: PoolServers,
    pub definition: Definition<'j>,
}

/// A pool's own fields, and then those of each pool that it inherits from.
#[derive(Clone, Default)]
pub struct Definition<'j>(Vec<Node<'j>>);

impl<'j> Definition<'j> {
    pub fn get(&self, field: &str) -> Option<Node<'j>> {
        self.0.iter().find_map(|node| node.get(field))
    }

    pub fn optional<T>(
        &self,
        field: &str,
        read: impl FnOnce(&Node<'j>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(field).as_ref().map(read).transpose()
    }

    fn switch(&self, field: &str) -> Result<bool> {
        Ok(self.optional(field, Node::switch)?.unwrap_or(false))
    }

    fn time(&self, field: &str) -> Result<Option<Duration>> {
        let milliseconds = self.optional(field, |node| node.integer(1..=MAX_TIMEOUT_MS))?;
        Ok(milliseconds.map(|count| Duration::from_millis(count as u64)))
    }
}

impl<'j> Compiler<'j, '_> {
    /// `node` is a pool's name, or a pool.
    pub(super) fn pool(&mut self, node: &Node<'j>) -> Result<CompiledPool<'j>> {
        if !node.value.is_object() {
            return self.pool_named(node.text()?, node);
        }
        let name = node.require("name")?.text()?;
        self.pool_definitions.entry(name).or_insert_with(|| node.clone());
        self.pool_named(name, node)
    }

    pub(super) fn pool_named(&mut self, name: &'j str, user: &Node) -> Result<CompiledPool<'j>> {
        if let Some(pool) = self.pools.get(name) {
            self.builder.spend(pool.servers.routes.len(), size_of::<RouteId>())?;
            return Ok(pool.clone());
        }
        let definition = self.definition(name, user)?;
        let pool = CompiledPool { servers: self.add_servers(name, &definition)?, definition };
        self.pools.insert(name, pool.clone());
        Ok(pool)
    }

    fn definition(&mut self, name: &str, user: &Node) -> Result<Definition<'j>> {
        let (mut chain, mut next) = (Vec::new(), Some(name));
        while let Some(name) = next {
            let node = self.pool_definitions.get(name).cloned();
            let node = node.ok_or_else(|| user.error(format!("there is no pool {name:?}")))?;
            if chain.len() == MAX_INHERITANCE {
                return Err(node
                    .error(format!("pools inherit in a circle, or over {MAX_INHERITANCE} deep")));
            }
            self.check_fields(&node, POOL_FIELDS)?;
            next = node.optional("inherit", Node::text)?;
            chain.push(node);
        }
        Ok(Definition(chain))
    }

    fn add_servers(&mut self, name: &str, pool: &Definition<'j>) -> Result<PoolServers> {
        pool.optional("protocol", |node| servers::check_protocol(node.text()?, node))?;
        let port = pool.optional("port_override", |port| port.integer(1..=u16::MAX.into()))?;
        let (entries, is_dns) = match (pool.get("servers"), pool.get("dns")) {
            (Some(servers), None) => (servers.items()?, false),
            (None, Some(dns)) => (vec![dns], true),
            _ => return Err(pool.0[0].error("it needs either \"servers\" or \"dns\"")),
        };
        // A route handle may stand in a server's place.
        let (mut listed, mut handles) = (Vec::new(), Vec::new());
        for entry in &entries {
            if entry.value.is_object() && !is_dns {
                handles.push(Some(self.route(entry)?));
            } else if !is_dns && port.is_none() && servers::has_port_0(entry) {
                // It keeps its place in the list, so the other servers keep their keys.
                self.warn(entry, "nothing listens on port 0, so its keys will fail");
                let fault = Some(Fault::ConnectError);
                handles.push(Some(self.builder.error_with("connection error", fault)));
            } else {
                handles.push(None);
                listed.push(servers::server(entry, port)?);
            }
        }
        let tls = tls_uses(pool, &listed)?;
        let mut addresses = Vec::from_iter(listed.into_iter().map(|server| server.address));
        let members = match addresses.pop_if(|_| is_dns) {
            Some(name) => PoolMembers::Dns(name),
            None => PoolMembers::Listed(addresses),
        };
        let options = self.server_options(pool)?;
        let tls_of = |index| tls.get(if is_dns { 0 } else { index });
        let mut servers = self.builder.pool(name, members, options, tls_of)?;
        if !is_dns {
            let mut own = servers.routes.into_iter();
            servers.routes =
                handles.into_iter().filter_map(|it| it.or_else(|| own.next())).collect();
        }
        Ok(servers)
    }

    /// A flag's timeout for the pool's distance wins over the pool's own, as in mcrouter.
    fn server_options(&self, pool: &Definition) -> Result<ServerOptions> {
        let place = pool.optional("region", Node::text)?.zip(pool.optional("cluster", Node::text)?);
        let by_distance = place.and_then(|(region, cluster)| {
            self.builder.timeout_by_distance(Some(&self.home), Some(region), Some(cluster))
        });
        let own = pool.time("server_timeout")?.unwrap_or(self.builder.environment.timeouts.default);
        Ok(ServerOptions {
            timeout: by_distance.unwrap_or(own),
            connect_timeout: pool.time("connect_timeout")?.unwrap_or(own),
            keeps_routing_prefix: pool.switch("keep_routing_prefix")?,
            is_router: false,
            flushes_for_prefix: pool.switch("flush_for_prefix")?,
        })
    }
}

/// For each server. Its address wins over `security_mech`, and that over `use_ssl`.
fn tls_uses(pool: &Definition, listed: &[ListedServer]) -> Result<Vec<TlsUse>> {
    let mechanism = pool.optional("security_mech", |node| servers::is_tls(node.text()?, node))?;
    let default = mechanism.unwrap_or(pool.switch("use_ssl")?);
    let uses_tls = |server: &ListedServer| server.uses_tls.unwrap_or(default);
    let named = pool.optional("tls_name", |node| {
        if !default && !listed.iter().any(uses_tls) {
            return Err(node.error("no server of this pool uses TLS; give it use_ssl"));
        }
        TlsUse::named(node.text()?).ok_or_else(|| node.error("it must be a host name"))
    })?;
    let tls_use = |server| match &named {
        Some(named) if uses_tls(server) => named.clone(),
        _ => TlsUse::Switch(uses_tls(server)),
    };
    Ok(listed.iter().map(tls_use).collect())
}
