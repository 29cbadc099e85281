//! The two kinds of journal record that are not invalidations.

use crate::protocol::{Record, marker};

/// The kind of a record whose number is the Unix time of the records that follow.
pub const TIME: u8 = 3;
/// The kind of a record that has a marker's key, a space and the id of a write.
pub const ARRIVAL: u8 = 4;

/// Writes an [`ARRIVAL`] for each key. `list` is a write's id and then its keys. Returns whether
/// the list was well formed.
pub fn write_arrivals(list: &[u8], records: &mut Vec<u8>) -> bool {
    let mut words = list.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let Some(id) = words.next().filter(|id| marker::is_id(id)) else { return false };
    for key in words {
        Record {
            kind: ARRIVAL,
            number: 0,
            bytes: &[marker::key_of(key).as_bytes(), b" ", id].concat(),
        }
        .write(records);
    }
    true
}
