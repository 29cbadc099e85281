use super::{miss_with_lease, route};
use crate::harness::{Deployment, Launch, Server, wait_until};

const CLUSTERS: &str = "
    families.'shared:' = 'regional'
    [region.east]
    pool.regional.servers = ['$2']
    cluster.warm.pool.default.servers = ['$0']
    cluster.cold.pool.default.servers = ['$1']";

#[test]
fn a_broadcast_reaches_every_cluster_and_their_regional_pool_once() {
    let servers = [(); 3].map(|()| Launch::new().start());
    let deployment = Deployment::new(CLUSTERS, &servers.each_ref());
    let router = deployment.used_by(Launch::new()).flags("--cluster east/cold").start();
    let mut client = router.connect();
    for key in ["k", "/east/warm/k", "shared:k"] {
        client.set(key, key);
    }
    assert_eq!(servers[0].connect().get("k").unwrap(), "/east/warm/k");
    assert_eq!(client.get("/east/warm/shared:k").unwrap(), "shared:k");
    assert_eq!(
        route(&mut client, "delete,/*/*/k"),
        [1, 0].map(|index| servers[index].address().to_string())
    );
    client.check("delete /*/*/k|delete /east/*/shared:k|", "DELETED|DELETED|");
    for server in &servers {
        assert_eq!(
            ["delete_hits", "delete_misses"].map(|name| server.connect().stat(name)),
            [1, 0]
        );
    }
}

#[test]
fn a_cold_cluster_fills_from_a_warm_one_until_a_reload() {
    for start in [Server::memcached, || Launch::new().start()] {
        let servers = [(); 3].map(|()| start());
        let deployment = Deployment::new(
            &format!("{CLUSTERS}\ncluster.cold.warm_from = 'warm'"),
            &servers.each_ref(),
        );
        let mut router = deployment.used_by(Launch::new()).flags("--cluster east/cold").start();
        let (mut client, mut warm) = (router.connect(), servers[0].connect());
        warm.check("set k 7 5000 1|v|", "STORED|");
        wait_until("it is copied", || client.get("k").is_some());
        assert!(
            ["HD f7 t5000", "HD f7 t499"]
                .iter()
                .any(|start| servers[1].connect().ask("mg k f t|").starts_with(start))
        );

        client.check("delete k 600|", "DELETED|");
        warm.set("k", "stale");
        assert_eq!(client.get("k"), None);

        deployment.write(CLUSTERS, &servers.each_ref());
        router.await_line("reloaded");
        warm.set("later", "v");
        assert_eq!(client.get("later"), None);
    }
}

#[test]
fn a_change_does_not_overtake_a_read_that_goes_to_the_warm_cluster() {
    let servers = [(); 3].map(|()| Launch::new().start());
    let text = format!("{CLUSTERS}\ncluster.cold.warm_from = 'warm'");
    let deployment = Deployment::new(&text, &servers.each_ref());
    let router = deployment.used_by(Launch::new()).flags("--cluster east/cold").start();
    let mut client = router.connect();
    client.set("/east/warm/once", "v");
    client.check("get once|delete once|", "VALUE once 0 1|v|END|DELETED|");
}

#[test]
fn replicas_all_get_changes_in_order_and_a_lease_returns_to_its_issuer() {
    let servers = [Launch::new().start(), Server::memcached()];
    let deployment = Deployment::new(
        "pool.default = { servers = ['$0', '$1'], replicated = true }",
        &servers.each_ref(),
    );
    let router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    let copies = |key| servers.each_ref().map(|server| server.connect().get(key));
    client.check("set k 0 0 1|a|append k 0 0 1|b|get k|", "STORED|STORED|VALUE k 0 2|ab|END|");
    assert_eq!(copies("k"), [Some("ab".into()), Some("ab".into())]);
    client.check("delete k|", "DELETED|");
    assert_eq!(copies("k"), [None, None]);

    let token = miss_with_lease(&mut client, "leased");
    router.connect().check(&format!("lease-set leased {token} 0 0 1|v|"), "STORED|");
    assert!((0..8).all(|_| router.connect().get("leased").is_some()));
}

#[test]
fn mcrouters_flags_and_json_work_as_they_are() {
    let servers = [Server::memcached(), Launch::new().start()];
    let json = format!(
        r#"{{ "pools": {{ "A": {{ "servers": ["{}:ascii:plain"] }}, "B": {{ "servers": ["{}"] }}, }}, // two
            "route": {{ "type": "ModifyExptimeRoute", "exptime": 100, "action": "min", "target":
                {{ "type": "PoolRoute", "pool": "A", "shadows": [
                    {{ "target": "PoolRoute|B", "index_range": [0, 1], "key_fraction_range": [0, 1] }}] }} }} }}"#,
        servers[0].address(),
        servers[1].address(),
    );
    let launch = Launch::new().flags("--num-proxies=1 --asynclog-disable --route-prefix /dc/one/ --stats-root /absent --enable-flush-cmd");
    let router = launch.clone().arguments(["--config-str", &json]).start();
    assert!(router.has_logged("no effect here: --stats-root"));
    let mut client = router.connect();
    client.set("/dc/one/k", "v");
    let ttl: u32 = client.ask("mg k t|").strip_prefix("HD t").unwrap().parse().unwrap();
    assert!((40..=100).contains(&ttl));
    wait_until("the shadow has it", || servers[1].connect().get("k").is_some());
    client.check("flush_all|get k|", "OK|END|");

    launch
        .arguments(["--config-str", &json, "--big-value-split-threshold=5", "--validate-config"])
        .assert_refused(64, "--big-value-split-threshold asks for");
}

#[test]
fn links_give_back_the_room_that_large_values_took() {
    let caches = [(); 12].map(|()| Launch::new().flags("-t 1 -m 16").start());
    let deployment = Deployment::of_one_pool(&caches.each_ref());
    let router = deployment.used_by(Launch::new()).flags("-t 1").start();
    let mut client = router.connect();
    let mut store_and_read = |keys: usize, bytes: usize| {
        let value = "v".repeat(bytes);
        for key in (0..keys).map(|number| format!("k{number}")) {
            client.set(&key, &value);
            assert!(client.get(&key).as_ref() == Some(&value));
        }
    };
    // These use every receive buffer.
    store_and_read(1000, 4000);
    let before_kb = router.status("RssAnon");
    store_and_read(100, 200_000);
    wait_until("it is given back", || router.status("RssAnon") < before_kb + 1024);
}
