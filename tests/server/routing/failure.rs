use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use nix::sys::signal::Signal;

use super::{await_all_up, health};
use crate::harness::{
    CacheFile, Client, Deployment, Ending, Launch, Server, private_address, wait_until,
};

const WRITERS: usize = 4;
const KEYS_EACH: usize = 16;
const WITH_GUTTER: &str = "
    pool.default = { servers = ['$0', '$1'], gutter = 'gutter', timeout = '150ms' }
    pool.gutter = { servers = ['$2'], max_ttl = '1h' }";

/// A server that comes back with all that it had.
fn lasting(file: &CacheFile) -> Launch {
    file.used_by(Launch::new().at(private_address()).flags("--max-downtime 1h"))
}

/// Each writer reads its keys on other connections, and may see the last value or none.
fn under_load(router: &Server, faults: impl FnOnce(&dyn Fn())) {
    let (is_over, hits) = (AtomicBool::new(false), AtomicU64::new(0));
    let write = |name: usize, mut clients: [Client; 2]| {
        let mut values = [const { None }; KEYS_EACH];
        for round in (0..).take_while(|_| !is_over.load(SeqCst)) {
            clients.swap(0, usize::from(round % 3 == 0));
            let (changed, read) = (round % KEYS_EACH, round * 7 % KEYS_EACH);
            let key = |index| format!("k{name}:{index}");
            values[changed] = (round % 5 > 0).then(|| round.to_string());
            match &values[changed] {
                Some(value) => clients[0].set(&key(changed), value),
                None => {
                    assert!(!clients[0].ask(&format!("delete {}|", key(changed))).contains("ERROR"))
                }
            }
            let seen = clients[1].get(&key(read));
            assert!(seen.is_none() || seen == values[read], "{seen:?} is stale");
            hits.fetch_add(seen.is_some().into(), SeqCst);
        }
    };
    thread::scope(|scope| {
        let _ending = Ending(&is_over);
        for name in 0..WRITERS {
            let clients = [router.connect(), router.connect()];
            scope.spawn(move || write(name, clients));
        }
        faults(&|| {
            let enough = hits.load(SeqCst) + 300;
            wait_until("the load goes on", || hits.load(SeqCst) > enough);
        });
    });
}

on_both_drivers! {
    fn with_a_gutter_no_client_sees_an_error_or_a_stale_value_as_servers_die_freeze_and_return(launch) {
        let file = CacheFile::new();
        let mortal = lasting(&file);
        let (mut first, second, gutter) = (mortal.clone().start(), Server::memcached(), Launch::new().start());
        let deployment = Deployment::new(WITH_GUTTER, &[&first, &second, &gutter]);
        let router = deployment.used_by(launch).start();
        let mut observer = router.connect();
        under_load(&router, |let_it_run| {
            for _ in 0..3 {
                let_it_run();
                first.signal(Signal::SIGKILL);
                wait_until("it is down", || health(&mut observer, &first).starts_with("state:down"));
                let_it_run();
                first = mortal.clone().start();
                for server in [&first, &second] {
                    await_all_up(&mut observer);
                    let_it_run();
                    server.freeze();
                    wait_until("it is down", || health(&mut observer, server).starts_with("state:down"));
                    let_it_run();
                    server.signal(Signal::SIGCONT);
                }
                await_all_up(&mut observer);
            }
        });
        assert!(observer.stat("router_failovers") > 0 && observer.stat("router_spooled") > 0);
    }

    fn a_takeover_keeps_connections_requests_and_the_spool(launch) {
        let [file, routers_file] = [(); 2].map(|()| CacheFile::new());
        let mortal = lasting(&file);
        let (first, second, gutter) = (mortal.clone().start(), Launch::new().start(), Launch::new().start());
        let deployment = Deployment::new(WITH_GUTTER, &[&first, &second, &gutter]);
        let launch = routers_file.used_by(deployment.used_by(launch.at(private_address()))).flags("--takeover");
        let router = launch.clone().start();
        let (mut observer, mut successors) = (router.connect(), Vec::new());
        under_load(&router, |let_it_run| {
            let_it_run();
            first.signal(Signal::SIGKILL);
            for flags in ["-m 4", "-m 6 -t 3", "-m 4"] {
                let_it_run();
                successors.push(launch.clone().flags(flags).start());
                assert!(observer.stat("router_spool_depth") > 0);
            }
            successors.push(mortal.start());
            await_all_up(&mut observer);
            let_it_run();
        });
        assert_eq!(router.exit().0, 0);
    }

    fn a_delete_outlives_the_router_that_acknowledged_it(launch) {
        let file = CacheFile::new();
        let mortal = lasting(&file);
        let server = mortal.clone().start();
        let deployment = Deployment::of_one_pool(&[&server]);
        let router = deployment.used_by(launch.clone()).start();
        let mut client = router.connect();
        ["deleted", "rewritten", "kept"].iter().for_each(|key| client.set(key, "old"));
        server.stop();
        client.check("delete deleted|get kept|", "NOT_FOUND|END|");
        assert!(client.ask("set rewritten 0 0 3|new|").starts_with("SERVER_ERROR"));
        deployment.used_by(launch.clone()).assert_refused(71, "another router");
        drop(router);

        let (_server, router) = (mortal.start(), deployment.used_by(launch).start());
        let mut client = router.connect();
        wait_until("it is read again", || {
            client.check("get deleted rewritten|", "END|");
            client.get("kept").is_some()
        });
        client.check("get deleted rewritten|", "END|");
    }

    fn a_router_that_is_told_to_stop_first_spools_for_the_writes_in_flight(launch) {
        let server = Launch::new().start();
        let deployment = Deployment::new("pool.default = { servers = ['$0'], timeout = '1s' }", &[&server]);
        let router = deployment.used_by(launch.clone()).start();
        let (mut client, mut observer) = (router.connect(), router.connect());
        server.freeze();
        client.send("delete k|");
        let mut asked = 0;
        wait_until("it has read the delete", || {
            asked += "stats \r\n".len() as u64;
            observer.stat("bytes_read") > asked
        });
        router.stop();
        assert_eq!(client.rest(), "NOT_FOUND|");
        assert_eq!(deployment.used_by(launch).start().connect().stat("router_spool_depth"), 1);
    }

    fn a_failed_get_can_be_an_error_that_ends_its_multiget(launch) {
        let server = Launch::new().start();
        let text = format!("families.lost = 'lost'\npool.default.servers = ['$0']\npool.lost.servers = ['{}']", private_address());
        let deployment = Deployment::new(&text, &[&server]);
        let router = deployment.used_by(launch).flags("--disable-miss-on-get-errors").start();
        let mut client = router.connect();
        client.set("k", "v");
        client.check("get lost1 k lost2|get k|", "VALUE k 0 1|v|");
        assert!(client.line().starts_with("SERVER_ERROR"));
        client.expect("VALUE k 0 1|v|END|");
        assert_eq!(client.stat("router_failed_gets"), 2);
    }
}
