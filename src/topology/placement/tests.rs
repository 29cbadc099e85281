//! Unless a test says otherwise, the expected values are those in the test suites of mcrouter,
//! twemproxy and libmemcached.

use super::key_hash::KeyHash;
use super::*;
use crate::topology::Address;

fn weighted(weights: &[f64]) -> Placement {
    PlacementSpec { weights: Some(weights.to_vec()), ..PlacementSpec::default() }
        .place(weights.len(), &[], false)
        .unwrap()
}

fn counts(placement: &Placement, servers: usize, keys: usize) -> Vec<usize> {
    let mut counts = vec![0; servers];
    (0..keys).for_each(|key| counts[placement.pick(key.to_string().as_bytes(), servers)] += 1);
    counts
}

fn checksum(placement: &Placement, servers: usize, prefix: &str, keys: usize) -> u32 {
    let picks = (0..keys).map(|key| placement.pick(format!("{prefix}{key}").as_bytes(), servers));
    picks.fold(0, |sum: u32, pick| sum.wrapping_mul(31).wrapping_add(pick as u32))
}

fn addresses(count: usize) -> Vec<Address> {
    (1..=count).map(|host| format!("10.0.1.{host}:11211").parse().unwrap()).collect()
}

#[test]
fn ch3_places_keys_as_mcrouter_does() {
    let ch3 = Placement::Ch3 { salt: Vec::new() };
    for (key, picks) in [
        ("", [1, 1, 8, 72, 72, 407_687]),
        ("a", [1, 1, 4, 34, 900, 570_739]),
        ("key1", [0, 2, 2, 2, 808, 768_680]),
        ("mcrouter:pool:regional:0001", [0, 2, 3, 52, 829, 669_957]),
        ("key1|#|is not hashed", [0, 2, 2, 2, 808, 768_680]),
    ] {
        assert_eq!(
            [2, 3, 10, 100, 1000, 1_000_000].map(|count| ch3.pick(key.as_bytes(), count)),
            picks
        );
    }
    assert_eq!(ch3.pick(b"sample", 1 << 23), 5_167_780);
    assert_eq!(ch3.pick(&(128..=255).chain(0..128).collect::<Vec<u8>>(), 99_999), 31_015);
    let sums = [2, 3, 10, 100, 1000].map(|count| checksum(&ch3, count, "k", 100_000));
    assert_eq!(sums, [1_346_413_954, 914_505_363, 2_894_016_351, 2_289_223_413, 2_251_851_331]);
    assert_eq!(Placement::Ch3 { salt: "y1".into() }.pick(b"ke|#|x", 1000), 808);
    assert_eq!(Placement::Crc32 { salt: Vec::new() }.pick(b"sample", 100), 7);
}

#[test]
fn weighted_ch3_places_keys_as_mcrouter_does() {
    assert_eq!([&b"sample"[..], b""].map(|key| weighted(&[0.0; 100]).pick(key, 100)), [59, 45]);
    assert_eq!(counts(&weighted(&[1.0, 1.0, 0.7]), 3, 1000), [341, 371, 288]);
    let weights = [0.429, 0.541, 0.117, 0.998, 0.283, 0.065, 0.109, 0.042, 0.676, 0.943];
    assert_eq!(
        counts(&weighted(&weights), 10, 10_000),
        [1016, 1252, 288, 2354, 661, 195, 247, 122, 1668, 2197]
    );
    assert_eq!(checksum(&weighted(&[0.5; 100]), 100, "k", 10_000), 2_951_198_297);
    assert_eq!(checksum(&weighted(&[1.0, 0.5, 0.0, 0.75, 1.0]), 5, "d", 10_000), 2_309_057_571);
}

