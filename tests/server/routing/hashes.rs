//! Every `hash` of another router, in both kinds of file.

use super::route;
use super::twemproxy::Twemproxy;
use crate::harness::{Deployment, Launch, Server};

const TWEMPROXY_HASHES: [&str; 12] = [
    "one_at_a_time",
    "md5",
    "crc16",
    "crc32",
    "crc32a",
    "fnv1_64",
    "fnv1a_64",
    "fnv1_32",
    "fnv1a_32",
    "hsieh",
    "murmur",
    "jenkins",
];

/// Of many lengths, with high bytes at each place in a word, and with a tag, an empty one or none.
fn keys(prefix: &str) -> Vec<String> {
    let key = |number: usize| {
        let tag = ["", "", "{}", &format!("{{{number}}}")][number % 4].to_owned();
        format!("{prefix}{number}{tag}{}é{}", "x".repeat(number % 29), "y".repeat(number % 5))
    };
    (0..120).map(key).collect()
}

#[test]
fn each_hash_and_distribution_of_twemproxy_finds_its_keys() {
    let servers = [(); 3].map(|()| Launch::new().flags("-t 1").start());
    // twemproxy's order for modula is b, c, aa.
    let entry = |(server, end): (&Server, _)| format!("{}:{end}", server.address());
    let entries = Vec::from_iter(servers.iter().zip(["1 aa", "2 c", "4 b"]).map(entry));
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for hash in TWEMPROXY_HASHES {
        for (distribution, suffix) in [("ketama", ""), ("modula", "-modula")] {
            theirs
                .push(format!("hash: {hash}\n  distribution: {distribution}\n  hash_tag: '{{}}'"));
            ours.push(format!("twemproxy-{hash}{suffix}"));
        }
    }
    let twemproxy = Twemproxy::start(&theirs, &entries);
    for (pool, hash) in ours.iter().enumerate() {
        let mut client = twemproxy.connect(pool);
        keys(&format!("{hash}:")).iter().for_each(|key| client.set(key, "v"));
    }

    let pool = |hash: &String| {
        format!(
            "families.'{hash}:' = '{hash}'\npool.{hash} = {{ servers = ['$0', '$1', '$2'], hash = '{hash}', \
             weights = [1, 2, 4], names = ['aa', 'c', 'b'], hash_tag = '{{}}' }}\n"
        )
    };
    let toml = ours.iter().map(pool).collect::<String>() + "pool.default.servers = ['$0']";
    let json = r#"{
        "pools": {"all": {"servers": ["$0", "$1", "$2"]}},
        "route": {"type": "PrefixSelectorRoute", "policies": {
            "type": "foreach", "from": HASHES, "use": {"%item%:": {
                "type": "PoolRoute", "pool": "all", "hash": {"hash_func": "%item%",
                    "weights": [1, 2, 4], "names": ["aa", "c", "b"], "hash_tag": "{}"}}}}}}"#;
    for text in [toml, json.replace("HASHES", &format!("{ours:?}"))] {
        let deployment = Deployment::new(&text, &servers.each_ref());
        let router = deployment.used_by(Launch::new()).start();
        let mut client = router.connect();
        for key in ours.iter().flat_map(|hash| keys(&format!("{hash}:"))) {
            assert!(client.get(&key).is_some(), "{key}");
        }
    }
}

/// The places are those in the unit tests, which come from the programs themselves.
#[test]
fn the_hashes_of_mcrouter_and_of_memcacheds_proxy_are_in_both_kinds_of_file() {
    const SERVERS: &str = r#"["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]"#;
    const TAGS: &str = r#"["xxx.0.yy", "xxx.1.yy", "xxx.2.yy"]"#;
    let by_tag = [("sample", 2), ("mykey", 2)];
    for (toml, (pool, hash), places) in [
        (
            "hash = 'memcached-proxy'".into(),
            (String::new(), r#""memcached-proxy""#.into()),
            [("0{}é", 1), ("1{t}éx", 3)],
        ),
        (
            "hash = 'ConstShard'".into(),
            (String::new(), r#""ConstShard""#.into()),
            [("a:2:b", 3), ("a:0:b", 1)],
        ),
        (
            format!("hash = 'mcrouter-rendezvous'\nnames = {TAGS}"),
            (format!(r#""tags": {TAGS},"#), r#""Rendezvous""#.into()),
            by_tag,
        ),
        (
            format!("hash = 'WeightedRendezvous'\nnames = {TAGS}\nweights = [1, 1, 1]"),
            (
                String::new(),
                format!(
                    r#"{{"hash_func": "WeightedRendezvous", "tags": {TAGS}, "weights": [1, 1, 1]}}"#
                ),
            ),
            [("sample", 1), ("mykey", 2)],
        ),
    ] {
        let json = format!(
            r#"{{"pools": {{"a": {{{pool} "servers": {SERVERS}}}}},
                "route": {{"type": "PoolRoute", "pool": "a", "hash": {hash}}}}}"#
        );
        for text in [format!("[pool.default]\nservers = {SERVERS}\n{toml}"), json] {
            let deployment = Deployment::new(&text, &[]);
            let router = deployment.used_by(Launch::new()).start();
            for (key, port) in places {
                let servers = route(&mut router.connect(), &format!("get,{key}"));
                assert_eq!(servers, [format!("127.0.0.1:{port}")], "{key} in {text}");
            }
        }
    }
}
