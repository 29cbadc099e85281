//! How a tagged value is stored: a line of tags with their generations, and then the value.

use std::collections::BTreeMap;

use md5::{Digest, Md5};

use crate::client::queue::check_key;

/// The bit of an item's flags which says that its data starts with the line of tags.
pub const TAGGED_FLAG: u32 = 1 << 30;
pub const MAX_TAGS: usize = 256;

/// What a tag's key holds: 128 random bits, as lower-case hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation([u8; 32]);

/// The generation that each tag had before a value was loaded.
pub type Generations = BTreeMap<String, Generation>;

impl Generation {
    /// A counter or a clock could repeat after an eviction or a restart, and revive an old value.
    pub fn random() -> Option<Self> {
        let mut bits = [0; 16];
        getrandom::fill(&mut bits).ok()?;
        Self::parse(hex::encode(bits).as_bytes())
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let is_hex = text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        text.try_into().ok().filter(|_| is_hex).map(Self)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The flags and the data of an item. A value with no tags is stored as it is.
pub fn encode(generations: &Generations, value: &[u8]) -> (u32, Vec<u8>) {
    if generations.is_empty() {
        return (0, value.into());
    }
    let words = generations.iter().flat_map(|(tag, it)| [tag.as_bytes(), it.as_bytes()]);
    (TAGGED_FLAG, [&words.collect::<Vec<_>>().join(&b' '), &b"\n"[..], value].concat())
}

/// `None` if the item is malformed.
pub fn decode(flags: u32, data: &[u8]) -> Option<(Generations, &[u8])> {
    if flags & TAGGED_FLAG == 0 {
        return Some((Generations::new(), data));
    }
    let line = tag_line(flags, data);
    let mut words = str::from_utf8(line).ok()?.split(' ');
    let mut generations = Generations::new();
    while let Some(tag) = words.next() {
        check_key(tag).ok()?;
        let repeated = generations.insert(tag.into(), Generation::parse(words.next()?.as_bytes())?);
        if repeated.is_some() || generations.len() > MAX_TAGS {
            return None;
        }
    }
    Some((generations, data.get(line.len() + 1..)?))
}

/// The key that a reader adds to win the right to delete this outdated item.
pub fn claim_key(key: &str, flags: u32, data: &[u8]) -> String {
    let hash = Md5::new().chain_update(key).chain_update(" ").chain_update(tag_line(flags, data));
    format!("tag-claim:{}", hex::encode(hash.finalize()))
}

fn tag_line(flags: u32, data: &[u8]) -> &[u8] {
    let end = memchr::memchr(b'\n', data).filter(|_| flags & TAGGED_FLAG != 0);
    &data[..end.unwrap_or(0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_line_of_tags_is_read() {
        let generation = "0123456789abcdef".repeat(2);
        let read = |text: &str| {
            let data = text.replace('G', &generation);
            decode(TAGGED_FLAG, data.as_bytes()).map(|(tags, value)| (tags.len(), value.to_vec()))
        };
        assert_eq!(read("a G é G\nx\ny"), Some((2, b"x\ny".into())));
        assert_eq!(read("a G\n"), Some((1, Vec::new())));
        let too_many = (0..=MAX_TAGS).map(|tag| format!("{tag} G")).collect::<Vec<_>>().join(" ");
        for bad in ["", "\nx", "a G", "a\nx", "a 1\nx", "a G \nx", "a G a G\nx", "\r G\nx"] {
            assert_eq!(read(bad), None, "{bad:?}");
        }
        assert_eq!(read(&(too_many + "\n")), None);
    }
}
