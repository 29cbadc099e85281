//! The shootout's part on AF_XDP: single UDP gets between network namespaces, on one server core.

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};

use anyhow::Result;
use clap::Parser;

use super::network::Network;
use super::section::{Section, median, round_down, verdict};
use super::servers::{self, Contender, Cpus, Server};
use super::setting::Setting;
use super::{Options, take_turns};
use crate::progress;
use crate::report::Report;
use crate::workload::Workload;

const LOAD: &str = "load --udp --connections 128 --keys 100000 --key-bytes 20 --value-bytes 32";
/// Each server has a network to itself.
const PORT: u16 = 11211;
/// The least share of the null server's rate that `--xdp` should reach.
const TARGET: f64 = 0.75;

/// One row of the table.
struct Entrant {
    name: &'static str,
    contender: Contender,
    uses_xdp: bool,
}

/// The ratios are to the first and to the last.
const ENTRANTS: [Entrant; 4] = [
    Entrant { name: "memcached", contender: Contender::Memcached, uses_xdp: false },
    Entrant { name: "lookaside, on sockets", contender: Contender::Lookaside, uses_xdp: false },
    Entrant { name: "lookaside, with `--xdp`", contender: Contender::Lookaside, uses_xdp: true },
    Entrant { name: "The null server, on AF_XDP", contender: Contender::Null, uses_xdp: true },
];

pub fn run(options: &Options, setting: &Setting, cpus: Cpus) -> Result<String> {
    let (workload, clients) = (Workload::parse_from(LOAD.split(' ')), Network::new()?);
    let (server_cpus, client_cpus) = cpus.divide(true);
    let start = |(number, entrant)| start(entrant, number, &clients, &server_cpus, options);
    let servers = (0..).zip(&ENTRANTS).map(start).collect::<Result<Vec<_>>>()?;
    let bar = progress::bar("xdp", options.rounds.get() as u64);
    let reports = clients.enter(|| {
        servers::run_on(&client_cpus)?;
        take_turns(&servers, &workload, options, &bar)
    })?;
    Ok(format!(
        "# AF_XDP: {} against {}\n\n\
        Written by `scripts/shootout` on {}. Each figure is the median of {} alternating\n\
        rounds of {} s, and each ratio is taken within a round.\n{}",
        setting.lookaside,
        setting.memcached,
        setting.machine,
        options.rounds,
        options.seconds.as_secs_f64(),
        table(&reports).text,
    ))
}

/// The server's process keeps its network alive.
fn start(
    entrant: &Entrant,
    number: u8,
    clients: &Network,
    cpus: &[usize],
    options: &Options,
) -> Result<Server> {
    let (network, interface) = (Network::new()?, format!("wire{number}"));
    let [ip, client_ip] = [1, 2].map(|host| Ipv4Addr::new(10, 0, number, host));
    network.join(clients, &interface, [&format!("{ip}/24"), &format!("{client_ip}/24")])?;
    // A veth runs the receiver's stack on the sender's CPU, which would spare a server on sockets.
    network.steer(&interface, cpus[0])?;

    let address = SocketAddr::from((ip, PORT));
    let cache_flags = format!("-l {ip} -p {PORT} -U {PORT} -t 1 -m 128 -u nobody");
    let (program, flags) = match entrant.contender {
        Contender::Null => (env::current_exe()?, format!("null --listen {address} --fixed-reply")),
        Contender::Lookaside => (options.lookaside.clone(), cache_flags),
        _ => (options.memcached.clone(), cache_flags),
    };
    let mut command = Command::new(program);
    command.args(flags.split(' ')).stdin(Stdio::null());
    if entrant.uses_xdp {
        command.args(["--xdp", &interface]);
    }
    let mut server = network.enter(|| {
        servers::run_on(cpus)?;
        Server::start(entrant.contender, command, address)
    })?;
    server.fixed_reply = entrant.contender == Contender::Null;
    server.client_interface = Some(interface);
    Ok(server)
}

/// `reports` has each entrant's rounds.
fn table(reports: &[Vec<Report>]) -> Section {
    let mut section = Section::new(
        "Single UDP gets on one core",
        "Each server has one CPU, and a network namespace that a veth pair joins to the client's. The client has another CPU,\n\
        and uses AF_XDP. It keeps 128 gets in flight, for 100,000 keys of 20 B with 32 B values. AF_XDP is in copy mode.\n\
        `rps_cpus` puts the kernel's receiving on the server's CPU. Each end's XDP program, and its copy, run on the sender's.",
        &["Server", "Gets a second", "Lost", "Times memcached", "Of the null server", "Target"],
    );
    for (entrant, rounds) in ENTRANTS.iter().zip(reports) {
        let ratio_to = |others: &[Report]| {
            let pairs = rounds.iter().zip(others);
            round_down(median(
                pairs.map(|(own, other)| own.keys_per_second / other.keys_per_second),
            ))
        };
        let of_null = ratio_to(&reports[ENTRANTS.len() - 1]);
        let has_target = entrant.uses_xdp && entrant.contender == Contender::Lookaside;
        section.row(&[
            entrant.name.into(),
            format!("{:.0}", median(rounds.iter().map(|round| round.keys_per_second))),
            format!("{:.0}", median(rounds.iter().map(|round| round.lost as f64))),
            format!("{:.2}", ratio_to(&reports[0])),
            format!("{of_null:.2}"),
            if has_target {
                verdict(&TARGET.to_string(), of_null >= TARGET)
            } else {
                String::new()
            },
        ]);
    }
    section
}
