//! Stats, dumps and watchers.

use std::collections::{BTreeMap, HashSet};
use std::iter;

use crate::harness::{Client, Deployment, Packet, Server, wait_until};

fn total(stats: &BTreeMap<String, String>, field: &str) -> u64 {
    let suffix = format!(":{field}");
    stats
        .iter()
        .filter(|(name, _)| name.ends_with(&suffix))
        .map(|(_, value)| value.parse::<u64>().unwrap())
        .sum()
}

fn lines_until(client: &mut Client, end: &str) -> Vec<String> {
    iter::repeat_with(|| client.line()).take_while(|line| line != end).collect()
}

fn store_many(client: &mut Client, count: usize) {
    let set = |key| format!("set key:{key} 0 0 {} noreply|{}|", key % 300, "v".repeat(key % 300));
    client.check(&((0..count).map(set).collect::<String>() + "mn|"), "MN|");
}

fn check_exporters_rules(server: &Server) {
    let mut client = server.connect();
    store_many(&mut client, 1000);
    let [general, slabs, items, settings] =
        ["", "slabs", "items", "settings"].map(|group| client.stats(group));
    let numeric = "uptime time pointer_size threads cmd_get cmd_set cmd_flush cmd_touch get_hits get_misses \
        delete_hits delete_misses incr_hits incr_misses decr_hits decr_misses touch_hits touch_misses cas_hits \
        cas_misses cas_badval bytes limit_maxbytes curr_items total_items bytes_read bytes_written \
        curr_connections total_connections connection_structures rejected_connections conn_yields \
        listen_disabled_num accepting_conns evictions reclaimed store_too_large store_no_memory";
    numeric.split(' ').for_each(|name| assert!(general[name].parse::<u64>().is_ok(), "{name}"));
    for name in ["rusage_user", "rusage_system"] {
        assert!(
            general[name].parse::<f64>().is_ok()
                && general[name].rfind('.') == Some(general[name].len() - 7)
        );
    }
    assert!(general.keys().chain(settings.keys()).all(|name| !name.contains(':')));
    assert_eq!(settings["maxconns"], "1024");

    for (name, value) in slabs.iter().chain(&items) {
        assert!(value.parse::<u64>().is_ok(), "{name}");
        let Some((class, _)) = name.trim_start_matches("items:").split_once(':') else { continue };
        assert!((1..64).contains(&class.parse::<u8>().unwrap()));
        for field in [
            "cmd_set",
            "cas_hits",
            "cas_badval",
            "chunk_size",
            "total_pages",
            "total_chunks",
            "used_chunks",
        ] {
            assert!(slabs.contains_key(&format!("{class}:{field}")));
        }
        for field in ["number", "age", "evicted", "evicted_time", "outofmemory"] {
            assert!(items.contains_key(&format!("items:{class}:{field}")));
        }
    }

    let mut binary = server.connect();
    binary.send_bytes(&Packet::new(Packet::STAT, "").bytes());
    let names = iter::repeat_with(|| binary.packet().key).take_while(|name| !name.is_empty());
    assert_eq!(names.collect::<HashSet<_>>(), general.into_keys().map(Vec::from).collect());
}

