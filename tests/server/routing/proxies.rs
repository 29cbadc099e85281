//! Another program's router as a pool's server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use nix::sys::signal::Signal;

use super::await_all_up;
use super::twemproxy::Twemproxy;
use crate::harness::{Client, Deployment, Launch, Server, private_address};

/// A mock, which greets as mcrouter does, and like it hangs up on a command that it lacks.
fn mock_mcrouter(server: SocketAddr) -> SocketAddr {
    const STATS: &str = "STAT version 41.0.0 mcrouter\r\n\
        STAT commandargs --config-str {\n}\r\nSTAT num_servers 1\r\nEND\r\n";
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = move |client: TcpStream| -> std::io::Result<()> {
        let (mut client, mut server) =
            (BufReader::new(client), BufReader::new(TcpStream::connect(server)?));
        loop {
            let (mut request, mut reply) = (String::new(), String::new());
            client.read_line(&mut request)?;
            let words: Vec<_> = request.split_whitespace().map(str::to_owned).collect();
            match words.first().map_or("", String::as_str) {
                "stats" => reply = STATS.into(),
                "flush_all" => reply = "SERVER_ERROR Command disabled\r\n".into(),
                "set" | "add" | "cas" => {
                    let bytes = words[4].parse::<u64>().unwrap() + 2;
                    (&mut client).take(bytes).read_to_string(&mut request)?;
                }
                "get" | "gets" | "delete" | "touch" | "incr" => {}
                _ => return client.get_mut().write_all(b"CLIENT_ERROR malformed request\r\n"),
            }
            if reply.is_empty() {
                server.get_mut().write_all(request.as_bytes())?;
                while server.read_line(&mut reply)? > 0
                    && reply.starts_with("VALUE")
                    && !reply.ends_with("END\r\n")
                {}
            }
            client.get_mut().write_all(reply.as_bytes())?;
        }
    };
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(thread::spawn(move || serve(client))))
    });
    address
}

fn pool_of(proxy: SocketAddr) -> Deployment {
    Deployment::new(&format!("pool.default.servers = ['{proxy}']"), &[])
}

/// No command may cost the connection.
fn check_commands(launch: Launch, proxy: SocketAddr, flush_error: &str) {
    let deployment = pool_of(proxy);
    let router = deployment.used_by(launch).flags("--enable-flush-cmd").start();
    let client = &mut router.connect();
    client.check("set a 5 0 1|1|set empty 0 0 0||add a 0 0 1|2|", "STORED|STORED|NOT_STORED|");
    client.check("get a absent empty|incr a 2|", "VALUE a 5 1|1|VALUE empty 0 0||END|3|");
    client.check("gat -1 a absent|get a|", "VALUE a 5 1|3|END|END|");
    client.check("delete empty 2|add empty 0 0 1|v|get empty|", "DELETED|NOT_STORED|END|");
    client.check("lease-get a|", "LVALUE a 0 0 0||END|");
    client.check("mg a v N30|", "SERVER_ERROR the server has no meta commands|");
    assert!(client.ask("delete-prefix a|").starts_with("SERVER_ERROR"));
    client.check("flush_all|", flush_error);
    let line = &client.stats("servers")[&proxy.to_string()];
    assert!(line.starts_with("state:up") && line.contains(" outages:0 "), "{line}");
}

on_both_drivers! {
    fn twemproxy_is_sent_only_the_commands_that_it_has(launch) {
        let (memcached, address) = (Server::memcached(), private_address());
        let _proxy = Twemproxy::in_front_of(&memcached, address);
        check_commands(launch, address, "SERVER_ERROR twemproxy has no flush_all|");
    }
}

#[test]
fn mcrouter_is_not_taken_for_memcached() {
    let memcached = Server::memcached();
    let proxy = mock_mcrouter(memcached.address());
    check_commands(Launch::new(), proxy, "SERVER_ERROR Command disabled|");
}

#[test]
fn deletes_are_spooled_while_twemproxy_or_its_server_is_down() {
    let file = crate::harness::CacheFile::new();
    let lasting = file.used_by(Launch::new().at(private_address()).flags("--max-downtime 1h"));
    let (cache, address) = (lasting.clone().start(), private_address());
    let (proxy, deployment) = (Twemproxy::in_front_of(&cache, address), pool_of(address));
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    ["a", "b", "kept"].iter().for_each(|key| client.set(key, "old"));

    drop(proxy);
    client.check("delete a|", "NOT_FOUND|");
    let _proxy = Twemproxy::in_front_of(&cache, address);
    await_all_up(client);
    assert_eq!(client.get("a"), None);

    cache.stop();
    client.check("delete b|", "NOT_FOUND|");
    assert!(client.stat("router_spool_depth") > 0 && client.stat("num_servers_down") == 1);
    let _cache = lasting.start();
    await_all_up(client);
    assert_eq!([client.get("b"), client.get("kept")], [None, Some("old".into())]);
}

#[test]
fn twemproxy_stays_down_if_only_a_flush_could_make_up_for_what_it_has_missed() {
    let (memcached, address) = (Server::memcached(), private_address());
    memcached.connect().set("k", "old");
    let deployment = pool_of(address);
    let mut router = deployment.used_by(Launch::new()).flags("--enable-flush-cmd").start();
    router.connect().check("flush_all|", "OK|");
    let _proxy = Twemproxy::in_front_of(&memcached, address);
    router.await_line("stays down");
    assert_eq!(router.connect().get("k"), None);
}

#[test]
fn a_move_does_not_give_keys_to_a_proxy_that_may_have_old_copies() {
    let (cache, memcached, address) =
        (Launch::new().start(), Server::memcached(), private_address());
    let _proxy = Twemproxy::in_front_of(&memcached, address);
    let deployment = Deployment::of_one_pool(&[&cache]);
    let mut router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    Client::tcp(address).set("k", "old");
    client.set("k", "new");
    deployment.write(&format!("pool.default.servers = ['{address}']"), &[]);
    router.signal(Signal::SIGHUP);
    router.await_line("is a proxy");
    assert_eq!(client.get("k").as_deref(), Some("new"));
}
