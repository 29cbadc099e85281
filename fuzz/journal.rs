//! A state directory: the checkpoint, and the journal that it points into.
#![no_main]

use std::{fs, io};

use lookaside::offline::read_state;
use lookaside_fuzz::{SEPARATOR, pieces, record, scratch_directory, sow};

const POSITIONS: [&str; 2] = [
    r#"{"mysql":{"is_mariadb":true,"gtids":"0-1-9","prepared":{"x":"00"},"place":[1,{"file":2,"offset":4}]}}"#,
    r#"{"postgres":{"system":"7","lsn":9,"facts":{"t":["fact"]}}}"#,
];
/// A slash begins a file, and is followed by its name.
const JOURNAL: [&[u8]; 6] = [
    b"/00000000000000000009",
    b"\x03\x05\0\0\0",
    b"\x02\0\0\0\0a",
    b"/00000000000000000036",
    b"\x03\x09\0\0\0",
    b"\x01\0\0\0\0b",
];

libfuzzer_sys::fuzz_target!(init: sow([seed(0, POSITIONS[0]), seed(7, POSITIONS[1])]), |input: &[u8]| {
    // A later delete is delivered, or made up for by a flush.
    if let Ok(deleted) = read(input) {
        assert!(matches!(deleted.last().map(String::as_str), Some("last" | "")));
    }
});

fn seed(time: u8, position: &str) -> Vec<u8> {
    let checkpoint = format!(
        "1\n{{\"position\":{position},\"journal_end\":63,\"cursors\":{{\"local\":9}},\"current_at\":0}}"
    );
    let seed = [&[time], checkpoint.as_bytes(), SEPARATOR, &JOURNAL.join(SEPARATOR)].concat();
    assert_eq!(read(&seed).unwrap(), ["a", "b", "last"]);
    seed
}

/// The first byte is the time of `--replay-from`, unless it is 0.
fn read(input: &[u8]) -> io::Result<Vec<String>> {
    let (&time, rest) = input.split_first().unwrap_or((&0, &[]));
    let (directory, pieces) = (scratch_directory(), pieces(rest));
    let mut text = [b"lookaside checkpoint ", pieces[0], b"\n"].concat();
    text.extend(format!("{:08x}\n", crc32fast::hash(&text)).bytes());
    fs::write(directory.path().join("checkpoint"), text)?;
    for file in pieces[1..].chunk_by(|_, next| !next.starts_with(b"/")) {
        let name = String::from_utf8_lossy(file[0]).replace('/', "");
        let records = file[1..].iter().flat_map(|piece| record(piece));
        let contents: Vec<_> = b"lookajournal\x01\0\0\0".iter().copied().chain(records).collect();
        fs::write(directory.path().join(name + ".journal"), contents)?;
    }
    read_state(directory.path(), (time > 0).then_some(time.into()))
}
