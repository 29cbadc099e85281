//! From the sections of the file to a tree of routes for each cluster.

use std::collections::HashMap;

use super::{File, PoolSection, Pools, Scope, WILDCARD};
use crate::protocol::{Exptime, MAX_KEY_BYTES, marker};
use crate::topology::builder::TreeBuilder;
use crate::topology::placement::PlacementSpec;
use crate::topology::roots::{Cluster, UnknownPrefix};
use crate::topology::route::{Failover, PrefixTable, Route, RouteId};
use crate::topology::{ConfigError, Environment, Resolve, ServerOptions, Topology};

const DEFAULT_GUTTER_TTL_SECONDS: u32 = 10;
/// Roughly what a family takes in a table, besides its prefix.
const FAMILY_BYTES: usize = 64;

struct Compiler<'f, 'b> {
    file: &'f File,
    home: Option<Cluster>,
    cluster_count: usize,
    builder: TreeBuilder<'b>,
    /// By their paths. The first has no gutter, and the second has.
    bare_pools: HashMap<String, RouteId>,
    whole_pools: HashMap<String, RouteId>,
}

pub fn compile(
    text: &str,
    environment: &Environment,
    resolve: Resolve,
) -> Result<Topology, ConfigError> {
    let file = File::parse(text)?;
    let clusters = file.clusters()?;
    let home = choose_home(&clusters, environment)?;
    let mut builder = TreeBuilder::new(environment, resolve);
    builder.encryption.otherwise.clone_from(&file.tls);
    let mut compiler = Compiler {
        file: &file,
        home,
        cluster_count: clusters.len(),
        builder,
        bare_pools: HashMap::new(),
        whole_pools: HashMap::new(),
    };
    // An unused pool is checked too.
    for scope in file.scopes() {
        for name in file.pools(scope).into_iter().flat_map(Pools::keys) {
            compiler.pool(scope, name, "")?;
        }
    }
    let mut roots = Vec::new();
    for cluster in &clusters {
        let scope = Scope { region: Some(&cluster.region), cluster: Some(&cluster.name) };
        roots.push((cluster.clone(), compiler.root(scope)?));
    }
    let home_route = match roots.iter().find(|(cluster, _)| Some(cluster) == compiler.home.as_ref())
    {
        Some(&(_, root)) => root,
        None => compiler.root(Scope::default())?,
    };
    let home = compiler.home.as_ref();
    let topology =
        compiler.builder.finish((home, home_route), roots, UnknownPrefix::IsPartOfKey)?;
    Ok(Topology { invalidation: file.invalidation(home)?, home: file.home(home)?, ..topology })
}

fn choose_home(
    clusters: &[Cluster],
    environment: &Environment,
) -> Result<Option<Cluster>, ConfigError> {
    let cause = match &environment.home {
        Some(home) if clusters.contains(home) => return Ok(Some(home.clone())),
        None if clusters.len() <= 1 || environment.is_only_checking => {
            return Ok(clusters.first().cloned());
        }
        Some(home) => format!("there is no {}/{}", home.region, home.name),
        None => "it must say which cluster this is".into(),
    };
    let names: Vec<_> =
        clusters.iter().map(|cluster| format!("{}/{}", cluster.region, cluster.name)).collect();
    Err(ConfigError::new("--cluster", format!("{cause}; the file has {names:?}")))
}

impl Compiler<'_, '_> {
    fn root(&mut self, scope: Scope) -> Result<RouteId, ConfigError> {
        let mut entries = Vec::new();
        for (prefix, name) in &self.file.families {
            // Each cluster has its own table of them, and so has each lane.
            self.builder.spend(2, FAMILY_BYTES + prefix.len())?;
            entries.push((
                prefix.clone().into(),
                self.warmed_pool(scope, name, &format!("families.{prefix:?}"))?,
            ));
        }
        if let Some((region, name)) = self.file.marker_pool(scope.region)? {
            entries.push((marker::PREFIX.into(), self.pool(region, name, "")?));
        }
        let wildcard = self.warmed_pool(scope, WILDCARD, "keys of no family")?;
        if entries.is_empty() {
            return Ok(wildcard);
        }
        Ok(self.builder.add(Route::ByPrefix(PrefixTable::new(entries, wildcard))))
    }

