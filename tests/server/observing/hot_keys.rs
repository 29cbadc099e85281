use std::process::Command;

use crate::harness::{
    Deployment, Launch, Packet, Server, built, private_address, run_tool, wait_until,
};

const NASTY: &str = "a b\r\n\x1b[2J%41\u{202e}";
const ESCAPED: &str = "a%20b%0D%0A%1B[2J%2541%E2%80%AE";

fn heat(server: &Server) {
    let (mut text, mut binary) = (server.connect(), server.connect());
    for round in 0..300 {
        text.check(&format!("get user:1 user:1 cold:{round}|"), "END|");
        binary.exchange(&Packet::new(Packet::GET, NASTY));
    }
}

#[test]
fn the_busiest_keys_of_a_cache_or_a_router_come_first_and_are_escaped() {
    let cache = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = deployment.used_by(Launch::new()).start();
    heat(&router);
    for server in [&cache, &router] {
        let mut client = server.connect();
        client.send("stats hotkeys|");
        let mut first = [(); 2].map(|()| client.line().split(' ').nth(1).unwrap().to_owned());
        first.sort();
        assert_eq!(first, [ESCAPED, "user:1"]);
    }
    let reserved = Launch::new().flags("-X").start();
    reserved.connect().check("stats hotkeys|", "CLIENT_ERROR stats hotkeys not allowed|");
}

#[test]
fn top_shows_a_pool_with_its_total_its_hot_keys_and_its_dead_server() {
    let (cache, memcached, dead) = (Launch::new().start(), Server::memcached(), private_address());
    let file = format!(
        "pool.default.servers = ['$0', '$1', '{dead}']\npool.other.servers = ['127.0.0.1:1']"
    );
    let deployment = Deployment::new(&file, &[&cache, &memcached]);
    ["a", "b"].iter().for_each(|key| cache.connect().set(key, "v"));
    memcached.connect().set("c", "v");
    let top = |pool| {
        let mut command = Command::new(built("lookaside"));
        command.args(["top", "-n", "1", "-i", "0.1", "--pool", pool, "--config"]);
        command.arg(&deployment.file);
        command
    };
    wait_until("all have answered", || {
        heat(&cache);
        let frame = run_tool(&mut top("default"));
        let row = |name: &str| frame.lines().find(|line| line.starts_with(name)).unwrap();
        assert!(!frame.contains(['\x1b', '\r']) && !frame.contains("127.0.0.1:1 "), "{frame}");
        row("total").split_whitespace().nth(6) == Some("3")
            && row(&dead.to_string()).contains("refused")
            && frame.contains(ESCAPED)
    });
    let refusal = top("absent").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains(r#"["default", "other"]"#));
}
