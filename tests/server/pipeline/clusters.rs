use std::net::SocketAddr;

use nix::sys::signal::Signal;

use super::{Engine, Rig, store, survivors};
use crate::harness::{Deployment, Launch, Server, private_address, wait_until};

/// The pipeline runs in the router of `a`. `b` has two routers.
struct Region {
    rig: Rig,
    /// Of `a`, of `b`, and of both.
    servers: [Server; 3],
    routers: [SocketAddr; 3],
    deployments: [Deployment; 3],
}

impl Region {
    fn new(second: Server) -> Self {
        let (servers, routers) = (
            [Launch::new().start(), second, Launch::new().start()],
            [(); 3].map(|()| private_address()),
        );
        let region = Self {
            rig: Rig::new(Engine::Mariadb),
            servers,
            routers,
            deployments: [(); 3].map(|()| Deployment::new("", &[])),
        };
        region.write("'user:{id}', 'email:{email}'");
        region
    }

    fn write(&self, templates: &str) {
        let (url, [own, first, second]) = (self.rig.database.url(), self.routers);
        let text = format!(
            "invalidate.'app.users' = [{templates}]
            families.'email:' = 'regional'
            [region.east]
            database = '{url}'
            pool.regional.servers = ['$2']
            cluster.a = {{ routers = ['{own}'], pool.default.servers = ['$0'] }}
            cluster.b = {{ routers = ['{first}', '{second}'], pool.default.servers = ['$1'] }}"
        );
        self.deployments
            .iter()
            .for_each(|deployment| deployment.write(&text, &self.servers.each_ref()));
    }

    fn router(&self, index: usize) -> Launch {
        let launch = self.deployments[index].used_by(Launch::new().at(self.routers[index]));
        match index {
            0 => launch.flags("--cluster east/a --delete-again off --state-dir").arguments([self
                .rig
                .state
                .path()
                .to_str()
                .unwrap()]),
            _ => launch.flags("--cluster east/b"),
        }
    }

    /// A first start deletes the templates' keys in every cluster.
    fn await_first_deletes(&self, pipeline: &Server) {
        wait_until("no lane has a backlog", || {
            let stats = pipeline.connect().stats("pipeline");
            stats.iter().all(|(name, value)| !name.ends_with("backlog_bytes") || value == "0")
        });
    }

    fn store(&self, keys: &str) {
        self.servers.iter().for_each(|server| store(&mut server.connect(), keys));
    }

    #[track_caller]
    fn await_survivors(&self, keys: &str, expected: [&str; 3]) {
        let mut clients = self.servers.each_ref().map(Server::connect);
        wait_until("just those keys are left", || {
            clients.each_mut().map(|client| survivors(client, keys)) == expected
        });
    }
}

#[test]
fn each_pool_gets_a_delete_once_through_any_router_and_a_dead_cluster_delays_no_other() {
    let region = Region::new(Launch::new().start());
    let [mut own, first, second] = [0, 1, 2].map(|index| region.router(index).start());
    region.await_first_deletes(&own);
    region.store("user:1 email:a");
    region.rig.database.sql("UPDATE users SET note = '1' WHERE id = 1");
    region.await_survivors("user:1 email:a", ["email:a", "email:a", "user:1"]);
    for server in &region.servers {
        assert_eq!(
            ["delete_hits", "delete_misses"].map(|name| server.connect().stat(name)),
            [1, 0]
        );
    }

    drop(first);
    region.store("user:1");
    region.rig.database.sql("UPDATE users SET note = '2' WHERE id = 1");
    region.await_survivors("user:1", ["", "", "user:1"]);

    drop(second);
    region.store("user:1");
    region.rig.database.sql("UPDATE users SET note = '3' WHERE id = 1");
    region.await_survivors("user:1", ["", "user:1", "user:1"]);
    let backlog = |server: &Server, lane: &str| {
        server.connect().stats("pipeline")[&format!("{lane}:backlog_bytes")] != "0"
    };
    wait_until("only b has a backlog", || {
        ["a", "a+b", "b"].map(|lane| backlog(&own, lane)) == [false, false, true]
    });

    region.write("'user:{id}', 'email:{email}', 'more:{id}'");
    own.await_line("reloaded");
    wait_until("a has the new template's delete", || !backlog(&own, "a"));
    region.store("more:2");
    region.rig.database.sql("DELETE FROM users WHERE id = 2");
    region.await_survivors("more:2", ["", "more:2", "more:2"]);
    drop(own);
    let _routers = [0, 2].map(|index| region.router(index).start());
    region.await_survivors("user:1 more:2", ["", "", "user:1 more:2"]);
}

