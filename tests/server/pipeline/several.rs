//! One process that follows several databases.

use std::fs;

use super::relay::{Mode, Relay};
use super::{Engine, PASSWORD, Rig, store, survivors};
use crate::harness::{Client, Deployment, Launch, wait_until};
use crate::observing::keys::assert_says;

const KEYS: &str = "user:1 user:2 buyer:1 buyer:2 other";

#[track_caller]
fn catch_up(client: &mut Client) {
    client.check("catch_up 60000|", "OK|");
    wait_until("nothing is suspended", || {
        store(client, "user:0 buyer:0");
        survivors(client, "user:0 buyer:0") == "user:0 buyer:0"
    });
}

fn touch(rig: &Rig, id: u32) {
    rig.database.sql(&format!("UPDATE users SET note = concat(note, 'x') WHERE id = {id}"));
}

#[test]
fn databases_come_and_go_and_each_costs_only_its_own_keys() {
    let (main, shop) = (Rig::new(Engine::Mariadb), Rig::new(Engine::Postgres));
    let relay = Relay::to(shop.database.address);
    let (password, state) = (shop.state.path().join("password"), main.state.path());
    fs::write(&password, PASSWORD).unwrap();
    let of_main = format!("--follow {} --invalidate users=user:{{id}}", main.database.url());
    let of_shop = format!(
        "--follow shop={} --invalidate shop:users=buyer:{{id}} --password-file shop={}",
        shop.database.url_at(relay.address).replace(&format!(":{PASSWORD}"), ""),
        password.display()
    );
    let launch = |flags: &[&str]| {
        let launch = main.file.used_by(Launch::new()).flags("--delete-again off --state-dir");
        launch.arguments(state.to_str()).flags(&flags.join(" "))
    };

    let alone = launch(&[&of_main]).start();
    let mut client = alone.connect();
    store(&mut client, KEYS);
    assert!(!client.stats("pipeline").contains_key("database:default:url"));
    let server = launch(&[&of_shop, &of_main, "--takeover"]).start();
    catch_up(&mut client);
    assert_eq!(survivors(&mut client, KEYS), "user:1 user:2 other");
    assert!(state.join("checkpoint").exists() && state.join("databases/shop/checkpoint").exists());

    store(&mut client, KEYS);
    touch(&main, 1);
    touch(&shop, 2);
    catch_up(&mut client);
    assert_eq!(survivors(&mut client, KEYS), "user:2 buyer:1 other");
    let stats = client.stats("pipeline");
    assert_eq!(stats["database"], stats["database:default:url"]);
    assert!(stats["database:shop:url"].starts_with("postgres://"), "{stats:?}");
    assert_eq!(stats["shop:users=buyer:{id}:hits"], "1", "{stats:?}");
    assert_eq!((client.stat("pipeline_keys"), client.stat("guarded_families")), (2, 2));
    assert_says(&server, "buyer:2", &["  shop:users=buyer:{id}"]);

    // While it is not followed it changes, and on its return it resumes.
    store(&mut client, KEYS);
    server.stop();
    let server = launch(&[&of_main]).start();
    assert!(server.has_logged("databases/shop\" has the checkpoint of a database"));
    touch(&shop, 1);
    server.stop();
    let server = launch(&[&of_main, &of_shop]).start();
    let mut client = server.connect();
    catch_up(&mut client);
    assert_eq!(survivors(&mut client, KEYS), "user:1 user:2 buyer:2 other");

    store(&mut client, KEYS);
    server.stop();
    fs::write(state.join("databases/shop/checkpoint"), "damaged").unwrap();
    let server = launch(&[&of_main, &of_shop, "--max-lag 300ms"]).start();
    let mut client = server.connect();
    catch_up(&mut client);
    wait_until("only its keys are gone", || survivors(&mut client, KEYS) == "user:1 user:2 other");
    let stats = client.stats("pipeline");
    assert_eq!([&stats["database:default:gaps"], &stats["database:shop:gaps"]], ["0", "1"]);
    assert_eq!(client.stat("pipeline_gaps"), 1);

    store(&mut client, KEYS);
    relay.set(Mode::Silent);
    touch(&main, 1);
    wait_until("only its keys miss", || survivors(&mut client, KEYS) == "user:2 other");
    wait_until("its lag shows", || client.stat("pipeline_lag_ms") >= 300);
    client.check("catch_up 30|", "TIMEOUT|");
    relay.set(Mode::Open);
    catch_up(&mut client);
    wait_until("they are back", || survivors(&mut client, KEYS) == "user:2 buyer:1 buyer:2 other");
}

