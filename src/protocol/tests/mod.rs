mod cutting;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use cutting::requests;

fn fragment() -> impl Strategy<Value = Vec<u8>> {
    let words = "get gets gat gats set add cas append delete incr touch flush_all stats noreply \
                 lease-get lease-set mg ms md ma mn me v q b T1 N1 MA aw== lru_crawler crawl k 0 1 -1 5 2000 4294967296 99999999999999999999 HTTP/1.1";
    let word = prop::sample::select(words.split(' ').collect::<Vec<_>>());
    let whole = ["set k 0 0 5\r\nhello\r\n", "get a b c\r\n", "set k 0 0 2000\r\n", "\r\n", "\n"];
    prop_oneof![
        20 => word.prop_map(|word| format!("{word} ").into_bytes()),
        15 => prop::sample::select(whole.to_vec()).prop_map(Vec::from),
        2 => prop::collection::vec(any::<u8>(), 0..8),
        1 => prop_oneof![248..254usize, 2040..2050usize].prop_map(|bytes| vec![b'x'; bytes]),
    ]
}

/// Mostly packets whose parts fit some opcode.
fn packet() -> impl Strategy<Value = Vec<u8>> {
    let shapes =
        [(0, 0, 0), (0, 3, 0), (4, 3, 0), (8, 3, 9), (8, 3, 2000), (20, 3, 0), (0, 251, 0)];
    (0..0x26u8, prop::sample::select(shapes.to_vec())).prop_map(|(opcode, (extras, key, value))| {
        let body: u32 = u32::from(extras) + u32::from(key) + value;
        let start = [0x80, opcode, 0, key, extras, 0, 0, 0];
        [&start, &body.to_be_bytes()[..], &vec![opcode; 12 + body as usize]].concat()
    })
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn cutting_a_stream_changes_no_request(
        fragments in prop_oneof![prop::collection::vec(fragment(), 0..60), prop::collection::vec(packet(), 0..6)],
        piece_sizes in prop::collection::vec(1..40usize, 1..8),
    ) {
        let stream = fragments.concat();
        prop_assert_eq!(requests(&stream, &piece_sizes), requests(&stream, &[stream.len()]));
    }
}

#[test]
fn a_get_longer_than_any_buffer_yields_each_key_however_it_is_cut() {
    let keys: String = (0..20_000).map(|number| format!(" key:{number}")).collect();
    let stream = format!("gat 5{keys}\r\nversion\r\n");
    let whole = requests(stream.as_bytes(), &[stream.len()]);
    assert_eq!(whole.len(), 20_002);
    assert_eq!(requests(stream.as_bytes(), &[4099, 1, 2]), whole);
}
