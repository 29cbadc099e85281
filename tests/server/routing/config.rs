use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::thread;

use lookaside::Builder;
use nix::sys::signal::Signal;

use super::{await_move, route};
use crate::harness::database::{Database, Engine, PASSWORD};
use crate::harness::{Deployment, Launch, PATIENCE, private_address, wait_until};

const ONE: &str = "pool.default.servers = ['$0']";

/// With CRLF and trailing spaces, without a byte order mark and with one.
fn as_editors_save(text: &str) -> [String; 2] {
    let text = format!("{text}\n\n").replace('\n', " \t\r\n");
    [format!("\u{feff}{text}"), text]
}

#[test]
fn both_formats_work_as_editors_save_them() {
    let toml = "# ours\nfamilies.'é' = 'a'\n[pool]\na.servers = [\n'127.0.0.1:1 ',\n]\n\
        default.servers = ['127.0.0.1:2']";
    let json = r#"{ // ours
        "pools": {"a": {"servers": ["127.0.0.1:1 "]}},
        "route": {"type": "PrefixSelectorRoute", "policies": {"é": "PoolRoute|a"}}}"#;
    for text in [toml, json] {
        let deployment = Deployment::new(text, &[]);
        for bytes in as_editors_save(text) {
            fs::write(&deployment.file, bytes).unwrap();
            let router = deployment.used_by(Launch::new()).start();
            assert_eq!(route(&mut router.connect(), "get,é1"), ["127.0.0.1:1"]);
        }
        for (text, cause) in as_editors_save(text).iter().zip(["must be saved as UTF-8", "UTF-8"]) {
            let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
            fs::write(&deployment.file, utf16).unwrap();
            for part in [cause, deployment.file.to_str().unwrap()] {
                deployment.used_by(Launch::new()).assert_refused(78, part);
            }
        }
    }
}

#[tokio::test]
async fn the_client_reads_its_file_as_editors_save_it() {
    let server = Launch::new().start();
    server.connect().set("k", "v");
    let deployment = Deployment::of_one_pool(&[&server]);
    for bytes in as_editors_save(&fs::read_to_string(&deployment.file).unwrap()) {
        fs::write(&deployment.file, bytes).unwrap();
        let builder = Builder::deployment(&deployment.file, "").timeout(PATIENCE);
        assert!(builder.build().await.unwrap().get("k").await.unwrap().is_some());
    }
}

#[test]
fn a_password_file_works_as_editors_save_it() {
    let database = Database::new(Engine::Mariadb);
    let url = database.url().replace(&format!(":{PASSWORD}"), "");
    let file = database.directory.path().join("password");
    for bytes in as_editors_save(PASSWORD) {
        fs::write(&file, bytes).unwrap();
        let state = tempfile::tempdir().unwrap();
        let [file, state] = [&file, state.path()].map(|path| path.to_str().unwrap());
        let flags = ["--follow", &url, "--password-file", file, "--state-dir", state];
        Launch::new().arguments(flags).start().stop();
    }
}

#[test]
fn validation_names_the_file_and_the_line_and_starts_nothing() {
    let validate = |text: &str| {
        let deployment = Deployment::new(text, &[]);
        Launch::bare()
            .arguments(["--validate-config", "--config", deployment.file.to_str().unwrap()])
            .fail()
    };
    assert_eq!(validate("\u{feff}[pool.default]\r\nservers = ['unknown.invalid:1']\r\n").0, 0);
    let (code, log) = validate("[pool.default]\nsrevers = []");
    assert!(
        code == 78 && log.contains("deployment.toml: line 2: unknown field `srevers`"),
        "{log}"
    );
    Launch::new().flags("--config /dev/zero").assert_refused(78, "larger than 16 MB");
    let odd_name = Launch::new().arguments(["--config", "/L'été 26/a\nb.toml"]);
    odd_name.assert_refused(78, "/L'été 26/a?b.toml: No such file");
    assert!(Launch::new().flags("--cluster east/a").fail().1.contains("--config"));
}

