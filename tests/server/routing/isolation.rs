//! One slow server, client or log does not hold up the others.

use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use super::health;
use crate::harness::{Client, Deployment, Launch, Server, built, private_address, wait_until};

const MEGABYTE: usize = 1_000_000;

#[test]
fn a_full_window_of_requests_for_a_frozen_server_leaves_room_for_other_clients() {
    let [well, frozen] = [(); 2].map(|()| Launch::new().start());
    let text = "families.x = 'x'\npool.default.servers = ['$0']\npool.x.servers = ['$1']";
    let deployment = Deployment::new(text, &[&well, &frozen]);
    let router =
        deployment.used_by(Launch::bare().flags("-p -1 -t 1 -u root --max-window 500")).start();
    let client = &mut router.connect();
    client.set("x", "v");
    frozen.freeze();
    let mut others = [(); 8].map(|()| router.connect());
    let (before, request) = (client.stat("bytes_read"), format!("get{}|", " x".repeat(400)));
    others.iter_mut().for_each(|other| other.send(&request));
    wait_until("they have been read", || client.stat("bytes_read") >= before + 8 * 800);
    client.set("k", "v");
    assert_eq!(client.get("k").as_deref(), Some("v"));
}

#[test]
fn clients_that_do_not_read_share_one_bound_and_later_get_every_value() {
    let server = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    let (client, value) = (&mut router.connect(), "x".repeat(MEGABYTE));
    client.set("big", &value);
    let before_kb = router.status("RssAnon");
    let mut stalled = [(); 8].map(|()| router.connect());
    stalled
        .iter_mut()
        .for_each(|it| it.send(&format!("get{}|set big2 0 0 1|v|", " big".repeat(60))));
    wait_until("the server has sent them", || server.connect().stat("get_hits") >= 8 * 60);
    assert_eq!(client.get("big").map(|value| value.len()), Some(MEGABYTE));
    assert!(client.stat("router_unread_bytes") < 80 << 20);
    assert!(router.status("RssAnon") - before_kb < 200 << 10);
    for reader in &mut stalled {
        for _ in 0..60 {
            reader.expect("VALUE big 0 1000000|");
            assert!(reader.read_bytes(MEGABYTE + 2).starts_with(value.as_bytes()));
        }
        reader.expect("END|STORED|");
    }
    wait_until("nothing is held", || client.stat("router_unread_bytes") == 0);
}

#[test]
fn a_get_that_is_asked_for_again_never_sees_a_later_change() {
    let server = Launch::new().start();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    client.set("big", &"x".repeat(MEGABYTE));
    client.send(&format!("get{}|set big 0 0 3|new|", " big".repeat(40)));
    wait_until("it is changed", || server.connect().get("big").as_deref() == Some("new"));
    for _ in 0..40 {
        client.expect("VALUE big 0 1000000|");
        client.read_bytes(MEGABYTE + 2);
    }
    client.expect("END|STORED|");
}

#[test]
fn a_standard_error_that_nobody_reads_stops_no_core() {
    let address = private_address();
    let mut child = Command::new(built("lookaside"))
        .args(["-u", "root", "-t", "1", "-vv", "-l", &address.to_string()])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("it listens", || TcpStream::connect(address).is_ok());
    let outcome = std::panic::catch_unwind(|| {
        // Each writes two lines, which together are far more than a pipe holds.
        for _ in 0..3000 {
            Client::tcp(address).check("mn|", "MN|");
        }
    });
    child.kill().unwrap();
    child.wait().unwrap();
    outcome.unwrap();
}

#[test]
fn a_server_with_too_few_connections_is_down_with_a_message_that_names_the_flag() {
    let server = Server::memcached_at(private_address(), &["-c", "40", "-t", "1"]);
    // The connection that saw it start would otherwise free a place for the router.
    let mut watcher = server.connect();
    wait_until("it has one connection", || watcher.stat("curr_connections") == 1);
    let mut hogs = Vec::from_iter((0..40).map(|_| TcpStream::connect(server.address()).unwrap()));
    hogs.iter_mut().for_each(|hog| drop(hog.write_all(b"mn\r\n")));
    let deployment = Deployment::of_one_pool(&[&server]);
    let mut router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    assert_eq!(client.get("k"), None);
    router.await_ever("Raise its -c: this process needs 4");
    assert!(health(client, &server).starts_with("state:down"));
}

#[test]
fn a_value_that_its_own_get_has_expired_is_kept_for_a_slow_reader() {
    let server = Launch::new().flags("-m 128").start();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    let client = &mut router.connect();
    (0..40).for_each(|key| client.set(&format!("k{key}"), &"x".repeat(MEGABYTE)));
    client.send(&(0..40).map(|key| format!("mg k{key} v T-1|")).collect::<String>());
    wait_until("all have expired", || server.connect().get("k39").is_none());
    for _ in 0..40 {
        client.expect("VA 1000000|");
        client.read_bytes(MEGABYTE + 2);
    }
}
