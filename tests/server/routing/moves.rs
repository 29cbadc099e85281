//! Pools that change, with real servers of both kinds.

use nix::sys::signal::Signal;

use super::{await_all_up, await_move, health};
use crate::harness::{Client, Deployment, Launch, Server, wait_until};

const KEYS: usize = 600;

fn mixed_servers() -> [Server; 4] {
    [Launch::new().start(), Server::memcached(), Server::memcached(), Launch::new().start()]
}

fn pool(members: &str) -> String {
    format!(
        "pool.default.servers = {:?}",
        Vec::from_iter(members.chars().map(|it| format!("${it}")))
    )
}

fn for_all(client: &mut Client, request: &str) {
    let each = |key| request.replace("KEY", &format!("k{key}"));
    client.send(&(0..KEYS).map(each).collect::<String>());
    (0..KEYS).for_each(|_| assert!(!client.line().contains("ERROR")));
}

fn count(client: &mut Client, value: &str) -> usize {
    client.send(&format!("get{}|", (0..KEYS).map(|key| format!(" k{key}")).collect::<String>()));
    let lines = std::iter::repeat_with(|| client.line()).take_while(|line| line != "END");
    lines.filter(|line| line == value).count()
}

fn reload(deployment: &Deployment, router: &mut Server, text: &str, servers: &[Server]) {
    deployment.write(text, &Vec::from_iter(servers));
    router.await_line("reloaded");
}

#[test]
fn servers_come_and_go_with_every_hit_kept_and_no_value_back() {
    let servers = mixed_servers();
    let deployment = Deployment::new(&pool("01"), &Vec::from_iter(&servers));
    let mut router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    for_all(client, "set KEY 0 0 3|old|");

    reload(&deployment, &mut router, &pool("012"), &servers);
    assert!(health(client, &servers[2]).contains("role:joining move:waiting"));
    wait_until("the move is over", || {
        assert_eq!(count(client, "old"), KEYS);
        health(client, &servers[2]).contains("role:member move:done")
    });
    for_all(client, "set KEY 0 0 3|new|");

    // No key is read meanwhile, and the server that is left out then goes.
    reload(&deployment, &mut router, &pool("31"), &servers);
    assert!(health(client, &servers[0]).contains("role:leaving"));
    await_move(client);
    servers[0].signal(Signal::SIGKILL);
    assert_eq!((count(client, "new"), client.stat("num_servers")), (KEYS, 2));
}

#[test]
fn old_copies_that_a_server_holds_are_gone_before_it_is_read() {
    let servers = mixed_servers();
    let deployment = Deployment::new(&pool("0"), &Vec::from_iter(&servers));
    let router = deployment.used_by(Launch::new()).start();
    servers[1..].iter().for_each(|server| for_all(&mut server.connect(), "set KEY 0 0 3|old|"));
    router.stop();
    deployment.write(&pool("0123"), &Vec::from_iter(&servers));
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    wait_until("the move is over", || {
        assert_eq!(count(client, "old"), 0);
        client.stat("router_moving") == 0
    });
    assert_eq!(count(client, "old"), 0);
}

#[test]
fn two_routers_agree_while_only_one_has_reloaded() {
    let servers = mixed_servers();
    let deployments = [(); 2].map(|()| Deployment::new(&pool("01"), &Vec::from_iter(&servers)));
    let mut routers = deployments.each_ref().map(|it| it.used_by(Launch::new()).start());
    let [first, second] = &mut routers.each_ref().map(Server::connect);
    reload(&deployments[0], &mut routers[0], &pool("012"), &servers);
    let polls = || servers[0].connect().stat("touch_hits");
    let (mut version, objections) = (100, polls() + 8);
    let mut write_and_read_back = |writer: &mut Client, reader: &mut Client| {
        version += 1;
        for_all(writer, &format!("set KEY 0 0 {}|{version}|", version.to_string().len()));
        let others = count(reader, &(version - 1).to_string());
        assert_eq!(others, 0);
    };
    wait_until("the second has objected several times", || {
        write_and_read_back(second, first);
        polls() >= objections
    });
    assert!(health(first, &servers[2]).contains("move:waiting"));
    reload(&deployments[1], &mut routers[1], &pool("012"), &servers);
    wait_until("both have moved", || {
        write_and_read_back(second, first);
        write_and_read_back(first, second);
        first.stat("router_moving") + second.stat("router_moving") == 0
    });
}

#[test]
fn a_replica_that_leaves_and_returns_has_no_old_value() {
    let servers = mixed_servers();
    let replicas = |members| format!("{}\npool.default.replicated = true", pool(members));
    let deployment = Deployment::new(&replicas("01"), &Vec::from_iter(&servers));
    let mut router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    reload(&deployment, &mut router, &replicas("0"), &servers);
    await_move(client);
    for_all(&mut servers[1].connect(), "set KEY 0 0 3|old|");
    for_all(client, "set KEY 0 0 3|new|");
    reload(&deployment, &mut router, &replicas("01"), &servers);
    await_move(client);
    await_all_up(client);
    assert_eq!((count(&mut servers[1].connect(), "old"), count(client, "new")), (0, KEYS));
}
