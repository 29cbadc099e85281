//! A set of GTIDs, and then events, each of which is given its checksum.
#![no_main]

use std::io::Read;

use flate2::Compression;
use flate2::read::ZlibEncoder;
use lookaside::offline::read_binlog;
use lookaside_fuzz::{SEPARATOR, pieces, sow};

const MYSQL: &str = "01010101-0101-0101-0101-010101010101:1-3:5:9-12:tag:1";
const MARIADB: &str = "0-1-9";
const TABLE_ID: &[u8] = b"\x01\0\0\0\0\0\0\0";
/// Of `name`: its type, the details of that, and a value.
const COLUMNS: [(u8, &[u8], &[u8]); 6] = [
    (15, b"\x10\0", b"\x02Ab"),
    (254, b"\xfe\x04", b"\x01a"),
    (254, b"\xf7\x01", b"\x01"),
    (10, b"", b"abc"),
    (246, b"\x04\x02", b"ab"),
    (245, b"\x01", b"\x01a"),
];

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |input: &[u8]| drop(read(input)));

fn read(input: &[u8]) -> Option<Vec<String>> {
    let pieces = pieces(input);
    let checked = |event: &&[u8]| [event, &crc32fast::hash(event).to_le_bytes()[..]].concat();
    let events: Vec<_> = pieces[1..].iter().map(checked).collect();
    read_binlog(&String::from_utf8_lossy(pieces[0]), &events).ok()
}

fn seeds() -> Vec<Vec<u8>> {
    let (gtid, commit) = (event(33, &[&[1; 17], &4_u64.to_le_bytes()]), event(16, &[]));
    let tagged_gtid = event(42, &[b"\0\0\0\x02", &[2; 16], b"\x04\x08\x06\x06tag\x08"]);
    let query = |text: &str| event(2, &[&[0; 8], b"\x03\0\0\0\0app\0", text.as_bytes()]);
    let mut logs = vec![
        (MYSQL, vec![tagged_gtid, query("/* invalidate: id:1 */ ALTER TABLE `app`.t DROP c -- '")]),
        (
            MARIADB,
            vec![
                event(163, &[b"\x01\0\0\0\0\0\0\0\x01\0\0\0", &9_u64.to_le_bytes()]),
                event(162, &[&[0; 13]]),
                event(160, &[b"/* unmark: 1.a k */ /* invalidate: id:1 */ UPDATE t"]),
                event(38, &[b"\0\x01\0\0\0\x01\0\0\0\0\0\0\0a"]),
                query("XA COMMIT X'61',X'',1"),
            ],
        ),
    ];
    for (kind, details, value) in COLUMNS {
        let (columns, row) = ([2, 1, kind, details.len() as u8], [b"\0\x01", value].concat());
        let optional =
            b"\0\x01\x01\x80\x02\x01\x2d\x04\x08\x02id\x04name\x06\x03\x01\x01a\x0a\x01\x08";
        let map = event(19, &[TABLE_ID, b"\x03app\0\x01t\0", &columns, details, optional]);
        let insert = event(166, &[TABLE_ID, b"\x02\x03", &zlib(&row)]);
        logs.push((MARIADB, vec![map.clone(), insert, commit.clone()]));
        let update = event(31, &[TABLE_ID, b"\x02\0\x02\x03\x03", &row, &row]);
        let events = vec![query("BEGIN"), map, update, commit.clone()];
        let payload = event(40, &[b"\x02\x01\0\0", &zstd(&events.concat())]);
        logs.extend([(MYSQL, events), (MYSQL, vec![gtid.clone(), payload])]);
    }
    let seeds = logs.into_iter().map(|(gtids, events)| [vec![gtids.into()], events].concat());
    let check = |seed: &Vec<u8>| assert_eq!(read(seed).unwrap()[0], "id:1");
    seeds.map(|pieces| pieces.join(SEPARATOR)).inspect(check).collect()
}

fn event(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = (19 + body.len() as u32).to_le_bytes();
    [&[0, 0, 0, 0, kind, 1, 0, 0, 0], &length[..], &[0; 6], &body].concat()
}

fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut packed = vec![0x81, bytes.len() as u8];
    ZlibEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

/// One raw block and no checksum, so that a mutation reaches the events.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    let block = ((bytes.len() as u32) << 3 | 1).to_le_bytes();
    [b"\x28\xb5\x2f\xfd\0\0", &block[..3], bytes].concat()
}
