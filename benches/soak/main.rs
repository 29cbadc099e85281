//! Bad company for a long time, under a cap on memory. `scripts/soak` runs it.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod company;

use std::fmt::Write;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use company::{Company, Trust};
use harness::{Client, Deployment, Launch, Server, private_address, run_tool, wait_until};

const CONNECTIONS: usize = 10_000;
const CACHE_MB: u64 = 128;
/// What a process may allocate besides its `-m`. Past that, an allocation fails and ends it.
const HEADROOM_MB: u64 = 128;
const ROUTER_MB: u64 = 2;
const PERIODS: usize = 5;
const SAMPLES_IN_A_PERIOD: usize = 100;
/// From the second period to the last. In the first, buffers are still finding their sizes.
const MAX_GROWTH_KB: u64 = 2048;
const MAX_MORE_DESCRIPTORS: u64 = 10;
/// Long enough for freed buffers to go back to the kernel.
const REST: Duration = Duration::from_secs(10);
const MAX_GROWTH_AT_REST_KB: u64 = 1024;

fn main() -> Result<()> {
    let Ok(minutes) = env::var("SOAK_MINUTES") else {
        eprintln!("The soak takes long, so only scripts/soak runs it.");
        return Ok(());
    };
    // In less, the stalled readers would still be gathering in the second period.
    let minutes = minutes.parse().ok().filter(|minutes| (1.0..=1e5).contains(minutes));
    let minutes: f64 = minutes.context("the minutes must be a number from 1")?;
    let trust = Trust::new();
    let idle = idle_connections(&trust);
    let (soak, growths) = soak(minutes, &trust);
    let report =
        format!("# Under stress\n\nWritten by `scripts/soak`, over loopback.\n{idle}{soak}");
    println!("{report}");
    fs::write("perf/soak.md", report)?;
    ensure!(growths.is_empty(), "{}", growths.join("\n"));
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

/// Returns the report, and a line for each thing that has grown too much.
fn soak(minutes: f64, trust: &Trust) -> (String, Vec<String>) {
    let capped = |memory_mb: u64| {
        let cap = format!("--data={}", (memory_mb + HEADROOM_MB) << 20);
        Launch::new().flags(&format!("-m {memory_mb} -c 12000 --metrics 127.0.0.1:0")).limit(&cap)
    };
    let cache = capped(CACHE_MB).flags("-U -1").start();
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = trust.given_to(deployment.used_by(capped(ROUTER_MB)));
    let router = router.flags("-l notls:127.0.0.1,127.0.0.2").start();
    company::fill(&mut cache.connect());
    let mut idle: Vec<Client> = (0..CONNECTIONS).map(|_| cache.connect()).collect();

    let company = Company::new(&cache, &router, trust);
    let warm_up = Duration::from_secs_f64(6.0 * minutes).max(Duration::from_secs(60));
    company.keep(&mut idle, || thread::sleep(warm_up));
    let before = kb_at_rest([&cache, &router]);

    let start = Instant::now();
    let period = |index: usize| {
        let samples = (1..=SAMPLES_IN_A_PERIOD).map(|sample| {
            let share =
                (index as f64 + sample as f64 / SAMPLES_IN_A_PERIOD as f64) / PERIODS as f64;
            let due = Duration::from_secs_f64(60.0 * minutes * share);
            thread::sleep(due.saturating_sub(start.elapsed()));
            [&cache, &router].map(|server| [server.status("VmRSS"), descriptors(server)])
        });
        let samples: Vec<_> = samples.collect();
        [0, 1].map(|server| [0, 1].map(|kind| median(samples.iter().map(|it| it[server][kind]))))
    };
    let (periods, deeds) = company.keep(&mut idle, || std::array::from_fn::<_, PERIODS, _>(period));
    let after = kb_at_rest([&cache, &router]);
    drop(idle);
    for server in [&cache, &router] {
        wait_until("the connections are gone", || descriptors(server) < 100);
    }

    let mut text = format!(
        "\n## A soak of {minutes} minutes\n\nA full cache with `-m {CACHE_MB}` and {CONNECTIONS} open connections, and a \
         router before it. Each may allocate\n{HEADROOM_MB} MB besides its `-m`. Every value that is read is checked.\n\n\
         | Meanwhile | Times |\n|---|--:|\n{deeds}\n| Median until minute | Cache: resident MB | Descriptors | \
         Router: resident MB | Descriptors |\n|---|--:|--:|--:|--:|\n"
    );
    for (number, servers) in (1..).zip(periods) {
        let cells = servers.map(|[kb, descriptors]| format!("{:.1} | {descriptors}", mb(kb)));
        let minute = minutes * f64::from(number) / PERIODS as f64;
        let _ = writeln!(text, "| {minute:.1} | {} |", cells.join(" | "));
    }
    let [[cache_before, router_before], [cache_after, router_after]] =
        [before, after].map(|kb| kb.map(mb));
    let _ = write!(
        text,
        "\nThose move with what is on its way to clients. A slow leak shows better at rest: after {REST:?} with \
         only the\nidle connections, and without the program's own pages.\n\n\
         | At rest | Cache: MB | Router: MB |\n|---|--:|--:|\n\
         | Before, after a warm-up of {warm_up:.0?} | {cache_before:.1} | {router_before:.1} |\n\
         | After | {cache_after:.1} | {router_after:.1} |\n"
    );
    let mut growths = Vec::new();
    for (server, name) in ["cache", "router"].into_iter().enumerate() {
        let (early, late) = (periods[1][server], periods[PERIODS - 1][server]);
        for (what, from, to, bound) in [
            ("KB under load", early[0], late[0], MAX_GROWTH_KB),
            ("descriptors", early[1], late[1], MAX_MORE_DESCRIPTORS),
            ("KB at rest", before[server], after[server], MAX_GROWTH_AT_REST_KB),
        ] {
            if to > from + bound {
                growths
                    .push(format!("the {name} grew from {from} to {to} {what}, by over {bound}"));
            }
        }
    }
    (text, growths)
}

fn kb_at_rest(servers: [&Server; 2]) -> [u64; 2] {
    thread::sleep(REST);
    // The kernel drops and rereads the program's own pages as it likes.
    servers.map(|server| server.status("RssAnon") + server.status("RssShmem"))
}

fn mb(kb: u64) -> f64 {
    kb as f64 / 1024.0
}

fn descriptors(server: &Server) -> u64 {
    fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count() as u64
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<_> = values.collect();
    values.sort();
    values[values.len() / 2]
}
