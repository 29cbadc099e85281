//! What a following process does with no further flag: guards, repeats, and what a broken feed costs.

use std::fs;

use super::relay::{Mode, Relay};
use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::{Client, Deployment, Launch, Server, wait_until};

const KEYS: &str = "user:1 email:a session:1";

/// Has the next start find a gap.
fn damage_checkpoint(rig: &Rig) {
    fs::write(rig.state.path().join("checkpoint"), "damaged").unwrap();
}

/// Each of these is missed, written and deleted by another connection, and then set by the first.
fn late_sets_that_stay(front: &Server, keys: &str) -> String {
    let (mut slow, mut other) = (front.connect(), front.connect());
    for key in keys.split(' ') {
        assert_eq!(slow.get(key), None);
        other.set(key, "other");
        other.check(&format!("delete {key}|"), "DELETED|");
        slow.set(key, "late");
    }
    survivors(&mut other, keys)
}

#[test]
fn only_keys_that_a_template_names_are_guarded() {
    let (rig, backend) = (Rig::new(Engine::Mariadb), Launch::new().start());
    let cache = rig.launch(USERS).start();
    let unaware = Deployment::of_one_pool(&[&cache]);
    let text = "invalidate.users = ['user:{id}', 'email:{email}']\npool.default.servers = ['$0']";
    let aware = Deployment::new(text, &[&backend]);
    let routers = [&unaware, &aware].map(|deployment| deployment.used_by(Launch::new()).start());
    let others = "user:1:lock user:lock user:session:1 user:0a-f email:a:lock email:a_lock users:1";
    for front in [&cache, &routers[0], &routers[1]] {
        assert_eq!(late_sets_that_stay(front, &format!("user:1 email:a@b {others}")), others);
        cache.connect().check("flush_all|", "OK|");
    }
}

#[test]
fn a_repeat_comes_after_its_delay_and_survives_a_restart() {
    let rig = Rig::new(Engine::Mariadb);
    let server = rig.launch_with_repeats(USERS).flags("--delete-again 1h").start();
    rig.check(&server, "DELETE FROM users WHERE id = 1", "user:1", "user:2");
    let mut client = server.connect();
    store(&mut client, "user:1");
    rig.settle(&mut client);
    assert_eq!((client.stat("pipeline_repeats"), client.get("user:1").is_some()), (0, true));
    server.stop();

    let server = rig.launch_with_repeats(USERS).flags("--delete-again 50ms,2s").start();
    let mut client = server.connect();
    wait_until("it is deleted again", || client.stat("pipeline_repeat_hits") > 0);
    wait_until("only that key is gone", || survivors(&mut client, "user:1 user:2") == "user:2");
}

#[test]
fn a_gap_costs_every_key_only_if_statements_name_keys() {
    let rig = Rig::new(Engine::Mariadb);
    let after_gap = |server: Server, flags: &str, logged: &str| {
        store(&mut server.connect(), KEYS);
        server.stop();
        damage_checkpoint(&rig);
        let mut server = rig.launch(USERS).flags(flags).start();
        let mut client = server.connect();
        rig.settle(&mut client);
        server.await_ever(&format!("deleting {logged}, for changes that the log does not show"));
        let kept = survivors(&mut client, KEYS);
        assert_eq!(kept, if logged == "every key" { "" } else { "session:1" }, "{flags}");
        server
    };
    let of_templates = "the keys beat email:* user:*";
    let server = after_gap(rig.launch(USERS).start(), "", of_templates);
    let server = after_gap(server, "--statement-keys", "every key");
    let server = after_gap(server, "", of_templates);
    rig.check(&server, &rig.naming("feed:1", "UPDATE users SET note = 'x'"), "feed:1", "feed:2");
    let server = after_gap(server, "", "every key");
    let mut server = after_gap(server, "--templates-only", of_templates);
    rig.check(&server, &rig.naming("feed:1", "UPDATE users SET note = 'y'"), "", "feed:1");
    server.await_ever("which --templates-only ignores");
}

