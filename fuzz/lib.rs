//! What the fuzz targets check.

use lookaside::protocol::{
    Command, Hit, ItemLimit, MAX_KEY_BYTES, Parser, Protocols, Reply, encode,
};

#[path = "../src/protocol/tests/cutting.rs"]
mod cutting;

/// The input's first byte says how to cut the rest, which follows `start`.
pub fn check_stream(start: &[u8], input: &[u8]) {
    let Some((&size, rest)) = input.split_first() else { return };
    let stream = [start, rest].concat();
    let whole = cutting::requests(&stream, &[stream.len()]);
    assert_eq!(cutting::requests(&stream, &[1, usize::from(size)]), whole);
}
