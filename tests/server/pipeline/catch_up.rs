//! `catch_up`: a writer reads its own write. A relay holds the log back, so that an early `OK`
//! cannot pass unseen.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Duration;

use lookaside::{Builder, Error};

use super::relay::{Mode, Relay};
use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::{
    Client, Deployment, Launch, PATIENCE, Server, UdpClient, private_address, wait_until,
};

const NOT_FOLLOWING: &str = "SERVER_ERROR nothing here follows a database";
const UNCONFIRMED: &str = "SERVER_ERROR a server or router is unreachable or cannot catch up";
const CATCH_UP: &str = "catch_up 60000|";
const UPDATE: &str = "UPDATE users SET note = concat(note, 'x')";

/// The flags to follow the rig's database through the relay, with a state directory of this name.
fn following(rig: &Rig, relay: &Relay, name: &str, launch: Launch) -> Launch {
    let (url, state) = (rig.database.url_at(relay.address), rig.state.path().join(name));
    let flags = ["--follow", &url, "--state-dir", state.to_str().unwrap()];
    launch.arguments(flags).flags("--delete-again off --max-lag 1h").flags(USERS)
}

/// While the log is held back the command times out, and holds up the get that follows it.
#[track_caller]
fn check_waits(rig: &Rig, relay: &Relay, server: &Server) {
    let (mut client, mut other) = (server.connect(), server.connect());
    client.check(CATCH_UP, "OK|");
    // The keys miss for a moment after a start, and would go on missing while the relay is silent.
    wait_until("the keys are served", || {
        store(&mut client, "user:1 user:2");
        survivors(&mut client, "user:1 user:2") == "user:1 user:2"
    });
    relay.set(Mode::Silent);
    rig.database.sql(UPDATE);
    client.check("catch_up 30|mg user:1|", "TIMEOUT|HD|");
    client.check("mn|catch_up 60000|get user:1 user:2|", "MN|");
    assert_eq!(survivors(&mut other, "user:1 user:2"), "user:1 user:2");
    relay.set(Mode::Open);
    client.expect("OK|END|");
}

fn client_of(builder: Builder) -> impl Fn(Duration) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime.block_on(builder.timeout(PATIENCE).build()).unwrap();
    move |timeout| runtime.block_on(client.catch_up(timeout))
}

#[track_caller]
fn check_client_waits(rig: &Rig, relay: &Relay, builder: Builder, mut reader: Client) {
    let catch_up = client_of(builder);
    assert_eq!(catch_up(PATIENCE), Ok(()));
    store(&mut reader, "user:1 user:2");
    relay.set(Mode::Silent);
    rig.database.sql(UPDATE);
    assert_eq!(catch_up(Duration::from_millis(30)), Err(Error::Behind));
    relay.set(Mode::Open);
    assert_eq!(catch_up(PATIENCE), Ok(()));
    assert_eq!(survivors(&mut reader, "user:1 user:2"), "");
}

on! { [mariadb, mysql, postgres, new_postgres]
    fn a_cache_answers_once_the_deletes_are_made_whatever_was_committed(engine) {
        let rig = Rig::new(engine);
        let relay = Relay::to(rig.database.address);
        let launch = following(&rig, &relay, "cache", rig.file.used_by(Launch::new()));
        let server = launch.clone().start();
        check_waits(&rig, &relay, &server);

        let mut client = server.connect();
        let rotation = if engine.is_postgres() { "SELECT pg_switch_wal()" } else { "FLUSH BINARY LOGS" };
        for statement in ["SELECT 1", "UPDATE beat SET count = 1", "CREATE DATABASE other", rotation] {
            rig.database.sql(statement);
            client.check(CATCH_UP, "OK|");
        }
        let mut elsewhere = rig.database.client("other", "CREATE TABLE t (id int); INSERT INTO t VALUES (1)");
        assert!(elsewhere.status().unwrap().success());
        client.check(CATCH_UP, "OK|");

        let (queries, commands) = (client.stat("pipeline_catch_up_queries"), client.stat("cmd_catch_up"));
        let mut callers = Vec::from_iter((0..50).map(|_| server.connect()));
        relay.set(Mode::Silent);
        callers.iter_mut().for_each(|caller| caller.send(CATCH_UP));
        wait_until("all wait", || client.stat("cmd_catch_up") == commands + 50);
        relay.set(Mode::Open);
        callers.iter_mut().for_each(|caller| caller.expect("OK|"));
        assert!(client.stat("pipeline_catch_up_queries") <= queries + 5, "they share their queries");
        assert_eq!((client.stat("catch_up_timeouts"), client.stat("catch_up_errors")), (1, 0));

        store(&mut client, "user:1");
        relay.set(Mode::Silent);
        rig.database.sql(UPDATE);
        client.check("mn|catch_up 60000|get user:1|", "MN|");
        let _successor = launch.flags("--takeover").spawn();
        assert_eq!(server.exit().0, 0);
        relay.set(Mode::Open);
        client.expect("OK|END|");
    }
}

