//! A client that sends random pipelines, and checks each reply against what it knows.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};

use rand::RngExt;
use rand::rngs::SmallRng;

use super::model::{Model, ROWS};
use crate::io::simulated::Peer;

const OWN_KEYS: usize = 8;
const MAX_AWAITED: usize = 300;

pub struct TestClient {
    peer: Peer,
    number: usize,
    /// What each of its own keys holds once all that was sent is applied.
    values: [Option<Value>; OWN_KEYS],
    /// Each request has its own, as a meta command's opaque token or in its value.
    serial: u64,
    unsent: VecDeque<u8>,
    received: Vec<u8>,
    awaited: VecDeque<Expected>,
    /// The row, the token and the loaded version of each lease that it has yet to fill.
    fills: Vec<(usize, u64, u64)>,
}

/// A serial number, padded to a length.
#[derive(Clone, Copy, Debug)]
struct Value {
    serial: u64,
    bytes: usize,
}

#[derive(Clone, Copy, Debug)]
enum Expected {
    OwnWrite {
        serial: u64,
    },
    OwnRead {
        serial: u64,
        value: Option<Value>,
    },
    RowDelete {
        serial: u64,
        row: usize,
        version: u64,
    },
    RowRead {
        row: usize,
        least: u64,
    },
    Fill,
    /// Of a prefix delete, which runs on every core.
    Ok,
}

impl Value {
    fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![b'.'; self.bytes];
        write!(&mut bytes[..], "{:08}", self.serial).unwrap();
        bytes
    }
}

impl TestClient {
    pub fn new(peer: Peer, model: &mut Model) -> Self {
        model.clients += 1;
        let (values, unsent, received, awaited, fills) = Default::default();
        Self { peer, number: model.clients, values, serial: 0, unsent, received, awaited, fills }
    }

