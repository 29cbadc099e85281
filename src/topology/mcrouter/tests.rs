//! What each field makes of the tree. `router/tests/handles.rs` has the routes at work.

use std::time::Duration;

use serde_json::{Value, json};

use crate::topology::placement::{PlacementSpec, key_hash};
use crate::topology::{
    Address, Environment, Format, FullKey, Operation, Query, Timeouts, Topology,
};

const KEYS: usize = 2000;

fn compile_in(file: &Value, environment: &Environment) -> Result<Topology, String> {
    Topology::compile(&file.to_string(), Format::Mcrouter, environment, &mut |_| Vec::new())
        .map_err(|error| error.to_string())
}

fn compile(file: &Value) -> Topology {
    compile_in(file, &Environment::default()).unwrap()
}

/// With the pool `p` of four servers, and the pools `x` and `y` of one.
fn file(route: Value) -> Value {
    let servers = ["a:1", "b:1", "c:1", "d:1"];
    let pools =
        json!({"p": {"servers": servers}, "x": {"servers": ["x:1"]}, "y": {"servers": ["y:1"]}});
    json!({"pools": pools, "route": route})
}

/// The route is the pool `p`, with these fields too.
fn with_pool(fields: Value, mut route: Value) -> Value {
    (route["type"], route["pool"]) = ("PoolRoute".into(), "p".into());
    let mut file = file(route);
    file["pools"]["p"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    file
}

fn hosts_at(topology: &Topology, operation: &str, key: &str, unix_time: u32) -> String {
    let operation = Operation::named(operation).unwrap();
    let query = Query { key: key.as_bytes(), operation, unix_time, serial: 0 };
    topology.list_servers(&[topology.home_root()], &query).replace(":1", "").replace("\r\n", "")
}

fn hosts(topology: &Topology, operation: &str) -> String {
    hosts_at(topology, operation, "k", 0)
}

/// The hosts of a get of each of many keys.
fn spread(file: &Value) -> Vec<String> {
    let topology = compile(file);
    (0..KEYS).map(|key| hosts_at(&topology, "get", &format!("k{key}"), 0)).collect()
}

#[test]
fn a_migration_moves_each_key_at_its_own_time_and_deletes_on_both_sides() {
    let topology = compile(&file(json!({
        "type": "MigrateRoute", "from": "PoolRoute|x", "to": "PoolRoute|y", "start_time": 100, "interval": 50,
    })));
    for key in (0..100).map(|number| format!("k{number}")) {
        let switch = 150 + key_hash(key.as_bytes()) % 50;
        let at =
            |operation, times: [u32; 4]| times.map(|it| hosts_at(&topology, operation, &key, it));
        assert_eq!(at("get", [99, switch - 1, switch, 200]), ["x", "x", "y", "y"]);
        assert_eq!(at("delete", [99, 100, 199, 200]), ["xy", "xy", "xy", "yx"]);
    }
}

#[test]
fn a_shadow_covers_only_its_ranges_and_nothing_without_them() {
    let shadowed = |mut shadow: Value| {
        shadow["target"] = "PoolRoute|x".into();
        let mut hosts = spread(&with_pool(json!({}), json!({"shadows": [shadow]})));
        hosts.retain(|hosts| hosts.contains('x'));
        hosts
    };
    let of_two = shadowed(json!({"index_range": [0, 2], "key_fraction_range": [0, 1]}));
    assert!(of_two.iter().all(|it| it == "ax" || it == "bx") && of_two.len().abs_diff(1000) < 80);
    let tenth = shadowed(json!({"index_range": [0, 4], "key_fraction_range": [0.5, 0.6]}));
    assert!(tenth.len().abs_diff(200) < 40, "{}", tenth.len());
    for shadow in [
        json!({"index_range": [0, 0], "key_fraction_range": [0, 1]}),
        json!({"index_range": [0, 4]}),
        json!({"key_fraction_range": [0, 1]}),
    ] {
        assert!(shadowed(shadow).is_empty());
    }
    let shadows =
        [json!({"target": "PoolRoute|x", "index_range": [1, 2], "key_fraction_range": [0, 1]})];
    let children = json!({"type": "ShadowRoute", "children": "Pool|p", "shadows": shadows});
    let all = compile(&file(json!({"type": "AllSyncRoute", "children": children})));
    assert_eq!(hosts(&all, "set"), "abxcd");
}

#[test]
fn weights_count_only_where_mcrouter_reads_them() {
    let placed = |pool, hash| spread(&with_pool(pool, json!({"hash": hash})));
    let weighted =
        |weights| placed(json!({}), json!({"hash_func": "WeightedCh3", "weights": weights}));
    let (plain, weights) = (placed(json!({}), json!({})), json!([1, 0.2, 1, 0.5]));
    assert_ne!(weighted(weights.clone()), plain);
    assert_eq!(placed(json!({}), json!({"weights": weights})), plain);
    assert_eq!(placed(json!({"weights": weights}), json!("Ch3")), plain);
    assert_eq!(
        placed(json!({"weights": weights}), json!("Crc32")),
        placed(json!({}), json!("Crc32"))
    );
    for same in [
        placed(json!({"weights": weights}), json!({})),
        placed(json!({"weights": [1, 1, 1, 1]}), json!({"weights": weights})),
        placed(json!({"weights": [1, 0.2, 1]}), json!({})),
        weighted(json!([1, 0.2, 1, 0.5, 100])),
    ] {
        assert_eq!(same, weighted(weights.clone()));
    }
    let route = json!({"type": "HashRoute", "children": "Pool|p", "weights": weights});
    assert_eq!(spread(&file(route)), plain);
}

#[test]
fn a_salt_is_appended_to_the_key() {
    let plain = compile(&file(json!("PoolRoute|p")));
    let expected =
        Vec::from_iter((0..KEYS).map(|key| hosts_at(&plain, "get", &format!("k{key}s"), 0)));
    assert_eq!(spread(&with_pool(json!({}), json!({"hash": {"salt": "s"}}))), expected);
    let route = json!({"type": "HashRoute", "children": "Pool|p", "salt": "s"});
    assert_eq!(spread(&file(route)), expected);
}

#[test]
fn an_address_wins_over_its_pool_about_tls() {
    for (server, mut pool, address, name) in [
        ("h:1:ascii:ssl", json!({}), "h:1", Some("h")),
        ("h:1:ascii:ssl:notcompressed", json!({"tls_name": "n.test"}), "h:1", Some("n.test")),
        ("h:1", json!({"security_mech": "ssl", "protocol": "ASCII"}), "h:1", Some("h")),
        ("h:1:ascii", json!({"use_ssl": true}), "h:1", Some("h")),
        ("h:1:ascii:plain", json!({"use_ssl": true}), "h:1", None),
        ("h:1", json!({"use_ssl": true, "security_mech": "plain"}), "h:1", None),
        ("unix:/run/m.sock:ascii:plain", json!({}), "unix:/run/m.sock", None),
        ("unix:/run/a:b", json!({}), "unix:/run/a:b", None),
        ("[h]:1", json!({}), "h:1", None),
        ("[::1]:1:ascii", json!({"port_override": 2}), "[::1]:2", None),
        ("h", json!({"port_override": 2}), "h:2", None),
    ] {
        pool["servers"] = json!([server]);
        let topology = compile(&with_pool(pool, json!({})));
        let address: Address = address.parse().unwrap();
        assert_eq!(topology.destinations[0].address, address, "{server}");
        assert_eq!(topology.encryption.name_for(&address), name, "{server}");
    }
}

#[test]
fn a_flags_timeout_wins_over_a_pools_that_has_a_region_and_a_cluster() {
    let time = Duration::from_millis;
    let timeouts = Timeouts {
        default: time(1),
        within_cluster: Some(time(2)),
        cross_cluster: Some(time(3)),
        cross_region: Some(time(4)),
    };
    let environment = Environment { home: "r/c".parse().ok(), timeouts, ..Environment::default() };
    for (pool, expected) in [
        (json!({}), [1, 1]),
        (json!({"server_timeout": 7}), [7, 7]),
        (json!({"server_timeout": 7, "connect_timeout": 8}), [7, 8]),
        (json!({"region": "far"}), [1, 1]),
        (json!({"region": "r", "cluster": "c"}), [2, 1]),
        (json!({"region": "r", "cluster": "d"}), [3, 1]),
        (json!({"region": "far", "cluster": "c", "server_timeout": 7}), [4, 7]),
    ] {
        let topology = compile_in(&with_pool(pool.clone(), json!({})), &environment).unwrap();
        let options = topology.destinations[0].options;
        assert_eq!([options.timeout, options.connect_timeout], expected.map(time), "{pool}");
    }
}

#[test]
fn a_pool_inherits_fields_and_may_have_a_handle_for_a_server() {
    let mut file = file(json!("AllSyncRoute|Pool|heir"));
    file["pools"]["heir"] = json!({"inherit": "base", "server_timeout": 5});
    let servers = json!(["a:1", {"type": "PoolRoute", "pool": {"name": "inline", "servers": ["i:1"]}}, "b:1"]);
    file["pools"]["base"] =
        json!({"servers": servers, "server_timeout": 9, "keep_routing_prefix": true});
    let topology = compile(&file);
    assert_eq!(hosts(&topology, "set"), "aib");
    let options = topology.destinations.last().unwrap().options;
    assert!(options.keeps_routing_prefix && options.timeout == Duration::from_millis(5));
}

#[test]
fn a_server_on_port_0_holds_its_place_and_gets_no_request() {
    let placed = |second: &str| with_pool(json!({"servers": ["a:1", second, "c:1"]}), json!({}));
    let expected = Vec::from_iter(spread(&placed("b:1")).iter().map(|it| it.replace('b', "")));
    assert_eq!(spread(&placed("b:0:ascii")), expected);
    assert!(compile(&placed("b:0")).warnings[0].contains("servers[1]: nothing listens"));
}

#[test]
fn the_first_handle_with_a_name_stands_for_the_others() {
    let named = |name, pool| json!({"type": "PoolRoute", "name": name, "pool": pool});
    let children = json!([named("n", "x"), named("n", "y"), "n", "inner", named("listed", "y")]);
    let mut file = file(json!({"type": "AllSyncRoute", "children": children}));
    let outer = json!({"type": "AllSyncRoute", "name": "outer", "children": [named("inner", "y")]});
    file["named_handles"] = json!([named("listed", "x"), named("listed", "y"), outer]);
    let topology = compile(&file);
    assert_eq!(hosts(&topology, "set"), "xxxyx");
    assert_eq!(topology.warnings.len(), 2, "{:?}", topology.warnings);
}

#[test]
fn the_last_route_with_an_alias_has_it() {
    let entry = |route| json!({"aliases": ["/././"], "route": route});
    let routes = [entry("PoolRoute|x"), entry("PoolRoute|y")];
    let file = json!({"pools": file(Value::Null)["pools"], "routes": routes});
    assert_eq!(hosts(&compile(&file), "get"), "y");
}

#[test]
fn hosts_read_different_children_and_agree_on_the_layout() {
    for (route, children) in [
        (json!("HostIdRoute|Pool|p"), 1),
        (json!({"type": "HostIdRoute", "children": "Pool|p", "salt": "s"}), 1),
        (json!({"type": "LatestRoute", "children": "Pool|p", "failover_count": 2}), 2),
        (
            json!({"type": "PoolRoute", "pool": "p", "hash": {"hash_func": "Latest", "failover_count": 3}}),
            3,
        ),
    ] {
        let of_host = |host_id| {
            compile_in(&file(route.clone()), &Environment { host_id, ..Environment::default() })
        };
        let topologies = Vec::from_iter((0..40).map(|host| of_host(host).unwrap()));
        for topology in &topologies {
            assert_eq!((hosts(topology, "get").len(), hosts(topology, "set").len()), (children, 4));
            assert_eq!(topology.footprint.id, topologies[0].footprint.id);
        }
        let is_read = |host| topologies.iter().any(|it| hosts(it, "get").starts_with(host));
        assert!(['a', 'b', 'c', 'd'].into_iter().all(is_read), "{route}");
    }
    let environment = Environment { host_id: 6, ..Environment::default() };
    let topology = compile_in(&file(json!("HostIdRoute|Pool|p")), &environment).unwrap();
    assert_eq!(hosts(&topology, "get"), "c");
    let route = json!({"type": "LatestRoute", "children": "Pool|p", "weights": [0, 0, 1, 0]});
    assert!(hosts(&compile(&file(route)), "get").starts_with('c'));
}

#[test]
fn a_load_balancer_hashes_and_then_hashes_over_the_other_children() {
    let balancer = |count| {
        spread(&file(
            json!({"type": "LoadBalancerRoute", "children": "Pool|p", "salt": "s", "failover_count": count}),
        ))
    };
    let hashed = spread(&with_pool(json!({}), json!({"hash": {"salt": "s"}})));
    assert_eq!(balancer(1), hashed);
    assert_eq!(
        spread(&with_pool(json!({}), json!({"hash": {"hash_func": "LoadBalancer", "salt": "s"}}))),
        hashed
    );
    let second = PlacementSpec { salt: Some("s1"), ..PlacementSpec::default() };
    let second = second.place(3, &[], false).unwrap();
    for (key, (both, first)) in balancer(2).iter().zip(hashed).enumerate() {
        let mut others = vec!["a", "b", "c", "d"];
        others.swap_remove(others.iter().position(|host| *host == first).unwrap());
        assert_eq!(*both, first + others[second.pick(format!("k{key}").as_bytes(), 3)]);
    }
}

#[test]
fn a_rewrite_changes_keys_as_mcrouter_does_and_a_prefix_covers_what_its_keys_become() {
    for (mut route, cases) in [
        (
            json!({"ensure_key_prefix": "v2:"}),
            &[("k", "v2:k"), ("v2:k", "v2:k"), ("/././v", "/././v2:v")][..],
        ),
        (
            json!({"ensure_key_prefix": "v2:", "modify_inplace": true}),
            &[("v1:k", "v2:k"), ("k", "v2:k")],
        ),
        (
            json!({"ensure_key_prefix": "new:", "replace_key_prefix": "old:", "set_key_suffix": "!"}),
            &[("old:k", "new:k!"), ("other", "new:other!"), ("new:k", "new:k!")],
        ),
        (json!({"set_routing_prefix": "/*/b/"}), &[("k", "/*/b/k"), ("/././k", "/*/b/k")]),
        (json!({"set_routing_prefix": ""}), &[("/././k", "k")]),
    ] {
        (route["type"], route["target"]) = ("ModifyKeyRoute".into(), "PoolRoute|x".into());
        let topology = compile(&file(route));
        let roots = [topology.home_root()];
        for (old, new) in cases {
            let prefix_bytes = topology.targets(old.as_bytes()).0;
            let start = |end| FullKey::new(&old.as_bytes()[..end], prefix_bytes);
            assert_eq!(
                topology.rewritten_homes(&roots, start(old.len()), 0)[0].1.bytes,
                new.as_bytes()
            );
            for end in prefix_bytes + 1..=old.len() {
                let (_, prefix) = &topology.stored_prefixes(&roots, start(end))[0];
                assert!(new.as_bytes().starts_with(&prefix.bytes), "{old} {end}");
            }
        }
    }
}

#[test]
fn the_pipeline_is_told_a_prefix_as_each_server_has_it() {
    let rewritten =
        json!({"type": "ModifyKeyRoute", "target": "PoolRoute|y", "ensure_key_prefix": "v2:"});
    let topology =
        compile(&file(json!({"type": "AllSyncRoute", "children": ["PoolRoute|x", rewritten]})));
    let expected = [("x:1", "user:"), ("y:1", "v2:user:")];
    let expected = expected.map(|(server, prefix)| (server.parse().unwrap(), prefix.into()));
    assert_eq!(topology.holders_of_prefix(b"user:", &[]), expected);
}

#[test]
fn a_field_that_changes_nothing_is_noted_once() {
    let route = json!({
        "type": "OperationSelectorRoute", "default_policy": "PoolRoute|p", "comment": "",
        "operation_policies": {"flush_all": "NullRoute", "get": {"type": "PoolRoute", "pool": "heir", "bucketize": false}},
    });
    let mut file = file(route);
    (file["run_params"], file["pools"]["p"]["hash"]) = (json!({}), "crc32".into());
    file["pools"]["heir"] = json!({"inherit": "p"});
    let mut ignored = compile(&file).ignored;
    ignored.sort();
    let expected = "pools.p.hash route.comment route.operation_policies.flush_all \
                    route.operation_policies.get.bucketize run_params";
    assert_eq!(ignored.join(" "), expected);
    (0..500).for_each(|number| file[format!("field{number}")] = 1.into());
    assert_eq!(compile(&file).ignored[100..], ["and more"]);
}

#[test]
fn a_likely_mistake_gets_a_warning() {
    let policies =
        json!({"type": "OperationSelectorRoute", "operation_policies": {"get": "PoolRoute|p"}});
    let mut routers = file(json!("FailoverRoute|Pool|p"));
    routers["pools"]["p"]["keep_routing_prefix"] = true.into();
    for (file, part) in [
        (file(policies), "no default_policy, so gets, gat"),
        (file(json!({"type": "AllSyncRoute"})), "no children"),
        (with_pool(json!({"weights": [1]}), json!({})), "1 weights for 4 servers"),
        (with_pool(json!({}), json!({"hash": {"weights": [1]}})), "\"WeightedCh3\""),
        (routers, "same_cache"),
    ] {
        let warnings = compile(&file).warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{warnings:?}");
    }
}

#[test]
fn what_would_work_differently_is_refused_with_its_place() {
    let pool = |fields| with_pool(fields, json!({}));
    let failover = |field: &str, value: Value| {
        file(json!({"type": "FailoverRoute", "children": "Pool|p", field: value}))
    };
    let rewrite = |field: &str, value: &str| {
        file(json!({"type": "ModifyKeyRoute", "target": "NullRoute", field: value}))
    };
    let many = Vec::from_iter((1..=40).map(|port| format!("h:{port}")));
    let balancer = |count| {
        let hash = json!({"hash_func": "LoadBalancer", "failover_count": count});
        with_pool(json!({"servers": many}), json!({"hash": hash}))
    };
    for (file, part) in [
        (pool(json!({"servers": ["h:1:caret"]})), "servers[0]: the protocol \"caret\""),
        (pool(json!({"protocol": "thrift"})), "protocol: the protocol \"thrift\""),
        (pool(json!({"servers": ["h:1:ascii:tls_to_plain"]})), "\"tls_to_plain\" is not supported"),
        (pool(json!({"servers": ["unix:/s:ascii:ssl"]})), "cannot use TLS"),
        (pool(json!({"servers": ["h"]})), "\"h\" is not HOST:PORT"),
        (pool(json!({"tls_name": "n.test"})), "tls_name: no server of this pool uses TLS"),
        (pool(json!({"tls": true})), "pools.p.tls: it is not supported"),
        (pool(json!({"security_mech_cross_dc": "ssl"})), "security_mech_cross_dc: it is not"),
        (with_pool(json!({}), json!({"rates": {"gets_rate": 0}})), "gets_rate: it must be"),
        (failover("failover_errors", json!(["tk0"])), "\"tk0\" is not the name of an error"),
        (failover("failover_policy", json!({"type": "RendezvousPolicy"})), "RendezvousPolicy"),
        (rewrite("ensure_key_prefix", "two words"), "one word"),
        (rewrite("set_routing_prefix", "/a/"), "/REGION/CLUSTER/"),
        (balancer(9), "8 at most"),
        (balancer(8), "256 MB"),
    ] {
        let error = compile_in(&file, &Environment::default()).err().unwrap();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn a_file_that_would_give_one_key_too_many_names_is_refused() {
    let mut file = file(json!("14"));
    file["named_handles"] = json!({"0": "PoolRoute|x"});
    for level in 1..=14 {
        let target = (level - 1).to_string();
        let children = ["a", "b"]
            .map(|it| json!({"type": "ModifyKeyRoute", "set_key_suffix": it, "target": target}));
        file["named_handles"][level.to_string()] =
            json!({"type": "RandomRoute", "children": children});
    }
    let error = compile_in(&file, &Environment::default()).err().unwrap();
    assert!(error.contains("modified in"), "{error}");
}
