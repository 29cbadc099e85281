//! A bounded table of families.
//!
//! Some ids are words, as in `user:alice`. They show as many names that differ in one part only.
//! Those are then folded into one name with a `*` there, which takes all later ones too.

use std::collections::HashMap;
use std::ops::Range;

use rapidhash::fast::RandomState;

use super::name::{ANY, Name, name_of, parts};

/// Past this, a new family is named by its first word only.
const MAX_FULL_NAMES: usize = 200;
/// Past this, it is counted as `*`.
const MAX_NAMES: usize = 255;
/// So many names that differ in one part are folded, if each is a single key.
const MAX_SIMILAR_KEYS: usize = 16;
/// The same if each has a `*` already, as all of an application's families may under one prefix.
const MAX_SIMILAR_FAMILIES: usize = 100;

/// What is counted for a family.
#[derive(Clone, Copy)]
pub enum Figure {
    Items,
    Bytes,
    Hits,
    Misses,
    Evictions,
}

/// By [`Figure`].
pub type Figures = [u64; 5];

#[derive(Clone, Default)]
struct Family {
    figures: Figures,
    /// Others have been folded into it.
    is_fold: bool,
}

/// The families that have been seen, with their figures.
#[derive(Clone, Default)]
pub struct FamilyTable(HashMap<Name, Family, RandomState>);

impl FamilyTable {
    pub fn figures_of(&mut self, key: &[u8]) -> &mut Figures {
        let mut name = name_of(key);
        if !self.0.contains_key(&name) {
            name = self.place(name);
        }
        &mut self.0.entry(name).or_default().figures
    }

    /// The largest first.
    pub fn into_rows(self) -> Vec<(String, Figures)> {
        let row =
            |(name, family): (Name, Family)| (name.escape_ascii().to_string(), family.figures);
        let mut rows = Vec::from_iter(self.0.into_iter().map(row));
        rows.sort_by(|first, second| second.1[1..].cmp(&first.1[1..]).then(first.0.cmp(&second.0)));
        rows
    }

    /// The name under which a new one is counted.
    fn place(&mut self, name: Name) -> Name {
        let words = || parts(&name).filter(|part| !part.is_empty() && name[part.clone()] != [ANY]);
        let is_fold = |wider: &Name| self.0.get(wider).is_some_and(|family| family.is_fold);
        if let Some(fold) = words().map(|part| starred(&name, part)).find(is_fold) {
            return fold;
        }
        if self.0.len() >= MAX_FULL_NAMES {
            let short = shortened(&name);
            let has_room = self.0.len() < MAX_NAMES || self.0.contains_key(&short);
            return if has_room { short } else { Name::from_iter([ANY]) };
        }
        let most = if name.contains(&ANY) { MAX_SIMILAR_FAMILIES } else { MAX_SIMILAR_KEYS };
        for part in words() {
            let is_similar = |other: &Name| differs_only_in(&name, other, part.clone());
            if self.0.keys().filter(|other| is_similar(other)).count() >= most {
                let (wider, mut figures) = (starred(&name, part.clone()), Figures::default());
                for (_, family) in
                    self.0.extract_if(|other, _| is_similar(other) || *other == wider)
                {
                    figures.iter_mut().zip(family.figures).for_each(|(sum, part)| *sum += part);
                }
                self.0.insert(wider.clone(), Family { figures, is_fold: true });
                return wider;
            }
        }
        name.clone()
    }
}

fn starred(name: &Name, part: Range<usize>) -> Name {
    [&name[..part.start], &[ANY], &name[part.end..]].into_iter().flatten().copied().collect()
}

/// A part that has a `*` is not like one that has none, so `post_*` is no sibling of `count`.
fn differs_only_in(name: &[u8], other: &[u8], part: Range<usize>) -> bool {
    let middle = other.strip_prefix(&name[..part.start]);
    middle.and_then(|rest| rest.strip_suffix(&name[part.end..])).is_some_and(|middle| {
        parts(middle).count() == 1 && middle.contains(&ANY) == name[part].contains(&ANY)
    })
}

/// As far as the delimiter after the first word.
fn shortened(name: &Name) -> Name {
    let first_word =
        parts(name).find(|part| name[part.clone()].iter().any(u8::is_ascii_alphabetic));
    let end = first_word.map(|part| part.end + 1).filter(|&end| end < name.len()).unwrap_or(0);
    name[..end].iter().copied().chain([ANY]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A different word for each number.
    fn word(number: usize) -> String {
        number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'p')).collect()
    }

    fn count(keys: impl Iterator<Item = String>) -> Vec<(String, u64)> {
        let mut table = FamilyTable::default();
        keys.for_each(|key| table.figures_of(key.as_bytes())[Figure::Hits as usize] += 1);
        table.into_rows().into_iter().map(|(name, it)| (name, it[Figure::Hits as usize])).collect()
    }

    #[test]
    fn ids_that_are_words_are_folded_and_the_families_beside_them_are_not() {
        let keys = (0..1000).flat_map(|number| {
            let word = word(number);
            [
                format!(":1:user:{word}"),
                format!(":1:feed:{word}:{number}"),
                format!(":1:{word}"),
                format!(":1:post_{number}"),
                format!(":1:post:{number}"),
            ]
        });
        let names = [":1:*", ":1:feed:*:*", ":1:post:*", ":1:post_*", ":1:user:*"];
        assert_eq!(count(keys), names.map(|name| (name.to_owned(), 1000)));
    }

    #[test]
    fn forty_families_under_one_prefix_stay_apart() {
        let rows = count((0..400).map(|number| format!(":1:{}:{number}", word(number % 40))));
        assert_eq!((rows.len(), rows[0].1), (40, 10));
    }

    #[test]
    fn any_keys_give_a_bounded_number_of_families_and_are_all_counted() {
        let rows = count((0..3000).map(|number| format!("{0}:{0}:{0}", word(number))));
        assert_eq!(rows.len(), MAX_NAMES + 1);
        assert_eq!(rows.iter().map(|(_, hits)| hits).sum::<u64>(), 3000);
    }
}
