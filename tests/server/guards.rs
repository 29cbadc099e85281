//! `--guard-fills`

use crate::harness::{Client, Deployment, Launch, Packet, Server};

/// Runs a story between three connections, with keys of either core.
fn tell(server: &Server, story: &[(usize, &str, &str)]) {
    let mut clients: [Client; 3] = std::array::from_fn(|_| server.connect());
    clients[0].check("flush_all|", "OK|");
    for key in (0..8).map(|number| format!("user:{number}")) {
        for (client, request, reply) in story {
            println!("client {client}: {request}");
            clients[*client].check(&request.replace('@', &key), &reply.replace('@', &key));
        }
    }
}

fn start(launch: Launch) -> Server {
    launch.flags("--guard-fills feed: --guard-fills user:").start()
}

const MISS: (usize, &str, &str) = (0, "get @|", "END|");

on_both_drivers! {
    fn a_fill_is_dropped_after_another_connections_write(launch) {
        let server = start(launch);
        tell(&server, &[MISS, (1, "delete @|", "NOT_FOUND|"), (0, "set @ 0 0 3|old|get @|", "STORED|END|")]);
        tell(&server, &[MISS, (1, "delete @|", "NOT_FOUND|"), (0, "add @ 0 0 3|old|get @|", "NOT_STORED|END|")]);
        tell(&server, &[MISS, (1, "set @ 0 0 3|new|", "STORED|"), (0, "set @ 0 0 3|old|get @|", "STORED|END|")]);
        tell(&server, &[MISS, (1, "flush_all|", "OK|"), (0, "set @ 0 0 3|old|get @|", "STORED|END|")]);
        tell(&server, &[(0, "mg @ v T5|", "EN|"), (1, "md @|", "NF|"), (0, "ms @ 3|old|mg @|", "HD|EN|")]);
        assert_eq!(server.connect().stat("guarded_fills_dropped"), 40);

        let (mut binary, mut other) = (server.connect(), server.connect());
        binary.exchange(&Packet::new(Packet::GET, "feed:1"));
        other.ask("delete feed:1|");
        assert_eq!(binary.exchange(&Packet::set("feed:1", "old")).status, 0);
        assert_eq!(other.get("feed:1"), None);
    }

    fn undisturbed_fills_and_other_keys_are_stored(launch) {
        let server = start(launch);
        let stored = |client| (client, "set @ 0 0 1|x|get @|", "STORED|VALUE @ 0 1|x|END|");
        tell(&server, &[MISS, (1, "get @|", "END|"), stored(1), stored(0)]);
        tell(&server, &[MISS, (1, "delete @|", "NOT_FOUND|"), MISS, stored(0)]);
        tell(&server, &[MISS, stored(0), (1, "delete @|", "DELETED|"), stored(0)]);
        tell(&server, &[(0, "get x@|", "END|"), (1, "delete x@|", "NOT_FOUND|"), (0, "add x@ 0 0 1|x|", "STORED|")]);
        assert_eq!(server.connect().stat("guarded_fills_dropped"), 0);
    }

    fn a_connections_own_delete_neither_spoils_nor_ends_its_guard(launch) {
        let server = start(launch);
        let (own, others) = ((0, "delete @ noreply|", ""), (1, "delete @|", "NOT_FOUND|"));
        tell(&server, &[MISS, own, (0, "add @ 0 0 1|x|", "STORED|")]);
        tell(&server, &[MISS, own, (0, "mn|", "MN|"), others, (0, "add @ 0 0 1|x|", "NOT_STORED|")]);
        tell(&server, &[MISS, others, (0, "flush_all 1000|add @ 0 0 1|x|", "OK|NOT_STORED|")]);
        tell(&server, &[MISS, others, own, (0, "add @ 0 0 1|x|", "NOT_STORED|")]);
    }

    fn a_dropped_fill_does_not_spoil_the_next(launch) {
        tell(&start(launch), &[
            MISS,
            (1, "delete @|", "NOT_FOUND|"),
            (2, "get @|", "END|"),
            (0, "set @ 0 0 3|old|", "STORED|"),
            (2, "set @ 0 0 3|new|get @|", "STORED|VALUE @ 0 3|new|END|"),
        ]);
    }

    fn a_connection_keeps_no_room_for_misses_that_it_has_filled(launch) {
        let server = start(launch.flags("-m 32"));
        let each = |request: &str| (0..1000).map(|key| request.replace('@', &format!("user:{key}"))).collect::<String>();
        let connect = || {
            let mut client = server.connect();
            client.check(&each("get @|"), &each("END|"));
            client.check(&each("set @ 0 0 1|v|"), &each("STORED|"));
            client.send(&each("delete @|"));
            // A full line of the lease table, or two keys with one fingerprint, can cost a fill.
            let filled = (0..1000).filter(|_| client.line() == "DELETED").count();
            assert!(filled >= 998, "only {filled} were filled");
            client
        };
        let kb = server.kb_per_idle_connection(40, 100, connect);
        assert!(kb < 20, "each took {kb} KB");
    }

    fn a_fill_is_dropped_even_if_its_miss_has_been_forgotten(launch) {
        let server = start(launch.flags("--lease-seconds 1000"));
        let mut client = server.connect();
        client.check(&format!("get{}|", (0..50_000).map(|key| format!(" user:{key}")).collect::<String>()), "END|");
        server.connect().ask("delete user:0|");
        client.check("add user:0 0 0 1|x|", "NOT_STORED|");
    }
}

