//! Deletes in each TCP segment that reaches a router, from the pipeline or from the writer itself.

use std::process::Command;
use std::time::Instant;

use crate::chart::{OFF, ON, OTHER, Panel, Scale};
use crate::harness::database::Database;
use crate::harness::{Deployment, Server, run_tool, wait_until};
use crate::report::{Report, verdict};
use crate::rig::{self, Pipeline, Rows, key_of};

const ROWS: usize = 100_000;
const SECONDS: usize = 2;
/// Rows in a transaction, and transactions a second. The summary has the last.
const LOADS: [(usize, usize); 5] = [(1, 100), (1, 2000), (10, 100), (10, 500), (10, 2000)];
const TARGET: f64 = 18.0;

#[derive(Clone, Copy)]
struct Traffic {
    per_second: f64,
    per_packet: f64,
}

pub fn run() -> Report {
    let database = rig::database(ROWS);
    let results = LOADS
        .map(|load| [false, true].map(|follows| rig::block_on(measure(&database, load, follows))));

    let scales = [Scale::Log, Scale::Linear];
    let mut panel = Panel::new("Deletes in a packet", "deletes a second", scales);
    for (name, colour, side, width) in [
        ("sent by the writer, 10 rows a transaction", OFF, 0, 10),
        ("pipeline, 10 rows a transaction", ON, 1, 10),
        ("pipeline, 1 row a transaction", OTHER, 1, 1),
    ] {
        let pairs = LOADS.iter().zip(results).filter(|(load, _)| load.0 == width);
        panel.add(
            name,
            colour,
            pairs.map(|(_, pair)| (pair[side].per_second, pair[side].per_packet)),
        );
    }
    let is_met = |[off, on]: [Traffic; 2]| on.per_packet >= TARGET * off.per_packet;
    let row = |(&(width, _), pair @ [off, on]): (&(usize, usize), [Traffic; 2])| {
        let packets = format!("{:.1} | {:.1}", off.per_packet, on.per_packet);
        format!("{width} | {:.0} | {packets} | {}", on.per_second, verdict(is_met(pair)))
    };
    let [.., busiest @ [off, on]] = results;
    let met = results.into_iter().filter(|&pair| is_met(pair)).count();
    Report {
        summary: Some([
            format!("{:.1} a packet", off.per_packet),
            format!("{:.1} a packet, at {:.0} deletes a second", on.per_packet, on.per_second),
            format!(
                "{} at that rate; met at {met} of {} loads",
                verdict(is_met(busiest)),
                LOADS.len()
            ),
        ]),
        panels: vec![panel],
        heading: "Rows in a transaction | Deletes a second | In a packet from the writer | \
                  From the pipeline | Target",
        rows: LOADS.iter().zip(results).map(row).collect(),
    }
}

async fn measure(database: &Database, (width, rate): (usize, usize), follows: bool) -> Traffic {
    let cache = rig::cache("");
    let deployment = Deployment::of_one_pool(&[&cache]);
    let router = rig::router(&deployment, "");
    let _pipeline = follows.then(|| Pipeline::start(database, &router, &cache));
    let (rows, mut writer, start) = (Rows::of(database), router.connect(), Instant::now());
    for first in rig::paced(SECONDS * rate, rate).map(|number| number * width) {
        rows.change("", first, width).await;
        for id in (first..first + width).filter(|_| !follows) {
            writer.check(&format!("delete {}|", key_of(id)), "NOT_FOUND|");
        }
    }
    let (deletes, seconds) = (SECONDS * rate * width, start.elapsed().as_secs_f64());
    wait_until("all have arrived", || cache.connect().stat("delete_misses") >= deletes as u64);
    Traffic {
        per_second: deletes as f64 / seconds,
        per_packet: deletes as f64 / segments_sent_to(&router),
    }
}

/// As the kernel has counted them, on the connections that are open.
fn segments_sent_to(server: &Server) -> f64 {
    let sockets = run_tool(Command::new("ss").args(["-tiH", "dst", &server.address().to_string()]));
    let counts = sockets.split_whitespace().filter_map(|word| word.strip_prefix("data_segs_out:"));
    let segments: f64 = counts.map(|count| count.parse::<f64>().unwrap()).sum();
    assert!(segments > 0.0, "the deletes did not come by TCP");
    segments
}