#[test]
fn a_cluster_that_falls_off_the_journal_alone_loses_its_templates_keys_and_others_can_have_a_replay()
 {
    let region = Region::new(Server::memcached());
    let launch = region.router(0).flags("--journal-limit 1");
    let own = launch.clone().start();
    region.store("user:1 user:20009 other");
    region.rig.database.sql(&region.rig.many_users(20_000));
    region
        .await_survivors("user:1 user:20009", ["user:1", "user:1 user:20009", "user:1 user:20009"]);
    let _other = region.router(1).start();
    region.await_survivors("user:1 other", ["user:1 other", "other", "user:1 other"]);
    wait_until("that is counted", || own.connect().stat("pipeline_overruns") == 1);
    own.stop();
    assert!(
        launch.clone().flags("--replay-from 1h").fail().1.contains("the journal goes back only to")
    );

    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (own, earlier) = (launch.clone().start(), now());
    wait_until("the next second has come", || now() > earlier);
    let time = humantime::format_rfc3339(std::time::SystemTime::now()).to_string();
    region.rig.database.sql("DELETE FROM users WHERE id = 1");
    region.await_survivors("user:1", ["", "", "user:1"]);
    own.stop();
    region.store("user:1 user:20009");
    let _own = launch.arguments(["--replay-from", &time]).start();
    region.await_survivors("user:1 user:20009", ["user:20009", "user:20009", "user:1 user:20009"]);
}

#[test]
fn the_monitor_counts_the_copies_that_outlive_a_delete_and_takes_no_newer_value_for_one() {
    let region = Region::new(Server::memcached());
    region.write("'user:{id}'");
    let own = region.router(0).flags("--monitor-interval 1ms").start();
    let (mut stats, mut first) = (own.connect(), region.servers[0].connect());
    assert!(!stats.stats("pipeline").contains_key("gone_within_1s"));
    // On a busy machine, a first look may be too slow to count.
    wait_until("a sample finds the copies of both clusters", || {
        let [samples, unanswered] =
            ["samples", "unanswered"].map(|name| stats.stat(&format!("monitor_{name}")));
        region.store("user:1");
        region.rig.database.sql("UPDATE users SET note = uuid() WHERE id = 1");
        region.await_survivors("user:1", ["", "user:1", "user:1"]);
        first.set("user:1", "newer");
        assert_eq!(stats.stat("monitor_samples"), samples + 1);
        wait_until("both have been looked at", || {
            stats.stat("monitor_copies") + stats.stat("monitor_unanswered") == 2 * (samples + 1)
        });
        stats.stat("monitor_unanswered") == unanswered
    });
    // No router of `b` runs.
    wait_until("its copy is left twice", || stats.stat("monitor_left_after_10s") > 0);
    let [samples, copies, gone, left] = ["samples", "copies", "gone_after_1s", "left_after_1s"]
        .map(|name| stats.stat(&format!("monitor_{name}")));
    assert!((1..=samples).contains(&left) && gone > 0 && gone + left <= copies, "{left}, {gone}");
    let shares = stats.stats("pipeline");
    for name in ["gone_within_1s", "gone_within_10s"] {
        assert!((0.01..0.99).contains(&shares[name].parse::<f64>().unwrap()), "{shares:?}");
    }
    assert!(shares["answered_share"].parse::<f64>().unwrap() > 0.0);
}

#[test]
fn a_prefix_for_a_memcached_that_is_down_is_kept_and_holds_up_nothing() {
    let region = Region::new(Server::memcached());
    let (mut own, _other) =
        (region.router(0).start(), region.router(1).flags("--server-timeout 200").start());
    region.await_first_deletes(&own);
    region.store("user:3 user:4 other");
    region.servers[1].signal(Signal::SIGSTOP);
    region.rig.database.sql("TRUNCATE users");
    own.await_line("cannot delete a prefix on");
    let mut client = own.connect();
    client.set("user:3", "v");
    assert!(client.get("user:3").is_some());

    own.stop();
    let _own = region.router(0).start();
    region.servers[1].signal(Signal::SIGCONT);
    region.await_survivors("user:4 other", ["other", "other", "user:4 other"]);
}

#[test]
fn keys_miss_while_a_memcached_that_does_not_list_them_may_have_stale_ones() {
    let (rig, memcached) =
        (Rig::new(Engine::Mariadb), Server::memcached_at(private_address(), &["-X"]));
    let file = |more| {
        format!("invalidate.users = ['user:{{id}}']\npool.default = {{ servers = ['$0'] {more} }}")
    };
    let deployment = Deployment::new(&file(""), &[&memcached]);
    store(&mut memcached.connect(), "user:1 other");
    let mut router = deployment.used_by(rig.launch("")).start();
    router.await_ever("flush_for_prefix would let a router flush it instead");
    assert_eq!(survivors(&mut router.connect(), "user:1 other"), "other");
    router.stop();

    deployment.write(&file(", flush_for_prefix = true"), &[&memcached]);
    let _router = deployment.used_by(rig.launch("")).start();
    wait_until("it is flushed", || survivors(&mut memcached.connect(), "user:1 other").is_empty());
}
