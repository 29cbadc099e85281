use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::ONE;
use super::server::Condition;
use super::world::{POLICY, World};
use crate::router::shared::Policy;

const KEYS: [&str; 4] = ["first", "prefix:1", "last", "kept"];

/// The server has missed the deletes of all keys but one.
fn after_outage(policy: Policy, meddle: impl FnOnce(&World)) -> (World, PathBuf) {
    let mut world = World::with(ONE, policy, 0);
    KEYS.iter().for_each(|key| drop(world.ask(0, &format!("set {key} 0 0 1|v|"))));
    world.server("a").condition = Condition::Dead;
    meddle(&world);
    let replies = ["delete first 2|", "delete-prefix prefix:|", "delete last|"]
        .map(|request| world.ask(0, request));
    assert_eq!(replies, ["NOT_FOUND|", "OK|", "NOT_FOUND|"]);
    let path = world.processes[0].spools.path().join("a:1.spool");
    (world, path)
}

fn survivors(world: &mut World) -> Vec<&'static str> {
    world.revive("a");
    KEYS.into_iter().filter(|key| world.get(1, key).is_some()).collect()
}

#[test]
fn a_spool_of_the_first_format_outlives_its_router_and_is_gone_once_replayed() {
    let first: [&[u8]; 4] = [
        b"lookaspool\r\n\x01\0\0\0\x01\0\0\0\0\0\0\0",
        b"\x0a\0\xf5\xff\x87\x89\xda\x9d\x02\x02\0\0\0first",
        b"\x0c\0\xf3\xff\xe0\x7c\x81\x63\x01\0\0\0\0prefix:",
        b"\x09\0\xf6\xff\x94\x4a\x60\xa3\x02\0\0\0\0last",
    ];
    let (mut world, path) = after_outage(POLICY, |_| {});
    assert_eq!(fs::read(&path).unwrap(), first.concat());
    world.restart(ONE, 1);
    assert_eq!(survivors(&mut world), ["kept"]);
    assert!(!path.exists());
}

#[test]
fn a_torn_last_record_costs_only_itself_and_later_ones_are_readable() {
    for lost_bytes in 1..17 {
        let (mut world, path) = after_outage(POLICY, |_| {});
        let contents = fs::read(&path).unwrap();
        fs::write(&path, &contents[..contents.len() - lost_bytes]).unwrap();
        world.restart(ONE, 1);
        world.ask(0, "delete kept|");
        world.restart(ONE, 1);
        assert_eq!(survivors(&mut world), ["last"]);
    }
}

#[test]
fn damage_to_any_byte_has_the_server_flushed() {
    let (_world, path) = after_outage(POLICY, |_| {});
    let contents = fs::read(path).unwrap();
    for index in 0..contents.len() {
        let (mut world, path) = after_outage(POLICY, |_| {});
        let mut damaged = contents.clone();
        damaged[index] ^= 0x10;
        fs::write(path, damaged).unwrap();
        world.restart(ONE, 1);
        assert_eq!(survivors(&mut world), [""; 0], "{index}");
    }
}

#[test]
fn so_does_a_reboot_or_an_overflow() {
    let (mut world, _) = after_outage(POLICY, |_| {});
    world.restart(ONE, 2);
    assert_eq!(survivors(&mut world), [""; 0]);

    let (mut world, _) = after_outage(Policy { max_spool_bytes: 150, ..POLICY }, |_| {});
    world.restart(ONE, 1);
    assert_eq!(survivors(&mut world), [""; 0]);
}

#[test]
fn a_router_whose_disk_has_failed_still_replays_from_memory() {
    let remove = |world: &World| fs::remove_dir_all(world.processes[0].spools.path()).unwrap();
    assert_eq!(survivors(&mut after_outage(POLICY, remove).0), ["kept"]);
}

#[test]
fn a_stalled_disk_delays_only_the_delete_that_needs_it() {
    let mut world =
        World::new("families.x = 'x'\npool.default.servers = ['a:1']\npool.x.servers = ['b:1']");
    world.server("a").condition = Condition::Dead;
    world.processes[0].is_disk_stalled = true;
    let delete = world.submit(0, "delete k|");
    world.run_for(Duration::from_secs(3));
    assert_eq!([world.ask(0, "set x 0 0 1|v|"), world.ask(0, "get k|")], ["STORED|", ""]);
    assert_eq!(world.answers[delete], None);
    world.processes[0].is_disk_stalled = false;
    assert_eq!(world.answer(delete), "NOT_FOUND|");
}

#[test]
fn a_backlog_follows_its_server_however_the_file_spells_it() {
    let (mut world, path) = after_outage(POLICY, |_| {});
    world.dns.insert("name", vec!["a"]);
    // The first release named a spool as the file did.
    fs::rename(&path, path.with_file_name("name:1.spool")).unwrap();
    world.restart("pool.default.servers = ['name:1']", 1);
    world.dns.insert("alias", vec!["a"]);
    world.restart("pool.default.servers = ['alias:1']", 1);
    assert_eq!(survivors(&mut world), ["kept"]);
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 2, "a lock and the pools");
}

#[test]
fn a_server_that_has_left_is_forgotten_unless_only_its_record_has_its_backlog() {
    let remove = |world: &World| fs::remove_dir_all(world.processes[0].spools.path()).unwrap();
    for has_disk_failed in [false, true] {
        let (mut world, path) = after_outage(POLICY, |it| {
            if has_disk_failed {
                remove(it)
            }
        });
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        for host in ["b", "c", "d", "e", "e"] {
            world.reload(&format!("pool.default.servers = ['{host}:1']"));
            world.finish_moves();
            world.run_for(Duration::from_secs(1));
        }
        let records = world.processes[0].shared_router.server_records();
        assert_eq!(records, 1 + usize::from(has_disk_failed));
        world.reload(ONE);
        assert!(world.report("a").spool_depth > 0 && !world.report("a").is_up);
        world.revive("a");
        assert_eq!(world.value_on("a", "first"), None);
    }
}
