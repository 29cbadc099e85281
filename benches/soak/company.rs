//! The clients of the soak, good and bad. Each kind has a thread and a steady pace.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::NamedTempFile;

use crate::harness::{Client, Launch, PATIENCE, Packet, Server};

const KEYS: u32 = 200_000;
const SLOW_READERS: usize = 20;
const LARGE_BYTES: usize = 200_000;

/// A server's certificate, and a client that trusts it.
pub struct Trust {
    file: NamedTempFile,
    config: Arc<ClientConfig>,
}

pub struct Company<'a> {
    /// These two are of the cache, and of the router.
    plain: [SocketAddr; 2],
    metrics: [SocketAddr; 2],
    tls: SocketAddr,
    udp: Vec<SocketAddr>,
    trust: &'a Trust,
}

type Deed<'a> = Box<dyn FnMut(&mut SmallRng) + Send + 'a>;

impl Trust {
    pub fn new() -> Self {
        let issued = rcgen::generate_simple_self_signed(["soak.test".into()]).unwrap();
        let (file, mut roots) = (NamedTempFile::new().unwrap(), RootCertStore::empty());
        fs::write(&file, issued.cert.pem() + &issued.signing_key.serialize_pem()).unwrap();
        roots.add(issued.cert.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        Self {
            file,
            config: builder.unwrap().with_root_certificates(roots).with_no_client_auth().into(),
        }
    }

    pub fn given_to(&self, launch: Launch) -> Launch {
        launch.flags(&format!("-Z -o ssl_chain_cert={}", self.file.path().display()))
    }

    /// Makes one get, and returns the open socket.
    pub fn visit(&self, address: SocketAddr) -> TcpStream {
        let tls = ClientConnection::new(self.config.clone(), "soak.test".try_into().unwrap());
        let mut stream = StreamOwned::new(tls.unwrap(), TcpStream::connect(address).unwrap());
        let mut reply = [0; 5];
        stream.sock.set_nodelay(true).unwrap();
        stream.sock.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"get absent\r\n").and_then(|()| stream.read_exact(&mut reply)).unwrap();
        assert_eq!(&reply, b"END\r\n");
        stream.sock
    }
}

impl<'a> Company<'a> {
    pub fn new(cache: &Server, router: &Server, trust: &'a Trust) -> Self {
        Self {
            plain: [cache, router].map(Server::address),
            metrics: [cache, router].map(|server| server.addresses("metrics")[0]),
            tls: router.addresses("tls")[0],
            udp: cache.addresses("udp"),
            trust,
        }
    }

