use super::*;

const REGIONS: &str = r#"
    [families]
    "video:" = "regional"
    "video:hot:" = "copies"

    [pool.copies]
    servers = ["copy1:1", "copy2:1"]
    replicated = true

    [region.east.pool.regional]
    servers = ["east:1"]
    [region.east.cluster.a.pool.default]
    servers = ["east-a:1"]
    gutter = "gutter"
    [region.east.cluster.a.pool.gutter]
    servers = ["gutter-a:1"]
    [region.east.cluster.b]
    warm_from = "a"
    pool.default.servers = ["east-b:1"]

    [region.west.pool.regional]
    servers = ["west:1"]
    [region.west.cluster.a.pool.default]
    servers = ["west-a:1"]
"#;

fn compile(text: &str, home: &str) -> Result<Topology, ConfigError> {
    let format = if text.contains("{") { Format::Mcrouter } else { Format::Deployment };
    let environment = Environment { home: home.parse().ok(), ..Environment::default() };
    Topology::compile(text, format, &environment, &mut |_| Vec::new())
}

/// With the pools `a`, `b` and `ab`.
fn json(route: &str) -> String {
    let pools = r#""a": {"servers": ["a:1"]}, "b": {"servers": ["b:1"]}, "ab": {"servers": ["a:1", "b:1"]}"#;
    format!(r#"{{"pools": {{{pools}}}, "route": {route}}}"#)
}

fn hosts(topology: &Topology, request: &str, unix_time: u32) -> String {
    let (operation, key) = request.split_once(' ').unwrap();
    let (prefix_bytes, targets) = topology.targets(key.as_bytes());
    let (key, operation) = (&key.as_bytes()[prefix_bytes..], Operation::named(operation).unwrap());
    let query = Query { key, operation, unix_time, serial: 0 };
    topology.list_servers(targets.routes(), &query).replace(":1", "").replace("\r\n", " ")
}

#[test]
fn catch_up_asks_the_servers_of_every_read_and_no_gutter() {
    let by_operation = r#"{"type": "OperationSelectorRoute", "default_policy": "PoolRoute|a",
        "operation_policies": {"gets": "PoolRoute|b"}}"#;
    let rewritten = r#"{"type": "ModifyKeyRoute", "ensure_key_prefix": "v2:", "target":
        {"type": "FailoverWithExptimeRoute", "normal": "PoolRoute|a", "failover": "PoolRoute|b"}}"#;
    for (route, expected) in [(by_operation, "a:1 b:1"), (rewritten, "a:1")] {
        let topology = compile(&json(route), "").unwrap();
        let servers = topology.servers_by_family().concat().into_iter();
        let mut names =
            Vec::from_iter(servers.map(|it| topology.destinations[it].name.to_string()));
        names.sort();
        assert_eq!(names.join(" "), expected);
    }
}

#[track_caller]
fn check(text: &str, home: &str, cases: &[(&str, &str)]) {
    let topology = compile(text, home).unwrap();
    for (request, expected) in cases {
        assert_eq!(hosts(&topology, request, 0), *expected, "{request}");
    }
}

#[test]
fn the_longest_family_prefix_picks_the_nearest_pool_of_that_name() {
    let cases = [
        ("get user:1", "east-a gutter-a"),
        ("get video:1", "east"),
        ("delete video:hot:1", "copy1 copy2"),
    ];
    check(REGIONS, "east/a", &cases);
    check(REGIONS, "west/a", &[("get user:1", "west-a"), ("get video:1", "west")]);
}

#[test]
fn a_routing_prefix_picks_clusters_and_a_shared_pool_gets_a_broadcast_once() {
    let cases = [
        ("get /west/a/k", "west-a"),
        ("delete /*/a/k", "west-a east-a gutter-a"),
        ("delete /east/*/video:1", "east"),
        ("delete /*/*/video:1", "west east"),
        ("get /east/absent/k", ""),
        ("get /usr/share/k", "west-a"),
    ];
    check(REGIONS, "west/a", &cases);
}

#[test]
fn a_cold_cluster_warms_only_its_own_pools() {
    let cases = [("get k", "east-b east-a"), ("touch k", "east-b"), ("get video:1", "east")];
    check(REGIONS, "east/b", &cases);
}