/// mcrouter's own vectors have no long keys. These are Bob Jenkins'.
#[test]
fn spooky_gives_the_published_values_on_each_of_its_paths() {
    let bytes: Vec<u8> = (128..640_u32).map(|number| number as u8).collect();
    let hashes = |lengths: [usize; 5]| lengths.map(|length| spooky::hash(&bytes[..length], 0));
    assert_eq!(
        hashes([0, 15, 16, 32, 63]),
        [0x6bf50919, 0x83ec01f9, 0xf274736c, 0xe5cfc8b6, 0x09c1afb4]
    );
    assert_eq!(
        hashes([191, 192, 255, 288, 511]),
        [0xe13d9e19, 0x77e012bd, 0x2f40ee0b, 0x47880140, 0xcc1c8250]
    );
}

#[test]
fn ketama_places_keys_as_libmemcached_does() {
    let hashes = [KeyHash::Md5, KeyHash::Fnv, KeyHash::OneAtATime].map(|hash| hash.of(b"apple"));
    assert_eq!(hashes, [3_195_025_439, 1_488_911_807, 2_297_466_611]);
    let weights = Some(vec![600.0, 300.0, 200.0, 350.0, 1000.0, 800.0, 950.0, 100.0]);
    let spec =
        PlacementSpec { function: Some("libmemcached"), weights, ..PlacementSpec::default() };
    let ring = spec.place(8, &addresses(8), false).unwrap();
    let keys = ["SVa_]_V41)", "30C1*Z*S/_", "ERR:EC58G>", "1I=cTMNTKF", "/XLN0@+36;"];
    assert_eq!(keys.map(|key| 1 + ring.pick(key.as_bytes(), 8)), [7, 2, 7, 5, 1]);
}

#[test]
fn a_dns_pool_is_even_and_a_loss_moves_only_the_keys_of_that_member() {
    let (all, mut fewer) = (addresses(5), addresses(5));
    let lost = fewer.remove(1);
    let place =
        |members: &[Address]| PlacementSpec::default().place(members.len(), members, true).unwrap();
    let (before, after) = (place(&all), place(&fewer));
    assert!(counts(&before, 5, 10_000).iter().all(|count| (1850..2150).contains(count)));
    for key in (0..10_000).map(|key| key.to_string().into_bytes()) {
        let owner = &all[before.pick(&key, 5)];
        assert!(*owner == lost || *owner == fewer[after.pick(&key, 4)]);
    }
}

fn tagged(function: &str, count: usize, weights: Option<&[f64]>) -> Placement {
    let tags = Some((0..count).map(|number| format!("xxx.{number}.yy")).collect());
    let (function, weights) = (Some(function), weights.map(Vec::from));
    let spec = PlacementSpec { function, tags, weights, ..PlacementSpec::default() };
    spec.place(count, &[], false).unwrap()
}

fn named(function: &str, count: usize) -> Result<Placement, String> {
    let spec = PlacementSpec { function: Some(function), ..PlacementSpec::default() };
    spec.place(count, &addresses(count), false)
}

#[test]
fn rendezvous_with_tags_places_keys_as_mcrouter_does() {
    let spread = |placement: Placement| {
        let mut counts = [0; 10];
        (0..10_000)
            .for_each(|key| counts[placement.pick(format!("mykey:{key}").as_bytes(), 10)] += 1);
        counts
    };
    let large = tagged("Rendezvous", 343, None);
    let keys = ["sample", "", "mykey", "mykey|#|is not hashed"];
    assert_eq!(keys.map(|key| large.pick(key.as_bytes(), 343)), [45, 291, 132, 132]);
    assert_eq!(
        spread(tagged("mcrouter-rendezvous", 10, None)),
        [947, 1026, 1028, 981, 1016, 970, 1013, 939, 1023, 1057]
    );
    let weights = [1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.5];
    assert_eq!(
        spread(tagged("WeightedRendezvous", 10, Some(&weights))),
        [1381, 1299, 1283, 1359, 1296, 667, 669, 665, 672, 709]
    );
}

