use std::time::Duration;

use lookaside::{Builder, Client, Error};
use nix::sys::signal::Signal;

use super::{HOUR, client_of, patient, read, until, with_udp};
use crate::harness::{CacheFile, Deployment, Launch, Server, private_address};

#[tokio::test]
async fn the_plain_commands_work_on_lookaside_and_memcached() {
    for server in [with_udp(), Launch::new().start(), Server::memcached()] {
        let client = client_of(&server).await;
        assert_eq!(
            [
                client.replace("k", "0", HOUR).await,
                client.add("k", "1", HOUR).await,
                client.add("k", "2", HOUR).await
            ],
            [false, true, false].map(Ok)
        );
        assert_eq!(
            [client.append("k", "0").await, client.prepend("k", "2").await],
            [Ok(true), Ok(true)]
        );
        assert_eq!(
            [
                client.increment("k", 5).await,
                client.decrement("k", 15).await,
                client.increment("absent", 1).await
            ],
            [Some(215), Some(200), None].map(Ok)
        );
        let (value, version) = client.get_with_version("k").await.unwrap().unwrap();
        assert_eq!(value, b"200");
        assert_eq!(
            [
                client.compare_and_set("k", version, "v", 90 * 24 * HOUR).await,
                client.compare_and_set("k", version, "w", HOUR).await
            ],
            [Ok(true), Ok(false)]
        );
        assert_eq!(client.get_many(&["absent", "k"]).await.unwrap(), [None, Some("v".into())]);
        assert!(matches!(client.increment("k", 1).await, Err(Error::Refused(_))));
        assert_eq!(
            [
                client.touch("k", Duration::MAX).await,
                client.delete("k").await,
                client.delete("k").await
            ],
            [true, true, false].map(Ok)
        );
        client.set("k", "v", Duration::ZERO).await.unwrap();
        assert_eq!(client.get("k").await, Ok(None));
        assert!(matches!(client.set("k", vec![0; 2 << 20], HOUR).await, Err(Error::Refused(_))));
        for key in
            ["", "a b", "a\r\nflush_all", "__mcrouter__.version", "__marker__:0", &"k".repeat(251)]
        {
            assert!(matches!(client.get(key).await, Err(Error::InvalidKey { .. })));
        }
        assert!(matches!(client.begin_write(&["k*/DROP"]).await, Err(Error::InvalidKey { .. })));
    }
}

#[tokio::test]
async fn a_bad_configuration_is_named() {
    let cause = async |builder: Builder| builder.build().await.unwrap_err().to_string();
    assert!(cause(Builder::servers(["no port"])).await.contains("HOST:PORT"));
    assert!(cause(Builder::servers([""; 0])).await.contains("servers"));
    let deployment = Deployment::new(
        "master = 'east'\nregion.east = {}\nregion.west.cluster.a.pool.default.servers = ['a:1']",
        &[],
    );
    assert!(
        cause(Builder::deployment(&deployment.file, "west/a"))
            .await
            .contains("deployment.toml: region.west: it reads a replica")
    );
}