#[test]
fn reloads_drop_no_request_and_a_bad_file_changes_nothing() {
    let servers = [(); 2].map(|()| Launch::new().start());
    servers.iter().for_each(|server| server.connect().set("k", "v"));
    let deployment = Deployment::new(ONE, &[&servers[0]]);
    let mut router = deployment.used_by(Launch::new()).flags("--disable-reload-configs").start();
    let (mut client, mut observer) = (router.connect(), router.connect());
    let load = thread::spawn(move || {
        while client.get("over").is_none() {
            client.check(&"get k|".repeat(50), &"VALUE k 0 1|v|END|".repeat(50));
        }
    });
    for server in servers.iter().cycle().take(20) {
        deployment.write(ONE, &[server]);
        router.signal(Signal::SIGHUP);
        router.await_line("reloaded");
        let hits = server.connect().stat("get_hits");
        wait_until("it gets the load", || server.connect().stat("get_hits") > hits + 100);
    }
    deployment.write("pool.default.servers = [", &[]);
    router.signal(Signal::SIGHUP);
    router.await_line("keeping the configuration as it is");
    wait_until("that is counted", || observer.stat("config_failures") == 1);
    observer.set("over", "yes");
    load.join().unwrap();
    assert!(servers[1].connect().get("over").is_some());
}

#[test]
fn a_link_that_kubernetes_swaps_is_noticed() {
    let deployment = Deployment::new("", &[]);
    let path = |name: &str| deployment.directory.path().join(name);
    let publish = |version: &str, port: u16| {
        fs::create_dir(path(version)).unwrap();
        fs::write(
            path(version).join("file"),
            format!("pool.default.servers = ['127.0.0.1:{port}']"),
        )
        .unwrap();
        symlink(version, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish("..first", 1);
    fs::remove_file(&deployment.file).unwrap();
    symlink("..data/file", &deployment.file).unwrap();
    let router = deployment.used_by(Launch::new()).start();
    let mut client = router.connect();
    assert_eq!(route(&mut client, "get,k"), ["127.0.0.1:1"]);
    publish("..second", 2);
    wait_until("it is in use", || route(&mut client, "get,k") == ["127.0.0.1:2"]);
}

#[test]
fn a_pool_follows_its_dns_name_and_a_server_follows_its_own() {
    let port = private_address().port();
    let servers = [(); 3].map(|()| Launch::new().at((private_address().ip(), port).into()).start());
    let text = format!(
        "families.one = 'one'\npool.default.dns = 'all.test:{port}'\npool.one.servers = ['one.test:{port}']"
    );
    let deployment = Deployment::new(&text, &[]);
    let hosts = deployment.directory.path().join("hosts");
    let mut version = 0;
    let mut publish = |members: &[usize], one: usize| {
        let line = |index: usize, name| format!("{} {name}\n", servers[index].address().ip());
        let lines =
            members.iter().map(|&index| line(index, "all.test")).chain([line(one, "one.test")]);
        let draft = hosts.with_extension("draft");
        fs::write(&draft, lines.collect::<String>()).unwrap();
        // The resolver notices only a change of the second.
        version += 1;
        fs::File::open(&draft)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(version))
            .unwrap();
        fs::rename(draft, &hosts).unwrap();
    };
    publish(&[0, 1, 2], 0);
    let resolver =
        ["LD_PRELOAD=libnss_wrapper.so", &format!("NSS_WRAPPER_HOSTS={}", hosts.display())];
    let router =
        deployment.used_by(Launch::new().wrapped(resolver)).flags("--dns-interval 20ms").start();
    let mut client = router.connect();
    let keys: Vec<_> = (0..200).map(|key| format!("k{key}")).collect();
    keys.iter().for_each(|key| client.set(key, "old"));
    client.set("one", "v");
    let held = |index: usize| -> HashSet<_> {
        let mut server = servers[index].connect();
        keys.iter().filter(|key| server.get(key).is_some()).collect()
    };
    let lost = held(1);
    assert!(
        (40..100).contains(&lost.len()),
        "libnss-wrapper, which scripts/test installs, is needed"
    );

    publish(&[0, 2], 2);
    wait_until("the member is gone", || client.stat("num_servers") == 2);
    await_move(&mut client);
    assert_eq!(
        (held(1).len(), keys.iter().filter(|key| client.get(key).is_none()).count()),
        (0, 0)
    );
    wait_until("the name has moved", || {
        client.ask("set one 0 0 1|v|");
        servers[2].connect().get("one").is_some()
    });

    lost.iter().for_each(|key| client.set(key, "new"));
    publish(&[0, 1, 2], 2);
    wait_until("the member is back", || client.stat("num_servers") == 3);
    await_move(&mut client);
    assert!(lost.iter().all(|key| client.get(key).as_deref() == Some("new")));
}
