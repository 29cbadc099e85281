//! The small files that people write: settings, passwords, certificates.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;

pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

/// It is UTF-8 unless a byte order mark says otherwise. Bytes that are not become U+FFFD.
pub fn read(path: &Path) -> io::Result<String> {
    // Files that were joined by `cat` have a mark each.
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path)?).0.replace("\n\u{feff}", "\n"))
}