on! { [postgres, new_postgres]
    fn commits_and_open_transactions_that_are_not_flushed_are_not_waited_out(engine) {
        let mut rig = Rig::new(engine);
        rig.database.restart_with("synchronous_commit=off wal_writer_delay=10s");
        let server = rig.launch(USERS).start();
        let (mut client, mut session) = (server.connect(), rig.database.client("app", ""));
        let mut session = session.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut input, output) = (session.stdin.take().unwrap(), session.stdout.take().unwrap());
        let mut lines = BufReader::new(output).lines();
        let mut run = |statements: &str| {
            writeln!(input, "{statements}; SELECT 'done';").unwrap();
            assert_eq!(lines.next().unwrap().unwrap(), "done");
        };
        // Left alone, the server would take 10 seconds for each.
        for _ in 0..10 {
            store(&mut client, "user:1");
            run(UPDATE);
            client.check("catch_up 8000|get user:1|", "OK|END|");
            run("BEGIN; UPDATE beat SET count = count + 1");
            client.check("catch_up 8000|", "OK|");
            run("ROLLBACK");
        }
        drop(input);
        assert!(session.wait().unwrap().success());
    }
}

on! { [mariadb, mysql, new_postgres]
    fn a_replica_cannot_vouch_for_a_commit(engine) {
        let rig = Rig::new(engine);
        let replica = rig.database.replica();
        let flags = ["--follow", &replica.url(), "--state-dir", rig.state.path().to_str().unwrap()];
        let mut server = Launch::new().arguments(flags).flags(USERS).spawn();
        if engine.is_postgres() {
            server.await_line("making the slot");
            wait_until("the slot is made", || {
                rig.database.sql("SELECT pg_log_standby_snapshot()");
                rig.state.path().join("checkpoint").exists()
            });
        }
        let server = server.started();
        let mut client = server.connect();
        let refusal = "SERVER_ERROR the followed database is a replica, which may lack the commit";
        assert_eq!(client.ask(CATCH_UP), refusal);
        replica.sql(match engine {
            Engine::NewPostgres => "SELECT pg_promote()",
            _ => "STOP REPLICA; RESET REPLICA ALL; UPDATE beat SET count = 1",
        });
        wait_until("it counts as a primary", || client.ask(CATCH_UP) == "OK");
    }
}

#[test]
fn a_router_waits_for_its_own_pipeline_or_for_that_of_any_listed_router() {
    let rig = Rig::new(Engine::Mariadb);
    let relay = Relay::to(rig.database.address);
    let servers = [Launch::new().start(), Server::memcached(), Launch::new().start()];
    let [own, peer, remote, dead] = [(); 4].map(|()| private_address());
    let file = format!(
        "[region.east]
        cluster.a = {{ routers = ['{dead}', '{peer}', '{own}'], pool.default.servers = ['$0', '$1'] }}
        cluster.b = {{ routers = ['{remote}'], pool.default.servers = ['$2'] }}"
    );
    let files = [(); 3].map(|()| Deployment::new(&file, &servers.each_ref()));
    let router = |index: usize, address, cluster| {
        files[index].used_by(Launch::new().at(address)).arguments(["--cluster", cluster])
    };
    let (peer, remote) = (router(1, peer, "east/a").start(), router(2, remote, "east/b").start());
    let own = following(&rig, &relay, "router", router(0, own, "east/a"));
    let own = own.flags("--invalidate beat=page:*").start();
    for router in [&own, &peer, &remote] {
        check_waits(&rig, &relay, router);
    }
    let builder = Builder::deployment(&files[0].file, "east/a");
    check_client_waits(&rig, &relay, builder, peer.connect());

    // Past a burst, these would be sent once a second, and would miss only on their own router.
    let mut client = peer.connect();
    for _ in 0..12 {
        store(&mut client, "page:1 page:2 page:3 page:4");
        rig.database.sql("UPDATE beat SET count = count + 1");
        client.check("catch_up 60000|get page:1 page:2 page:3 page:4|", "OK|END|");
    }

    rig.database.sql("SET GLOBAL binlog_format = STATEMENT");
    wait_until("the log is distrusted", || {
        client.ask(CATCH_UP) == "SERVER_ERROR the database's log may leave changes out"
    });
    own.stop();
    assert_eq!(client.ask(CATCH_UP), UNCONFIRMED);
}