on_both_drivers! {
    fn stats_keep_the_rules_of_prometheus_exporter_and_have_what_other_agents_read(launch) {
        check_exporters_rules(&launch.start());
    }

    fn so_do_a_routers(launch) {
        let deployment = Deployment::new("pool.default.servers = ['local']", &[]);
        check_exporters_rules(&deployment.used_by(launch).flags("-c 1024").start());
    }

    fn the_classes_add_up_to_the_totals(launch) {
        let server = launch.flags("-m 4").start();
        let mut client = server.connect();
        store_many(&mut client, 50_000);
        client.check("set k 0 0 1|x|cas k 0 0 1 0|y|cas absent 0 0 1 1|y|get k|", "STORED|EXISTS|NOT_FOUND|VALUE k 0 1|x|END|");
        wait_until("the shards have settled", || {
            let [slabs, items, sizes] = ["slabs", "items", "sizes"].map(|group| client.stats(group));
            let sized: u64 = sizes.values().map(|count| count.parse::<u64>().unwrap()).sum();
            [total(&items, "number"), total(&slabs, "used_chunks"), sized] == [client.stat("curr_items"); 3]
                && total(&items, "evicted") == client.stat("evictions")
                && total(&items, "mem_requested") == client.stat("bytes")
        });
        assert_eq!(client.stat("curr_items") + client.stat("evictions"), 50_001);
        assert_eq!(["cmd_set", "cas_badval", "cas_misses"].map(|name| client.stat(name)), [50_003, 1, 1]);
        assert_eq!(total(&client.stats("slabs"), "get_hits"), 1);
        wait_until("items have an age", || total(&client.stats("items"), "age") > 0);
        client.check("stats reset|", "RESET|");
        assert_eq!(total(&client.stats("slabs"), "cmd_set") + total(&client.stats("items"), "evicted"), 0);
    }

    fn dumps_list_every_item_once_in_bounded_memory(launch) {
        let server = launch.start();
        let mut client = server.connect();
        store_many(&mut client, 100_000);
        let before_kb = server.status("VmHWM");
        client.check("delete key:0|lru_crawler metadump all|lru_crawler mgdump hash|", "DELETED|OK|");
        let metadata = lines_until(&mut client, "END");
        assert!(metadata.iter().all(|line| line.starts_with("key=key%3A") && line.contains(" exp=-1 la=")));
        client.expect("OK|");
        let gets: HashSet<_> = lines_until(&mut client, "EN").into_iter().collect();
        assert!(server.status("VmHWM") < before_kb + 3000);
        assert_eq!(metadata.len(), 99_999);
        assert!(gets == (1..100_000).map(|key| format!("mg key:{key}")).collect());

        let mut listed = |limit: usize| -> usize {
            (0..64).map(|class| {
                client.send(&format!("stats cachedump {class} {limit}|"));
                lines_until(&mut client, "END").len()
            }).sum()
        };
        assert!(listed(0) == 99_999 && (1..64).contains(&listed(1)));
        client.check("stats cachedump 64 0|", "CLIENT_ERROR Illegal slab id|");
    }

    fn a_key_cannot_break_the_lines_of_a_listing(launch) {
        let server = launch.flags("-D :").start();
        let mut client = server.connect();
        server.connect().exchange(&Packet::set("\r\nEND\r\n:", ""));
        client.check("lru_crawler mgdump all|", "OK|mg DQpFTkQNCjo= b|EN|");
        client.check("stats cachedump 1 0|", "ITEM %0D%0AEND%0D%0A%3A [0 b; 0 s]|END|");
        client.check("stats detail dump|", "PREFIX %0D%0AEND%0D%0A get 0 hit 0 set 1 del 0|END|");
    }

    fn detail_counts_by_prefix_on_all_cores_while_it_is_on(launch) {
        let server = launch.start();
        let (mut client, mut other) = (server.connect(), server.connect());
        client.check("get a:0|stats detail on|set a:1 0 0 1|x|", "END|OK|STORED|");
        other.check("get a:2 plain|delete b:1|mg a:1|", "END|NOT_FOUND|HD|");
        client.check("stats detail off|get a:3|stats detail dump|",
            "OK|END|PREFIX a get 2 hit 1 set 1 del 0|PREFIX b get 0 hit 0 set 0 del 1|END|");
    }

    fn conns_lists_listeners_and_the_connections_of_all_cores(launch) {
        let server = launch.start();
        let (mut client, mut other) = (server.connect(), server.connect());
        other.check("mn|", "MN|");
        let conns = client.stats("conns");
        let count = |value: &str| conns.values().filter(|listed| *listed == value).count();
        assert_eq!(["conn_listening", "conn_parse_cmd", "conn_waiting"].map(count), [1, 1, 1]);
        assert_eq!(count(&format!("tcp:{}", other.socket().local_addr().unwrap().as_socket().unwrap())), 1);
    }

    fn a_watcher_sees_its_topics_from_every_core(launch) {
        let server = launch.flags("-m 2").start();
        let mut client = server.connect();
        let mut watchers = ["", "mutations deletions", "evictions", "connevents"].map(|topics| {
            let mut watcher = server.connect();
            watcher.check(&format!("watch {topics}|"), "OK|");
            watcher
        });
        let mut sees = |watcher: usize, event: &str| {
            let line = watchers[watcher].line();
            assert!(line.starts_with("ts=") && line.contains(event), "{line}");
        };
        for key in 0..8 {
            client.check(&format!("get k:{key}|set k:{key} 0 0 1|x|delete k:{key}|"), "END|STORED|DELETED|");
            sees(0, &format!(" type=item_get key=k%3A{key} status=not_found "));
            sees(1, &format!(" type=item_store key=k%3A{key} status=stored cmd=set ttl=0 "));
            sees(1, &format!(" type=deleted key=k%3A{key} cmd=delete "));
        }
        store_many(&mut client, 20_000);
        sees(2, " type=eviction key=key%3A");
        drop(server.connect());
        sees(3, " type=conn_new rip=127.0.0.1 ");
        sees(3, " type=conn_close rip=127.0.0.1 ");
        drop(watchers);
        wait_until("nobody watches", || client.stat("log_watchers") == 0);
    }

    fn a_watcher_that_does_not_read_loses_lines_and_is_told(launch) {
        let server = launch.start();
        let (mut client, mut watcher) = (server.connect(), server.connect());
        watcher.check("watch|", "OK|");
        client.check(&format!("get{}|", format!(" {}", "%".repeat(200)).repeat(50_000)), "END|");
        assert!(iter::repeat_with(|| watcher.line()).take(50_000).any(|line| line.starts_with("skipped=")));
    }
}