    fn warmed_pool(
        &mut self,
        scope: Scope,
        name: &str,
        user: &str,
    ) -> Result<RouteId, ConfigError> {
        let cold = self.pool(scope, name, user)?;
        let Some(source) =
            self.file.cluster(scope).and_then(|cluster| cluster.warm_from.as_deref())
        else {
            return Ok(cold);
        };
        let (warm_scope, place) =
            (Scope { cluster: Some(source), ..scope }, scope.path("warm_from"));
        let objection = match self.file.cluster(warm_scope).filter(|_| warm_scope != scope) {
            None => Some("is not another cluster of this region"),
            // A delete here would not reach the cluster from which that one copies.
            Some(cluster) => cluster.warm_from.as_ref().map(|_| "has warm_from itself"),
        };
        if let Some(objection) = objection {
            return Err(ConfigError::new(place, format!("{source:?} {objection}")));
        }
        // Its gutter misses deletes that this cluster's routers make, and the copy would outlive them.
        let (warm_scope, section) = self.file.find(warm_scope, name, &place)?;
        let warm = self.bare_pool(warm_scope, name, section)?;
        let is_shared = self.file.find(scope, name, user)?.0 != scope;
        Ok(if is_shared {
            cold
        } else {
            self.builder.add(Route::WarmUp { cold, warm, exptime: None })
        })
    }

    fn pool(&mut self, from: Scope, name: &str, user: &str) -> Result<RouteId, ConfigError> {
        let (scope, section) = self.file.find(from, name, user)?;
        let path = scope.path(&format!("pool.{name}"));
        if let Some(&route) = self.whole_pools.get(&path) {
            return Ok(route);
        }
        let mut route = self.bare_pool(scope, name, section)?;
        if let Some(gutter_name) = &section.gutter {
            let place = format!("{path}.gutter");
            let (gutter_scope, gutter) = self.file.find(scope, gutter_name, &place)?;
            if gutter.gutter.is_some() {
                return Err(ConfigError::new(
                    place,
                    format!("{gutter_name:?} has a gutter itself"),
                ));
            }
            let children = vec![route, self.bare_pool(gutter_scope, gutter_name, gutter)?];
            let max_ttl_seconds = gutter.max_ttl_seconds().or(Some(DEFAULT_GUTTER_TTL_SECONDS));
            route = self
                .builder
                .add(Route::Failover(Failover { max_ttl_seconds, ..Failover::new(children) }));
        }
        if let Some(seconds) = section.max_ttl_seconds() {
            let exptime = Exptime::new(seconds.into());
            route = self.builder.add(Route::ModifyExptime {
                target: route,
                exptime,
                only_shortens: true,
            });
        }
        self.whole_pools.insert(path, route);
        Ok(route)
    }

    fn bare_pool(
        &mut self,
        scope: Scope,
        name: &str,
        section: &PoolSection,
    ) -> Result<RouteId, ConfigError> {
        let path = scope.path(&format!("pool.{name}"));
        if let Some(&route) = self.bare_pools.get(&path) {
            return Ok(route);
        }
        let at_pool = |cause: String| ConfigError::new(&path, cause);
        let may_be_local = scope.region.is_none() || self.cluster_count <= 1;
        let membership = section.check(may_be_local).map_err(|cause| at_pool(cause.into()))?;
        let timeout = match &section.timeout {
            Some(timeout) => *timeout.0,
            None => self
                .builder
                .timeout_by_distance(self.home.as_ref(), scope.region, scope.cluster)
                .unwrap_or(self.builder.environment.timeouts.default),
        };
        let flushes_for_prefix = section.flush_for_prefix;
        let options = ServerOptions {
            timeout,
            connect_timeout: timeout,
            keeps_routing_prefix: false,
            is_router: false,
            flushes_for_prefix,
        };
        let full_name = scope.full_name(name);
        if full_name.len() > MAX_KEY_BYTES
            || full_name.contains(|letter: char| letter == ' ' || letter.is_control())
        {
            return Err(at_pool(
                "a pool's name goes in commands, so it is one word of up to 250 bytes".into(),
            ));
        }
        let tls = section.tls.as_ref().or(self.file.tls.as_ref());
        let servers = self.builder.pool(&full_name, membership, options, |_| tls)?;
        let route = if section.replicated {
            self.builder.branch(servers.routes, Route::Replicas)
        } else {
            let spec = PlacementSpec {
                function: section.hash.as_deref(),
                salt: section.salt.as_deref(),
                weights: section.weights.clone(),
                names: section.names.clone(),
                tags: None,
                hash_tag: section.hash_tag.as_deref(),
            };
            self.builder.spend(servers.routes.len(), spec.bytes_per_server())?;
            let placement = spec.place(servers.routes.len(), &servers.addresses, servers.is_dns);
            self.builder.hash(placement.map_err(at_pool)?, servers.routes)
        };
        self.bare_pools.insert(path, route);
        Ok(route)
    }
}
