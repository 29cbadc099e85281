//! The refusals of servers that cannot be followed: poolers, proxies and old versions.

use crate::invalidation::error::FollowError;

/// A pooler or a proxy shares or switches its sessions, and most cannot pass a replication stream.
pub fn behind_pooler(pooler: &str) -> FollowError {
    FollowError::unfit(format!("the URL leads to {pooler}: connect to the database directly"))
}

pub fn too_old(product: &str, version: &str, oldest: &str) -> FollowError {
    let version = version.escape_debug();
    FollowError::unfit(format!("{product} {version} is too old: the oldest that works is {oldest}"))
}

/// The numbers that a version starts with, which compare in the right order.
pub fn version_numbers(version: &str) -> Vec<u32> {
    let end = version.find(|letter: char| !letter.is_ascii_digit() && letter != '.');
    version[..end.unwrap_or(version.len())].split('.').map_while(|part| part.parse().ok()).collect()
}
