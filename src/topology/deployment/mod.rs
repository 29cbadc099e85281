//! The deployment file: regions, clusters, pools and families of keys, in TOML.

mod lanes;
mod regions;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::builder::{Builder, Membership};
use super::encryption::TlsUse;
use super::placement::Choice;
use super::roots::{Cluster, Unknown};
use super::route::PrefixTable;
use super::{
    Address, ConfigError, Environment, Failover, MAX_TIMEOUT, Members, Route, RouteId, Terms,
    Topology,
};
use crate::marker;
use crate::protocol::{Exptime, MAX_KEY_BYTES};

/// The pool of the keys that are in no family.
const WILDCARD: &str = "default";
const DEFAULT_GUTTER_TTL_SECONDS: u32 = 10;
const MAX_TTL: Duration = Duration::from_secs(Exptime::MAX_RELATIVE_SECONDS as u64);
/// Roughly what a family takes in a table, besides its prefix.
const FAMILY_BYTES: usize = 64;

type Pools = BTreeMap<String, PoolSection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// The region whose database takes writes.
    master: Option<String>,
    /// For routers, and for the pools that do not say.
    tls: Option<TlsUse>,
    #[serde(default)]
    families: BTreeMap<String, String>,
    /// By table.
    #[serde(default)]
    invalidate: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    templates_only: bool,
    #[serde(default)]
    pool: Pools,
    #[serde(default)]
    region: BTreeMap<String, RegionSection>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RegionSection {
    database: Option<String>,
    /// The name of a pool.
    markers: Option<String>,
    pool: Pools,
    cluster: BTreeMap<String, ClusterSection>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ClusterSection {
    pool: Pools,
    warm_from: Option<String>,
    routers: Vec<Parsed<Address>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PoolSection {
    servers: Vec<Parsed<Address>>,
    dns: Option<Parsed<Address>>,
    hash: Option<String>,
    weights: Option<Vec<f64>>,
    names: Option<Vec<String>>,
    salt: Option<String>,
    hash_tag: Option<String>,
    replicated: bool,
    gutter: Option<String>,
    max_ttl: Option<Parsed<humantime::Duration>>,
    timeout: Option<Parsed<humantime::Duration>>,
    flush_for_prefix: bool,
    tls: Option<TlsUse>,
}

/// A string that is parsed as it is read, so that an error gets its line.
struct Parsed<T>(T);

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

/// The section in which a pool is defined or looked for.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Scope<'f> {
    region: Option<&'f str>,
    cluster: Option<&'f str>,
}

impl Scope<'_> {
    fn full_name(self, pool: &str) -> String {
        [self.region, self.cluster, Some(pool)].into_iter().flatten().collect::<Vec<_>>().join("/")
    }

    fn path(self, field: &str) -> String {
        let region = self.region.map(|region| format!("region.{region}."));
        let cluster = self.cluster.map(|cluster| format!("cluster.{cluster}."));
        [region, cluster, Some(field.into())].into_iter().flatten().collect()
    }
}

struct Compiler<'f, 'b> {
    file: &'f File,
    home: Option<Cluster>,
    cluster_count: usize,
    builder: Builder<'b>,
    /// By their paths. The first has no gutter, and the second has.
    bare_pools: HashMap<String, RouteId>,
    whole_pools: HashMap<String, RouteId>,
}

pub fn compile(
    text: &str,
    environment: &Environment,
    members: Members,
) -> Result<Topology, ConfigError> {
    let file: File = toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        ConfigError::new(
            format!("line {}", 1 + memchr::memchr_iter(b'\n', before).count()),
            without_login(error.message()),
        )
    })?;
    let clusters = file.clusters()?;
    let home = choose_home(&clusters, environment)?;
    let mut builder = Builder::new(environment, members);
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
    let topology = compiler.builder.finish((home, home_route), roots, Unknown::IsPartOfKey)?;
    Ok(Topology { invalidation: file.invalidation(home)?, home: file.home(home)?, ..topology })
}

/// An error quotes a value of the wrong type, which may be a database's URL.
fn without_login(message: &str) -> String {
    match message
        .split_once("://")
        .and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1)))
    {
        Some((start, end)) => format!("{start}://{end}"),
        None => message.into(),
    }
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

