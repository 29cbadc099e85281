//! Which region takes writes, and where the others keep their markers.

use super::{File, Scope};
use crate::topology::ConfigError;
use crate::topology::home::Home;
use crate::topology::roots::Cluster;

impl File {
    pub(super) fn home(&self, home: Option<&Cluster>) -> Result<Home, ConfigError> {
        if let Some(master) = &self.master {
            if !self.region.contains_key(master) {
                return Err(ConfigError::new("master", format!("there is no region.{master}")));
            }
            if let Some((name, _)) = self
                .region
                .iter()
                .find(|(name, region)| *name != master && region.markers.is_none())
            {
                let cause =
                    "it reads a replica, so it needs markers = \"POOL\", a pool of servers with -M";
                return Err(ConfigError::new(format!("region.{name}"), cause));
            }
        }
        let cluster = home.and_then(|home| {
            self.cluster(Scope { region: Some(&home.region), cluster: Some(&home.name) })
        });
        Ok(Home {
            routers: cluster
                .iter()
                .flat_map(|cluster| &cluster.routers)
                .map(|router| router.0.clone())
                .collect(),
            peers: Vec::new(),
            reads_replica: self
                .master
                .as_ref()
                .zip(home)
                .is_some_and(|(master, home)| *master != home.region),
        })
    }

    /// Where to look for it, and its name.
    pub(super) fn marker_pool<'f>(
        &'f self,
        region: Option<&'f str>,
    ) -> Result<Option<(Scope<'f>, &'f str)>, ConfigError> {
        let Some(name) = region.and_then(|region| self.region.get(region)?.markers.as_deref())
        else {
            return Ok(None);
        };
        let scope = Scope { region, cluster: None };
        let (_, pool) = self.find(scope, name, &scope.path("markers"))?;
        let has_other_keys =
            name == super::WILDCARD || self.families.values().any(|other| other == name);
        if has_other_keys
            || pool.replicated
            || pool.gutter.is_some()
            || pool.max_ttl.is_some()
            || pool.dns.is_some()
        {
            let cause = "a marker must not be lost, so its pool has no other keys, replicas, gutter, max_ttl or dns";
            return Err(ConfigError::new(scope.path("markers"), cause));
        }
        Ok(Some((scope, name)))
    }
}
