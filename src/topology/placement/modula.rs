//! twemproxy's `modula`: the hash, modulo the sum of the weights.

use super::key_hash::{KeyHash, tagged_part};

/// A row of slots, of which each server has as many as its weight.
#[derive(Debug)]
pub struct Slots {
    /// Where each server's slots end, with the index of that server.
    ends: Vec<(u64, usize)>,
    key_hash: KeyHash,
    tag: Option<[u8; 2]>,
}

impl Slots {
    pub fn new(
        labels: &[String],
        weights: &[u32],
        key_hash: KeyHash,
        tag: Option<[u8; 2]>,
    ) -> Self {
        // twemproxy sorts its servers by name, the shorter first, whatever their order in its file.
        let mut servers = Vec::from_iter(0..labels.len());
        servers.sort_by_key(|&server| (labels[server].len(), &labels[server]));
        let mut end = 0;
        let place = |server: usize| {
            end += u64::from(weights[server]);
            (end, server)
        };
        Self { ends: servers.into_iter().map(place).collect(), key_hash, tag }
    }

    pub fn pick(&self, key: &[u8]) -> usize {
        let Some(&(count, _)) = self.ends.last() else { return 0 };
        let part = tagged_part(key, self.tag).filter(|part| !part.is_empty());
        let slot = u64::from(self.key_hash.of(part.unwrap_or(key))) % count;
        self.ends[self.ends.partition_point(|&(end, _)| end <= slot)].1
    }
}