#[test]
fn a_router_waits_for_all_servers_of_the_pools_that_follow() {
    let rig = Rig::new(Engine::Mariadb);
    let [slow, fast] = [(); 2].map(|()| Relay::to(rig.database.address));
    let first = following(&rig, &slow, "first", Launch::new()).start();
    let second = following(&rig, &fast, "second", Launch::new()).start();
    let (sessions, spare) = (Server::memcached(), Launch::new().start());
    let router = |file: &str| {
        let deployment = Deployment::new(file, &[&first, &second, &sessions, &spare]);
        let router = deployment.used_by(Launch::new()).start();
        router.connect().ask("get session:1|");
        (router, deployment)
    };
    let (whole, _files) = router(
        "families.'session:' = 'sessions'
        pool.default = { servers = ['$0', '$1'], gutter = 'spare' }
        pool.sessions.servers = ['$2']
        pool.spare.servers = ['$3']",
    );
    let mut client = whole.connect();
    client.check(CATCH_UP, "OK|");
    store(&mut client, "user:1 user:2");
    slow.set(Mode::Silent);
    rig.database.sql(UPDATE);
    client.check("catch_up 30|", "TIMEOUT|");
    slow.set(Mode::Open);
    client.check("catch_up 60000|get user:1 user:2|", "OK|END|");
    for server in [&first, &whole] {
        let builder = Builder::servers([server.address().to_string()]);
        check_client_waits(&rig, &slow, builder, server.connect());
    }

    let (mixed, _files) = router("pool.default.servers = ['$0', '$3']");
    assert_eq!(mixed.connect().ask(CATCH_UP), UNCONFIRMED);

    let file = r#"{"pools": {"p": {"servers": ["$0"]}}, "route": "AllAsyncRoute|Pool|p"}"#;
    let deployment = Deployment::new(file, &[&spare]);
    let hasty = following(&rig, &fast, "router", deployment.used_by(Launch::new())).start();
    let refusal = "SERVER_ERROR a route answers before all its servers have deleted";
    assert_eq!(hasty.connect().ask(CATCH_UP), refusal);

    second.stop();
    assert_eq!(client.ask(CATCH_UP), UNCONFIRMED);
}

#[test]
fn with_no_database_or_with_bad_arguments_it_is_an_error() {
    let (cache, memcached) = (Launch::new().flags("-U -1").start(), Server::memcached());
    let deployment = Deployment::of_one_pool(&[&cache, &memcached]);
    let router = deployment.used_by(Launch::new()).start();
    for server in [&cache, &router] {
        let mut client = server.connect();
        client.ask("get a b c d e f g h|");
        assert_eq!(client.ask("catch_up 60000|"), NOT_FOLLOWING);
        assert_eq!(client.ask("catch_up 5 cluster|"), NOT_FOLLOWING);
        for arguments in ["60001", "-1", "soon", "noreply", "5 noreply", "5 region 5"] {
            let reply = client.ask(&format!("catch_up {arguments}|"));
            assert_eq!(reply, "CLIENT_ERROR usage: catch_up [milliseconds, at most 60000]");
        }
        assert_eq!(client.stat("catch_up_errors"), client.stat("cmd_catch_up"));
    }
    assert_eq!(cache.connect().ask("catch_up|"), NOT_FOLLOWING);
    assert_eq!(UdpClient::new(cache.addresses("udp")[0]).ask("catch_up|"), "ERROR|");
    let catch_up = client_of(Builder::servers([cache.address().to_string()]));
    assert_eq!(catch_up(PATIENCE), Err(Error::Refused(NOT_FOLLOWING.into())));
}
