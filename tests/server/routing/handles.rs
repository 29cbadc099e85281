//! mcrouter's JSON, before real servers.

use serde_json::{Value, json};

use super::miss_with_lease;
use crate::harness::{Deployment, Launch, Server, private_address, wait_until};

/// With the pools `a` and `b`, of one server each.
fn deployment(servers: [String; 2], route: Value) -> Deployment {
    let [a, b] = servers.map(|server| json!({"servers": [server]}));
    Deployment::new(&json!({"pools": {"a": a, "b": b}, "route": route}).to_string(), &[])
}

#[test]
fn a_two_level_cache_hits_when_its_local_memcached_is_dead_or_refuses_the_value() {
    let (shared, value) = (Launch::new().flags("-I 4m").start(), "v".repeat(2 << 20));
    shared.connect().set("k", &value);
    let local = Server::memcached();
    for cold in [private_address(), local.address()] {
        let route = json!({"type": "WarmUpRoute", "cold": "PoolRoute|a", "warm": "PoolRoute|b"});
        let deployment = deployment([cold, shared.address()].map(|it| it.to_string()), route);
        let router = deployment.used_by(Launch::new()).start();
        let mut client = router.connect();
        // A warm side that takes over a second counts as a miss.
        wait_until("it hits", || client.get("k").is_some_and(|got| got == value));
        assert_eq!(client.stat("router_spooled"), 0);
    }
}

#[test]
fn a_socket_may_have_mcrouters_suffix_and_unread_fields_are_logged() {
    let directory = tempfile::TempDir::new().unwrap();
    let socket = directory.path().join("socket").display().to_string();
    let _server = Launch::new().arguments(["-s", &socket]).start();
    let servers = [format!("unix:{socket}:ascii:plain"), "127.0.0.1:1".into()];
    let deployment = deployment(servers, json!({"type": "PoolRoute", "pool": "a", "owner": "ada"}));
    let mut router = deployment.used_by(Launch::new()).start();
    router.connect().set("k", "v");
    router.await_ever("no effect here: route.owner");
}

#[test]
fn leases_and_guards_protect_a_modified_key() {
    for start in [Server::memcached, || Launch::new().start()] {
        let server = start();
        let modified = |prefix, pool| json!({"type": "ModifyKeyRoute", "ensure_key_prefix": prefix, "target": pool});
        let children = [modified("x:", "PoolRoute|a"), modified("y:", "PoolRoute|b")];
        let route = json!({"type": "AllSyncRoute", "children": children});
        let guarded = deployment([(); 2].map(|()| server.address().to_string()), route);
        let router = guarded.used_by(Launch::new()).flags("--guard-fills user:").start();
        let (mut reader, mut writer, mut direct) =
            (router.connect(), router.connect(), server.connect());

        assert_eq!(reader.get("user:1"), None);
        reader.set("user:1", "v");
        assert!(direct.get("x:user:1").is_some() && direct.get("y:user:1").is_some());
        assert_eq!(reader.get("user:2"), None);
        writer.ask("delete user:2|");
        reader.set("user:2", "old");
        assert_eq!([direct.get("x:user:2"), direct.get("y:user:2")], [None, None]);

        let leased = deployment(
            [(); 2].map(|()| server.address().to_string()),
            modified("z:", "PoolRoute|a"),
        );
        let router = leased.used_by(Launch::new()).start();
        let mut client = router.connect();
        let token = miss_with_lease(&mut client, "k");
        client.ask("delete k|");
        client.check(&format!("lease-set k {token} 0 0 3|old|"), "NOT_STORED|");
        let token = miss_with_lease(&mut client, "k");
        client.check(&format!("lease-set k {token} 0 0 3|new|"), "STORED|");
        assert_eq!(direct.get("z:k").unwrap(), "new");
    }
}