    pub fn is_answered(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn step(&mut self, is_sending: bool, model: &mut Model, random: &mut SmallRng) {
        if is_sending && self.unsent.is_empty() && self.awaited.len() < MAX_AWAITED {
            let count = if random.random_ratio(1, 40) { 200 } else { random.random_range(0..3) };
            (0..count).for_each(|_| self.send_request(model, random));
        }
        let written = self.peer.write(self.unsent.as_slices().0).unwrap_or(0);
        self.unsent.drain(..written);
        // At times it does not read, so that the server's output backs up.
        if random.random_bool(0.7) {
            let outcome = self.peer.read_to_end(&mut self.received);
            assert!(
                outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
                "seed {}: a close",
                model.seed
            );
        }
        while let Some(&expected) = self.awaited.front()
            && let Some((words, value)) = self.take_reply(expected)
        {
            self.check(expected, &Vec::from_iter(words.split(' ')), &value, model);
            self.awaited.pop_front();
        }
    }

    fn send_request(&mut self, model: &mut Model, random: &mut SmallRng) {
        self.serial += 1;
        let (serial, index, row) =
            (self.serial, random.random_range(0..OWN_KEYS), random.random_range(0..ROWS));
        let (key, out) = (format!("c{}:{index}", self.number), &mut self.unsent);
        let (written, expected) = match random.random_range(0..100) {
            dice @ 0..30 => {
                let one_in = if model.is_memory_short { 8 } else { 40 };
                let most = [500_000, 60_000, 60_000, 60_000]
                    .get(random.random_range(0..one_in))
                    .unwrap_or(&100);
                let value = Value { serial, bytes: random.random_range(8..*most) };
                self.values[index] = Some(value);
                // A quiet write could fail for lack of memory, and say so.
                let is_quiet = dice < 10 && !model.is_memory_short;
                let flag = if is_quiet { "q".into() } else { format!("O{serial}") };
                write!(out, "ms {key} {} {flag}\r\n", value.bytes).unwrap();
                out.extend(&value.to_vec());
                (out.write_all(b"\r\n"), (!is_quiet).then_some(Expected::OwnWrite { serial }))
            }
            30..36 => {
                self.values[index] = None;
                (write!(out, "md {key} O{serial}\r\n"), Some(Expected::OwnWrite { serial }))
            }
            36 if random.random_ratio(1, 5) => {
                self.values = Default::default();
                (write!(out, "delete-prefix c{}:\r\n", self.number), Some(Expected::Ok))
            }
            36..40
                if !model.is_memory_short
                    && let Some(value) = &mut self.values[index] =>
            {
                value.bytes += 2;
                (
                    write!(out, "ms {key} 2 MA O{serial}\r\n..\r\n"),
                    Some(Expected::OwnWrite { serial }),
                )
            }
            dice @ 36..75 => {
                // A get that touches goes to the key's owner.
                let touch = if dice < 50 { " T0" } else { "" };
                let expected = Expected::OwnRead { serial, value: self.values[index] };
                (write!(out, "mg {key} v O{serial}{touch}\r\n"), Some(expected))
            }
            75..78 => {
                model.rows[row].version += 1;
                let expected =
                    Expected::RowDelete { serial, row, version: model.rows[row].version };
                (write!(out, "md row{row} O{serial}\r\n"), Some(expected))
            }
            78..90 if let Some((row, token, version)) = self.fills.pop() => (
                write!(out, "lease-set row{row} {token} 0 0 64\r\n{version:064}\r\n"),
                Some(Expected::Fill),
            ),
            _ => {
                let expected = Expected::RowRead { row, least: model.rows[row].acknowledged };
                (write!(out, "lease-get row{row}\r\n"), Some(expected))
            }
        };
        written.unwrap();
        self.awaited.extend(expected);
    }

    /// The next reply's line and value, once all of it is here.
    fn take_reply(&mut self, expected: Expected) -> Option<(String, Vec<u8>)> {
        let start = memchr::memchr(b'\n', &self.received)? + 1;
        let line = String::from_utf8_lossy(&self.received[..start]).trim_end().to_owned();
        let (bytes, end) = match (&Vec::from_iter(line.split(' '))[..], expected) {
            (["VA", bytes, ..], _) => (bytes.parse().unwrap(), "\r\n"),
            (["VALUE" | "LVALUE", .., bytes], Expected::RowRead { .. }) => {
                (bytes.parse().unwrap(), "\r\nEND\r\n")
            }
            _ => (0, ""),
        };
        let value = self.received.get(start..start + bytes + end.len())?[..bytes].to_vec();
        self.received.drain(..start + bytes + end.len());
        Some((line, value))
    }

    fn check(&mut self, expected: Expected, words: &[&str], bytes: &[u8], model: &mut Model) {
        let context = format!("seed {}, {words:?} for {expected:?}", model.seed);
        let is_for = |serial| words.last() == Some(&&format!("O{serial}")[..]);
        match (expected, words) {
            (Expected::OwnWrite { serial }, ["HD" | "NF", _]) if is_for(serial) => {}
            (Expected::OwnWrite { .. } | Expected::Fill, ["SERVER_ERROR", "out", ..])
                if model.is_memory_short => {}
            (Expected::OwnRead { serial, value }, ["VA", ..]) if is_for(serial) => {
                assert!(
                    value.is_some_and(|value| value.to_vec() == bytes),
                    "{context} misses its own write"
                );
                model.hits += 1;
            }
            (Expected::OwnRead { serial, value }, ["EN", _]) if is_for(serial) => {
                assert!(value.is_none() || model.is_memory_short, "{context} misses its own write");
            }
            (Expected::RowDelete { serial, row, version }, ["HD" | "NF", _]) if is_for(serial) => {
                model.rows[row].acknowledged = model.rows[row].acknowledged.max(version);
            }
            (Expected::RowRead { row, least }, ["VALUE", key, ..])
                if *key == format!("row{row}") =>
            {
                let version: u64 = str::from_utf8(bytes).unwrap().parse().unwrap();
                assert!(version >= least, "{context} gives the stale version {version}");
            }
            (Expected::RowRead { row, .. }, ["LVALUE", key, token, ..])
                if *key == format!("row{row}") =>
            {
                let token = token.parse().ok().filter(|&token| token > 1);
                self.fills.extend(token.map(|token| (row, token, model.rows[row].version)));
            }
            (Expected::Fill, ["NOT_STORED"]) => model.refused_fills += 1,
            (Expected::Fill, ["STORED"]) | (Expected::Ok, ["OK"]) => {}
            _ => panic!("{context} is out of order"),
        }
    }
}
