//! Events that no sound server sends.

use std::io::Read;

use flate2::Compression;
use flate2::read::ZlibEncoder;

use super::compression::inflate;
use super::events::says_is_reached;
use super::gtid::Gtids;
use super::offline::read_binlog;

fn event(kind: u8, body: &[u8]) -> Vec<u8> {
    let length = (19 + body.len() as u32).to_le_bytes();
    [&[0, 0, 0, 0, kind, 1, 0, 0, 0], &length[..], &[0; 6], body].concat()
}

/// As the contents of MySQL's compressed transaction.
fn read(events: &[u8]) -> Result<Vec<String>, String> {
    let mut payload = event(40, &[b"\x02\x01\xff\0", events].concat());
    payload.extend(crc32fast::hash(&payload).to_le_bytes());
    read_binlog("", &[payload]).map_err(|error| error.to_string())
}

#[test]
fn a_compressed_transaction_must_be_one_and_whole() {
    let (comment, commit) = (event(29, b" /* invalidate: k */"), event(16, &[0; 8]));
    let whole = [&comment[..], &commit].concat();
    assert_eq!(read(&whole).unwrap(), ["k"]);
    assert!(read(&whole.repeat(2)).unwrap_err().contains("another in it"));
    assert!(read(&comment[..comment.len() - 1]).unwrap_err().contains("wrong length"));
    let huge = [&comment[..9], &(1_u32 << 30 | 1).to_le_bytes(), &comment[13..]].concat();
    assert!(read(&huge).unwrap_err().contains("1 GB"));
}

#[test]
fn an_event_must_unpack_to_the_length_that_it_states() {
    let unpack = |length: u32| {
        let mut bytes = [&[0x84], &length.to_be_bytes()[..]].concat();
        ZlibEncoder::new(&[7; 300][..], Compression::fast()).read_to_end(&mut bytes).unwrap();
        inflate(&bytes).map_err(|error| error.to_string())
    };
    assert_eq!(unpack(300).unwrap(), [7; 300]);
    for (length, cause) in [(299, "wrong length"), (301, "wrong length"), (1 << 30 | 1, "1 GB")] {
        assert!(unpack(length).unwrap_err().contains(cause));
    }
}

#[test]
fn a_list_must_have_as_many_gtids_as_it_states() {
    let is_reached = |count: u32| {
        let list = event(163, &[count, 0, 1, 9, 0].map(u32::to_le_bytes).concat());
        says_is_reached(&list, &Gtids::parse("0-1-9").unwrap()).ok()
    };
    assert_eq!([0, 1, 2, u32::MAX].map(is_reached), [Some(false), Some(true), None, None]);
}
