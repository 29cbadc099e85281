//! Routing prefixes: `/region/cluster/` before a key chooses the tree that it enters.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::Topology;
use super::route::{Query, RouteId};

/// A cluster's name, with its region's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub region: String,
    pub name: String,
}

impl Display for Cluster {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "/{}/{}/", self.region, self.name)
    }
}

impl FromStr for Cluster {
    type Err = String;

    /// The outer slashes may be left out.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            !name.is_empty() && !name.contains(['/', '*', ' ']) && !name.contains(char::is_control)
        };
        match text.trim_matches('/').split_once('/') {
            Some((region, name)) if is_name(region) && is_name(name) => {
                Ok(Self { region: region.into(), name: name.into() })
            }
            _ => Err(format!("{text:?} is not REGION/CLUSTER")),
        }
    }
}

/// What becomes of a key whose prefix names no cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnknownPrefix {
    HasNoRoute,
    GoesHome,
    /// Unless it names a region, it is no prefix but the start of a path.
    IsPartOfKey,
}

/// The root route of each cluster.
#[derive(Debug)]
pub struct Roots {
    pub home: RouteId,
    /// Nearest to home first.
    pub clusters: Vec<(Cluster, RouteId)>,
    pub unknown: UnknownPrefix,
}

/// The roots that a key's routing prefix leads to.
#[derive(Debug, PartialEq, Eq)]
pub enum Targets {
    None,
    One(RouteId),
    /// A broadcast. The first is the nearest.
    Many(Vec<RouteId>),
}

impl Targets {
    pub fn routes(&self) -> &[RouteId] {
        match self {
            Self::None => &[],
            Self::One(route) => std::slice::from_ref(route),
            Self::Many(routes) => routes,
        }
    }
}

impl Topology {
    /// The length of the key's routing prefix, and where that leads.
    #[inline]
    pub fn targets(&self, key: &[u8]) -> (usize, Targets) {
        let prefixed = key.strip_prefix(b"/").and_then(|rest| self.roots.look_up(rest));
        prefixed.unwrap_or((0, Targets::One(self.roots.home)))
    }

    pub fn home_root(&self) -> RouteId {
        self.roots.home
    }

    pub fn all_roots(&self) -> Vec<RouteId> {
        self.roots.clusters.iter().map(|&(_, root)| root).chain([self.roots.home]).collect()
    }

    /// Clusters may share a pool, which should get a broadcast once.
    pub fn descend_all(&self, roots: &[RouteId], query: &Query) -> Vec<RouteId> {
        let mut routes = Vec::new();
        for route in roots.iter().map(|&root| self.descend(root, query)) {
            if !routes.contains(&route) {
                routes.push(route);
            }
        }
        routes
    }
}

impl Roots {
    /// `rest` follows the key's first slash.
    fn look_up(&self, rest: &[u8]) -> Option<(usize, Targets)> {
        let mut parts = rest.splitn(3, |&byte| byte == b'/');
        let (region, name, key) = (parts.next()?, parts.next()?, parts.next()?);
        let in_region =
            || self.clusters.iter().filter(|(cluster, _)| matches(region, &cluster.region));
        let named = |name: &[u8]| -> Vec<RouteId> {
            in_region()
                .filter(|(cluster, _)| matches(name, &cluster.name))
                .map(|&(_, root)| root)
                .collect()
        };
        let mut roots = named(name);
        if roots.is_empty() {
            roots = named(b"fallback");
        }
        let targets = match (&roots[..], self.unknown) {
            ([root], _) => Targets::One(*root),
            ([_, ..], _) => Targets::Many(roots),
            ([], _) if (region, name) == (b"*", b"*") => Targets::One(self.home),
            ([], UnknownPrefix::GoesHome) => Targets::One(self.home),
            ([], UnknownPrefix::IsPartOfKey) if in_region().next().is_none() => return None,
            ([], _) => Targets::None,
        };
        Some((1 + rest.len() - key.len(), targets))
    }
}

/// A star in the pattern stands for any text.
fn matches(pattern: &[u8], name: &str) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let Some(rest) = pieces.next().and_then(|first| name.as_bytes().strip_prefix(first)) else {
        return false;
    };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    pieces
        .try_fold(rest, |rest, piece| {
            Some(&rest[memchr::memmem::find(rest, piece)? + piece.len()..])
        })
        .is_some_and(|rest| rest.ends_with(last))
}