    /// For as long as `watch` runs. Also returns a table's rows, of what was done.
    pub fn keep<T>(&self, idle: &mut [Client], watch: impl FnOnce() -> T) -> (T, String) {
        let (mut workers, mut slow) = (self.plain.map(Client::tcp), Vec::new());
        // Chance would change how many stalled readers each has, and with that its memory.
        let mut by_turns = self.plain.into_iter().cycle();
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let deeds: [(&str, u32, Deed); _] = [
            (
                "Reads, with a fill by lease on a miss, or deletes",
                1500,
                Box::new(|random| look_aside(&mut workers[random.random_range(0..2)], random)),
            ),
            (
                "The same, on one of the idle connections",
                200,
                Box::new(|random| {
                    look_aside(&mut idle[random.random_range(0..idle.len())], random)
                }),
            ),
            (
                "Connections that were reset in the middle of a value",
                200,
                Box::new(|random| self.break_off(random)),
            ),
            ("Connections by TLS", 20, Box::new(|_| drop(self.trust.visit(self.tls)))),
            (
                "Readers who asked for 20 MB and stalled, 20 at a time",
                2,
                Box::new(|_| stall(&mut slow, by_turns.next().unwrap())),
            ),
            ("Streams of garbage, to each TCP port", 200, Box::new(|random| self.babble(random))),
            (
                "Datagrams of garbage",
                3000,
                Box::new(|random| {
                    let frame = [
                        &[0, 0, 0, 0, 0, 1, 0, 0][..random.random_range(0..=1) * 8],
                        &garbage(random),
                    ];
                    socket.send_to(&frame.concat(), self.udp.choose(random).unwrap()).unwrap();
                }),
            ),
            (
                "Scrapes",
                2,
                Box::new(|random| {
                    let mut scraper = Client::tcp(*self.metrics.choose(random).unwrap());
                    scraper.check("GET /metrics HTTP/1.0||", "HTTP/1.1 200 OK|");
                }),
            ),
        ];
        let is_over = &AtomicBool::new(false);
        thread::scope(|scope| {
            let start = |(name, rate, deed)| {
                let thread = thread::Builder::new().name(str::to_owned(name));
                (name, thread.spawn_scoped(scope, move || repeat(deed, rate, is_over)).unwrap())
            };
            let threads = deeds.map(start);
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(watch));
            is_over.store(true, Relaxed);
            let rows = threads.map(|(name, thread)| {
                let count = thread.join().unwrap_or_else(|_| panic!("{name:?} failed, as above"));
                format!("| {name} | {count} |\n")
            });
            (outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)), rows.concat())
        })
    }

    fn break_off(&self, random: &mut SmallRng) {
        let mut client = Client::tcp(*self.plain.choose(random).unwrap());
        let part = "v".repeat(random.random_range(0..50_000));
        client.check(&format!("mn|set broken 0 0 50000|{part}"), "MN|");
        client.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }

    fn babble(&self, random: &mut SmallRng) {
        let ports = [&self.plain[..], &self.metrics, &[self.tls]].concat();
        let client = Client::tcp(*ports.choose(random).unwrap());
        // It may be closed at any byte.
        let _ = client.socket().write_all(&garbage(random));
        let _ = client.socket().set_read_timeout(Some(Duration::from_millis(1)));
        let _ = client.socket().read(&mut [0]);
        client.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }
}

fn stall(slow: &mut Vec<Client>, server: SocketAddr) {
    let mut client = Client::tcp(server);
    client.set("large", &"v".repeat(LARGE_BYTES));
    client.send(&"mg large v|".repeat(100));
    slow.insert(0, client);
    slow.truncate(SLOW_READERS);
    slow.iter_mut().for_each(|client| drop(client.read_bytes(1)));
}

/// Until the cache evicts.
pub fn fill(client: &mut Client) {
    let mut random = SmallRng::seed_from_u64(0);
    while client.stat("evictions") == 0 {
        (0..1000).for_each(|_| look_aside(client, &mut random));
    }
}

fn repeat(mut deed: Deed, per_second: u32, is_over: &AtomicBool) -> u64 {
    let (start, mut random, mut count) =
        (Instant::now(), SmallRng::seed_from_u64(per_second.into()), 0);
    while !is_over.load(Relaxed) {
        deed(&mut random);
        count += 1;
        thread::sleep((Duration::from_secs(count) / per_second).saturating_sub(start.elapsed()));
    }
    count
}

/// A key's number decides its value, of up to 36 KB.
fn look_aside(client: &mut Client, random: &mut SmallRng) {
    let id = random.random_range(0..KEYS);
    let (key, value) = (format!("item:{id}"), format!("{id} ").repeat(1 << (id % 13)));
    match random.random_range(0..5000) {
        0 => return client.check(&format!("delete-prefix item:{}|", 100 + id % 900), "OK|"),
        ..500 => return drop(client.ask(&format!("delete {key}|"))),
        _ => {}
    }
    let (line, found) = (client.ask(&format!("lease-get {key}|")), client.line());
    client.expect("END|");
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["LVALUE", _, token, ..] => {
            let ttl = [0, 0, 5, 60][id as usize % 4];
            client.ask(&format!("lease-set {key} {token} 0 {ttl} {}|{value}|", value.len()));
        }
        _ => assert!(found == value, "{line} has a wrong value"),
    }
}

/// A good beginning, and then random bytes. It names no key that is checked.
fn garbage(random: &mut SmallRng) -> Vec<u8> {
    let packet = Packet::set("junk", "v").bytes();
    let starts =
        [&b"get junk"[..], b"set junk 0 0 9", b"ms junk 9 ", b"\x16\x03\x01", &packet[..12]];
    let (start, length) = (starts.choose(random).unwrap().to_vec(), random.random_range(0..1400));
    start.into_iter().chain(random.random_iter().take(length)).collect()
}