#[test]
fn mcrouters_handles_reach_the_servers_that_they_do_there() {
    let prefixes = r#"{"type": "PrefixSelectorRoute", "policies": {"x": "PoolRoute|a", "xy": "PoolRoute|b"}, "wildcard": "NullRoute"}"#;
    check(&json(prefixes), "", &[("get x1", "a"), ("get xy1", "b"), ("get z", "")]);
    let operations = r#"{"type": "OperationSelectorRoute", "default_policy": "AllSyncRoute|Pool|ab",
        /* only this one */ "operation_policies": {"get": "PoolRoute|b",},}"#;
    check(&json(operations), "", &[("get k", "b"), ("gets k", "a b"), ("set k", "a b")]);
    let misses = json(r#""MissFailoverRoute|Pool|ab""#);
    check(&misses, "", &[("get k", "a b"), ("set k", "a"), ("delete k", "a b")]);
    check(&json(r#""HashRoute|Pool|ab""#), "", &[("get a", "b"), ("get key1", "a")]);
}

#[test]
fn an_error_names_the_place_and_the_cause() {
    let pool = |rest: &str| format!("[pool.default]\nservers = [\"a:1\"]\n{rest}");
    for (text, parts) in [
        (pool("guter = \"x\""), ["line 3", "guter"]),
        (pool("gutter = \"x\""), ["pool.default.gutter", "no pool.x"]),
        (pool("hash = \"md4\""), ["pool.default", "md4"]),
        (pool("timeout = \"soon\""), ["line 3", "expected number"]),
        ("[pool.default]\nservers = [\"a\"]".into(), ["line 2", "HOST:PORT"]),
        ("pool = 'mysql://me:secret@db'".into(), ["line 1", "\"mysql://db\""]),
        (String::new(), ["keys of no family", "pool.default"]),
        (pool("[region.r.cluster]\na.warm_from = 'a'"), ["a.warm_from", "not another"]),
        (REGIONS.into(), ["--cluster", "east/a"]),
        ("{\n\"route\": }".into(), ["line 2", "expected value"]),
        (json(r#""PoolRoute|c""#), ["route", "no pool \"c\""]),
        (json(r#"{"type": "KeySplitRoute"}"#), ["route", "KeySplitRoute"]),
        (
            json(r#"{"type": "PoolRoute", "pool": "a", "shard_splits": {"1": 2}}"#),
            ["route", "shard_splits"],
        ),
        (r#"{"named_handles": {"x": "AllSyncRoute|x"}, "route": "x"}"#.into(), ["x", "circle"]),
    ] {
        let error = compile(&text, "").err().unwrap().to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{text}: {error}");
    }
}

#[test]
fn a_cluster_is_not_warmed_from_one_that_is_warming() {
    let text = format!(
        "{REGIONS}[region.east.cluster.c]\nwarm_from = 'b'\npool.default.servers = ['c:1']"
    );
    let error = compile(&text, "east/a").err().unwrap().to_string();
    assert_eq!(error, "region.east.cluster.c.warm_from: \"b\" has warm_from itself");
}

#[test]
fn each_pool_of_a_region_is_in_one_lane() {
    let lanes = compile(REGIONS, "east/a").unwrap().invalidation.lanes;
    let takers = |key: &str| {
        Vec::from_iter(
            lanes.iter().filter(|lane| lane.takes(key.as_bytes())).map(|lane| &lane.name[..]),
        )
    };
    assert_eq!([takers("user:1"), takers("video:1")], [&["a", "b"][..], &["a+b"]]);
    let pools: Vec<_> = lanes.iter().map(|lane| lane.pools.join(" ")).collect();
    assert_eq!(pools, ["east/a/default east/a/gutter", "copies east/regional", "east/b/default"]);
    assert!(lanes.iter().all(|lane| lane.takes_some_with(b"v")));
}

#[test]
fn a_short_file_cannot_ask_for_much_memory() {
    let times = |count, item: &str| vec![item; count].join(",");
    let named = |count, item: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(item));
    let file = |rest: &str, children: String| {
        let servers = times(20_000, r#""a:1""#);
        let handles = r#"{"x": ["Pool|a", "Pool|a"], "y": ["x", "x"]}"#;
        format!(
            r#"{{"pools": {{"a": {{"servers": [{servers}]}} {rest}}}, "named_handles": {handles},
            "route": {{"type": "RandomRoute", "children": [{children}]}}}}"#
        )
    };
    let shadows = times(
        1000,
        r#"{"target": "NullRoute", "index_range": [0, 20000], "key_fraction_range": [0, 1]}"#,
    );
    let heirs = named(60, &|at| format!(r#", "p{at}": {{"inherit": "a"}}"#)).concat();
    let clusters = named(200, &|at| format!("[region.r.cluster.c{at}]\n")).concat();
    for text in [
        file("", times(500, r#""RandomRoute|y""#)),
        file("", format!(r#"{{"type": "PoolRoute", "pool": "a", "shadows": [{shadows}]}}"#)),
        file(&heirs, named(60, &|at| format!(r#""PoolRoute|p{at}""#)).join(",")),
        format!("[pool.default]\nhash = 'twemproxy'\nservers = [{}]", times(140_000, "'a:1'")),
        format!(
            "families.{} = 'default'\npool.default.servers = ['a:1']\n{clusters}",
            "f".repeat(1 << 20)
        ),
    ] {
        let home = if text.ends_with(&clusters) { "r/c0" } else { "" };
        let error = compile(&text, home).err().unwrap().to_string();
        assert_eq!(error, "the routes: they would take more than 256 MB of memory");
    }
}

#[test]
fn only_the_end_of_a_long_path_is_kept() {
    let text = format!(r#"{{"routes": {{"{}": {{"type": 1}}}}}}"#, "é".repeat(5000));
    let error = compile(&text, "").err().unwrap().to_string();
    assert!(error.len() < 250 && error.ends_with("é.type: it must be a string"), "{error}");
}
