//! Routes that change a key on its way down, so that servers store it under another name.

use std::collections::BTreeSet;

use super::Topology;
use super::address::Address;
use super::hash::{mix, stable_hash};
use super::route::{Route, RouteId};
use crate::protocol::MAX_KEY_BYTES;

/// Past this many, a prefix delete covers all the keys of each further rewrite.
const MAX_EXACT_PREFIXES: usize = 1000;

/// A key or a key prefix, with its routing prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FullKey {
    pub bytes: Vec<u8>,
    /// The length of the routing prefix.
    pub prefix_bytes: usize,
}

impl FullKey {
    pub fn new(bytes: &[u8], prefix_bytes: usize) -> Self {
        Self { bytes: bytes.into(), prefix_bytes }
    }

    /// The key, without its routing prefix.
    pub fn key(&self) -> &[u8] {
        &self.bytes[self.prefix_bytes..]
    }

    pub fn is_valid(&self) -> bool {
        !self.key().is_empty() && self.bytes.len() <= MAX_KEY_BYTES
    }
}

/// What mcrouter's `ModifyKeyRoute` does to a key.
#[derive(Debug, Default)]
pub struct Rewrite {
    /// Takes the place of the key's own routing prefix.
    pub routing_prefix: Option<Vec<u8>>,
    /// Every key that comes out starts with this.
    pub prefix: Vec<u8>,
    /// A key that starts with this has it exchanged for `prefix`.
    pub replaced: Option<Vec<u8>>,
    /// `prefix` overwrites the start of a key that is long enough.
    pub overwrites: bool,
    pub suffix: Vec<u8>,
}

impl Rewrite {
    pub fn apply(&self, full: &FullKey) -> FullKey {
        self.assemble(full, self.kept_part(full.key()), &self.suffix)
    }

    /// What follows `prefix` in the new key, before the suffix.
    fn kept_part<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        let replaced = self.replaced.as_deref().and_then(|replaced| key.strip_prefix(replaced));
        let overwritten = key.get(self.prefix.len()..).filter(|_| self.overwrites);
        replaced.or(key.strip_prefix(&self.prefix[..])).or(overwritten).unwrap_or(key)
    }

    /// A prefix of all the new keys whose old ones start with `full`.
    fn apply_to_prefix(&self, full: &FullKey) -> FullKey {
        let start = full.key();
        // The rest of each key then decides how it is rewritten.
        let is_undecided = |other: &[u8]| other.len() > start.len() && other.starts_with(start);
        let is_too_short = self.replaced.as_deref().is_some_and(is_undecided)
            || is_undecided(&self.prefix)
            || (self.overwrites && start.len() < self.prefix.len());
        self.assemble(full, if is_too_short { b"" } else { self.kept_part(start) }, b"")
    }

    fn assemble(&self, full: &FullKey, kept: &[u8], suffix: &[u8]) -> FullKey {
        let routing = self.routing_prefix.as_deref().unwrap_or(&full.bytes[..full.prefix_bytes]);
        let bytes = [routing, &self.prefix, kept, suffix].concat();
        FullKey { bytes, prefix_bytes: routing.len() }
    }

    /// A hash that is the same in every process.
    pub(super) fn digest(&self) -> u64 {
        let parts = [
            self.routing_prefix.as_ref(),
            Some(&self.prefix),
            self.replaced.as_ref(),
            Some(&self.suffix),
        ];
        let hashes = parts.map(|part| part.map_or(0, |bytes| stable_hash(bytes)));
        hashes.into_iter().fold(self.overwrites.into(), |digest, hash| mix(digest ^ hash))
    }
}

impl Topology {
    /// Each server below `roots` that may hold keys with this prefix, and how they start there.
    pub fn stored_prefixes(&self, roots: &[RouteId], prefix: FullKey) -> Vec<(RouteId, FullKey)> {
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        let mut unvisited = vec![(roots.to_vec(), prefix)];
        while let Some((roots, prefix)) = unvisited.pop() {
            let mut rewrites = Vec::new();
            let servers = self.servers_until(&roots, prefix.key(), |route| match route {
                Route::Rewriting { rewrite, target, .. } => {
                    let is_exact = seen.len() < MAX_EXACT_PREFIXES;
                    let new = match is_exact {
                        true => rewrite.apply_to_prefix(&prefix),
                        false => rewrite.assemble(&prefix, b"", b""),
                    };
                    if new.bytes.len() <= MAX_KEY_BYTES && seen.insert((target.0, new.clone())) {
                        rewrites.push((vec![*target], new));
                    }
                    true
                }
                _ => false,
            });
            found.extend(servers.into_iter().map(|server| (server, prefix.clone())));
            unvisited.extend(rewrites);
        }
        found
    }

    /// The homes that lie below a rewrite, each with the key that it has there.
    pub fn rewritten_homes(
        &self,
        roots: &[RouteId],
        key: FullKey,
        unix_time: u32,
    ) -> Vec<(RouteId, FullKey)> {
        let mut found = Vec::new();
        if self.footprint.rewrites.is_empty() {
            return found;
        }
        let mut unvisited = vec![(self.key_holders(roots, key.key(), Some(unix_time)), key)];
        while let Some((holders, key)) = unvisited.pop() {
            for holder in holders {
                let Route::Rewriting { rewrite, target, .. } = &self[holder] else { continue };
                let key = rewrite.apply(&key);
                if key.is_valid() {
                    let below = self.key_holders(&[*target], key.key(), Some(unix_time));
                    let servers = below.iter().filter(|&&it| self.destination_of(it).is_some());
                    found.extend(servers.map(|&server| (server, key.clone())));
                    unvisited.push((below, key));
                }
            }
        }
        found
    }

    /// The rewrites that may have put this key on the server, by their ids in the footprint.
    /// The time is as for [`Self::homes`].
    pub fn rewrites_storing(
        &self,
        key: &[u8],
        server: &Address,
        unix_time: Option<u32>,
    ) -> impl Iterator<Item = u64> {
        // The server has the key's routing prefix only if its pool keeps that.
        let bare_key = key.strip_prefix(b"/").and_then(|it| it.splitn(3, |&b| b == b'/').nth(2));
        let stores = move |route: RouteId, key: &[u8]| match &self[route] {
            Route::Rewriting { rewrite, target, .. } => {
                key.starts_with(&rewrite.prefix)
                    && key.ends_with(&rewrite.suffix)
                    && self.includes(&self.homes(&[*target], key, unix_time), server)
            }
            _ => false,
        };
        let rewrites = self.footprint.rewrites.iter().filter(move |&&(_, route)| {
            stores(route, key) || bare_key.is_some_and(|key| stores(route, key))
        });
        rewrites.map(|&(id, _)| id)
    }
}
