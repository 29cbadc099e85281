//! What the fuzz targets check.

use std::path::PathBuf;
use std::{env, fs};

// `cutting.rs` finds it as `crate::protocol`.
use lookaside::protocol;

#[path = "../src/protocol/tests/cutting.rs"]
mod cutting;
pub mod routes;

/// Parts an input into messages. A length would not outlast most mutations.
pub const SEPARATOR: &[u8] = b"<~>";

/// The input's first byte says how to cut the rest, which follows `start`.
pub fn check_stream(start: &[u8], input: &[u8]) {
    let Some((&size, rest)) = input.split_first() else { return };
    let stream = [start, rest].concat();
    let whole = cutting::requests(&stream, &[stream.len()]);
    assert_eq!(cutting::requests(&stream, &[1, usize::from(size)]), whole);
}

/// Adds valid inputs to the corpus, which is the first directory on the command line.
pub fn sow(seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let Some(corpus) = env::args_os().map(PathBuf::from).find(|path| path.is_dir()) else { return };
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

pub fn pieces(mut input: &[u8]) -> Vec<&[u8]> {
    let mut pieces = Vec::new();
    while let Some(end) = memchr::memmem::find(input, SEPARATOR) {
        pieces.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    pieces.push(input);
    pieces
}

/// A record of a spool or a journal, with the right length and checksum.
/// A piece that starts with 0xff stands for the rest of it, unframed.
pub fn record(piece: &[u8]) -> Vec<u8> {
    if let [0xff, raw @ ..] = piece {
        return raw.into();
    }
    let (length, checksum) = (piece.len() as u16, crc32fast::hash(piece));
    [&length.to_le_bytes()[..], &(!length).to_le_bytes(), &checksum.to_le_bytes(), piece].concat()
}

/// In memory, because the readers sync what they write.
pub fn scratch_directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}