/// What holds however the servers behind keep their leases.
fn tell_stories_of_a_router(router: &Server) {
    let (delete, stored) = ((1, "delete @|", "NOT_FOUND|"), "STORED|VALUE @ 0 3|new|END|");
    tell(router, &[MISS, delete, (0, "set @ 0 0 3|old|get @|", "STORED|END|")]);
    tell(router, &[MISS, delete, (0, "add @ 0 0 3|old|get @|", "NOT_STORED|END|")]);
    tell(
        router,
        &[MISS, (1, "set @ 0 0 3|new|", "STORED|"), (0, "set @ 0 0 3|old|get @|", "STORED|END|")],
    );
    tell(router, &[MISS, (1, "flush_all|", "OK|"), (0, "set @ 0 0 3|old|get @|", "STORED|END|")]);
    tell(router, &[(0, "mg @ v|", "EN|"), delete, (0, "ms @ 3|old|mg @|", "HD|EN|")]);
    let (mut binary, mut other) = (router.connect(), router.connect());
    binary.exchange(&Packet::new(Packet::GET, "user:binary"));
    other.ask("delete user:binary|");
    assert_eq!(binary.exchange(&Packet::set("user:binary", "old")).status, 0);
    assert_eq!(other.get("user:binary"), None);
    // A later miss on the router's connection does not renew an earlier one's lease, and the dropped fill spoils none.
    tell(
        router,
        &[
            MISS,
            delete,
            (2, "get @|", "END|"),
            (0, "set @ 0 0 3|old|get @|", "STORED|END|"),
            (2, "set @ 0 0 3|new|get @|", stored),
        ],
    );
    tell(
        router,
        &[
            MISS,
            (1, "get @|", "END|"),
            (1, "set @ 0 0 3|new|get @|", stored),
            (0, "set @ 0 0 3|new|get @|", stored),
        ],
    );
    tell(
        router,
        &[
            MISS,
            (0, "incr @ 1|add @ 0 0 3|old|get @|", "NOT_FOUND|NOT_STORED|END|"),
            (0, "add @ 0 0 3|new|get @|", stored),
        ],
    );
    tell(
        router,
        &[
            (0, "get x@|", "END|"),
            (1, "delete x@|", "NOT_FOUND|"),
            (0, "add x@ 0 0 1|x|", "STORED|"),
        ],
    );
}

#[test]
fn a_router_holds_the_lease_whether_it_or_its_servers_have_the_flag() {
    let (guarding, plain) =
        ([(); 2].map(|()| start(Launch::new())), [Launch::new().start(), Server::memcached()]);
    let files = [
        "pool.default.servers = ['$0', '$1']",
        "pool.default = { servers = ['$0', '$1'], replicated = true }",
        "pool.default = { servers = ['127.0.0.1:1'], gutter = 'spare' }\npool.spare.servers = ['$0', '$1']",
    ];
    for file in files {
        for (servers, flags) in [(&guarding, ""), (&plain, "--guard-fills user:")] {
            println!("{file} {flags}");
            let deployment = Deployment::new(file, &servers.each_ref());
            let launch = deployment.used_by(Launch::new()).flags("--enable-flush-cmd");
            tell_stories_of_a_router(&launch.flags(flags).start());
        }
    }
}