/// The samples were written by the release that has version 1, which followed other databases.
#[test]
fn a_released_checkpoint_keeps_its_choice_of_what_a_gap_costs() {
    for (sample, kept) in [("mariadb", ""), ("postgres-templates-only", "session:1")] {
        let rig = Rig::new(Engine::Mariadb);
        let server = rig.file.used_by(Launch::new()).start();
        store(&mut server.connect(), KEYS);
        for file in fs::read_dir(format!("tests/samples/state-1/{sample}")).unwrap().flatten() {
            fs::copy(file.path(), rig.state.path().join(file.file_name())).unwrap();
        }
        let server = rig.launch(USERS).flags("--takeover").start();
        rig.settle(&mut server.connect());
        assert_eq!(survivors(&mut server.connect(), KEYS), kept);
    }
}

fn store_on_each(servers: &[Server], keys: &str) -> Vec<Client> {
    let mut clients = Vec::from_iter(servers.iter().map(Server::connect));
    clients.iter_mut().for_each(|client| store(client, keys));
    clients
}

on! { [mariadb, postgres]
    fn a_router_deletes_the_templates_keys_on_any_server_before_it_serves_them(engine) {
        let (rig, servers) = (Rig::new(engine), [Launch::new().start(), Server::memcached()]);
        let file = |templates: &str| format!("invalidate.users = [{templates}]\npool.default = {{ servers = ['$0', '$1'], replicated = true }}");
        let deployment = Deployment::new(&file("'user:{id}'"), &servers.each_ref());
        let mut backends = store_on_each(&servers, KEYS);
        let mut router = deployment.used_by(rig.launch("")).start();
        let mut client = router.connect();
        assert_eq!(survivors(&mut client, KEYS), "email:a session:1");
        rig.settle(&mut client);
        let mut await_on_each = |kept: &str| wait_until("they are gone", || backends.iter_mut().all(|it| survivors(it, KEYS) == kept));
        await_on_each("email:a session:1");

        store_on_each(&servers, KEYS);
        deployment.write(&file("'user:{id}', 'email:{email}'"), &servers.each_ref());
        router.await_line("reloaded");
        assert_eq!(survivors(&mut client, KEYS), "user:1 session:1");
        await_on_each("user:1 session:1");
        rig.database.sql("TRUNCATE users");
        await_on_each("session:1");
        assert_eq!(client.stat("cmd_flush"), 0);
    }

    fn after_a_start_or_a_takeover_only_the_templates_keys_miss_until_it_has_caught_up(engine) {
        for is_router in [false, true] {
            let rig = Rig::new(engine);
            let (relay, deployment) = (Relay::to(rig.database.address), Deployment::new("pool.default.servers = ['local']", &[]));
            let launch = rig.launch(USERS).following(&rig.database.url_at(relay.address));
            let launch = if is_router { deployment.used_by(launch) } else { launch };
            let (server, keys) = (launch.clone().start(), "user:1 user:2 user:1:lock session:1");
            let mut client = server.connect();
            rig.settle(&mut client);
            store(&mut client, keys);
            relay.set(Mode::Silent);
            rig.database.sql("DELETE FROM users WHERE id = 1");
            let _successor = launch.flags("--takeover").start();
            assert_eq!(survivors(&mut client, keys), "user:1:lock session:1");
            assert_eq!(client.stat("lag_misses"), 2);
            relay.set(Mode::Open);
            wait_until("it has caught up", || client.get("user:2").is_some());
            assert_eq!(survivors(&mut client, keys), "user:2 user:1:lock session:1");
        }
    }
}

#[test]
fn a_template_that_comes_while_the_database_is_down_is_not_served_and_may_have_a_routing_prefix() {
    let mut rig = Rig::new(Engine::Mariadb);
    let file = |more| {
        format!(
            "invalidate.users = ['user:{{id}}' {more}]\n[region.east]\ncluster.a.pool.default.servers = ['local']"
        )
    };
    let deployment = Deployment::new(&file(""), &[]);
    let mut router = deployment.used_by(rig.launch("--cluster east/a")).start();
    let mut client = router.connect();
    rig.settle(&mut client);
    rig.database.stop();
    deployment.write(&file(", '/east/*/new:{id}'"), &[]);
    router.await_line("reloaded");
    wait_until("its start-up delete is made", || client.stat("cmd_delete_prefix") == 2);
    store(&mut client, "user:1 new:1");
    assert_eq!(survivors(&mut client, "user:1 new:1"), "user:1");
    deployment.write(&file(", '/east/a/{id}'"), &[]);
    router.await_line("needs some text after its routing prefix");
    deployment.write(&file(", '/east/*/new:{id}', 'newer:{id}'"), &[]);
    wait_until("the next is made", || client.stat("cmd_delete_prefix") > 2);
    assert_eq!(survivors(&mut client, "user:1 new:1"), "user:1");
    rig.database.start();
    rig.settle(&mut client);
    wait_until("it is served", || client.get("new:1").is_some());
    assert_eq!(late_sets_that_stay(&router, "new:2"), "");
}

