//! `--max-lag` in a router that does not follow.

use super::relay::{Mode, Relay};
use super::{Engine, Rig, store, survivors};
use crate::harness::{Deployment, Launch, Server, private_address, wait_until};

const KEYS: &str = "user:1 email:a session:1";

#[track_caller]
fn await_served(routers: &[Server], keys: &str) {
    for mut client in routers.iter().map(Server::connect) {
        wait_until("just those keys are served", || {
            store(&mut client, KEYS);
            survivors(&mut client, KEYS) == keys
        });
    }
}

#[test]
fn the_templates_keys_miss_in_every_cluster_while_the_follower_is_behind_or_down() {
    let (rig, servers) = (Rig::new(Engine::Mariadb), [(); 2].map(|()| Launch::new().start()));
    let relay = Relay::to(rig.database.address);
    let [own, peer, remote, dead] = [(); 4].map(|()| private_address());
    // The lane of `c` never catches up, which is nothing to the others.
    let file = format!(
        "invalidate.users = ['user:{{id}}', 'email:{{email}}']
        [region.east]
        cluster.a = {{ routers = ['{own}', '{peer}'], pool.default.servers = ['$0'] }}
        cluster.b = {{ routers = ['{remote}'], pool.default.servers = ['$1'] }}
        cluster.c = {{ routers = ['{dead}'], pool.default.servers = ['{dead}'] }}"
    );
    let files = [(); 4].map(|()| Deployment::new(&file, &servers.each_ref()));
    let router = |index: usize, launch, flags| files[index].used_by(launch).flags(flags);
    let others = [
        router(0, Launch::new().at(peer), "--cluster east/a --max-lag 1s").start(),
        router(1, Launch::new().at(remote), "--cluster east/b --max-lag 1s").start(),
    ];
    let unlimited = [router(2, Launch::new(), "--cluster east/a --max-lag off").start()];
    await_served(&others, "session:1");
    await_served(&unlimited, KEYS);

    let (url, state) = (rig.database.url_at(relay.address), rig.state.path().to_str().unwrap());
    let follower = router(3, Launch::new().at(own), "--cluster east/a --delete-again off");
    let follower = follower.arguments(["--follow", &url, "--state-dir", state]).start();
    await_served(&others, KEYS);
    relay.set(Mode::Silent);
    await_served(&others, "session:1");
    relay.set(Mode::Open);
    await_served(&others, KEYS);

    rig.database.sql("ALTER TABLE users RENAME COLUMN email TO address");
    await_served(&others, "user:1 session:1");
    drop(follower);
    await_served(&others, "session:1");
    await_served(&unlimited, KEYS);
}

#[test]
fn keys_are_served_if_no_listed_router_is_meant_to_follow() {
    let rig = Rig::new(Engine::Mariadb);
    let (plain, following) = (Launch::new().start(), rig.launch(super::USERS).start());
    for (server, has_dead_router) in [(&plain, false), (&following, true)] {
        let [own, dead] = [(); 2].map(|()| private_address());
        let other = if has_dead_router { dead } else { own };
        let file = format!(
            "invalidate.users = ['user:{{id}}']
            region.east.cluster.a = {{ routers = ['{own}', '{other}'], pool.default.servers = ['$0'] }}"
        );
        let deployment = Deployment::new(&file, &[server]);
        await_served(&[deployment.used_by(Launch::new().at(own)).start()], KEYS);
    }
}