#[test]
fn const_shard_obeys_a_number_in_the_key_and_is_otherwise_ch3() {
    let placement = named("ConstShard", 1000).unwrap();
    assert_eq!(
        ["a:7:b", ":007:", "a:999:1:b"].map(|key| placement.pick(key.as_bytes(), 1000)),
        [7, 7, 999]
    );
    for key in ["a:1000:b", "a:7", "a::b", "a:+7:b", "a:x7:b", "a:99999999999999999999:b"] {
        assert_eq!(placement.pick(key.as_bytes(), 1000), ch3::pick(key.as_bytes(), 1000), "{key}");
    }
}

#[test]
fn surplus_ch3_weights_are_not_read() {
    let spec =
        |weights: &[f64]| PlacementSpec { weights: Some(weights.into()), ..Default::default() };
    let placement = spec(&[1.0, 1.0, 0.7, 5.0]).place(3, &[], false).unwrap();
    assert_eq!(counts(&placement, 3, 1000), [341, 371, 288]);
    assert!(spec(&[1.0, 5.0]).place(2, &[], false).unwrap_err().contains("outside 0 to 1"));
}

#[test]
fn a_hash_that_cannot_work_is_refused_with_the_reason() {
    for (function, cause) in [
        ("jump", "memcached-proxy"),
        ("twemproxy-sha1", "hsieh"),
        ("twemproxy-modula-md5", "twemproxy[-HASH][-modula]"),
        ("mcrouter-rendezvous", "a tag or name for each of 3"),
        ("WeightedRendezvous", "a tag or name"),
        ("wch3", "needs weights"),
    ] {
        assert!(named(function, 3).unwrap_err().contains(cause), "{function}");
    }
    for function in ["twemproxy-modula", "memcached-proxy", "ConstShard"] {
        let spec = PlacementSpec { function: Some(function), ..PlacementSpec::default() };
        assert!(spec.place(3, &addresses(3), true).unwrap_err().contains("DNS"), "{function}");
    }
}

/// Recorded from the proxy of memcached 1.6.45, with routelib's `route_direct` to one pool.
#[test]
fn jump_places_keys_as_memcacheds_proxy_does() {
    let key = |n: usize| format!("{n}{{{}}}é{}", "t".repeat(n % 3), "x".repeat(n % 240));
    for (count, salt, hash_tag, first, sum) in [
        (2, None, None, [0, 0, 0, 0, 0, 1], 3_038_256_615),
        (3, None, None, [0, 2, 0, 0, 2, 1], 1_365_384_437),
        (37, None, None, [36, 32, 9, 36, 10, 15], 2_533_100_946),
        (37, Some("salt"), None, [18, 35, 10, 22, 11, 8], 1_024_944_797),
        (37, None, Some("{}"), [0, 4, 34, 0, 4, 34], 3_279_034_948),
    ] {
        let function = Some("memcached-proxy");
        let spec = PlacementSpec { function, salt, hash_tag, ..PlacementSpec::default() };
        let jump = spec.place(count, &[], false).unwrap();
        let picks = Vec::from_iter((0..2000).map(|n| jump.pick(key(n).as_bytes(), count) as u32));
        assert_eq!(picks[..6], first);
        assert_eq!(
            picks.iter().fold(0, |sum: u32, &it| sum.wrapping_mul(31).wrapping_add(it)),
            sum
        );
    }
}

#[test]
fn the_text_that_layout_ids_are_made_from_stays_as_it_is() {
    let text = |function| format!("{:?}", named(function, 1).unwrap());
    assert_eq!(text("ch3"), "Ch3 { salt: [] }");
    assert_eq!(text("crc32"), "Crc32 { salt: [] }");
    for (function, end) in
        [("twemproxy", "Fnv"), ("libmemcached", "Md5"), ("libmemcached-consistent", "OneAtATime")]
    {
        let text = text(function);
        assert!(text.starts_with("Ketama(Ring { points: [(") && text.contains(")], arcs: [0, "));
        assert!(text.ends_with(&format!("], key_hash: {end}, tag: None }})")), "{function}");
    }
}
