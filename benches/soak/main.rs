//! Bad company for a long time, under a cap on memory. `scripts/soak` runs it.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod company;

use std::fmt::Write;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use company::{Company, Regulars, Tally, Trust};
use harness::{Client, Deployment, Launch, Server, private_address, run_tool, wait_until};

const CONNECTIONS: usize = 10_000;
const CACHE_MB: u64 = 128;
/// What a process may allocate besides its `-m`. Past that, an allocation fails and ends it.
const HEADROOM_MB: u64 = 128;
const ROUTER_MB: u64 = 2;
const PERIODS: usize = 5;
const SAMPLES_IN_A_PERIOD: u32 = 100;
/// After each period. It is enough for freed buffers to go back to the kernel.
const REST: Duration = Duration::from_secs(10);
/// From the second period to the last. In the first, buffers are still finding their sizes.
const MAX_BUSY_GROWTH_KB: u64 = 2048;
const MAX_RESTING_GROWTH_KB: u64 = 1024;
const MAX_MORE_DESCRIPTORS: u64 = 10;

struct Period {
    /// Of the cache, and of the router.
    footprints: [Footprint; 2],
    tally: Tally,
}

#[derive(Clone, Copy)]
struct Footprint {
    busy_kb: u64,
    resting_kb: u64,
    descriptors: u64,
}

fn main() -> Result<()> {
    let Ok(minutes) = env::var("SOAK_MINUTES") else {
        eprintln!("The soak takes long, so only scripts/soak runs it.");
        return Ok(());
    };
    let minutes = minutes.parse().ok().filter(|minutes| (0.1..=1e5).contains(minutes));
    let minutes: f64 = minutes.context("the minutes must be a number from 0.1")?;
    let trust = Trust::new();
    let idle = idle_connections(&trust);
    let (soak, is_flat) = soak(minutes, &trust);
    let report =
        format!("# Under stress\n\nWritten by `scripts/soak`, over loopback.\n{idle}{soak}");
    println!("{report}");
    fs::write("perf/soak.md", report)?;
    ensure!(is_flat, "memory or descriptors have grown");
    Ok(())
}

fn idle_connections(trust: &Trust) -> String {
    fn cost<T>(server: Server, mut connect: impl FnMut(&Server) -> T) -> u64 {
        // The first ones pay for what all share.
        let _first: Vec<_> = (0..500).map(|_| connect(&server)).collect();
        let before = server.status("VmRSS");
        let _open: Vec<_> = (0..CONNECTIONS).map(|_| connect(&server)).collect();
        server.status("VmRSS").saturating_sub(before) * 1024 / CONNECTIONS as u64
    }
    let plain = |server: &Server| {
        let mut client = server.connect();
        client.get("k");
        client
    };
    let launch = Launch::new().flags("-m 2 -c 12000");
    let program = env::var_os("MEMCACHED").unwrap_or("memcached".into());
    format!(
        "\n## An idle connection\n\nThe rise in resident memory over {CONNECTIONS} connections that have each made \
         one get. The kernel's\nmemory for the sockets is not in it.\n\n| Server | Bytes a connection |\n|---|--:|\n\
         | lookaside | {} |\n| lookaside, by TLS | {} |\n| {} | {} |\n",
        cost(launch.clone().start(), plain),
        cost(trust.given_to(launch).start(), |server| trust.visit(server.addresses("tls")[0])),
        run_tool(Command::new(program).arg("-V")).trim(),
        cost(Server::memcached_at(private_address(), &["-t", "2", "-c", "12000"]), plain),
    )
}

