//! In front of memcached, leases and hold-offs behave as lookaside's own do.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::miss_with_lease;
use crate::harness::{Client, Deployment, Launch, Packet, Server};

const COMMANDS: [&str; 17] = [
    "get KEY|",
    "gat 100 KEY|",
    "mg KEY v f|",
    "mg KEY T100|",
    "add KEY 0 0 1|1|",
    "replace KEY 0 0 1|2|",
    "append KEY 0 0 1|3|",
    "prepend KEY 0 0 1|1|",
    "cas KEY 0 0 1 999999999|5|",
    "incr KEY 1|",
    "ma KEY N100 J7 v|",
    "touch KEY 100|",
    "delete KEY|",
    "md KEY|",
    "set KEY 0 0 0||",
    "set KEY 4294958765 0 1|4|",
    "touch KEY -1|",
];

fn routed(server: Server) -> (Client, impl Sized) {
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    (router.connect(), (router, deployment, server))
}

fn transcript(client: &mut Client, requests: &str) -> Vec<String> {
    client.send(&format!("{requests}mn|"));
    std::iter::repeat_with(|| client.line()).take_while(|line| line != "MN").collect()
}

#[test]
fn no_pipeline_of_commands_tells_memcached_from_lookaside() {
    let mut both = [Launch::new().start(), Server::memcached()].map(routed);
    let mut random = SmallRng::seed_from_u64(1);
    for round in 0..600 {
        let (key, start) = (format!("k{round}"), random.random_range(0..3));
        let first = COMMANDS[round % COMMANDS.len()];
        let rest: String = (0..3).map(|_| *COMMANDS.choose(&mut random).unwrap()).collect();
        let requests = format!("{first}{rest}get KEY|").replace("KEY", &key);
        // A write of any kind ends a hold-off on memcached.
        let requests =
            if start == 1 { format!("{first}get KEY|").replace("KEY", &key) } else { requests };
        let [ours, theirs] = both.each_mut().map(|(client, _)| {
            match start {
                0 => drop(miss_with_lease(client, &key)),
                1 => client.check(&format!("delete {key} 60|"), "NOT_FOUND|"),
                _ => {}
            }
            transcript(client, &requests)
        });
        assert_eq!(ours, theirs, "{start} {requests}");
    }
}

#[test]
fn a_write_that_finds_only_a_lease_voids_it_and_leaves_a_hold_off_standing() {
    let (client, _servers) = &mut routed(Server::memcached());
    for (index, command) in
        ["append K 0 0 1|x|", "incr K 1|", "replace K 0 0 1|x|", "touch K -1|", "delete K|"]
            .into_iter()
            .enumerate()
    {
        let (leased, held) = (format!("leased{index}"), format!("held{index}"));
        let token = miss_with_lease(client, &leased);
        client.ask(&format!("delete {held} 60|"));
        for key in [&leased, &held] {
            assert!(client.ask(&command.replace('K', key)).starts_with("NOT_"), "{command}");
        }
        client.check(&format!("lease-set {leased} {token} 0 0 1|v|"), "NOT_STORED|");
        client.check(&format!("delete {held}|add {held} 0 0 1|v|"), "NOT_FOUND|NOT_STORED|");
    }
}

#[test]
fn the_longest_binary_keys_with_spaces_stay_apart() {
    let (client, _servers) = &mut routed(Server::memcached());
    let keys = ["1", "2"].map(|end| format!("{}{end}", "a b".repeat(83)));
    for key in &keys {
        assert_eq!(client.exchange(&Packet::set(key, &key[249..])).status, 0);
    }
    for key in &keys {
        assert_eq!(client.exchange(&Packet::new(Packet::GET, key)).value, key.as_bytes()[249..]);
    }
}

#[test]
fn appends_that_race_on_a_leased_key_all_find_nothing() {
    let server = Server::memcached();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).start();
    let mut clients = [(); 4].map(|()| router.connect());
    for key in (0..100).map(|number| format!("k{number}")) {
        miss_with_lease(&mut clients[0], &key);
        clients.iter_mut().for_each(|client| client.send(&format!("append {key} 0 0 5|hello|")));
        clients.iter_mut().for_each(|client| client.expect("NOT_STORED|"));
    }
}
