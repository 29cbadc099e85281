#![no_main]

use std::fs;

use lookaside::router::SpoolDirectory;
use lookaside::topology::Address;
use lookaside_fuzz::{SEPARATOR, pieces, record, scratch_directory, sow};

/// The header, and then records.
const SEED: [&[u8]; 5] = [
    b"lookaspool\r\n\x01\0\0\0\x07\0\0\0\0\0\0\0",
    b"\x02\x09\0\0\0key",
    b"\x01\x01\0\0\0prefix",
    b"\0\0\0\0\0",
    b"\xfftorn",
];

libfuzzer_sys::fuzz_target!(
    init: {
        assert_eq!(count_debts(&SEED), 3);
        sow([SEED.join(SEPARATOR)]);
    },
    |input: &[u8]| {
        count_debts(&pieces(input));
    }
);

/// Whatever a router makes of the file, the next one owes no less.
fn count_debts(pieces: &[&[u8]]) -> usize {
    let directory = scratch_directory();
    let records = pieces[1..].iter().flat_map(|piece| record(piece));
    let contents: Vec<_> = pieces[0].iter().copied().chain(records).collect();
    fs::write(directory.path().join("local.spool"), contents).unwrap();
    let spools = SpoolDirectory::open(directory.path(), 7, &Default::default()).unwrap();
    let mut spool = spools.spool_of(&Address::Local);
    let debts = spool.load();
    let added = debts.first().filter(|debt| spool.append(debt));
    assert!(spools.spool_of(&Address::Local).load().iter().eq(debts.iter().chain(added)));
    debts.len()
}