on! { [mariadb, mysql, postgres]
    fn a_reload_adds_and_removes_a_database_on_the_same_server(engine) {
        let (rig, cache) = (Rig::new(engine), Launch::new().start());
        let in_shop = |statements: &str| assert!(rig.database.client("shop", statements).status().unwrap().success());
        rig.database.sql("CREATE DATABASE shop");
        in_shop("CREATE TABLE users (id int PRIMARY KEY)");
        in_shop(if engine.is_postgres() { "CREATE PUBLICATION lookaside FOR ALL TABLES" } else { "GRANT SELECT ON shop.* TO cache" });
        let url = rig.database.url();
        let one = format!("invalidate.users = ['user:{{id}}']\n[region.east]\ncluster.a.pool.default.servers = ['$0']\ndatabase = '{url}'");
        let two = format!("invalidate.'shop:users' = ['buyer:{{id}}']\n{one}\ndatabases.shop = '{}'", url.replace("/app", "/shop"));
        let deployment = Deployment::new(&one, &[&cache]);
        let launch = deployment.used_by(Launch::new()).flags("--delete-again off --state-dir");
        let mut router = launch.arguments(rig.state.path().to_str()).start();
        let mut client = router.connect();
        let mut reload = |text: &str, has_shop: bool, client: &mut Client| {
            deployment.write(text, &[&cache]);
            router.await_line("reloaded");
            wait_until("it is adopted", || client.stats("pipeline").contains_key("database:shop:url") == has_shop);
            catch_up(client);
        };
        catch_up(&mut client);
        store(&mut client, KEYS);
        reload(&two, true, &mut client);
        assert_eq!(survivors(&mut client, KEYS), "user:1 user:2 other");

        store(&mut client, KEYS);
        touch(&rig, 1);
        in_shop("INSERT INTO users VALUES (2)");
        catch_up(&mut client);
        assert_eq!(survivors(&mut client, KEYS), "user:2 buyer:1 other");

        reload(&one, false, &mut client);
        assert_eq!(client.stat("pipeline_keys"), 2, "a counter never falls");
        store(&mut client, KEYS);
        in_shop("INSERT INTO users VALUES (1)");
        reload(&two, true, &mut client);
        assert_eq!(survivors(&mut client, KEYS), "user:1 user:2 buyer:2 other");
        assert!(!router.stop().contains("same server_"), "each stream has its own id");
    }
}

#[test]
fn flags_that_leave_a_doubt_are_refused_before_any_database_is_asked() {
    let many = Vec::from_iter((0..17).map(|it| format!("--follow d{it}=mysql://u@127.0.0.1:1/a")));
    for (flags, cause) in [
        ("--follow mysql://@/a --follow postgres://@/b", "two databases have no name"),
        ("--follow x=mysql://@/a --follow x=mysql://@/b", "two databases have the name x"),
        ("--follow ../x=mysql://@/a", "a database's name must have"),
        ("--follow x=secret", "the URL of the database x"),
        ("--follow x=mysql://@/a --invalidate t=k", "t=k belongs to no followed database"),
        ("--follow mysql://@/a --invalidate y:t=k", "y:t=k belongs to no followed database"),
        ("--follow x=mysql://@/a --templates-only", "the database x: with templates only"),
        ("--follow postgres://@/a --follow x=postgres://@/b?slot=lookaside", "its own slot"),
        ("--follow mysql://@/a?server_id=7 --follow x=mysql://@/b?server_id=7", "own server_id"),
        (&many.join(" "), "at most 16 databases"),
    ] {
        let flags = flags.replace("//@/", "//u:secret@127.0.0.1:1/");
        let (code, log) = Launch::new().flags("--dry-run").flags(&flags).fail();
        assert!(code == 64 && log.contains(cause) && !log.contains("secret"), "{code} {log}");
    }
}
