//! The deployment file: regions, clusters, pools and families of keys, in TOML.

mod compiler;
mod lanes;
mod regions;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::address::Address;
use super::builder::PoolMembers;
use super::encryption::TlsUse;
use super::roots::Cluster;
use super::{ConfigError, MAX_TIMEOUT};
use crate::protocol::Exptime;
pub use compiler::compile;

/// The pool of the keys that are in no family.
const WILDCARD: &str = "default";
const MAX_TTL: Duration = Duration::from_secs(Exptime::MAX_RELATIVE_SECONDS as u64);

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
    /// By table, which may start with a database's name and a colon.
    #[serde(default)]
    invalidate: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    templates_only: bool,
    #[serde(default)]
    statement_keys: bool,
    #[serde(default)]
    pool: Pools,
    #[serde(default)]
    region: BTreeMap<String, RegionSection>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RegionSection {
    database: Option<String>,
    /// URLs, by name.
    databases: BTreeMap<String, String>,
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

impl File {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        toml::from_str(text).map_err(|error| {
            let before =
                &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            ConfigError::new(
                format!("line {}", 1 + memchr::memchr_iter(b'\n', before).count()),
                without_login(error.message()),
            )
        })
    }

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

impl PoolSection {
    fn max_ttl_seconds(&self) -> Option<u32> {
        self.max_ttl.as_ref().map(|ttl| ttl.0.as_secs() as u32)
    }

    fn check(&self, may_be_local: bool) -> Result<PoolMembers, &'static str> {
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
            (None, [_, ..]) => Ok(PoolMembers::Listed(servers)),
            (Some(Parsed(name @ Address::Tcp { .. })), []) => Ok(PoolMembers::Dns(name.clone())),
            (Some(_), []) => Err("dns must be NAME:PORT"),
            _ => Err("it needs either servers or dns"),
        }
    }
}
