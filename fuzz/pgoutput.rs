#![no_main]

use lookaside::offline::read_pgoutput;
use lookaside_fuzz::{SEPARATOR, pieces, sow};

/// Its columns are an integer, and a name whose type is padded characters or bytes.
const RELATIONS: [&[u8]; 2] = [
    b"R\0\0\0\x01app\0t\0f\0\x02\x01id\0\0\0\0\x17\0\0\0\0\x01name\0\0\0\x04\x12\0\0\0\0",
    b"R\0\0\0\x01app\0u\0f\0\x02\x01id\0\0\0\0\x17\0\0\0\0\x01name\0\0\0\0\x11\0\0\0\0",
];
const CHANGES: [&[u8]; 6] = [
    b"I\0\0\0\x01N\0\x02t\0\0\0\x011t\0\0\0\x04\\x41",
    b"U\0\0\0\x01O\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u",
    b"D\0\0\0\x01K\0\x02t\0\0\0\x011n",
    b"T\0\0\0\x01\0\0\0\0\x01",
    b"M\x01\0\0\0\0\0\0\0\0invalidate\0\0\0\0\x03a b",
    b"M\x01\0\0\0\0\0\0\0\0unmark\0\0\0\0\x051.a b",
];

libfuzzer_sys::fuzz_target!(init: sow(RELATIONS.map(seed)), |input: &[u8]| {
    let _ = read_pgoutput(&pieces(input));
});

fn seed(relation: &[u8]) -> Vec<u8> {
    let messages = [&[relation], &CHANGES[..]].concat();
    assert!(read_pgoutput(&messages).unwrap().len() >= 5);
    messages.join(SEPARATOR)
}