fn soak(minutes: f64, trust: &Trust) -> (String, bool) {
    let capped = |memory_mb: u64| {
        let cap = format!("--data={}", (memory_mb + HEADROOM_MB) << 20);
        Launch::new().flags(&format!("-m {memory_mb} -c 12000 --metrics 127.0.0.1:0")).limit(&cap)
    };
    let cache = capped(CACHE_MB).flags("-U -1").start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = trust.given_to(deployment.used_by(capped(ROUTER_MB)));
    let router = router.flags("-l notls:127.0.0.1,127.0.0.2").start();
    company::fill(&mut cache.connect());
    let servers = [&cache, &router];
    let mut regulars = Regulars {
        workers: servers.map(|server| Client::tcp(server.address())),
        idle: (0..CONNECTIONS).map(|_| cache.connect()).collect(),
    };

    let company = Company::new(&cache, &router, trust);
    let length = Duration::from_secs_f64(60.0 * minutes / PERIODS as f64);
    let periods: [Period; PERIODS] = std::array::from_fn(|index| {
        let (busy, tally) = company.keep(&mut regulars, index as u64, || watch(servers, length));
        thread::sleep(REST);
        let footprints = [0, 1].map(|server| {
            let [busy_kb, descriptors] = busy[server];
            // The kernel drops and rereads the program's own pages as it likes.
            let resting_kb = servers[server].status("VmRSS") - servers[server].status("RssFile");
            Footprint { busy_kb, resting_kb, descriptors }
        });
        Period { footprints, tally }
    });
    drop(regulars);
    for server in servers {
        wait_until("the connections are gone", || descriptors(server) < 100);
    }

    let (early, last) = (&periods[1].footprints, &periods[PERIODS - 1].footprints);
    let is_flat = early.iter().zip(last).all(|(early, last)| {
        last.busy_kb <= early.busy_kb + MAX_BUSY_GROWTH_KB
            && last.resting_kb <= early.resting_kb + MAX_RESTING_GROWTH_KB
            && last.descriptors <= early.descriptors + MAX_MORE_DESCRIPTORS
    });
    (describe(minutes, &periods), is_flat)
}

/// Each server's median resident KB and descriptors.
fn watch(servers: [&Server; 2], length: Duration) -> [[u64; 2]; 2] {
    let start = Instant::now();
    let samples = (1..=SAMPLES_IN_A_PERIOD).map(|sample| {
        thread::sleep((length * sample / SAMPLES_IN_A_PERIOD).saturating_sub(start.elapsed()));
        servers.map(|server| [server.status("VmRSS"), descriptors(server)])
    });
    let samples: Vec<_> = samples.collect();
    [0, 1].map(|server| [0, 1].map(|kind| median(samples.iter().map(|it| it[server][kind]))))
}

fn describe(minutes: f64, periods: &[Period]) -> String {
    let mut text = format!(
        "\n## A soak of {minutes} minutes\n\nA full cache with `-m {CACHE_MB}` and {CONNECTIONS} open connections, and a \
         router before it. Each may allocate\n{HEADROOM_MB} MB besides its `-m`. Every value that is read is checked.\n\n\
         | Meanwhile | Times |\n|---|--:|\n"
    );
    for (index, (deed, _)) in periods[0].tally.iter().enumerate() {
        let times: u64 = periods.iter().map(|period| period.tally[index].1).sum();
        let _ = writeln!(text, "| {deed} | {times} |");
    }
    let _ = write!(
        text,
        "\nBusy memory and descriptors are a period's medians, and move with what is on its way to clients. A slow leak\n\
         shows better at rest: after {REST:?} of quiet with the connections still open, and without the program's own pages.\n\n\
         | Until minute | Cache: busy MB | At rest | Descriptors | Router: busy MB | At rest | Descriptors |\n\
         |---|--:|--:|--:|--:|--:|--:|\n"
    );
    for (number, period) in (1..).zip(periods) {
        let cells = period.footprints.map(|Footprint { busy_kb, resting_kb, descriptors }| {
            let [busy, resting] = [busy_kb, resting_kb].map(|kb| kb as f64 / 1024.0);
            format!("{busy:.1} | {resting:.1} | {descriptors}")
        });
        let minute = minutes * f64::from(number) / PERIODS as f64;
        let _ = writeln!(text, "| {minute:.1} | {} |", cells.join(" | "));
    }
    text
}

fn descriptors(server: &Server) -> u64 {
    fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count() as u64
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<_> = values.collect();
    values.sort();
    values[values.len() / 2]
}
