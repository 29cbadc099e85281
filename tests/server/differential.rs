//! The same random requests, cut at random bytes, to us and to a real memcached.
//!
//! `MEMCACHED` names the program to use. What memcached has changed over the
//! years is sent only to 1.6.45, and our deliberate differences not at all.

use std::collections::HashMap;

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::harness::{Client, Deployment, FlashFile, Launch, Packet, Server};

const SEEDS: u64 = 8;
const ROUNDS: usize = 400;
/// The only key that is incremented, and it is never marked. Whether an increment
/// clears an item's marks, or obeys `T` and `E`, depends in memcached on who else is reading it.
const COUNTER: &str = "counter";

struct Subject {
    server: Server,
    /// A router in front of memcached may take an empty value for a lease.
    has_empties: bool,
}

/// One server, whose CAS values are known by the order in which they appeared.
struct Side {
    client: Client,
    cas_numbers: HashMap<u64, usize>,
    /// By key.
    cas_history: HashMap<String, Vec<u64>>,
}

impl Side {
    fn new(server: &Server) -> Self {
        server.connect().check("flush_all|", "OK|");
        Self { client: server.connect(), cas_numbers: HashMap::new(), cas_history: HashMap::new() }
    }

    fn saw_cas(&mut self, key: &str, cas: u64) -> usize {
        if cas == 0 {
            return 0;
        }
        self.cas_history.entry(key.into()).or_default().push(cas);
        let next = self.cas_numbers.len() + 1;
        *self.cas_numbers.entry(cas).or_insert(next)
    }

    /// The latest value seen for the key, or an older one.
    fn cas(&self, key: &str, age: usize) -> u64 {
        self.cas_history
            .get(key)
            .and_then(|history| history.iter().nth_back(age))
            .map_or(u64::MAX, |&cas| cas)
    }

    fn send_cut(&mut self, mut bytes: &[u8], random: &mut SmallRng) {
        while !bytes.is_empty() {
            let piece;
            (piece, bytes) = bytes.split_at(random.random_range(1..=bytes.len()));
            self.client.send_bytes(piece);
        }
    }

