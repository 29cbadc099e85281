use std::thread;

use super::miss_with_lease;
use crate::harness::{Deployment, Launch, Server, UdpClient, wait_until};

/// Runs `check` on a router in front of lookaside, of memcached, and of its own store.
fn behind_each_kind(launch: Launch, check: impl Fn(&Server)) {
    for server in [Launch::new().start(), Server::memcached()] {
        check(&Deployment::of_one_pool(&[&server]).used_by(launch.clone()).start());
    }
    check(&Deployment::new("pool.default.servers = ['local']", &[]).used_by(launch).start());
}

on_both_drivers! {
    fn a_multiget_is_split_by_server_and_answered_in_order(launch) {
        let servers = [Launch::new().start(), Server::memcached()];
        let deployment = Deployment::new("pool.default.servers = ['$0', '$1', 'local']", &[&servers[0], &servers[1]]);
        let router = deployment.used_by(launch).flags("-U -1 --max-window 40").start();
        let mut client = router.connect();
        let keys: Vec<_> = (0..3000).map(|key| format!("k{key}")).collect();
        let stored = || keys.iter().step_by(2);
        client.send(&stored().map(|key| format!("set {key} 0 0 {} noreply|{key}|", key.len())).collect::<String>());
        let values: String = stored().map(|key| format!("VALUE {key} 0 {}|{key}|", key.len())).collect();
        client.check(&format!("get {}|", keys.join(" ")), &(values + "END|"));
        let held = [&servers[0], &servers[1], &router].map(|server| server.connect().stat("curr_items"));
        assert!(held.iter().sum::<u64>() == 1500 && held.iter().all(|&items| items > 400), "{held:?}");
        assert_eq!(["cmd_get", "get_hits", "cmd_set"].map(|name| client.stat(name)), [3000, 1500, 1500]);
        assert_eq!(UdpClient::new(router.addresses("udp")[1]).ask("get k4 k1 k0|"), "VALUE k4 0 2|k4|VALUE k0 0 2|k0|END|");
    }

    fn many_clients_share_one_connection_from_each_core(launch) {
        let server = Launch::new().start();
        let deployment = Deployment::of_one_pool(&[&server]);
        let router = deployment.used_by(launch).flags("--max-window 4").start();
        thread::scope(|scope| {
            for name in 0..20 {
                let mut client = router.connect();
                scope.spawn(move || {
                    let key = format!("k{name}");
                    client.set(&key, "0");
                    client.check(&format!("incr {key} 1|").repeat(200), &(1..=200).map(|count| format!("{count}|")).collect::<String>());
                });
            }
        });
        assert_eq!(server.connect().stat("total_connections"), 3);
    }

    fn leases_work(launch) {
        behind_each_kind(launch, |router| {
            let (mut first, mut second) = (router.connect(), router.connect());
            let voided = miss_with_lease(&mut first, "k");
            assert!(voided > 1 && miss_with_lease(&mut second, "k") == 1);
            assert_eq!(second.get("k"), None);
            second.ask("delete k|");
            let token = miss_with_lease(&mut second, "k");
            first.check(&format!("lease-set k {voided} 0 0 3|old|"), "NOT_STORED|");
            second.check(&format!("lease-set k {token} 5 0 3|new|"), "STORED|");
            first.check("lease-get k|", "VALUE k 5 3|new|END|");
        });
    }

    fn a_hold_off_refuses_adds_for_its_time(launch) {
        behind_each_kind(launch, |router| {
            let mut client = router.connect();
            client.check("set k 0 0 1|v|delete k 60|get k|mg k v|add k 0 0 1|w|", "STORED|DELETED|END|EN|NOT_STORED|");
            client.check("delete brief 1|", "NOT_FOUND|");
            wait_until("the hold-off ends", || client.ask("add brief 0 0 1|w|") == "STORED");
        });
    }

    fn a_value_that_its_server_refuses_does_not_count_against_that_server(launch) {
        behind_each_kind(launch, |router| {
            let mut client = router.connect();
            let large = "x".repeat(900_000);
            client.set("k", &large);
            assert!(client.get("k") == Some(large));
            let reply = client.ask(&format!("set k 0 0 2000000|{}|", "x".repeat(2_000_000)));
            assert!(reply == "STORED" || (reply == "SERVER_ERROR object too large for cache" && client.get("k").is_none()));
            assert!(client.stats("servers").values().all(|health| health.contains(" outages:0 ")));
        });
    }

    fn a_prefix_delete_flushes_memcached_only_if_its_pool_allows(launch) {
        let (ours, theirs) = (Launch::new().start(), Server::memcached());
        let deployment = Deployment::new("
            families = { 'strict:' = 'strict', 'loose:' = 'loose' }
            pool.default.servers = ['$0']
            pool.strict.servers = ['$1']
            pool.loose = { servers = ['$1'], flush_for_prefix = true }", &[&ours, &theirs]);
        let router = deployment.used_by(launch).start();
        let mut client = router.connect();
        ["a:1", "b:1", "strict:1"].iter().for_each(|key| client.set(key, "v"));
        client.check("delete-prefix a:|get a:1 b:1|", "OK|VALUE b:1 0 1|v|END|");
        assert!(client.ask("delete-prefix strict:|").ends_with("the pool forbids a flush"));
        assert!(client.ask("flush_all|").contains("ERROR"));
        assert!(client.get("strict:1").is_some());
        client.check("delete-prefix loose:|get strict:1 b:1|", "OK|VALUE b:1 0 1|v|END|");
    }

    fn a_client_that_does_not_read_takes_bounded_memory(launch) {
        let server = Launch::new().start();
        let deployment = Deployment::of_one_pool(&[&server]);
        let router = deployment.used_by(launch).start();
        let (mut client, mut observer) = (router.connect(), router.connect());
        client.set("k", &"x".repeat(100_000));
        (0..100).for_each(|_| drop(client.get("absent")));
        client.send(&"get k|".repeat(5000));
        wait_until("it has been answered in part", || observer.stat("get_hits") > 0);
        (0..200).for_each(|_| drop(observer.get("other")));
        assert!(observer.stat("router_unread_bytes") < 18 << 20);
        (0..5000).for_each(|_| drop(client.read_bytes("VALUE k 0 100000".len() + 100_009)));
        assert!(router.status("VmHWM") < 150_000);
    }
}