impl File {
    fn scopes(&self) -> Vec<Scope<'_>> {
        let mut scopes = vec![Scope::default()];
        for (region, section) in &self.region {
            let clusters = section.cluster.keys().map(|cluster| Some(&cluster[..]));
            scopes.extend(
                [None]
                    .into_iter()
                    .chain(clusters)
                    .map(|cluster| Scope { region: Some(region), cluster }),
            );
        }
        scopes
    }

    fn clusters(&self) -> Result<Vec<Cluster>, ConfigError> {
        let parse = |(region, name): (&str, &str)| {
            let parsed = format!("{region}/{name}").parse::<Cluster>().ok();
            parsed.filter(|cluster| cluster.region == region && cluster.name == name).ok_or_else(
                || {
                    let place = format!("region.{region}.cluster.{name}");
                    ConfigError::new(
                        place,
                        "these names go in keys, so they cannot have a space, / or *",
                    )
                },
            )
        };
        self.scopes()
            .into_iter()
            .filter_map(|scope| scope.region.zip(scope.cluster))
            .map(parse)
            .collect()
    }

    fn cluster(&self, scope: Scope) -> Option<&ClusterSection> {
        self.region.get(scope.region?)?.cluster.get(scope.cluster?)
    }

    fn pools(&self, scope: Scope) -> Option<&Pools> {
        match scope {
            Scope { region: None, .. } => Some(&self.pool),
            Scope { region: Some(region), cluster: None } => Some(&self.region.get(region)?.pool),
            _ => Some(&self.cluster(scope)?.pool),
        }
    }

    /// The nearest pool of that name, and where it is. `user` is the place that names it.
    fn find<'s>(
        &self,
        from: Scope<'s>,
        name: &str,
        user: &str,
    ) -> Result<(Scope<'s>, &PoolSection), ConfigError> {
        let outwards = [from, Scope { cluster: None, ..from }, Scope::default()];
        let found =
            outwards.into_iter().find_map(|scope| Some((scope, self.pools(scope)?.get(name)?)));
        found.ok_or_else(|| {
            ConfigError::new(user, format!("there is no {}", from.path(&format!("pool.{name}"))))
        })
    }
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
            route = self.builder.add(Route::Retime { target: route, exptime, only_shortens: true });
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
            None => self.builder.timeout(self.home.as_ref(), scope.region, scope.cluster),
        };
        let flushes_for_prefix = section.flush_for_prefix;
        let terms = Terms {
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
        let servers = self.builder.pool(&full_name, membership, terms, tls)?;
        let route = if section.replicated {
            self.builder.replicas(servers.routes)
        } else {
            let choice = Choice {
                function: section.hash.as_deref(),
                salt: section.salt.as_deref(),
                weights: section.weights.clone(),
                names: section.names.clone(),
                hash_tag: section.hash_tag.as_deref(),
            };
            self.builder.spend(servers.routes.len(), choice.bytes_per_server())?;
            let placement = choice.place(servers.routes.len(), &servers.addresses, servers.is_dns);
            self.builder.hash(placement.map_err(at_pool)?, servers.routes)
        };
        self.bare_pools.insert(path, route);
        Ok(route)
    }
}

impl PoolSection {
    fn max_ttl_seconds(&self) -> Option<u32> {
        self.max_ttl.as_ref().map(|ttl| ttl.0.as_secs() as u32)
    }

    fn check(&self, may_be_local: bool) -> Result<Membership, &'static str> {
        let is_outside = |time: &Option<Parsed<humantime::Duration>>, least, most| {
            time.as_ref().is_some_and(|time| !(least..=most).contains(&*time.0))
        };
        let is_placed = self.hash.is_some()
            || self.weights.is_some()
            || self.names.is_some()
            || self.salt.is_some()
            || self.hash_tag.is_some();
        let servers: Vec<_> = self.servers.iter().map(|server| server.0.clone()).collect();
        match (&self.dns, &servers[..]) {
            _ if is_outside(&self.max_ttl, Duration::from_secs(1), MAX_TTL) => {
                Err("max_ttl must be from 1s to 30d")
            }
            _ if is_outside(&self.timeout, Duration::from_millis(1), MAX_TIMEOUT) => {
                Err("timeout must be from 1ms to 1h")
            }
            _ if self.replicated && is_placed => {
                Err("a replicated pool has every key on every server, so it has no hash")
            }
            _ if !may_be_local && servers.contains(&Address::Local) => Err(
                "the routers of other clusters cannot reach \"local\"; give this server's address",
            ),
            (None, [_, ..]) => Ok(Membership::Listed(servers)),
            (Some(Parsed(name @ Address::Tcp { .. })), []) => Ok(Membership::Dns(name.clone())),
            (Some(_), []) => Err("dns must be NAME:PORT"),
            _ => Err("it needs either servers or dns"),
        }
    }
}
