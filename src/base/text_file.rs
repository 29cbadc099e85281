//! The small files that people write: settings, passwords, certificates.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

/// Reads UTF-8, with or without a leading byte order mark.
pub fn read(path: &Path) -> io::Result<String> {
    decode(&read_bytes(path)?).map(String::from)
}

pub fn decode(bytes: &[u8]) -> io::Result<&str> {
    let text = str::from_utf8(bytes).map_err(|error| {
        io::Error::other(format!(
            "it must be saved as UTF-8, and byte {} is not",
            error.valid_up_to() + 1
        ))
    })?;
    match text.trim_start_matches(BYTE_ORDER_MARK) {
        // It would silently become part of a name, or hide a certificate.
        text if text.contains(BYTE_ORDER_MARK) => {
            Err(io::Error::other("it has a byte order mark after its start"))
        }
        text => Ok(text),
    }
}