#[tokio::test]
async fn changes_go_through_a_router_and_gets_and_leases_straight_to_where_it_puts_keys() {
    let (servers, addresses) =
        ([with_udp(), Server::memcached()], [private_address(), private_address()]);
    let text = format!(
        "[region.east.cluster.a]\nrouters = {:?}\npool.default.servers = ['$0', '$1']",
        addresses.map(|address| address.to_string())
    );
    let deployments = [(); 2].map(|()| Deployment::new(&text, &servers.each_ref()));
    let mut routers = Vec::from(
        [0, 1].map(|index| deployments[index].used_by(Launch::new().at(addresses[index])).start()),
    );
    let client = patient(Builder::deployment(&deployments[0].file, "")).await;
    for key in (0..20).map(|key| format!("k{key}")) {
        client.set(&key, "set", HOUR).await.unwrap();
        assert_eq!(read(&client, &key, "unused").await, "set");
        assert_eq!(client.delete(&key).await, Ok(true));
        assert_eq!(
            [read(&client, &key, "loaded").await, read(&client, &key, "unused").await],
            ["loaded"; 2]
        );
    }
    routers.sort_by_key(|router| router.connect().stat("cmd_set"));
    let counts = |router: &Server| {
        ["cmd_set", "delete_hits", "cmd_get"].map(|name| router.connect().stat(name))
    };
    assert_eq!([counts(&routers[0]), counts(&routers[1])], [[0; 3], [20, 20, 0]]);

    routers.pop();
    assert_eq!(client.delete("k0").await, Ok(true));
    routers.pop();
    assert!(matches!(client.delete("k1").await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn a_client_does_not_read_what_it_deleted_through_a_router_that_cannot_reach_the_server() {
    let server = with_udp();
    let astray = Deployment::new(&format!("pool.default.servers = ['{}']", private_address()), &[]);
    let router = astray.used_by(Launch::new()).start();
    let builder = Builder::servers([server.address().to_string()]);
    let client = patient(builder.routers([router.address().to_string()])).await;
    assert_eq!(read(&client, "k", "old").await, "old");
    assert_eq!(client.delete("k").await, Ok(false));
    assert_eq!(read(&client, "k", "new").await, "new");
}

#[tokio::test]
async fn a_frozen_or_dead_cache_gives_misses_and_gets_its_deletes_when_it_returns() {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new().at(private_address()).flags("-U -1 --max-downtime 1h"));
    let server = launch.clone().start();
    let client = Builder::servers([server.address().to_string()])
        .timeout(Duration::from_millis(100))
        .build()
        .await
        .unwrap();
    ["k", "kept"].iter().for_each(|key| server.connect().set(key, "old"));
    until(async || client.get("k").await.unwrap().is_some()).await;
    server.freeze();
    until(async || read(&client, "k", "loaded").await == "loaded" && client.stats().failed > 3)
        .await;
    server.signal(Signal::SIGKILL);
    assert!(matches!(client.delete("k").await, Err(Error::Unavailable(_))));
    drop(server);
    let _server = launch.start();
    until(async || client.get("kept").await.unwrap().is_some()).await;
    assert_eq!(client.get("k").await, Ok(None));
}

#[tokio::test]
async fn a_gutter_a_replica_and_a_warm_cluster_stand_in_as_for_a_router() {
    let [dead, spare, warm] = [(); 3].map(|()| with_udp());
    let text = "families = { 'copied:' = 'copies', 'cold:' = 'cold' }
        pool.default = { servers = ['$0'], gutter = 'gutter' }
        pool.gutter.servers = ['$1']
        pool.copies = { servers = ['$0', '$1'], replicated = true }
        region.east.cluster.a.pool.cold.servers = ['$2']
        region.east.cluster.b.pool.cold.servers = ['$1']";
    let deployment = Deployment::new(
        &format!("{text}\nregion.east.cluster.b.warm_from = 'a'"),
        &[&dead, &spare, &warm],
    );
    let client = patient(Builder::deployment(&deployment.file, "east/b")).await;
    client.set("copied:1", "v", HOUR).await.unwrap();
    dead.signal(Signal::SIGKILL);
    let unchanged = Deployment::new(text, &[&dead, &spare, &warm]);
    drop(dead);
    // A datagram that leaves before the connection is seen to close is lost.
    until(async || client.delete("k").await.is_ok()).await;
    assert_eq!(
        [read(&client, "k", "first").await, read(&client, "k", "second").await],
        ["first"; 2]
    );
    assert!(spare.connect().ask("mg k t|").len() <= "HD t10".len());
    assert_eq!(read(&client, "copied:1", "unused").await, "v");

    warm.connect().set("cold:1", "warm");
    until(async || client.get("cold:1").await.unwrap().is_some()).await;
    assert_eq!(spare.connect().get("cold:1").unwrap(), "warm");
    std::fs::copy(&unchanged.file, &deployment.file).unwrap();
    let mut keys = (2..).map(|number| format!("cold:{number}"));
    until(async || {
        let key = keys.next().unwrap();
        warm.connect().set(&key, "warm");
        read(&client, &key, "loaded").await == "loaded"
    })
    .await;
}

#[tokio::test]
async fn a_cancelled_call_that_has_not_left_is_dropped_if_it_reads_and_sent_if_it_changes() {
    let server = Launch::new().start();
    let client = client_of(&server).await;
    assert!(futures_util::poll!(Box::pin(client.get("k"))).is_pending());
    assert!(futures_util::poll!(Box::pin(client.set("k", "v", HOUR))).is_pending());
    assert_eq!(client.get("k").await.unwrap().unwrap(), b"v");
    assert_eq!(server.connect().stat("cmd_get"), 1);
}

#[test]
fn a_client_whose_runtime_has_ended_does_not_hang() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime().block_on(Client::connect([private_address().to_string()])).unwrap();
    assert_eq!(runtime().block_on(read(&client, "k", "loaded")), "loaded");
}

#[test]
fn a_full_pool_of_markers_refuses_a_mark_and_keeps_the_others() {
    let server = Launch::new().flags("-M -m 4 -t 1").start();
    let mut client = server.connect();
    client.set("__marker__:k", "+first");
    let value = "x".repeat(1000);
    (0..).find(|key| client.ask(&format!("set {key} 0 0 1000|{value}|")) != "STORED");
    assert!(
        client
            .ask(&format!("ms __marker__:k 500000 MA N3600|{}|", value.repeat(500)))
            .contains("out of memory")
    );
    assert_eq!(client.get("__marker__:k").unwrap(), "+first");
}

/// It runs itself again under a resolver that reads a file.
#[tokio::test]
async fn a_client_follows_a_servers_name_to_another_address() {
    let Some(hosts) = std::env::var_os("NSS_WRAPPER_HOSTS") else {
        let hosts = tempfile::NamedTempFile::new().unwrap();
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.arg("a_client_follows_a_servers_name_to_another_address");
        again.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", hosts.path());
        return assert!(crate::harness::run_tool(&mut again).contains("1 passed"));
    };
    let port = private_address().port();
    let servers = [(); 2].map(|()| Launch::new().at((private_address().ip(), port).into()).start());
    let publish = |index: usize| {
        std::fs::write(&hosts, format!("{} one.test\n", servers[index].address().ip())).unwrap();
        // The resolver notices only a change of the second.
        let time = std::time::UNIX_EPOCH + HOUR * (1 + index as u32);
        std::fs::File::open(&hosts).unwrap().set_modified(time).unwrap();
    };
    publish(0);
    let client = patient(Builder::servers([format!("one.test:{port}")])).await;
    client.set("k", "v", HOUR).await.unwrap();
    publish(1);
    until(async || servers[0].connect().get("k").is_none()).await;
    assert_eq!(servers[1].connect().get("k").as_deref(), Some("v"));
    assert_eq!(client.get("k").await.unwrap().unwrap(), b"v");
}