    fn lines(&mut self, key: &str) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            let line = self.client.line();
            let mut words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            match words[0].as_str() {
                "MN" => return lines,
                "VALUE" if words.len() == 5 => {
                    words[4] = self.saw_cas(&words[1], words[4].parse().unwrap()).to_string();
                }
                "HD" | "VA" => {
                    for word in &mut words[1..] {
                        match (&word[..1], word[1..].parse::<u64>()) {
                            ("c", Ok(cas)) => *word = format!("c{}", self.saw_cas(key, cas)),
                            ("t", Ok(ttl)) => *word = format!("t{}", (ttl + 500) / 1000),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
            lines.push(words.join(" "));
        }
    }

    fn packets(&mut self, key: &str) -> Vec<Packet> {
        let mut packets = Vec::new();
        loop {
            match self.client.packet() {
                Packet { opcode: Packet::NOOP, .. } => return packets,
                packet => {
                    packets.push(Packet { cas: self.saw_cas(key, packet.cas) as u64, ..packet })
                }
            }
        }
    }
}

struct Generator {
    random: SmallRng,
    is_newest: bool,
    has_empties: bool,
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    /// Numbers keep their length, since memcached pads one that shrinks.
    fn value(&mut self) -> String {
        match self.random.random_range(0..100) {
            0..40 => "50000".into(),
            40..50 if self.has_empties => String::new(),
            40..90 => "w".repeat(self.random.random_range(1..200)),
            90..99 => "w".repeat(self.random.random_range(1000..40_000)),
            _ => "w".repeat(1 << 20),
        }
    }

    /// In its text, `#` stands for a CAS value.
    fn text(&mut self, key: &str) -> String {
        let (time, quiet) =
            (self.pick(&[0, 0, 5000, 9000, -1]), self.pick(&["", "", " ", " noreply"]));
        let (value, flags) = (self.value(), self.pick(&[0, 7, u32::MAX]));
        let stored = format!("{key} {flags} {time} {}", value.len());
        match self.random.random_range(0..20) {
            0..7 => {
                let name = self.pick(&["set", "set", "add", "replace", "append", "prepend"]);
                format!("{name} {stored}{quiet}|{value}|")
            }
            7..9 => format!("cas {stored} #{quiet}|{value}|"),
            9..13 => format!("{} {key} other  {key}|", self.pick(&["get", "gets"])),
            13 => format!("{} {time} {key}|", self.pick(&["gat", "gats"])),
            14 => format!("touch {key} {time}{quiet}|"),
            15 => format!("delete {key}{}{quiet}|", self.pick(&["", " 0"])),
            16..18 if key == COUNTER => format!(
                "{} {key} {}{quiet}|",
                self.pick(&["incr", "decr"]),
                self.pick(&["0", "3", "x"])
            ),
            18 if self.is_newest => {
                self.pick(&["|", "get|", "set k 0 0|", "set k x 0 1|y|", "gat 5|"]).into()
            }
            _ => self
                .pick(&["bogus|", "touch k x|", "set k 0 0 1|abc", "verbosity 0|", "stats bogus|"])
                .into(),
        }
    }

    fn meta(&mut self, key: &str) -> String {
        let value = self.value();
        let (line, always, newest) =
            match self.random.random_range(0..if key == COUNTER { 12 } else { 8 }) {
                0..4 => ("mg @", "v v c f s t k q Oab T5000 N9000 R7000 u", "h C# E$"),
                4..7 => ("ms @ %", "c k q Oab F9 T5000 C# I ME MR MA MP MS", "s E$ N9000"),
                7 => ("md @", "k q Oab C# I T5000", "x E$"),
                _ => ("ma @", "v c t k Oab D3 MD M+ C#", "q N9000"),
            };
        let extra = if self.is_newest { newest } else { "" };
        let mut flags: Vec<_> = always.split(' ').chain(extra.split_terminator(' ')).collect();
        flags.retain(|flag| key != COUNTER || !matches!(*flag, "I" | "R7000" | "h"));
        flags.retain(|flag| key != COUNTER || !line.starts_with("mg") || *flag != "N9000");
        flags.retain(|flag| self.has_empties || !matches!(*flag, "N9000" | "x"));
        flags.shuffle(&mut self.random);
        flags.truncate(self.random.random_range(0..6));
        if self.is_newest && self.random.random_ratio(1, 20) {
            flags.push(self.pick(&[
                "G",
                "Tx",
                "MZ",
                "O01234567890123456789012345678901234",
                "Cx",
                "Fx",
            ]));
            // memcached would act, and only then refuse the opaque.
            flags.retain(|flag| flag.len() < 20 || line.starts_with("md"));
            flags.drain(..flags.len().saturating_sub(1));
        }
        if !self.is_newest {
            flags.sort_by_key(|flag| flag.starts_with('M'));
            flags.dedup_by_key(|flag| flag.as_bytes()[0]);
        }
        // Between the two, `t` would show the first time, and we show the last.
        if flags.contains(&"N9000") && flags.contains(&"T5000") {
            flags.retain(|flag| *flag != "t");
        }
        if line.starts_with("ma") {
            flags.push("J50000");
        }
        let data = if line.starts_with("ms") { format!("{value}|") } else { String::new() };
        let own_cas = self.random.random_range(1u64 << 40..1 << 50).to_string();
        let line = line.replace('@', key).replace('%', &value.len().to_string());
        format!("{line} {}|{data}", flags.join(" ").replace('$', &own_cas))
    }

    fn packet(&mut self, key: &str) -> Packet {
        let time = self.pick(&[0u32, 0, 5000, 3_000_000]).to_be_bytes();
        let mut packet = Packet { opaque: self.random.random(), ..Packet::new(0, key) };
        packet.cas = self.pick(&[0, 0, 0, 1]);
        packet.opcode = match self.random.random_range(0..12) {
            0..3 => self.pick(&[0x00, 0x09, 0x0c, 0x0d]),
            3..6 => {
                (packet.extras, packet.value) =
                    ([[0, 0, 1, 2], time].concat(), self.value().into());
                self.pick(&[0x01, 0x01, 0x02, 0x03, 0x11, 0x12, 0x13])
            }
            6 => {
                packet.value = self.value().into();
                self.pick(&[0x0e, 0x0f, 0x19, 0x1a])
            }
            7 => self.pick(&[0x04, 0x14]),
            8..10 => {
                let time = self.pick(&[time, [0xff; 4]]);
                packet.extras = [&3u64.to_be_bytes()[..], &50_000u64.to_be_bytes(), &time].concat();
                self.pick(&[0x05, 0x06, 0x15, 0x16])
            }
            10 => {
                packet.extras = time.into();
                self.pick(&[0x1c, 0x1d, 0x1e, 0x23, 0x24])
            }
            _ => {
                packet.key.clear();
                self.pick(&[0x20, 0x55])
            }
        };
        packet
    }
}

/// Each round is a pipeline about one key.
fn compare(ours: Subject, mut round: impl FnMut(&mut Generator, &str, &mut [Side; 2])) {
    let theirs = Server::memcached();
    let is_newest = theirs.connect().ask("version|") == "VERSION 1.6.45";
    for seed in 0..SEEDS {
        let mut sides = [Side::new(&ours.server), Side::new(&theirs)];
        let mut generator = Generator {
            random: SmallRng::seed_from_u64(seed),
            is_newest,
            has_empties: ours.has_empties,
        };
        if ours.server.has_logged("flash:") {
            let keys = store_on_flash(&mut generator, &mut sides);
            // A connection keeps to the protocol that it has begun with.
            (sides[0].client, sides[1].client) = (ours.server.connect(), theirs.connect());
            keys.iter().for_each(|key| round(&mut generator, key, &mut sides));
            return;
        }
        for _ in 0..ROUNDS {
            let key = generator.pick(&["k", "key:1", COUNTER, "other"]);
            round(&mut generator, key, &mut sides);
        }
    }
}

/// Returns keys that both sides have, and whose values only we have moved to flash.
fn store_on_flash(generator: &mut Generator, sides: &mut [Side; 2]) -> Vec<String> {
    let keys = Vec::from_iter((0..3 * ROUNDS).map(|number| format!("cold:{number}")));
    for key in &keys {
        let value = "w".repeat(generator.pick(&[600, 600, 5000, 40_000]));
        let flags = generator.pick(&["F0", "F7", "T5000"]);
        for side in sides.iter_mut() {
            side.client.send(&format!("ms {key} {} c {flags}|{value}|mn|", value.len()));
            side.lines(key);
        }
    }
    sides[0].client.demote_all(keys.len() as u64);
    keys
}

fn compare_lines(ours: Subject, request: fn(&mut Generator, &str) -> String) {
    compare(ours, |generator, key, sides| {
        let count = generator.random.random_range(1..6);
        let requests: String = (0..count).map(|_| request(generator, key)).collect();
        let age = generator.pick(&[0, 0, 1, 3]);
        let [ours, theirs] = sides.each_mut().map(|side| {
            let text = requests.replace('#', &side.cas(key, age).to_string()) + "mn|";
            side.send_cut(text.replace('|', "\r\n").as_bytes(), &mut generator.random);
            side.lines(key)
        });
        let brief = |text: &str| text.replace("wwww", "");
        assert!(
            ours == theirs,
            "{}\nours:   {}\ntheirs: {}",
            brief(&requests),
            brief(&ours.join("|")),
            brief(&theirs.join("|"))
        );
    });
}

fn compare_text(ours: Subject) {
    compare_lines(ours, Generator::text);
}

fn compare_meta(ours: Subject) {
    compare_lines(ours, |generator, key| {
        if generator.random.random_ratio(1, 10) { generator.text(key) } else { generator.meta(key) }
    });
}

fn compare_binary(ours: Subject) {
    compare(ours, |generator, key, sides| {
        let count = generator.random.random_range(1..6);
        let packets: Vec<_> = (0..count).map(|_| generator.packet(key)).collect();
        let age = generator.pick(&[0, 0, 1]);
        let [ours, theirs] = sides.each_mut().map(|side| {
            let cas = side.cas(key, age);
            let with_cas =
                |packet: &Packet| Packet { cas: packet.cas * cas, ..packet.clone() }.bytes();
            let bytes: Vec<_> =
                packets.iter().chain([&Packet::new(Packet::NOOP, "")]).flat_map(with_cas).collect();
            side.send_cut(&bytes, &mut generator.random);
            side.packets(key)
        });
        assert!(
            ours == theirs,
            "{}",
            format!("{packets:x?}\n{ours:x?}\n{theirs:x?}").replace("77, ", "")
        );
    });
}

fn through_a_router(compare: fn(Subject)) {
    for (behind, has_empties) in [(Launch::new().start(), true), (Server::memcached(), false)] {
        let deployment = Deployment::of_one_pool(&[&behind]);
        let server = deployment.used_by(Launch::new()).flags("--enable-flush-cmd -I 1m").start();
        compare(Subject { server, has_empties });
    }
}

on_both_drivers! {
    fn text_replies_match(launch) {
        compare_text(Subject { server: launch.start(), has_empties: true });
    }

    fn meta_replies_match(launch) {
        compare_meta(Subject { server: launch.start(), has_empties: true });
    }

    fn binary_replies_match(launch) {
        compare_binary(Subject { server: launch.start(), has_empties: true });
    }
}

#[test]
fn replies_match_for_values_on_flash() {
    for compare in [compare_text, compare_meta, compare_binary] {
        let flash = FlashFile::new();
        compare(Subject { server: flash.used_by(Launch::new(), "64M").start(), has_empties: true });
    }
}

#[test]
fn text_replies_match_through_a_router() {
    through_a_router(compare_text);
}

#[test]
fn meta_replies_match_through_a_router() {
    through_a_router(compare_meta);
}

#[test]
fn binary_replies_match_through_a_router() {
    through_a_router(compare_binary);
}
