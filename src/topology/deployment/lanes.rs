//! Divides a region's pools among lanes, so that each gets a delete once.

use std::collections::{BTreeMap, BTreeSet};

use super::{File, Scope, WILDCARD};
use crate::topology::ConfigError;
use crate::topology::address::Address;
use crate::topology::invalidation::{InvalidationConfig, Lane};
use crate::topology::roots::Cluster;

impl File {
    pub(super) fn invalidation(
        &self,
        home: Option<&Cluster>,
    ) -> Result<InvalidationConfig, ConfigError> {
        for (region, section) in self
            .region
            .iter()
            .filter(|(_, section)| section.database.is_some() || !section.databases.is_empty())
        {
            let lacking = section.cluster.iter().find(|(_, cluster)| cluster.routers.is_empty());
            if let Some((name, _)) = lacking.filter(|_| section.cluster.len() > 1) {
                let place = format!("region.{region}.cluster.{name}");
                return Err(ConfigError::new(
                    place,
                    "it needs routers, to which the pipeline can send its deletes",
                ));
            }
        }
        let templates = self
            .invalidate
            .iter()
            .flat_map(|(table, keys)| keys.iter().map(move |key| format!("{table}={key}")));
        let region = home.and_then(|home| self.region.get(&home.region));
        Ok(InvalidationConfig {
            database: region.and_then(|region| region.database.clone()),
            named_databases: region.map(|region| region.databases.clone()).unwrap_or_default(),
            templates: templates.collect(),
            is_templates_only: self.templates_only,
            has_statement_keys: self.statement_keys,
            lanes: home.map_or(Ok(vec![Lane::own()]), |home| self.lanes(home))?,
            cluster: home.map(|home| home.name.clone()),
            region: home.map(|home| home.region.clone()),
        })
    }

    /// One for each set of clusters that is all the users of some pool.
    fn lanes(&self, home: &Cluster) -> Result<Vec<Lane>, ConfigError> {
        let clusters: Vec<_> =
            self.region.get(&home.region).into_iter().flat_map(|region| &region.cluster).collect();
        let wildcard = Some(("", WILDCARD)).filter(|_| !self.families.contains_key(""));
        let families: BTreeMap<_, _> = self
            .families
            .iter()
            .map(|(prefix, pool)| (&prefix[..], &pool[..]))
            .chain(wildcard)
            .collect();
        let mut shares = BTreeMap::<Vec<usize>, (BTreeSet<&str>, BTreeSet<String>)>::new();
        for (&prefix, &name) in &families {
            let mut users = BTreeMap::<Vec<String>, Vec<usize>>::new();
            for (index, (cluster, _)) in clusters.iter().enumerate() {
                let (scope, pool) = self.find(
                    Scope { region: Some(&home.region), cluster: Some(cluster) },
                    name,
                    "",
                )?;
                let mut pools = vec![scope.full_name(name)];
                if let Some(gutter) = &pool.gutter {
                    pools.push(self.find(scope, gutter, "")?.0.full_name(gutter));
                }
                users.entry(pools).or_default().push(index);
            }
            for (pools, users) in users {
                let share = shares.entry(users).or_default();
                share.0.insert(prefix);
                share.1.extend(pools);
            }
        }
        let lane =
            |(users, (prefixes, pools)): (Vec<usize>, (BTreeSet<&str>, BTreeSet<String>))| {
                let (names, sections): (Vec<_>, Vec<_>) =
                    users.iter().map(|&index| (&clusters[index].0[..], clusters[index].1)).unzip();
                let own = names.contains(&&home.name[..]).then_some(Address::Local);
                let listed = sections
                    .iter()
                    .flat_map(|cluster| &cluster.routers)
                    .map(|router| router.0.clone());
                Lane {
                    name: names.join("+"),
                    is_for_markers: false,
                    routers: own.into_iter().chain(listed).collect(),
                    pools: pools.into_iter().collect(),
                    families: families
                        .keys()
                        .map(|&prefix| (prefix.into(), prefixes.contains(prefix)))
                        .collect(),
                }
            };
        let markers = self.marker_pool(Some(&home.region))?.map(|_| Lane {
            name: "markers".into(),
            is_for_markers: true,
            ..Lane::own()
        });
        Ok(shares.into_iter().map(lane).chain(markers).collect())
    }
}
