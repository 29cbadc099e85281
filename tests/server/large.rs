//! Large values, which are sent from the mapping, and pass through cores and routers uncopied.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::harness::{Client, Deployment, Ending, Server};

const SIZES: [usize; 7] = [16_300, 16_400, 32_700, 32_768, 100_000, 500_001, 3_000_000];

/// Any mixture of two values shows.
fn value(version: usize, bytes: usize) -> String {
    format!("{version:07},").repeat(bytes.div_ceil(8))[..bytes].into()
}

fn binary_get(key: &str) -> Vec<u8> {
    let (mut header, length) = ([0; 24], key.len() as u8);
    (header[0], header[3], header[11]) = (0x80, length, length);
    [&header, key.as_bytes()].concat()
}

fn check_every_form(server: &Server) {
    let (mut client, mut binary) = (server.connect(), server.connect());
    for (number, bytes) in SIZES.into_iter().enumerate().flat_map(|it| [it; 3]) {
        let (key, value) = (format!("key{number}"), value(number, bytes));
        client.set(&key, &value);
        let hit = format!("VALUE {key} 0 {bytes}|{value}|");
        client.check(&format!("get {key} absent {key}|"), &format!("{hit}{hit}END|"));
        client.check(
            &format!("mg {key} s|mg {key} v k|"),
            &format!("HD s{bytes}|VA {bytes} k{key}|{value}|"),
        );
        client.check(&format!("lease-get {key}|gat 0 {key}|"), &format!("{hit}END|{hit}END|"));
        // One of these writes is pending on another core while the get is answered.
        let sets: String = (0..8).map(|other| format!("set other{other} 0 0 1|x|")).collect();
        client.check(&format!("{sets}get {key}|"), &format!("{}{hit}END|", "STORED|".repeat(8)));

        binary.send_bytes(&binary_get(&key));
        let reply = binary.read_bytes(28 + bytes);
        assert_eq!(reply[8..12], (4 + bytes as u32).to_be_bytes());
        assert!(reply[28..] == *value.as_bytes());
    }
}

fn race_readers_and_writers(server: &Server) {
    let (over, keys) = (&AtomicBool::new(false), ["a", "b", "c", "d"]);
    let read = |mut client: Client| {
        let mut hits = 0;
        for key in keys.iter().cycle().take_while(|_| !over.load(SeqCst)) {
            let Some(found) = client.get(key) else { continue };
            assert!(found == value(found[..7].parse().unwrap(), found.len()), "a torn value");
            hits += 1;
        }
        hits
    };
    thread::scope(|scope| {
        let ending = Ending(over);
        let readers = [(); 3].map(|()| server.connect()).map(|it| scope.spawn(move || read(it)));
        let mut writer = server.connect();
        for version in 0..1000 {
            writer.set(keys[version % 4], &value(version, SIZES[version % 6]));
        }
        drop(ending);
        assert!(readers.map(|reader| reader.join().unwrap()).iter().sum::<usize>() > 0);
    });
}

on_both_drivers! {
    fn a_large_value_comes_back_whole_in_every_form(launch) {
        check_every_form(&launch.flags("-I 4m -m 256").start());
    }

    fn a_router_passes_large_values_whole_in_every_form(launch) {
        let server = launch.clone().flags("-I 4m -m 256").start();
        let deployment = Deployment::of_one_pool(&[&server]);
        check_every_form(&deployment.used_by(launch).start());
    }

    fn no_reader_sees_a_large_value_that_is_being_replaced(launch) {
        race_readers_and_writers(&launch.flags("-m 32").start());
    }

    fn a_client_that_does_not_read_pins_nothing_and_gets_the_value_that_it_asked_for(launch) {
        // There is room for only one such value, and nothing may be evicted.
        let server = launch.flags("-m 64 -I 32m -M --stale-seconds 0").start();
        let (mut slow, mut writer) = (server.connect(), server.connect());
        let [old, new] = [0, 1].map(|version| value(version, 33_000_000));
        writer.set("key", &old);
        assert_eq!(slow.ask("get key|"), "VALUE key 0 33000000");
        writer.check("delete key|", "DELETED|");
        writer.set("key", &new);
        assert!(slow.read_bytes(old.len()) == old.as_bytes());
    }
}