#[test]
fn a_reload_takes_a_template_with_a_fault_and_serves_it_once_that_is_fixed() {
    let rig = Rig::new(Engine::Mariadb);
    let deployment = Deployment::new("pool.default.servers = ['local']", &[]);
    let mut router = deployment.used_by(rig.launch("")).start();
    let mut client = router.connect();
    rig.settle(&mut client);
    store(&mut client, "session:1");
    deployment.write("pool.default.servers = ['local']\ninvalidate.users = ['{idd}:user']", &[]);
    router.await_line("there is no column");
    assert!(client.get("session:1").is_some(), "one with no prefix is refused");
    deployment.write("pool.default.servers = ['local']\ninvalidate.later = ['later:{id}']", &[]);
    router.await_line("there is no table `app`.`later`");
    store(&mut client, "later:1");
    assert_eq!(client.get("later:1"), None);
    rig.database.sql("CREATE TABLE later (id int)");
    wait_until("it is served", || {
        store(&mut client, "later:1");
        client.get("later:1").is_some()
    });
    rig.check(&router, "INSERT INTO later VALUES (1)", "later:1", "other");
}

#[test]
fn keys_miss_while_a_router_behind_this_one_refuses_their_prefix() {
    let (rig, memcached) = (Rig::new(Engine::Mariadb), Server::memcached());
    store(&mut memcached.connect(), KEYS);
    let inner_file = Deployment::of_one_pool(&[&memcached]);
    let inner = inner_file.used_by(Launch::new()).start();
    let outer_file = Deployment::of_one_pool(&[&inner]);
    let mut outer = outer_file.used_by(rig.launch(USERS)).start();
    outer.await_ever("it is a router, and refuses the prefix");
    assert_eq!(survivors(&mut outer.connect(), KEYS), "session:1");
}

#[test]
fn with_no_limit_on_lag_a_cache_serves_while_its_database_is_down() {
    let mut rig = Rig::new(Engine::Mariadb);
    let server = rig.launch(USERS).start();
    store(&mut server.connect(), KEYS);
    server.stop();
    rig.database.stop();
    let server = rig.launch(USERS).flags("--max-lag off").start();
    assert_eq!(survivors(&mut server.connect(), KEYS), KEYS);
    server.stop();

    let server = rig.launch(USERS).flags("--max-lag off --invalidate users=new:{id}").start();
    let mut client = server.connect();
    wait_until("a new template's keys are served", || {
        client.set("new:1", "v");
        client.get("new:1").is_some()
    });
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn the_process_ends_with_any_thread_of_its_pipeline() {
    let rig = Rig::new(Engine::Mariadb);
    for thread in ["follower", "inspector", "sender", "repeats", "checkpoints"] {
        let launch =
            rig.launch_with_repeats(USERS).wrapped([&format!("LOOKASIDE_SABOTAGE={thread}")[..]]);
        launch.assert_refused(70, &format!("the pipeline's {thread} thread has died"));
    }
}

#[test]
fn a_template_that_finds_nothing_is_shown_a_similar_key_and_each_is_counted() {
    let rig = Rig::new(Engine::Mariadb);
    let mut server =
        rig.launch(USERS).flags("--invalidate users=page:* --metrics 127.0.0.1:0").start();
    store(&mut server.connect(), ":1:user:2 :1:session:1");
    rig.check(
        &server,
        "UPDATE users SET note = 'x' WHERE id = 1",
        "email:a page: page:a:b",
        "pages",
    );
    server.await_ever("It deleted user:1, and the cache has :1:user:2");
    let stats = server.connect().stats("pipeline");
    let counts = ["app.users=user:{id}", "users=email:{email}"]
        .map(|template| ["deletes", "hits"].map(|name| &stats[&format!("{template}:{name}")][..]));
    assert_eq!(counts, [["1", "0"], ["1", "1"]]);
    let (_, metrics) = crate::observing::fetch(&server, "/metrics");
    assert!(metrics.contains("pipeline_template_hits_total{template=\"users=email:{email}\"} 1"));
    assert!(!server.stop().contains("deletes of users=email"));
}