#[test]
fn a_router_takes_a_lease_wherever_an_add_would_go() {
    let file = r#"{ "pools": { "a": { "servers": ["$0"] }, "b": { "servers": ["$1"] } },
        "route": { "type": "OperationSelectorRoute", "default_policy": "PoolRoute|a", "operation_policies": {
            "add": { "type": "AllSyncRoute", "children": ["PoolRoute|a", "PoolRoute|b"] } } } }"#;
    let servers = [(); 2].map(|()| Launch::new().start());
    let deployment = Deployment::new(file, &servers.each_ref());
    let router = deployment.used_by(Launch::new()).flags("--guard-fills user:").start();
    let mut client = router.connect();
    client.check("get user:1 user:2|", "END|");
    servers.iter().for_each(|server| server.connect().check("delete user:1|", "NOT_FOUND|"));
    client.check("add user:1 0 0 1|v|add user:2 0 0 1|v|", "NOT_STORED|STORED|");
    for server in &servers {
        server.connect().check("get user:1 user:2|", "VALUE user:2 0 1|v|END|");
    }
}

#[test]
fn a_router_takes_a_lease_on_a_server_that_it_has_yet_to_greet() {
    let file = r#"{ "pools": { "a": { "servers": ["$0"] }, "b": { "servers": ["$1"] } },
        "route": { "type": "OperationSelectorRoute", "operation_policies": { "get": "PoolRoute|a" },
            "default_policy": { "type": "AllSyncRoute", "children": ["PoolRoute|a", "PoolRoute|b"] } } }"#;
    let servers = [(); 2].map(|()| start(Launch::new()));
    let deployment = Deployment::new(file, &servers.each_ref());
    let router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    client.check("get user:1|", "END|");
    servers.iter().for_each(|server| server.connect().check("delete user:1|", "NOT_FOUND|"));
    client.set("user:1", "old");
    servers.iter().for_each(|server| server.connect().check("get user:1|", "END|"));
}

#[test]
fn a_routers_lease_is_on_each_replica_and_moves_with_a_takeover() {
    let (servers, file) =
        ([(); 2].map(|()| Launch::new().start()), crate::harness::CacheFile::new());
    let text = "pool.default = { servers = ['$0', '$1'], replicated = true }";
    let deployment = Deployment::new(text, &servers.each_ref());
    let launch = file.used_by(deployment.used_by(Launch::new())).flags("--guard-fills user:");
    let router = launch.clone().start();
    let mut client = router.connect();
    client.check("get user:1 user:2|", "END|");
    // As another router would.
    servers.iter().for_each(|server| server.connect().check("delete user:1|", "NOT_FOUND|"));
    let _successor = launch.flags("--takeover").start();
    ["user:1", "user:2"].iter().for_each(|key| client.set(key, "v"));
    for server in &servers {
        server.connect().check("get user:1 user:2|", "VALUE user:2 0 1|v|END|");
    }
}

#[test]
fn a_connected_router_notices_that_a_takeover_has_given_its_server_guarded_keys() {
    let file = crate::harness::CacheFile::new();
    let server = file.used_by(Launch::new()).start();
    let pools = "pool.default.servers = ['$0']
        pool.own.servers = ['local']
        families = { 'own:' = 'own' }";
    let deployment = Deployment::new(pools, &[&server]);
    let mut router = deployment.used_by(Launch::new()).flags("--guard-fills own:").start();
    let mut client = router.connect();
    client.check("get user:1 own:1|", "END|");
    let successor = start(file.used_by(Launch::new()).flags("--takeover"));
    router.await_line("has begun to guard keys");
    assert!(!router.has_logged("local has begun"));
    client.check("get user:1 user:2|", "END|");
    successor.connect().check("delete user:1|", "NOT_FOUND|");
    // With only the server's own guard, this miss would renew the lease of the one before.
    router.connect().check("get user:1|", "END|");
    ["user:1", "user:2"].iter().for_each(|key| client.set(key, "v"));
    client.check("get user:1 user:2|", "VALUE user:2 0 1|v|END|");
    assert_eq!(successor.connect().stat("guarded_fills_dropped"), 1);
}
