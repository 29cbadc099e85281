//! The client's latency and throughput, in alternating rounds. It writes `perf/client.md`.

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::fmt::Write;
use std::time::{Duration, Instant};
use std::{fs, thread};

use harness::{Deployment, Launch};
use lookaside::{Builder, Client};
use tokio::runtime::Runtime;

const ROUNDS: usize = 9;
const ROUND_TIME: Duration = Duration::from_millis(500);
const KEYS: usize = 10_000;
/// Callers, and keys in each get.
const LOADS: [(usize, usize); 4] = [(1, 1), (1, 24), (64, 1), (64, 24)];

const METHOD: &str = "\
# The client

Written by `cargo bench --bench client`. The client, a cache and a router, each with one thread, share two CPUs.
Keys have 20 B and values 32 B. Each figure is the median of 9 alternating rounds of 0.5 s. The peer is the
`memcache` crate 0.21, with a thread and a connection for each caller. It is at its fastest: in the text protocol,
and without its pool's check before each call.

Each cell has thousands of keys a second, and in brackets the mean time of a get in µs.

| Callers | Keys in a get | UDP | TCP | TCP through the router | `memcache` | UDP's time below the router's | Keys over `memcache`: UDP, TCP |
|--:|--:|--:|--:|--:|--:|--:|--:|
";

fn main() {
    let server = Launch::new().flags("-U -1 -t 1").start();
    let deployment = Deployment::of_one_pool(&[&server]);
    let router = deployment.used_by(Launch::new()).flags("-t 1").start();
    let keys: &'static [String] =
        Vec::leak((0..KEYS).map(|number| format!("key:{number:016}")).collect());
    let mut plain = server.connect();
    keys.iter().for_each(|key| plain.set(key, &"v".repeat(32)));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let clients =
        [(&server, true), (&server, false), (&router, false)].map(|(server, uses_udp)| {
            runtime
                .block_on(Builder::servers([server.address().to_string()]).udp(uses_udp).build())
                .unwrap()
        });
    let peer_url = format!("memcache://{}?tcp_nodelay=true&protocol=ascii", server.address());

    let mut report = METHOD.to_owned();
    for (callers, width) in LOADS {
        let round = |_| {
            let [udp, tcp, routed] =
                clients.each_ref().map(|client| ours(&runtime, client, keys, callers, width));
            [udp, tcp, routed, peer(&peer_url, keys, callers, width)]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let median = |figure: &dyn Fn(&[f64; 4]) -> f64| {
            let mut figures: Vec<_> = rounds.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[ROUNDS / 2]
        };
        let cells = [0, 1, 2, 3].map(|side| median(&|round| round[side])).map(|gets| {
            format!("{:.0} ({:.0})", gets * width as f64 / 1e3, callers as f64 * 1e6 / gets)
        });
        let saving = median(&|&[udp, _, routed, _]| 100.0 * (1.0 - routed / udp));
        let [udp, tcp] = [0, 1].map(|side| median(&|round| round[side] / round[3]));
        let _ = writeln!(
            report,
            "| {callers} | {width} | {} | {saving:.0}% | {udp:.2}×, {tcp:.2}× |",
            cells.join(" | ")
        );
    }
    println!("{report}");
    fs::write("perf/client.md", report).expect("perf/ is writable");
}

/// The keys of each get of one caller, until the round ends.
fn gets(
    keys: &[String],
    caller: usize,
    width: usize,
    start: Instant,
) -> impl Iterator<Item = &[String]> {
    keys.chunks_exact(width)
        .cycle()
        .skip(caller * 7)
        .take_while(move |_| start.elapsed() < ROUND_TIME)
}

/// Returns gets a second.
fn ours(
    runtime: &Runtime,
    client: &Client,
    keys: &'static [String],
    callers: usize,
    width: usize,
) -> f64 {
    let start = Instant::now();
    let call = |caller| {
        let client = client.clone();
        runtime.spawn(async move {
            let mut count = 0;
            for keys in gets(keys, caller, width, start) {
                assert!(
                    client.get_many(keys).await.unwrap().iter().all(Option::is_some),
                    "{:?}",
                    client.stats()
                );
                count += 1;
            }
            count
        })
    };
    let tasks: Vec<_> = (0..callers).map(call).collect();
    let count: u32 = tasks.into_iter().map(|task| runtime.block_on(task).unwrap()).sum();
    f64::from(count) / start.elapsed().as_secs_f64()
}

fn peer(url: &str, keys: &[String], callers: usize, width: usize) -> f64 {
    let connect = |_| {
        let manager = memcache::ConnectionManager::new(url.parse().unwrap());
        let pool = memcache::Pool::builder().max_size(1).test_on_check_out(false).build(manager);
        memcache::Client::with_pool(pool.unwrap()).unwrap()
    };
    let clients: Vec<_> = (0..callers).map(connect).collect();
    let start = Instant::now();
    let call = |caller: usize| {
        let get = |keys: &[String]| match keys {
            [key] => assert!(clients[caller].get::<Vec<u8>>(key).unwrap().is_some()),
            _ => assert_eq!(
                clients[caller]
                    .gets::<Vec<u8>>(&Vec::from_iter(keys.iter().map(String::as_str)))
                    .unwrap()
                    .len(),
                width
            ),
        };
        gets(keys, caller, width, start).map(get).count()
    };
    let count: usize = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..callers).map(|caller| scope.spawn(move || call(caller))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    count as f64 / start.elapsed().as_secs_f64()
}
